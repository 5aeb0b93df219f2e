"""Records the range that a fed index must lie in."""

import dataclasses

from graphc.ir import Depend, Graph, Input, Node, Value, f32, i64
from graphc.ops.elementwise import Cast
from graphc.ops.indexing import Indexed
from graphc.ops.shapes import Broadcast, Reshape, Transpose
from graphc.passes.rewrite import Log, Rewriter, rewrite


def bound_indices(graph: Graph, log: Log) -> Graph:
    """Give bounds to inputs that are used as indices, so that a bad feed is refused before anything runs.

    CUDA's kernels do not check: they read a zero.
    """
    limits: dict[Node, int] = {}
    for node in graph.nodes:
        if isinstance(node.op, Indexed) and isinstance(size := node.inputs[0].type.shape[node.op.axis], int):
            source = node.inputs[1]
            while isinstance(source.op, Reshape | Transpose | Broadcast | Depend) or source.op == Cast(i64):
                source = source.inputs[0]
            limits[source] = min(size, limits.get(source, size))

    def rule(r: Rewriter, node: Node) -> Value | None:
        if not isinstance(node.op, Input) or node not in limits or node.type.dtype is f32:
            return None
        low, high = node.op.bounds or (-limits[node], limits[node])
        r.nodes.pop()  # inputs are never pruned, so the old one has to go here
        return r.emit(dataclasses.replace(node.op, bounds=(max(low, -limits[node]), min(high, limits[node]))))

    return rewrite(graph, rule)
