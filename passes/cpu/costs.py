"""Estimated nanoseconds for each way to compute a convolution, from its shapes alone.

The constants were fitted on two AVX2 cores. Only their ratios matter, and products are taken to scale with the block.
"""

from __future__ import annotations

import itertools
import math

from graphc.ir import ceil_div
from graphc.ops.convolution import Conv, ConvTranspose, ConvWeightGrad
from graphc.passes.cpu import direct, winograd
from graphc.passes.cpu.geometry import Problem
from graphc.targets.cpu.algorithms import Chosen, with_algorithm

KERNEL = 2000.0  # to start one
COPY = 0.1  # an element, from and to the cache
TO_CHANNELS_LAST = 0.25  # that kernel runs on one thread
STORED = 2.0  # the price of memory, for an element that Winograd's form adds to a constant filter
TILE_ROWS = 128  # about how many rows of a product one batch tile has


def _products(count: float, block: int, efficiency: float = 1) -> float:
    """For `count` multiply-adds."""
    return count / (11.5 * block * efficiency)


def _gemm(rows: int, inner: int, columns: int, block: int) -> float:
    """The kernel first packs its right operand."""
    return _products(rows * inner * columns, block, 0.97 * inner / (inner + 6)) + 0.2 * inner * columns * (
        1 + rows // TILE_ROWS
    )


def _transposed_gemm(rows: int, inner: int, columns: int, block: int) -> float:
    """The kernel also transposes its left operand, for every 128 columns."""
    moves = 0.3 * rows * inner * ceil_div(columns, 128) + 0.1 * inner * columns
    return _products(rows * inner * columns, block, 0.97) + moves + 0.3 * rows * columns * (inner // TILE_ROWS)


def _whole(count: int, block: int) -> int:
    return count + -count % block


def plain_cost(p: Problem, block: int) -> float:
    """On onnxruntime's own NCHW kernels, which unfold each image for a matrix product."""
    inner, out = p.channels // p.op.groups, p.filters // p.op.groups
    products, unfolded = p.positions * p.taps * inner * p.filters, p.positions * p.taps * p.channels
    if isinstance(p.op, ConvWeightGrad):
        return (
            4 * KERNEL
            + _products(products, block, 0.5)
            + 1.5 * unfolded
            + p.pixels * p.channels
            + p.positions * p.filters
        )
    moves = 0.2 if p.taps == 1 and p.op.strides == (1, 1) else 0.6 if isinstance(p.op, Conv) else 1.0
    return (
        KERNEL + _products(products, block, 0.9 * out / (out + 4)) + moves * unfolded + COPY * p.positions * p.filters
    )


def _direct(p: Problem, block: int, trained: bool) -> float:
    filters = _whole(p.filters // p.op.groups, block) * p.op.groups
    channels = p.channels if p.channels < block else _whole(p.channels // p.op.groups, block)
    weights = p.taps * (_whole(p.channels, block) if p.depthwise else channels * filters)
    x, y = p.pixels * _whole(p.channels, block), p.positions * _whole(p.filters, block)
    rate = 0.3 if p.depthwise else min(1, filters / (3 * block))  # it works on four blocks of filters at once
    width = p.axes[1].positions
    if isinstance(p.op, ConvWeightGrad):
        rate *= 0.9 * (width / (width + 1.5) if p.taps > 1 else 1)
        chunks = 1 if p.taps == 1 else ceil_div(p.batch, block - 1)
        return (
            (3 + 3 * chunks) * KERNEL
            + _products(p.positions * weights, block, rate)
            + 0.3 * x
            + COPY * y
            + 0.5 * weights
        )
    cost = KERNEL + _products(p.positions * weights, block, rate * (width / (width + 0.5) if p.taps > 1 else 1))
    cost += (2 * KERNEL + 0.5 * weights) * trained
    phases = math.prod(p.op.strides)
    return cost + (2 * phases * KERNEL + 0.35 * x if isinstance(p.op, ConvTranspose) and phases > 1 else 0)


def _by_gemm(p: Problem, block: int) -> float:
    channels, filters = _whole(p.channels, block), _whole(p.filters, block)
    moves = TO_CHANNELS_LAST * p.pixels * channels + TO_CHANNELS_LAST * p.positions * filters
    moves += p.positions * p.taps * (COPY * channels + 4) + p.taps * channels * filters
    return 6 * KERNEL + moves + _transposed_gemm(filters, p.positions, p.taps * channels, block)


def _winograd(p: Problem, tile: tuple[int, ...], block: int, trained: bool) -> float:
    forward = isinstance(p.op, Conv)
    rows, columns = (winograd.scheme(axis, size, not forward) for axis, size in zip(p.axes, tile, strict=True))
    tiles, points = p.batch * rows.count * columns.count, len(rows.g) * len(columns.g)
    channels, filters = _whole(p.channels, block), _whole(p.filters, block)

    def transform(first: tuple[int, ...], second: tuple[int, ...], width: int) -> float:
        """Two thin products, each bound by what it reads and writes, and the gather beside them."""
        (a, b), (c, d) = first, second
        moved = 0.06 * (b * d + 2 * a * d + a * c) + _products(a * b * d + a * c * d, block, 0.8)
        return tiles * (width * moved + min(a * c, b * d) * (COPY * width + 4))

    source, target = (channels, filters) if forward else (filters, channels)
    cost = 10 * KERNEL + 0.3 * points * channels * filters + transform(rows.a.shape, columns.a.shape, target)
    cost += 0 if trained else STORED * (points - p.taps) * channels * filters
    read = transform(rows.b.shape, columns.b.shape, source)
    read += TO_CHANNELS_LAST * (p.pixels if forward else p.positions) * source
    if isinstance(p.op, ConvWeightGrad):
        cost += (TO_CHANNELS_LAST + 2 * COPY) * p.pixels * channels + p.taps * channels * filters
        cost += points * (_gemm(channels, tiles, filters, block) + 0.3 * channels * filters * (tiles // TILE_ROWS))
    else:
        cost += COPY * (p.positions if forward else p.pixels) * target + points * _gemm(tiles, source, target, block)
    return cost + read * (1 if forward else 0.5)  # the two gradients share their transform of dy


def blocked_costs(p: Problem, block: int, trained: bool) -> dict[Chosen, float]:
    """The op with each algorithm that can compute it between blocked images. A `trained` filter moves on each run."""
    costs: dict[Chosen, float] = {}
    if direct.is_possible(p, block):
        costs[with_algorithm(p.op, "direct")] = _direct(p, block, trained)
    if isinstance(p.op, ConvWeightGrad) and p.op.groups == 1:
        costs[with_algorithm(p.op, "gemm")] = _by_gemm(p, block)
    if winograd.is_possible(p):
        caution = 1.35 if p.batch == 1 else 1  # one image is not tiled, so its transforms raise the peak
        for tile in itertools.product(*(range(2, winograd.largest_tile(axis) + 1) for axis in p.axes)):
            costs[with_algorithm(p.op, "winograd", tile)] = _winograd(p, tile, block, trained) * caution
    return costs
