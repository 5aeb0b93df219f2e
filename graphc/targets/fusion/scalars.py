"""The C expression for one element of an elementwise op, in the op's own element type.

Only ops that round exactly are here, so they give the bits of any other kernel.
"""

from __future__ import annotations

from collections.abc import Sequence

from graphc.ir import DType, Op, boolean, f32, f64, i8, i16, i32, i64, u8, u16, u32, u64
from graphc.ops import elementwise as ops
from graphc.ops.activations import IsPositive, Relu

_SIGNED = {i8: "char", i16: "short", i32: "int", i64: "long long"}
_UNSIGNED = {boolean: "char", u8: "char", u16: "short", u32: "int", u64: "long long"}
C_TYPES: dict[DType, str] = {
    f32: "float",
    f64: "double",
    **{dtype: f"signed {name}" for dtype, name in _SIGNED.items()},
    **{dtype: f"unsigned {name}" for dtype, name in _UNSIGNED.items()},
}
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
# In these two, FLOAT is the ending of a function's name, and WORD an unsigned type, in which integers wrap around.
OF_FLOATS: Formulas = {
    ops.Neg: "-{0}",
    ops.Abs: "__builtin_fabsFLOAT({0})",
    ops.Add: "{0} + {1}",
    ops.Sub: "{0} - {1}",
    ops.Mul: "{0} * {1}",
    ops.Div: "{0} / {1}",
    ops.Sqrt: "__builtin_sqrtFLOAT({0})",
    ops.Floor: "__builtin_floorFLOAT({0})",
    ops.Ceil: "__builtin_ceilFLOAT({0})",
}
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
    """Return the C type in which elements are moved: any of their size serves."""
    return C_TYPES[{1: u8, 2: u16, 4: u32, 8: u64}[dtype.numpy.itemsize]]


def typed_formula(op: Op, operands: Sequence[DType]) -> str | None:
    """Return the expression in `{0}`, `{1}` and so on for operands of these types, or None if there is none."""
    dtype = operands[-1]
    if any(each not in C_TYPES for each in operands):
        return None
    if isinstance(op, ops.Cast):
        return _cast(dtype, op.dtype) if op.dtype in C_TYPES else None
    formula = (OF_ANY_TYPE | (OF_FLOATS if dtype.is_float else OF_INTEGERS)).get(type(op))
    word = C_TYPES[u64 if dtype.numpy.itemsize == 8 else u32]
    return formula and formula.replace("FLOAT", "f" * (dtype is f32)).replace("WORD", word)


def _cast(source: DType, target: DType) -> str:
    """A float reaches a narrow integer through a wide one, so that it wraps around as in NumPy."""
    if target is boolean:
        return "{0} != 0"
    return f"({C_TYPES[i64]}){{0}}" if source.is_float and target in (i8, i16, u8, u16, u32) else "{0}"
