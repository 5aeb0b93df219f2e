"""Keeps the gradient of an embedding as the rows that were looked up."""

from __future__ import annotations

from typing import NamedTuple

from graphc.ir import Graph, Node, Value, Variable, i64
from graphc.ir.dims import at_most
from graphc.ops.elementwise import Add, Div, Mul, Sub
from graphc.ops.indexing import Gather, Scatter, ScatterAdd
from graphc.ops.reductions import ReduceSum
from graphc.ops.shapes import Broadcast, Iota
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, is_splat, rewrite


class _Sparse(NamedTuple):
    """This stands for the table `dense`, or zeros if that is None, with `rows` added at `places`.

    Of the rows that share a place, at most one is not zero.
    """

    dense: Value | None
    places: Value
    rows: Value


@register_pass(optional=True)
def sparse_gradients(graph: Graph, log: PassLog) -> Graph:
    """Keep an embedding's gradient as the rows that were looked up, and add those rows straight to a table.

    The pass follows the gradient through the ops that are linear in it, and through the sum of squares that clipping
    takes. It applies unless the lookup is known to take half as many rows as the table has, or more.
    """
    tables = {node.type for node in graph.nodes if isinstance(node.op, Variable) and node.type.rank == 2}
    sparse: dict[Node, _Sparse] = {}

    def rule(r: Rewriter, node: Node) -> Value | None:
        if node.op == ScatterAdd(0) and node.type in tables and _has_few_rows(node):
            log.applied["embedding"] += 1
            y: _Sparse | None = _without_repeats(*r.values(node))
        elif sparse.keys().isdisjoint(node.inputs):
            return None
        elif node.op == ReduceSum((0, 1)) and (x := sparse[node.inputs[0]]).dense is None:
            return x.rows.sum()
        else:
            # Where a sum with a table is needed twice, it is stored anyway.
            known = [x if x in sparse and (sparse[x].dense is None or r.used_once(x)) else None for x in node.inputs]
            y = _applied(r, node, [sparse[x] if x else None for x in known])
        if y is None:
            return None
        whole = ScatterAdd(0)(r.full(node.type, 0) if y.dense is None else y.dense, y.places, y.rows)
        sparse[whole.node] = y
        return whole

    return rewrite(graph, rule)


def _has_few_rows(node: Node) -> bool:
    """Say whether a `scatter_add` is the gradient of a lookup that may take under half as many rows as its table."""
    zeros, places, rows = node.inputs
    return (
        isinstance(zeros.op, Broadcast)
        and is_splat(zeros.inputs[0], 0)
        and isinstance(places.op, Broadcast)
        and places.inputs[0].type.shape == (rows.type.shape[0], 1)
        and not at_most(node.type.shape[0], 2 * rows.type.shape[0])
    )


def _without_repeats(zeros: Value, places: Value, rows: Value) -> _Sparse:
    """Return a lookup's gradient in sparse form, with the rows of each repeated index added up into one row.

    The arguments are the operands of the gradient's `scatter_add`. The other rows of such an index become zeros.
    Squares need that, and small updates would else be rounded away one by one.
    """
    emitter, indices = rows.emitter, Value(rows.emitter, places.node.inputs[0])
    numbers = emitter.emit(Iota(rows.shape[0]))[:, None]
    chosen = Gather(0)(Scatter(0)(emitter.full(i64[zeros.shape[0], 1], 0), indices, numbers), indices.reshape(-1))
    return _Sparse(None, places, ScatterAdd(0)(emitter.full(rows.type, 0), chosen.broadcast_to(rows.shape), rows))


def _applied(r: Rewriter, node: Node, operands: list[_Sparse | None]) -> _Sparse | None:
    """Return the sparse form of an arithmetic node's result, or None if it has none.

    `operands` holds the sparse form of each operand, and None for a dense operand.
    """
    if not isinstance(node.op, Add | Sub | Mul | Div):
        return None
    op, (a, b), (left, right) = node.op, operands, r.values(node)
    if isinstance(op, Mul | Div):
        if a and not right.rank:
            return _Sparse(None if a.dense is None else op(a.dense, right), a.places, op(a.rows, right))
        is_square = isinstance(op, Mul) and a is b
        return a._replace(rows=a.rows * a.rows) if a and is_square and a.dense is None else None
    if b and left.type == node.type:
        rows = -b.rows if isinstance(op, Sub) else b.rows
        return _Sparse(left if b.dense is None else op(left, b.dense), b.places, rows)
    if a and isinstance(op, Add) and right.type == node.type:
        return a._replace(dense=right if a.dense is None else a.dense + right)
    return None
