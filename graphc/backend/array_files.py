"""Reads and writes data files: `.npy`, `.npz` and, for reading only, IDX, which may be gzipped."""

from __future__ import annotations

import gzip
import math
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from graphc.ir import Array, DType, ForeignType, TensorType
from graphc.support.errors import GraphcError, listing, require
from graphc.support.files import PathLike, kind_of, reading, replacing

LARGEST_READ = 64 << 20  # a larger .npy file is mapped, since it may not fit in memory
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def as_array(value: Any) -> Array:
    """Return the value as a NumPy array.

    A PyTorch tensor is detached and moved to the CPU, and floats under 32 bits are widened, since NumPy cannot read a
    tensor that has a gradient, lies on a GPU or is bfloat16.
    """
    if hasattr(value, "detach") and hasattr(value, "is_floating_point"):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() and value.element_size() < 4 else value
    return np.asarray(value)


def is_torch_module(value: object) -> bool:
    """Say whether the value is a `torch.nn.Module`, without importing PyTorch.

    Such a module is callable like a builder function, but does not take graphc's tensors.
    """
    return any(cls.__module__ == "torch.nn.modules.module" for cls in type(value).__mro__)


def file_and_key(path: PathLike) -> tuple[str, str]:
    """Split `file.npz:key` into the file and the key.

    The key is empty for a plain file name, which may hold a colon too.
    """
    text = str(path)
    if not os.path.exists(text):
        for at in (at for at, character in enumerate(text) if character == ":"):
            if text[:at].lower().endswith(".npz") or os.path.isfile(text[:at]):
                return text[:at], text[at + 1 :]
    return text, ""


def read_array(path: PathLike, name: str | None = None) -> Array:
    """Read an array from a `.npy`, `.npz` or IDX file, gzipped or not. The format is known by the file's content.

    Args:
        path: The file. `file.npz:key` names one array of an `.npz`.
        name: The array to take from an `.npz` that holds several.

    Returns:
        The array, as it is stored.

    Example:
        ```python
        images = gc.read_array("x.npy")
        ```
    """
    array = read_array_or_strings(path, name)
    require(array.dtype.kind != "U", f"{file_and_key(path)[0]} holds {array.dtype}, not numbers")
    return array


def read_array_or_strings(path: PathLike, name: str | None = None) -> Array:
    """Read an array as `read_array` does, but accept an array of strings too."""
    file, key = file_and_key(path)
    with reading(file, "a .npy, .npz or IDX file of numbers"):
        with open(file, "rb") as stream:
            start = stream.read(6)
        if kind_of(file) == "pickle":
            raise GraphcError(f"{file} is a pickle, which graphc never loads", notes=["save the array with numpy.save"])
        require(start.startswith(b"PK") or not key, f"{file} is not an .npz file, so it has no array '{key}'")
        if start == b"\x93NUMPY":
            with np.errstate(over="raise"):  # for a header with an absurd shape
                array: Array = np.load(file, mmap_mode="r", allow_pickle=False)
            if array.nbytes <= LARGEST_READ:
                array = np.load(file, allow_pickle=False)
        elif start.startswith(b"PK"):
            with np.load(file, allow_pickle=False) as archive:
                keys = archive.files
                key = key or (keys[0] if len(keys) == 1 else name or "")
                if key not in keys:
                    raise GraphcError(
                        f"{file} has no array '{key}'", notes=[f"choose from {listing(keys)}, as in {file}:<key>"]
                    )
                array = archive[key]
        else:
            with (gzip.open if start.startswith(b"\x1f\x8b") else open)(file, "rb") as idx:
                array = _read_idx(idx, file)
    require(array.dtype.kind in "fiubU", f"{file} holds {array.dtype}, not numbers")
    return array


def _read_idx(stream: Any, file: str) -> Array:
    """Read the array in an IDX stream. `file` names the stream in errors.

    Reading stops just past the size that the header states, and no more is allocated than the file holds.
    """
    magic = stream.read(4)
    valid = len(magic) == 4 and magic[:2] == b"\0\0" and magic[2] in _IDX_TYPES and magic[3]
    require(valid, f"{file} is not a .npy, .npz or IDX file")
    dtype, header = np.dtype(_IDX_TYPES[magic[2]]), stream.read(4 * magic[3])
    require(len(header) == 4 * magic[3], f"{file} is truncated: it ends inside its header")
    shape = np.frombuffer(header, ">u4").tolist()
    needed, data = math.prod(shape) * dtype.itemsize, bytearray()
    while len(data) <= needed and (chunk := stream.read(1 << 20)):
        data += chunk
    fault, found = ("is truncated", len(data)) if len(data) < needed else ("is too long", "more")
    require(len(data) == needed, f"{file} {fault}: shape {shape} takes {needed} bytes, but it holds {found}")
    return np.frombuffer(data, dtype).reshape(shape)


def write_arrays(path: PathLike, arrays: Mapping[str, Array]) -> None:
    """Write the arrays to an `.npz` file, or the only array to a `.npy` file.

    The archive is built here because `np.savez` would take some names for its own arguments.
    """
    single = Path(path).suffix.lower() == ".npy"
    require(not single or len(arrays) == 1, f"{path} can hold one array, but there are {len(arrays)}: use .npz")
    for name, array in arrays.items():
        require(isinstance(array, np.ndarray), f"{path} cannot hold '{name}', which is a {type(array).__name__}")
    arrays = {name: x.astype(str) if x.dtype == object else x for name, x in arrays.items()}  # objects would be pickled
    with replacing(path) as temporary, temporary.open("wb") as file:
        if single:
            np.save(file, next(iter(arrays.values())))
            return
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(name + ".npy", "w", force_zip64=True) as member:
                    np.save(member, array)


def with_declared_rows(array: Array, type: TensorType) -> Array:
    """Return the array with its rows in the shape that `type` declares. The first axis of both counts the rows.

    Rows are reshaped only where no order is in doubt: to gain or lose axes of size 1, or to be flattened. Any other
    array is returned as it is.
    """
    row = type.shape[1:]
    if array.ndim and all(isinstance(dim, int) for dim in row):
        same = [n for n in array.shape[1:] if n != 1] == [n for n in row if n != 1]
        if (same and array.ndim > 1) or (not row and same) or (len(row) == 1 and math.prod(array.shape[1:]) == row[0]):
            return array.reshape(len(array), *map(int, row))
    elif 1 < array.ndim == 1 + sum(dim != 1 for dim in row):  # as [N, H, W] for [N, 1, H, W]
        return np.expand_dims(array, [axis for axis, dim in enumerate(row, 1) if dim == 1])
    return array


def adapt(name: str, array: Array, type: TensorType | None, scale: float | None) -> Array:
    """Return rows of data as the input `name` takes them: in the shape that `type` declares, and multiplied by `scale`.

    Integers for a float input are refused unless they have a scale, and so is a scale for any other input. If `type` is
    None or foreign, the array is returned as it is, unscaled.
    """
    if type is None or isinstance(type, ForeignType):
        return array
    array = with_declared_rows(array, type)
    if scale is not None:
        require(type.dtype.is_float, f"the input '{name}' is {type.dtype}, so it cannot be scaled")
        wide = type.dtype.accumulator.numpy
        return np.asarray(array.astype(wide) * np.array(scale, wide))
    if type.dtype.is_float and not DType.of(array).is_float and array.ndim:
        note = f"say how to scale it: --scale {name}=1/255 (or =1), or scale={{'{name}': 1 / 255}} in Python"
        raise GraphcError(f"the input '{name}' holds {array.dtype}, but the model takes {type}", notes=[note])
    return array
