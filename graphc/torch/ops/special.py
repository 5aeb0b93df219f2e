"""Converts special functions, such as `lgamma`, `erfinv` and Bessel functions. They are computed in float64."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from numpy.polynomial import Polynomial

from graphc.ir import Value, f32, f64
from graphc.ops.activations import Clip
from graphc.ops.elementwise import Cos, Erf, Exp, Floor, Log, Sign, Sin, Sqrt, Where
from graphc.ops.quantization import rounded
from graphc.torch.ops import formulas
from graphc.torch.ops.formulas import Formula
from graphc.torch.table import CallSite, converts

SHIFT = 10  # a recurrence moves an argument up by this much, to where an asymptotic series is exact
BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B2, B4, ...
ROOT_OF_PI, ROOT_OF_2 = math.sqrt(math.pi), math.sqrt(2)


def _polynomial(x: Value, coefficients: list[float]) -> Value:
    """Evaluate a polynomial at `x` by Horner's rule. The constant term is the first coefficient."""
    y = x.emitter.full(x.type, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        y = y * x + coefficient
    return y


def _offset_from_whole(x: Value) -> Value:
    """Return pi times the distance from the nearest whole number, where sines keep their digits."""
    return (x - rounded(x)) * math.pi


def _log_gamma(x: Value) -> Value:
    """Return `log(abs(gamma(x)))` by Stirling's series, with Euler's reflection for a negative argument."""
    z = Where()(x < 0, 1 - x, x)
    shifted, small = z + SHIFT, Clip(max=1e20)(z)
    series = _polynomial(1 / (shifted * shifted), [b / (2 * k * (2 * k - 1)) for k, b in enumerate(BERNOULLI, 1)])
    y = (shifted - 0.5) * Log()(shifted) - shifted + math.log(2 * math.pi) / 2 + series / shifted
    y -= Log()(math.prod((small + k for k in range(1, SHIFT)), start=small))
    y = Where()(x < 0, Log()(math.pi / abs(Sin()(_offset_from_whole(x)))) - y, y)
    return Where()(abs(x) == math.inf, math.inf, Where()((x == 1) | (x == 2), 0, y))


def _polygamma(order: int, x: Value) -> Value:
    """Return the logarithm of the gamma function, differentiated `order + 1` times."""
    z = Where()(x < 0, 1 - x, x)
    inverse, factorial = 1 / (z + SHIFT), math.factorial
    terms = [b * factorial(2 * k + order - 1) / factorial(2 * k) for k, b in enumerate(BERNOULLI, 1)]
    tail = inverse**order * inverse * (factorial(order) / 2 + inverse * _polynomial(inverse * inverse, terms))
    tail += inverse**order * factorial(order - 1) if order else Log()(inverse)
    y = sum(((1 / (z + k)) ** (order + 1) * factorial(order) for k in range(SHIFT)), tail) * (-1) ** (order + 1)
    of_cotangent = Polynomial([0, 1])
    for _ in range(order):
        of_cotangent = -Polynomial([1, 0, 1]) * of_cotangent.deriv()
    angle = _offset_from_whole(x)
    reflection = _polynomial(Cos()(angle) / Sin()(angle), [*map(float, of_cotangent.coef.real)]) * math.pi ** (
        order + 1
    )
    reflected = Where()(angle == 0, math.inf if order % 2 else math.nan, y * (-1) ** order - reflection)
    return Where()(x < 0, reflected, y)


def _scaled_erfc(x: Value) -> Value:
    """Return `exp(x * x) * erfc(x)`, also where the factors overflow and vanish."""
    far = Clip(min=20.0)(x)
    series = _polynomial(-0.5 / (far * far), [1.0, 1, 3, 15, 105, 945, 10395]) / (far * ROOT_OF_PI)
    near = Clip(max=20.0)(x)
    return Where()(x > 20, series, Exp()(near * near) * formulas.erfc(near))


def _inverse_erfc(q: Value) -> Value:
    """Return the inverse of `erfc`, for `q` from 0 to 1.

    It uses Newton's method on the logarithm of `erfc`, which is concave, so the method converges from any start.
    """
    target = Log()(q)
    x = Sqrt()(-target)
    for _ in range(6):
        scaled = _scaled_erfc(x)
        x += (Log()(scaled) - x * x - target) * scaled * (ROOT_OF_PI / 2)
    return Where()(q == 0, math.inf, x)


def _inverse_erf(y: Value) -> Value:
    x = Where()(abs(y) < 1e-4, y * (ROOT_OF_PI / 2), Sign()(y) * _inverse_erfc(1 - abs(y)))
    return Where()(abs(y) < 0.5, x - (Erf()(x) - y) * Exp()(x * x) * (ROOT_OF_PI / 2), x)


def _normal_quantile(p: Value) -> Value:
    return Sign()(p - 0.5) * ROOT_OF_2 * _inverse_erfc(2 * Where()(p > 0.5, 1 - p, p))


def _log_normal_cdf(x: Value) -> Value:
    t = x / ROOT_OF_2
    return Where()(x < -1, Log()(_scaled_erfc(-t) / 2) - t * t, formulas.log1p(formulas.erfc(t) / -2))


def _scaled_bessel(order: int, x: Value) -> Value:
    """Return the modified Bessel function of order 0 or 1, times `exp(-abs(x))`.

    It uses the power series up to 20, and Hankel's expansion beyond.
    """
    near, far = Clip(-20.0, 20.0)(x), Clip(min=20.0)(abs(x))
    powers = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(40)]
    series = _polynomial(near * near / 4, powers) * Exp()(-abs(near)) * (near / 2 if order else 1)
    steps = [((2 * k - 1) ** 2 - 4 * order) / (8 * k) for k in range(1, 14)]
    hankel = _polynomial(1 / far, [1.0, *np.cumprod(steps).tolist()]) / Sqrt()(2 * math.pi * far)
    return Where()(abs(x) > 20, hankel * Sign()(x) if order else hankel, series)


