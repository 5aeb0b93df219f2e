"""Lets a blocked kernel add its residual and apply its activation while the result is in registers."""

from graphc.ir import Graph, Node, Op, Value
from graphc.ops.activations import Clip
from graphc.ops.elementwise import Add
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite
from graphc.targets.cpu.blocked import ACTIVATIONS, Activated, BlockedConv
from graphc.targets.cpu.blocked_channels import BlockedAffineSum


@register_pass(optional=True)
def fuse_convolutions(graph: Graph, log: PassLog) -> Graph:
    def rule(r: Rewriter, node: Node) -> Value | None:
        for index, conv in enumerate(node.inputs):
            if not isinstance(conv.op, Activated) or conv.op.activation or not r.used_once(conv):
                continue
            operands = r.values(conv)
            if isinstance(node.op, Add) and len(conv.inputs) <= 3 and node.inputs[1 - index].type == conv.type:
                log.applied["residual add"] += 1
                r.origin = conv.origin
                op: Op = conv.op if isinstance(conv.op, BlockedConv) else BlockedAffineSum()
                shift = [r.full(operands[1].type, 0)] if len(operands) == 2 else []
                return op(*operands, *shift, r.value(node.inputs[1 - index]))
            if type(node.op) in ACTIVATIONS and not (isinstance(node.op, Clip) and node.op.min > node.op.max):
                log.applied["activation"] += 1
                r.origin = conv.origin
                return conv.op.then(node.op)(*operands)
        return None

    return rewrite(graph, rule)
