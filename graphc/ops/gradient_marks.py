"""Ops that equal one of their operands, and only tell differentiation something."""

from __future__ import annotations

import numpy as np

from graphc.ir import Array, Examples, Gradients, Op, Samples, TensorType, Value, register
from graphc.ir.structure import Identity
from graphc.ir.types import broadcast_shapes
from graphc.ops.elementwise import FLOATS, check_dtype
from graphc.support.errors import require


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


@register
class WithSlope(Op):
    """The value `y`, of which differentiation is told that it also depends on `x`, with this slope.

    With it, a function that is computed by a formula of many ops can state its own derivative.
    """

    name, operands, elementwise, has_pole = "with_slope", ("x", "slope", "y"), True, True

    def infer(self, x: TensorType, slope: TensorType, y: TensorType) -> TensorType:
        check_dtype(self.name, FLOATS, x, slope, y)
        return y.with_shape(broadcast_shapes("combine", x, slope, y))

    def evaluate(self, x: Array, slope: Array, y: Array) -> Array:
        return np.broadcast_arrays(x, slope, y)[2]

    def gradient(self, result: Value, dy: Value, x: Value, slope: Value, y: Value) -> Gradients:
        return (dy * slope).sum_to(x.shape), None, dy.sum_to(y.shape)

    def expand(self, x: Value, slope: Value, y: Value) -> Value:
        return y.broadcast_to(self.infer(x.type, slope.type, y.type).shape)

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(), s.normal(3), np.zeros((2, 1), np.float32), s.normal(2, 3)
