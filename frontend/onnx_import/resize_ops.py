"""Converts ONNX's Resize and Upsample nodes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, cast, get_args

import numpy as np

from graphc import limits
from graphc.frontend.library import functions, resize
from graphc.frontend.onnx_import.context import OnnxNode
from graphc.frontend.onnx_import.registry import converts
from graphc.ir import Array, Dim, Sym, Value, static
from graphc.ir.types import Ints, normalize_axis
from graphc.ops.resizing import Resize, Rounding, Transform, nearest, source_places
from graphc.support.errors import require

Coordinates = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]  # fmt: skip
Mode = Literal["nearest", "linear", "cubic"]


@converts("Resize", "Upsample", fixed=(1, 2, 3), whole=True)
def resize_(
    n: OnnxNode,
    *,
    antialias: int = 0,
    axes: Ints = (),
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Mode = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
    scales: tuple[float, ...] = (),
) -> Value:
    """Convert a resize to one `Resize` op where that op can express it, and otherwise to gathers along each axis."""
    x, old = n.input(), n.opset < 11
    chosen = [normalize_axis(axis, x.rank) for axis in axes or range(x.rank)]
    port = 1 if old else 2
    factors = [float(factor) for factor in (n.array(port).ravel() if n.has(port) else scales)]
    sizes = [] if factors else n.dims(3)
    require(len(factors or sizes) == len(chosen), "it needs one scale or size for each axis")
    require(mode == "nearest" or x.dtype.is_float, f"{mode} resizing takes floats")
    if sizes and keep_aspect_ratio_policy != "stretch":
        pick = min if keep_aspect_ratio_policy == "not_larger" else max
        common = pick(int(size) / int(x.shape[axis]) for size, axis in zip(sizes, chosen, strict=True))
        sizes, factors = [int(common * int(x.shape[axis]) + 0.5) for axis in chosen], [common] * len(chosen)
    transform: Coordinates = "asymmetric" if old else coordinate_transformation_mode
    sizes = sizes or [_scaled(x.shape[axis], factor) for axis, factor in zip(chosen, factors, strict=True)]
    limits.check_table(sum(size for size in sizes if isinstance(size, int)))
    if transform != "tf_crop_and_resize" and sizes == [x.shape[axis] for axis in chosen]:
        return x  # as in onnxruntime and PyTorch, even where a scale of 1.1 would move the elements
    is_usual = not antialias and keep_aspect_ratio_policy == "stretch" and not (old and min(factors, default=1) < 1)
    if is_usual and (mode != "cubic" or (x.rank <= 4 and not exclude_outside)):
        by_axis = dict(zip(chosen, sizes, strict=True)), dict(zip(chosen, factors, strict=False))
        if (y := _as_one_op(x, *by_axis, mode, transform, "floor" if old else nearest_mode, cubic_coeff_a)) is not None:
            return y
    crops = transform == "tf_crop_and_resize"
    region: Any = n.array(1).reshape(2, -1).T.tolist() if crops and n.has(1) else [[0, 1]] * len(chosen)
    outside = []
    # Last axis first: it has the slowest gather, so it should see the tensor before it grows.
    for index, axis in reversed(list(enumerate(chosen))):
        if (factors[index] == 1 if factors else sizes[index] == x.shape[axis]) and region[index] == [0, 1]:
            continue
        length, *_ = static([x.shape[axis], *sizes[index : index + 1]], "Resize")
        count = int(sizes[index])
        require(length and count > 0, f"it cannot resize axis {axis} from {length} to {count}")
        limits.check_table(length + count)
        scale = factors[index] if factors else count / length
        places = _source_places(transform, length, count, scale, region[index])
        if mode == "nearest":
            x = resize.pick(x, axis, nearest(places, ("ceil" if scale < 1 else "floor") if old else nearest_mode))
        else:
            width = max(1, 1 / scale) if antialias else 1
            at = np.clip(places, 0, length - 1) if mode == "linear" and not antialias else places
            x = resize.interpolate(
                x, axis, at, width, bool(exclude_outside), cubic_coeff_a if mode == "cubic" else None
            )
        if crops:
            outside.append(n.b.constant((places < 0) | (places > length - 1)).along(axis, x.rank))
    for mask in outside:
        x = functions.where(mask, n.b.constant(extrapolation_value).astype(x.dtype), x)
    return x


def _scaled(length: Dim, factor: float) -> Dim:
    return resize.scaled(length, factor) if isinstance(length, Sym) else int(np.float32(length) * np.float32(factor))


def _as_one_op(
    x: Value,
    counts: Mapping[int, Dim],
    factors: Mapping[int, float],
    mode: Mode,
    transform: Coordinates,
    rounding: Rounding,
    cubic_slope: float,
) -> Value | None:
    """Resize `x` with one `Resize` op, or return None if that op cannot express the node.

    The op takes the usual forms, which resize floats along the axes after `[N, C]`. `counts` and `factors` hold the new
    sizes and the scales by axis.
    """
    shape = tuple(counts.get(axis, dim) for axis, dim in enumerate(x.shape))
    scales = tuple(factors.get(axis, 1.0) for axis in range(x.rank))
    keeps_channels = shape[:2] == x.shape[:2] and scales[:2] == (1, 1)
    if not x.dtype.is_float or not 3 <= x.rank <= 5 or not keeps_channels or transform not in get_args(Transform):
        return None
    scales = () if all(scale.is_integer() for scale in scales) else scales[2:]
    if not resize.agrees_on_sizes(x.shape[2:], shape[2:], scales):
        return None
    return Resize(shape[2:], mode, cast(Transform, transform), rounding, scales, cubic_slope)(x)


def _source_places(transform: Coordinates, length: int, count: int, scale: float, region: list[float]) -> Array:
    """Return the fractional position in the input of each of the `count` elements of a resized axis.

    `length` is the axis's old length. Only "tf_crop_and_resize" uses `region`, the crop's start and end as shares of
    the axis.
    """
    out, (start, end) = np.arange(count, dtype=np.float32), region
    match transform:
        case "tf_half_pixel_for_nn":
            return (out + 0.5) / np.float32(scale)
        case "tf_crop_and_resize":
            return (start + (end - start) * (out / (count - 1) if count > 1 else out + 0.5)) * (length - 1)
        case "half_pixel_symmetric":
            return length / 2 * (1 - count / (scale * length)) + (out + 0.5) / np.float32(scale) - 0.5
    return source_places(transform, length, count, scale)
