"""Converts the Python numbers of a trace. Those that depend on the data, as `.item()` does, stay tensors."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._pytree import tree_leaves

from graphc.frontend.builder import Builder
from graphc.ir import Value, boolean, f64, i64
from graphc.ops.elementwise import Ceil, Floor, Maximum, Minimum, Sqrt, Where
from graphc.ops.gradient_marks import StopGradient
from graphc.support.errors import GraphcError, UnknownSizeError, require
from graphc.torch.aliases import Missing, Problem, Tensor
from graphc.torch.ops.formulas import floor_quotient
from graphc.torch.sizes import Symbols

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


@dataclass(frozen=True)
class Number:
    """Stands for a size, or for a number that was computed from sizes or taken out of a tensor.

    Most such numbers are never used, so each is translated only when a converter needs it.
    """

    fake: Any
    tensor: Value | Missing | None = None  # if it depends on the data

    def value(self, symbols: Symbols, is_a_size: bool = False) -> Any:
        """Return the number as a converter takes it: a dimension, a float or a bool, or a scalar tensor.

        It is a tensor if it depends on the data, unless `is_a_size`. Then it becomes a dimension that the run finds.
        """
        if isinstance(self.tensor, Missing) or (self.tensor is not None and not is_a_size):
            return self.tensor
        if isinstance(self.fake, torch.SymInt):
            if self.tensor is None or symbols.can_tell(free_symbols(self.fake)):
                return symbols.dim(self.fake)
            return symbols.found(self.tensor)
        return (float if isinstance(self.fake, torch.SymFloat) else bool)(symbols.number(self.fake.node.expr))


def missing_among(operands: Any) -> Missing | None:
    """Return a `Missing` with the problems behind these tensors and numbers, or None if they have none."""
    leaves = tree_leaves(operands)
    return Missing.among(
        [x.read() if isinstance(x, Tensor) else x.tensor if isinstance(x, Number) else x for x in leaves]
    )


class DataNumbers:
    """Follows the nodes of a trace that give numbers, and computes those that depend on the data as tensors.

    The trace's own value of such a number will not do, since the trace takes each assertion to be true.
    """

    def __init__(self, b: Builder, symbols: Symbols, problem: Callable[[object, str], Problem]) -> None:
        """Start with no numbers. `problem` is called with each op that cannot be converted, and the reason."""
        self._b, self._symbols, self._problem = b, symbols, problem
        self.tensors: dict[Any, Value | Missing] = {}  # by node

    def of(self, node: Any, args: Sequence[Any]) -> Number | float:
        """Convert a node that gives a number. Return a `Number`, or the plain number if the trace knows it.

        A number that depends on the data is also entered in `tensors`, as a `Missing` if it cannot be converted.
        """
        op, fake = node.target, node.meta["val"]
        try:
            if (tensor := self._tensor_of(node, args)) is not None:
                self.tensors[node] = tensor
        except UnknownSizeError:
            raise
        except GraphcError as error:
            self.tensors[node] = Missing((self._problem(getattr(op, "__name__", op), error.message),))
        if isinstance(fake, int | float):
            return fake
        is_a_size = op not in ITEMS and isinstance(fake, torch.SymInt) and self._symbols.knows(free_symbols(fake))
        return Number(fake, None if is_a_size else self.tensors.get(node))

    def asserted(self, node: Any) -> Value | Missing | None:
        """Return the condition that an assertion of this node must check in a run, or None if it needs no check.

        The trace asserts the range of each size that depends on the data. That holds by itself, and a check of it would
        end a stage even where no result needs that size.
        """
        is_equation = getattr(node, "target", None) is operator.eq and isinstance(self.tensors.get(node), Value)
        return self.tensors.get(node) if is_equation or _reads_an_item(node) else None

    def _tensor_of(self, node: Any, args: Sequence[Any]) -> Value | Missing | None:
        """Return a node's number as a scalar tensor, or None if the number does not depend on the data."""
        op, fake = node.target, node.meta["val"]
        if op in ITEMS:
            if isinstance(x := args[0].read(), Missing):
                return x
            self._symbols.offer(fake, number := StopGradient()(_as_number(x)))
            return number
        if isinstance(op, torch._ops.OpOverload):
            if isinstance(fake, int | float) or self._symbols.are_known_before_a_run(free_symbols(fake)):
                return None
            require(isinstance(fake, torch.SymInt), "it takes a number out of a tensor")
            return missing_among(args) or self._b.lift(self._symbols.dim(fake), i64)
        if not any(x in self.tensors for x in node.all_input_nodes):
            return None
        xs = [self.tensors.get(x, given) for x, given in zip(node.args, args, strict=True)]
        xs = [x.value(self._symbols) if isinstance(x, Number) else x for x in xs]
        return Missing.among(xs) or _computed(self._b, op, xs)


def _reads_an_item(node: Any) -> bool:
    """Say whether a node's number is computed from an `.item()` or from a number that the graph is given."""
    if not isinstance(node, Node) or isinstance(node.meta.get("val"), torch.Tensor):
        return False
    return node.target in ITEMS or node.op == "placeholder" or any(map(_reads_an_item, node.all_input_nodes))


def _as_number(x: Value) -> Value:
    """Return a tensor's one element in the type that Python would hold it in."""
    return x.reshape(()).astype(f64 if x.dtype.is_float else boolean if x.dtype is boolean else i64)


def _computed(b: Builder, op: Any, operands: Sequence[Any]) -> Value:
    """Apply one of Python's operators to numbers, some of which are tensors.

    An operator that is not in `ARITHMETIC` raises an error.
    """
    require(op in ARITHMETIC, "graphc cannot apply it to a number that was taken out of a tensor")
    is_float = any(x.dtype.is_float if isinstance(x, Value) else isinstance(x, float) for x in operands)
    numbers = [b.lift(x, f64 if isinstance(x, float) else None) for x in operands]
    if op in (operator.and_, operator.or_):
        return ARITHMETIC[op](*numbers)
    return ARITHMETIC[op](*(x.astype(f64 if is_float else i64) for x in numbers))


def _flags(x: Value) -> Value:
    require(x.dtype is boolean, "graphc has it only for bools")
    return x
