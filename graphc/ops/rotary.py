"""Defines the op for rotary position embeddings."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from graphc.ir import Array, Examples, Gradients, Op, Samples, Split, TensorType, Value, register
from graphc.ir.op import broadcast_axes
from graphc.ir.types import Axes, broadcast_shapes, meeting_axes
from graphc.ops.elementwise import FLOATS, check_dtype
from graphc.ops.shapes import Concat, Slice
from graphc.support.errors import require


@register
class Rotary(Op):
    """Computes `x * cos + turned(x) * sin`, where turning makes `(-b, a)` of each pair `(a, b)` on the last axis."""

    name, operands = "rotary", ("x", "cos", "sin")
    accumulates = True
    interleaved: bool = False  # a pair is two neighbours, and not one element of each half

    def infer(self, x: TensorType, cos: TensorType, sin: TensorType) -> TensorType:
        check_dtype(self.name, FLOATS, x, cos, sin)
        require(x.rank and x.shape[-1] % 2 == 0, f"rotary takes pairs, so the last axis of {x} must be even")
        fits = cos.shape[-1:] == sin.shape[-1:] == x.shape[-1:] and broadcast_shapes("rotate", x, cos, sin) == x.shape
        require(fits, f"the cosines {cos} and the sines {sin} do not fit {x}")
        return x

    def equal_axes(self, *types: TensorType) -> list[Axes]:
        return list(meeting_axes(*types))

    def _pairs(self, x: Any) -> tuple[Any, int]:
        """Reshape an array or a value so that each pair lies on an axis of size 2. Return it and that axis's number."""
        *outer, width = x.shape
        inner = (width // 2, 2) if self.interleaved else (2, width // 2)
        return x.reshape(*outer, *inner), len(outer) + self.interleaved

    def evaluate(self, x: Array, cos: Array, sin: Array) -> Any:
        pairs, axis = self._pairs(x)
        a, b = np.split(pairs, 2, axis)
        return x * cos + np.concatenate([-b, a], axis).reshape(x.shape) * sin

    def _turned(self, x: Value) -> Value:
        pairs, axis = self._pairs(x) if self.interleaved else (x, x.rank - 1)
        half = pairs.shape[axis] // 2
        return Concat(axis)(-Slice(axis, half, half)(pairs), Slice(axis, 0, half)(pairs)).reshape(x.shape)

    def _swapped(self, x: Value) -> Value:
        """Return `x` with `(b, a)` in place of each pair `(a, b)`.

        Its last axis is split in two: `[width / 2, 2]` if the pairs are interleaved, and else `[2, width / 2]`.
        """
        pairs, axis = self._pairs(x)
        return cast(Value, Slice(axis, 1, 2, -1)(pairs))

    def expand(self, x: Value, cos: Value, sin: Value) -> Value:
        return x * cos + self._turned(x) * sin

    def without_copies(self, x: Value, cos: Value, sin: Value) -> Value:
        """Emit the op with a reversing slice in place of the concatenation that `expand` has.

        A generated kernel makes no copy for that slice: it only reads each pair in the other order.
        """
        signs = x.emitter.constant([-1, 1] if self.interleaved else [[-1], [1]], x.dtype)
        y: Value = self._pairs(x)[0] * self._pairs(cos)[0] + self._swapped(x) * (self._pairs(sin)[0] * signs)
        return y.reshape(x.shape)

    def gradient(self, y: Value, dy: Value, x: Value, cos: Value, sin: Value) -> Gradients:
        dx = self(dy, cos, -self._swapped(sin).reshape(sin.shape))
        return dx, (dy * x).sum_to(cos.shape), (dy * self._turned(x)).sum_to(sin.shape)

    def splits(self, result: TensorType, *types: TensorType) -> Iterator[Split]:
        return (Split(broadcast_axes(axis, result, *types), axis) for axis in range(result.rank - 1))

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(), s.normal(2, 2, 3, 4), s.normal(3, 4), s.normal(3, 4)
        yield cls(interleaved=True), s.normal(2, 3, 6), s.normal(2, 1, 6), s.normal(2, 1, 6)
