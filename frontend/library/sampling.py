"""Implements `grid_sample`, which samples an image at positions that are computed at run time."""

from __future__ import annotations

import functools
import itertools
import operator
from typing import Literal

from graphc.frontend.builder import builder_of
from graphc.frontend.library.functions import arange, where
from graphc.frontend.library.registry import function
from graphc.ir import Dim, Value, i64, product
from graphc.ir.dims import maximum
from graphc.ops.elementwise import Floor, Maximum, Minimum
from graphc.ops.indexing import Gather
from graphc.ops.quantization import rounded
from graphc.ops.resizing import Resize
from graphc.support.errors import require

Mode = Literal["nearest", "linear", "cubic"]
Padding = Literal["zeros", "border", "reflection"]
Tap = tuple[Value, Value, Value]  # an index on one axis, its weight, and whether it lies inside the image


@function()
def grid_sample(
    x: Value, grid: Value, mode: Mode = "linear", padding: Padding = "zeros", align_corners: bool = False
) -> Value:
    """Sample `x` of `[N, C, H, W]` at the positions in `grid`, as PyTorch does. `grid` is `[N, ..., 2]`, with positions
    from -1 to 1, across and then down.
    """
    count = x.rank - 2
    grid = builder_of(x).conformed(grid, (x.shape[0], *grid.shape[1:])) if x.rank and grid.rank else grid
    fits = count >= 1 and grid.rank == x.rank and grid.shape[0] == x.shape[0] and grid.shape[-1] == count
    require(fits and x.dtype.is_float and grid.dtype.is_float, f"cannot sample {x.type} at {grid.type}")
    wide, sizes = x.dtype.accumulator, x.shape[2:]
    rows = x.astype(wide).transpose(0, *range(2, x.rank), 1).reshape(x.shape[0] * product(sizes), x.shape[1])
    places = [grid[..., count - 1 - axis].astype(wide) for axis in range(count)]
    taps = [_taps(*pair, mode, padding, align_corners) for pair in zip(places, sizes, strict=True)]
    terms = []
    for corner in itertools.product(*taps):
        row = arange(x.shape[0]).along(0, x.rank - 1)
        for (index, _, _), size in zip(corner, sizes, strict=True):
            row = row * size + index
        weight = functools.reduce(operator.mul, (weight for _, weight, _ in corner))
        is_inside = functools.reduce(operator.and_, (flags for _, _, flags in corner))
        terms.append(where(is_inside[..., None], Gather(0)(rows, row), 0) * weight[..., None])
    return sum(terms[1:], terms[0]).transpose(0, x.rank - 1, *range(1, x.rank - 1)).astype(x.dtype)


def _taps(place: Value, size: Dim, mode: Mode, padding: Padding, align_corners: bool) -> list[Tap]:
    """Return the taps along one axis that interpolate a position from -1 to 1: one for nearest, two for linear, four
    for cubic.

    A tap is an index that is clamped to the axis, its weight, and whether it lay inside the image before clamping.
    """
    place = (place + 1) / 2 * (size - 1) if align_corners else ((place + 1) * size - 1) / 2
    if mode != "cubic":
        place = _inside(place, size, padding, align_corners)
    below = Floor()(place)
    share = place - below
    if mode == "nearest":
        taps = [(rounded(place), place.emitter.full(place.type, 1))]
    elif mode == "linear":
        taps = [(below, 1 - share), (below + 1, share)]
    else:
        slope = Resize.cubic_slope
        near = [((slope + 2) * d - (slope + 3)) * d * d + 1 for d in (share, 1 - share)]
        far = [slope * (((d - 5) * d + 8) * d - 4) for d in (share + 1, 2 - share)]
        weights = zip(range(-1, 3), (far[0], *near, far[1]), strict=True)
        taps = [(_inside(below + offset, size, padding, align_corners), weight) for offset, weight in weights]
    return [
        (Minimum()(Maximum()(at.astype(i64), 0), size - 1), weight, (at >= 0) & (at <= size - 1)) for at, weight in taps
    ]


def _inside(place: Value, size: Dim, padding: Padding, align_corners: bool) -> Value:
    """Bring a position in pixels into the image, by clamping or reflecting it. With "zeros" padding it stays
    as it is.
    """
    if padding == "zeros":
        return place
    if padding == "reflection":
        low, span = (0, maximum(size - 1, 1)) if align_corners else (-0.5, size)
        place = low + (span - abs((place - low) % (2 * span) - span))
    last = place.emitter.lift(size - 1, place.dtype)
    return where(place <= 0, 0, where(place >= last, last, place))
