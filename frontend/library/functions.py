"""Defines the library functions that have no weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from graphc import limits
from graphc.frontend.builder import builder_of
from graphc.frontend.library.registry import function
from graphc.frontend.tracing import current_emitter
from graphc.ir import Constant, Dim, DType, Guard, Sym, Value, boolean, f32, i32, i64, product, static, u64
from graphc.ir.dims import at_most, maximum, minimum
from graphc.ir.types import normalize_axes, normalize_axis
from graphc.ops.activations import Clip, HardSigmoid, HardTanh, LogSoftmax, Sigmoid, Softmax
from graphc.ops.elementwise import Maximum, Minimum, Sqrt, Where
from graphc.ops.indexing import Gather, GatherElements
from graphc.ops.normalization import moments
from graphc.ops.pooling import AvgPool
from graphc.ops.reductions import ArgMax
from graphc.ops.shapes import Concat, Iota, narrow, pad_axes, split_axis
from graphc.support.errors import require

Axes = int | Sequence[int] | None


@function()
def tensor(data: Any, dtype: DType | None = None) -> Value:
    """Make a constant from a number, nested lists or an array."""
    return current_emitter().lift(data, dtype)


@function()
def full(shape: Sequence[Dim], value: bool | int | float, dtype: DType = f32) -> Value:
    return current_emitter().constant(value, dtype).broadcast_to(shape)


@function()
def arange(count: Dim) -> Value:
    """Return the i64 numbers from 0 to `count - 1`."""
    return current_emitter().emit(Iota(count))


@function()
def where(condition: Value, a: Any, b: Any) -> Value:
    tensors = [x.dtype for x in (a, b) if isinstance(x, Value)]
    dtype = tensors[0] if tensors else boolean if isinstance(a, bool) and isinstance(b, bool) else f32
    return Where()(condition, condition.emitter.lift(a, dtype), condition.emitter.lift(b, dtype))


@function()
def matmul(a: Value, b: Any) -> Value:
    return a @ a.emitter.lift(b, a.dtype)


@function()
def square(x: Value) -> Value:
    return x * x


@function()
def rsqrt(x: Value) -> Value:
    return 1 / Sqrt()(x)


@function()
def relu6(x: Value) -> Value:
    return HardTanh(0.0, 6.0)(x)


@function()
def silu(x: Value) -> Value:
    return x * Sigmoid()(x)


@function()
def hard_swish(x: Value) -> Value:
    return x * HardSigmoid()(x)


@function()
def softmax(x: Value, axis: int = -1) -> Value:
    return Softmax(normalize_axis(axis, x.rank))(x)


@function()
def log_softmax(x: Value, axis: int = -1) -> Value:
    return LogSoftmax(normalize_axis(axis, x.rank))(x)


@function("sum")
def reduce_sum(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    return x.sum(axes, keepdims)


@function()
def mean(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    return x.mean(axes, keepdims)


@function()
def variance(x: Value, axes: Axes = None, keepdims: bool = False, unbiased: bool = False) -> Value:
    chosen = normalize_axes(axes, x.rank)
    result = moments(x.astype(x.dtype.accumulator), chosen)[2]
    result = (result * bessel(x, chosen) if unbiased else result).astype(x.dtype)
    return result if keepdims else squeeze(result, chosen)


def bessel(x: Value, axes: Sequence[int]) -> Value:
    """Return Bessel's correction n / (n - 1) for a variance over these axes, in 32 bits at least.

    It is 1 for a single element, whose variance is then 0 and not NaN.
    """
    count = x.emitter.lift(product(x.shape[axis] for axis in axes), x.dtype.accumulator)
    return count / Clip(min=1.0)(count - 1)


def _extreme(name: str, x: Value, axes: Axes, keepdims: bool) -> Value:
    """Reduce `x` with the op `name`, which is "reduce_max" or "reduce_min". Bools are reduced as floats."""
    if x.dtype is boolean:
        return x.astype(f32).reduce(name, axes, keepdims) > 0
    return x.reduce(name, axes, keepdims)


@function("max")
def reduce_max(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    return _extreme("reduce_max", x, axes, keepdims)


@function("min")
def reduce_min(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    return _extreme("reduce_min", x, axes, keepdims)


@function()
def argmax(x: Value, axis: int = -1, keepdims: bool = False) -> Value:
    result = ArgMax(normalize_axis(axis, x.rank))(x)
    return result if keepdims else squeeze(result, axis)


@function()
def global_avg_pool(x: Value, keepdims: bool = False) -> Value:
    return x.mean(range(2, x.rank), keepdims)


@function()
def global_max_pool(x: Value, keepdims: bool = False) -> Value:
    return reduce_max(x, range(2, x.rank), keepdims)


@function()
def reshape(x: Value, shape: Sequence[Dim]) -> Value:
    return x.reshape(shape)


@function()
def flatten(x: Value, start: int = 1) -> Value:
    """Join the axes from `start` on into one axis."""
    start = start if start == x.rank else normalize_axis(start, x.rank)
    return x.reshape(*x.shape[:start], product(x.shape[start:]))


@function()
def squeeze(x: Value, axes: Axes = None) -> Value:
    chosen = [a for a, dim in enumerate(static(x.shape, "squeeze")) if dim == 1] if axes is None else axes
    chosen = normalize_axes(chosen, x.rank)
    require(all(x.shape[axis] == 1 for axis in chosen), f"cannot squeeze axes {list(chosen)} of {x.type}")
    return x.reshape([dim for axis, dim in enumerate(x.shape) if axis not in chosen])


@function()
def unsqueeze(x: Value, axes: int | Sequence[int]) -> Value:
    shape = list(x.shape)
    for axis in normalize_axes(axes, x.rank + (1 if isinstance(axes, int) else len(axes))):
        shape.insert(axis, 1)
    return x.reshape(shape)


@function()
def transpose(x: Value, perm: Sequence[int] = ()) -> Value:
    """Reorder the axes; by default, reverse them."""
    return x.transpose(perm)


@function()
def broadcast(x: Value, shape: Sequence[Dim]) -> Value:
    return x.broadcast_to(shape)


@function()
def tile(x: Value, repeats: Sequence[Dim]) -> Value:
    require(len(repeats) == x.rank, f"tile takes one count for each axis of {x.type}")
    for axis, count in enumerate(repeats):
        outer, inner = product(x.shape[:axis]), product(x.shape[axis:])
        shape = x.type.with_dim(axis, x.shape[axis] * count).shape
        x = x if count == 1 else x.reshape(outer, 1, inner).broadcast_to([outer, count, inner]).reshape(shape)
    return x


@function()
def concat(xs: Sequence[Value], axis: int = 0) -> Value:
    require(xs, "there is nothing to concatenate")
    return Concat(normalize_axis(axis, xs[0].rank))(*xs)


@function()
def split(x: Value, parts: int | Sequence[Dim], axis: int = 0) -> tuple[Value, ...]:
    """Split `x` along an axis into parts of the given sizes, or into that many equal parts."""
    axis = normalize_axis(axis, x.rank)
    size, refusal = x.shape[axis], f"cannot split axis {axis} of {x.type} into {parts}"
    if isinstance(parts, int):
        count = parts if isinstance(size, Sym) else min(parts, size)
        limits.check(count, limits.NODES, "pieces")
        parts = [size // max(parts, 1)] * count
    limits.check(len(parts), limits.NODES, "pieces")
    total = sum(parts)
    x = builder_of(x).conformed(x, x.type.with_dim(axis, total).shape, refusal)
    require(x.shape[axis] == total and not any(at_most(part, -1) for part in parts), refusal)
    return tuple(split_axis(x, axis, parts))


@function()
def pad(
    x: Value,
    before: Sequence[Dim],
    after: Sequence[Dim],
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
    value: float = 0.0,
) -> Value:
    """Pad the last `len(before)` axes; a negative count cuts elements off."""
    require(len(before) == len(after) <= x.rank, f"cannot pad {x.type} by {list(before)} and {list(after)}")
    counts = dict(enumerate(zip(before, after, strict=True), x.rank - len(before)))
    if mode == "constant":
        return pad_axes(x, counts, value)
    x = pad_axes(x, {axis: (minimum(first, 0), minimum(last, 0)) for axis, (first, last) in counts.items()})
    for axis, (first, last) in counts.items():
        first, last, size = maximum(first, 0), maximum(last, 0), x.shape[axis]
        if first + last != 0:
            require(size != 0, f"cannot repeat the elements of the empty {x.type}")
            if isinstance(count := first + size + last, int):
                limits.check_table(count)
            x = gather(x, _repeated(arange(count) - first, size, mode), axis)
    return x


def _repeated(places: Value, size: Dim, mode: Literal["reflect", "edge", "wrap"]) -> Value:
    """Map each position of a padded axis to the index, in the original axis of this `size`, that it copies."""
    if mode == "edge":
        return Minimum()(Maximum()(places, 0), size - 1)
    if mode == "wrap":
        return places % size
    return (size - 1) - abs((size - 1) - places % maximum(2 * size - 2, 1))


def as_indices(x: Value) -> Value:
    """Cast integers of any type to one that the indexing ops take: i32 stays, and the others become i64.

    A u64 is first clipped to the largest i64. Floats and bools are returned as they are, for the op to refuse.
    """
    if x.dtype is u64:  # past 2^63 it would turn negative, and count from the end
        x = Minimum()(x, 2**63 - 1)
    return x.astype(i64) if x.dtype.is_integer and x.dtype is not i32 else x


@function()
def gather(x: Value, indices: Any, axis: int = 0) -> Value:
    """Pick the slices of `x` at `indices` along an axis, as NumPy's `take` does."""
    axis = normalize_axis(axis, x.rank)
    lifted = as_indices(x.emitter.lift(indices, i64))
    size = x.shape[axis]
    if not isinstance(indices, Value) and isinstance(size, int):
        fixed = np.asarray(indices)
        require(fixed.dtype.kind != "i" or np.all((-size <= fixed) & (fixed < size)), f"an index lies outside {x.type}")
    elif isinstance(constant := lifted.node.op, Constant) and lifted.dtype in (i32, i64):
        reach = max((max(index + 1, -index) for index in constant.evaluate().ravel().tolist()), default=0)
        if isinstance(size, Sym):
            builder_of(x).guard(Guard(reach, "<=", size, f"an index lies outside {x.type}"))
    return Gather(axis)(x, lifted)


