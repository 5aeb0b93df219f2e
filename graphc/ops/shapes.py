"""Defines the ops that move elements without computing on them, and the ops that make tensors from sizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from graphc.ir import (
    Array,
    Dim,
    DType,
    Examples,
    Gradients,
    Guard,
    Kernel,
    Op,
    Samples,
    Shape,
    SizeInput,
    Split,
    Sym,
    TensorType,
    Value,
    i64,
    product,
    register,
    static,
)
from graphc.ir.dims import at_most, maximum
from graphc.ir.op import broadcast_axes
from graphc.ir.types import Axes, broadcast_shapes
from graphc.ops.elementwise import check_dtype
from graphc.ops.indexing import other_axes, scatter_rows
from graphc.support.errors import require


def _not_negative(dims: Iterable[Dim]) -> Iterator[Guard]:
    return (Guard(0, "<=", dim, f"a size of {dim} is negative") for dim in dims if isinstance(dim, Sym))


@register
class Reshape(Op):
    name, moves = "reshape", slice(1)
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        return x.dtype[self.shape]

    def guards(self, x: TensorType) -> Iterator[Guard]:
        yield Guard.equal(x.size, product(self.shape), f"cannot reshape {x} to {list(self.shape)}: the sizes differ")
        yield from _not_negative(self.shape)

    def evaluate(self, x: Array) -> Array:
        return x.reshape(static(self.shape))

    def gradient(self, y: Value, dy: Value, x: Value) -> Gradients:
        return [dy.reshape(x.shape)]

    def view(self, x: TensorType) -> int:
        return 0

    def splits(self, result: TensorType, x: TensorType) -> Iterator[Split]:
        """Yield a split for each axis of `x` and axis of the result whose earlier axes have the same product of sizes.

        The caller must cut where both axes have a whole number of elements.
        """
        old, new = ({product(t.shape[:axis]): axis for axis in range(t.rank)} for t in (x, result))
        return (Split((axis,), new[outer]) for outer, axis in old.items() if outer in new)

    def part(self, result: TensorType) -> Op:
        return Reshape(result.shape)

    def kernel(self, x: TensorType) -> Kernel:
        may_be_empty = not all(at_most(1, dim) for dim in self.shape)
        attributes = {"allowzero": 1} if may_be_empty else {}  # else 0 would stand for the operand's size
        return Kernel("Reshape", attributes, [0, SizeInput(self.shape, may_infer=not may_be_empty)])

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls((4, 3, 2)), s.normal(2, 12)
        yield cls(()), s.normal(1, 1)
        yield cls((3, 0)), s.normal(0, 2)


@register
class Transpose(Op):
    name, moves = "transpose", slice(1)
    perm: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        require(sorted(self.perm) == list(range(x.rank)), f"{list(self.perm)} is not an order of the axes of {x}")
        return x.with_shape(x.shape[axis] for axis in self.perm)

    def evaluate(self, x: Array) -> Array:
        return x.transpose(self.perm)

    def gradient(self, y: Value, dy: Value, x: Value) -> Gradients:
        return [dy.transpose(np.argsort(self.perm).tolist())]

    def splits(self, result: TensorType, x: TensorType) -> Iterator[Split]:
        return (Split((source,), axis) for axis, source in enumerate(self.perm))

    def kernel(self, x: TensorType) -> Kernel:
        return Kernel("Transpose", {"perm": self.perm})

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls((1, 2, 0)), s.normal(3, 3, 3)
        yield cls((1, 0)), s.flags(2, 3)


@register
class Broadcast(Op):
    name, moves = "broadcast", slice(1)
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        result = x.dtype[self.shape]
        require(broadcast_shapes("broadcast", x, result) == self.shape, f"cannot broadcast {x} to {result}")
        return result

    def guards(self, x: TensorType) -> Iterator[Guard]:
        return _not_negative(self.shape)

    def evaluate(self, x: Array) -> Array:
        return np.broadcast_to(x, static(self.shape))

    def gradient(self, y: Value, dy: Value, x: Value) -> Gradients:
        return [dy.sum_to(x.shape)]

    def splits(self, result: TensorType, x: TensorType) -> Iterator[Split]:
        return (Split(broadcast_axes(axis, result, x), axis) for axis in range(result.rank))

    def part(self, result: TensorType) -> Op:
        return Broadcast(result.shape)

    def kernel(self, x: TensorType) -> Kernel:
        return Kernel("Expand", inputs=[0, SizeInput(self.shape)])

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls((2, 3, 4)), s.normal(3, 1)
        yield cls((5,)), s.integers(0, 9)


@register
class Slice(Op):
    """Takes `count` elements of one axis, beginning at `start` and `step` apart."""

    name, moves = "slice", slice(1)
    axis: int
    start: Dim
    count: Dim
    step: int = 1

    @property
    def stop(self) -> Dim:
        """Return the index one step past the last element taken. If negative, it does not count from the end."""
        return self.start + self.count * self.step

    def infer(self, x: TensorType) -> TensorType:
        require(0 <= self.axis < x.rank and self.step and not at_most(self.count, -1), f"invalid slice of {x}")
        return x.with_dim(self.axis, self.count)

    def guards(self, x: TensorType) -> Iterator[Guard]:
        last, reason = self.stop - self.step, f"the slice lies outside {x}"
        lowest, highest = (self.start, last) if self.step > 0 else (last, self.start)
        yield Guard(0, "<=", lowest, reason)
        yield Guard(highest + 1, "<=", x.shape[self.axis], reason)

    def evaluate(self, x: Array) -> Any:
        start, stop = static([self.start, self.stop])
        return x[(slice(None),) * self.axis + (slice(start, stop if stop >= 0 else None, self.step),)]

    def gradient(self, y: Value, dy: Value, x: Value) -> Gradients:
        if self.step != 1:
            return [scatter_rows(x.type, self.axis, dy.emitter.emit(Iota(self.count)) * self.step + self.start, dy)]
        return [add_padding(dy, {self.axis: (self.start, x.shape[self.axis] - self.stop)})]

    def splits(self, result: TensorType, x: TensorType) -> Iterator[Split]:
        return (Split((axis,), axis) for axis in range(x.rank) if axis != self.axis)

    def view(self, x: TensorType) -> int | None:
        offset = self.start * product(x.shape[self.axis + 1 :]) * x.dtype.numpy.itemsize
        is_run = self.step == 1 and product(x.shape[: self.axis]) == 1
        return offset if is_run and isinstance(offset, int) else None

    def kernel(self, x: TensorType) -> Kernel:
        # ONNX counts a negative end from the back, so one before the front must be counted from there too.
        stop = self.stop if at_most(0, self.stop) or self.step > 0 else self.stop - x.shape[self.axis]
        return Kernel("Slice", inputs=[0, *(SizeInput((dim,)) for dim in (self.start, stop, self.axis, self.step))])

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(0, 1, 2), s.normal(4, 16)
        yield cls(0, 1, 2), s.normal(4, 3)
        yield cls(1, 1, 3, 2), s.normal(2, 7)
        yield cls(1, 4, 3, -2), s.normal(2, 5, 2)
        yield cls(1, 0, 0), s.normal(2, 5)


@register
class Concat(Op):
    name, operands, moves = "concat", ("first", "rest*"), slice(None)
    axis: int

    def infer(self, *xs: TensorType) -> TensorType:
        check_dtype(self.name, tuple(DType), *xs)
        agree = all(
            0 <= self.axis < x.rank and x.with_dim(self.axis, 1).shape == xs[0].with_dim(self.axis, 1).shape for x in xs
        )
        require(agree, f"cannot concatenate {' and '.join(map(str, xs))} on axis {self.axis}")
        return xs[0].with_dim(self.axis, sum(x.shape[self.axis] for x in xs))

    def equal_axes(self, *xs: TensorType) -> Iterator[Axes]:
        return other_axes(self.axis, *xs)

    def evaluate(self, *xs: Array) -> Array:
        return np.concatenate(xs, self.axis)

    def gradient(self, y: Value, dy: Value, *xs: Value) -> Gradients:
        return split_axis(dy, self.axis, [x.shape[self.axis] for x in xs])

    def joins(self, *xs: TensorType) -> bool:
        return product(xs[0].shape[: self.axis]) == 1 and all(x.is_static for x in xs)

    def splits(self, result: TensorType, *xs: TensorType) -> Iterator[Split]:
        return (Split((axis,) * len(xs), axis) for axis in range(result.rank) if axis != self.axis)

    def kernel(self, *xs: TensorType) -> Kernel:
        return Kernel("Concat", {"axis": self.axis})

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(1), s.normal(2, 1, 3), s.normal(2, 4, 3), s.normal(2, 0, 3)
        yield cls(0), s.flags(2), s.flags(3)


@register
class Pad(Op):
    """Pads each axis with `value`, by the counts in `before` at its start and those in `after` at its end."""

    name, moves = "pad", slice(1)
    before: Shape
    after: Shape
    value: float = 0.0

    def infer(self, x: TensorType) -> TensorType:
        valid = len(self.before) == len(self.after) == x.rank > 0 and not any(
            at_most(n, -1) for n in self.before + self.after
        )
        require(valid, f"cannot pad {x} by {list(self.before)} and {list(self.after)}")
        whole = math.isfinite(self.value) and self.value == int(self.value)
        require(x.dtype.is_float or whole, f"cannot pad {x} with {self.value}")
        result = x
        for axis, (before, after) in enumerate(zip(self.before, self.after, strict=True)):
            result = result.with_dim(axis, x.shape[axis] + before + after) if before or after else result
        return result

    def evaluate(self, x: Array) -> Any:
        return np.pad(x, list(zip(static(self.before), static(self.after), strict=True)), constant_values=self.value)

    def gradient(self, y: Value, dy: Value, x: Value) -> Gradients:
        for axis, before in enumerate(self.before):
            dy = narrow(dy, axis, before, x.shape[axis])
        return [dy]

    def splits(self, result: TensorType, x: TensorType) -> Iterator[Split]:
        return (Split((axis,), axis) for axis in range(x.rank) if x.shape[axis] == result.shape[axis])

    def kernel(self, x: TensorType) -> Kernel:
        return Kernel(
            "Pad", inputs=[0, SizeInput(self.before + self.after), np.array(self.value).astype(x.dtype.numpy)]
        )

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls((0, 2, 1), (1, 0, 3), -1.5), s.normal(2, 3, 2)
        yield cls((1, 0), (2, 1), 7.0), s.integers(0, 5, 2, 3)
        yield cls((0, 1), (0, 2), 0.0), s.normal(2, 3)


def narrow(x: Value, axis: int, start: Dim, count: Dim) -> Value:
    """Return `count` elements of an axis from `start` on, which the caller knows to lie inside the axis.

    `Value.slice` would clamp the range, and so give another expression for an open size.
    """
    return x if (start, count) == (0, x.shape[axis]) else Slice(axis, start, count)(x)


def split_axis(x: Value, axis: int, counts: Sequence[Dim]) -> list[Value]:
    starts = itertools.accumulate(counts, initial=0)
    return [narrow(x, axis, start, count) for start, count in zip(starts, counts, strict=False)]


def add_padding(x: Value, counts: Mapping[int, tuple[Dim, Dim]], value: float = 0.0) -> Value:
    """Pad `x` with `value`. `counts` maps an axis to its counts before and after, which must not be negative."""
    before, after = (tuple(counts.get(axis, (0, 0))[side] for axis in range(x.rank)) for side in (0, 1))
    return Pad(before, after, value)(x) if any(before + after) else x


def pad_axes(x: Value, counts: Mapping[int, tuple[Dim, Dim]], value: float = 0.0) -> Value:
    """Pad `x` with `value`. `counts` maps an axis to its counts before and after; a negative count crops."""
    y = add_padding(x, {axis: (maximum(a, 0), maximum(b, 0)) for axis, (a, b) in counts.items()}, value)
    for axis, (before, after) in counts.items():
        size = x.shape[axis] + before + after
        y = narrow(y, axis, maximum(-before, 0), size) if isinstance(size, Sym) or size > 0 else y.slice(axis, 0, 0)
    return y


@register
class Iota(Op):
    """Gives the i64 vector 0, 1, ..., `count - 1`."""

    name, operands, differentiable = "iota", (), False
    count: Dim

    def infer(self) -> TensorType:
        return i64[self.count]

    def guards(self) -> Iterator[Guard]:
        return _not_negative([self.count])

    def evaluate(self) -> Array:
        return np.arange(int(self.count))

    def kernel(self) -> Kernel:
        return Kernel("Range", inputs=[np.array(0, np.int64), SizeInput(self.count), np.array(1, np.int64)])

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield (cls(5),)


@register
class Size(Op):
    """Gives a dimension as an i64 scalar, so that tensors can compute with a size that is still open."""

    name, operands, differentiable = "size", (), False
    dim: Dim

    def infer(self) -> TensorType:
        return i64[()]

    def evaluate(self) -> Array:
        return np.array(int(self.dim))

    def kernel(self) -> Kernel:
        return Kernel("Identity", inputs=[SizeInput(self.dim)])

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield (cls(5),)


def join_flat(parts: Iterable[Value]) -> Value:
    """Flatten the tensors, and join them end to end into one vector."""
    first, *rest = (x.reshape(-1) for x in parts)
    return Concat(0)(first, *rest) if rest else first


def split_flat(whole: Value, types: Iterable[TensorType]) -> Iterator[Value]:
    """Cut a vector that `join_flat` made back into tensors of these shapes."""
    end = 0
    for type in types:
        start, end = end, end + int(type.size)
        yield whole.slice(0, start, end).reshape(type.shape)
