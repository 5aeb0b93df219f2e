"""Holds the table of converters for ATen ops. PyTorch decomposes any other op into the ops of this table."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import free_symbols

from graphc.frontend.builder import Builder
from graphc.ir import Dim, DType, Shape, Sym, Value, boolean, i32, i64
from graphc.support.discovery import enter_once
from graphc.torch.sizes import Symbols
from graphc.torch.tensors import dtype_of

Function = TypeVar("Function", bound=Callable[..., Any])


class Converter(NamedTuple):
    """Holds the function that emits an ATen op, and the number of the op's arguments that it takes.

    The function takes a `CallSite`, and then that many of the op's first arguments, in the schema's order.
    """

    function: Callable[..., Any]
    arguments: int


TABLE: dict[str, Converter] = {}  # by names such as "add.Tensor", and "relu" for a default overload


def converts(names: str) -> Callable[[Function], Function]:
    """Return a decorator that enters a function in the table, as the converter of these space-separated ops.

    A converter returns a value, or a sequence with one for each result of the op. None stands for a result that graphc
    lacks, which is an error only if it is needed.
    """

    def enter(function: Function) -> Function:
        for name in names.split():
            enter_once(TABLE, name, Converter(function, len(inspect.signature(function).parameters) - 1))
        return function

    return enter


@dataclass
class CallSite:
    """Tells a converter what it needs beside the op's arguments, and collects its checks and writes.

    The converter's results are cast afterwards to the types that PyTorch found.
    """

    b: Builder
    symbols: Symbols
    fakes: list[Any]  # the arguments in PyTorch's trace
    result: Any  # the first result there
    writes: dict[int, Value]  # for the converter to fill: the new value of each argument that the op changes
    checks: list[tuple[Value, str]]  # the conditions and messages that `check` has noted

    @property
    def dtype(self) -> DType:
        """Return the element type of the first result, or of each of its parts if it is complex."""
        return dtype_of(self.result.dtype.to_real())

    @property
    def shape(self) -> Shape:
        """Return the shape of the first result."""
        return self.symbols.shape(self.result)

    def found_size(self, axis: int, count: Value) -> Dim:
        """Return the size of an axis of the result, which equals the scalar `count`.

        If the trace knows that size already, each run checks it against `count`. Otherwise a stage ends here, or, under
        `torch.compile`, which has no stages, this raises an error.
        """
        size = self.result.shape[axis]
        if not self.symbols.can_tell(free_symbols(size)):
            return self.symbols.found(count)
        dim = self.symbols.dim(size)
        self.check(count.astype(i64) == self.b.lift(dim, i64), "this data gives it another size than its use needs")
        return dim

    def check(self, condition: Value, message: str) -> None:
        """Have each run fail unless this boolean scalar holds."""
        self.checks.append((condition, message))

    def cast(self, x: Any, dtype: DType | None = None) -> Value:
        """Return a tensor or a number as a value of this element type, which is the result's by default."""
        dtype = dtype or self.dtype
        if isinstance(x, Value | Sym):
            return self.b.lift(x).astype(dtype)
        with np.errstate(over="ignore"):
            return self.b.constant(np.array(x).astype(dtype.numpy), dtype)

    def wide(self, x: Any) -> Value:
        """Return an operand in the type in which PyTorch computes the result: float32 for 16-bit floats.

        A number or a tensor with no axes is not rounded to 16 bits first, since 16 bits may not hold it. For a result
        of bools the type is int32, and for any other it is the result's own.
        """
        if not self.dtype.is_float:
            return self.cast(x, i32 if self.dtype is boolean else self.dtype)
        return self.cast(self.cast(x) if isinstance(x, Value) and x.rank else x, self.dtype.accumulator)

    def promoted(self, a: Any, b: Any) -> tuple[Value, Value]:
        """Return `a` and `b`, the op's first two arguments, cast to the type in which PyTorch compares them."""
        stand_ins = (
            1 if isinstance(x, torch.SymInt) else 1.0 if isinstance(x, torch.SymFloat) else x for x in self.fakes
        )
        dtype = dtype_of(torch.result_type(next(stand_ins), next(stand_ins)))
        return self.cast(a, dtype), self.cast(b, dtype)
