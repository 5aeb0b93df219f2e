"""Derives the matrices of Winograd's convolution, for any kernel and stride: `y = A ((G w) * (B x))` on each axis.

A stride splits a convolution into phases of stride 1, whose points are laid side by side. The filter's gradient is the
same scheme transposed: `dw = G' ((A' dy) * (B x))`.

The error is up to about 1e-5 of a tile's largest result, where a direct convolution's is about 1e-6.
winograd_exceptions.c computes the tiles that hold a NaN, an infinity or an outlier directly.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from graphc.ir import Array, Dim, ceil_div
from graphc.support.errors import require
from graphc.targets.cpu.axes import Axis

# The finite points, by their number. Among multiples of 1/8, these amplify rounding least. With more, errors pass 1e-5.
POINTS = {
    1: (0,),
    2: (0.625, -0.625),
    3: (0, 1, -1),
    4: (0.375, -0.375, 1.25, -1.25),
    5: (0, 0.625, -0.625, 1.5, -1.5),
    6: (0.25, -0.375, 0.75, -1, 1.5, -2),
}
LONGEST_STRIDE = 4
MOST_POINTS = 12  # on one axis, over all phases: the transforms are written out. As in kernel.h


class Scheme(NamedTuple):
    """Holds Winograd's matrices A, G and B for one axis.

    Tile t reads `span` pixels from `start + t * step`, and gives the next `results` results.
    """

    a: Array
    g: Array
    b: Array
    start: int
    step: int
    to_taps: Array  # takes a filter's points back to its taps, so it is a left inverse of `g`
    windows: list[range]  # the pixels of the tile on which each of its results depends

    @property
    def points(self) -> int:
        return len(self.b)

    @property
    def span(self) -> int:
        return int(self.b.shape[1])

    @property
    def results(self) -> int:
        return len(self.a)

    def spare_points(self, size: Dim) -> list[int]:
        """Return the points of the last tile that reach no result, on an axis with `size` results.

        There are none if `size` is open or fills its last tile.
        """
        inside = size % self.results if isinstance(size, int) else 0
        return [point for point in range(self.points) if inside and not self.a[:inside, point].any()]


@cache
def _toom_cook(outputs: int, taps: int) -> tuple[Array, Array, Array]:
    """Return the matrices A, G and B for `y[i] = sum(w[j] * x[i + j])`.

    `outputs` counts the results `y`, and `taps` the weights `w`. G takes the divisions, so that A and B are exact in
    float32.
    """
    if taps == 1:
        return np.eye(outputs), np.ones((outputs, 1)), np.eye(outputs)
    points = np.array(POINTS[outputs + taps - 2], float)
    a, g = (np.vstack([np.vander(points, n, increasing=True), np.eye(n)[-1]]) for n in (outputs, taps))
    b = np.zeros((len(a), len(a)))
    b[-1] = np.poly(points)[::-1]
    for i, point in enumerate(points):
        others = np.delete(points, i)
        b[i, :-1] = np.atleast_1d(np.poly(others))[::-1]
        g[i] /= np.prod(point - others)
    return a.T, g, b


@cache
def _to_taps(outputs: int, taps: int) -> Array:
    """Return a left inverse of G. Each tap is taken from the few points whose rounding errors disturb it least."""
    g, candidates = _toom_cook(outputs, taps)[1], []
    for points in map(list, itertools.combinations(range(len(g)), taps)):
        candidates.append(np.linalg.inv(g[points]) @ np.eye(len(g))[points])
    best = np.argmin(np.abs(candidates) @ abs(g).sum(1), axis=0)
    inverse = np.array(candidates)[best, range(taps)]
    return np.where(abs(inverse) < 1e-9, 0, inverse)


def tile_sizes(axis: Axis) -> range:
    """Return the numbers of positions that a tile can have on this axis; none if Winograd's form does not apply.

    Each phase takes a point for each position, and one more for each tap after its first.
    """
    if axis.dilation > 1 or axis.stride > LONGEST_STRIDE:
        return range(0)
    phases, longest = min(axis.stride, axis.kernel), ceil_div(axis.kernel, axis.stride)
    return range(1, min(max(POINTS) + 2 - longest, (MOST_POINTS - axis.kernel) // phases + 1) + 1)


@cache
def scheme(axis: Axis, tile: int, transposed: bool) -> Scheme:
    """Return Winograd's scheme for one axis of a convolution or of its transpose.

    `tile` counts the positions of the forward convolution in a tile, also for the transpose. One that is not among
    `tile_sizes(axis)` raises a GraphcError.
    """
    require(tile in tile_sizes(axis), f"Winograd's tiles of {tile} do not fit this window")
    s = axis.stride
    parts: list[tuple[Sequence[int], range, range]] = []  # each phase's taps, inputs and outputs
    if transposed:
        phases = {remainder: phase for remainder, phase in enumerate(axis.phases(True)) if phase.taps}
        start = min(phase.first for phase in phases.values())
        for remainder, (taps, first, _) in phases.items():
            inputs = range(first - start, first - start + len(taps) + tile - 1)
            parts.append((taps, inputs, range(remainder, tile * s, s)))
    else:
        start = -axis.pad
        for first in range(min(s, axis.kernel)):
            parts.append((range(first, axis.kernel, s), range(first, (tile - 1) * s + axis.kernel, s), range(tile)))
    span, outputs = max(inputs[-1] for _, inputs, _ in parts) + 1, tile * s if transposed else tile
    placed, to_taps, windows = [], [], [range(0)] * outputs
    for used, inputs, results in parts:
        a, g, b = _toom_cook(tile, len(used))
        placed.append((a.T @ np.eye(outputs)[results], g @ np.eye(axis.kernel)[list(used)], b @ np.eye(span)[inputs]))
        to_taps.append(np.eye(axis.kernel)[list(used)].T @ _to_taps(tile, len(used)))
        if transposed:
            for i, result in enumerate(results):
                windows[result] = inputs[i : i + len(used)]
    if not transposed:
        windows = [range(i * s, i * s + axis.kernel) for i in range(tile)]
    a, g, b = map(np.vstack, zip(*placed, strict=True))
    return Scheme(a.T, g, b, start, tile if transposed else tile * s, np.hstack(to_taps), windows)
