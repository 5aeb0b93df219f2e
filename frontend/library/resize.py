"""Nearest and linear resizing, as gathers with indices and weights that are worked out at compile time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from graphc import limits
from graphc.errors import require
from graphc.frontend.library.functions import gather
from graphc.frontend.library.registry import function
from graphc.ir import Array, Value, product, static


@function()
def resize(
    x: Value,
    size: Sequence[int] | None = None,
    scale: float | None = None,
    mode: Literal["nearest", "linear"] = "nearest",
    align_corners: bool = False,
) -> Value:
    """Resize the axes after `[N, C]` to `size`, or by `scale`, as PyTorch's `interpolate` does."""
    require((size is None) != (scale is None), "resize takes either a size or a scale")
    require(scale is None or 0 < scale < 2**64, f"cannot resize by {scale}")
    old = static(x.shape[2:], "resize")
    new = size or [math.floor(length * (scale or 0)) for length in old]
    require(len(new) == len(old) and min([*old, *new], default=0) >= 1, f"cannot resize {x.type} to {list(new)}")
    for axis, (length, count) in enumerate(zip(old, new, strict=True), 2):
        limits.check_table(length + count)
        places, step = np.arange(count), 1 / scale if scale else length / count
        if mode == "nearest":
            x = pick(x, axis, np.floor(places.astype(np.float32) * np.float32(step)))
        else:
            x = interpolate(
                x, axis, places * (length - 1) / max(count - 1, 1) if align_corners else (places + 0.5) * step - 0.5
            )
    return x


def pick(x: Value, axis: int, places: Array) -> Value:
    """The elements at these whole places along an axis; places outside it take the edge."""
    length = int(x.shape[axis])
    indices, repeats = np.clip(places, 0, length - 1).astype(np.int64), len(places) // length
    if not np.array_equal(indices, np.repeat(np.arange(length), repeats)):
        return gather(x, indices, axis)
    outer, inner = product(x.shape[: axis + 1]), product(x.shape[axis + 1 :])
    return (
        x.reshape(outer, 1, inner)
        .broadcast_to([outer, repeats, inner])
        .reshape(x.type.with_dim(axis, len(places)).shape)
    )


def interpolate(x: Value, axis: int, places: Array, width: float = 1.0, inside_only: bool = False) -> Value:
    """Values at fractional places along an axis, under a triangle that reaches `width` each way."""
    reach = math.ceil(width)
    limits.check_table(2 * reach * len(places))
    taps = np.floor(places)[None] + np.arange(1 - reach, reach + 1)[:, None]
    weights: Any = np.maximum(0, 1 - np.abs(taps - places) / width)
    if inside_only:
        weights *= (taps >= 0) & (taps < int(x.shape[axis]))
    weights /= np.maximum(weights.sum(0), 1e-30)
    terms = [
        pick(x, axis, at) * x.emitter.constant(w).along(axis, x.rank)
        for at, w in zip(taps, weights, strict=True)
        if w.any()
    ]
    require(terms, "every resized element lies outside the input")
    return sum(terms[1:], terms[0])
