"""Defines attention as tensor cores compute it: on `[N, T, heads, D]`, with statistics that its gradient reads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from graphc.ir import Array, Examples, Samples, TensorType, Value, boolean, register
from graphc.ops.activations import Relu
from graphc.ops.attention import Attention, AttentionGrad
from graphc.ops.elementwise import Exp, Where
from graphc.ops.reductions import ReduceMax
from graphc.support.errors import require
from graphc.targets.fusion.attention import SWAP, AttendingLast, AttentionLast
from graphc.targets.fusion.expansion import DefinedByExpansion

BY_HEAD = (0, 2, 1)  # between a statistic's `[N, T, heads]` and the order of the scores


class Flash(AttendingLast, DefinedByExpansion):
    """This is the base of attention and its gradient on tensor cores.

    The tensors may have 16 or 32 bits. The statistics, and a mask of floats, have the accumulator's type.
    """

    def infer_all(self, *types: TensorType) -> tuple[TensorType, ...]:
        mask = self.mask_and_seeds(types[self.swapped :])[0]
        require(mask is None or mask.shape[3:] == types[1].shape[1:2], f"{self.name} takes a mask with all keys")
        return self.expanded_types(*types)

    def evaluate_all(self, *arrays: Array) -> Sequence[Any]:
        return self.evaluate_expansion(*arrays)

    def products(self, result: TensorType, *types: TensorType) -> int:
        usual = (type.with_shape([type.shape[axis] for axis in SWAP]) for type in (result, *types[: self.viewed]))
        return self.usual_op.products(*usual)


def _usual(*tensors: Value) -> list[Value]:
    return [x.astype(x.dtype.accumulator).transpose(SWAP) for x in tensors]


@register
class FlashAttention(Flash):
    """Computes attention, and also two statistics of each query's softmax for the gradient.

    They are the shift that is subtracted from the scores, and the factor that then multiplies their exponentials.
    """

    name, operands, usual, swapped, viewed = "flash_attention", Attention.operands, Attention, 3, 3

    def expand_all(self, *values: Value) -> Sequence[Value]:
        (q, k, v), rest = _usual(*values[:3]), values[3:]
        y = self.usual_op(q, k, v, *rest)
        scores = self.scores(q, k, self.mask_and_seeds(rest)[0])
        largest = ReduceMax((3,), keepdims=True)(scores)
        shifts = Where()(largest == -math.inf, 0, largest)
        totals = Exp()(scores - shifts).sum(3)
        factors = Where()(totals == 0, 0, 1 / totals) if self.guarded else 1 / totals
        statistics = (x.reshape(totals.shape).transpose(BY_HEAD) for x in (shifts, factors))
        return y.transpose(SWAP).astype(values[0].dtype), *statistics

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        for op, *operands in AttentionLast.examples(s):
            yield cls(**vars(op)), *operands


@register
class FlashAttentionGrad(Flash):
    """Computes the gradients of q, k and v, given the statistics of `FlashAttention`.

    A query's *mean slope* is the dot product of its result with that result's gradient.
    """

    name, usual, swapped, viewed = "flash_attention_grad", AttentionGrad, 7, 4
    operands = ("q", "k", "v", "dy", "shifts", "factors", "mean_slopes", "rest*")

    def expand_all(self, *values: Value) -> Sequence[Value]:
        (q, k, v, dy), (mask, seeds) = _usual(*values[:4]), self.mask_and_seeds(values[7:])
        AttentionGrad(**vars(self.usual_op)).infer_all(*(x.type for x in (q, k, v, dy, *values[7:])))
        require(all(x.type == q.dtype[values[0].shape[:3]] for x in values[4:7]), "each query has its statistics")
        shifts, factors, mean_slopes = (x.transpose(BY_HEAD)[..., None] for x in values[4:7])
        weights = Exp()(-Relu()(shifts - self.scores(q, k, mask))) * factors  # no score lies above its shift
        slopes = self.slopes(dy, v)
        kept = None if seeds is None else self.kept(seeds, k.shape[2], q.dtype)
        dscores = weights * ((slopes if kept is None else slopes * kept) - mean_slopes)
        if mask is not None and mask.dtype is boolean:
            dscores = Where()(mask, dscores, 0)
        gradients = self.gradients(q, k, dy, weights if kept is None else weights * kept, dscores)
        return [x.transpose(SWAP).astype(values[0].dtype) for x in gradients]

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        for op, *operands in FlashAttention.examples(s):
            y, shifts, factors = FlashAttention(**vars(op)).evaluate_all(*operands)
            dy = s.normal(*y.shape)
            operands[3:3] = dy, shifts, factors, (y * dy).sum(3)
            yield cls(**vars(op)), *operands
