"""Records the range that a fed index must lie in."""

import dataclasses

from graphc.ir import Depend, Graph, Input, Node, Value, f32, i64
from graphc.ops.elementwise import Cast
from graphc.ops.indexing import Indexed
from graphc.ops.shapes import Broadcast, Reshape, Transpose
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import Log, Rewriter, rewrite


@register_pass()
def bound_indices(graph: Graph, log: Log) -> Graph:
    """Give bounds to inputs that are used as indices, so that a bad feed is refused before anything runs.

    CUDA's kernels do not check: they read a zero.
    """
    bounds: dict[Node, tuple[int, int]] = {}
    for node in graph.nodes:
        if isinstance(node.op, Indexed) and isinstance(size := node.inputs[0].type.shape[node.op.axis], int):
            source = node.inputs[1]
            while isinstance(source.op, Reshape | Transpose | Broadcast | Depend) or source.op == Cast(i64):
                source = source.inputs[0]
            if isinstance(source.op, Input) and source.type.dtype is not f32:
                low, high = bounds.get(source) or source.op.bounds or (-size, size)
                bounds[source] = max(low, -size if node.op.wraps else 0), min(high, size)

    def rule(r: Rewriter, node: Node) -> Value | None:
        if not isinstance(node.op, Input) or node not in bounds:
            return None
        r.nodes.pop()  # inputs are never pruned, so the old one has to go here
        return r.emit(dataclasses.replace(node.op, bounds=bounds[node]))

    return rewrite(graph, rule)
