"""The attention that cuDNN computes: in 16 bits, on `[N, T, heads, D]`, and with no mask but the causal one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from graphc.ir import Array, Dim, Examples, Samples, SeveralResults, TensorType, Value, register
from graphc.ir.dims import maximum
from graphc.ops.activations import LogSoftmax
from graphc.ops.attention import Attention, AttentionGrad
from graphc.ops.shapes import Concat
from graphc.targets.cuda.library_ops import WORKSPACE, LibraryOp
from graphc.targets.fusion.attention import SWAP

FLOAT_BYTES = 4
ROW_TILE = 128  # cuDNN rounds the lengths in its workspace up to at most this


@dataclass(frozen=True)
class CudnnAttending(LibraryOp):
    tensors: ClassVar[tuple[str, ...]]  # cuDNN's names for its operands
    scale: float
    causal: bool = False

    def _usual(self, *operands: Value) -> list[Value]:
        return [x.astype(x.dtype.accumulator).transpose(SWAP) for x in operands]

    def products(self, result: TensorType, *types: TensorType) -> int:
        q, k, v = types[:3]
        return int(math.prod(q.shape[:3]) * k.shape[1] * (q.shape[3] + v.shape[3]))


@register
class CudnnAttention(CudnnAttending):
    name, operands, tensors = "cudnn_attention", ("q", "k", "v", "workspace?"), ("q", "k", "v")

    def expand(self, q: Value, k: Value, v: Value, *workspace: Value) -> Value:
        return Attention(self.scale, self.causal)(*self._usual(q, k, v)).transpose(SWAP).astype(q.dtype)

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(0.5), s.normal(2, 3, 2, 4), s.normal(2, 5, 2, 4), s.normal(2, 5, 2, 3)
        yield cls(0.5, causal=True), s.normal(2, 4, 4, 2), s.normal(2, 4, 2, 2), s.normal(2, 4, 2, 2)


@register
class CudnnAttentionTraining(SeveralResults, CudnnAttending):
    """It also gives what the gradient needs: each query's log-sum-exp of the scores, as `[N, heads, T, 1]`."""

    name, operands, tensors = "cudnn_attention_training", CudnnAttention.operands, CudnnAttention.tensors

    def infer_all(self, q: TensorType, *rest: TensorType) -> tuple[TensorType, ...]:
        y = CudnnAttention(**vars(self)).infer(q, *rest)
        return y, q.dtype.accumulator[q.shape[0], q.shape[2], q.shape[1], 1]

    def evaluate_all(self, *arrays: Array) -> Sequence[Any]:
        return self.evaluate_expansion(*arrays)

    def expand_all(self, q: Value, k: Value, v: Value, *workspace: Value) -> Sequence[Value]:
        scores = Attention(self.scale, self.causal).scores(*self._usual(q, k))
        # The first key is one that every query sees.
        statistics = (scores - LogSoftmax(3)(scores))[..., :1]
        return CudnnAttention(**vars(self)).expand(q, k, v), statistics

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        for op, *operands in CudnnAttention.examples(s):
            yield cls(**vars(op)), *operands


@register
class CudnnAttentionGrad(CudnnAttending):
    """The gradients of q, k and v, flat and end to end: cuDNN writes all three, even where nothing reads one."""

    name = "cudnn_attention_grad"
    operands = ("q", "k", "v", "y", "statistics", "dy", "workspace?")
    tensors = operands[:-1]

    def expand(self, q: Value, k: Value, v: Value, y: Value, statistics: Value, dy: Value, *workspace: Value) -> Value:
        gradients = q.emitter.emit_all(AttentionGrad(self.scale, self.causal), *self._usual(q, k, v, dy))
        return Concat(0)(*(x.transpose(SWAP).astype(q.dtype).reshape(x.type.size) for x in gradients))

    def products(self, result: TensorType, *types: TensorType) -> int:
        return super().products(result, *types) * 5 // 2

    def workspace_bytes(self, result: TensorType, *types: TensorType) -> Dim:
        """It adds up the three gradients in float32, for each head of the queries."""
        (batch, queries, heads, depth), (_, keys, _, value_depth) = types[0].shape, types[2].shape
        rows = (queries + ROW_TILE) + 2 * (keys + ROW_TILE)
        return WORKSPACE + batch * heads * rows * (2 * maximum(depth, value_depth)) * FLOAT_BYTES

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        for op, *operands in CudnnAttention.examples(s):
            y, statistics = CudnnAttentionTraining(**vars(op)).evaluate_all(*operands)
            operands += [y, statistics, s.normal(*y.shape)]
            yield cls(**vars(op)), *operands
