"""Converters for arithmetic, activations, reductions and products."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from graphc.errors import require
from graphc.frontend.library import functions, norms, selecting
from graphc.frontend.library.functions import Axes
from graphc.ir import Value, boolean, f16, f32, f64, i32, product
from graphc.ir.types import normalize_axes
from graphc.ops.activations import (
    Clip,
    Elu,
    Gelu,
    HardSigmoid,
    HardTanh,
    LeakyRelu,
    PRelu,
    Relu,
    Sigmoid,
    Softplus,
    Tanh,
)
from graphc.ops.elementwise import Ceil, Cos, Div, Erf, Exp, Floor, Fmod, Log, Maximum, Minimum, Sign, Sin, Sqrt, Where
from graphc.ops.gradient_marks import StopGradient
from graphc.ops.matmul import Gemm
from graphc.torch.table import Call, converts


def _number(c: Call, x: Any) -> Value:
    """In the result's type. PyTorch also adds and multiplies bools."""
    return c.cast(x, i32 if c.dtype is boolean else c.dtype)


def _truncated(x: Value) -> Value:
    return Where()(x < 0, Ceil()(x), Floor()(x))


def _log1p(x: Value) -> Value:
    """Near 0, 1 + x has lost the digits that the series keeps."""
    is_small = abs(x) < (1e-4 if x.dtype is f64 else 0.03)
    small = Where()(is_small, x, 0)
    return Where()(is_small, small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4))), Log()(1 + x))


def _expm1(x: Value) -> Value:
    return Where()(abs(x) < 1, Tanh()(x / 2) * (Exp()(Clip(max=1.0)(x)) + 1), Exp()(x) - 1)


def _atan(x: Value) -> Value:
    """A rough angle, which Newton's method makes exact. Its last step has the right slope too."""
    bounded = StopGradient()(Clip(-1e18, 1e18)(x))
    angle = bounded / (abs(bounded) + 1) * (math.pi / 2)
    for each in (bounded, bounded, Clip(-1e18, 1e18)(x)):
        angle += (each * Cos()(angle) - Sin()(angle)) / (Cos()(angle) + each * Sin()(angle))
    return angle


def _asinh(x: Value) -> Value:
    sign = Where()(x < 0, -1, x.emitter.constant(1, x.dtype))
    return sign * _log1p(x * sign + x * (x / (1 + _hypot(x, abs(sign)))))


def _hypot(a: Value, b: Value) -> Value:
    """Scaled, so that no square overflows or vanishes."""
    largest = 1e4 if a.dtype is f16 else 1e30
    scale = StopGradient()(Clip(1 / largest, largest)(Maximum()(abs(a), abs(b))))
    return scale * Sqrt()(functions.square(a / scale) + functions.square(b / scale))


def _erfc(x: Value) -> Value:
    """In the tail 1 - erf(x) has lost its digits, and a continued fraction converges quickly."""
    start = 3.5 if x.dtype is f64 else 1.5
    fraction = tail = Clip(min=start)(x)
    for term in range(20, 0, -1):
        fraction = tail + (term / 2) / fraction
    return Where()(x > start, Exp()(-(tail * tail)) / (fraction * math.sqrt(math.pi)), 1 - Erf()(x))


OF_ONE: dict[str, Callable[[Value], Value]] = {
    "abs": abs,
    "acos": lambda x: 2 * _atan(Sqrt()((1 - x) / (1 + x))),
    "acosh": lambda x: _log1p(x - 1 + Sqrt()(x - 1) * Sqrt()(x + 1)),
    "asin": lambda x: 2 * _atan(x / (1 + Sqrt()((1 - x) * (1 + x)))),
    "asinh": _asinh,
    "atan": _atan,
    "atanh": lambda x: (_log1p(x) - _log1p(-x)) / 2,
    "cos": Cos(),
    "cosh": lambda x: (Exp()(x) + Exp()(-x)) / 2,
    "erf": Erf(),
    "erfc": _erfc,
    "exp": Exp(),
    "exp2": lambda x: Exp()(x * math.log(2)),
    "expm1": _expm1,
    "hardsigmoid": HardSigmoid(),
    "hardswish": functions.hard_swish,
    "log": Log(),
    "log10": lambda x: Log()(x) / math.log(10),
    "log1p": _log1p,
    "log2": lambda x: Log()(x) / math.log(2),
    "log_sigmoid": lambda x: -Softplus()(-x),
    "mish": lambda x: x * Tanh()(Softplus()(x)),
    "neg": operator.neg,
    "reciprocal": lambda x: 1 / x,
    "relu": Relu(),
    "relu6": functions.relu6,
    "rsqrt": functions.rsqrt,
    "sigmoid": Sigmoid(),
    "sign sgn": Sign(),
    "silu": functions.silu,
    "sin": Sin(),
    "sinh": lambda x: (_expm1(x) - _expm1(-x)) / 2,
    "sqrt": Sqrt(),
    "square": functions.square,
    "tan": lambda x: Sin()(x) / Cos()(x),
    "tanh": Tanh(),
}
ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "ceil": Ceil(),
    "floor": Floor(),
    "round": functions.rounded,
    "trunc": _truncated,
}
OF_TWO: dict[str, Callable[[Value, Value], Value]] = {
    "fmod.Tensor fmod.Scalar": Fmod(),
    "hypot": _hypot,
    "maximum max.other": Maximum(),
    "minimum min.other": Minimum(),
    "pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar pow.Tensor": operator.pow,
    "remainder.Tensor remainder.Scalar": operator.mod,
}
LOGIC: dict[str, Callable[[Value, Value], Value]] = {"and": operator.and_, "or": operator.or_, "xor": operator.ne}


