"""Converts ONNX's constants, its shape ops and the ops that move elements."""

from __future__ import annotations

import itertools
import math
from typing import Literal

import numpy as np
import onnx

from graphc.backend.onnx_files import tensor_data
from graphc.backend.onnx_types import DTYPES
from graphc.frontend.library import functions
from graphc.frontend.onnx_import.context import OnnxNode
from graphc.frontend.onnx_import.registry import converts
from graphc.ir import Constant, Dim, DType, Node, Sym, Value, ceil_div, f32, i64, product
from graphc.ir.dims import maximum, minimum
from graphc.ir.types import Ints, broadcast_shapes, normalize_axis
from graphc.ops.elementwise import Less, Where
from graphc.ops.indexing import Gather, ScatterAdd
from graphc.support.errors import NoNativeFormError, require

HUGE = 2**31 - 1  # exporters write "to the end" as a number at least this large


@converts("Identity")
def identity(n: OnnxNode) -> Value:
    return n.input()


@converts("Constant")
def constant(
    n: OnnxNode,
    *,
    value: onnx.TensorProto | None = None,
    value_float: float | None = None,
    value_floats: tuple[float, ...] | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> Value:
    if value is not None and value.data_type not in DTYPES:
        raise NoNativeFormError("graphc has no such element type")
    if value is not None:
        data = tensor_data(value, n.scope.path)
        return n.b.constant(data.load(), data.type.dtype)
    given = [
        (v, t)
        for v, t in [(value_float, f32), (value_floats, f32), (value_int, i64), (value_ints, i64)]
        if v is not None
    ]
    require(len(given) == 1, "it must have exactly one value")
    return n.b.constant(*given[0])


@converts("ConstantOfShape", fixed=(0,))
def constant_of_shape(n: OnnxNode, *, value: onnx.TensorProto | None = None) -> Value:
    if value is not None and value.data_type not in DTYPES:
        raise NoNativeFormError("graphc has no such element type")
    fill = np.zeros((), np.float32) if value is None else tensor_data(value, n.scope.path).load()
    return n.b.constant(fill, DType.of(fill)).reshape(()).broadcast_to(n.dims(0))


@converts("Shape")
def shape(n: OnnxNode, *, start: int = 0, end: int | None = None) -> Value:
    dims = n.input().shape[start:end]
    if not any(isinstance(dim, Sym) for dim in dims):
        return n.b.constant(dims, i64)
    return functions.concat([n.b.lift(dim, i64).reshape(1) for dim in dims])


@converts("Size")
def size(n: OnnxNode) -> Value:
    return n.b.lift(n.input().type.size, i64)


@converts("Range", fixed=(0, 1, 2))
def arange(n: OnnxNode, *, stash_type: int = 1) -> Value:
    start, limit, delta = (n.array(index).item() for index in range(3))
    require(delta != 0, "its step is 0")
    if n.input().dtype.is_float:
        count = max(0, math.ceil((limit - start) / delta))
    else:
        count = maximum(0, ceil_div(limit - start, delta) if delta > 0 else ceil_div(start - limit, -delta))
    steps = functions.arange(count).astype(n.input().dtype)
    return steps if (start, delta) == (0, 1) else steps * n.input(2) + n.input(0)


@converts("Reshape", fixed=(1,))
def reshape(n: OnnxNode, *, allowzero: int = 0) -> Value:
    x = n.input()
    return x.reshape([x.shape[axis] if dim == 0 and not allowzero else dim for axis, dim in enumerate(n.dims(1))])


@converts("Flatten")
def flatten(n: OnnxNode, *, axis: int = 1) -> Value:
    x = n.input()
    require(abs(axis) <= x.rank, f"{x.type} has no axis {axis}")
    return x.reshape(product(x.shape[:axis]), product(x.shape[axis:]))


@converts("Squeeze", fixed=(1,))
def squeeze(n: OnnxNode, *, axes: Ints | None = None) -> Value:
    return functions.squeeze(n.input(), n.ints(1, axes) or None)


@converts("Unsqueeze", fixed=(1,))
def unsqueeze(n: OnnxNode, *, axes: Ints | None = None) -> Value:
    return functions.unsqueeze(n.input(), n.ints(1, axes))


@converts("Transpose")
def transpose(n: OnnxNode, *, perm: Ints = ()) -> Value:
    return n.input().transpose(perm)


@converts("Expand", fixed=(1,))
def expand(n: OnnxNode) -> Value:
    x = n.b.conformed(n.input(), wanted := tuple(n.dims(1)))
    return x.broadcast_to(broadcast_shapes("broadcast", x.type, x.dtype[wanted]))


@converts("Tile", fixed=(1,), whole=True)
def tile(n: OnnxNode) -> Value:
    return functions.tile(n.input(), n.dims(1))


@converts("Concat")
def concat(n: OnnxNode, *, axis: int) -> Value:
    return functions.concat(n.inputs(), axis)


@converts("Split", fixed=(1,), outputs=None, whole=True)
def split(n: OnnxNode, *, axis: int = 0, split: Ints = (), num_outputs: int | None = None) -> tuple[Value, ...]:
    x, sizes, count = n.input(), n.dims(1) if n.has(1) else list(split), len(n.proto.output)
    if not sizes:
        total = x.shape[normalize_axis(axis, x.rank)]
        ends = [minimum(index * ceil_div(total, count), total) for index in range(count + 1)]
        sizes = [end - start for start, end in itertools.pairwise(ends)]
    require(len(sizes) == count == (num_outputs or count), "its sizes and its outputs differ in number")
    return functions.split(x, sizes, axis)


@converts("Slice", fixed=(1, 2, 3, 4))
def slice_(n: OnnxNode, *, starts: Ints = (), ends: Ints = (), axes: Ints | None = None) -> Value:
    x = n.input()
    firsts, lasts = (n.dims(1), n.dims(2)) if n.has(1) else (list(starts), list(ends))
    chosen, steps = n.ints(3, axes) or range(len(firsts)), n.ints(4) or [1] * len(firsts)
    for axis, start, stop, step in zip(chosen, firsts, lasts, steps, strict=True):
        x = _slice_axis(x, normalize_axis(axis, x.rank), start, stop, step)
    return x


def _slice_axis(x: Value, axis: int, start: Dim, stop: Dim, step: int) -> Value:
    """Slice one axis by ONNX's rules. On an open axis, a bound of at least `HUGE` means the end of the axis."""
    length = x.shape[axis]
    first = start if step > 0 else maximum(start, -length)  # unlike Python, ONNX clamps a backward start to 0
    if isinstance(length, int):
        return x.slice(axis, first, stop, step)
    forward = 1 if step > 0 else -1
    from_end = isinstance(start, int) and -forward * start >= HUGE
    to_end = isinstance(stop, int) and forward * stop >= HUGE
    return x.slice(axis, None if from_end else first, None if to_end else stop, step)


@converts("Gather")
def gather(n: OnnxNode, *, axis: int = 0) -> Value:
    x, indices, axis = n.input(0), n.input(1), normalize_axis(axis, n.input(0).rank)
    match indices.node:
        # This is how a portable file refuses a negative token. Read back as such, an error can name that token.
        case Node(Where(), (Node(Less(), (same, zero)), past_the_end, token)) if same is token:
            if _is_scalar(zero, 0) and _is_scalar(past_the_end, x.shape[axis]):
                return Gather(axis, wraps=False)(x, functions.as_indices(Value(n.b, token)))
    return functions.gather(x, indices, axis)


def _is_scalar(node: Node, number: Dim) -> bool:
    return isinstance(node.op, Constant) and not node.type.rank and node.op.evaluate().item() == number


@converts("GatherElements")
def gather_elements(n: OnnxNode, *, axis: int = 0) -> Value:
    return functions.gather_elements(n.input(0), n.input(1), axis)


@converts("ScatterElements")
def scatter_elements(n: OnnxNode, *, reduction: Literal["add"], axis: int = 0) -> Value:
    return ScatterAdd(normalize_axis(axis, n.input().rank))(*n.inputs())


@converts("Pad", fixed=(1, 3))
def pad(
    n: OnnxNode,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
    pads: Ints = (),
    value: float = 0.0,
) -> Value:
    x, counts = n.input(), n.dims(1) if n.has(1) else list(pads)
    axes = [normalize_axis(axis, x.rank) for axis in n.ints(3, range(x.rank))]
    require(len(counts) == 2 * len(axes), f"it has {len(counts)} pads for {len(axes)} axes")
    before: list[Dim] = [0] * x.rank
    after = before.copy()
    for index, axis in enumerate(axes):
        before[axis], after[axis] = counts[index], counts[index + len(axes)]
    if mode != "constant" or not n.has(2):
        return functions.pad(x, before, after, mode, value)
    fill = n.input(2).reshape(())
    if fill.node.is_constant and (x.dtype.is_float or abs(n.number(2, 0)) < 2**53):
        return functions.pad(x, before, after, mode, float(n.number(2, 0)))
    inside = functions.pad(n.b.full(f32[x.shape], 1), before, after) > 0
    return functions.where(inside, functions.pad(x, before, after), fill)
