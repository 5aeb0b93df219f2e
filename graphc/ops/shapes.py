"""Ops that move elements without computing on them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from graphc.errors import require
from graphc.ir import (
    Array,
    Dim,
    DType,
    Examples,
    Gradients,
    Kernel,
    Op,
    Samples,
    Shape,
    Sizes,
    Split,
    TensorType,
    Value,
    f32,
    i64,
    product,
    register,
    static,
)
from graphc.ir.op import broadcast_axes
from graphc.ir.types import broadcast_shapes
from graphc.ops.elementwise import check_dtype
from graphc.ops.indexing import Gather, scatter_rows


def _ints(*values: int) -> Array:
    return np.array(values, np.int64)


@register
class Reshape(Op):
    name, moves = "reshape", slice(1)
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        require(product(self.shape) == x.size, f"cannot reshape {x} to {list(self.shape)}: the sizes differ")
        return x.dtype[self.shape]

    def evaluate(self, x: Array) -> Array:
        return x.reshape(static(self.shape))

    def gradient(self, y: Value, dy: Value, x: Value) -> Gradients:
        return [dy.reshape(x.shape)]

    def view(self, x: TensorType) -> int:
        return 0

    def splits(self, result: TensorType, x: TensorType) -> Iterator[Split]:
        """Axes correspond if as many elements lie before them. A cut must fall on whole elements of both."""
        old, new = ({product(t.shape[:axis]): axis for axis in range(t.rank)} for t in (x, result))
        return (Split((axis,), new[outer]) for outer, axis in old.items() if outer in new)

    def part(self, result: TensorType) -> Op:
        return Reshape(result.shape)

    def kernel(self, x: TensorType) -> Kernel:
        empty = 0 in self.shape
        return Kernel("Reshape", {"allowzero": 1} if empty else {}, [0, Sizes(self.shape, may_infer=not empty)])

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

    def evaluate(self, x: Array) -> Array:
        return np.broadcast_to(x, static(self.shape))

    def gradient(self, y: Value, dy: Value, x: Value) -> Gradients:
        return [dy.sum_to(x.shape)]

    def splits(self, result: TensorType, x: TensorType) -> Iterator[Split]:
        return (Split(broadcast_axes(axis, result, x), axis) for axis in range(result.rank))

    def part(self, result: TensorType) -> Op:
        return Broadcast(result.shape)

    def kernel(self, x: TensorType) -> Kernel:
        return Kernel("Expand", inputs=[0, Sizes(self.shape)])

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls((2, 3, 4)), s.normal(3, 1)
        yield cls((5,)), s.integers(0, 9)


@register
class Slice(Op):
    """`count` elements of one axis, from `start` and `step` apart."""

    name, moves = "slice", slice(1)
    axis: int
    start: int
    count: int
    step: int = 1

    def picked(self) -> range:
        return range(self.start, self.start + self.count * self.step, self.step)

    def infer(self, x: TensorType) -> TensorType:
        require(0 <= self.axis < x.rank and self.step and self.count >= 0, f"invalid slice of {x}")
        ends = [self.picked()[0], self.picked()[-1]] if self.count else []
        inside = all(0 <= i < x.shape[self.axis] for i in ends) and (self.count or not self.start)
        require(inside, f"the slice lies outside {x}")
        return x.with_dim(self.axis, self.count)

    def evaluate(self, x: Array) -> Any:
        stop = self.picked().stop
        return x[(slice(None),) * self.axis + (slice(self.start, stop if stop >= 0 else None, self.step),)]

    def gradient(self, y: Value, dy: Value, x: Value) -> Gradients:
        if self.step != 1:
            return [scatter_rows(x.type, self.axis, dy.emitter.emit(Iota(self.count)) * self.step + self.start, dy)]
        after = int(x.shape[self.axis]) - self.start - self.count
        return [pad_axes(dy, {self.axis: (self.start, after)})]

    def splits(self, result: TensorType, x: TensorType) -> Iterator[Split]:
        return (Split((axis,), axis) for axis in range(x.rank) if axis != self.axis)

    def view(self, x: TensorType) -> int | None:
        if self.step != 1 or not x.is_static or product(x.shape[: self.axis]) != 1:
            return None
        return self.start * x.with_shape(x.shape[self.axis + 1 :]).nbytes

    def kernel(self, x: TensorType) -> Kernel:
        stop = self.picked().stop
        stop = stop if stop >= 0 else np.iinfo(np.int64).min  # ONNX counts a negative end from the back
        return Kernel("Slice", inputs=[0, _ints(self.start), _ints(stop), _ints(self.axis), _ints(self.step)])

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
        agree = all(0 <= self.axis < x.rank and x.with_dim(self.axis, 1) == xs[0].with_dim(self.axis, 1) for x in xs)
        require(agree, f"cannot concatenate {' and '.join(map(str, xs))} on axis {self.axis}")
        return xs[0].with_dim(self.axis, sum(x.shape[self.axis] for x in xs))

    def evaluate(self, *xs: Array) -> Array:
        return np.concatenate(xs, self.axis)

    def gradient(self, y: Value, dy: Value, *xs: Value) -> Gradients:
        ends = np.cumsum([0, *static(x.shape[self.axis] for x in xs)]).tolist()
        return [dy.slice(self.axis, ends[i], ends[i + 1]) for i in range(len(xs))]

    def joins(self, *xs: TensorType) -> bool:
        return product(xs[0].shape[: self.axis]) == 1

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
    """`before` and `after` more elements of `value` on each axis."""

    name, moves = "pad", slice(1)
    before: tuple[int, ...]
    after: tuple[int, ...]
    value: float = 0.0

    def infer(self, x: TensorType) -> TensorType:
        valid = len(self.before) == len(self.after) == x.rank and min(self.before + self.after, default=-1) >= 0
        require(valid, f"cannot pad {x} by {list(self.before)} and {list(self.after)}")
        whole = math.isfinite(self.value) and self.value == int(self.value)
        require(x.dtype is f32 or whole, f"cannot pad {x} with {self.value}")
        return x.with_shape(dim + (b + a) for dim, b, a in zip(x.shape, self.before, self.after, strict=True))

    def evaluate(self, x: Array) -> Any:
        return np.pad(x, list(zip(self.before, self.after, strict=True)), constant_values=self.value)

    def gradient(self, y: Value, dy: Value, x: Value) -> Gradients:
        for axis, (before, after) in enumerate(zip(self.before, self.after, strict=True)):
            dy = dy.slice(axis, before, -after or None)
        return [dy]

    def expand(self, x: Value) -> Value | None:
        if x.type.size == 0:
            return x.emitter.full(self.infer(x.type), self.value)
        if x.dtype is f32:
            return None
        for axis, counts in enumerate(zip(self.before, self.after, strict=True)):  # CUDA cannot pad integers
            if any(counts):
                before, after = ([x.emitter.full(x.type.with_dim(axis, n), self.value)] if n else [] for n in counts)
                x = x.emitter.emit(Concat(axis), *before, x, *after)
        return x

    def splits(self, result: TensorType, x: TensorType) -> Iterator[Split]:
        return (Split((axis,), axis) for axis in range(x.rank) if x.shape[axis] == result.shape[axis])

    def kernel(self, x: TensorType) -> Kernel:
        return Kernel("Pad", inputs=[0, _ints(*self.before, *self.after), np.array(self.value, np.float32)])

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls((0, 2, 1), (1, 0, 3), -1.5), s.normal(2, 3, 2)
        yield cls((1, 0), (2, 1), 7.0), s.integers(0, 5, 2, 3)


def pad_axes(x: Value, counts: dict[int, tuple[int, int]], value: float = 0.0) -> Value:
    """Pad the given axes; a negative count cuts elements off."""
    pairs = [counts.get(axis, (0, 0)) for axis in range(x.rank)]
    before, after = (tuple(max(pair[side], 0) for pair in pairs) for side in (0, 1))
    if any(before + after):
        x = Pad(before, after, value)(x)
    for axis, (first, last) in enumerate(pairs):
        x = x.slice(axis, max(-first, 0), min(last, 0) or None)
    return x


def permute_rows(x: Value, *perm: int) -> Value:
    """Transpose the leading axes. `Gather` moves whole rows on all threads, which `Transpose` does not."""
    leading, rest = static(x.shape[: len(perm)]), x.shape[len(perm) :]
    shape, count = tuple(leading[axis] for axis in perm), math.prod(leading)
    moved = [axis for axis in perm if leading[axis] != 1]
    if moved == sorted(moved):
        return x.reshape(*shape, *rest)
    order = x.emitter.table(perm, shape, lambda: np.arange(count).reshape(leading).transpose(perm))
    return Gather(0)(x.reshape(count, *rest), order)


@register
class Iota(Op):
    """0, 1, ... up to `count`."""

    name, operands, differentiable = "iota", (), False
    count: Dim

    def infer(self) -> TensorType:
        return i64[self.count]

    def evaluate(self) -> Array:
        return np.arange(int(self.count))

    def kernel(self) -> Kernel:
        return Kernel("Range", inputs=[np.array(0, np.int64), Sizes(self.count), np.array(1, np.int64)])

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield (cls(5),)


@register
class Size(Op):
    """A dimension as a scalar, for arithmetic on a size that is not yet bound."""

    name, operands, differentiable = "size", (), False
    dim: Dim

    def infer(self) -> TensorType:
        return i64[()]

    def evaluate(self) -> Array:
        return np.array(int(self.dim))

    def kernel(self) -> Kernel:
        return Kernel("Identity", inputs=[Sizes(self.dim)])

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield (cls(5),)


def join_flat(parts: Iterable[Value]) -> Value:
    """The tensors end to end, as one vector."""
    first, *rest = (x.reshape(-1) for x in parts)
    return Concat(0)(first, *rest) if rest else first


def split_flat(whole: Value, types: Iterable[TensorType]) -> Iterator[Value]:
    """What `join_flat` joined."""
    end = 0
    for type in types:
        yield whole.slice(0, end, end := end + int(type.size)).reshape(type.shape)
