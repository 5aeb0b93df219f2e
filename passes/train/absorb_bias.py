"""Takes a convolution's bias out of training where a batch norm follows, which subtracts it again."""

from __future__ import annotations

from collections.abc import Sequence

from graphc.ir import Graph, Node, Value
from graphc.ops.convolution import Conv, ConvTranspose
from graphc.ops.normalization import BatchNormTraining
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite


@register_pass(optional=True)
def absorb_bias(graph: Graph, log: PassLog) -> Graph:
    """Remove the bias of a convolution whose result only a training batch norm reads, which subtracts it again.

    Only the running mean still adds the bias. Its gradient is exactly 0, and weight decay goes on acting on it.
    """

    def rule(r: Rewriter, node: Node) -> Sequence[Value] | None:
        match node:
            case Node(BatchNormTraining() as norm, (Node(Conv() | ConvTranspose(), (_, _, _)) as conv, _, _)):
                if r.used_once(conv):
                    log.applied["bias"] += 1
                    (x, w, bias), (_, scale, shift) = r.values(conv), r.values(node)
                    r.origin, r.request = conv.origin, conv.request
                    unbiased = conv.op(x, w)
                    r.origin, r.request = node.origin, node.request
                    y, mean, variance = r.emit_all(norm, unbiased, scale, shift + bias * 0)
                    return y, mean + bias, variance
        return None

    return rewrite(graph, rule)