def _enter_tables() -> None:
    def of_one(function: Callable[[Value], Value]) -> Callable[..., Value]:
        return lambda c, x: function(_number(c, x))

    def rounding(function: Callable[[Value], Value]) -> Callable[..., Value]:
        return lambda c, x: function(x) if x.dtype.is_float else x

    def of_two(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
        return lambda c, a, b: function(_number(c, a), _number(c, b))

    def comparison(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
        return lambda c, a, b: function(*(x.astype(i32) if x.dtype is boolean else x for x in c.promoted(a, b)))

    def logical(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
        return lambda c, a, b: function(c.cast(a, boolean), c.cast(b, boolean))

    def bitwise(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
        def convert(c: Call, a: Any, b: Any) -> Value:
            require(c.dtype is boolean, "graphc has it only for bools")
            return function(c.cast(a), c.cast(b))

        return convert

    for names, unary in OF_ONE.items():
        converts(names)(of_one(unary))
    for names, unary in ROUNDINGS.items():
        converts(names)(rounding(unary))
    for names, binary in OF_TWO.items():
        converts(names)(of_two(binary))
    for name in "eq", "ne", "lt", "le", "gt", "ge":
        converts(f"{name}.Tensor {name}.Scalar")(comparison(getattr(operator, name)))
    for name, binary in LOGIC.items():
        converts(f"logical_{name}")(logical(binary))
        converts(f"bitwise_{name}.Tensor bitwise_{name}.Scalar __{name}__.Tensor __{name}__.Scalar")(bitwise(binary))


_enter_tables()


def _scaled(x: Value, factor: Any) -> Value:
    return x if factor == 1 else x * factor


@converts("add.Tensor add.Scalar")
def add(c: Call, a: Any, b: Any, alpha: Any) -> Value:
    return _number(c, a) + _scaled(_number(c, b), alpha)


@converts("sub.Tensor sub.Scalar")
def sub(c: Call, a: Any, b: Any, alpha: Any) -> Value:
    return c.cast(a) - _scaled(c.cast(b), alpha)


@converts("rsub.Tensor rsub.Scalar")
def rsub(c: Call, a: Any, b: Any, alpha: Any) -> Value:
    return sub(c, b, a, alpha)


def _scales_f16(c: Call, b: Any) -> bool:
    """PyTorch keeps such a number in float32, since float16 may not hold it."""
    return c.dtype is f16 and not isinstance(b, Value)


@converts("mul.Tensor mul.Scalar")
def mul(c: Call, a: Any, b: Any) -> Value:
    return c.cast(a, f32) * c.cast(b, f32) if _scales_f16(c, b) else _number(c, a) * _number(c, b)


@converts("div.Tensor div.Scalar")
def div(c: Call, a: Any, b: Any) -> Value:
    dtype = f32 if _scales_f16(c, b) else c.dtype
    return c.cast(a, dtype) / c.cast(b, dtype)


@converts("div.Tensor_mode div.Scalar_mode")
def rounded_div(c: Call, a: Any, b: Any, mode: str | None) -> Value:
    a, b = c.cast(a), c.cast(b)
    if mode == "floor":
        whole = Div()(a - a % b, b)
        return functions.rounded(whole) if c.dtype.is_float else whole
    return _truncated(a / b) if mode and c.dtype.is_float else Div()(a, b)


@converts("floor_divide floor_divide.Scalar floor_divide.Tensor")
def floor_divide(c: Call, a: Any, b: Any) -> Value:
    return rounded_div(c, a, b, "floor")


@converts("atan2")
def atan2(c: Call, y: Value, x: Value) -> Value:
    """From the smaller over the larger, whose slope is finite."""
    y, x = c.cast(y), c.cast(x)
    is_below = (y < 0) | (1 / y < 0)  # as -0.0 is
    is_steep, half_turn = abs(y) > abs(x), Where()(is_below, -math.pi, c.cast(math.pi))
    larger = Where()(is_steep, y, x)
    angle = _atan(Where()(is_steep, x, y) / Where()(larger == 0, 1, larger))
    return Where()(is_steep, half_turn / 2 - angle, Where()(x < 0, angle + half_turn, angle))


@converts("logical_not")
def logical_not(c: Call, x: Value) -> Value:
    return ~x.astype(boolean)


@converts("bitwise_not")
def bitwise_not(c: Call, x: Value) -> Value:
    return ~x if x.dtype is boolean else c.cast(-1) - x


@converts("isnan")
def is_nan(c: Call, x: Value) -> Value:
    return x != x


@converts("isinf")
def is_infinite(c: Call, x: Value) -> Value:
    return abs(x) == math.inf if x.dtype.is_float else x != x


@converts("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def where(c: Call, condition: Value, a: Any, b: Any) -> Value:
    return Where()(condition.astype(boolean), c.cast(a), c.cast(b))


@converts("masked_fill.Scalar masked_fill.Tensor")
def masked_fill(c: Call, x: Value, mask: Value, value: Any) -> Value:
    return where(c, mask, value, x)


@converts("clamp clamp.Tensor clip clip.Tensor")
def clamp(c: Call, x: Value, low: Any, high: Any) -> Value:
    x = c.cast(x)
    if c.dtype.is_float and all(isinstance(bound, int | float | None) for bound in (low, high)):
        return Clip(-math.inf if low is None else float(low), math.inf if high is None else float(high))(x)
    x = x if low is None else Where()(x < c.cast(low), c.cast(low), x)
    return x if high is None else Where()(x > c.cast(high), c.cast(high), x)


converts("clamp_min clamp_min.Tensor")(lambda c, x, low: clamp(c, x, low, None))
converts("clamp_max clamp_max.Tensor")(lambda c, x, high: clamp(c, x, None, high))
converts("hardtanh")(lambda c, x, low, high: HardTanh(float(low), float(high))(x))
converts("leaky_relu")(lambda c, x, slope: LeakyRelu(float(slope))(x))
converts("gelu")(lambda c, x, approximate: Gelu(approximate)(x))
converts("softplus")(
    lambda c, x, beta, threshold: Where()(x * beta > threshold, x, Softplus()(_scaled(x, beta)) / beta)
)


@converts("elu")
def elu(c: Call, x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    inner = x if input_scale == 1 else Where()(x > 0, x, x * input_scale)
    return _scaled(Elu(float(alpha))(inner), scale)


@converts("prelu")
def prelu(c: Call, x: Value, slope: Value) -> Value:
    return PRelu()(x, slope.reshape(()) if slope.type.size == 1 else slope.along(1, x.rank))


@converts("softmax.int _softmax")
def softmax(c: Call, x: Value, axis: int) -> Value:
    return functions.softmax(c.cast(x), axis)


@converts("log_softmax.int _log_softmax")
def log_softmax(c: Call, x: Value, axis: int) -> Value:
    return functions.log_softmax(c.cast(x), axis)


def _axes(x: Value, axes: Axes) -> tuple[int, ...]:
    """For PyTorch an empty list means all, and a scalar has an axis 0."""
    return normalize_axes(None if axes == [] or not x.rank else axes, x.rank)


def _reduction(whole: str, along: str, reduce: Callable[[Value, tuple[int, ...]], Value]) -> None:
    """`reduce` may keep the axes or not."""
    converts(whole)(lambda c, x: reduce(c.cast(x), _axes(x, None)).reshape(c.shape))
    converts(along)(lambda c, x, axes: reduce(c.cast(x), _axes(x, axes)).reshape(c.shape))


_reduction("sum", "sum.dim_IntList", Value.sum)
_reduction("mean", "mean.dim", Value.mean)
_reduction("max", "amax", functions.reduce_max)
_reduction("min", "amin", functions.reduce_min)
_reduction("any", "any.dim any.dims", lambda x, axes: functions.reduce_max(x.astype(boolean), axes))
_reduction("all", "all.dim all.dims", lambda x, axes: functions.reduce_min(x.astype(boolean), axes))
_reduction("prod", "prod.dim_int", lambda x, axes: functools.reduce(functions.product_along, axes, x))
_reduction("", "logsumexp", norms.log_sum_exp)


@converts("var.correction")
def variance(c: Call, x: Value, axes: Axes, correction: float | None) -> Value:
    axes = _axes(x, axes)
    count = c.cast(product(x.shape[axis] for axis in axes), c.dtype.accumulator)
    factor = count / Clip(min=0.0)(count - (1 if correction is None else correction))
    return (functions.variance(x.astype(count.dtype), axes) * factor).reshape(c.shape)


converts("var_mean.correction")(
    lambda c, x, axes, correction: (variance(c, x, axes, correction), x.mean(_axes(x, axes)).reshape(c.shape))
)


@converts("linalg_vector_norm")
def vector_norm(c: Call, x: Value, order: float, axes: Axes) -> Value:
    x, axes = c.cast(x), _axes(x, axes)
    if order in (1, 2):
        y = norms.norm(x, axes, p=int(order))
    elif math.isinf(order):
        y = (functions.reduce_max if order > 0 else functions.reduce_min)(abs(x), axes)
    else:
        y = (abs(x) ** order).sum(axes) ** (1 / order) if order else (x != 0).sum(axes)
    return y.reshape(c.shape)


def _place_of_extreme(x: Value, axis: int, largest: bool) -> Value:
    x = x.astype(i32) if x.dtype.numpy.itemsize < 4 and not x.dtype.is_float else x
    return functions.argmax(x if largest else -x if x.dtype.is_float else -1 - x, axis, keepdims=True)


def _enter_extremes(name: str, largest: bool) -> None:
    @converts(f"arg{name}")
    def place(c: Call, x: Value, axis: int | None) -> Value:
        return _place_of_extreme(x.reshape(-1) if axis is None else x, axis or 0, largest).reshape(c.shape)

    @converts(f"{name}.dim")
    def value_and_place(c: Call, x: Value, axis: int) -> tuple[Value, Value]:
        """Of equal extremes, the first gets all of the gradient."""
        places = _place_of_extreme(x, axis, largest)
        return functions.gather_elements(x, places, axis).reshape(c.shape), places.reshape(c.shape)


_enter_extremes("max", largest=True)
_enter_extremes("min", largest=False)
converts("cumsum")(lambda c, x, axis: selecting.cumsum(c.cast(x), axis))


@converts("cumprod")
def running_product(c: Call, x: Value, axis: int) -> Value:
    """Each round doubles the number of factors."""
    x, reach = c.cast(x).swap_axes(axis, -1), 1
    while reach < x.shape[-1]:
        x, reach = x * functions.pad(x, [reach], [-reach], value=1), 2 * reach
    return x.swap_axes(axis, -1)


@converts("cdist")
def distances(c: Call, a: Value, b: Value, order: float) -> Value:
    return vector_norm(c, a[..., None, :] - b[..., None, :, :], order, -1)


@converts("bilinear")
def bilinear(c: Call, a: Value, b: Value, weight: Value, bias: Value | None) -> Value:
    halfway = linear(c, b, weight.reshape(-1, weight.shape[2]), None).reshape(*b.shape[:-1], *weight.shape[:2])
    y = (halfway * a[..., None, :]).sum(-1)
    return y if bias is None else y + bias


converts("topk")(lambda c, x, k, axis, largest: selecting.top_k(x, k, axis, largest))
converts("sort")(lambda c, x, axis, descending: selecting.top_k(x, x.shape[axis], axis, descending))
converts("sort.stable")(lambda c, x, stable, axis, descending: selecting.top_k(x, x.shape[axis], axis, descending))
converts("matmul mm bmm mv dot")(lambda c, a, b: a @ b)


@converts("addmm baddbmm")
def add_product(c: Call, start: Value, a: Value, b: Value, beta: float, alpha: float) -> Value:
    y = _scaled(a @ b, alpha)
    return y + _scaled(start, beta) if beta else y


@converts("linear")
def linear(c: Call, x: Value, weight: Value, bias: Value | None) -> Value:
    if weight.rank != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return x @ weight.transpose() if bias is None else x @ weight.transpose() + bias
    rows = x.reshape(product(x.shape[:-1]), x.shape[-1])
    return Gemm(trans_b=True)(rows, weight, *([] if bias is None else [bias])).reshape(*x.shape[:-1], weight.shape[0])
