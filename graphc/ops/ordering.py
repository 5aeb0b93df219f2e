"""Defines the ops that work along an axis in order: running sums, and the largest or smallest elements."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from graphc.ir import (
    Array,
    Dim,
    Examples,
    Gradients,
    Guard,
    Kernel,
    Op,
    Samples,
    SeveralResults,
    SizeInput,
    Split,
    TensorType,
    Value,
    f32,
    f64,
    i64,
    register,
)
from graphc.ops.elementwise import NUMBERS, check_dtype
from graphc.ops.indexing import ScatterAdd
from graphc.support.errors import require


@register
class CumSum(Op):
    """Computes running sums along an axis. If `exclusive`, each sum leaves out its own element."""

    name, accumulates = "cumsum", True
    axis: int
    exclusive: bool = False
    reverse: bool = False

    def infer(self, x: TensorType) -> TensorType:
        check_dtype(self.name, NUMBERS, x)
        require(0 <= self.axis < x.rank, f"{x} has no axis {self.axis}")
        return x

    def evaluate(self, x: Array) -> Any:
        rows = np.moveaxis(x, self.axis, 0)[:: -1 if self.reverse else 1]
        sums = np.cumulative_sum(rows, axis=0, dtype=x.dtype, include_initial=True)
        return np.moveaxis((sums[:-1] if self.exclusive else sums[1:])[:: -1 if self.reverse else 1], 0, self.axis)

    def gradient(self, y: Value, dy: Value, x: Value) -> Gradients:
        return [dataclasses.replace(self, reverse=not self.reverse)(dy)]

    def splits(self, result: TensorType, x: TensorType) -> Iterator[Split]:
        return (Split((axis,), axis) for axis in range(x.rank) if axis != self.axis)

    def expand(self, x: Value) -> Value | None:
        """Emit a sum of f32 as a sum of f64, and return None for any other type.

        In f32, ever more of each term would be lost as the sum grows.
        """
        return self(x.astype(f64)).astype(f32) if x.dtype is f32 else None

    def kernel(self, x: TensorType) -> Kernel:
        attributes = {"exclusive": int(self.exclusive), "reverse": int(self.reverse)}
        return Kernel("CumSum", attributes, [0, np.array(self.axis, np.int64)])

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(1), s.normal(2, 5, 2)
        yield cls(0, exclusive=True), s.normal(4, 2)
        yield cls(1, exclusive=True, reverse=True), s.normal(2, 4)
        yield cls(0, reverse=True), s.integers(-5, 5, 6)


@register
class TopK(SeveralResults):
    """Gives the `count` largest or smallest elements along an axis, sorted, and their indices.

    Of two equal elements, the earlier comes first.
    """

    name, stepwise = "top_k", True
    axis: int
    count: Dim
    largest: bool = True

    def infer_all(self, x: TensorType) -> tuple[TensorType, ...]:
        check_dtype(self.name, NUMBERS, x)
        require(0 <= self.axis < x.rank, f"{x} has no axis {self.axis}")
        values = x.with_dim(self.axis, self.count)
        return values, TensorType(i64, values.shape)

    def guards(self, x: TensorType) -> Iterator[Guard]:
        reason = f"cannot take {self.count} elements from axis {self.axis} of {x}"
        yield Guard(0, "<=", self.count, reason)
        yield Guard(self.count, "<=", x.shape[self.axis], reason)

    def evaluate_all(self, x: Array) -> Sequence[Any]:
        if self.largest:  # negating would wrap around at the ends of an integer type
            rising = np.argsort(np.flip(x, self.axis), self.axis, stable=True)
            order = x.shape[self.axis] - 1 - np.flip(rising, self.axis)
        else:
            order = np.argsort(x, self.axis, stable=True)
        indices = np.take(order, np.arange(int(self.count)), self.axis)
        return np.take_along_axis(x, indices, self.axis), indices

    def gradient_of_all(self, dys: Gradients, x: Value) -> Gradients:
        _, indices = x.emitter.emit_all(self, x)
        return [None if dys[0] is None else ScatterAdd(self.axis)(x.emitter.full(x.type, 0), indices, dys[0])]

    def kernel(self, x: TensorType) -> Kernel:
        return Kernel("TopK", {"axis": self.axis, "largest": int(self.largest)}, [0, SizeInput((self.count,))])

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(1, 3), s.normal(2, 7)
        yield cls(0, 2, largest=False), s.normal(5, 3)
        yield cls(0, 4), s.integers(0, 3, 9)
