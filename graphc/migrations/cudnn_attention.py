"""Reads cuDNN's attention, which CUDA's tuned files of format 2 may hold, as graphc's own attention."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from graphc.ir import Graph, Lazy, Node, Op, SeveralResults, TensorType, Value, f32
from graphc.ir.op import OPS
from graphc.ir.parser import parse_graph
from graphc.ops.attention import Attention, AttentionGrad
from graphc.ops.fused import Fused
from graphc.ops.shapes import Concat
from graphc.passes.rewrite import Rewriter, rewrite
from graphc.targets.fusion.attention import SWAP


@dataclass(frozen=True)
class _Forward(SeveralResults):
    """Stands for cuDNN's attention in inference. It takes q, k and v as `[N, T, heads, D]`, and a workspace."""

    name, operands = "cudnn_attention", ("q", "k", "v", "rest*")
    scale: float
    causal: bool = False

    def infer_all(self, q: TensorType, k: TensorType, v: TensorType, *rest: TensorType) -> tuple[TensorType, ...]:
        return (q.with_dim(3, v.shape[3]),)


class _Training(_Forward):
    """Stands for cuDNN's attention in training. It also gives statistics, which only the gradient reads."""

    name = "cudnn_attention_training"

    def infer_all(self, q: TensorType, *rest: TensorType) -> tuple[TensorType, ...]:
        return *super().infer_all(q, *rest), f32[q.shape[0], q.shape[2], q.shape[1], 1]


class _Backward(_Forward):
    """Stands for the gradient of cuDNN's attention.

    After q, k and v it takes the result, the statistics and the result's gradient. It gives the gradients of q, k and v
    in one flat vector.
    """

    name = "cudnn_attention_grad"

    def infer_all(self, q: TensorType, k: TensorType, v: TensorType, *rest: TensorType) -> tuple[TensorType, ...]:
        return (q.dtype[q.size + k.size + v.size],)


RETIRED: dict[str, type[Op]] = {cls.name: cls for cls in (_Forward, _Training, _Backward)}


def with_own_attention(text: str, weights: Mapping[str, Lazy]) -> Graph:
    """Parse the text of a graph that holds cuDNN's attention, and put graphc's in its place. Nothing stays fused."""

    def rule(r: Rewriter, node: Node) -> Sequence[Value] | None:
        op, operands = node.op, r.values(node)
        if isinstance(op, Fused):
            return op.expand_all(*operands)
        if not isinstance(op, _Forward):
            return None
        q, k, v = (x.transpose(SWAP) for x in operands[:3])
        if not isinstance(op, _Backward):
            y = Attention(op.scale, op.causal)(q, k, v).transpose(SWAP)
            return [y, *(r.full(type, 0) for type in node.types[1:])]
        gradients = r.emit_all(AttentionGrad(op.scale, op.causal), q, k, v, operands[5].transpose(SWAP))
        return [Concat(0)(*(x.transpose(SWAP).reshape(x.type.size) for x in gradients))]

    return rewrite(parse_graph(text, "its graph", weights, {**OPS, **RETIRED}), rule)
