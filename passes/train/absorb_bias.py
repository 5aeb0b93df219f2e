"""Takes a convolution's bias out of training where a batch norm follows, which subtracts it again."""

from __future__ import annotations

from graphc.ir import Graph, Node, Value
from graphc.ops.convolution import Conv, ConvTranspose
from graphc.ops.elementwise import Sub
from graphc.ops.normalization import BatchNormTraining, ChannelCentre
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite


@register_pass(optional=True)
def absorb_bias(graph: Graph, log: PassLog) -> Graph:
    """Only the running mean still sees the bias. Its gradient is exactly 0, and weight decay goes on acting on it."""
    graph = graph.pruned()
    users = graph.users()
    roots = set(graph.roots)
    unbiased: dict[Node, tuple[Value, Value, Value]] = {}  # the result without the bias, its centre, and the bias

    def rule(r: Rewriter, node: Node) -> Value | None:
        old = r.original
        if isinstance(node.op, Conv | ConvTranspose) and len(node.inputs) == 3 and old not in roots:
            if all(_normalizes(user, old) for user in users[old]):
                log.applied["bias"] += 1
                *operands, bias = r.values(node)
                y = node.op(*operands)
                unbiased[node] = y, ChannelCentre()(y), bias
        elif node.inputs and node.inputs[0] in unbiased:
            y, centre, bias = unbiased[node.inputs[0]]
            if isinstance(node.op, BatchNormTraining):
                _, scale, shift = r.values(node)
                return node.op(y, scale, shift + bias * 0)
            return y - centre if isinstance(node.op, Sub) else centre + bias.along(1, y.rank)
        return None

    return rewrite(graph, rule)


def _normalizes(user: Node, y: Node) -> bool:
    match user:
        case Node(Sub(), (x, Node(ChannelCentre(), (same,)))):
            return x is same is y
    return isinstance(user.op, BatchNormTraining | ChannelCentre)
