"""Keeps infinities through maxima and minima on CUDA."""

import math

from graphc.ir import Graph, Node, Value, f32
from graphc.ops.elementwise import Where
from graphc.ops.reductions import ReduceExtreme, ReduceMax
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite


@register_pass()
def guard_extremes(graph: Graph, log: PassLog) -> Graph:
    """Make the maximum of a row of -inf be -inf on CUDA, and the minimum of a row of inf be inf.

    cuDNN starts a maximum from the lowest finite float, which it would give for such a row, as under a full mask.
    """

    def rule(r: Rewriter, node: Node) -> Value | None:
        if not isinstance(node.op, ReduceExtreme) or not node.type.dtype.is_float:
            return None
        (x,), start = r.values(node), -math.inf if isinstance(node.op, ReduceMax) else math.inf
        others = (x != start).astype(f32).sum(node.op.axes, node.op.keepdims)
        return Where()(others > 0, r.value(node), start)

    return rewrite(graph, rule)
