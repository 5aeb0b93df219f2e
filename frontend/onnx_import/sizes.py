"""Evaluates a file's shape arithmetic at compile time, as expressions of the named dimensions."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphc import limits
from graphc.ir import (
    Array,
    Dim,
    Input,
    Node,
    Op,
    Result,
    SeveralResults,
    Sym,
    Value,
    Variable,
    ancestors,
    ceil_div,
    f32,
    f64,
    i32,
    i64,
)
from graphc.ir.dims import at_most, decide_equal, dim_names, maximum, minimum
from graphc.ops import elementwise as ew
from graphc.ops.reductions import ReduceSum
from graphc.ops.shapes import Size
from graphc.support.errors import GraphcError, NoNativeFormError, UnknownSizeError

FINEST = 256  # the largest denominator of a float that a size may meet, so that float32 computes exactly


@dataclass(frozen=True)
class Ratio:
    """A ratio stands for a float that is computed from a size, such as `H * 0.5` in `floor(H * 0.5)`."""

    numerator: Dim
    denominator: int
    is_exact: bool = True  # else float32 has rounded it, which only its floor and ceiling survive


def known_value(x: Value, cache: dict[Node, Array], what: str) -> Array:
    """Compute the value of `x` at compile time. The array holds objects if the value has named dimensions in it.

    `cache` keeps the values of nodes between calls, and `what` names the value in the error if it cannot be computed.

    The error is a `NoNativeFormError` if the value depends on an input, a variable or an op with several results, such
    as an opaque node. It is an `UnknownSizeError` if it needs an open size as a number.
    """

    def operands(node: Node) -> tuple[Node, ...]:
        return () if node in cache else _as_extreme(node).inputs

    for source in ancestors([x.node], operands):
        if source in cache:
            continue
        node = _as_extreme(source)
        if isinstance(node.op, Input | Variable):
            raise NoNativeFormError(f"{what} is not known at compile time: it depends on '{node.op.key}'")
        if isinstance(node.op, SeveralResults | Result):
            raise NoNativeFormError(f"{what} is not known at compile time: it depends on {node.origin}")
        if not node.type.is_static:
            raise UnknownSizeError(what, dim_names(node.type.shape))
        if int(node.type.size) > limits.TABLE_ELEMENTS:
            raise GraphcError(f"{what} comes from a tensor of {node.type}, too large to compute at compile time")
        with np.errstate(all="ignore"):
            cache[source] = _settled(_evaluate(node, [cache[operand] for operand in node.inputs], x, what), node)
    if x.dtype.is_float and (names := _names([cache[x.node]])):
        raise UnknownSizeError(what, names)
    return cache[x.node]


def _as_extreme(node: Node) -> Node:
    """Return `where(a < b, a, b)` as a minimum or its reverse as a maximum, and any other node as it is.

    A comparison of open sizes has no answer, but their minimum has one.
    """
    match node:
        case Node(ew.Where(), (Node(ew.Less() | ew.LessEqual(), (a, b)), first, second)) if {a, b} == {first, second}:
            return Node(ew.Minimum() if first is a else ew.Maximum(), (a, b), node.type)
    return node


def _names(arrays: list[Array]) -> tuple[str, ...]:
    """Return the named dimensions that occur in the elements of these arrays."""
    items = (item for array in arrays if array.dtype == object for item in array.flat)
    return dim_names(item.numerator if isinstance(item, Ratio) else item for item in items)


def _settled(result: Any, node: Node) -> Array:
    """Return a result as an array of the node's element type, or of objects while it still holds named dimensions."""
    array = np.asarray(result)
    if array.dtype != object or _names([array]):
        return array if array.dtype == object else array.astype(node.type.dtype.numpy)
    numbers = [x.numerator / x.denominator if isinstance(x, Ratio) else x for x in array.flat]
    return np.array(numbers, node.type.dtype.numpy).reshape(array.shape)


