"""Builds the functions of PyTorch that are not ops of graphc from those that are. The formulas take float32 or float64.

A formula that is accurate everywhere has branches, and differentiating those gives 0 times infinity at singular points.
So most formulas come with their slopes, which follow PyTorch's own derivatives.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from graphc.frontend.library.functions import square
from graphc.ir import Value, f64
from graphc.ops.activations import Clip, Tanh
from graphc.ops.elementwise import Ceil, Cos, Div, Erf, Exp, Floor, Fmod, Log, Maximum, Sin, Sqrt, Where
from graphc.ops.gradient_marks import StopGradient, WithSlope
from graphc.ops.quantization import rounded

LARGE = 1e8  # beside the square of such a number, 1 is lost even in float64


@dataclass(frozen=True)
class Formula:
    """Computes a function of some tensors with a stated gradient: `slopes` gives the partial derivative in each."""

    value: Callable[..., Value]
    slopes: Callable[..., Sequence[Value]]

    def __call__(self, *operands: Value) -> Value:
        y = self.value(*map(StopGradient(), operands))
        for x, slope in zip(operands, self.slopes(*operands), strict=True):
            y = WithSlope()(x, slope, y)
        return y


def truncated(x: Value) -> Value:
    return Where()(x < 0, Ceil()(x), Floor()(x))


def floor_quotient(a: Value, b: Value) -> Value:
    """Return Python's `a // b`. A float that is divided by 0 gives what `/` gives."""
    if not a.dtype.is_float:
        whole = Div()(a, b)
        return whole - ((whole * b != a) & ((a < 0) != (b < 0))).astype(a.dtype)
    rest = Fmod()(a, b)
    is_rounded_up = (rest != 0) & ((rest < 0) != (b < 0))
    return StopGradient()(Where()(b == 0, a / b, rounded((a - rest) / b) - is_rounded_up.astype(a.dtype)))


def is_negative(x: Value) -> Value:
    """Return a mask of the elements that are negative or -0.0."""
    return (x < 0) | (1 / x < 0)


def copysign(size: Value, sign: Value) -> Value:
    return Where()(is_negative(sign), -abs(size), abs(size))


def log1p(x: Value) -> Value:
    """Return `log(1 + x)`. Near 0 it uses a series, since `1 + x` would lose the digits of `x`."""
    is_small = abs(x) < (1e-4 if x.dtype is f64 else 0.03)
    small = Where()(is_small, x, 0)
    return Where()(is_small, small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4))), Log()(1 + x))


def logarithm(x: Value, base: float) -> Value:
    """Return the logarithm to this base. It is computed in float64, so a power of the base gives a whole float32."""
    return (Log()(x.astype(f64)) / math.log(base)).astype(x.dtype)


def _expm1(x: Value) -> Value:
    return Where()(abs(x) < 1, Tanh()(x / 2) * (Exp()(x) + 1), Exp()(x) - 1)


def _half_exponential(x: Value) -> Value:
    """Return `exp(x) / 2`, also where `exp(x)` itself would overflow."""
    root = Exp()(x / 2)
    return root * (root / 2)


def _cosh(x: Value) -> Value:
    return _half_exponential(x) + _half_exponential(-x)


def _sinh(x: Value) -> Value:
    return Where()(abs(x) < 1, Tanh()(x) * _cosh(x), _half_exponential(x) - _half_exponential(-x))


def _atan(x: Value) -> Value:
    """Return the arctangent, by refining a rough angle with Newton's method."""
    x = Clip(-1e18, 1e18)(x)
    angle = x / (abs(x) + 1) * (math.pi / 2)
    for _ in range(3):
        angle += (x * Cos()(angle) - Sin()(angle)) / (Cos()(angle) + x * Sin()(angle))
    return angle


def _atan2(y: Value, x: Value) -> Value:
    """Return the angle of the point `(x, y)`: the arctangent of the smaller over the larger, turned into its
    quadrant.
    """
    is_steep = abs(y) > abs(x)
    ratio = Where()(is_steep, abs(x) / abs(y), abs(y) / abs(x))
    angle = _atan(Where()(abs(y) == abs(x), (y != 0).astype(y.dtype), ratio))  # as for two zeros or two infinities
    angle = Where()(is_steep, math.pi / 2 - angle, angle)
    angle = Where()(is_negative(x), math.pi - angle, angle)
    return Where()(is_negative(y), -angle, angle)


