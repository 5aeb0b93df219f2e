"""Gives attention the form of its generated kernels."""

from __future__ import annotations

from collections.abc import Sequence

from graphc.ir import Graph, Node, Value, f32
from graphc.ops.attention import Attention, AttentionGrad
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite
from graphc.targets.fusion.attention import AttentionGradLast, AttentionLast


@register_pass(optional=True)
def heads_last(graph: Graph, log: PassLog) -> Graph:
    """`simplify` then cancels the transposes against those that split and join the heads."""

    def rule(r: Rewriter, node: Node) -> Sequence[Value] | None:
        op, operands = node.op, r.values(node)
        if not isinstance(op, Attention | AttentionGrad):
            return None
        if node.type.dtype is not f32 or any(x.type.size == 0 for x in operands):
            log.declined.append(f"{node.describe()}: no template takes {node.type}")
            return op.expand_all(*operands) if isinstance(op, AttentionGrad) else [op.expand(*operands)]
        log.applied[op.name] += 1
        last = (AttentionLast if isinstance(op, Attention) else AttentionGradLast)(**vars(op))
        return last.in_place_of_usual(*operands)

    return rewrite(graph, rule) if graph.has(Attention, AttentionGrad) else graph
