"""ONNX files on disk, with their weights inside or beside them."""

from __future__ import annotations

import copy
import glob
import io
import math
import os
import secrets
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np
import onnx
from onnx import helper, numpy_helper

from graphc.backend.protobuf import GRAPH, INITIALIZER, RAW_DATA, Span, header, read_without_large_tensors
from graphc.backend.writer import mark_external, tensor_header
from graphc.errors import GraphcError, require
from graphc.files import PathLike, kind_of, read_at, reading, replacing
from graphc.ir import Array, DType, Lazy

INLINE_LIMIT = 2**31 - 2**26  # protobuf stops at 2 GiB, and the nodes need room too
PAGE = 4096
IN_MEMORY = "the ModelProto"  # stands for the path of a model that has none


def write_model(model: onnx.ModelProto, weights: Mapping[str, Lazy], path: PathLike) -> None:
    """Write `model` with the weights as more initializers, holding a piece of one in memory at a time."""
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
    """Those that earlier writers of this model made."""
    return list(path.parent.glob(f"{glob.escape(path.name)}.{'[0-9a-f]' * 8}.data"))


def _may_be_a_model(path: Path) -> bool:
    """A model starts with its IR version. This spares reading the folder's data sets."""
    with path.open("rb") as file:
        return file.read(1) == b"\x08"


def _remove_unused(data_files: list[Path]) -> None:
    """A copy of the old model in the same folder, under any name, still needs its data."""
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
    """An ONNX file, without its external data. Large initializers stay on disk until they are wanted."""

    def __init__(self, source: PathLike | onnx.ModelProto) -> None:
        self.path = path = IN_MEMORY if isinstance(source, onnx.ModelProto) else source
        self._spans: dict[str, Span] = {}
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
            self._file: IO[bytes] = open(path, "rb")  # noqa: SIM115
            self._close = weakref.finalize(self, self._file.close)
            if not self._file.seekable():
                self._file = io.BytesIO(self._file.read())
            self._stamp = self._modified()
            self.model, self._spans = read_without_large_tensors(self._file)

    def _modified(self) -> int:
        return 0 if isinstance(self._file, io.BytesIO) else os.fstat(self._file.fileno()).st_mtime_ns

    def detach(self) -> None:
        """Go on from a nameless copy, so that the file may change. With no room for one, a change is an error."""
        if self._spans:
            try:
                spare = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, spare.close)
                self._file.seek(0)
                shutil.copyfileobj(self._file, spare)
                spare.flush()
            except OSError:
                return
            self._file = spare
            self._stamp = self._modified()
        self._close()

    def initializer(self, tensor: onnx.TensorProto) -> Lazy:
        span = self._spans.get(tensor.name)
        if span is None or tensor.data_location == onnx.TensorProto.EXTERNAL:
            return tensor_data(tensor, self.path)
        with reading(self.path, "an ONNX model"):
            dtype, shape = helper.tensor_dtype_to_np_dtype(tensor.data_type), tuple(tensor.dims)
            fits = min(shape, default=0) >= 0 and math.prod(shape) * dtype.itemsize == span.end - span.start
            require(fits, f"{self.path} is damaged: the data of '{tensor.name}' does not fit its shape {list(shape)}")

        def read(start: int, stop: int) -> Array:
            array = np.empty((stop - start, *shape[1:]), dtype)
            self._read_into(array, span.start + start * array[:1].nbytes)
            return array

        return Lazy.by_rows(DType.of(np.empty(0, dtype))[shape], read)

    def _read_into(self, array: Array, offset: int) -> None:
        with reading(self.path, "an ONNX model"):
            require(self._modified() == self._stamp, f"{self.path} has changed since it was loaded")
            read_at(self._file, offset, array)

    def whole_tensor(self, tensor: onnx.TensorProto) -> onnx.TensorProto:
        """An initializer with its data inside it."""
        whole = copy.copy(tensor)
        if span := self._spans.get(tensor.name):
            data = np.empty(span.end - span.start, np.uint8)
            self._read_into(data, span.start)
            whole.raw_data = data.tobytes()
        embed_data(whole, self.path)
        return whole


def embed_data(tensor: onnx.TensorProto, path: PathLike) -> None:
    """Move the tensor's external data into it. onnxruntime must never see a location: it would look anywhere."""
    if file := external_file(tensor, path):
        where = {entry.key: entry.value for entry in tensor.external_data}
        with reading(file, "tensor data"):
            tensor.raw_data = np.fromfile(
                file, np.uint8, int(where.get("length", -1)), offset=int(where.get("offset", 0))
            ).tobytes()
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")


def as_text(field: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return field.decode(errors="replace") if isinstance(field, bytes) else field


def properties(model: onnx.ModelProto) -> dict[str, str]:
    return {as_text(entry.key): as_text(entry.value) for entry in model.metadata_props}


def external_file(tensor: onnx.TensorProto, path: PathLike) -> Path | None:
    """The file that holds the tensor's data, if the model at `path` does not."""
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
    """A tensor of the model at `path`. Its size is checked now, and its data is read when wanted."""
    with reading(path, "an ONNX model"):
        dtype, shape = helper.tensor_dtype_to_np_dtype(tensor.data_type), tuple(tensor.dims)
        require(min(shape, default=0) >= 0, f"{path}: '{tensor.name}' has a negative size")
        file = external_file(tensor, path)
        if file is None:
            type = Lazy.of(numpy_helper.to_array(tensor)).type
            return Lazy(type, lambda: Lazy.of(numpy_helper.to_array(tensor)).load())
        offset = next((int(entry.value) for entry in tensor.external_data if entry.key == "offset"), 0)
        count, stamp = math.prod(shape), file.stat()
        fits = 0 <= offset <= stamp.st_size - count * dtype.itemsize
        require(fits, f"{path}: the data of '{tensor.name}' runs past the end of {file.name}")

    def read(start: int, stop: int) -> Array:
        row = math.prod(shape[1:])
        with reading(file, "tensor data"):
            require(file.stat().st_mtime_ns == stamp.st_mtime_ns, f"{file} has changed since it was loaded")
            return np.fromfile(file, dtype, (stop - start) * row, offset=offset + start * row * dtype.itemsize)

    return Lazy.by_rows(DType.of(np.empty(0, dtype))[shape], read)
