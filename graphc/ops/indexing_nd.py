"""Defines the ops that read and write with an index for each of several leading axes.

The last axis of `indices` holds the indices that together select one slice.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from graphc.ir import Array, Examples, Gradients, Kernel, Op, Samples, TensorType, Value, i64, product, register
from graphc.ir.types import Axes
from graphc.ops.indexing import scatter_rows
from graphc.ops.shapes import Iota
from graphc.support.errors import require


def _selected(x: TensorType, indices: TensorType, batch_axes: int = 0) -> TensorType:
    """Return the type of what `indices` selects from `x`, or raise a GraphcError if they do not fit.

    The first `batch_axes` axes of both are a batch, and the indices apply to the axes of `x` after them.
    """
    depth = indices.shape[-1] if indices.rank > batch_axes >= 0 else 0
    fits = isinstance(depth, int) and 1 <= depth <= x.rank - batch_axes
    fits = fits and indices.shape[:batch_axes] == x.shape[:batch_axes]
    require(indices.dtype is i64 and fits, f"cannot index {x} with {indices}")
    return x.with_shape(indices.shape[:-1] + x.shape[batch_axes + int(depth) :])


def _places(indices: Array, batch_axes: int = 0) -> tuple[Array, ...]:
    """Return the NumPy index that selects what `indices` does, where the first `batch_axes` axes are a batch."""
    batch = np.indices(indices.shape[:-1], sparse=True)[:batch_axes]
    return *batch, *np.moveaxis(indices, -1, 0)


@register
class GatherND(Op):
    """Takes the slice of `x` that each vector of indices selects, like ONNX's GatherND.

    The first `batch_axes` axes of `x` and `indices` are a batch, in which each sample has its own indices.
    """

    name, operands, moves = "gather_nd", ("x", "indices"), slice(1)
    batch_axes: int = 0

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        return _selected(x, indices, self.batch_axes)

    def equal_axes(self, x: TensorType, indices: TensorType) -> list[Axes]:
        return [[(0, axis), (1, axis)] for axis in range(min(self.batch_axes, x.rank, indices.rank))]

    def evaluate(self, x: Array, indices: Array) -> Any:
        return x[_places(indices, self.batch_axes)]

    def add_back(self, result: TensorType, indices: Value, rows: Value) -> Value:
        """Emit the op's transpose: zeros of the type `result`, with each of `rows` added where it was taken from.

        This avoids onnxruntime's ScatterND, which shares the rows among threads and so is unsafe for repeated indices.
        """
        leading = result.shape[: self.batch_axes + int(indices.shape[-1])]
        count, width = product(leading), product(result.shape[len(leading) :])
        numbers = self(indices.emitter.emit(Iota(count)).reshape(leading), indices)
        return scatter_rows(result.dtype[count, width], 0, numbers, rows).reshape(result.shape)

    def gradient(self, y: Value, dy: Value, x: Value, indices: Value) -> Gradients:
        return self.add_back(x.type, indices, dy), None

    def kernel(self, *types: TensorType) -> Kernel:
        return Kernel("GatherND", {"batch_dims": self.batch_axes})

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(), s.normal(3, 3, 4), s.integers(-3, 3, 7, 2, 2)
        yield cls(1), s.normal(2, 4, 3), s.integers(-3, 3, 2, 5, 1)
        yield cls(), s.normal(3, 4), s.integers(0, 3, 2)


@register
class ScatterND(Op):
    """Gives `x` with the updates in place of what `gather_nd` would read. No two updates may go to the same place."""

    name, operands = "scatter_nd", ("x", "indices", "updates")

    def infer(self, x: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        require(updates == _selected(x, indices), f"the updates of {x} at {indices} cannot be {updates}")
        return x

    def equal_axes(self, x: TensorType, indices: TensorType, updates: TensorType) -> list[Axes]:
        rows = range(min(indices.rank - 1, updates.rank))
        inner = range(1, min(x.rank, updates.rank - len(rows)) + 1)
        return [[(1, axis), (2, axis)] for axis in rows] + [[(0, x.rank - b), (2, updates.rank - b)] for b in inner]

    def evaluate(self, x: Array, indices: Array, updates: Array) -> Array:
        result = x.copy()
        result[_places(indices)] = updates
        return result

    def gradient(self, y: Value, dy: Value, x: Value, indices: Value, updates: Value) -> Gradients:
        return self(dy, indices, dy.emitter.full(updates.type, 0)), None, GatherND()(dy, indices)

    def kernel(self, *types: TensorType) -> Kernel:
        return Kernel("ScatterND")

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(), s.normal(3, 3, 4), np.array([[0, 1], [-1, 0], [1, -1]]), s.normal(3, 4)
        yield cls(), s.normal(5), np.array([[[4], [1]]]), s.normal(1, 2)
