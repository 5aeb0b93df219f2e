"""Defines the activation functions, softmax included."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from graphc.ir import Array, Examples, Gradients, Kernel, Op, Samples, Split, TensorType, Value, register
from graphc.ir.types import broadcast_shapes
from graphc.ops.elementwise import FLOATS, Binary, Erf, Exp, Minimum, Steps, Unary, check_dtype
from graphc.support.errors import require


def _sigmoid(x: Array) -> Any:
    return np.exp(-np.logaddexp(0, -x))


@register
class IsPositive(Steps):
    """Gives 1 where `x` is positive and 0 elsewhere, in the type of `x`. Gradient rules use it as a mask."""

    name, public = "step", False
    formula = "less(number(0), {0})"

    def evaluate(self, x: Array) -> Any:
        return (x > 0).astype(x.dtype)

    def expand(self, x: Value) -> Value:
        return (x > 0).astype(x.dtype)


@register
class Relu(Unary):
    name, onnx, clamps = "relu", "Relu", True
    formula = "at_least({0}, number(0))"

    def evaluate(self, x: Array) -> Any:
        return np.maximum(x, 0)

    def backward(self, y: Value, dy: Value, x: Value) -> Value:
        return dy * IsPositive()(y)


@register
class Tanh(Unary):
    name, onnx, function = "tanh", "Tanh", np.tanh
    formula = "hyperbolic_tangent({0})"
    is_costly = True

    def backward(self, y: Value, dy: Value, x: Value) -> Value:
        return dy * (1 - y * y)


@register
class Sigmoid(Unary):
    name, onnx, function = "sigmoid", "Sigmoid", _sigmoid
    formula = "sigmoid({0})"
    is_costly = True

    def backward(self, y: Value, dy: Value, x: Value) -> Value:
        return dy * (y * (1 - y))


@register
class Softplus(Unary):
    name, onnx = "softplus", "Softplus"
    formula = "softplus({0})"
    is_costly = True

    def evaluate(self, x: Array) -> Any:
        return np.logaddexp(0, x)

    def backward(self, y: Value, dy: Value, x: Value) -> Value:
        return dy * Sigmoid()(x)


def _slopes(x: Value, below: Value | float) -> Value:
    """Return 1 where `x` is positive and `below` elsewhere. It uses arithmetic, which is faster than `where`."""
    above = IsPositive()(x)
    return (1 - above) * below + above


@register
class LeakyRelu(Unary):
    name = "leaky_relu"
    formula = "where(less(number(0), {0}), {0}, {0} * {negative_slope})"
    negative_slope: float = 0.01

    def evaluate(self, x: Array) -> Array:
        return np.where(x > 0, x, x * self.negative_slope)

    def backward(self, y: Value, dy: Value, x: Value) -> Value:
        return dy * _slopes(y if self.negative_slope >= 0 else x, self.negative_slope)

    def kernel(self, *types: TensorType) -> Kernel:
        return Kernel("LeakyRelu", {"alpha": self.negative_slope})

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield from ((cls(slope), s.normal(3, 4)) for slope in (0.01, -0.5, 2.0))


@register
class Elu(Unary):
    name = "elu"
    formula = "where(less(number(0), {0}), {0}, exponential_less_one(at_most({0}, number(0))) * {alpha})"
    is_costly = True
    alpha: float = 1.0

    def evaluate(self, x: Array) -> Array:
        return np.where(x > 0, x, self.alpha * np.expm1(x))

    def backward(self, y: Value, dy: Value, x: Value) -> Value:
        return dy * _slopes(x, Exp()(Minimum()(x, 0)) * self.alpha)

    def kernel(self, *types: TensorType) -> Kernel:
        return Kernel("Elu", {"alpha": self.alpha})

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield from ((cls(alpha), s.normal(3, 4)) for alpha in (1.0, 0.3))


@register
class HardSigmoid(Unary):
    """`alpha * x + beta`, clipped to [0, 1]."""

    name = "hard_sigmoid"
    formula = "at_most(at_least({0} * {alpha} + {beta}, number(0)), number(1))"
    alpha: float = 1 / 6
    beta: float = 0.5

    def evaluate(self, x: Array) -> Any:
        return np.clip(self.alpha * x + self.beta, 0, 1)

    def backward(self, y: Value, dy: Value, x: Value) -> Value:
        return dy * (((y > 0) & (y < 1)).astype(dy.dtype) * self.alpha)

    def kernel(self, *types: TensorType) -> Kernel:
        return Kernel("HardSigmoid", {"alpha": self.alpha, "beta": self.beta})

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield from ((op, s.normal(3, 4) * 3) for op in (cls(), cls(0.2, 0.3)))


@register
class Clip(Unary):
    name, clamps = "clip", True
    formula = "at_most(at_least({0}, {min}), {max})"
    min: float = -math.inf
    max: float = math.inf

    def evaluate(self, x: Array) -> Any:
        return np.clip(x, self.min, self.max)

    def backward(self, y: Value, dy: Value, x: Value) -> Value:
        return dy * (x == y).astype(dy.dtype)

    def kernel(self, *types: TensorType) -> Kernel:
        return Kernel("Clip", inputs=[0, *(np.array(bound, types[0].dtype.numpy) for bound in (self.min, self.max))])

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield from ((op, s.normal(3, 4)) for op in (cls(-0.5, 0.25), cls(min=0.0), cls(max=0.0), cls(1.0, -1.0)))


@register
class HardTanh(Clip):
    """Clips its operand as an activation, such as ReLU6. As in PyTorch, no gradient passes at the bounds themselves."""

    name, public = "hard_tanh", False

    def backward(self, y: Value, dy: Value, x: Value) -> Value:
        return dy * ((y > self.min) & (y < self.max)).astype(dy.dtype)

    def expand(self, x: Value) -> Value:
        return Clip(self.min, self.max)(x)


@register
class NormalCdf(Unary):
    """Computes the cumulative distribution function of the standard normal distribution."""

    name, public, formula = "normal_cdf", False, "normal_cdf({0})"
    is_costly = True

    def evaluate(self, x: Array) -> Any:
        return 0.5 * (1 + Erf().evaluate(x / math.sqrt(2)))

    def expand(self, x: Value) -> Value:
        return (Erf()(x * math.sqrt(0.5)) + 1) * 0.5

    def backward(self, y: Value, dy: Value, x: Value) -> Value:
        return dy * Exp()(x * x * -0.5) * math.sqrt(0.5 / math.pi)


@register
class Gelu(Unary):
    name, in_place = "gelu", ()
    is_costly = True
    approximate: Literal["none", "tanh"] = "none"

    def evaluate(self, x: Array) -> Any:
        if self.approximate == "tanh":
            return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
        return 0.5 * x * (1 + Erf().evaluate(x / math.sqrt(2)))

    def scalar_expression(self) -> str:
        if self.approximate == "tanh":  # 1 + tanh(u) is 2 sigmoid(2 u)
            return "{0} * sigmoid({0} * ({0} * {0} * number(0.0713548163f) + number(1.59576912f)))"
        return "{0} * normal_cdf({0})"

    def _curve(self, x: Value) -> Value:
        """Emit `erf(x / sqrt(2))`, or its approximation by tanh."""
        if self.approximate == "tanh":
            return Tanh()(x * (x * x * (0.044715 * math.sqrt(2 / math.pi)) + math.sqrt(2 / math.pi)))
        return Erf()(x * math.sqrt(0.5))

    def expand(self, x: Value) -> Value:
        return (self._curve(x) + 1) * x * 0.5

    def backward(self, y: Value, dy: Value, x: Value) -> Value:
        if self.approximate == "tanh":
            curve = self._curve(x)
            share, bell = (curve + 1) * 0.5, (1 - curve * curve) * (x * x * (3 * 0.044715) + 1)
        else:
            share, bell = NormalCdf()(x), Exp()(x * x * -0.5)
        return dy * (share + x * bell * math.sqrt(0.5 / math.pi))

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(), s.normal(3, 4)
        yield cls("tanh"), s.normal(3, 4)


@register
class PRelu(Binary):
    name, onnx, dtypes, public, in_place = "prelu", "PRelu", FLOATS, False, (0,)
    formula = "where(less(number(0), {0}), {0}, {0} * {1})"

    def infer(self, x: TensorType, slope: TensorType) -> TensorType:
        check_dtype(self.name, FLOATS, x, slope)
        require(broadcast_shapes("apply prelu to", x, slope) == x.shape, f"slopes {slope} do not fit {x}")
        return x

    def evaluate(self, x: Array, slope: Array) -> Array:
        return np.where(x > 0, x, x * slope)

    def backward(self, y: Value, dy: Value, a: Value, b: Value) -> tuple[Value, Value]:
        return dy * _slopes(a, b), dy * Minimum()(a, 0)

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(), s.normal(2, 3, 4), s.normal(3, 1)
        yield cls(), s.normal(3, 4), s.normal(4)
        yield cls(), s.normal(3, 4), s.normal(1)


@register
class Softmax(Op):
    name = "softmax"
    accumulates = True
    axis: int

    def infer(self, x: TensorType) -> TensorType:
        check_dtype(self.name, FLOATS, x)
        require(0 <= self.axis < x.rank, f"{x} has no axis {self.axis}")
        return x

    def evaluate(self, x: Array) -> Any:
        return np.exp(LogSoftmax(self.axis).evaluate(x))

    def gradient(self, y: Value, dy: Value, x: Value) -> Gradients:
        return [y * (dy - (dy * y).sum(self.axis, keepdims=True))]

    def splits(self, result: TensorType, x: TensorType) -> Iterator[Split]:
        return (Split((axis,), axis) for axis in range(x.rank) if axis != self.axis)

    def kernel(self, x: TensorType) -> Kernel:
        return Kernel("Softmax", {"axis": self.axis})

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield from ((cls(axis), s.normal(2, 3, 4)) for axis in range(3))


@register
class LogSoftmax(Op):
    name = "log_softmax"
    accumulates = True
    axis: int

    def infer(self, x: TensorType) -> TensorType:
        return Softmax(self.axis).infer(x)

    def evaluate(self, x: Array) -> Any:
        shifted = x - x.max(self.axis, keepdims=True, initial=-np.inf)
        return shifted - np.log(np.exp(shifted).sum(self.axis, keepdims=True))

    def gradient(self, y: Value, dy: Value, x: Value) -> Gradients:
        return [dy - Exp()(y) * dy.sum(self.axis, keepdims=True)]

    def splits(self, result: TensorType, x: TensorType) -> Iterator[Split]:
        return (Split((axis,), axis) for axis in range(x.rank) if axis != self.axis)

    def kernel(self, x: TensorType) -> Kernel:
        return Kernel("LogSoftmax", {"axis": self.axis})

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield from ((cls(axis), s.normal(2, 3, 4)) for axis in range(3))
