"""Reads weights from safetensors, `.npz` or a mapping, and matches them to a model's keys."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import shlex
import warnings
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from graphc.arrays import as_array
from graphc.errors import GraphcError, did_you_mean, listing, require
from graphc.files import PathLike, kind_of, reading
from graphc.ir import Array, DType, Lazy, TensorType, f32
from graphc.ir.keys import AVERAGE, HAS_AVERAGES, RESERVED
from graphc.ir.types import convert

Weights = PathLike | Mapping[str, Any]
_WRAPPERS = re.compile(r"((module|_orig_mod)\.)+")  # what PyTorch's data parallelism and torch.compile put before keys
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


def model_keys(given: Mapping[str, Lazy]) -> dict[str, Lazy]:
    """Without PyTorch's batch counters and a checkpoint's own entries."""
    return {
        k: v for k, v in given.items() if not k.startswith(RESERVED) and k.rpartition(".")[2] != "num_batches_tracked"
    }


def unwrapped(given: Mapping[str, Lazy], needed: Collection[str], source: str) -> Mapping[str, Lazy]:
    """The weights without a wrapper's prefix on all keys, unless the model's own keys have it."""
    keys = list(model_keys(given))
    prefix = min((found[0] if (found := _WRAPPERS.match(key)) else "" for key in keys), key=len, default="")
    if not prefix or any(key in needed or not key.startswith(prefix) for key in keys):
        return given
    warnings.warn(f"the keys in {source} start with '{prefix}', which was removed", stacklevel=4)
    return {key.removeprefix(prefix): data for key, data in given.items()}


def with_copies(given: Mapping[str, Lazy], needed: Collection[str]) -> dict[str, Lazy]:
    """The first release kept some equal parameters as one. Each copy, `key#2` and so on, then starts as `key`."""
    originals = {key: key.partition("#")[0] for key in needed if key not in given}
    return {**given, **{key: given[original] for key, original in originals.items() if original in given}}


class Skipped(NamedTuple):
    """The keys that a load with `strict=False` passed over."""

    missing_keys: list[str]
    unexpected_keys: list[str]
    mismatched_keys: list[str]  # of another shape

    def __str__(self) -> str:
        groups = zip(("missing", "unexpected", "of another shape"), self, strict=True)
        return "; ".join(f"{label}: {listing(keys, 20)}" for label, keys in groups if keys)


def fitting(
    given: Mapping[str, Lazy], needed: Collection[str], known: Mapping[str, TensorType]
) -> tuple[dict[str, Lazy], Skipped]:
    kept = {key: data for key, data in given.items() if key in known and data.type.shape == known[key].shape}
    missing, unexpected = [key for key in needed if key not in given], [k for k in model_keys(given) if k not in known]
    return kept, Skipped(missing, unexpected, [key for key in given if key in known and key not in kept])


def averaged(given: Mapping[str, Lazy], source: str) -> dict[str, Lazy]:
    """A checkpoint's weights, with the moving averages in place of the parameters."""
    require(HAS_AVERAGES in given, f"{source} holds no moving averages: train with ema")
    averages = {key.removeprefix(AVERAGE): data for key, data in given.items() if key.startswith(AVERAGE)}
    return {**given, **averages} if given[HAS_AVERAGES].load() else dict(given)


def match_weights(
    given: Mapping[str, Lazy], needed: Mapping[str, TensorType], optional: Mapping[str, TensorType], source: str
) -> dict[str, Lazy]:
    """The given weights in the model's types, or one error that lists every key that does not fit."""
    known = {**optional, **needed}
    missing = [key for key in needed if key not in given]
    unexpected = [key for key in model_keys(given) if key not in known]
    misfits = [
        f"{key} ({given[key].type} given, {type} needed)"
        for key, type in known.items()
        if key in given
        and (given[key].type.shape != type.shape or (given[key].type.dtype.is_float and not type.dtype.is_float))
    ]
    groups = {"missing": missing, "unexpected": unexpected, "wrong shape or type": misfits}
    notes = [f"{label} ({len(keys)}): {listing(keys, 20)}" for label, keys in groups.items() if keys]
    if notes:
        if missing and unexpected:
            prefixes = [key.removesuffix(missing[0]) for key in unexpected if key.endswith("." + missing[0])]
            whole = [prefix for prefix in prefixes if all(prefix + key in given for key in missing)]
            notes += [f"the missing keys are there with the prefix '{prefix}': remove it" for prefix in whole[:1]]
            notes += [f"for '{unexpected[0]}', {hint}" for hint in did_you_mean(unexpected[0], missing)]
        raise GraphcError(f"{source} does not fit the model", notes=notes)
    if whole := [k for k, t in known.items() if k in given and t.dtype.is_float and not given[k].type.dtype.is_float]:
        message = f"{source} has integers for float weights, which are taken unscaled: {listing(whole, 5)}"
        warnings.warn(message, stacklevel=4)
    return {key: _as_type(given[key], type, f"{source}: '{key}'") for key, type in known.items() if key in given}


def _as_type(data: Lazy, type: TensorType, what: str) -> Lazy:
    @contextlib.contextmanager
    def blamed() -> Iterator[None]:
        try:
            yield
        except GraphcError as error:
            raise GraphcError(f"{what} cannot be loaded: {error.message}") from None

    def load() -> Array:
        with blamed():
            return convert(data.load(), type.dtype)

    def stream(rows: int) -> Iterator[Array]:
        with blamed():
            yield from (convert(piece, type.dtype) for piece in data.pieces(rows))

    return Lazy(type, load, stream)
