"""Reads weights from safetensors, `.npz` or a mapping."""

from __future__ import annotations

import json
import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors

from graphc.backend.array_files import as_array
from graphc.ir import Array, DType, Lazy, TensorType, f32
from graphc.ir.private_file import PrivateFile
from graphc.support.errors import GraphcError, require
from graphc.support.files import PathLike, kind_of, reading

Weights = PathLike | Mapping[str, Any]
SMALL_FLOATS = {
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}
_CONVERT = (
    'import sys, torch, safetensors.torch as s; w = torch.load(sys.argv[1], "cpu", weights_only=True); '
    'w = w.get("state_dict", w); s.save_file({k: v.contiguous().clone() for k, v in w.items()}, sys.argv[2])'
)


def read_weights(source: Weights) -> dict[str, Lazy]:
    """Return the tensors of a file or a mapping, by key. They read a private copy, so the source may then change.

    The file is safetensors, an index of safetensors shards, or `.npz`. A pickle, such as PyTorch's own file, is an
    error.
    """
    if isinstance(source, Mapping):
        for key, value in source.items():
            if isinstance(value, Mapping):
                raise GraphcError(f"the weights hold a mapping under '{key}'", notes=["pass the one with the arrays"])
        with reading("the weights", "a mapping of keys to arrays"):
            private = PrivateFile(sum(getattr(value, "nbytes", 0) for value in source.values()))
            return {str(key): private.keep(_as_pairs(as_array(value))) for key, value in source.items()}
    require(isinstance(source, str | os.PathLike), "weights must be a path, or a mapping of keys to arrays")
    path = Path(source)
    kind = kind_of(path)  # by content, since a checkpoint can have any name
    if kind == "pickle" or (not kind and path.suffix.lower() in (".pt", ".pth", ".bin", ".pkl")):
        command = shlex.join(["python", "-c", _CONVERT, str(path), f"{path.with_suffix('')}.safetensors"])
        raise GraphcError(f"{path} is a pickle, which graphc never loads", notes=[f"convert it with: {command}"])
    if kind == "zip":
        with reading(path, "an .npz file of numbers"), np.load(path, allow_pickle=False) as archive:
            private = PrivateFile(sum(member.file_size for member in archive.zip.infolist()))
            return {key: private.keep(_as_pairs(archive[key])) for key in archive.files}
    if shards := shards_of(path):
        return _read_shards(path, shards)
    return read_safetensors(path)[0]


def shards_of(path: PathLike) -> dict[str, Path]:
    """Return the shard file of each key, if `path` is an index such as model.safetensors.index.json.

    The result is {} unless the name ends in `.json` and the contents are no file of weights. A JSON file that is no
    such index is an error, and so is a shard outside the index's folder.
    """
    if Path(path).suffix.lower() != ".json" or kind_of(path):
        return {}
    with reading(path, "an index of safetensors shards"):
        names = json.loads(Path(path).read_bytes()).get("weight_map")
        require(names, f"{path} has no weight_map, so it is not an index of safetensors shards")
        for name in names.values():
            inside = not Path(name).is_absolute() and ".." not in Path(name).parts
            require(inside, f"{path} names a shard outside its folder: {name}")
        return {key: Path(path).parent / name for key, name in names.items()}


def _read_shards(index: Path, shards: Mapping[str, Path]) -> dict[str, Lazy]:
    files = {}
    for file in dict.fromkeys(shards.values()):
        require(file.is_file(), f"{index} names the shard {file.name}, which is missing")
        require(kind_of(file) != "pickle", f"{index} names {file.name}, a pickle, which graphc never loads")
        files[file] = read_safetensors(file)[0]
    for key, file in shards.items():
        require(key in files[file], f"{index} says that '{key}' is in {file.name}, which does not hold it")
    return {key: files[file][key] for key, file in shards.items()}


def read_metadata(path: PathLike) -> dict[str, str]:
    """Return the metadata of a safetensors file, once the library has found its header valid."""
    with reading(path, "a safetensors file"), open(path, "rb"):  # its errors are clearer than the library's
        file: Any = safetensors.safe_open(os.fspath(path), "numpy", backend="pread")
        return dict(file.metadata() or {})


def read_safetensors(path: PathLike) -> tuple[dict[str, Lazy], dict[str, str]]:
    """Return the tensors of a safetensors file by key, and its metadata. The tensors read a private copy of
    the file.
    """
    read_metadata(path)
    # The library reads only files with a name, and no 8-bit floats. The header says where each tensor lies.
    with reading(path, "a safetensors file"), open(path, "rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        metadata, size = header.pop("__metadata__", None) or {}, os.fstat(file.fileno()).st_size - file.tell()
        types = {key: _types(path, key, header) for key in sorted(header)}
        private = PrivateFile(size)
        private.append_part(file, file.tell(), size)
    return {key: private.tensor(header[key]["data_offsets"][0], *pair) for key, pair in types.items()}, metadata


def _types(path: PathLike, key: str, header: Mapping[str, Any]) -> tuple[TensorType, np.dtype | None]:
    """Return the tensor type of an entry of a safetensors header, and the NumPy type of its stored bytes.

    The second is None unless the entry holds 8-bit floats, which graphc widens to float32.
    """
    name, shape = header[key]["dtype"], header[key]["shape"]
    if name not in SMALL_FLOATS:
        require(name.lower() in DType.__members__, f"{path} holds '{key}' as {name}, which graphc cannot read")
        return DType[name.lower()][shape], None
    scales = [f"{key}_scale", f"{key}_scale_inv", f"{key.rpartition('.')[0]}.scale_weight"]
    if scale := next((each for each in scales if each in header), None):
        note = "multiply each such weight by its scale, and pass the results as the weights"
        raise GraphcError(f"{path} holds '{key}' quantized, with its scale in '{scale}'", notes=[note])
    return f32[shape], np.dtype(SMALL_FLOATS[name])


def _as_pairs(array: Array) -> Array:
    """Return a complex array as floats with a last axis of two, as a model holds it. Other arrays stay as they are."""
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array
