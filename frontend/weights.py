"""Matches weights to a model's keys."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from graphc.ir import Array, Lazy, TensorType
from graphc.ir.keys import AVERAGE, HAS_AVERAGES, RESERVED
from graphc.ir.types import convert
from graphc.support.errors import GraphcError, did_you_mean, listing, require

ZERO = "#zero"  # ends the key of a bias that an exporter removed, and that the importer put back
_WRAPPERS = re.compile(r"((module|_orig_mod)\.)+")  # what PyTorch's data parallelism and torch.compile put before keys


def model_keys(given: Mapping[str, Lazy]) -> dict[str, Lazy]:
    """Return the weights without PyTorch's batch counters and without a checkpoint's own reserved entries."""
    return {
        k: v for k, v in given.items() if not k.startswith(RESERVED) and k.rpartition(".")[2] != "num_batches_tracked"
    }


def unwrapped(given: Mapping[str, Lazy], needed: Collection[str], source: str) -> Mapping[str, Lazy]:
    """Return the weights without a wrapper's prefix, such as `module.`, if all keys have it and none is in `needed`.

    Otherwise they are returned as they are. Removing a prefix gives a warning, in which `source` names the weights.
    """
    keys = list(model_keys(given))
    prefix = min((found[0] if (found := _WRAPPERS.match(key)) else "" for key in keys), key=len, default="")
    if not prefix or any(key in needed or not key.startswith(prefix) for key in keys):
        return given
    warnings.warn(f"the keys in {source} start with '{prefix}', which was removed", stacklevel=4)
    return {key.removeprefix(prefix): data for key, data in given.items()}


class Skipped(NamedTuple):
    """This lists the keys that a load with `strict=False` passed over."""

    missing_keys: list[str]
    unexpected_keys: list[str]
    mismatched_keys: list[str]  # of another shape

    def __str__(self) -> str:
        groups = zip(("missing", "unexpected", "of another shape"), self, strict=True)
        return "; ".join(f"{label}: {listing(keys, 20)}" for label, keys in groups if keys)


def fitting(
    given: Mapping[str, Lazy], needed: Collection[str], known: Mapping[str, TensorType]
) -> tuple[dict[str, Lazy], Skipped]:
    """Return the given weights that fit a `known` variable in key and shape, and the keys that were skipped.

    Of the variables that are not given, only those in `needed` are listed as missing.
    """
    kept = {key: data for key, data in given.items() if key in known and data.type.shape == known[key].shape}
    missing, unexpected = [key for key in needed if key not in given], [k for k in model_keys(given) if k not in known]
    return kept, Skipped(missing, unexpected, [key for key in given if key in known and key not in kept])


def averaged(given: Mapping[str, Lazy], source: str) -> dict[str, Lazy]:
    """Return a checkpoint's weights with the moving averages in place of the parameters, once averaging has begun.

    Before that, the weights stay as they are. A checkpoint that was trained without averages is an error, in which
    `source` names it.
    """
    require(HAS_AVERAGES in given, f"{source} holds no moving averages: train with ema")
    averages = {key.removeprefix(AVERAGE): data for key, data in given.items() if key.startswith(AVERAGE)}
    return {**given, **averages} if given[HAS_AVERAGES].load() else dict(given)


def match_weights(
    given: Mapping[str, Lazy], needed: Mapping[str, TensorType], optional: Mapping[str, TensorType], source: str
) -> dict[str, Lazy]:
    """Return the given weights converted to the model's types, or raise one error that lists the keys that do not fit.

    Each `needed` key must be given, and an `optional` key may be. `source` names the weights in the error.
    """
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
        if unexpected and not (missing or misfits):
            notes.append("if the model is a part of the one that was saved, pass strict=False")
        raise GraphcError(f"{source} does not fit the model", notes=notes)
    if integers := [k for k, t in known.items() if k in given and t.dtype.is_float and given[k].type.dtype.is_integer]:
        notes = [
            "they may be quantized, or the bits of 16-bit floats: dequantize them, or view them as those floats",
            "if they are the values themselves, convert them with x.astype('float32')",
        ]
        raise GraphcError(f"{source} has integers for float weights: {listing(integers, 5)}", notes=notes)
    return {key: _as_type(given[key], type, f"{source}: '{key}'") for key, type in known.items() if key in given}


def _as_type(data: Lazy, type: TensorType, what: str) -> Lazy:
    """Return a weight that is converted to this type as it is read. `what` names the weight if that fails."""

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
