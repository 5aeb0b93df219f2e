"""Estimates the time of each way to compute a convolution, in the time of one vector's multiply-add."""

from __future__ import annotations

import math
from typing import NamedTuple

from graphc.ir import ceil_div
from graphc.ir.types import Ints
from graphc.targets.cpu.axes import Axis
from graphc.targets.cpu.filters import PANEL
from graphc.targets.cpu.winograd import scheme

PIXEL = 5  # to read or write a vector of one pixel in a band
POINT = 11  # to transform a vector of one point, and to store and load it
FILTER_VECTOR = 12  # to bring a vector of a packed filter from memory, or to put it there
MORE_ROUNDING = 1.03  # what an axis with seven points must gain, since it doubles the error
START = 40_000  # of Winograd's form: on tiny images it gains nothing, and it rounds worse


class Problem(NamedTuple):
    """A problem holds the sizes of a convolution to estimate. For a gradient they are the forward convolution's."""

    axes: tuple[Axis, Axis]
    batch: int
    positions: Ints
    channels: int
    filters: int
    transposed: bool = False
    filter_passes: int = 1  # a filter that changes is packed and then read

    @property
    def vectors(self) -> tuple[int, int]:
        """Return the number of vectors in a pixel of the operand, and in a pixel of the result."""
        counts = ceil_div(self.channels, PANEL), ceil_div(self.filters, PANEL)
        return counts[::-1] if self.transposed else counts

    @property
    def filter_vectors(self) -> int:
        """Return the number of vectors that the filter has for one tap or one Winograd point."""
        return (self.filters if self.transposed else self.channels) * self.vectors[1]

    def products(self, points: int, rows: float) -> float:
        """Return the time to multiply `rows` rows by the filter at each of `points` taps or points, and to read it."""
        return points * self.filter_vectors * (rows + FILTER_VECTOR * self.filter_passes)


def direct_cost(p: Problem, speedup: int = 1) -> float:
    """Return the estimated time of the convolution in its direct form.

    `speedup` is that of a microkernel for narrower operands, which Winograd's form cannot take.
    """
    rows, (y, x) = p.batch * math.prod(p.positions), p.axes
    return (
        p.products(y.kernel * x.kernel, rows) / speedup
        + rows * y.kernel * min(x.stride, x.kernel) * p.vectors[0] * PIXEL
    )


def winograd_cost(p: Problem, tile: Ints) -> float:
    """Return the estimated time of Winograd's form with this tile, plus a charge for its worse rounding."""
    y, x = (scheme(axis, size, p.transposed) for axis, size in zip(p.axes, tile, strict=True))
    tiles, points = p.batch * math.prod(map(ceil_div, p.positions, tile)), y.points * x.points
    transforms = points * sum(p.vectors) * POINT + y.span * x.step * p.vectors[0] * PIXEL
    needed = 1.0  # the share of the products that reach a result
    for each, count, size in zip((y, x), p.positions, tile, strict=True):
        spare = each.spare_points(count * each.results // size)
        needed *= 1 - len(spare) / (each.points * ceil_div(count, size))
    rounding = MORE_ROUNDING ** sum(
        size + ceil_div(axis.kernel, axis.stride) > 7 for axis, size in zip(p.axes, tile, strict=True)
    )
    return START + (p.products(points, tiles * needed) + tiles * transforms) * rounding
