"""Does arithmetic on dimensions, which are whole numbers or canonical integer expressions of named dimensions.

Each named dimension is at least 1. An expression is a sum of terms. A term is a coefficient times a product of factors,
and a factor is a name, a floor division, a minimum or a maximum. Expressions that are equal as written compare equal;
others may still be equal at every size, and then only a guard can relate them.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, Literal, NamedTuple, NoReturn, overload

import numpy as np

from graphc import limits
from graphc.support.errors import GraphcError, UnknownSizeError


class Factor(NamedTuple):
    """A factor of a term is a named dimension, or the floor division, minimum or maximum of two dimensions."""

    text: str  # canonical, so factors are sorted by it
    kind: Literal["name", "//", "min", "max"] = "name"
    operands: tuple[Dim, ...] = ()


Term = tuple[Factor, ...]  # sorted; the empty one is the constant term
Terms = dict[Term, int]  # the coefficient of each term


class Sym:
    """A symbolic dimension is an integer expression of named dimensions, such as `2*N + 1`.

    Arithmetic gives a plain int wherever the names cancel. `==` compares expressions as written, and `<` and its kin
    raise an UnknownSizeError unless the answer is proven for every size.
    """

    __slots__ = ("names", "terms", "text")

    def __init__(self, terms: Terms) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda item: _order(item[0])))
        self.text = _format(self.terms)
        found = (_names(factor) for term in self.terms for factor in term)
        self.names: tuple[str, ...] = tuple(dict.fromkeys(name for names in found for name in names))
        if len(self.text) > limits.DIMENSION_TEXT:
            raise UnknownSizeError("an expression this long", self.names)

    def __repr__(self) -> str:
        return self.text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sym) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def _result(self, dim: Dim) -> Dim:
        """Return the result of arithmetic unchanged. A subclass overrides this to keep its own class."""
        return dim

    def __add__(self, other: Dim) -> Dim:
        if not _is_dim(other):
            return self._needs_size(other)
        total = dict(self.terms)
        for term, coefficient in terms_of(other).items():
            total[term] = total.get(term, 0) + coefficient
        return self._result(_dim(total))

    def __mul__(self, other: Dim) -> Dim:
        return (
            self._result(_multiply(as_expression(self), as_expression(other)))
            if _is_dim(other)
            else self._needs_size(other)
        )

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other if _is_dim(other) else self._needs_size(other)

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        if not _is_dim(other):
            return self._needs_size(other)
        return self._result(_floor_divide(as_expression(self), as_expression(other)))

    def __rfloordiv__(self, other: Dim) -> Dim:
        if not _is_dim(other):
            return self._needs_size(other)
        return self._result(_floor_divide(as_expression(other), as_expression(self)))

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other if _is_dim(other) else self._needs_size(other)

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __le__(self, other: Dim) -> Any:
        return _decide_at_most(self, other) if _is_dim(other) else self._needs_size(other)

    def __ge__(self, other: Dim) -> Any:
        return _decide_at_most(other, self) if _is_dim(other) else self._needs_size(other)

    def __lt__(self, other: Dim) -> Any:
        return _decide_at_most(self + 1, other) if _is_dim(other) else self._needs_size(other)

    def __gt__(self, other: Dim) -> Any:
        return _decide_at_most(other + 1, self) if _is_dim(other) else self._needs_size(other)

    def _needs_size(self, other: object = None) -> Dim:
        """Raise an UnknownSizeError for arithmetic that needs a number.

        If `other` is a tensor, return NotImplemented instead, so that Python tries the tensor's own operator.
        """
        if hasattr(other, "emitter"):  # a tensor can take the size at run time
            return NotImplemented  # type: ignore[no-any-return]
        raise UnknownSizeError("this arithmetic", dim_names([self, other]))

    def __index__(self) -> NoReturn:
        raise UnknownSizeError("this expression", self.names)

    __radd__ = __add__
    __rmul__ = __mul__
    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = _needs_size


class UserSize(Sym):
    """This is the form in which a user's Python code sees an open size.

    Here `N == 3` asks about the size in a run, and so raises an UnknownSizeError if the answer depends on that size.
    """

    __slots__ = ()

    def _result(self, dim: Dim) -> Dim:
        return for_user(dim)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, float):
            self._needs_size()
        return isinstance(other, int | np.integer | Sym) and decide_equal(self, as_expression(other))

    def __bool__(self) -> bool:
        return self != 0

    __hash__ = Sym.__hash__


Dim = int | Sym
Shape = tuple[Dim, ...]
Sizes = Mapping[str, int]  # the size of each named dimension


def named(name: str) -> Sym:
    return Sym({(Factor(name),): 1})


def as_expression(dim: Any) -> Dim:
    """Return the dimension in the compiler's own form: an int for a NumPy integer, and a plain Sym for a UserSize."""
    if isinstance(dim, Sym):
        return dim if type(dim) is Sym else Sym(dim.terms)
    return int(dim)


