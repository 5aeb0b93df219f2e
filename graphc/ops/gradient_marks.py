"""Ops that equal their operand, and only tell differentiation something."""

from __future__ import annotations

import numpy as np

from graphc.errors import require
from graphc.ir import Array, Examples, Gradients, Op, Samples, TensorType, Value, register
from graphc.ir.structure import Identity
from graphc.ops.elementwise import FLOATS, check_dtype


@register
class StopGradient(Identity):
    """The operand, treated as a constant by differentiation."""

    name, public = "stop_gradient", True

    def gradient(self, y: Value, dy: Value, x: Value, *rest: Value) -> Gradients:
        return [None]

    def expand(self, x: Value) -> Value:
        return x


@register
class Watch(Identity):
    """The operand. No rewrite looks through it, so all of its gradient passes here."""

    name, has_effects = "watch", True

    def expand(self, x: Value) -> Value:
        return x


@register
class ScaleGradient(Op):
    """The first operand, whose gradient is multiplied by the second."""

    name, operands, elementwise = "scale_gradient", ("x", "scale"), True

    def infer(self, x: TensorType, scale: TensorType) -> TensorType:
        check_dtype(self.name, FLOATS, x, scale)
        require(scale.rank == 0, f"{self.name} takes a scalar, not {scale}")
        return x

    def evaluate(self, x: Array, scale: Array) -> Array:
        return x

    def gradient(self, y: Value, dy: Value, x: Value, scale: Value) -> Gradients:
        return dy * scale, None

    def expand(self, x: Value, scale: Value) -> Value:
        return x

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(), s.normal(2, 3), np.array(1, np.float32)
