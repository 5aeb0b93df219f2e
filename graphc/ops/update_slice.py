"""Defines the op that overwrites a slice of a tensor, at a position that is known only at run time."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from graphc.ir import (
    Array,
    DType,
    Examples,
    Gradients,
    Guard,
    Op,
    Samples,
    Split,
    TensorType,
    Value,
    i32,
    i64,
    register,
)
from graphc.ir.types import Axes
from graphc.ops.elementwise import check_dtype
from graphc.ops.indexing import Gather, Scatter, other_axes
from graphc.ops.shapes import Iota
from graphc.support.errors import require


@register
class UpdateSlice(Op):
    """Gives `x` with `new` written over it along `axis`, from the index `start` on.

    All of `new` must fit: the start is never clamped, nor counted from the end.
    """

    name, operands = "update_slice", ("x", "new", "indices")
    axis: int

    def infer(self, x: TensorType, new: TensorType, start: TensorType) -> TensorType:
        check_dtype(self.name, tuple(DType), x, new)
        require(start in (i32[()], i64[()]), f"the start of a slice must be one i32 or i64, not {start}")
        require(0 <= self.axis < x.rank, f"{x} has no axis {self.axis}")
        fits = new.rank == x.rank and new.with_dim(self.axis, 1) == x.with_dim(self.axis, 1)
        require(fits, f"cannot write {new} into {x}: they must match on every axis but {self.axis}")
        return x

    def guards(self, x: TensorType, new: TensorType, start: TensorType) -> Iterator[Guard]:
        yield Guard(new.shape[self.axis], "<=", x.shape[self.axis], f"{new} is longer than {x} on axis {self.axis}")

    def equal_axes(self, x: TensorType, new: TensorType, start: TensorType) -> Iterator[Axes]:
        return other_axes(self.axis, x, new)

    def evaluate(self, x: Array, new: Array, start: Array) -> Array:
        stop = int(start) + new.shape[self.axis]
        require(start >= 0 and stop <= x.shape[self.axis], f"the slice {start}:{stop} is out of range")
        result = x.copy()
        result[(slice(None),) * self.axis + (slice(int(start), stop),)] = new
        return result

    def _positions(self, new: Value, start: Value) -> Value:
        return new.emitter.emit(Iota(new.shape[self.axis])) + start.astype(i64)

    def expand(self, x: Value, new: Value, start: Value) -> Value:
        indices = self._positions(new, start).along(self.axis, x.rank).broadcast_to(new.shape)
        return Scatter(self.axis, wraps=False)(x, indices, new)

    def gradient(self, y: Value, dy: Value, x: Value, new: Value, start: Value) -> Gradients:
        dnew = Gather(self.axis, wraps=False)(dy, self._positions(new, start))
        return self(dy, y.emitter.full(new.type, 0), start), dnew, None

    def splits(self, result: TensorType, *types: TensorType) -> Iterator[Split]:
        return (Split((axis, axis, None), axis) for axis in range(result.rank) if axis != self.axis)

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(1), s.normal(2, 5, 4), s.normal(2, 2, 4), np.array(3)
        yield cls(0), s.normal(4), s.normal(1), np.array(0, np.int32)
