"""Reads weights from safetensors, `.npz` or a mapping."""

from __future__ import annotations

import functools
import json
import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from graphc.arrays import as_array
from graphc.errors import GraphcError, require
from graphc.files import PathLike, kind_of, reading
from graphc.ir import Array, DType, Lazy, f32

Weights = PathLike | Mapping[str, Any]
_CONVERT = (
    'import sys, torch, safetensors.torch as s; w = torch.load(sys.argv[1], "cpu", weights_only=True); '
    'w = w.get("state_dict", w); s.save_file({k: v.contiguous().clone() for k, v in w.items()}, sys.argv[2])'
)


def read_weights(source: Weights) -> dict[str, Lazy]:
    if isinstance(source, Mapping):
        # Copies, so that the caller's later changes do not reach the model.
        for key, value in source.items():
            if isinstance(value, Mapping):
                raise GraphcError(f"the weights hold a mapping under '{key}'", notes=["pass the one with the arrays"])
        with reading("the weights", "a mapping of keys to arrays"):
            return {str(key): Lazy.of(as_array(value).copy()) for key, value in source.items()}
    require(isinstance(source, str | os.PathLike), "weights must be a path, or a mapping of keys to arrays")
    path = Path(source)
    kind = kind_of(path)  # by content, since a checkpoint can have any name
    if kind == "pickle" or (not kind and path.suffix.lower() in (".pt", ".pth", ".bin", ".pkl")):
        command = shlex.join(["python", "-c", _CONVERT, str(path), f"{path.with_suffix('')}.safetensors"])
        raise GraphcError(f"{path} is a pickle, which graphc never loads", notes=[f"convert it with: {command}"])
    if kind == "zip":
        with reading(path, "an .npz file of numbers"), np.load(path, allow_pickle=False) as archive:
            return {key: Lazy.of(archive[key]) for key in archive.files}
    if shards := shards_of(path):
        return _read_shards(path, shards)
    return read_safetensors(path)[0]


def shards_of(path: PathLike) -> dict[str, Path]:
    """The file that holds each key, if `path` is an index such as model.safetensors.index.json."""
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


def read_safetensors(path: PathLike) -> tuple[dict[str, Lazy], dict[str, str]]:
    """The tensors and the metadata. The file stays open, so replacing or deleting it changes nothing."""
    with reading(path, "a safetensors file"):
        with open(path, "rb") as plain:  # its errors are clearer than the library's
            stamp = os.fstat(plain.fileno())
        file: Any = safetensors.safe_open(os.fspath(path), "numpy", backend="pread")

    def read(key: str, start: int, stop: int) -> Array:
        with reading(path, "a safetensors file"):
            now = os.stat(path) if os.path.exists(path) else stamp
            overwritten = os.path.samestat(now, stamp) and now.st_mtime_ns != stamp.st_mtime_ns
            require(not overwritten, f"{path} was overwritten after it was loaded; load the model again")
            part = file.get_slice(key)
            is_whole = part.get_shape()[:1] in ([], [stop - start])
            return np.asarray(file.get_tensor(key) if is_whole else part[start:stop])

    tensors = {}
    for key in file.keys():  # noqa: SIM118
        part = file.get_slice(key)
        dtype = DType.__members__.get(part.get_dtype().lower(), f32)
        tensors[key] = Lazy.by_rows(dtype[part.get_shape()], functools.partial(read, key))
    return tensors, file.metadata() or {}
