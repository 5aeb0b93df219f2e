"""Chains the collectives, so that every rank runs them in one order, however its own graph is scheduled."""

from graphc.ir import Copy, Depend, Graph, Node, Value
from graphc.ops.collectives import AllReduceWait, Collective
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite


@register_pass()
def order_collectives(graph: Graph, log: PassLog) -> Graph:
    """Chain the collectives with depend edges, so that all ranks run them in one order.

    The order is that of the nodes, which is the same on all ranks until lowering.
    """
    last: list[Value] = []

    def rule(r: Rewriter, node: Node) -> Value | None:
        if not isinstance(node.op, Collective):
            return None
        (x,) = r.values(node)
        x = Copy()(x) if x.node in r.constants else x  # a constant has no address to send from
        follows = last and not (isinstance(node.op, AllReduceWait) and x.node is last[0].node)
        last[:] = [node.op(Depend()(x, *last) if follows else x)]
        return last[0]

    return rewrite(graph, rule)