def for_user(dim: Dim) -> Dim:
    """Return the dimension as a user's code should see it: a UserSize if it is open, and else the number."""
    return UserSize(dim.terms) if isinstance(dim, Sym) else dim


def as_dim(dim: object) -> Dim:
    """Return the dimension for a name, a whole number from 0 or a Sym. Raise a GraphcError for anything else."""
    if isinstance(dim, str) and re.fullmatch(r"[^\W\d]\w*", dim):
        return named(dim)
    if isinstance(dim, Sym) or (isinstance(dim, int | np.integer) and not isinstance(dim, bool) and dim >= 0):
        return as_expression(dim)
    raise GraphcError(f"a dimension is a whole number from 0 or a name, not {dim!r}")


def as_multiple(dim: Dim) -> tuple[str, int] | None:
    """Return `(name, k)` if the dimension is `k * name` with a positive k, and else None.

    Only an input's axis of this form tells the size of a named dimension.
    """
    match list(terms_of(dim).items()):
        case [((Factor(name, "name"),), coefficient)] if coefficient > 0:
            return name, coefficient
    return None


def terms_of(dim: Dim) -> Terms:
    """Return the coefficient of each term of the dimension. A number has only the constant term, `()`."""
    return dim.terms if isinstance(dim, Sym) else {(): int(dim)}


def dim_names(dims: Iterable[object]) -> tuple[str, ...]:
    """Return the named dimensions that occur in `dims`, each once and in order. Items that are no Sym are skipped."""
    return tuple(dict.fromkeys(name for dim in dims if isinstance(dim, Sym) for name in dim.names))


def static(shape: Iterable[Dim], what: str = "this operation") -> tuple[int, ...]:
    """Return the shape as plain ints. If a dimension is open, raise an UnknownSizeError saying that `what` needs it."""
    dims = tuple(shape)
    if any(isinstance(dim, Sym) for dim in dims):
        raise UnknownSizeError(what, dim_names(dims))
    return tuple(map(int, dims))


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


@overload
def ceil_div(a: int, b: int) -> int: ...
@overload
def ceil_div(a: Any, b: Any) -> Any: ...
def ceil_div(a: Any, b: Any) -> Any:
    """Return `a / b` rounded up, for a positive `b`."""
    return (a + b - 1) // b


@overload
def round_up(size: int, unit: int) -> int: ...
@overload
def round_up(size: Any, unit: int) -> Any: ...
def round_up(size: Any, unit: int) -> Any:
    return ceil_div(size, unit) * unit


def minimum(a: Dim, b: Dim) -> Dim:
    return _extreme("min", as_expression(a), as_expression(b))


def maximum(a: Dim, b: Dim) -> Dim:
    return _extreme("max", as_expression(a), as_expression(b))


def at_most(a: Dim, b: Dim) -> bool:
    """Say whether `a <= b` is proven for every size. False does not mean that `a > b`."""
    return _lowest(as_expression(b - a)) >= 0


def _decide_at_most(a: Dim, b: Dim) -> bool:
    """Say whether `a <= b`. Raise an UnknownSizeError unless one answer is proven for every size."""
    if not at_most(a, b) and not at_most(b + 1, a):
        raise UnknownSizeError("this comparison", dim_names([a, b]))
    return at_most(a, b)


