"""Implements the operators and built-in functions of the language's compile-time values."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

from graphc import limits
from graphc.frontend.library.transformers import update_slice
from graphc.ir import Dim, DType, Sym, Value
from graphc.ir.dims import decide_equal, dim_names, maximum, minimum
from graphc.support.errors import GraphcError, require, unknown

CONSTANTS: dict[str, Any] = {"true": True, "false": False, "none": None, "inf": math.inf, "pi": math.pi}
CONSTANTS |= {"True": True, "False": False, "None": None, **DType.__members__}

REBINDABLE = {"inf", "pi", *DType.__members__} - {"f32", "i32", "i64", "bool"}  # models may have their own `f16`
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "//": operator.floordiv,
    "%": operator.mod, "**": operator.pow, "@": operator.matmul, "==": operator.eq, "!=": operator.ne,
    "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge,
}  # fmt: skip


def _range(*bounds: int) -> tuple[int, ...]:
    limits.check(len(range(*bounds)[: limits.LIST_ITEMS + 1]), limits.LIST_ITEMS, "items in a list")
    return tuple(range(*bounds))


def _sum(items: Any, start: Any = 0) -> Any:
    """Add numbers, or join lists if `start` is a list. Python's `sum` would take quadratic time to join lists."""
    if isinstance(start, tuple):
        return start + tuple(item for each in items for item in tuple.__iter__(each))
    return sum(items, start)


def _prod(items: Any) -> Any:
    return functools.reduce(functools.partial(binary, "*"), items, 1)


def _round(number: Any, *digits: Any) -> Any:
    return round(number, *(max(count, -400) for count in digits))  # Python would compute a huge 10 ** -digits


def _extreme(of_numbers: Callable[..., Any], of_sizes: Callable[[Dim, Dim], Dim], *args: Any) -> Any:
    """Return a minimum or a maximum, by `of_sizes` if the items hold named dimensions and otherwise by `of_numbers`."""
    items = args[0] if len(args) == 1 else args
    are_sizes = dim_names(items) and all(isinstance(item, int | Sym) for item in items)
    return functools.reduce(of_sizes, items) if are_sizes else of_numbers(*args)


_min, _max = functools.partial(_extreme, min, minimum), functools.partial(_extreme, max, maximum)

# These apply where no argument is a tensor. With one, the library's function of the same name does.
BUILTINS: dict[str, Callable[..., Any]] = {
    "range": _range, "len": len, "int": int, "float": float, "abs": abs, "min": _min, "max": _max, "minimum": _min,
    "maximum": _max, "sum": _sum, "prod": _prod, "sqrt": math.sqrt, "exp": math.exp, "log": math.log,
    "floor": math.floor, "ceil": math.ceil, "round": _round,
    "enumerate": lambda items: tuple(enumerate(items)),
    "zip": lambda *lists: tuple(zip(*lists, strict=True)),
    "reversed": lambda items: tuple(reversed(items)),
}  # fmt: skip


def show(value: Any) -> str:
    """Return a value as the language writes it, shortened for a message."""
    if isinstance(value, tuple):
        return f"[{', '.join(map(show, value[:8]))}{', ...' if len(value) > 8 else ''}]"
    return str(value).lower() if value is None or isinstance(value, bool) else f"{value!r:.60}"


def has_tensor(value: Any) -> bool:
    return isinstance(value, Value) or (isinstance(value, tuple) and any(map(has_tensor, value)))


def count_items(value: tuple[Any, ...]) -> int:
    """Count the items of a list and of its inner lists, and check the limits on length and nesting.

    An inner list counts each time it occurs, since `a = [a, a]` doubles all later work on `a`.
    """
    count, level = 0, [value]
    for depth in itertools.count(1):
        limits.check(depth, limits.NESTING, "lists inside one another")
        limits.check(count := count + sum(map(len, level)), limits.LIST_ITEMS, "items in a list")
        if not (level := [item for each in level if tuple in map(type, each) for item in each if type(item) is tuple]):
            break
    return count


