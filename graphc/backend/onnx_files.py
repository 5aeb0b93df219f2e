"""Reads and writes ONNX files, with their weights inside or in a data file beside them.

graphc handles a file's top level itself, so that the weights are never all in memory. onnx-ir's reader would hold a
file with inner weights twice.
"""

from __future__ import annotations

import copy
import glob
import io
import math
import secrets
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np
import onnx
from onnx import helper, numpy_helper

from graphc.backend.fragments import all_tensors
from graphc.backend.onnx_types import DTYPES
from graphc.backend.protobuf import GRAPH, INITIALIZER, RAW_DATA, Span, header, read_without_large_tensors
from graphc.backend.writer import mark_external, tensor_header
from graphc.ir import DType, Lazy, u8
from graphc.ir.private_file import PrivateFile
from graphc.support.errors import GraphcError, require
from graphc.support.files import PathLike, kind_of, reading, replacing

INLINE_LIMIT = 2**31 - 2**26  # protobuf stops at 2 GiB, and the nodes need room too
PAGE = 4096
IN_MEMORY = "the ModelProto"  # stands for the path of a model that has none


def write_model(model: onnx.ModelProto, weights: Mapping[str, Lazy], path: PathLike) -> None:
    """Write `model` with the weights, by name, as more initializers, holding only a part of one in memory at a time.

    Weights that together exceed `INLINE_LIMIT` go into a data file beside the model, and `model` itself then gains the
    initializers that point there. Data files of earlier writes to this path are deleted, unless a model in the folder
    still refers to them.
    """
    stale = _own_data_files(Path(path))
    if sum(data.type.nbytes for data in weights.values()) > INLINE_LIMIT:
        # A new name each time: the model that is being replaced stays whole until the last step.
        beside = Path(path).with_name(f"{Path(path).name}.{secrets.token_hex(4)}.data")
        with replacing(beside) as temporary, temporary.open("wb") as file:
            for name, data in weights.items():
                file.write(bytes(-file.tell() % PAGE))
                where = {"location": beside.name, "offset": file.tell(), "length": data.type.nbytes}
                model.graph.initializer.append(mark_external(tensor_header(name, data.type), **where))
                file.writelines(data.byte_pieces())
        weights = {}
    starts = []  # of each initializer, up to its data
    for name, data in weights.items():
        start = tensor_header(name, data.type).SerializeToString() + header(RAW_DATA, data.type.nbytes)
        starts.append(header(INITIALIZER, len(start) + data.type.nbytes) + start)
    graph, rest = model.graph.SerializeToString(), copy.copy(model)
    rest.ClearField("graph")
    length = len(graph) + sum(map(len, starts)) + sum(data.type.nbytes for data in weights.values())
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.writelines([rest.SerializeToString(), header(GRAPH, length), graph])
        for start, data in zip(starts, weights.values(), strict=True):
            file.write(start)
            file.writelines(data.byte_pieces())
    _remove_unused(stale)


def _own_data_files(path: Path) -> list[Path]:
    """Return the data files that earlier calls of `write_model` left beside this path."""
    return list(path.parent.glob(f"{glob.escape(path.name)}.{'[0-9a-f]' * 8}.data"))


def _may_be_a_model(path: Path) -> bool:
    """Say whether the file starts as an ONNX model does, with its IR version.

    This spares reading the folder's data sets.
    """
    with path.open("rb") as file:
        return file.read(1) == b"\x08"


def _remove_unused(data_files: list[Path]) -> None:
    """Delete the data files that no model in their folder refers to.

    A copy of the old model, under any name, still needs its data.
    """
    if not data_files:
        return
    used = set()
    for other in data_files[0].parent.iterdir():
        with suppress(GraphcError, OSError):
            if other.is_file() and _may_be_a_model(other):
                tensors = ModelFile(other).model.graph.initializer
                used |= {entry.value for tensor in tensors for entry in tensor.external_data}
    for file in data_files:
        if file.name not in used:
            with suppress(OSError):
                file.unlink()


