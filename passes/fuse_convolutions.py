"""Lets a blocked convolution add its residual and apply its activation while the result is in registers."""

import dataclasses

from graphc.ir import Graph, Node, Value
from graphc.ops.activations import Clip
from graphc.ops.blocked import ACTIVATIONS, BlockedConv
from graphc.ops.elementwise import Add
from graphc.passes.rewrite import Log, Rewriter, rewrite


def fuse_convolutions(graph: Graph, log: Log) -> Graph:
    def rule(r: Rewriter, node: Node) -> Value | None:
        for index, conv in enumerate(node.inputs):
            if not isinstance(conv.op, BlockedConv) or conv.op.activation or not r.used_once(conv):
                continue
            if isinstance(node.op, Add) and len(conv.inputs) == 3 and node.inputs[1 - index].type == conv.type:
                log.applied["residual add"] += 1
                r.origin = conv.origin
                return conv.op(*r.values(conv), r.value(node.inputs[1 - index]))
            if type(node.op) in ACTIVATIONS and not (isinstance(node.op, Clip) and node.op.min > node.op.max):
                log.applied["activation"] += 1
                r.origin = conv.origin
                fused = dataclasses.replace(conv.op, activation=node.op.name, parameters=dataclasses.astuple(node.op))
                return fused(*r.values(conv))
        return None

    return rewrite(graph, rule)
