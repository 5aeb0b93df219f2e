"""Converts the attention, RMS norm and rotary embedding nodes, which exporters write from opset 23 on."""

from __future__ import annotations

from graphc.frontend.library import functions, transformers
from graphc.frontend.onnx_import.context import OnnxNode
from graphc.frontend.onnx_import.registry import converts
from graphc.ir import Value, boolean
from graphc.ir.types import normalize_axis
from graphc.ops.normalization import RmsNorm
from graphc.ops.rotary import Rotary
from graphc.ops.shapes import Concat
from graphc.support.errors import NoNativeFormError, require


def _with_heads(x: Value, heads: int) -> Value:
    """Return `x` as `[N, heads, T, D]`, splitting the heads if it is `[N, T, heads * D]`."""
    require(x.rank == 4 or (x.rank == 3 and heads > 0), f"it takes four axes, or three and its heads, not {x.type}")
    return x if x.rank == 4 else x.reshape(*x.shape[:2], heads, x.shape[2] // heads).transpose(0, 2, 1, 3)


def _in_rank(y: Value, rank: int) -> Value:
    """Return `y` of `[N, heads, T, D]` as it is for a `rank` of 4, and otherwise as `[N, T, heads * D]`."""
    return y if rank == 4 else y.transpose(0, 2, 1, 3).reshape(y.shape[0], y.shape[2], y.shape[1] * y.shape[3])


@converts("Attention", whole=True)
def attention(
    n: OnnxNode,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
) -> Value:
    q, k, v = (_with_heads(n.input(i), heads) for i, heads in enumerate([q_num_heads, kv_num_heads, kv_num_heads]))
    mask = n.input(3) if n.has(3) else None
    if softcap or any(map(n.has, (4, 5, 6))) or v.dtype is not q.dtype:
        raise NoNativeFormError("graphc's attention has no soft cap, no past and one element type")
    if mask is not None and (mask.shape[-1:] != k.shape[2:3] or mask.dtype not in (boolean, q.dtype)):
        raise NoNativeFormError("graphc's attention takes a mask of bools or scores, with all keys")
    return _in_rank(transformers.attention(q, k, v, mask, bool(is_causal), scale), n.input().rank)


@converts("RMSNormalization", whole=True)
def rms_norm(n: OnnxNode, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Value:
    x, scale = n.input(), n.input(1, "weight")
    shape = x.shape[normalize_axis(axis, x.rank) :]
    if scale.type == x.dtype[shape]:
        return RmsNorm(epsilon)(x, scale)
    return RmsNorm(epsilon)(x, n.b.full(x.dtype[shape], 1)).astype(scale.dtype) * scale


@converts("RotaryEmbedding", whole=True)
def rotary(n: OnnxNode, *, interleaved: int = 0, num_heads: int = 0, rotary_embedding_dim: int = 0) -> Value:
    x, tables = _with_heads(n.input(), num_heads), []
    width = rotary_embedding_dim or x.shape[3]
    for table in n.input(1, "constant"), n.input(2, "constant"):
        half = (functions.gather(table, n.input(3)) if n.has(3) else table)[:, None]
        whole = Concat(4)(half[..., None], half[..., None]) if interleaved else Concat(3)(half, half)
        tables.append(whole.reshape(*half.shape[:3], width))
    y = Rotary(bool(interleaved))(x[..., :width], *tables)
    return _in_rank(y if width == x.shape[3] else Concat(3)(y, x[..., width:]), n.input().rank)
