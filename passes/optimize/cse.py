"""Common subexpression elimination."""

from graphc.ir import Graph, Node, Value
from graphc.ir.op import exactly
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite


@register_pass(optional=True)
def cse(graph: Graph, log: PassLog) -> Graph:
    """Compute each value once. Variables and inputs differ by key, and constants by their bytes."""
    seen: dict[object, Node] = {}

    def rule(r: Rewriter, node: Node) -> Value | None:
        if node.op.has_effects:
            return None
        operands = frozenset(node.inputs) if node.op.commutative else node.inputs
        first = seen.setdefault((exactly(node.op), operands), node)
        return None if first is node else r.value(first)

    return rewrite(graph, rule)
