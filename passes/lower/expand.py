"""Lowers ops until each is one onnxruntime kernel on every device."""

from graphc.ir import Graph, Node, Op, Value
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import Log, Rewriter, rewrite


@register_pass()
def expand(
    graph: Graph, log: Log, fused: bool = False, keep: tuple[type[Op], ...] = (), only: tuple[type[Op], ...] = (Op,)
) -> Graph:
    """Replace each op that has no kernel of its own with its `expand` form.

    With `fused`, an op stays whole if onnxruntime has a kernel for it outside the standard. So do those in `keep`,
    and those not in `only`.
    """

    def rule(r: Rewriter, node: Node) -> Value | None:
        stays = isinstance(node.op, keep) or not isinstance(node.op, only) or (fused and node.op.has_fused_kernel)
        result = None if stays else node.op.expand(*r.values(node))
        if result is not None:
            log.applied[node.op.name] += 1
        return result

    while True:  # an expansion may use ops that expand in turn
        before = log.applied.total()
        graph = rewrite(graph, rule)
        if log.applied.total() == before:
            return graph
