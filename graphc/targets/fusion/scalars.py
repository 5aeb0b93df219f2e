"""Gives the C or CUDA expression for one element of an elementwise op, in the op's own element type.

For float32, only ops that round exactly are here, so they give the same bits as a fused kernel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from graphc.ir import DType, Op, bf16, boolean, f16, f32, f64, i8, i16, i32, i64, u8, u16, u32, u64
from graphc.ops import elementwise as ops
from graphc.ops.activations import Clip, IsPositive, Relu, Tanh
from graphc.targets.fusion.rendering import literal

_SIGNED = {i8: "char", i16: "short", i32: "int", i64: "long long"}
_UNSIGNED = {boolean: "char", u8: "char", u16: "short", u32: "int", u64: "long long"}
C_TYPES: dict[DType, str] = {
    f32: "float",
    f64: "double",
    **{dtype: f"signed {name}" for dtype, name in _SIGNED.items()},
    **{dtype: f"unsigned {name}" for dtype, name in _UNSIGNED.items()},
}
# These have no C type. Their bits are converted to a float and back by the functions `from_f16`, `to_f16` and so on.
AS_FLOATS = (f16, bf16)
Formulas = dict[type[Op], str]

OF_ANY_TYPE: Formulas = {
    ops.Less: "{0} < {1}",
    ops.LessEqual: "{0} <= {1}",
    ops.Equal: "{0} == {1}",
    ops.And: "{0} & {1}",
    ops.Or: "{0} | {1}",
    ops.Not: "!{0}",
    ops.Where: "{0} ? {1} : {2}",
    ops.Maximum: "{0} < {1} || {1} != {1} ? {1} : {0}",
    ops.Minimum: "{0} > {1} || {1} != {1} ? {1} : {0}",
    IsPositive: "{0} > 0",
    Relu: "{0} < 0 ? 0 : {0}",
}
# A float32 goes through these functions of doubles with no second rounding, and C compilers know that.
OF_FLOATS: Formulas = {
    ops.Neg: "-{0}",
    ops.Abs: "absolute_f64({0})",
    ops.Add: "{0} + {1}",
    ops.Sub: "{0} - {1}",
    ops.Mul: "{0} * {1}",
    ops.Div: "{0} / {1}",
    ops.Sqrt: "square_root_f64({0})",
    ops.Floor: "floor_f64({0})",
    ops.Ceil: "ceiling_f64({0})",
    ops.Fmod: "remainder_f64({0}, {1})",
    ops.Reciprocal: "1 / {0}",
    ops.Sign: "{0} != {0} ? {0} : ({0} > 0) - ({0} < 0)",
}
OF_DOUBLES: Formulas = {
    ops.Exp: "exponential_f64({0})",
    ops.Log: "logarithm_f64({0})",
    ops.Sin: "sine_f64({0})",
    ops.Cos: "cosine_f64({0})",
    ops.Pow: "power_f64({0}, {1})",
    Tanh: "hyperbolic_tangent_f64({0})",
}
# WORD is an unsigned type, in which integers wrap around.
OF_INTEGERS: Formulas = {
    ops.Neg: "-(WORD){0}",
    ops.Abs: "{0} < 0 ? -(WORD){0} : {0}",
    ops.Sign: "({0} > 0) - ({0} < 0)",
    ops.Add: "(WORD){0} + {1}",
    ops.Sub: "(WORD){0} - {1}",
    ops.Mul: "(WORD){0} * {1}",
    # The processor would stop at a divisor of 0, which `check-divisors` reports, and at the lowest number over -1.
    ops.Div: "{1} == 0 ? 0 : {1} < 0 && {1} == -1 ? -(WORD){0} : {0} / {1}",
    ops.Mod: "{1} == 0 || ({1} < 0 && {1} == -1) ? 0 : {0} % {1} + ({0} % {1} && ({0} < 0) != ({1} < 0) ? {1} : 0)",
}


def bits_type(dtype: DType) -> str:
    """Return the unsigned C type of the element's size, in which a kernel moves elements without computing on them."""
    return C_TYPES[{1: u8, 2: u16, 4: u32, 8: u64}[dtype.numpy.itemsize]]


def stored_type(dtype: DType) -> str:
    """Return the C type in which a formula reads or gives an element."""
    return C_TYPES.get(dtype) or bits_type(dtype)


def typed_literal(value: float, dtype: DType) -> str:
    """Return the C expression for the number as an element of this type, which must be one of `C_TYPES`.

    A float is rounded to the nearest. For an integer type the fraction is cut off, and the number wraps around.
    """
    if not dtype.is_float:
        return f"({C_TYPES[dtype]}){int(value) % 2**64}ull"
    exact = float(value).hex() if math.isfinite(value) else literal(value)
    return f"({C_TYPES[dtype]}){exact}"


def typed_formula(op: Op, operands: Sequence[DType]) -> str | None:
    """Return the expression in `{0}`, `{1}` and so on for operands of these types, or None if there is none."""
    dtype = operands[-1]
    if isinstance(op, ops.Cast):
        return _cast(dtype, op.dtype)
    if any(each not in C_TYPES for each in operands):
        return None
    if isinstance(op, Clip):
        low, high = typed_literal(op.min, dtype), typed_literal(op.max, dtype)
        return f"({{0}} < {low} ? {low} : {{0}}) > {high} ? {high} : {{0}} < {low} ? {low} : {{0}}"
    own = OF_FLOATS | OF_DOUBLES if dtype is f64 else OF_FLOATS if dtype.is_float else OF_INTEGERS
    formula = (OF_ANY_TYPE | own).get(type(op))
    return formula and formula.replace("WORD", C_TYPES[u64 if dtype.numpy.itemsize == 8 else u32])


def _cast(source: DType, target: DType) -> str:
    """Return the formula for a cast, whose last conversion is left to the assignment.

    A float reaches a narrow integer through a wide one, so that it wraps around as in NumPy.
    """
    x = f"from_{source}({{0}})" if source in AS_FLOATS else "{0}"
    if target is boolean:
        return f"{x} != 0"
    if target in AS_FLOATS:
        return f"to_{target}({x})"
    return f"({C_TYPES[i64]}){x}" if source.is_float and target in (i8, i16, u8, u16, u32) else x
