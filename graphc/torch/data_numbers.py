"""The numbers of a trace that depend on the data, as `.item()` gives them. In the model they stay tensors."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphc.frontend.builder import Builder
from graphc.ir import Value, boolean, f64, i64
from graphc.ops.elementwise import Ceil, Floor, Maximum, Minimum, Sqrt, Where
from graphc.support.errors import require
from graphc.torch.ops.formulas import floor_quotient

ASSERTIONS = ("_assert_async", "_assert_scalar")
# What these assert was settled by the trace, or is about a size.
SETTLED_ASSERTIONS = ("_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size")
ITEMS = (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default)
PLAIN = "eq ne lt le gt ge add sub mul mod neg abs pow"
ARITHMETIC: dict[Any, Callable[..., Value]] = {
    **{op: op for op in (getattr(operator, name) for name in PLAIN.split())},
    operator.truediv: lambda a, b: a.astype(f64) / b.astype(f64),
    operator.floordiv: floor_quotient,
    torch.sym_max: Maximum(),
    torch.sym_min: Minimum(),
    torch.sym_float: lambda x: x.astype(f64),
    torch.sym_sqrt: lambda x: Sqrt()(x.astype(f64)),
    **dict.fromkeys((torch.sym_int, math.trunc), lambda x: x.astype(i64)),
    math.floor: lambda x: Floor()(x.astype(f64)).astype(i64),
    math.ceil: lambda x: Ceil()(x.astype(f64)).astype(i64),
    operator.and_: lambda a, b: _flags(a) & _flags(b),
    operator.or_: lambda a, b: _flags(a) | _flags(b),
    torch.sym_not: lambda x: x == 0,
    torch.sym_ite: lambda flag, a, b: Where()(flag != 0, a, b),
}


def as_number(x: Value) -> Value:
    """Return a tensor's one element in the type that Python would hold it in."""
    return x.reshape(()).astype(f64 if x.dtype.is_float else boolean if x.dtype is boolean else i64)


def computed(b: Builder, op: Any, operands: Sequence[Any]) -> Value:
    """Apply one of Python's operators to numbers, some of which are tensors."""
    require(op in ARITHMETIC, "graphc cannot apply it to a number that was taken out of a tensor")
    is_float = any(x.dtype.is_float if isinstance(x, Value) else isinstance(x, float) for x in operands)
    numbers = [b.lift(x, f64 if isinstance(x, float) else None) for x in operands]
    if op in (operator.and_, operator.or_):
        return ARITHMETIC[op](*numbers)
    return ARITHMETIC[op](*(x.astype(f64 if is_float else i64) for x in numbers))


def _flags(x: Value) -> Value:
    require(x.dtype is boolean, "graphc has it only for bools")
    return x
