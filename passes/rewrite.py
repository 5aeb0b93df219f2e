"""Provides `rewrite`, by which most passes change a graph: a rule replaces one node at a time."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import cast
from weakref import WeakKeyDictionary

from graphc.ir import Constant, Dim, Emitter, Graph, Leaf, Node, Op, Operand, Result, SeveralResults, Value
from graphc.ops.shapes import Concat


@dataclass
class PassLog:
    """A log records what one run of a pass did, and what it declined to do and why."""

    name: str = ""
    nodes_before: int = 0
    nodes_after: int = 0
    seconds: float = 0.0
    applied: Counter[str] = field(default_factory=Counter)
    declined: list[str] = field(default_factory=list)


class Rewriter(Emitter):
    """A rule emits its nodes with a rewriter, which also knows the new graph's constants and use counts."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.weights = dict(graph.weights)
        self.uses: defaultdict[Node, int] = defaultdict(int)
        self.constants: set[Node] = set()  # nodes whose value is known at compile time
        self.original: Node  # the offered node as it was in the old graph

    def note(self, node: Node) -> None:
        """Add the node to `constants` if its value can be computed at compile time. Note its operands first."""
        if not self.constants.issuperset(node.inputs):
            return
        op = node.op
        if node.is_constant or (
            not isinstance(op, Leaf) and not op.has_effects and node.type.is_static and not op.is_open
        ):
            self.constants.add(node)

    def emit(self, op: Op, *operands: Operand) -> Value:
        value = super().emit(op, *operands)
        self.note(value.node)
        return value

    def value(self, node: Node) -> Value:
        return Value(self, node)

    def values(self, node: Node) -> list[Value]:
        """Return the node's operands as values that emit into the new graph."""
        return [Value(self, x) for x in node.inputs]

    def used_once(self, node: Node) -> bool:
        return self.uses[node] <= 1


Rule = Callable[[Rewriter, Node], Value | Sequence[Value] | None]


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """Return the graph with each node replaced as `rule` says.

    The rule gets the nodes in order, with their operands already rewritten. It returns the node's replacement, one
    value for each of several results, or None to keep the node. Nodes that it emits inherit the node's origin and split
    request. What nothing needs afterwards is dropped.
    """
    graph = graph.pruned()
    r, uses = Rewriter(graph), graph.use_counts
    new: dict[Node, Node] = {}
    kept: dict[Node, Node] = {}  # what further results are read from, if only the first was replaced
    replaced: dict[Node, Sequence[Value]] = {}
    is_changed = False
    # Most passes change few nodes or none, and a deep model has a hundred thousand: this loop is kept lean.
    for old in graph.nodes:
        op, node = old.op, old
        if is_changed and old.inputs:
            inputs = tuple(map((kept if type(op) is Result else new).__getitem__, old.inputs))
            if inputs != old.inputs:
                node = old.with_inputs(inputs)
        r.nodes.append(node)
        r.note(node)
        r.origin, r.request, r.original = old.origin, old.request, old
        if type(op) is Result and old.inputs[0] in replaced:
            result: Value | Sequence[Value] | None = replaced[old.inputs[0]][op.index]
        else:
            result = rule(r, node)
        successor = node
        if result is not None:
            if not isinstance(result, Value):
                replaced[old], result = result, result[0]
            successor = result.node
            if successor is not node:
                assert successor.type == old.type, f"a rule changed {old} to {successor}"
                is_changed = True
        new[old] = successor
        if isinstance(op, SeveralResults):
            is_same = successor is node or (successor.op, successor.inputs) == (op, node.inputs)
            kept[old] = successor if is_same else node
        r.uses[successor] += uses[old]
    if not is_changed:
        return graph
    return dataclasses.replace(graph.mapped(r.nodes, new), weights=r.weights).pruned()


def is_splat(node: Node, number: float) -> bool:
    """Say whether the node is a small constant with exactly this value everywhere, the sign of zero included."""
    if not isinstance(node.op, Constant):
        return False
    return bool(node.op.data == node.type.dtype.numpy.type(number).tobytes() * int(node.type.size))


def operand_at(concat: Node, start: Dim, count: Dim) -> Node | None:
    """Return the operand of a concatenation that fills exactly this part of the joined axis, or None if none does."""
    if concat not in _operands_by_place:
        sizes = [x.type.shape[cast(Concat, concat.op).axis] for x in concat.inputs]
        places = zip(itertools.accumulate(sizes, initial=0), sizes, strict=False)
        _operands_by_place[concat] = dict(zip(places, concat.inputs, strict=True))
    return _operands_by_place[concat].get((start, count))


# An optimizer joins thousands of small parameters, and slices each out again.
_operands_by_place: WeakKeyDictionary[Node, dict[tuple[Dim, Dim], Node]] = WeakKeyDictionary()