@function()
def gather_elements(x: Value, indices: Value, axis: int = 0) -> Value:
    """Pick elements along an axis as PyTorch's `gather` does, but an index may count from the end. The other axes of
    `indices` may be shorter than those of `x`.
    """
    axis = normalize_axis(axis, x.rank)
    for other in range(min(x.rank, indices.rank)):
        if other != axis and x.shape[other] != indices.shape[other]:
            x = narrow(x, other, 0, indices.shape[other])
    return GatherElements(axis)(x, as_indices(indices))


@function()
def lrn(x: Value, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Value:
    """Apply local response normalization across channels, as ONNX defines it."""
    require(x.rank >= 3 and size >= 1, f"cannot normalize {x.type} over {size} channels")
    if x.dtype.is_float and x.dtype.accumulator is not x.dtype:  # the squares would overflow
        return lrn(x.astype(x.dtype.accumulator), size, alpha, beta, k).astype(x.dtype)
    squares = (x * x).reshape(x.shape[0], 1, x.shape[1], product(x.shape[2:]))
    local = AvgPool((1, 1), ((size - 1) // 2, 0, size // 2, 0), (1, 1), (size, 1))(squares).reshape(x.shape)
    base = local * alpha + k
    if beta == 0.75:  # the usual case, and two roots are far quicker than a power
        root = Sqrt()(base)
        return x / (root * Sqrt()(root))
    return x / base**beta


def product_along(x: Value, axis: int) -> Value:
    """Multiply the elements along an axis, which stays with size 1.

    It multiplies one half by the other until one element is left, so that a zero gets the right gradient. The axis must
    not be empty, and an open length raises `UnknownSizeError`.
    """
    while (length := int(x.shape[axis])) > 1:
        half = length // 2
        pairs = x.slice(axis, 0, half) * x.slice(axis, half, 2 * half)
        x = concat([pairs, x.slice(axis, -1, None)], axis) if length % 2 else pairs
    return x
