"""Evaluates an expression over large weights a few rows at a time, where its ops can be split that way."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from graphc.ir.graph import Node, ancestors, make_node
from graphc.ir.interpreter import evaluate
from graphc.ir.lazy import Lazy, piece_rows, row_spans
from graphc.ir.op import Split
from graphc.ir.structure import Input, Weight
from graphc.ir.types import Array


def evaluate_in_pieces(root: Node, weights: Mapping[str, Lazy], rows: int | None = None) -> Iterator[Array]:
    """Compute a constant expression, with floats in float64, and yield its value in pieces along the first axis.

    A piece has `rows` rows, or by default as many as take about `PIECE_BYTES` in the root's type. A scalar is one
    piece. Only the nodes that cannot be split by rows, and the operands that every piece needs, are computed whole.
    """

    def whole(node: Node) -> Array:
        return evaluate([node], weights, round_steps=True)[0]

    def pieces(node: Node) -> Iterator[Array]:
        data = weights[node.op.key] if isinstance(node.op, Weight) else Lazy(node.type, lambda: whole(node))
        return data.pieces(rows)

    rows = rows or piece_rows(root.type)
    if not root.type.rank or root.type.shape[0] <= rows:
        yield whole(root)
        return
    cut = ancestors([root], lambda node: [x for x, axis in _operands(node) if axis == 0])
    streams = {node: pieces(node) for node in cut if not _operands(node)}
    uncut = {x: whole(x) for node in cut for x, axis in _operands(node) if axis is None}
    for start, stop in row_spans(root.type, rows):
        given: dict[str, Array] = {}
        parts: dict[Node, Node] = {}
        for node in cut:
            type = node.type.with_dim(0, stop - start)
            if node in streams:
                parts[node] = _fed(given, Input(type, str(len(given))), next(streams[node]))
            else:
                operands = [
                    parts[x] if axis == 0 else _fed(given, Input(x.type, str(len(given))), uncut[x])
                    for x, axis in _operands(node)
                ]
                parts[node] = make_node(node.op.part(type), operands, node.origin)
        yield evaluate([parts[root]], {}, given, round_steps=True)[0]


def _fed(given: dict[str, Array], op: Input, array: Array) -> Node:
    """Return a node for the input `op`, and enter `array` in `given` as its feed."""
    given[op.key] = array
    return Node(op, (), op.type)


def _operands(node: Node) -> list[tuple[Node, int | None]]:
    """Return how the node's operands are cut when its result is cut into rows, or [] if its op has no such split.

    Each operand is paired with 0 if it is cut into the same rows, or with None if it is read whole.
    """

    def keeps_rows(split: Split) -> bool:
        pairs = zip(node.inputs, split.operands, strict=True)
        return all(axis is None or (axis == 0 and x.type.shape[0] == node.type.shape[0]) for x, axis in pairs)

    for split in node.op.splits(node.type, *node.input_types):
        if split.result == 0 and keeps_rows(split):
            return list(zip(node.inputs, split.operands, strict=True))
    return []
