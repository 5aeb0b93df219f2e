"""Translates PyTorch's symbolic sizes into graphc's dimensions, and what a trace assumed about them into guards."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from graphc.frontend.builder import Builder
from graphc.ir import Dim, Guard, Shape, Value
from graphc.ir.dims import at_most, bind_dim, dim_names, maximum, minimum
from graphc.ops.assertion import asserting
from graphc.support.errors import UnknownSizeError, require
from graphc.torch.found_sizes import found_size

# By the name of the class in SymPy.
ARITHMETIC: dict[str, Callable[[Any, Any], Dim]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Min": minimum,
    "Max": maximum,
}
REASON = "PyTorch's trace does not hold"


class Symbols:
    """Maps the SymPy symbols of one trace to graphc's dimensions, including the sizes that only a run can tell."""

    def __init__(self, dims: Mapping[Any, Dim], examples: Mapping[str, int]) -> None:
        """Start from `dims`, each symbol's dimension. `examples` holds each named dimension's size in the trace."""
        self._dims: dict[Any, Dim] = dict(dims)
        self._examples = examples
        self.builder: Builder | None = None  # if sizes may depend on the data
        self._counts: dict[Any, Value] = {}  # the integers that were taken out of tensors, and may yet be sizes

    def offer(self, size: Any, count: Value) -> None:
        """Note that the symbol `size` was taken out of the tensor `count`.

        A stage ends only if it is used as a size. Nothing is noted without a `builder`, or if `size` is no integer
        symbol.
        """
        if self.builder and isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
            self._counts[size.node.expr] = count

    def found(self, count: Value) -> Dim:
        """Return a new dimension that equals this scalar in each run, which ends a stage.

        The dimension is 0 where the scalar is negative. Without a `builder`, this raises an error.
        """
        require(self.builder, "its size depends on the data")
        assert self.builder
        return found_size(self.builder, count)

    def learn(self, fake: torch.Tensor, shape: Shape) -> None:
        """Bind each unknown symbol in a fake result's shape to the matching dimension of the emitted `shape`."""
        for size, dim in zip(fake.shape, shape, strict=False):
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol and not self.can_tell([size.node.expr]):
                self._dims[size.node.expr] = dim

    def can_tell(self, symbols: Iterable[Any]) -> bool:
        """Say whether `dim` can translate each of these symbols, if only by ending a stage."""
        return all(symbol in self._dims or symbol in self._counts for symbol in symbols)

    def dim(self, size: Any) -> Dim:
        """Return the dimension for an int, a SymInt or a SymPy expression.

        The first use of a number that was taken out of a tensor ends a stage. An expression that no dimension can
        express, such as a square root, becomes an int if each size in it is a number already. Otherwise it raises
        `UnknownSizeError` for an open size, so that the model is traced again with that size, and a plain error for a
        size that depends on the data.
        """
        expression = size.node.expr if isinstance(size, torch.SymInt) else size
        if isinstance(expression, int) or expression.is_Integer:
            return int(expression)
        if expression in self._counts and expression not in self._dims:
            count = self._counts[expression]
            self._dims[expression] = self.found(asserting(count, count >= 0, "a size is negative"))
        if expression in self._dims:
            return self._dims[expression]
        if combine := ARITHMETIC.get(type(expression).__name__):
            if not any(x.is_Rational and not x.is_Integer for x in expression.args):
                return functools.reduce(combine, map(self.dim, expression.args))
        elif expression.is_Pow and expression.exp == 2:
            return self.dim(expression.base) * self.dim(expression.base)
        return int(self.number(expression))

    def shape(self, tensor: torch.Tensor) -> Shape:
        return tuple(map(self.dim, tensor.shape))

    def number(self, expression: Any) -> Any:
        """Return an expression's value. If a size in it is open, raise `UnknownSizeError` to ask for that size.

        A size that depends on the data raises a plain error.
        """
        require(self.knows(expression.free_symbols), "a size depends on the data")
        dims = {symbol: self._dims[symbol] for symbol in expression.free_symbols}
        found = self.builder.found_dims if self.builder else ()
        require(set(found).isdisjoint(dim_names(dims.values())), "it needs a size that depends on the data as a number")
        if names := dim_names(dims.values()):
            raise UnknownSizeError(f"PyTorch's expression {expression}", names)
        return expression.subs(dims)

    def knows(self, symbols: Iterable[Any]) -> bool:
        """Say whether each of these symbols has a dimension. A size that only the data tells has none at first."""
        return all(symbol in self._dims for symbol in symbols)

    def are_known_before_a_run(self, symbols: Iterable[Any]) -> bool:
        """Say whether each of these symbols has a dimension that does not depend on the data."""
        found = set(self.builder.found_dims if self.builder else ())
        return all(symbol in self._dims and found.isdisjoint(dim_names([self._dims[symbol]])) for symbol in symbols)

    def guards(self, condition: Any) -> Iterator[Guard]:
        """Yield guards that imply a condition that held in the trace. Of alternatives, they keep one that held there.

        A condition that no guard can express yields nothing if its sizes are numbers, and raises `UnknownSizeError` if
        one is open.
        """
        kind = type(condition).__name__
        if kind == "And":
            for part in condition.args:
                yield from self.guards(part)
        elif kind == "Or":
            examples = {symbol: bind_dim(self._dims[symbol], self._examples) for symbol in condition.free_symbols}
            yield from self.guards(next(part for part in condition.args if part.subs(examples)))
        elif condition.is_Relational and condition.lhs.is_integer and condition.rhs.is_integer:
            yield self._comparison(self.dim(condition.lhs), condition.rel_op, self.dim(condition.rhs))
        else:
            self.number(condition)

    def _comparison(self, a: Dim, relation: str, b: Dim) -> Guard:
        """Return a guard that implies `a <relation> b`."""
        if relation == "==":
            return Guard.equal(a, b, REASON)
        if relation == "!=" and not (at_most(a, b) or at_most(b, a)):
            return Guard(1, "<=", maximum(a - b, b - a), REASON)
        if relation == "!=":
            relation = "<" if bind_dim(a - b, self._examples) < 0 else ">"
        low, high = (a, b) if "<" in relation else (b, a)
        return Guard(low if "=" in relation else low + 1, "<=", high, REASON)
