"""ONNX files on disk, with their weights inside or beside them."""

from __future__ import annotations

import math
import secrets
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from graphc.backend.writer import mark_external, tensor_header
from graphc.errors import GraphcError
from graphc.files import PathLike, reading, replacing
from graphc.ir import Array, Lazy, require

INLINE_LIMIT = 2**31 - 2**26  # protobuf stops at 2 GiB, and the nodes need room too
PAGE = 4096


def write_model(model: onnx.ModelProto, weights: Mapping[str, Lazy], path: PathLike) -> None:
    """Add the weights to `model` as initializers, and write it."""
    if sum(data.type.nbytes for data in weights.values()) <= INLINE_LIMIT:
        for name, data in weights.items():
            model.graph.initializer.append(tensor_header(name, data.type))
            model.graph.initializer[-1].raw_data = data.load().tobytes()
    else:
        # A new name each time: the model that is being replaced stays whole until the last step.
        beside = Path(path).with_name(f"{Path(path).name}.{secrets.token_hex(4)}.data")
        with replacing(beside) as temporary, temporary.open("wb") as file:
            for name, data in weights.items():
                file.write(bytes(-file.tell() % PAGE))
                where = {"location": beside.name, "offset": file.tell(), "length": data.type.nbytes}
                model.graph.initializer.append(mark_external(tensor_header(name, data.type), **where))
                data.load().tofile(file)
    with replacing(path) as temporary:
        temporary.write_bytes(model.SerializeToString())


def read_model(path: PathLike) -> onnx.ModelProto:
    """The model, without its external data."""
    with reading(path, "an ONNX model"):
        model: onnx.ModelProto = onnx.ModelProto.FromString(Path(path).read_bytes())
    if not model.HasField("graph") or not model.opset_import or not model.graph.output:
        raise GraphcError(f"{path} is damaged or is not an ONNX model: it lacks a graph, an output or an opset")
    return model


def properties(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def external_file(tensor: onnx.TensorProto, path: PathLike) -> Path | None:
    """The file that holds the tensor's data, if the model at `path` does not."""
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        return None
    location = next((entry.value for entry in tensor.external_data if entry.key == "location"), "")
    what = f"{path}: the data of '{tensor.name}'"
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

    def load() -> Array:
        with reading(file, "tensor data"):
            require(file.stat().st_mtime_ns == stamp.st_mtime_ns, f"{file} has changed since it was loaded")
            return Lazy.of(np.fromfile(file, dtype, count, offset=offset).reshape(shape)).load()

    return Lazy(Lazy.of(np.empty(0, dtype)).type.with_shape(shape), load)