def _atan2_slopes(y: Value, x: Value) -> Sequence[Value]:
    squares = x * x + y * y
    share = Where()(squares == 0, 0, 1 / squares)
    return x * share, -y * share


def _asinh(x: Value) -> Value:
    size = abs(x)
    y = Where()(size > LARGE, Log()(size) + math.log(2), log1p(size + x * x / (1 + Sqrt()(x * x + 1))))
    return Where()(x < 0, -y, y)


def _acosh(x: Value) -> Value:
    return Where()(x > LARGE, Log()(x) + math.log(2), log1p(x - 1 + Sqrt()(x - 1) * Sqrt()(x + 1)))


def hypot(a: Value, b: Value) -> Value:
    """Return `sqrt(a * a + b * b)`, scaled so that no square overflows or vanishes. An infinity wins even
    over a NaN.
    """
    largest = 1e300 if a.dtype is f64 else 1e30
    scale = StopGradient()(Clip(1 / largest, largest)(Maximum()(abs(a), abs(b))))
    is_infinite = (abs(a) == math.inf) | (abs(b) == math.inf)
    return Where()(is_infinite, math.inf, scale * Sqrt()(square(a / scale) + square(b / scale)))


def _erfc(x: Value) -> Value:
    """Return `1 - erf(x)`. In the tail, where that difference loses its digits, it uses a continued fraction."""
    start = 3.5 if x.dtype is f64 else 1.5
    fraction = tail = Clip(min=start)(x)
    for term in range(20, 0, -1):
        fraction = tail + (term / 2) / fraction
    return Where()(x > start, Exp()(-(tail * tail)) / (fraction * math.sqrt(math.pi)), 1 - Erf()(x))


def _times_logarithm(log: Callable[[Value], Value], pole: float) -> Formula:
    """Return the formula of `x * log(y)`, which is 0 where `x` is. The logarithm is -inf at `y == pole`."""
    return Formula(
        lambda x, y: Where()((x == 0) & (y == y), 0, x * log(y)),
        lambda x, y: [Where()((x == 0) & (y <= pole), 0, log(y)), x / (y - pole)],
    )


def _cross_entropy(p: Value, label: Value) -> Value:
    at_least = Clip(min=-100.0)
    return (label - 1) * at_least(log1p(-p)) - label * at_least(Log()(p))


expm1 = Formula(_expm1, lambda x: [Exp()(x)])
cosh = Formula(_cosh, lambda x: [_sinh(x)])
sinh = Formula(_sinh, lambda x: [_cosh(x)])
acos = Formula(lambda x: 2 * _atan(Sqrt()((1 - x) / (1 + x))), lambda x: [-1 / Sqrt()((1 - x) * (1 + x))])
asin = Formula(lambda x: 2 * _atan(x / (1 + Sqrt()((1 - x) * (1 + x)))), lambda x: [1 / Sqrt()((1 - x) * (1 + x))])
atan = Formula(_atan, lambda x: [1 / (x * x + 1)])
atan2 = Formula(_atan2, _atan2_slopes)
acosh = Formula(_acosh, lambda x: [1 / Sqrt()((x - 1) * (x + 1))])
asinh = Formula(_asinh, lambda x: [1 / Sqrt()(x * x + 1)])
atanh = Formula(lambda x: (log1p(x) - log1p(-x)) / 2, lambda x: [1 / ((1 - x) * (1 + x))])
erfc = Formula(_erfc, lambda x: [Exp()(-(x * x)) * (-2 / math.sqrt(math.pi))])
logit = Formula(lambda x: Log()(x / (1 - x)), lambda x: [Where()((x < 0) | (x > 1), math.nan, 1 / abs(x * (1 - x)))])
entropy = Formula(lambda x: Where()(x < 0, -math.inf, Where()(x == 0, 0, -x * Log()(x))), lambda x: [-1 - Log()(x)])
xlogy, xlog1py = _times_logarithm(Log(), 0), _times_logarithm(log1p, -1)
binary_cross_entropy = Formula(
    _cross_entropy, lambda p, label: [(p - label) / Clip(min=1e-12)(p * (1 - p)), -logit.value(p)]
)
