"""Ops on `[N, H, W, C]` that turn a convolution into matrix products: unfolding, and Winograd's transforms."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphc.errors import require
from graphc.ir import (
    Array,
    Copy,
    Examples,
    Op,
    Samples,
    Shape,
    Split,
    TensorType,
    Value,
    ceil_div,
    f32,
    register,
    static,
)
from graphc.ir.types import Ints
from graphc.ops.indexing import Gather
from graphc.ops.shapes import Concat
from graphc.targets.cpu.blocked import FromBlocked, FromChannelsLast


def _check_floats(name: str, ranks: Ints, *types: TensorType) -> None:
    valid = all(x.dtype is f32 and x.rank == rank and x.size != 0 for x, rank in zip(types, ranks, strict=True))
    require(valid, f"{name} cannot take {', '.join(map(str, types))}")


def _on_both_axes(rows: Value, columns: Value, x: Value) -> Value:
    """Multiply the first axis of `x` by `rows` and the second by `columns`. The result has three axes."""
    half = rows @ x.reshape(rows.shape[1], -1)
    return columns @ half.reshape(rows.shape[0], columns.shape[1], -1)


@dataclass(frozen=True)
class Tiled(Op):
    """Reads `counts` windows on each axis, `steps` apart. The first starts at `starts`; outside the image is zero."""

    differentiable = False
    starts: Ints
    steps: Ints
    counts: Ints

    def check(self, x: TensorType) -> int:
        """The number of windows in the batch."""
        valid = len(self.starts) == len(self.steps) == len(self.counts) == 2 and min(self.counts) >= 1
        require(valid, "invalid window attributes")
        return int(x.shape[0]) * math.prod(self.counts)

    def pixels(self, shape: Ints, window: Ints, dilations: Ints = (1, 1)) -> Array:
        """`[*window, N, *counts]`: which of the batch's pixels each window holds, or -1."""
        n, h, w, _ = shape
        ys, xs = (
            np.add.outer(np.arange(size) * dilation, start + np.arange(count) * step)
            for size, dilation, start, count, step in zip(
                window, dilations, self.starts, self.counts, self.steps, strict=True
            )
        )
        ys, xs = ys[:, None, None, :, None], xs[None, :, None, None, :]
        inside = (ys >= 0) & (ys < h) & (xs >= 0) & (xs < w)
        return np.where(inside, (np.arange(n)[:, None, None] * h + ys) * w + xs, -1)

    @staticmethod
    def take(x: Array, pixels: Array) -> Any:
        return np.pad(x.reshape(-1, x.shape[3]), [(0, 1), (0, 0)])[pixels]

    def gather(self, x: Value, window: Ints, pixels: Callable[[Ints], Array], shape: Shape) -> Value:
        """`pixels` gives a table of this shape for the images."""
        rows, images = x.reshape(-1, x.shape[3]), static(x.shape)
        if pixels((1, *images[1:])).min() < 0:
            # With memory of its own, the row of zeros can be placed behind the image, and nothing large is copied.
            rows = Concat(0)(rows, Copy()(x.emitter.constant(np.zeros((1, images[3])))))
        return Gather(0)(rows, x.emitter.table((self, window, images[:3]), shape, lambda: pixels(images)))


@register
class Unfold(Tiled):
    """One row for each window, holding its pixels."""

    name = "unfold"
    window: Ints
    dilations: Ints

    def _pixels(self, shape: Ints) -> Array:
        return self.pixels(shape, self.window, self.dilations).reshape(math.prod(self.window), -1).T

    def infer(self, x: TensorType) -> TensorType:
        _check_floats(self.name, (4,), x)
        require(len(self.window) == len(self.dilations) == 2 and min(self.window) >= 1, "invalid window attributes")
        return f32[self.check(x), math.prod(self.window) * x.shape[3]]

    def evaluate(self, x: Array) -> Any:
        pixels = self._pixels(x.shape)
        return self.take(x, pixels).reshape(len(pixels), -1)

    def splits(self, result: TensorType, x: TensorType) -> Iterator[Split]:
        yield Split((0,), 0)

    def expand(self, x: Value) -> Value:
        return self.gather(x, self.window, self._pixels, (self.check(x.type), math.prod(self.window))).reshape(
            self.infer(x.type).shape
        )

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls((-1, 0), (2, 1), (3, 4), (3, 2), (1, 2)), s.normal(2, 5, 5, 3)


