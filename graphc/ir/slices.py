"""Applies Python's rules for indices and slices to sizes that may be open."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphc.ir.dims import Dim, Sym, as_expression, at_most, ceil_div, maximum, minimum, static
from graphc.support.errors import require

LONGEST_AXIS = 2**61  # a slice's numbers are clamped to this, so that sums of them still fit in the int64 of a file


def from_front(index: Dim, size: Dim) -> Dim:
    """Return the index counted from the front of an axis of this size. A negative index counts from the end.

    An index that is out of range is neither clamped nor refused.
    """
    if at_most(0, index):
        return index
    is_negative = minimum(maximum(-index, 0), 1)
    return index + size * is_negative


def resolve_slice(size: Dim, start: Dim | None, stop: Dim | None, step: int | None) -> tuple[Dim, Dim, int]:
    """Return the first index, the number of elements and the step of `start:stop:step` on an axis of this size.

    An empty slice gives `(0, 0, 1)`. On an axis of open size, `i:i + 1` counts as one element and is not clamped, so
    the caller needs a guard that the element exists.
    """
    are_whole = all(isinstance(x, int | np.integer | Sym | None) for x in (start, stop, step))
    require(are_whole and step != 0, "a slice takes whole numbers, and a step other than 0")
    start, stop, step = (_within_any_axis(x) for x in (start, stop, step))
    (step,) = static([1 if step is None else step], "the step of a slice")
    if isinstance(size, Sym) and isinstance(start, int) and (stop, step) == (start + 1, 1) and stop != 0:
        return from_front(start, size), 1, 1  # under a guard, and not clamped: only a size written as 1 broadcasts
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamped(index: Dim | None, default: Dim) -> Dim:
        return default if index is None else minimum(maximum(from_front(as_expression(index), size), low), high)

    first, end = (clamped(start, low), clamped(stop, high)) if step > 0 else (clamped(start, high), clamped(stop, low))
    count = ceil_div(maximum(end - first if step > 0 else first - end, 0), abs(step))
    if count == 0:
        return 0, 0, 1
    return maximum(first, 0), count, 1 if count == 1 else step


def _within_any_axis(number: Any) -> Any:
    return max(-LONGEST_AXIS, min(int(number), LONGEST_AXIS)) if isinstance(number, int | np.integer) else number
