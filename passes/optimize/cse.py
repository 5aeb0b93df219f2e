"""Common subexpression elimination."""

from graphc.ir import Graph, Node, Value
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
        # repr, because attributes of 0.0 and -0.0 compare equal.
        return r.value(seen.setdefault((repr(node.op), operands), node))

    return rewrite(graph, rule)
