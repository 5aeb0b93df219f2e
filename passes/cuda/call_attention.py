"""Hands attention in 16 bits to cuDNN."""

from __future__ import annotations

from collections.abc import Sequence

from graphc.ir import DType, Graph, Node, Value, bf16, f16, f32
from graphc.ops.attention import Attending, Attention, AttentionGrad
from graphc.ops.elementwise import Cast
from graphc.ops.shapes import split_axis
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite
from graphc.targets.cuda.attention_ops import CudnnAttention, CudnnAttentionGrad, CudnnAttentionTraining
from graphc.targets.fusion.attention import SWAP, before_widening

DEPTH_STEP, LARGEST_DEPTH = 8, 128  # of a head, on every GPU from sm_80 and in both directions


@register_pass(optional=True)
def call_attention(graph: Graph, log: PassLog, precision: DType) -> Graph:
    """It takes the model's own 16-bit attention, and under mixed precision its float32 one too."""
    graph = graph.pruned()
    forward = {_operands(node): node.type.dtype for node in graph.nodes if isinstance(node.op, Attention)}
    differentiated = {_operands(node) for node in graph.nodes if isinstance(node.op, AttentionGrad)}

    def rule(r: Rewriter, node: Node) -> Value | Sequence[Value] | None:
        op = node.op
        if isinstance(op, Cast) and precision is not f32:  # mixed precision rounds a result that cuDNN has rounded
            stored = before_widening(r.values(node)[0])
            return stored if stored.dtype is op.dtype and op.dtype in (bf16, f16) else None
        if not isinstance(op, Attention | AttentionGrad):
            return None
        own = forward.get(_operands(r.original), node.type.dtype)
        if (dtype := precision if own is f32 else own) not in (bf16, f16):
            return None
        if reason := _why_not(op, node):
            log.declined.append(f"{node.describe()}: cuDNN does not take it, since {reason}")
            return None
        log.applied[op.name] += 1
        q, k, v, *dy = (_narrowed(x, dtype).transpose(SWAP) for x in r.values(node))
        if _operands(r.original) not in differentiated:
            results = [CudnnAttention(op.scale, op.causal)(q, k, v)]
        else:  # `cse` makes one node of the forward pass's and the gradient's
            y, statistics = r.emit_all(CudnnAttentionTraining(op.scale, op.causal), q, k, v)
            results = (
                _parts(CudnnAttentionGrad(op.scale, op.causal)(q, k, v, y, statistics, *dy), q, k, v) if dy else [y]
            )
        return [y.transpose(SWAP).astype(node.type.dtype) for y in results]

    return rewrite(graph, rule)


def _operands(node: Node) -> tuple[Node, ...]:
    """The same for an attention and its gradient, which reads 16-bit operands through a cast to float32."""
    return tuple(x.inputs[0] if x.op == Cast(f32) else x for x in node.inputs[:3])


def _why_not(op: Attending, node: Node) -> str | None:
    q, k, v = node.input_types[:3]
    if op.dropout:
        return "its dropout would differ from that of other kernels"
    if len(node.inputs) == len(op.operands):
        return "it has a mask, which may hide a whole row"
    if not all(isinstance(n, int) and n % DEPTH_STEP == 0 and n <= LARGEST_DEPTH for n in (q.shape[3], v.shape[3])):
        return f"its heads are not a multiple of {DEPTH_STEP} up to {LARGEST_DEPTH} wide"
    return "it is empty" if 0 in (q.size, k.size, v.size) else None


def _narrowed(x: Value, dtype: DType) -> Value:
    stored = before_widening(x)
    return stored if stored.dtype is dtype else x.astype(dtype)


def _parts(flat: Value, *like: Value) -> list[Value]:
    parts = split_axis(flat, 0, [x.type.size for x in like])
    return [part.reshape(x.shape) for part, x in zip(parts, like, strict=True)]