@register
class WinogradInput(Tiled):
    """`rows @ window @ columns.T` of each window, as `[points, windows, C]`.

    With the CPU's `block`, it is `[points, C, windows]`: two layout kernels transpose faster than a product does.
    """

    name, operands = "winograd_input", ("x", "rows", "columns")
    block: int = 0

    def infer(self, x: TensorType, rows: TensorType, columns: TensorType) -> TensorType:
        _check_floats(self.name, (4, 2, 2), x, rows, columns)
        matrix = (self.check(x), x.shape[3])
        return f32[rows.shape[0] * columns.shape[0], *(matrix[::-1] if self.block else matrix)]

    def evaluate(self, x: Array, rows: Array, columns: Array) -> Any:
        windows = self.take(x, self.pixels(x.shape, (rows.shape[1], columns.shape[1])))
        points = np.einsum("pi,qj,ij...->pq...", rows, columns, windows, optimize=True)
        points = points.reshape(len(rows) * len(columns), -1, x.shape[3])
        return points.mT if self.block else points

    def splits(self, result: TensorType, *types: TensorType) -> Iterator[Split]:
        yield Split((0, None, None), 2 if self.block else 1)

    def expand(self, x: Value, rows: Value, columns: Value) -> Value:
        window = static((rows.shape[1], columns.shape[1]))
        windows = self.gather(x, window, lambda shape: self.pixels(shape, window), (*window, self.check(x.type)))
        if self.block:
            windows = FromChannelsLast(self.block)(windows.reshape(-1, 1, self.check(x.type), x.shape[3]))
            windows = FromBlocked(int(x.shape[3]))(windows)
        return _on_both_axes(rows, columns, windows).reshape(self.infer(x.type, rows.type, columns.type).shape)

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls((-1, 0), (2, 3), (3, 2)), s.normal(2, 5, 6, 3), s.normal(4, 4), s.normal(5, 3)


@register
class WinogradOutput(Op):
    """From `[points, tiles, C]` to images of `sizes`, each tile being `rows @ points @ columns.T`."""

    name, operands, differentiable = "winograd_output", ("x", "rows", "columns"), False
    sizes: Ints

    def _counts(self, tile: Ints) -> Ints:
        return tuple(ceil_div(size, step) for size, step in zip(self.sizes, tile, strict=True))

    def _places(self, tile: Ints, tiles: int) -> Array:
        """`[N, H, W]`: where each pixel is among `[*tile, tiles]`."""
        counts = self._counts(tile)
        places = np.arange(math.prod(tile) * tiles).reshape(*tile, -1, *counts).transpose(2, 3, 0, 4, 1)
        return places.reshape(-1, counts[0] * tile[0], counts[1] * tile[1])[:, : self.sizes[0], : self.sizes[1]]

    def infer(self, x: TensorType, rows: TensorType, columns: TensorType) -> TensorType:
        _check_floats(self.name, (3, 2, 2), x, rows, columns)
        require(len(self.sizes) == 2 and min(self.sizes) >= 1, "invalid image size")
        batch, rest = divmod(int(x.shape[1]), math.prod(self._counts(static((rows.shape[0], columns.shape[0])))))
        require(not rest and x.shape[0] == rows.shape[1] * columns.shape[1], f"{x} does not hold whole images")
        return f32[batch, *self.sizes, x.shape[2]]

    def evaluate(self, x: Array, rows: Array, columns: Array) -> Any:
        points = x.reshape(rows.shape[1], columns.shape[1], *x.shape[1:])
        tiles = np.einsum("ip,jq,pq...->ij...", rows, columns, points, optimize=True)
        return tiles.reshape(-1, x.shape[2])[self._places(tiles.shape[:2], x.shape[1])]

    def splits(self, result: TensorType, *types: TensorType) -> Iterator[Split]:
        yield Split((1, None, None), 0)

    def expand(self, x: Value, rows: Value, columns: Value) -> Value:
        pixels = _on_both_axes(rows, columns, x).reshape(-1, x.shape[2])
        tile, tiles = static((rows.shape[0], columns.shape[0])), int(x.shape[1])
        shape = self.infer(x.type, rows.type, columns.type).shape[:3]
        return Gather(0)(pixels, x.emitter.table((self, tile), shape, lambda: self._places(tile, tiles)))

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls((5, 6)), s.normal(20, 12, 3), s.normal(2, 4), s.normal(3, 5)
