"""Keeps the logarithms of small probabilities finite."""

from graphc.ir import Graph, Node, Value
from graphc.ops.elementwise import Log
from graphc.ops.logarithms import stable_log
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite


@register_pass(optional=True)
def stabilize(graph: Graph, log: PassLog) -> Graph:
    """Compute the logarithm of a softmax or a sigmoid from its logits, through any ops that only move data."""

    def rule(r: Rewriter, node: Node) -> Value | None:
        if not isinstance(node.op, Log):
            return None
        result = stable_log(r.value(node.inputs[0]), node.op)
        if result is not None:
            log.applied["logarithm"] += 1
        return result

    return rewrite(graph, rule)