def _scaled_slope_of_i1(x: Value) -> Value:
    """Return the derivative of the modified Bessel function of order 1, times `exp(-abs(x))`."""
    return _scaled_bessel(0, x) - Where()(x == 0, 0.5, _scaled_bessel(1, x) / Where()(x == 0, 1, x))


def _with_slope(value: Callable[[Value], Value], slope: Callable[[Value, Value], Value]) -> Formula:
    """Return the formula of a function whose derivative is `slope(x, y)`, where `y` is its value.

    `y` has that derivative too, so the formula can be differentiated twice.
    """
    once = Formula(value, lambda x: [slope(x, value(x))])
    return Formula(value, lambda x: [slope(x, once(x))])


def polygamma(order: int) -> Formula:
    """Return the formula of the polygamma function of this order, which can be differentiated twice."""
    following = Formula(lambda x: _polygamma(order + 1, x), lambda x: [_polygamma(order + 2, x)])
    return Formula(lambda x: _polygamma(order, x), lambda x: [following(x)])


FUNCTIONS: dict[str, Formula] = {
    "lgamma": Formula(_log_gamma, lambda x: [polygamma(0)(x)]),
    "digamma": polygamma(0),
    "erfinv": _with_slope(_inverse_erf, lambda x, y: Exp()(y * y) * (ROOT_OF_PI / 2)),
    "special_ndtri": _with_slope(_normal_quantile, lambda x, y: Exp()(y * y / 2) * (ROOT_OF_PI * ROOT_OF_2)),
    "special_erfcx": _with_slope(_scaled_erfc, lambda x, y: 2 * x * y - 2 / ROOT_OF_PI),
    "special_log_ndtr": Formula(_log_normal_cdf, lambda x: [ROOT_OF_2 / ROOT_OF_PI / _scaled_erfc(-x / ROOT_OF_2)]),
    "i0 special_modified_bessel_i0": Formula(
        lambda x: _scaled_bessel(0, x) * Exp()(abs(x)), lambda x: [_scaled_bessel(1, x) * Exp()(abs(x))]
    ),
    "special_i1 special_modified_bessel_i1": Formula(
        lambda x: _scaled_bessel(1, x) * Exp()(abs(x)), lambda x: [_scaled_slope_of_i1(x) * Exp()(abs(x))]
    ),
    "special_i0e": _with_slope(lambda x: _scaled_bessel(0, x), lambda x, y: _scaled_bessel(1, x) - Sign()(x) * y),
    "special_i1e": _with_slope(lambda x: _scaled_bessel(1, x), lambda x, y: _scaled_slope_of_i1(x) - Sign()(x) * y),
}


def _enter(names: str, function: Formula) -> None:
    converts(names)(lambda c, x: function(x.astype(f64)))


for _names, _function in FUNCTIONS.items():
    _enter(_names, _function)
converts("polygamma")(lambda c, order, x: polygamma(order)(x.astype(f64)))
converts("ldexp.Tensor")(lambda c, x, exponent: x.astype(f64) * 2 ** exponent.astype(f64))


@converts("frexp.Tensor")
def mantissa_and_exponent(c: CallSite, x: Value) -> tuple[Value, Value]:
    x = x.astype(f64)
    size = Where()((x != 0) & (abs(x) < math.inf), abs(x), 0.5)
    guess = Clip(max=1023.0)(Floor()(formulas.logarithm(size, 2)))
    exponent = guess + (size >= 2**guess).astype(f64) + (size >= 2 ** (guess + 1)).astype(f64)
    half = Floor()(exponent / 2)  # the whole power may overflow
    return x * 2**-half * 2 ** (half - exponent), exponent


@converts("round.decimals")
def round_to_decimals(c: CallSite, x: Value, decimals: int) -> Value:
    x, unit = x.astype(x.dtype if x.dtype is f64 else f32), 10.0 ** abs(decimals)
    return rounded(x * unit) / unit if decimals >= 0 else rounded(x / unit) * unit
