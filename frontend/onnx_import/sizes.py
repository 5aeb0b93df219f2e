"""Evaluates shape arithmetic at compile time, keeping named dimensions named."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from graphc import limits
from graphc.errors import GraphcError, UnknownSizeError
from graphc.ir import Array, Dim, Input, Node, Sym, Value, Variable, ancestors, f32, i32, i64
from graphc.ir.types import dim_names
from graphc.ops.elementwise import Add, Cast, Div, Equal, Mul, Where
from graphc.ops.indexing import Gather
from graphc.ops.shapes import Broadcast, Concat, Reshape, Size, Slice

_MOVES = (Reshape, Broadcast, Slice, Concat, Gather, Where, Add, Mul)  # these work on arrays of objects as they are


def known_value(x: Value, cache: dict[Node, Array], what: str) -> Array:
    """The value of `x`; an array of objects if it holds named dimensions."""
    for node in [] if x.node in cache else ancestors([x.node]):
        if node in cache:
            continue
        if isinstance(node.op, Input | Variable):
            raise GraphcError(f"{what} must be known at compile time, but it depends on '{node.op.key}'")
        if not node.type.is_static:
            raise UnknownSizeError(what, dim_names(node.type.shape))
        if node.type.size > limits.TABLE_ELEMENTS:
            raise GraphcError(f"{what} comes from a tensor of {node.type}, too large to compute at compile time")
        cache[node] = _evaluate(node, [cache[operand] for operand in node.inputs], x, what)
    return cache[x.node]


def _evaluate(node: Node, operands: list[Array], x: Value, what: str) -> Array:
    op = node.op
    names = dim_names(item for a in operands if a.dtype == object for item in a.flat)
    result: Any
    with np.errstate(all="ignore"):
        if isinstance(op, Size):
            result = np.array(op.dim)
        elif not names:
            result = x.emitter.weights[op.key].load() if hasattr(op, "key") else op.evaluate(*operands)
        elif isinstance(op, Cast) and op.dtype in (i32, i64):
            result = operands[0]
        elif isinstance(op, Div | Equal) and node.type.dtype is not f32:
            result = np.frompyfunc(operator.floordiv if isinstance(op, Div) else _equal, 2, 1)(*operands)
        elif isinstance(op, _MOVES) and not (isinstance(op, Gather) and operands[1].dtype == object):
            result = op.evaluate(*operands)
        else:
            raise UnknownSizeError(what, names)
    array = np.asarray(result)
    named = array.dtype == object and any(isinstance(item, Sym) for item in array.flat)
    return array if named else array.astype(node.type.dtype.numpy)


def _equal(a: Dim, b: Dim) -> bool:
    """Exporters compare sizes with 0 and -1, which no named size is."""
    if a == b or any(isinstance(dim, int) and dim <= 0 for dim in (a, b)) or not dim_names([a, b]):
        return a == b
    raise UnknownSizeError("a comparison of sizes", dim_names([a, b]))