def _evaluate(node: Node, operands: list[Array], x: Value, what: str) -> Any:
    """Compute one node from its operands' values, or raise `UnknownSizeError` if that needs an open size as a number.

    `x` is the value that is wanted in the end, whose builder holds the weights, and `what` names it in the error.
    """
    op, names = node.op, _names(operands)
    if isinstance(op, Size):
        return np.array(op.dim)
    if op.is_open or (names and isinstance(op, ew.Cast) and op.dtype not in (i32, i64, f32, f64)):
        raise UnknownSizeError(what, dim_names(vars(op).values()) or names)
    if not names:
        return x.emitter.weights[op.key].load() if hasattr(op, "key") else op.evaluate(*operands)
    selectors = [array for index, array in enumerate(operands) if index not in range(len(operands))[op.moves]]
    is_float = any(each.type.dtype.is_float for each in (node, *node.inputs))
    if not _names(selectors) or (isinstance(op, ReduceSum) and not is_float):
        return op.evaluate(*operands)
    try:
        function = functools.partial(_on_floats, op) if is_float else _ON_SIZES[type(op)]
        return np.frompyfunc(function, len(operands), 1)(*operands)
    except (KeyError, ValueError, OverflowError, UnknownSizeError):
        raise UnknownSizeError(what, names) from None


def _toward_zero(a: Dim, b: Dim) -> Dim:
    """Divide two sizes and round toward zero, as ONNX's integer division does."""
    if at_most(b, -1):
        return -_toward_zero(a, -b)
    return maximum(a, 0) // b - maximum(-a, 0) // b


def _is_equal(a: Dim, b: Dim) -> bool:
    """Say whether two sizes are equal, and raise `UnknownSizeError` if that depends on the open sizes.

    Exporters compare sizes with -1, which a size never is, though its expression may not show that.
    """
    return a == b if -1 in (a, b) else decide_equal(a, b)


def _as_ratio(item: Any) -> Ratio:
    if isinstance(item, Ratio):
        return item
    ratio = Ratio(item, 1) if isinstance(item, Sym) else Ratio(*float(item).as_integer_ratio())
    if ratio.denominator > FINEST:
        raise ValueError
    return ratio


def _on_floats(op: Op, *items: Any) -> Ratio | Dim:
    """Apply an op to floats that hold sizes, as exact ratios. Raise `ValueError` where float32's rounding
    could matter.
    """
    ratios = [_as_ratio(item) for item in items]
    a, b = ratios[0], ratios[-1]
    match op:
        case ew.Cast(dtype) if dtype.accumulator is dtype:
            return a if dtype.is_float else _toward_zero(a.numerator, a.denominator)
        case ew.Floor():
            return Ratio(a.numerator // a.denominator, 1)
        case ew.Ceil():
            return Ratio(ceil_div(a.numerator, a.denominator), 1)
        case ew.Add() | ew.Sub() if a.is_exact and b.is_exact:
            sign, common = 1 if isinstance(op, ew.Add) else -1, math.lcm(a.denominator, b.denominator)
            return Ratio(
                a.numerator * (common // a.denominator) + sign * b.numerator * (common // b.denominator), common
            )
        case ew.Mul() if a.is_exact and b.is_exact:
            return Ratio(a.numerator * b.numerator, a.denominator * b.denominator)
        case ew.Div() if a.is_exact and b.is_exact and isinstance(b.numerator, int) and b.numerator > 0:
            return Ratio(a.numerator * b.denominator, a.denominator * b.numerator, b.numerator.bit_count() == 1)
    raise ValueError


_ON_SIZES: dict[type[Op], Callable[..., Any]] = {
    ew.Cast: lambda a: a,
    ew.Neg: operator.neg,
    ew.Abs: lambda a: maximum(a, -a),
    ew.Add: operator.add,
    ew.Sub: operator.sub,
    ew.Mul: operator.mul,
    ew.Div: _toward_zero,
    ew.Mod: operator.mod,
    ew.Fmod: lambda a, b: a - _toward_zero(a, b) * b,
    ew.Minimum: minimum,
    ew.Maximum: maximum,
    ew.Equal: _is_equal,
    ew.Less: operator.lt,
    ew.LessEqual: operator.le,
}
