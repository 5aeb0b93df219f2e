"""Keeps long sums accurate. onnxruntime adds adjacent axes term by term: a million equal terms would be off by 1%."""

import math

from graphc.ir import Graph, Node, Sym, Value, product
from graphc.ops.reductions import ReduceMean, Summing
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite
from graphc.targets.fusion.roles import Role, reduced_axes, role_of

LONGEST_SUM = 1 << 14  # terms


@register_pass()
def split_long_sums(graph: Graph, log: PassLog) -> Graph:
    """Compute each float sum or mean of over `LONGEST_SUM` terms on adjacent axes in two stages, for accuracy.

    Where the number of terms is open, each axis is a stage.
    """

    def rule(r: Rewriter, node: Node) -> Value | None:
        op = node.op
        if not isinstance(op, Summing) or not node.type.dtype.is_float or node in r.constants:
            return None
        (x,) = r.values(node)
        if op.axes != tuple(range(op.axes[0], op.axes[-1] + 1)) or x.type.size == 0:
            return None
        count = product(x.shape[axis] for axis in op.axes)
        if isinstance(count, int) and count > LONGEST_SUM:
            log.applied["two stages"] += 1
            return _in_two_stages(op, x, count).reshape(node.type.shape)
        if isinstance(count, Sym) and len(op.axes) > 1:
            log.applied["axis by axis"] += 1
            for axis in reversed(op.axes):
                x = type(op)((axis,), op.keepdims)(x)
            return x
        return None

    return rewrite(graph, rule)


@register_pass(part_of="fuse")
def spread_long_sums(graph: Graph, log: PassLog) -> Graph:
    """Compute each sum of over `LONGEST_SUM` terms in two stages, so that many blocks of a GPU share it.

    Otherwise one block or one thread would add all of a long row: the kernels share out only the sums of columns.
    """

    def rule(r: Rewriter, node: Node) -> Value | None:
        if not isinstance(node.op, Summing) or role_of(node) not in (Role.ROW_REDUCTION, Role.ANCHOR):
            return None
        axes = reduced_axes(node)
        if not axes or not isinstance(axes.middle, int) or axes.middle <= LONGEST_SUM or node in r.constants:
            return None
        log.applied["two stages"] += 1
        return _in_two_stages(node.op, r.value(node.inputs[0]), axes.middle).reshape(node.type.shape)

    return rewrite(graph, rule)


def _in_two_stages(op: Summing, x: Value, count: int) -> Value:
    """Return a sum or a mean of `count` terms, as the sums of a matrix's columns and then the sum of those.

    The terms form a matrix that is about square, and a remainder if `count` has no fitting divisor.
    """
    axis, root = op.axes[0], math.isqrt(count)
    before, after = x.shape[:axis], x.shape[op.axes[-1] + 1 :]
    rows = next((rows for rows in range(root, root // 8, -1) if count % rows == 0), root)
    terms, whole = x.reshape(*before, count, *after), count - count % rows
    total = terms.slice(axis, 0, whole).reshape(*before, rows, whole // rows, *after).sum(axis).sum(axis)
    if whole < count:
        total += terms.slice(axis, whole, count).sum(axis)
    return total / count if isinstance(op, ReduceMean) else total
