"""Converts ONNX's arithmetic, activation and reduction nodes."""

from __future__ import annotations

import math
from functools import reduce
from typing import Literal

import numpy as np

from graphc.backend.onnx_types import DTYPES
from graphc.frontend.library import functions, norms
from graphc.frontend.onnx_import.context import OnnxNode
from graphc.frontend.onnx_import.exporters import is_activation
from graphc.frontend.onnx_import.registry import converts
from graphc.ir import Dim, Op, Value, boolean, f32, i64, product
from graphc.ir.dims import dim_names
from graphc.ir.types import normalize_axes, normalize_axis
from graphc.ops import activations as act
from graphc.ops import elementwise as ew
from graphc.support.errors import GraphcError, NoNativeFormError, require

_SAME: dict[str, type[Op]] = {
    cls.onnx: cls
    for cls in (
        ew.Abs, ew.Neg, ew.Sign, ew.Floor, ew.Ceil, ew.Exp, ew.Log, ew.Sqrt, ew.Reciprocal, ew.Sin, ew.Cos, ew.Erf,
        ew.Add, ew.Sub, ew.Mul, ew.Div, ew.Less, ew.LessEqual, ew.Equal, ew.And, ew.Or, ew.Not, ew.Where, act.Tanh,
        act.Sigmoid, act.Softplus,
    )
}  # fmt: skip


@converts(*_SAME)
def same(n: OnnxNode) -> Value:
    """Convert a node that has no attributes to the graphc op that means the same."""
    return _SAME[n.op_type]()(*n.inputs())


@converts("Greater", "GreaterOrEqual", "Xor")
def compare(n: OnnxNode) -> Value:
    a, b = n.input(0), n.input(1)
    return a > b if n.op_type == "Greater" else a >= b if n.op_type == "GreaterOrEqual" else a != b


@converts("Sum", "Max", "Min", whole=True)
def variadic(n: OnnxNode) -> Value:
    return reduce({"Sum": ew.Add, "Max": ew.Maximum, "Min": ew.Minimum}[n.op_type](), n.inputs())


@converts("Mod", whole=True)
def mod(n: OnnxNode, *, fmod: int = 0) -> Value:
    return (ew.Fmod if fmod else ew.Mod)()(n.input(0), n.input(1))


@converts("Pow")
def power(n: OnnxNode) -> Value:
    base, exponent = n.input(0), n.input(1)
    if base.dtype.is_float:
        return base ** exponent.astype(base.dtype)
    if exponent.dtype.is_float:
        exact = n.array(1)
        if np.any(exact != np.floor(exact)):
            raise NoNativeFormError("graphc's own op takes no integer to a fractional power")
    # Square repeatedly, since a float cannot hold the result. Past an exponent of 64 only the powers of 0, 1 and -1
    # fit, and the exponent's parity decides them.
    exponent = exponent.astype(base.dtype)
    bits = ew.Minimum()(abs(exponent), 64 + exponent % 2)
    result = n.b.constant(1, base.dtype)
    for _ in range(7):
        result, base, bits = functions.where(bits % 2 == 1, result * base, result), base * base, ew.Div()(bits, 2)
    return functions.where((exponent < 0) & (abs(n.input(0)) != 1), 0, result)


