"""PyTorch's symbolic sizes as graphc's dimensions, and what a trace assumed about them as guards."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from graphc.ir import Dim, Guard, Shape
from graphc.ir.dims import at_most, bind_dim, dim_names, maximum, minimum
from graphc.support.errors import UnknownSizeError, require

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
    def __init__(self, dims: Mapping[Any, Dim], examples: Mapping[str, int]) -> None:
        """`dims` holds what each of SymPy's symbols stands for, and `examples` each name's size in the trace."""
        self._dims, self._examples = dims, examples

    def dim(self, size: Any) -> Dim:
        """Of an int, a SymInt or an expression. One that has no such form has to be a number."""
        expression = size.node.expr if isinstance(size, torch.SymInt) else size
        if isinstance(expression, int) or expression.is_Integer:
            return int(expression)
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
        """Its value, which needs the sizes in it to be numbers."""
        require(self.knows(expression.free_symbols), "a size depends on the data")
        dims = {symbol: self._dims[symbol] for symbol in expression.free_symbols}
        if names := dim_names(dims.values()):
            raise UnknownSizeError(f"PyTorch's expression {expression}", names)
        return expression.subs(dims)

    def knows(self, symbols: Iterable[Any]) -> bool:
        """False for a size that only the data tells."""
        return all(symbol in self._dims for symbol in symbols)

    def guards(self, condition: Any) -> Iterator[Guard]:
        """They imply the condition, which held in the trace. Of alternatives, they keep the one that held there."""
        kind = type(condition).__name__
        if kind == "And":
            for part in condition.args:
                yield from self.guards(part)
        elif kind == "Or":
            examples = {symbol: bind_dim(dim, self._examples) for symbol, dim in self._dims.items()}
            yield from self.guards(next(part for part in condition.args if part.subs(examples)))
        elif condition.is_Relational and condition.lhs.is_integer and condition.rhs.is_integer:
            yield self._comparison(self.dim(condition.lhs), condition.rel_op, self.dim(condition.rhs))
        else:
            self.number(condition)

    def _comparison(self, a: Dim, relation: str, b: Dim) -> Guard:
        if relation == "==":
            return Guard.equal(a, b, REASON)
        if relation == "!=" and not (at_most(a, b) or at_most(b, a)):
            return Guard(1, "<=", maximum(a - b, b - a), REASON)
        if relation == "!=":
            relation = "<" if bind_dim(a - b, self._examples) < 0 else ">"
        low, high = (a, b) if "<" in relation else (b, a)
        return Guard(low if "=" in relation else low + 1, "<=", high, REASON)
