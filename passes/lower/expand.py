"""Lowers ops until each is one kernel of the target."""

from collections.abc import Callable, Sequence

from graphc.ir import Graph, Node, Op, Value
from graphc.ir.target import Target
from graphc.ops.normalization import BatchNormTraining
from graphc.ops.quantization import RoundToByte
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite
from graphc.targets.fusion.roles import READING_MEMORY
from graphc.targets.portable import PORTABLE


@register_pass()
def expand(graph: Graph, log: PassLog, target: Target) -> Graph:
    """Replace each op that is not one kernel with the target's lowering of it, or else with its standard form."""
    return _expanded(graph, log, target, lambda op: True)


@register_pass()
def expand_early(graph: Graph, log: PassLog, target: Target) -> Graph:
    """Run `expand` on all but the ops that only fuse whole, and the ops that a later pass may give to a template."""
    return _expanded(
        graph, log, target, lambda op: not isinstance(op, (*READING_MEMORY, RoundToByte, *target.expanded_late))
    )


@register_pass()
def expand_batch_norms(graph: Graph, log: PassLog) -> Graph:
    """Write out the statistics of each training batch norm, so that ranks can split them like any other sum."""
    return _expanded(graph, log, PORTABLE, lambda op: isinstance(op, BatchNormTraining))


def _expanded(graph: Graph, log: PassLog, target: Target, is_wanted: Callable[[Op], bool]) -> Graph:
    """Expand the ops that `is_wanted` accepts, again and again until none of them expands further."""

    def rule(r: Rewriter, node: Node) -> Value | Sequence[Value] | None:
        op, operands = node.op, r.values(node)
        if not is_wanted(op):
            return None
        result = target.expand(op, *operands)
        if result is not None:
            log.applied[node.op.name] += 1
        return result

    while True:  # an expansion may use ops that expand in turn
        before = log.applied.total()
        graph = rewrite(graph, rule)
        if log.applied.total() == before:
            return graph