class ModelFile:
    """Holds a parsed ONNX file. The data of its large initializers stays on disk, and can be read after `detach`."""

    def __init__(self, source: PathLike | onnx.ModelProto) -> None:
        self.path = path = IN_MEMORY if isinstance(source, onnx.ModelProto) else source
        self._file: IO[bytes] = io.BytesIO()
        self._spans: dict[str, Span] = {}  # of each large initializer in the file, and after `detach` in the copy
        self._copy = PrivateFile(0)
        self._close: Callable[[], object] = lambda: None
        if isinstance(source, onnx.ModelProto):
            self.model = copy.copy(source)  # the caller may go on to change theirs
        else:
            self._read(path)
        if not self.model.HasField("graph") or not self.model.opset_import or not self.model.graph.output:
            raise GraphcError(f"{path} is damaged or is not an ONNX model: it lacks a graph, an output or an opset")

    def _read(self, path: PathLike) -> None:
        if Path(path).is_file() and kind_of(path) == "pickle":
            note = "export the model with torch.onnx.export, or write it as a .dsl file and pass this as its weights"
            raise GraphcError(f"{path} is a pickle, which graphc never loads", notes=[note])
        with reading(path, "an ONNX model"):
            self._file = open(path, "rb")  # noqa: SIM115
            self._close = weakref.finalize(self, self._file.close)
            if not self._file.seekable():
                self._file = io.BytesIO(self._file.read())
            self.model, self._spans = read_without_large_tensors(self._file)

    def detach(self, graph: onnx.GraphProto | None = None) -> set[Path]:
        """Copy the tensors' data to a private file, so that the model's own files may change, and return the files that
        held external data.

        `graph` is the model's graph, if that was rebuilt. Its tensors lose their external locations, and the model's
        file is closed, so call this only once.
        """
        graph = graph or self.model.graph
        external = {x.name: part for x in graph.initializer if (part := _external_part(x, self.path))}
        files = {file for file, _ in external.values()}
        inside = {name: span for name, span in self._spans.items() if name not in external}
        self._copy = PrivateFile(sum(span.size for span in (*inside.values(), *(x for _, x in external.values()))))
        with reading(self.path, "an ONNX model"):
            self._spans = {name: self._copied(self._file, span) for name, span in inside.items()}
        self._close()
        self._file = io.BytesIO()
        for name, (file, span) in external.items():
            with reading(file, "tensor data"), file.open("rb") as opened:
                self._spans[name] = self._copied(opened, span)
        for tensor in graph.initializer:
            _mark_internal(tensor)
        for tensor in all_tensors(graph):  # those of attributes and subgraphs
            if part := _external_part(tensor, self.path):
                files.add(part[0])
                with reading(part[0], "tensor data"):
                    tensor.raw_data = np.fromfile(part[0], np.uint8, part[1].size, offset=part[1].start).tobytes()
                _mark_internal(tensor)  # onnxruntime must never see a location: it would look anywhere
        return files

    def _copied(self, file: IO[bytes], span: Span) -> Span:
        start = self._copy.append_part(file, span.start, span.size)
        return Span(start, start + span.size)

    def initializer(self, tensor: onnx.TensorProto) -> Lazy:
        """Return an initializer's data, which is read only when it is loaded. Call `detach` first."""
        span = self._spans.get(tensor.name)
        if span is None:
            return tensor_data(tensor, self.path)
        with reading(self.path, "an ONNX model"):
            dtype, shape = helper.tensor_dtype_to_np_dtype(tensor.data_type), tuple(tensor.dims)
            fits = min(shape, default=0) >= 0 and math.prod(shape) * dtype.itemsize == span.size
            require(fits, f"{self.path} is damaged: the data of '{tensor.name}' does not fit its shape {list(shape)}")
        return self._copy.tensor(span.start, DType.of(np.empty(0, dtype))[shape])

    def whole_tensor(self, tensor: onnx.TensorProto) -> onnx.TensorProto:
        """Return a copy of the initializer with its data inside it. Call `detach` first."""
        whole = copy.copy(tensor)
        if span := self._spans.get(tensor.name):
            whole.raw_data = self._copy.tensor(span.start, u8[span.size]).load().tobytes()
        return whole


def _mark_internal(tensor: onnx.TensorProto) -> None:
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")


def _external_part(tensor: onnx.TensorProto, path: PathLike) -> tuple[Path, Span] | None:
    """Return the file that holds the tensor's external data and its span there, or None if the data is not external.

    `path` is that of the tensor's model. A file that is missing, too short or outside the model's folder is an error.
    """
    if not (file := _external_file(tensor, path)):
        return None
    where = {entry.key: entry.value for entry in tensor.external_data}
    with reading(path, "an ONNX model"):
        require(min(tensor.dims, default=0) >= 0, f"{path}: '{tensor.name}' has a negative size")
        start, file_size = int(where.get("offset", 0)), file.stat().st_size
        if tensor.data_type in DTYPES:
            size = math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        else:  # several elements may share a byte
            size = int(where.get("length", file_size - start))
    fits = size >= 0 and 0 <= start <= file_size - size
    require(fits, f"{path}: the data of '{tensor.name}' runs past the end of {file.name}")
    return file, Span(start, start + size)


def as_text(field: str | bytes) -> str:
    """Return a string field as text. Protobuf gives bytes for one that is not UTF-8, whose bad bytes are replaced."""
    return field.decode(errors="replace") if isinstance(field, bytes) else field


def properties(owner: onnx.ModelProto | onnx.GraphProto) -> dict[str, str]:
    return {as_text(entry.key): as_text(entry.value) for entry in owner.metadata_props}


def _external_file(tensor: onnx.TensorProto, path: PathLike) -> Path | None:
    """Return the file that holds the tensor's external data, or None if the data is not external.

    It is an error if the file is missing, or lies outside the folder of the model at `path`. If `path` is a link, the
    file may also lie beside the link's target.
    """
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        return None
    location = next((entry.value for entry in tensor.external_data if entry.key == "location"), "")
    what = f"{path}: the data of '{tensor.name}'"
    require(path is not IN_MEMORY, f"{what} is in a file: load the model with its external data, or pass its path")
    model = Path(path).absolute()
    with reading(path, "an ONNX model"):
        file = (model.parent / location).resolve()
    # A model hub's cache links the model and its data into one folder elsewhere.
    inside = file.is_relative_to(model.parent.resolve()) or (
        model.is_symlink() and file.parent == model.resolve().parent
    )
    require(inside and not Path(location).is_absolute(), f"{what} lies outside the model's folder: {location}")
    require(file.is_file(), f"{what} is in {location}, which is missing")
    return file


def tensor_data(tensor: onnx.TensorProto, path: PathLike) -> Lazy:
    """Return the data of a tensor that holds it inline. `path` names the tensor's model in errors."""
    with reading(path, "an ONNX model"):
        require(min(tensor.dims, default=0) >= 0, f"{path}: '{tensor.name}' has a negative size")
        require(tensor.data_location != onnx.TensorProto.EXTERNAL, f"{path}: '{tensor.name}' lacks its data")
        type = Lazy.of(numpy_helper.to_array(tensor)).type
    return Lazy(type, lambda: Lazy.of(numpy_helper.to_array(tensor)).load())
