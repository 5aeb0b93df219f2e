"""Defines the reductions over axes: sum, mean, maximum, minimum and argmax."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from graphc.ir import (
    Array,
    DType,
    Examples,
    Gradients,
    Guard,
    Kernel,
    Op,
    Samples,
    Split,
    TensorType,
    Value,
    i64,
    product,
    register,
)
from graphc.ops.elementwise import FLOATS, NUMBERS, check_dtype
from graphc.support.errors import require


@dataclass(frozen=True)
class Reduction(Op):
    """This is the base class of ops that reduce `axes`, which must be sorted and counted from the front."""

    onnx: ClassVar[str]
    function: ClassVar[Callable[..., Any]]
    dtypes: ClassVar[tuple[DType, ...]] = NUMBERS
    axes: tuple[int, ...]
    keepdims: bool = False

    def infer(self, x: TensorType) -> TensorType:
        check_dtype(self.name, self.dtypes, x)
        valid = self.axes and self.axes == tuple(a for a in range(x.rank) if a in self.axes)
        require(valid, f"cannot reduce {x} over axes {list(self.axes)}")
        kept = self.kept(x)
        return kept if self.keepdims else x.with_shape(d for a, d in enumerate(x.shape) if a not in self.axes)

    def kept(self, x: TensorType) -> TensorType:
        """Return the result's type as it would be with `keepdims`, where each reduced axis has size 1."""
        return x.with_shape(1 if axis in self.axes else dim for axis, dim in enumerate(x.shape))

    def identity(self, dtype: DType) -> float:
        """Return the result of reducing no elements."""
        raise NotImplementedError

    def evaluate(self, x: Array) -> Any:
        if not x.size:
            return np.full(np.sum(x, self.axes, keepdims=self.keepdims).shape, self.identity(DType.of(x)))
        return type(self).function(x, axis=self.axes, keepdims=self.keepdims)

    def splits(self, result: TensorType, x: TensorType) -> Iterator[Split]:
        kept = [axis for axis in range(x.rank) if axis not in self.axes]
        yield from (Split((axis,), axis if self.keepdims else index) for index, axis in enumerate(kept))
        if isinstance(self, ReduceSum):
            yield from (Split((axis,), None) for axis in self.axes)

    def kernel(self, x: TensorType) -> Kernel:
        return Kernel(self.onnx, {"keepdims": int(self.keepdims)}, [0, np.array(self.axes, np.int64)])

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls((1,)), s.normal(2, 3, 4)
        yield cls((0, 2), keepdims=True), s.normal(2, 3, 4)
        yield cls((0, 1)), s.normal(2, 3)
        yield cls((1,)), s.normal(2, 1)
        if i64 in cls.dtypes:
            yield cls((0,)), s.integers(-9, 9, 3, 4)


class Summing(Reduction):
    """This is the base class of the reductions that add up their elements: the sum and the mean."""

    accumulates = True


@register
class ReduceSum(Summing):
    name, onnx, function = "reduce_sum", "ReduceSum", np.sum

    def identity(self, dtype: DType) -> float:
        return 0

    def gradient(self, y: Value, dy: Value, x: Value) -> Gradients:
        return [dy.reshape(self.kept(x.type).shape).broadcast_to(x.shape)]


@register
class ReduceMean(Summing):
    name, onnx, function, dtypes = "reduce_mean", "ReduceMean", np.mean, FLOATS

    def identity(self, dtype: DType) -> float:
        return np.nan

    def gradient(self, y: Value, dy: Value, x: Value) -> Gradients:
        share = dy / product(x.shape[axis] for axis in self.axes)
        return [share.reshape(self.kept(x.type).shape).broadcast_to(x.shape)]


class ReduceExtreme(Reduction):
    def gradient(self, y: Value, dy: Value, x: Value) -> Gradients:
        # Ties share the gradient evenly, as in PyTorch's amax.
        shape = self.kept(x.type).shape
        winners = (x == y.reshape(shape)).astype(x.dtype)
        return [winners * (dy.reshape(shape) / winners.sum(self.axes, keepdims=True))]


@register
class ReduceMax(ReduceExtreme):
    name, onnx, function = "reduce_max", "ReduceMax", np.max

    def identity(self, dtype: DType) -> float:
        return -np.inf if dtype.is_float else np.iinfo(dtype.numpy).min


@register
class ReduceMin(ReduceExtreme):
    name, onnx, function = "reduce_min", "ReduceMin", np.min

    def identity(self, dtype: DType) -> float:
        return np.inf if dtype.is_float else np.iinfo(dtype.numpy).max


@register
class ArgMax(Op):
    """Gives the index of the first largest element along an axis, which is kept with size 1."""

    name, stepwise, differentiable = "argmax", True, False
    axis: int

    def infer(self, x: TensorType) -> TensorType:
        check_dtype(self.name, NUMBERS, x)
        require(0 <= self.axis < x.rank, f"{x} has no axis {self.axis}")
        return TensorType(i64, x.with_dim(self.axis, 1).shape)

    def guards(self, x: TensorType) -> Iterator[Guard]:
        yield Guard(1, "<=", x.shape[self.axis], f"{x} has nothing on axis {self.axis}")

    def evaluate(self, x: Array) -> Any:
        return np.argmax(x, self.axis, keepdims=True)

    def splits(self, result: TensorType, x: TensorType) -> Iterator[Split]:
        return (Split((axis,), axis) for axis in range(x.rank) if axis != self.axis)

    def kernel(self, x: TensorType) -> Kernel:
        return Kernel("ArgMax", {"axis": self.axis})

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(1), s.normal(2, 5, 3)
        yield cls(0), s.integers(0, 3, 6, 4)