def _bounded(result: Any) -> Any:
    """Return a computed value, after checking that it is not complex and is within the limits on size."""
    require(not isinstance(result, complex), "the result is not a real number")
    if isinstance(result, int):
        limits.check(result.bit_length(), limits.NUMBER_BITS, "bits in a whole number")
    elif isinstance(result, Sym):
        limits.check(max(map(len, result.terms)), limits.RANK, "factors in a dimension")
        _bounded(max(map(abs, result.terms.values())))
    elif isinstance(result, str):
        limits.check(len(result), limits.LIST_ITEMS, "characters in a string")
    return result


def _check_comparable(a: Any, b: Any) -> None:
    """Raise `UnknownSizeError` if the answer to `a == b` depends on the size of a named dimension."""
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        pairs = list(zip(a, b, strict=True))
        if not any(isinstance(x, int) and isinstance(y, int) and x != y for x, y in pairs):
            for x, y in pairs:
                _check_comparable(x, y)
    elif isinstance(a, Sym | int) and isinstance(b, Sym | int):
        decide_equal(a, b)


def binary(symbol: str, a: Any, b: Any) -> Any:
    """Apply the binary operator `symbol` to two values or tensors, within the limits on the size of the result."""
    try:
        if not isinstance(a, Value) and not isinstance(b, Value):
            if symbol in ("==", "!="):
                _check_comparable(a, b)
            elif symbol == "**" and isinstance(a, int) and isinstance(b, int):
                limits.check(b * (abs(a) > 1), limits.NUMBER_BITS, "bits in a whole number")
            elif symbol == "*" and (isinstance(a, tuple | str) or isinstance(b, tuple | str)):
                count = math.prod(x if isinstance(x, int) else len(x) for x in (a, b))
                limits.check(count, limits.LIST_ITEMS, "items in a list")
            elif symbol == "%" and isinstance(a, str):
                raise TypeError
        return _bounded(_OPERATORS[symbol](a, b))
    except ZeroDivisionError:
        raise GraphcError("division by zero") from None
    except OverflowError:
        raise GraphcError("the number is too large") from None
    except (TypeError, ValueError):
        raise GraphcError(f"cannot apply '{symbol}' to {show(a)} and {show(b)}") from None


def builtin(name: str, args: list[Any]) -> Any:
    try:
        return _bounded(BUILTINS[name](*args))
    except (TypeError, ValueError, ArithmeticError):
        raise GraphcError(f"cannot compute {name}({', '.join(map(show, args))})") from None


def attribute(value: Any, name: str) -> Any:
    require(isinstance(value, Value), f"{show(value)} has no attribute '{name}'")
    if name not in ("shape", "rank", "dtype"):
        raise unknown("attribute", name, ("shape", "rank", "dtype"))
    return getattr(value, name)


def index(value: Any, subscripts: list[Any]) -> Any:
    if isinstance(value, Value):
        return value[tuple(subscripts)]
    require(isinstance(value, tuple) and len(subscripts) == 1, f"cannot index {show(value)} like this")
    try:
        return value[subscripts[0]]
    except (IndexError, TypeError, ValueError):
        raise GraphcError(f"{show(value)} has no item {show(subscripts[0])}") from None


def truth(value: Any) -> bool:
    """Say whether a value counts as true in a condition. A size does if it is not 0.

    If a size is 0 in some runs only, this raises `UnknownSizeError`. A tensor is an error.
    """
    return not decide_equal(value, 0) if isinstance(value, Sym) else bool(value)


def with_slice(x: Value, subscripts: list[Any], new: Any) -> Value:
    """Return the whole new value of `x` after a write such as `x[:, start:] := new`.

    `subscripts` holds the slices in the brackets. Each must be `:`, except that one may have a start. `x` itself is not
    written.
    """
    starts = [(axis, each) for axis, each in enumerate(subscripts) if getattr(each, "start", each) is not None]
    is_open_ended = all(isinstance(each, slice) and each.stop is None and each.step is None for each in subscripts)
    require(is_open_ended and len(starts) <= 1, "a write takes `start:` on one axis, and `:` on those before it")
    require(len(subscripts) <= x.rank, f"too many indices for {x.type}")
    axis, start = (starts[0][0], starts[0][1].start) if starts else (len(subscripts) - 1, 0)
    return update_slice(x, new, start, axis)
