"""Winograd's convolution, for any kernel and stride: `y = A ((G w) * (B x))` on each tile and axis.

A stride splits a convolution into phases of stride 1, whose points are laid side by side. The weight gradient is the
transpose's scheme with the roles of `w` and the result exchanged, so both gradients share `B dy`.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from graphc.ir import Array, Value, ceil_div, static
from graphc.ops.convolution import Conv, ConvWeightGrad
from graphc.ops.matmul import Gemm, TransposedMatMul
from graphc.passes.cpu.geometry import Axis, Problem
from graphc.passes.cpu.layout import blocked, padded
from graphc.targets.cpu.blocked import FromChannelsLast, ToChannelsLast
from graphc.targets.cpu.blocked_channels import BlockedAffine
from graphc.targets.cpu.unfolding import WinogradInput, WinogradOutput

# The finite points, by their number. Among multiples of 1/8, these amplify rounding least. With more, errors pass 1e-5.
POINTS = {
    1: (0,),
    2: (0.625, -0.625),
    3: (0, 1, -1),
    4: (0.375, -0.375, 1.25, -1.25),
    5: (0, 0.625, -0.625, 1.5, -1.5),
    6: (0.25, -0.375, 0.75, -1, 1.5, -2),
}
LONGEST_STRIDE = 8  # the transforms grow with its square


class Scheme(NamedTuple):
    """One axis. Tile t reads from `start + t * step`, and gives the next `len(a)` results."""

    a: Array
    g: Array
    b: Array
    start: int
    step: int
    count: int  # type: ignore[assignment]


@cache
def _toom_cook(outputs: int, taps: int) -> tuple[Array, Array, Array]:
    """A, G and B for `y[i] = sum(w[j] * x[i + j])`. G takes the divisions, so that A and B are exact in float32."""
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


def largest_tile(axis: Axis) -> int:
    return max(POINTS) + 2 - max(2, ceil_div(axis.kernel, axis.stride))


@cache
def scheme(axis: Axis, tile: int, transposed: bool) -> Scheme:
    """`tile` counts the positions of the forward convolution."""
    s, count = axis.stride, ceil_div(axis.phase_size if transposed else axis.positions, tile)
    parts: list[tuple[Sequence[int], range, range]] = []  # each phase's taps, inputs and outputs
    if transposed:
        start = min(min(taps) for taps in axis.phases() if taps)
        for e, taps in enumerate(axis.phases()):
            if taps:
                parts.append(
                    (list(taps.values()), range(min(taps) - start, max(taps) - start + tile), range(e, tile * s, s))
                )
    else:
        start = -axis.pad
        for first in range(min(s, axis.kernel)):
            parts.append((range(first, axis.kernel, s), range(first, (tile - 1) * s + axis.kernel, s), range(tile)))
    span, outputs = max(inputs[-1] for _, inputs, _ in parts) + 1, tile * s if transposed else tile
    placed = []
    for used, inputs, results in parts:
        a, g, b = _toom_cook(tile, len(used))
        placed.append((a.T @ np.eye(outputs)[results], g @ np.eye(axis.kernel)[used], b @ np.eye(span)[inputs]))
    a, g, b = map(np.vstack, zip(*placed, strict=True))
    return Scheme(a.T, g, b, start, tile if transposed else tile * s, count)


def is_possible(p: Problem) -> bool:
    plain = p.op.groups == 1 and p.op.dilations == (1, 1) and max(p.op.strides) <= LONGEST_STRIDE
    return plain and p.taps > 1 and min(map(largest_tile, p.axes)) >= 2


def _schemes(p: Problem) -> tuple[Scheme, Scheme]:
    rows, columns = (scheme(axis, tile, not isinstance(p.op, Conv)) for axis, tile in zip(p.axes, p.tile, strict=True))
    return rows, columns


def _points(x: Value, block: int, *schemes: Scheme, transposed: bool = False) -> Value:
    starts, steps, counts = zip(*((s.start, s.step, s.count) for s in schemes), strict=True)
    op = WinogradInput(starts, steps, counts, block if transposed else 0)
    return op(ToChannelsLast()(blocked(x, block)), *(s.b for s in schemes))


def convolve(p: Problem, block: int, x: Value, w: Value, bias: Value | None = None) -> Value:
    """A convolution or its transpose."""
    rows, columns = _schemes(p)
    forward, w = isinstance(p.op, Conv), padded(w, block, 0, 1)
    filters = Gemm(trans_b=True)(w.emitter.constant(np.kron(rows.g, columns.g)), w.reshape(-1, p.taps))
    points, filters = _points(x, block, rows, columns), filters.reshape(-1, *w.shape[:2])
    products = TransposedMatMul(trans_b=True)(points, filters) if forward else points @ filters
    sizes = tuple(axis.positions if forward else axis.size for axis in p.axes)
    y = FromChannelsLast(block)(WinogradOutput(sizes)(products, rows.a, columns.a))
    if bias is None:
        return y
    shift = padded(bias, block, 0)
    return BlockedAffine()(y, y.emitter.full(shift.type, 1), shift)


def weight_gradient(p: Problem, block: int, x: Value, dy: Value) -> Value:
    """The result is plain."""
    assert isinstance(p.op, ConvWeightGrad)
    rows, columns = _schemes(p)
    tiles = (s._replace(b=s.a.T, start=0, step=len(s.a)) for s in (rows, columns))
    products = _points(x, block, *tiles, transposed=True) @ _points(dy, block, rows, columns)
    points, channels, filters = static(products.shape)
    dw = Gemm(trans_a=True)(products.reshape(points, -1), np.kron(rows.g, columns.g))
    dw = dw.reshape(channels, filters, p.taps).slice(0, 0, p.channels).slice(1, 0, p.filters)
    return dw.swap_axes(0, 1).reshape(p.filters, p.channels, *p.op.kernel_shape)
