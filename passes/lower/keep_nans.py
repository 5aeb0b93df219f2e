"""Keeps NaNs through the stock kernels for maxima and minima, which pass over them."""

import math

from graphc.ir import Graph, Node, Value
from graphc.ops.elementwise import Where
from graphc.ops.pooling import MaxPool
from graphc.ops.reductions import ArgMax, ReduceExtreme, ReduceMax
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite


@register_pass()
def keep_nans(graph: Graph, log: PassLog) -> Graph:
    """Make each maximum, minimum and max pool over a NaN give NaN, and make `argmax` give the first NaN's place.

    The stock kernels pass over NaNs, so each gets a test for them beside it.
    """

    def rule(r: Rewriter, node: Node) -> Value | None:
        op = node.op
        if not isinstance(op, ReduceExtreme | MaxPool | ArgMax) or not node.inputs[0].type.dtype.is_float:
            return None
        log.applied[op.name] += 1
        (x,), y = r.values(node), r.value(node)
        nans = (x != x).astype(x.dtype)
        if isinstance(op, ArgMax):
            return Where()(ReduceMax((op.axis,), keepdims=True)(nans) > 0, op(nans), y)
        if isinstance(op, ReduceExtreme):
            return Where()(ReduceMax(op.axes, op.keepdims)(nans) > 0, math.nan, y)
        # The pooling kernel also starts from the lowest finite float, which it gives for a window of -inf.
        kinds = op(nans - (x == -math.inf).astype(x.dtype))
        return Where()(kinds > 0, math.nan, Where()(kinds < 0, -math.inf, y))

    return rewrite(graph, rule) if graph.has(ReduceExtreme, MaxPool, ArgMax) else graph
