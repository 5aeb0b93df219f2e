"""Converts arithmetic, comparisons, activations and matrix products."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from graphc.frontend.library import functions
from graphc.ir import Value, boolean, i32, i64, product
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
from graphc.ops.elementwise import (
    Ceil,
    Cos,
    Div,
    Erf,
    Exp,
    Floor,
    Fmod,
    Log,
    Maximum,
    Minimum,
    Mul,
    Sign,
    Sin,
    Sqrt,
    Where,
)
from graphc.ops.gradient_marks import StopGradient
from graphc.ops.indexing import Gather
from graphc.ops.matmul import Gemm
from graphc.ops.quantization import rounded
from graphc.torch.ops import formulas
from graphc.torch.table import CallSite, converts


def _number(c: CallSite, x: Any) -> Value:
    """Return an operand in the result's type, or in int32 if that is bool, since PyTorch adds and multiplies bools."""
    return c.cast(x, i32 if c.dtype is boolean else c.dtype)


OF_ONE: dict[str, Callable[[Value], Value]] = {
    "abs": abs,
    "cos": Cos(),
    "erf": Erf(),
    "exp": Exp(),
    "hardsigmoid": HardSigmoid(),
    "log": Log(),
    "log_sigmoid": lambda x: -Softplus()(-x),
    "neg": operator.neg,
    "reciprocal": lambda x: 1 / x,
    "relu": Relu(),
    "relu6": functions.relu6,
    "sigmoid": Sigmoid(),
    "sign sgn": lambda x: Where()(x == x, Sign()(x), 0) if x.dtype.is_float else Sign()(x),
    "sin": Sin(),
    "sqrt": Sqrt(),
    "square": functions.square,
    "tanh": Tanh(),
}
# These take several ops. For 16-bit floats, those are computed in float32 and the result is rounded once.
FORMULAS_OF_ONE: dict[str, Callable[[Value], Value]] = {
    "acos": formulas.acos,
    "acosh": formulas.acosh,
    "angle": lambda x: Where()(x < 0, math.pi, Where()(x == x, 0, StopGradient()(x))),
    "asin": formulas.asin,
    "asinh": formulas.asinh,
    "atan": formulas.atan,
    "atanh": formulas.atanh,
    "cosh": formulas.cosh,
    "erfc": formulas.erfc,
    "exp2": lambda x: 2**x,
    "expm1": formulas.expm1,
    "hardswish": functions.hard_swish,
    "log10": lambda x: formulas.logarithm(x, 10),
    "log1p": formulas.log1p,
    "log2": lambda x: formulas.logarithm(x, 2),
    "mish": lambda x: x * Tanh()(Softplus()(x)),
    "rsqrt": functions.rsqrt,
    "silu": functions.silu,
    "sinh": formulas.sinh,
    "special_entr": formulas.entropy,
    "tan": lambda x: Sin()(x) / Cos()(x),
}
FORMULAS_OF_TWO: dict[str, Callable[[Value, Value], Value]] = {
    "atan2": formulas.atan2,
    "copysign.Tensor copysign.Scalar": formulas.copysign,
    "hypot": formulas.hypot,
    "special_xlog1py special_xlog1py.self_scalar special_xlog1py.other_scalar": formulas.xlog1py,
    "xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other": formulas.xlogy,
}
ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "ceil": Ceil(),
    "floor": Floor(),
    "round": rounded,
    "trunc": formulas.truncated,
}
OF_TWO: dict[str, Callable[[Value, Value], Value]] = {
    "fmod.Tensor fmod.Scalar": Fmod(),
    "fmax": lambda a, b: Where()((a >= b) | (b != b), a, b),
    "fmin": lambda a, b: Where()((a <= b) | (b != b), a, b),
    "maximum max.other": Maximum(),
    "minimum min.other": Minimum(),
    "pow.Tensor_Tensor pow.Scalar pow.Tensor": operator.pow,
    "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": operator.mod,
}
LOGIC: dict[str, Callable[[Value, Value], Value]] = {"and": operator.and_, "or": operator.or_, "xor": operator.ne}


