"""Eliminates common subexpressions."""

from graphc.ir import Graph, Node, Value
from graphc.ir.op import exactly
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite


@register_pass(optional=True)
def cse(graph: Graph, log: PassLog) -> Graph:
    """Merge the nodes that apply the same op to the same operands, unless the op has effects.

    Variables and inputs compare by their keys, and constants by their bytes.
    """
    seen: dict[object, Node] = {}

    def rule(r: Rewriter, node: Node) -> Value | None:
        if node.op.has_effects:
            return None
        operands = frozenset(node.inputs) if node.op.commutative else node.inputs
        first = seen.setdefault((exactly(node.op), operands), node)
        return None if first is node else r.value(first)

    return rewrite(graph, rule)
