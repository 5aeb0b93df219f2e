"""Implements nearest, linear and cubic resizing.

The forms that the resize op lacks become gathers, with tables that are made at compile time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from graphc import limits
from graphc.frontend.library.functions import gather
from graphc.frontend.library.registry import function
from graphc.ir import Array, Dim, Shape, Sym, Value, product, static
from graphc.ir.dims import at_most, divide
from graphc.ops.resizing import Resize, ResizeAxis, cubic
from graphc.support.errors import require

SMALL_IMAGE = 128  # the height plus the width of a result


@function()
def resize(
    x: Value,
    size: Sequence[Dim] | None = None,
    scale: float | None = None,
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    align_corners: bool = False,
) -> Value:
    """Resize the axes after `[N, C]` to `size`, or by `scale`, as PyTorch's `interpolate` does."""
    require((size is None) != (scale is None), "resize takes either a size or a scale")
    require(scale is None or 0 < scale < 2**64, f"cannot resize by {scale}")
    old = x.shape[2:]
    new = tuple(size or [scaled(length, scale or 0) for length in old])
    valid = len(new) == len(old) > 0 and not any(at_most(dim, 0) for dim in old + new)
    require(valid, f"cannot resize {x.type} to {list(new)}")
    limits.check_table(sum(dim for dim in old + new if isinstance(dim, int)))
    if mode == "nearest":
        return resize_nearest(x, [scale] * len(old)) if scale else _nearest(x, new, [0.0] * len(old))
    scales = (scale,) * len(old) if scale and not scale.is_integer() else ()
    if len(old) <= (3 if mode == "linear" else 2) and agrees_on_sizes(old, new, scales):
        return Resize(new, mode, "align_corners" if align_corners else "half_pixel", scales=scales)(x)
    for axis, (length, count) in enumerate(zip(old, new, strict=True), 2):
        if mode == "linear" and length == count:  # PyTorch leaves such an axis alone, even at a scale of 1.1
            continue
        length, count = static([length, count], "resize")
        outs, step = np.arange(count), 1 / scale if scale else length / count
        places = outs * (length - 1) / max(count - 1, 1) if align_corners else (outs + 0.5) * step - 0.5
        x = interpolate(x, axis, places, cubic_slope=Resize.cubic_slope if mode == "cubic" else None)
    return x


def resize_nearest(x: Value, scales: Sequence[float], is_channels_last: bool = False) -> Value:
    """Resize each axis after `[N, C]` by its scale, to the nearest element, as PyTorch does on the CPU.

    PyTorch has a second kernel for small images, and for images that it holds with their channels last. That kernel
    ignores the scale of an axis whose length stays or doubles.
    """
    old = x.shape[2:]
    new = [scaled(length, scale) for length, scale in zip(old, scales, strict=True)]
    if is_channels_last or (len(new) == 2 and at_most(sum(new), SMALL_IMAGE)):
        scales = [
            0.0 if count in (length, 2 * length) else scale
            for length, count, scale in zip(old, new, scales, strict=True)
        ]
    return _nearest(x, new, scales)


def _nearest(x: Value, sizes: Sequence[Dim], scales: Sequence[float]) -> Value:
    """Resize the axes after `[N, C]` to `sizes` by nearest elements. A scale of 0 stands for the ratio of the sizes."""
    for axis, (count, scale) in enumerate(zip(sizes, scales, strict=True), 2):
        repeats = divide(count, x.shape[axis])
        if isinstance(repeats, int) and repeats.bit_count() == 1 and scale in (0, repeats):
            x = repeat(x, axis, repeats)  # float32 holds its step exactly
        else:
            x = ResizeAxis(axis, count, scale)(x)
    return x


def scaled(length: Dim, scale: float) -> Dim:
    """Return `floor(length * scale)`.

    An open length needs a scale that float32 multiplies exactly, such as 2, 1.5 or 0.25. With any other scale, it
    raises `UnknownSizeError`.
    """
    numerator, denominator = scale.as_integer_ratio()
    if isinstance(length, Sym) and denominator <= 256 and not 1 < scale < 1.5:
        return length * numerator // denominator
    return math.floor(static([length], f"resizing by {scale}")[0] * scale)


def agrees_on_sizes(old: Shape, new: Shape, scales: Sequence[float]) -> bool:
    """Say whether ONNX's Resize with these scales would resize the shape `old` to `new`.

    It would not if a scale other than 1 keeps the size, since onnxruntime skips such a resize. The shapes and the
    scales cover the same axes. Without scales, the answer is yes.
    """
    for length, count, scale in zip(old, new, scales, strict=False):
        if isinstance(length, int) and scale != 1 and count == length:
            return False
        if isinstance(length, int) and count != int(np.float32(length) * np.float32(scale)):
            return False
    return True


def repeat(x: Value, axis: int, count: int) -> Value:
    """Repeat each element `count` times along an axis, as NumPy's `repeat` does."""
    outer, inner = product(x.shape[: axis + 1]), product(x.shape[axis + 1 :])
    repeated = x.reshape(outer, 1, inner).broadcast_to([outer, count, inner])
    return repeated.reshape(x.type.with_dim(axis, x.shape[axis] * count).shape)


def pick(x: Value, axis: int, places: Array) -> Value:
    """Return the elements at these whole positions along an axis. A position outside the axis takes the edge."""
    length = int(x.shape[axis])
    indices, repeats = np.clip(places, 0, length - 1).astype(np.int64), len(places) // length
    if not np.array_equal(indices, np.repeat(np.arange(length), repeats)):
        return gather(x, indices, axis)
    return repeat(x, axis, repeats)


def interpolate(
    x: Value, axis: int, places: Array, width: float = 1.0, inside_only: bool = False, cubic_slope: float | None = None
) -> Value:
    """Interpolate `x` at fractional positions along an axis.

    The filter is a triangle, or a cubic if `cubic_slope` is given, and is stretched by `width`. With `inside_only`,
    taps outside the axis get no weight; otherwise they repeat the edge.
    """
    reach = math.ceil(width if cubic_slope is None else 2 * width)
    limits.check_table(2 * reach * len(places))
    taps = np.floor(places)[None] + np.arange(1 - reach, reach + 1)[:, None]
    distances = np.abs(taps - places) / width
    weights: Any = np.maximum(0, 1 - distances) if cubic_slope is None else cubic(distances, cubic_slope)
    if inside_only:
        weights *= (taps >= 0) & (taps < int(x.shape[axis]))
    weights /= np.maximum(weights.sum(0), 1e-30)
    terms = [
        pick(x, axis, at) * x.emitter.constant(w, x.dtype).along(axis, x.rank)
        for at, w in zip(taps, weights, strict=True)
        if w.any()
    ]
    require(terms, "every resized element lies outside the input")
    return sum(terms[1:], terms[0])