def _bits(x: Value, worth: Value) -> Value:
    """Return an integer's bits along a new last axis. `worth` holds each one's value, which is negative for a sign."""
    low = formulas.floor_quotient(x[..., None], worth[:-1]) % 2 == 1
    return functions.concat([low, (x < 0 if x.dtype.numpy.kind == "i" else x >= worth[-1])[..., None]], -1)


def _enter_tables() -> None:
    """Enter a converter for each function in the tables above, and for the comparisons."""

    def of_one(function: Callable[[Value], Value]) -> Callable[..., Value]:
        return lambda c, x: function(_number(c, x))

    def rounding(function: Callable[[Value], Value]) -> Callable[..., Value]:
        return lambda c, x: function(x) if x.dtype.is_float else x

    def of_two(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
        return lambda c, a, b: function(_number(c, a), _number(c, b))

    def formula_of_one(function: Callable[[Value], Value]) -> Callable[..., Value]:
        return lambda c, x: function(c.wide(x))

    def formula_of_two(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
        return lambda c, a, b: function(c.wide(a), c.wide(b))

    def comparison(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
        return lambda c, a, b: function(*(x.astype(i32) if x.dtype is boolean else x for x in c.promoted(a, b)))

    def logical(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
        return lambda c, a, b: function(c.cast(a, boolean), c.cast(b, boolean))

    def bitwise(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
        def convert(c: CallSite, a: Any, b: Any) -> Value:
            a, b = c.cast(a), c.cast(b)
            if c.dtype is boolean:
                return function(a, b)
            worth = c.b.constant(np.left_shift(1, np.arange(8 * c.dtype.numpy.itemsize)).astype(c.dtype.numpy), c.dtype)
            return Where()(function(_bits(a, worth), _bits(b, worth)), worth, 0).sum(-1)

        return convert

    for names, unary in OF_ONE.items():
        converts(names)(of_one(unary))
    for names, unary in ROUNDINGS.items():
        converts(names)(rounding(unary))
    for names, binary in OF_TWO.items():
        converts(names)(of_two(binary))
    for names, unary in FORMULAS_OF_ONE.items():
        converts(names)(formula_of_one(unary))
    for names, binary in FORMULAS_OF_TWO.items():
        converts(names)(formula_of_two(binary))
    for name in "eq", "ne", "lt", "le", "gt", "ge":
        converts(f"{name}.Tensor {name}.Scalar")(comparison(getattr(operator, name)))
    for name, binary in LOGIC.items():
        converts(f"logical_{name}")(logical(binary))
        converts(f"bitwise_{name}.Tensor bitwise_{name}.Scalar __{name}__.Tensor __{name}__.Scalar")(bitwise(binary))


_enter_tables()


def _scaled(x: Value, factor: Any) -> Value:
    """Return `x` times a number, which is not rounded to 16 bits first."""
    wide = x.dtype.accumulator if x.dtype.is_float else x.dtype
    return x if factor == 1 else (x.astype(wide) * factor).astype(x.dtype)


@converts("add.Tensor add.Scalar")
def add(c: CallSite, a: Any, b: Any, alpha: Any) -> Value:
    return _number(c, a) + _scaled(_number(c, b), alpha)


@converts("sub.Tensor sub.Scalar")
def sub(c: CallSite, a: Any, b: Any, alpha: Any) -> Value:
    return c.cast(a) - _scaled(c.cast(b), alpha)


@converts("rsub.Tensor rsub.Scalar")
def rsub(c: CallSite, a: Any, b: Any, alpha: Any) -> Value:
    return sub(c, b, a, alpha)


def _factors(c: CallSite, a: Any, b: Any) -> tuple[Value, Value]:
    """Return the operands of a product or a quotient in one type. They stay in 16 bits if that rounds neither."""

    def fits(x: Any) -> bool:
        if isinstance(x, Value):
            return x.rank > 0 or x.dtype is c.dtype
        return c.dtype.holds(x)

    if not c.dtype.is_float or (fits(a) and fits(b)):
        return _number(c, a), _number(c, b)
    return c.wide(a), c.wide(b)


converts("mul.Tensor mul.Scalar")(lambda c, a, b: Mul()(*_factors(c, a, b)))
converts("div.Tensor div.Scalar")(lambda c, a, b: Div()(*_factors(c, a, b)))


@converts("div.Tensor_mode div.Scalar_mode")
def rounded_div(c: CallSite, a: Any, b: Any, mode: str | None) -> Value:
    """Divide, and round the quotient as `mode` says: "floor", "trunc", or None for no rounding."""
    if mode == "floor":
        return formulas.floor_quotient(c.wide(a), c.wide(b))
    quotient = Div()(*_factors(c, a, b))
    return formulas.truncated(quotient) if mode and c.dtype.is_float else quotient


@converts("floor_divide floor_divide.Scalar floor_divide.Tensor")
def floor_divide(c: CallSite, a: Any, b: Any) -> Value:
    return rounded_div(c, a, b, "floor")


@converts("pow.Tensor_Scalar")
def power(c: CallSite, x: Value, exponent: Any) -> Value:
    """Raise `x` to a number. As in PyTorch, a power of 0.5 or -0.5 is a square root, which differs at -0.0 and -inf."""
    if isinstance(exponent, float) and abs(exponent) == 0.5:
        return Sqrt()(c.cast(x)) if exponent > 0 else functions.rsqrt(c.wide(x))
    return _number(c, x) ** _number(c, exponent)


@converts("logit")
def logit(c: CallSite, x: Value, eps: float | None) -> Value:
    return formulas.logit(c.wide(x) if eps is None or eps < 0 else Clip(eps, 1 - eps)(c.wide(x)))


@converts("binary_cross_entropy")
def binary_cross_entropy(c: CallSite, p: Value, label: Value, weight: Value | None, reduction: int) -> Value:
    """Return the binary cross-entropy of probabilities. `reduction` is 0 for none, 1 for the mean and 2 for the sum."""
    losses = formulas.binary_cross_entropy(c.wide(p), c.wide(label))
    losses = losses if weight is None else losses * c.wide(weight)
    return losses.mean() if reduction == 1 else losses.sum() if reduction == 2 else losses


@converts("logical_not")
def logical_not(c: CallSite, x: Value) -> Value:
    return ~x.astype(boolean)


@converts("bitwise_not")
def bitwise_not(c: CallSite, x: Value) -> Value:
    return ~x if x.dtype is boolean else c.cast(-1) - x


def _enter_shift(names: str, is_left: bool) -> None:
    """Enter the converter of a bitwise shift to the left or to the right, for the ops with these names."""

    @converts(names)
    def shifted(c: CallSite, x: Any, count: Any) -> Value:
        """Shift the bits of `x`. A count that is negative, or at least the type's width, shifts all bits out."""
        wide, places, bits = c.cast(x).astype(i64), c.cast(count).astype(i64), 8 * c.dtype.numpy.itemsize
        is_inside = (places >= 0) & (places < (bits if is_left else min(bits, 63)))
        factor = Gather(0)(c.b.constant(np.left_shift(1, np.arange(64)), i64), Where()(is_inside, places, 0))
        if is_left:
            return Where()(is_inside, wide * factor, 0)
        return Where()(is_inside, formulas.floor_quotient(wide, factor), -(wide < 0).astype(i64))


for _side, _short in ("left", "l"), ("right", "r"):
    _overloads = (f"bitwise_{_side}_shift.{each}" for each in ("Tensor", "Tensor_Scalar", "Scalar_Tensor"))
    _enter_shift(f"{' '.join(_overloads)} __{_short}shift__.Tensor __{_short}shift__.Scalar", _side == "left")
converts("signbit")(lambda c, x: formulas.is_negative(x) if x.dtype.is_float else x.astype(i64) < 0)


@converts("isnan")
def is_nan(c: CallSite, x: Value) -> Value:
    return x != x


@converts("isinf")
def is_infinite(c: CallSite, x: Value) -> Value:
    return abs(x) == math.inf if x.dtype.is_float else x != x


@converts("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def where(c: CallSite, condition: Value, a: Any, b: Any) -> Value:
    return Where()(condition.astype(boolean), c.cast(a), c.cast(b))


@converts("masked_fill.Scalar masked_fill.Tensor")
def masked_fill(c: CallSite, x: Value, mask: Value, value: Any) -> Value:
    return where(c, mask, value, x)


def _bounded(x: Value, bound: Value, is_within: Value, is_beyond: Value) -> Value:
    """Return `x` where `is_within`, and `bound` where `is_beyond`.

    Where neither holds, `x` or the bound is NaN. The result is then NaN, and passes no gradient.
    """
    return Where()(is_within, x, Where()(is_beyond, bound, StopGradient()(x + bound)) if x.dtype.is_float else bound)


@converts("clamp clamp.Tensor clip clip.Tensor")
def clamp(c: CallSite, x: Value, low: Any, high: Any) -> Value:
    x = c.cast(x)
    if c.dtype.is_float and all(isinstance(bound, int | float | None) for bound in (low, high)):
        bounds = -math.inf if low is None else float(low), math.inf if high is None else float(high)
        if bounds[0] <= bounds[1]:
            return Clip(*bounds)(x)
    low, high = (None if bound is None else c.cast(bound) for bound in (low, high))
    if low is not None and high is not None and c.dtype.is_float:
        low = Where()(low < high, low, StopGradient()(low))  # PyTorch gives it no gradient otherwise
    x = x if low is None else _bounded(x, low, x >= low, x < low)
    return x if high is None else _bounded(x, high, x <= high, x > high)


converts("clamp_min clamp_min.Tensor")(lambda c, x, low: clamp(c, x, low, None))
converts("clamp_max clamp_max.Tensor")(lambda c, x, high: clamp(c, x, None, high))
converts("hardtanh")(lambda c, x, low, high: HardTanh(float(low), float(high))(x))
converts("leaky_relu")(lambda c, x, slope: LeakyRelu(float(slope))(x))
converts("gelu")(lambda c, x, approximate: Gelu(approximate)(x))


@converts("softplus")
def softplus(c: CallSite, x: Value, beta: float, threshold: float) -> Value:
    x = c.wide(x)
    return Where()(x * beta > threshold, x, Softplus()(_scaled(x, beta)) / beta)


@converts("elu")
def elu(c: CallSite, x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    inner = x if input_scale == 1 else Where()(x > 0, x, x * input_scale)
    return _scaled(Elu(float(alpha))(inner), scale)


@converts("prelu")
def prelu(c: CallSite, x: Value, slope: Value) -> Value:
    return PRelu()(x, slope.reshape(()) if slope.type.size == 1 else slope.along(1, x.rank))


@converts("softmax.int _softmax")
def softmax(c: CallSite, x: Value, axis: int) -> Value:
    return functions.softmax(c.cast(x).reshape(x.shape or (1,)), axis).reshape(x.shape)


@converts("log_softmax.int _log_softmax")
def log_softmax(c: CallSite, x: Value, axis: int) -> Value:
    return functions.log_softmax(c.cast(x).reshape(x.shape or (1,)), axis).reshape(x.shape)


@converts("bilinear")
def bilinear(c: CallSite, a: Value, b: Value, weight: Value, bias: Value | None) -> Value:
    halfway = linear(c, b, weight.reshape(-1, weight.shape[2]), None).reshape(*b.shape[:-1], *weight.shape[:2])
    y = (halfway * a[..., None, :]).sum(-1)
    return y if bias is None else y + bias


converts("matmul mm bmm mv dot")(lambda c, a, b: a @ b)


@converts("addmm addmv baddbmm addbmm")
def add_product(c: CallSite, start: Value, a: Value, b: Value, beta: float, alpha: float) -> Value:
    """Return `beta * start + alpha * (a @ b)`, with the products summed over the batch for `addbmm`.

    If `beta` is 0, `start` is not read.
    """
    y = _scaled(a @ b if a.rank <= len(c.shape) + (b.rank == 1) else (a @ b).sum(0), alpha)
    return y + _scaled(start, beta) if beta else y


@converts("linear")
def linear(c: CallSite, x: Value, weight: Value, bias: Value | None) -> Value:
    if weight.rank != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return x @ weight.transpose() if bias is None else x @ weight.transpose() + bias
    rows = x.reshape(product(x.shape[:-1]), x.shape[-1])
    return Gemm(trans_b=True)(rows, weight, *([] if bias is None else [bias])).reshape(*x.shape[:-1], weight.shape[0])
