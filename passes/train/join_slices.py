"""Joins the gradients of a tensor's slices, as of the q, k and v that one product gives."""

from __future__ import annotations

from graphc.ir import Graph, Node, Value
from graphc.ops.elementwise import Add
from graphc.ops.shapes import Concat, Pad, add_padding
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite


@register_pass(optional=True)
def join_slices(graph: Graph, log: PassLog) -> Graph:
    """Replace the sum of two zero-padded neighbouring slices with their concatenation.

    Autodiff pads each slice's gradient with zeros to the whole tensor and adds them, as for q, k and v.
    """

    def rule(r: Rewriter, node: Node) -> Value | None:
        if not isinstance(node.op, Add) or not all(x.type == node.type and r.used_once(x) for x in node.inputs):
            return None
        for first, second in node.inputs, node.inputs[::-1]:
            left, right = first.op, second.op
            if not (isinstance(left, Pad) and isinstance(right, Pad) and left.value == right.value == 0):
                return None
            padded = [i for i in range(node.type.rank) if any(x.before[i] or x.after[i] for x in (left, right))]
            axis = padded[0] if padded else 0
            if len(padded) <= 1 and left.before[axis] + first.inputs[0].type.shape[axis] == right.before[axis]:
                log.applied["slice"] += 1
                parts = [part for x in (first, second) for part in _parts(x.inputs[0], axis)]
                return add_padding(Concat(axis)(*map(r.value, parts)), {axis: (left.before[axis], right.after[axis])})
        return None

    return rewrite(graph, rule)


def _parts(node: Node, axis: int) -> tuple[Node, ...]:
    return node.inputs if node.op == Concat(axis) else (node,)
