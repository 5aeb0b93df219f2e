"""Defines scaled dot-product attention and its gradient."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from graphc.ir import (
    Array,
    Dim,
    DType,
    Examples,
    Gradients,
    Op,
    Samples,
    SeveralResults,
    Split,
    TensorType,
    Value,
    boolean,
    i32,
    register,
    u32,
)
from graphc.ir.op import broadcast_axes
from graphc.ir.types import Axes
from graphc.ops.activations import Softmax
from graphc.ops.elementwise import FLOATS, Div, Where, check_dtype
from graphc.ops.matmul import TransposedMatMul
from graphc.ops.shapes import Iota
from graphc.support.errors import require

Item = TypeVar("Item")

# Dropout hashes a row's seed and a key's position, in 32 bits.
KEY_STEP = 0x9E3779B9
HASH_FACTORS = 0x2C1B3C6D, 0x297A2D39, 0x21F0AAAD  # each is first raised by twice the value's upper half
DRAW_BITS = 24


def _draws(seeds: Any, positions: Any, divide: Any) -> Any:
    """Return a pseudo-random number of `DRAW_BITS` bits for each seed and key position, for dropout.

    The seeds and positions are arrays or values of u32, and `divide` is the integer division for their kind.
    """
    x = seeds + positions * KEY_STEP
    for factor in HASH_FACTORS:
        x = x * (divide(x, 2**16) * 2 + factor)
    return divide(x, 2 ** (32 - DRAW_BITS))


def _grouped(x: Any, heads: Any) -> Any:
    """Reshape `[N, all heads, rows, columns]` to `heads` heads, for an array or a value.

    The query heads that share a key head become the rows of one matrix.
    """
    batch, all_heads, rows, columns = x.shape
    return x.reshape(batch, heads, (all_heads // heads if all_heads != heads else 1) * rows, columns)


@dataclass(frozen=True)
class Attending(Op):
    """This base class holds the attributes and the formulas that attention and its gradient share.

    After each op's own operands come a mask, if there is one, and the seeds, if there is dropout. The scores are `[N,
    heads, T, S]`. A float mask is added to them, and a bool mask is true where they count.
    """

    accumulates = True
    scale: float
    causal: bool = False  # query i sees the keys up to i
    dropout: float = 0.0  # of the weights
    fill: float = -math.inf  # the score where a bool mask is false
    guarded: bool = True  # a row with no score above -inf gives zeros, and not NaN

    def mask_and_seeds(self, rest: Sequence[Item]) -> tuple[Item | None, Item | None]:
        """Return the mask and the dropout seeds among the trailing operands `rest`. Each is None if it is absent."""
        masks, seeds = (rest[:-1], rest[-1:]) if self.dropout else (rest, ())
        require(len(masks) <= 1 and len(seeds) == bool(self.dropout), "attention takes a mask, and seeds for dropout")
        return next(iter(masks), None), next(iter(seeds), None)

    def check(self, q: TensorType, k: TensorType, v: TensorType, *rest: TensorType) -> TensorType:
        """Check the types of the operands, and return the type of the attention's result."""
        check_dtype("attention", FLOATS, q, k, v)
        require(q.rank == k.rank == v.rank == 4, f"attention takes [N, heads, T, D], not {q}, {k} and {v}")
        require(k.shape[:3] == v.shape[:3], f"the keys {k} and the values {v} must agree on their first three axes")
        fits = (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3])
        require(fits, f"the queries {q} and the keys {k} must agree on their first and last axes")
        shares = q.shape[1] == k.shape[1] or (k.shape[1] != 0 and q.shape[1] % k.shape[1] == 0)
        require(shares, f"the heads of the queries {q} must be a multiple of those of the keys {k}")
        require(0 <= self.dropout < 1, f"attention's dropout must be from 0 and below 1, not {self.dropout}")
        (mask, seeds), scores = self.mask_and_seeds(rest), (*q.shape[:3], k.shape[2])
        if mask is not None:
            require(mask.dtype in (boolean, q.dtype), f"attention's mask must be bool or {q.dtype}, not {mask}")
            fits = mask.rank == 4 and all(size in (1, full) for size, full in zip(mask.shape, scores, strict=True))
            require(fits, f"the mask {mask} does not broadcast to the scores {list(scores)}")
        require(seeds in (None, i32[q.shape[:3]]), f"attention takes an i32 seed for each query, not {seeds}")
        return q.with_dim(3, v.shape[3])

    @property
    def least_kept_draw(self) -> int:
        """Return the least random number, of `DRAW_BITS` bits, for which dropout keeps a weight."""
        return round(math.ldexp(self.dropout, DRAW_BITS))

    def _evaluate_weights(self, q: Array, k: Array, *rest: Array) -> tuple[Any, Any]:
        """Compute in NumPy the softmax of the scores, and dropout's factors for it (1 without dropout)."""
        mask, seeds = self.mask_and_seeds(rest)
        scores = (_grouped(q, k.shape[1]) @ k.mT).reshape(*q.shape[:3], k.shape[2]) * self.scale
        if mask is not None:
            scores = np.where(mask, scores, self.fill) if mask.dtype == bool else scores + mask
        if self.causal:
            scores = np.where(np.tri(*scores.shape[2:], dtype=np.bool_), scores, -np.inf)
        largest = scores.max(3, keepdims=True, initial=-np.inf)
        is_empty = (largest == -np.inf) & self.guarded
        powers = np.exp(scores - np.where(is_empty, 0, largest))
        weights = powers / np.where(is_empty, 1, powers.sum(3, keepdims=True))
        if seeds is None:
            return weights, 1
        draws = _draws(seeds[..., None].astype(np.uint32), np.arange(k.shape[2], dtype=np.uint32), np.floor_divide)
        return weights, (draws >= self.least_kept_draw).astype(weights.dtype) / (1 - self.dropout)

    def scores(self, q: Value, k: Value, mask: Value | None = None) -> Value:
        """Emit the scaled products of queries and keys, `[N, heads, T, S]`, with the mask and causality applied."""
        scores: Value = TransposedMatMul(trans_b=True)(_grouped(q * self.scale, k.shape[1]), k)
        scores = scores.reshape(*q.shape[:3], k.shape[2])
        if mask is not None:
            scores = Where()(mask, scores, self.fill) if mask.dtype is boolean else scores + mask
        if self.causal:
            keys, queries = (q.emitter.emit(Iota(x.shape[2])) for x in (k, q))
            scores = Where()(keys <= queries[:, None], scores, -math.inf)
        return scores

    def _weights(self, q: Value, k: Value, *rest: Value) -> tuple[Value, Value | None]:
        """Emit the softmax of the scores, and dropout's factors for it (None without dropout)."""
        mask, seeds = self.mask_and_seeds(rest)
        scores = self.scores(q, k, mask)
        weights = Softmax(3)(scores)
        if self.guarded and mask is not None:
            is_empty = (scores != -math.inf).astype(scores.dtype).sum(3, keepdims=True) == 0
            weights = Where()(is_empty, 0, weights)
        return weights, None if seeds is None else self.kept(seeds, k.shape[2], q.dtype)

    def kept(self, seeds: Value, keys: Dim, dtype: DType) -> Value:
        """Emit what dropout multiplies each attention weight by: 0 or `1 / (1 - dropout)`.

        `seeds` is `[N, heads, T]` and `keys` is the number of keys, S. The result is `[N, heads, T, S]`.
        """
        positions = seeds.emitter.emit(Iota(keys)).astype(u32)
        draws: Value = _draws(seeds.astype(u32)[..., None], positions, Div()).astype(i32)
        return (draws >= self.least_kept_draw).astype(dtype) * (1 / (1 - self.dropout))

    def slopes(self, dy: Value, v: Value) -> Value:
        """Emit the gradient of the attention weights after dropout, `[N, heads, T, S]`, given the result's, `dy`."""
        products: Value = TransposedMatMul(trans_b=True)(_grouped(dy, v.shape[1]), v)
        return products.reshape(*dy.shape[:3], v.shape[2])

    def gradients(self, q: Value, k: Value, dy: Value, weights: Value, dscores: Value) -> Sequence[Value]:
        """Return the gradients of q, k and v, given the weights after dropout and the gradient of the scores."""
        heads, turned = k.shape[1], TransposedMatMul(trans_a=True)
        weights, dscores = _grouped(weights, heads), _grouped(dscores, heads)
        dq, dk = (dscores @ k).reshape(q.shape) * self.scale, turned(dscores, _grouped(q * self.scale, heads))
        return dq, dk, turned(weights, _grouped(dy, heads))

    def _backward(self, q: Value, k: Value, v: Value, dy: Value, *rest: Value) -> tuple[Value, Value]:
        """Emit and return the attention weights after dropout, and the gradient of the scores."""
        (weights, kept), mask = self._weights(q, k, *rest), self.mask_and_seeds(rest)[0]
        dweights = self.slopes(dy, v) if kept is None else self.slopes(dy, v) * kept
        dscores = weights * (dweights - (dweights * weights).sum(3, keepdims=True))
        if mask is not None and mask.dtype is boolean:
            dscores = Where()(mask, dscores, 0)
        return weights if kept is None else weights * kept, dscores

    @classmethod
    def cases(cls, s: Samples) -> Iterator[tuple[dict[str, Any], list[Array]]]:
        """Yield the attributes and the operands of each attention from which the subclasses make their examples."""
        plain = [s.normal(2, 2, 4, 3), s.normal(2, 2, 5, 3), s.normal(2, 2, 5, 2)]
        grouped = [s.normal(2, 4, 3, 2), s.normal(2, 2, 4, 2), s.normal(2, 2, 4, 2)]
        with_an_empty_row = s.flags(2, 1, 4, 5) & (np.arange(4) != 1)[:, None]
        yield {"scale": 0.5}, plain
        yield {"scale": 0.7, "causal": True}, grouped
        yield {"scale": 1.0}, [*plain, with_an_empty_row]
        yield {"scale": 1.0, "fill": -8.0, "guarded": False}, [*plain, with_an_empty_row]
        yield {"scale": 0.5, "causal": True}, [*grouped, s.normal(1, 4, 1, 4)]
        yield {"scale": 0.5, "dropout": 0.25}, [*grouped, s.integers(0, 2**15, 2, 4, 3).astype(np.int32)]


@register
class Attention(Attending):
    """Computes `softmax(q k^T * scale) v` on `[N, heads, T, D]`.

    Several consecutive query heads may share one head of keys and values.
    """

    name, operands = "attention", ("q", "k", "v", "rest*")

    def infer(self, *types: TensorType) -> TensorType:
        return self.check(*types)

    def equal_axes(self, q: TensorType, k: TensorType, v: TensorType, *rest: TensorType) -> list[Axes]:
        if not q.rank == k.rank == v.rank == 4:
            return []
        return [[(0, 0), (1, 0), (2, 0)], [(1, 1), (2, 1)], [(1, 2), (2, 2)], [(0, 3), (1, 3)]]

    def evaluate(self, q: Array, k: Array, v: Array, *rest: Array) -> Any:
        weights, kept = self._evaluate_weights(q, k, *rest)
        return (_grouped(weights * kept, k.shape[1]) @ v).reshape(*q.shape[:3], v.shape[3])

    def expand(self, q: Value, k: Value, v: Value, *rest: Value) -> Value:
        weights, kept = self._weights(q, k, *rest)
        y: Value = _grouped(weights if kept is None else weights * kept, k.shape[1]) @ v
        return y.reshape(*q.shape[:3], v.shape[3])

    def gradient(self, y: Value, dy: Value, q: Value, k: Value, v: Value, *rest: Value) -> Gradients:
        """Emit one `attention_grad` node for the gradients of q, k and v.

        A float mask also gets a gradient. Only if that is used does the scores' gradient become a tensor of its own.
        """
        mask, others = self.mask_and_seeds(rest)[0], list[Value | None]([None] * len(rest))
        if mask is not None and mask.dtype.is_float:
            others[0] = self._backward(q, k, v, dy, *rest)[1].sum_to(mask.shape)
        return [*y.emitter.emit_all(AttentionGrad(**vars(self)), q, k, v, dy, *rest), *others]

    def splits(self, result: TensorType, q: TensorType, k: TensorType, *others: TensorType) -> Iterator[Split]:
        mask, seeds = self.mask_and_seeds(others[1:])
        for axis in range(2 if self.causal else 3):
            of_keys = axis if axis < 2 and k.shape[axis] != 1 else None
            of_mask = () if mask is None else broadcast_axes(axis, result, mask)
            yield Split((axis, of_keys, of_keys, *of_mask, *([] if seeds is None else [axis])), axis)

    def products(self, result: TensorType, q: TensorType, k: TensorType, *rest: TensorType) -> int:
        return int((q.size + result.size) * k.shape[2])

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        for attributes, operands in cls.cases(s):
            yield cls(**attributes), *operands


@register
class AttentionGrad(SeveralResults, Attending):
    """Gives the gradients of q, k and v. It computes the scores again, so that the forward pass need not keep them."""

    name, operands, differentiable = "attention_grad", ("q", "k", "v", "dy", "rest*"), False

    def infer_all(
        self, q: TensorType, k: TensorType, v: TensorType, dy: TensorType, *rest: TensorType
    ) -> tuple[TensorType, ...]:
        require(dy == self.check(q, k, v, *rest), f"{dy} is not the gradient of this attention")
        return q, k, v

    def evaluate_all(self, q: Array, k: Array, v: Array, dy: Array, *rest: Array) -> Sequence[Any]:
        (weights, kept), mask, heads = self._evaluate_weights(q, k, *rest), self.mask_and_seeds(rest)[0], k.shape[1]
        dweights = (_grouped(dy, heads) @ v.mT).reshape(weights.shape) * kept
        dscores = weights * (dweights - (dweights * weights).sum(3, keepdims=True)) * self.scale
        dscores = _grouped(np.where(mask, dscores, 0) if mask is not None and mask.dtype == bool else dscores, heads)
        dv = _grouped(weights * kept, heads).mT @ _grouped(dy, heads)
        return (dscores @ k).reshape(q.shape), dscores.mT @ _grouped(q, heads), dv

    def expand_all(self, q: Value, k: Value, v: Value, dy: Value, *rest: Value) -> Sequence[Value]:
        return self.gradients(q, k, dy, *self._backward(q, k, v, dy, *rest))

    def products(
        self, result: TensorType, q: TensorType, k: TensorType, v: TensorType, dy: TensorType, *rest: TensorType
    ) -> int:
        return int((3 * q.size + 2 * dy.size) * k.shape[2])

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        for attributes, (q, k, v, *rest) in cls.cases(s):
            operands = [q, k, v, s.normal(*q.shape[:3], v.shape[3]), *rest]
            yield cls(**attributes), *operands
