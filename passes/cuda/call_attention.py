"""Gives attention and its gradient to the kernels for tensor cores."""

from __future__ import annotations

from collections.abc import Sequence

from graphc.ir import DType, Graph, Node, Op, Value, bf16, f16, f32
from graphc.ops.attention import Attention, AttentionGrad
from graphc.ops.elementwise import Cast
from graphc.ops.shapes import Reshape, Slice, Transpose
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite
from graphc.targets.cuda.flash import DEPTH_STEP, WIDEST_HEAD_BYTES
from graphc.targets.cuda.flash_ops import FlashAttention, FlashAttentionGrad
from graphc.targets.fusion.attention import SWAP, before_widening


@register_pass(optional=True)
def call_attention(graph: Graph, log: PassLog, precision: DType) -> Graph:
    """Replace attention and its gradient with the flash attention ops, whose kernels use tensor cores.

    Each attention keeps its own element type, but under mixed precision a float32 attention takes the 16-bit type.
    Attention whose type or head width the kernels do not take stays as it is, and the log says why.

    The kernels take heads whose width is a multiple of 8 and at most 256, or at most 128 in float32. `attention.cu`
    computes the others, in float32 and without tensor cores.
    """
    graph = graph.pruned()
    forward = {_operands(node): node.type.dtype for node in graph.nodes if isinstance(node.op, Attention)}

    def rule(r: Rewriter, node: Node) -> Value | Sequence[Value] | None:
        op = node.op
        if isinstance(op, Cast) and precision is not f32:  # mixed precision rounds a result that is rounded already
            stored = before_widening(r.values(node)[0])
            return stored if stored.dtype is op.dtype and op.dtype in (bf16, f16) else None
        if not isinstance(op, Attention | AttentionGrad):
            return None
        own = forward.get(_operands(r.original), node.type.dtype)
        if reason := _why_not(node, dtype := precision if own is f32 else own):
            log.declined.append(f"{node.describe()}: tensor cores do not take it, since {reason}")
            return None
        log.applied[op.name] += 1
        count = 3 if isinstance(op, Attention) else 4
        q, k, v, *dy = (_in_type(x.transpose(SWAP), dtype) for x in r.values(node)[:count])
        mask, seeds = op.mask_and_seeds(r.values(node)[count:])
        rest = [] if seeds is None else [seeds]
        if mask is not None:
            mask = mask.astype(f32) if mask.dtype.is_float else mask
            rest.insert(0, mask.broadcast_to((*mask.shape[:3], k.shape[1])))
        # `cse` makes one node of the forward pass's and the gradient's.
        y, *statistics = r.emit_all(FlashAttention(**vars(op)), q, k, v, *rest)
        results: Sequence[Value] = [y]
        if dy:
            mean_slopes = (y.astype(f32) * dy[0].astype(f32)).sum(3)
            results = r.emit_all(FlashAttentionGrad(**vars(op)), q, k, v, *dy, *statistics, mean_slopes, *rest)
        return [each.astype(node.type.dtype).transpose(SWAP) for each in results]

    return rewrite(graph, rule) if graph.has(Attention, AttentionGrad) else graph


def _operands(node: Node) -> tuple[Node, ...]:
    """Return the node's q, k and v from before any cast to float32, as a key that an attention and its gradient share.

    The gradient reads 16-bit operands through such a cast.
    """
    return tuple(x.inputs[0] if x.op == Cast(f32) else x for x in node.inputs[:3])


def _why_not(node: Node, dtype: DType) -> str | None:
    """Return the reason why the kernels cannot compute this attention in `dtype`, or None if they can."""
    q, k, v = node.input_types[:3]
    if dtype not in (f32, f16, bf16):
        return f"it is in {dtype}"
    widest = WIDEST_HEAD_BYTES // dtype.numpy.itemsize
    if not all(isinstance(n, int) and n % DEPTH_STEP == 0 and n <= widest for n in (q.shape[3], v.shape[3])):
        return f"its heads are not a multiple of {DEPTH_STEP} up to {widest} wide"
    return "it is empty" if 0 in (q.size, k.size, v.size) else None


def _in_type(x: Value, dtype: DType) -> Value:
    """Return `x` cast to `dtype`.

    A view of an elementwise result is cast by casting that result, which is then stored once for q, k and v.
    """
    if (stored := before_widening(x)).dtype is dtype:
        return stored
    views, node = list[Op](), x.node
    while isinstance(node.op, Reshape | Slice | Transpose):
        views.insert(0, node.op)
        node = node.inputs[0]
    if not node.op.elementwise:
        return x.astype(dtype)
    x = Value(x.emitter, node).astype(dtype)
    for view in views:
        x = view(x)
    return x