def may_equal(a: Dim, b: Dim) -> bool:
    """Say whether two dimensions may be equal. False means that they are proven to differ at every size."""
    difference = as_expression(a - b)
    if isinstance(difference, int):
        return difference == 0
    step = math.gcd(*(coefficient for term, coefficient in difference.terms.items() if term))
    return difference.terms.get((), 0) % step == 0 and _lowest(difference) <= 0 <= _highest(difference)


def decide_equal(a: Dim, b: Dim) -> bool:
    """Say whether two dimensions are equal in a run, and raise an UnknownSizeError if that may depend on the sizes.

    This is what a model means by the question. A Sym's `==` only compares the expressions as written.
    """
    a, b = as_expression(a), as_expression(b)
    if a != b and may_equal(a, b):
        raise UnknownSizeError("this comparison", dim_names([a, b]))
    return a == b


def bind_dim(dim: Dim, sizes: Mapping[str, Dim]) -> Dim:
    """Return the dimension with these sizes put in for its names. Names that `sizes` lacks stay open.

    A division by 0 gives 0, and is left for a guard to refuse.
    """
    if isinstance(dim, int):
        return dim
    total: Dim = 0
    for term, coefficient in dim.terms.items():
        total += product([coefficient, *(_bind_factor(factor, sizes) for factor in term)])
    return total


def _bind_factor(factor: Factor, sizes: Mapping[str, Dim]) -> Dim:
    if factor.kind == "name":
        return sizes[factor.text] if factor.text in sizes else named(factor.text)
    a, b = (bind_dim(operand, sizes) for operand in factor.operands)
    if factor.kind == "//":
        return 0 if b == 0 else a // b
    return _extreme(factor.kind, a, b)