@converts("Cast")
def cast(n: OnnxNode, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    if to not in DTYPES:
        raise NoNativeFormError("graphc has no such element type")
    floats = n.scope.as_floats.get(n.input().node) if DTYPES[to] is f32 else None
    return n.input().astype(DTYPES[to]) if floats is None else floats


@converts("CastLike")
def cast_like(n: OnnxNode, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return n.input().astype(n.input(1).dtype)


@converts("IsNaN", whole=True)
def is_nan(n: OnnxNode) -> Value:
    return n.input() != n.input()


@converts("Relu")
def relu(n: OnnxNode) -> Value:
    return act.Relu()(n.input()) if n.input().dtype.is_float else ew.Maximum()(n.input(), 0)


@converts("LeakyRelu")
def leaky_relu(n: OnnxNode, *, alpha: float = 0.01) -> Value:
    return act.LeakyRelu(alpha)(n.input())


@converts("Elu")
def elu(n: OnnxNode, *, alpha: float = 1.0) -> Value:
    return act.Elu(alpha)(n.input())


@converts("HardSigmoid")
def hard_sigmoid(n: OnnxNode, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return act.HardSigmoid(alpha, beta)(n.input())


@converts("HardSwish", whole=True)
def hard_swish(n: OnnxNode) -> Value:
    return functions.hard_swish(n.input())


@converts("Gelu", whole=True)
def gelu(n: OnnxNode, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    return act.Gelu(approximate)(n.input())


@converts("PRelu")
def prelu(n: OnnxNode) -> Value:
    x, slope = n.input(), n.input(1, "weight")
    return act.PRelu()(x, slope) if x.dtype.is_float else functions.where(x > 0, x, x * slope)


@converts("Clip", whole=True)
def clip(n: OnnxNode, *, min: float = -math.inf, max: float = math.inf) -> Value:
    x = n.input()
    if x.dtype.is_float:
        try:
            bounds = float(n.number(1, min)), float(n.number(2, max))
            return (act.HardTanh if is_activation(n.proto, bounds) else act.Clip)(*bounds)(x)
        except GraphcError:
            pass  # the bounds are known only at run time
    x = ew.Maximum()(x, n.input(1)) if n.has(1) else x
    return ew.Minimum()(x, n.input(2)) if n.has(2) else x


@converts("Softmax", "LogSoftmax")
def softmax(n: OnnxNode, *, axis: int | None = None) -> Value:
    x, op = n.input(), act.Softmax if n.op_type == "Softmax" else act.LogSoftmax
    axis = normalize_axis((1 if n.opset < 13 else -1) if axis is None else axis, x.rank)
    # Before opset 13 it spans every axis from `axis` on.
    return op(axis)(functions.flatten(x, axis) if n.opset < 13 else x).reshape(x.shape)


@converts("ReduceProd", fixed=(1,), whole=True)
@converts("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", fixed=(1,))
def reduction(n: OnnxNode, *, axes: tuple[int, ...] = (), keepdims: int = 1, noop_with_empty_axes: int = 0) -> Value:
    x, given, keep = n.input(), n.ints(1, axes), bool(keepdims)
    if not given and noop_with_empty_axes:
        return x
    chosen = normalize_axes(given or None, x.rank)
    if n.op_type in ("ReduceMax", "ReduceMin"):
        return (functions.reduce_max if n.op_type == "ReduceMax" else functions.reduce_min)(x, chosen, keep)
    require(x.dtype is not boolean, "it cannot take bools")
    if n.op_type == "ReduceProd":
        return _product(x, chosen, keep)
    may_be_empty = not set(n.b.found_dims).isdisjoint(dim_names(x.shape[axis] for axis in chosen))
    if n.op_type == "ReduceMean" and may_be_empty and not n.b.is_step:
        raise NoNativeFormError("onnxruntime's mean of nothing is 0, and graphc's is NaN")
    if n.op_type == "ReduceSum" or x.dtype.is_float:
        return x.sum(chosen, keep).astype(x.dtype) if n.op_type == "ReduceSum" else x.mean(chosen, keep)
    return _integer_mean(x, chosen, keep, product(x.shape[axis] for axis in chosen))


@converts("ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp", fixed=(1,), whole=True)
def magnitude(n: OnnxNode, *, axes: tuple[int, ...] = (), keepdims: int = 1, noop_with_empty_axes: int = 0) -> Value:
    x, given, keep = n.input(), n.ints(1, axes), bool(keepdims)
    if not x.dtype.is_float:
        raise NoNativeFormError("graphc's own op takes floats")
    chosen = given or (() if noop_with_empty_axes else None)
    if n.op_type == "ReduceLogSumExp":
        return norms.log_sum_exp(x, chosen, keep)
    if n.op_type in ("ReduceL1", "ReduceL2"):
        return norms.norm(x, chosen, keep, 1 if n.op_type == "ReduceL1" else 2)
    wide = x.astype(x.dtype.accumulator)
    total = (wide * wide).sum(chosen, keep) if n.op_type == "ReduceSumSquare" else ew.Log()(wide.sum(chosen, keep))
    return total.astype(x.dtype)


def _integer_mean(x: Value, axes: tuple[int, ...], keepdims: bool, count: Dim) -> Value:
    """Return the mean of integers over these axes, rounded toward zero.

    Quotients and remainders are summed apart, since the plain sum could overflow.
    """
    wide = x.astype(i64)
    rest = ew.Fmod()(wide, count).sum(axes, keepdims)
    floor = ew.Div()(wide, count).sum(axes, keepdims) + ew.Div()(rest - rest % count, count)
    return (floor + ((floor < 0) & (rest % count != 0)).astype(i64)).astype(x.dtype)


def _product(x: Value, axes: tuple[int, ...], keepdims: bool) -> Value:
    """Multiply the elements over these axes. An empty axis gives 1, since exporters use this on shapes, which may be
    empty.
    """
    for axis in axes:
        x = functions.product_along(functions.concat([x, x.emitter.full(x.type.with_dim(axis, 1), 1)], axis), axis)
    return x if keepdims else functions.squeeze(x, axes)


@converts("ArgMax", whole=True)
def argmax(n: OnnxNode, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    x = n.input()
    axis = normalize_axis(axis, x.rank)
    if not select_last_index:
        return functions.argmax(x, axis, bool(keepdims))
    return (x.shape[axis] - 1) - functions.argmax(x.slice(axis, None, None, -1), axis, bool(keepdims))


@converts("MatMul")
def matmul(n: OnnxNode) -> Value:
    return n.input(0) @ n.input(1)


@converts("Gemm")
def gemm(n: OnnxNode, *, alpha: float = 1.0, beta: float = 1.0, transA: int = 0, transB: int = 0) -> Value:
    a, b = n.input(0), n.input(1, "weight")
    require(a.rank >= 1 and b.rank == 2, f"it cannot multiply {a.type} and {b.type}")
    y = (a.swap_axes(-1, -2) if transA and a.rank > 1 else a) @ (b.transpose() if transB else b)
    y = y if alpha == 1 else y * alpha
    if not n.has(2) or beta == 0:
        return y
    bias = n.input(2, "weight")
    return y + (bias if beta == 1 else bias * beta)
