"""Defines ops whose result equals one of their operands, and which only steer differentiation."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphc.ir import Array, Examples, Gradients, Op, Samples, SeveralResults, TensorType, Value, f32, register
from graphc.ir.body import Body
from graphc.ir.structure import Identity
from graphc.ir.types import broadcast_shapes
from graphc.ops.elementwise import FLOATS, check_dtype
from graphc.ops.scan import traced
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
    """Gives its operand unchanged. No rewrite looks through it, so the value's whole gradient passes here."""

    name, has_effects = "watch", True

    def expand(self, x: Value) -> Value:
        return x


@register
class ScaleGradient(Op):
    """Gives `x` unchanged, and multiplies the gradient that flows back to `x` by the scalar `scale`."""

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
    """Gives `y`, and tells differentiation that the result also depends on `x`, with the derivative `slope`.

    With this op, a function that is computed by a formula of many ops can state its own derivative.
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


@register
class WithGradient(SeveralResults):
    """Gives its first `count` operands with a custom gradient, as PyTorch's `autograd.Function` does.

    `body` computes the gradient. It takes the results' gradients and then all operands. It gives the gradients of the
    operands that follow the first `count`, for as many as it has results.
    """

    name, operands = "with_gradient", ("first", "rest*")
    count: int
    body: Body

    def infer_all(self, *types: TensorType) -> tuple[TensorType, ...]:
        results = types[: self.count]
        gradients = self.body.result_types(*results, *types)
        require(gradients == types[self.count :][: len(gradients)], "a gradient must have the type of its tensor")
        return results

    def evaluate_all(self, *arrays: Array) -> Sequence[Array]:
        return arrays[: self.count]

    def gradient_of_all(self, dys: Gradients, *operands: Value) -> Gradients:
        types = [node.type for node in self.body.graph.inputs.values()]
        operands = tuple(x.astype(type.dtype) for x, type in zip(operands, types[self.count :], strict=True))
        ys = operands[0].emitter.emit_all(self, *operands)  # a body that reads these can be differentiated again
        given = [y.emitter.full(y.type, 0) if dy is None else dy.astype(y.dtype) for y, dy in zip(ys, dys, strict=True)]
        dxs = self.body.inline(*given, *ys, *operands[self.count :])
        return [*[None] * self.count, *dxs, *[None] * (len(operands) - self.count - len(dxs))]

    def expand_all(self, *values: Value) -> Sequence[Value]:
        return values[: self.count]

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(1, traced(lambda dy, y, x: [dy * y], [f32[3]] * 3)), s.normal(3), s.normal(3)