def divide(a: Dim, b: Dim) -> Dim | None:
    """Return `a / b` if polynomial division leaves no remainder, and else None."""
    if b == 0:
        return None
    divisor, scale = next(iter(terms_of(b).items()))
    quotient: Dim = 0
    while a != 0:
        term, coefficient = next(iter(terms_of(a).items()))
        if coefficient % scale or Counter(divisor) - Counter(term):
            return None
        step = _dim({tuple(sorted((Counter(term) - Counter(divisor)).elements())): coefficient // scale})
        quotient, a = quotient + step, a - step * b
    return quotient


# Making the canonical form.


def _is_dim(value: object) -> bool:
    return isinstance(value, int | np.integer | Sym)


def _order(term: Term) -> tuple[int, list[str]]:
    """Return the key that sorts terms with the highest degree first.

    Multiplying two terms by a third keeps their order, as `divide` needs.
    """
    return -len(term), [factor.text for factor in term]


def _names(factor: Factor) -> tuple[str, ...]:
    return (factor.text,) if factor.kind == "name" else dim_names(factor.operands)


def _format(terms: Terms) -> str:
    text = ""
    for term, coefficient in terms.items():
        stands_alone = len(term) == 1 and (coefficient == 1 or (coefficient == -1 and text))
        parts = [f"({factor.text})" if factor.kind == "//" and not stands_alone else factor.text for factor in term]
        if abs(coefficient) != 1 or not term:
            parts.insert(0, str(abs(coefficient)))
        signs = (" + ", " - ") if text else ("", "-")
        text += signs[coefficient < 0] + "*".join(parts)
    return text


def _dim(terms: Terms) -> Dim:
    """Return the dimension with these terms: an int if no term with a name has a coefficient other than 0."""
    terms = {term: coefficient for term, coefficient in terms.items() if coefficient}
    return Sym(terms) if any(terms) else terms.get((), 0)


@lru_cache(4096)
def _multiply(a: Dim, b: Dim) -> Dim:
    total: Terms = {}
    for left, x in terms_of(a).items():
        for right, y in terms_of(b).items():
            term = tuple(sorted(left + right))
            total[term] = total.get(term, 0) + x * y
    return _dim(total)


def _factor(factor: Factor) -> Dim:
    """Return the factor as a dimension, which is a number if its lower and upper bounds meet."""
    dim = Sym({(factor,): 1})
    low = _lowest(dim)
    return int(low) if low == _highest(dim) else dim


def _quotient(a: Dim, b: Dim) -> Dim:
    """Return `a // b` as a single factor, without the simplifications of `_floor_divide`."""
    left, right = (text if re.fullmatch(r"\w+", text) else f"({text})" for text in (str(a), str(b)))
    return _factor(Factor(f"{left}//{right}", "//", (a, b)))


@lru_cache(4096)
def _floor_divide(a: Dim, b: Dim) -> Dim:
    """Return `a // b` in canonical form, with as little as possible left inside the division."""
    if isinstance(b, Sym):
        exact = divide(a, b)
        return _quotient(a, b) if exact is None else exact
    if isinstance(a, int):
        return a // b
    if b < 0:
        return _floor_divide(-a, -b)
    if _lowest(a) >= 0 and _highest(a) < b:
        return 0
    # Whole multiples of b move out, and a common factor cancels.
    whole = _dim({term: coefficient // b for term, coefficient in a.terms.items()})
    common = math.gcd(b, *(coefficient for term, coefficient in a.terms.items() if term))
    rest, b = _dim({term: coefficient % b // common for term, coefficient in a.terms.items()}), b // common
    if isinstance(rest, int):
        return whole
    for term, coefficient in rest.terms.items():
        match term:  # (x // c + y) // b is (x + c * y) // (c * b)
            case (Factor(_, "//", (x, int(c))),) if coefficient == 1:
                return whole + _floor_divide(x + c * (rest - Sym({term: 1})), c * b)
    return whole + _quotient(rest, b)


@lru_cache(4096)
def _extreme(kind: Literal["min", "max"], a: Dim, b: Dim) -> Dim:
    """Return the minimum or the maximum of two dimensions, which is just one of them if their order is proven."""
    for low, high in (a, b), (b, a):
        if at_most(low, high):
            return low if kind == "min" else high
    a, b = sorted((a, b), key=lambda dim: (isinstance(dim, int), str(dim)))
    return _factor(Factor(f"{kind}({a}, {b})", kind, (a, b)))


# Bounds that hold at every size.

MOST_CASES = 6  # minima and maxima in an expression; each doubles the work of bounding it closely


def _highest(dim: Dim) -> float:
    """Return an upper bound of the dimension that holds at every size. It may be infinite."""
    return -_lowest(-dim)


@lru_cache(16384)
def _lowest(dim: Dim) -> float:
    """Return a lower bound of the dimension that holds at every size. It may be minus infinity.

    Bounding each term on its own would miss that terms cancel, as in `H - 2*(H//2)`. So one division, minimum or
    maximum is replaced by its operands, and the result is bounded in turn.
    """
    if isinstance(dim, int):
        return dim
    apart = sum(min(coefficient * end for end in _term_range(term)) for term, coefficient in dim.terms.items())
    if len(dim.terms.keys() - {()}) == 1 or dim.text.count(",") > MOST_CASES:
        return apart
    for term, coefficient in dim.terms.items():
        rest = dim - _dim({term: coefficient})
        match term:
            case (Factor(_, "//", (x, int(c))),):  # c * (x // c) lies from x - c + 1 to x
                scaled = _lowest(rest * c + coefficient * (x - c + 1 if coefficient > 0 else x))
                return max(apart, ceil_div(scaled, c)) if scaled > -math.inf else apart
            case (Factor(_, "min" | "max" as kind, operands),):
                cases = [_lowest(rest + coefficient * operand) for operand in operands]
                return max(apart, min(cases) if (kind == "min") == (coefficient > 0) else max(cases))
    return apart


def _term_range(term: Term) -> tuple[float, float]:
    low: float = 1
    high: float = 1
    for factor in term:
        ends = [a * b if a and b else 0 for a in (low, high) for b in _factor_range(factor)]  # 0 * inf is 0 here
        low, high = min(ends), max(ends)
    return low, high


def _factor_range(factor: Factor) -> tuple[float, float]:
    if factor.kind == "name":
        return 1, math.inf
    a, b = factor.operands
    if factor.kind != "//":
        pick = min if factor.kind == "min" else max
        return pick(_lowest(a), _lowest(b)), pick(_highest(a), _highest(b))
    if isinstance(b, int):
        low, high = (end if abs(end) == math.inf else end // b for end in (_lowest(a), _highest(a)))
        return low, high
    return (0, _highest(a)) if _lowest(a) >= 0 and _lowest(b) >= 0 else (-math.inf, math.inf)
