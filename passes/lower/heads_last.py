"""Gives attention the form of its generated kernels."""

from __future__ import annotations

from collections.abc import Sequence

from graphc.ir import DType, Graph, Node, Value, bf16, f32
from graphc.ir.target import Target
from graphc.ops.attention import Attention, AttentionGrad
from graphc.passes.lower.bfloat16 import holds_bfloat16
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite
from graphc.targets.cpu.microkernels import PAIRS, microkernels_for
from graphc.targets.fusion.attention import AttentionGradLast, AttentionLast


@register_pass(optional=True)
def heads_last(graph: Graph, log: PassLog, target: Target, precision: DType = f32) -> Graph:
    """Give attention and its gradient the layout `[N, T, heads, D]` of their generated kernels.

    `simplify` then cancels the new transposes against those that split and join the heads. Attention that is empty or
    not float32 has no template, and is expanded.
    """

    def rule(r: Rewriter, node: Node) -> Sequence[Value] | None:
        op, operands = node.op, r.values(node)
        if not isinstance(op, Attention | AttentionGrad):
            return None
        if node.type.dtype is not f32 or any(x.type.size == 0 for x in operands):
            log.declined.append(f"{node.describe()}: no template takes {node.type}")
            return op.expand_all(*operands) if isinstance(op, AttentionGrad) else [op.expand(*operands)]
        log.applied[op.name] += 1
        may_round = precision is bf16 or all(map(holds_bfloat16, node.inputs[:3]))
        in_bfloat16 = may_round and target.on_cpu and bool(microkernels_for(target.hardware, PAIRS))
        last = (AttentionLast if isinstance(op, Attention) else AttentionGradLast)(**vars(op), in_bfloat16=in_bfloat16)
        return last.in_place_of_usual(*operands)

    return rewrite(graph, rule) if graph.has(Attention, AttentionGrad) else graph
