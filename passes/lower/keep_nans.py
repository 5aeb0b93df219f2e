"""Keeps NaNs through the stock kernels for maxima and minima, which pass over them."""

import math

from graphc.ir import Graph, Node, Value
from graphc.ops.elementwise import Where
from graphc.ops.pooling import MaxPool
from graphc.ops.reductions import ReduceExtreme, ReduceMax
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite


@register_pass()
def keep_nans(graph: Graph, log: PassLog) -> Graph:
    def rule(r: Rewriter, node: Node) -> Value | None:
        op = node.op
        if not isinstance(op, ReduceExtreme | MaxPool) or not node.type.dtype.is_float:
            return None
        log.applied[op.name] += 1
        (x,), maximum = r.values(node), op if isinstance(op, MaxPool) else ReduceMax(op.axes, op.keepdims)
        return Where()(maximum((x != x).astype(x.dtype)) > 0, math.nan, r.value(node))

    return rewrite(graph, rule) if graph.has(ReduceExtreme, MaxPool) else graph
