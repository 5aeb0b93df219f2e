"""Computes a vocabulary's logits, their loss and their gradient for a few rows at a time."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from graphc.ir import Dim, Emitter, Graph, Node, Sym, Value, ancestors, ceil_div, product
from graphc.ir.dims import divide
from graphc.ops.activations import LogSoftmax, Softmax
from graphc.ops.indexing import GatherElements, ScatterAdd
from graphc.ops.matmul import Gemm, MatMul
from graphc.ops.reductions import ReduceMean, Reduction, Summing
from graphc.ops.shapes import Broadcast, Concat, Reshape, narrow
from graphc.passes.lower.bound_indices import bound_indices
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog

FEWEST_CLASSES = 2048
PIECE_BYTES = 4 << 20  # smaller logits stay whole
FEWEST_ROWS = 128  # in a piece, since each reads all of the weights
MOST_PIECES = 8


@register_pass(optional=True)
def split_logits(graph: Graph, log: PassLog) -> Graph:
    """Compute logits of `FEWEST_CLASSES` classes or more, their loss and their gradient in pieces of rows.

    Each piece runs forward and backward before the next begins, so nothing is computed twice. Logits stay whole if they
    are small, if they are an output, or if an op needs all their rows at once. A portable file cannot say in which
    order the pieces run, so it does without this pass.
    """
    graph, done = graph.pruned(), 0
    while len(found := _logits(graph)) > done:
        region = _Region(graph, found[done])
        if region.pieces < 2 or region.obstacle:
            if region.pieces > 1:
                log.declined.append(f"{found[done].describe()}: {region.obstacle}")
            done += 1
            continue
        graph = bound_indices(graph, PassLog())  # so that an error names a label by its place in the whole
        graph, done = _Region(graph, _logits(graph)[done]).split(), done + region.pieces
        log.applied["logits"] += 1
    return graph


def _logits(graph: Graph) -> list[Node]:
    """Return the matrix products that lead to a log-softmax over `FEWEST_CLASSES` classes or more."""
    found = []
    for node in graph.nodes:
        classes = node.type.shape[-1] if node.op == LogSoftmax(node.type.rank - 1) else 0
        if isinstance(classes, int) and classes >= FEWEST_CLASSES:
            while isinstance(node.op, LogSoftmax | Reshape) or node.op.elementwise:
                node = next((x for x in node.inputs if x.type.size == node.type.size), node.inputs[0])
            if isinstance(node.op, Gemm | MatMul) and node.type.shape[-1] == classes:
                found.append(node)
    return list(dict.fromkeys(found))


class _Region:
    """A region holds the nodes that run in pieces for one product of logits.

    They are the logits, all values of their size that follow from them, the readers of those values, and what lies
    between. `obstacle` says why the region cannot be split, and is empty if it can.
    """

    def __init__(self, graph: Graph, logits: Node) -> None:
        self.graph, self.size, self.rows = graph, logits.type.size, product(logits.type.shape[:-1])
        self.pieces = MOST_PIECES
        if not isinstance(self.rows, Sym):
            self.pieces = min(MOST_PIECES, ceil_div(logits.type.nbytes, PIECE_BYTES), self.rows // FEWEST_ROWS)
        self.later, large, readers = {logits}, {logits}, [logits]
        for node in graph.nodes:
            if not self.later.isdisjoint(node.inputs):
                self.later.add(node)
            if not large.isdisjoint(node.inputs):
                readers.append(node)
                if node.type.size == self.size and not self._adds_up_rows(node):
                    large.add(node)
        inside = ancestors(readers, lambda node: [x for x in node.inputs if x in self.later])
        self.nodes = [node for node in graph.nodes if node in inside]
        self.obstacle = "the logits are returned" if not large.isdisjoint(graph.roots) else self._obstacle(inside)

    def _obstacle(self, inside: Collection[Node]) -> str:
        for node in self.nodes:
            cut = self._cut_operands(node)
            if cut is None or any(x in inside and (x not in cut or self._adds_up_rows(x)) for x in node.inputs):
                return f"{node.describe()} needs all rows at once"
        return ""

    def _columns(self, node: Node) -> Dim | None:
        """Return how many elements the node has for each row of the logits.

        Return None unless the node is a matrix with the logits' rows, or has one value for each row.
        """
        columns = divide(node.type.size, self.rows)
        return columns if columns == 1 or node.type.shape[-1:] == (columns,) else None

    def _is_matrix(self, node: Node) -> bool:
        return node.type.shape[-1:] == (self._columns(node),)

    def _adds_up_rows(self, node: Node) -> bool:
        """Say whether the node sums over all rows, as a loss or a weight's gradient does."""
        if isinstance(node.op, Summing):
            x = node.inputs[0]
            return self._is_matrix(x) and set(node.op.axes) >= set(range(x.type.rank - 1))
        return node.op == Gemm(trans_a=True) and [x.type.shape[0] for x in node.inputs] == [self.rows] * 2

    def _cut_operands(self, node: Node) -> tuple[Node, ...] | None:
        """Return the operands of which a piece needs only its own rows, or None if the op has no form for a piece."""
        op, operands = node.op, node.inputs
        if self._adds_up_rows(node):
            return operands
        if self._columns(node) is None:
            return None
        if op.elementwise or isinstance(op, Broadcast):
            is_row = {
                x: x.type.size == 1 or (self._is_matrix(node) and x.type.shape[-1:] == (x.type.size,)) for x in operands
            }
            cut = tuple(x for x in operands if not is_row[x])
            has_rows = (x.type.size == node.type.size or (self._is_matrix(node) and self._is_matrix(x)) for x in cut)
            return cut if all(has_rows) else None
        if isinstance(op, Reshape):
            return operands if self._columns(operands[0]) else None
        if not operands or not self._is_matrix(operands[0]):
            return None
        last = operands[0].type.rank - 1
        if isinstance(op, Softmax | LogSoftmax | GatherElements | ScatterAdd):
            return operands if op.axis == last else None
        if isinstance(op, Reduction):
            return operands if op.axes == (last,) else None
        is_plain = isinstance(op, MatMul) or (isinstance(op, Gemm) and not op.trans_a)
        return operands[:1] if is_plain and operands[1].type.rank == 2 else None

    def _piece(self, emitter: Emitter, start: Dim, count: Dim) -> dict[Node, Value]:
        """Emit the logits, and all that the region computes from them, for `count` rows from `start`.

        Return for each node those rows as a matrix, or, if the node adds up over the rows, their part of its sum.
        """
        parts: dict[Node, Value] = {}

        def part(node: Node) -> Value:
            """Return this piece's rows of a node.

            A large operand, such as the labels spread over the classes, is computed in pieces too.
            """
            is_large = any(x.type.size == self.size for x in (node, *node.inputs))
            if node not in parts and is_large and self._cut_operands(node) is not None and not self._adds_up_rows(node):
                compute(node)
            elif node not in parts:
                parts[node] = narrow(Value(emitter, node).reshape(self.rows, self._columns(node) or 1), 0, start, count)
            return parts[node]

        def compute(node: Node) -> None:
            """Emit the node's op for this piece's rows, and enter the result in `parts`."""
            op, cut = node.op, self._cut_operands(node) or ()
            operands = [part(x) if x in cut else Value(emitter, x) for x in node.inputs]
            emitter.origin = node.origin
            if op.elementwise or isinstance(op, Broadcast):
                operands = [x if x.rank == 2 else x.reshape(1, -1) for x in operands]
            if isinstance(op, Reshape | Broadcast):
                parts[node] = operands[0].broadcast_to((count, self._columns(node) or 1))
            elif isinstance(op, Summing) and self._adds_up_rows(node):
                total = operands[0].sum(None if node.type.size == 1 else 0)
                terms = node.inputs[0].type.size // node.type.size
                parts[node] = total / terms if isinstance(op, ReduceMean) else total
            elif isinstance(op, Reduction):
                parts[node] = type(op)((1,), keepdims=True)(*operands)
            elif isinstance(op, Softmax | LogSoftmax | GatherElements | ScatterAdd):
                parts[node] = dataclasses.replace(op, axis=1)(*operands)
            else:
                parts[node] = (Gemm() if isinstance(op, MatMul) else op)(*operands)

        for node in self.nodes:
            compute(node)
        return parts

    def split(self) -> Graph:
        """Return the graph with the region computed piece by piece, and the pieces' results joined or added."""
        graph, emitter = self.graph, Emitter.extending(self.graph)
        end = graph.nodes.index(self.nodes[-1])
        emitter.nodes = [node for node in graph.nodes[:end] if node not in self.later]
        sums, rows = dict[Node, Value](), {node: list[Value]() for node in self.nodes if not self._adds_up_rows(node)}
        length = self.rows // self.pieces
        for number in range(self.pieces):
            count = length if number < self.pieces - 1 else self.rows - number * length
            parts = self._piece(emitter, number * length, count)
            for node in self.nodes:
                if node in rows:
                    rows[node].append(parts[node])
                else:
                    sums[node] = sums[node] + parts[node] if number else parts[node]
        whole = sums | {node: Concat(0)(*each) for node, each in rows.items()}
        new = {node: node for node in emitter.nodes} | {x: y.reshape(x.type.shape).node for x, y in whole.items()}
        for node in graph.nodes:
            if node not in new:
                new[node] = node.with_inputs(new[x] for x in node.inputs)
                emitter.nodes.append(new[node])
        return graph.mapped(emitter.nodes, new).pruned()
