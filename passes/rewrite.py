"""The one mechanism by which passes change a graph."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from graphc.ir import Constant, Emitter, Graph, Leaf, Node, Op, Operand, Result, SeveralResults, Value


@dataclass
class PassLog:
    """What one pass did, and what it chose not to do."""

    name: str = ""
    nodes_before: int = 0
    nodes_after: int = 0
    seconds: float = 0.0
    applied: Counter[str] = field(default_factory=Counter)
    declined: list[str] = field(default_factory=list)


class Rewriter(Emitter):
    """The emitter that rules use, with what they need to know about the new graph's nodes."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.weights = dict(graph.weights)
        self.uses: Counter[Node] = Counter()
        self.constants: set[Node] = set()  # nodes whose value is known at compile time
        self.original: Node  # the offered node as it was in the old graph

    def note(self, node: Node) -> None:
        if node.is_constant or (
            self.constants.issuperset(node.inputs)
            and not isinstance(node.op, Leaf)
            and not node.op.has_effects
            and node.type.is_static
            and not node.op.is_open
        ):
            self.constants.add(node)

    def emit(self, op: Op, *operands: Operand) -> Value:
        value = super().emit(op, *operands)
        self.note(value.node)
        return value

    def value(self, node: Node) -> Value:
        return Value(self, node)

    def values(self, node: Node) -> list[Value]:
        """The node's operands."""
        return [Value(self, x) for x in node.inputs]

    def used_once(self, node: Node) -> bool:
        return self.uses[node] <= 1


Rule = Callable[[Rewriter, Node], Value | Sequence[Value] | None]


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """Offer each node to `rule`, in order and with its operands already rewritten.

    The rule returns the node's replacement, one value for each of several results, or None to keep it.
    Nodes that it emits inherit the node's origin and split request. What nothing needs afterwards is dropped.
    """
    graph = graph.pruned()
    r, uses = Rewriter(graph), graph.use_counts()
    new: dict[Node, Node] = {}
    kept: dict[Node, Node] = {}  # what further results are read from, if only the first was replaced
    replaced: dict[Node, Sequence[Value]] = {}
    for old in graph.nodes:
        is_result = isinstance(old.op, Result)
        inputs = tuple((kept if is_result else new)[x] for x in old.inputs)
        node = old if inputs == old.inputs else Node(old.op, inputs, old.type, old.origin, old.request)
        r.nodes.append(node)
        r.note(node)
        r.origin, r.request, r.original = node.origin, node.request, old
        if isinstance(old.op, Result) and old.inputs[0] in replaced:
            result: Value | Sequence[Value] | None = replaced[old.inputs[0]][old.op.index]
        else:
            result = rule(r, node)
        if result is not None and not isinstance(result, Value):
            replaced[old], result = result, result[0]
        new[old] = node if result is None else result.node
        if isinstance(old.op, SeveralResults):
            is_same = (new[old].op, new[old].inputs) == (old.op, inputs)
            kept[old] = new[old] if is_same else node
        assert new[old].type == old.type, f"a rule changed {old} to {new[old]}"
        r.uses[new[old]] += uses[old]
    return dataclasses.replace(graph.mapped(r.nodes, new), weights=r.weights).pruned()


def is_splat(node: Node, number: float) -> bool:
    """Whether the node is a small constant with exactly this value everywhere, the sign of zero included."""
    if not isinstance(node.op, Constant):
        return False
    return bool(node.op.data == node.type.dtype.numpy.type(number).tobytes() * int(node.type.size))
