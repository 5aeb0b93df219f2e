"""Converts order statistics, running extremes and searches."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from graphc.frontend.library import functions, selecting
from graphc.frontend.library.functions import arange
from graphc.ir import Dim, Value, boolean, f64, i32, i64, product, static
from graphc.ops.activations import Clip
from graphc.ops.elementwise import Div, Exp, Log, Maximum, Minimum, Where
from graphc.ops.gradient_marks import StopGradient, WithSlope
from graphc.ops.indexing import Gather
from graphc.torch.ops.selections import coordinates_of
from graphc.torch.table import CallSite, converts


def _rows(x: Value, axis: int) -> Value:
    """Return the tensor with this axis last, and the others in their order. A scalar counts as a vector."""
    if not x.rank:
        return x.reshape(1)
    return x.transpose([*(each for each in range(x.rank) if each != axis % x.rank), axis % x.rank])


def _as_before(rows: Value, x: Value, axis: int) -> Value:
    """Move the last axis of `rows` back to `axis`, where `x` had it. If `x` is a scalar, so is the result."""
    if not x.rank:
        return rows.reshape(())
    return rows.transpose([*range(axis % x.rank), x.rank - 1, *range(axis % x.rank, x.rank - 1)])


def rising_order(rows: Value) -> Value:
    """Return the indices that sort the last axis. Equal elements keep their order, and NaNs come last."""
    numbers = rows.astype(i32) if rows.dtype is boolean else StopGradient()(rows)
    return selecting.top_k(numbers, rows.shape[-1], -1, largest=False)[1]


def _ranked(c: CallSite, rows: Value, rank: Value) -> tuple[Value, Value]:
    """Return each row's element of this rank, counted from 0 in rising order, and its index, in the result's shape."""
    places = functions.gather_elements(rising_order(rows), rank.broadcast_to((*rows.shape[:-1], 1)), -1)
    return functions.gather_elements(rows, places, -1).reshape(c.shape), places.reshape(c.shape)


converts("kthvalue")(lambda c, x, k, axis: _ranked(c, _rows(x, axis), c.cast(k - 1, i64)))


def _enter_median(name: str, skips_nans: bool) -> None:
    """Enter the converters of a median, along an axis and of all elements. Unless it `skips_nans`, a NaN wins."""

    @converts(f"{name}.dim")
    def along(c: CallSite, x: Value, axis: int) -> tuple[Value, Value]:
        rows = _rows(x, axis)
        numbers = (rows == rows).sum(-1, keepdims=True)
        middle = Div()(Maximum()(numbers - 1, 0), 2)
        return _ranked(c, rows, middle if skips_nans else Where()(numbers < rows.shape[-1], numbers, middle))

    @converts(name)
    def of_all(c: CallSite, x: Value) -> Value:
        """Return the median of all elements. The elements that equal it share its gradient."""
        y = StopGradient()(along(c, x.reshape(-1), 0)[0])
        if not x.dtype.is_float:
            return y
        equals = ((x == y) | ((x != x) & (y != y))).astype(x.dtype.accumulator)
        return y + carrying(x, (equals / equals.sum()).astype(x.dtype)).sum()


_enter_median("median", skips_nans=False)
_enter_median("nanmedian", skips_nans=True)


def carrying(x: Value, slope: Value) -> Value:
    """Return zeros whose derivative in `x` is `slope`. Adding them to a value gives it that gradient."""
    return WithSlope()(x, StopGradient()(slope), x.emitter.full(x.dtype[()], 0))


@converts("mode")
def most_frequent(c: CallSite, x: Value, axis: int) -> tuple[Value, Value]:
    """Return the most frequent value along an axis, and its last index. Of equally frequent values, the
    smallest wins.
    """
    rows = _rows(x, axis)
    ordered = functions.gather_elements(rows, rising_order(rows), -1)
    counts = arange(rows.shape[-1]) - searched(ordered, ordered, is_right=False)
    return _ranked(c, rows, functions.argmax(counts, -1, keepdims=True))


def running(rows: Value, combine: Callable[[Value, Value, int], Value]) -> Value:
    """Combine each element of the last axis with all before it. Each round doubles the distance that it reaches back.

    `combine` gets the earlier partial results, the later ones, and that distance.
    """
    reach, (length,) = 1, static(rows.shape[-1:], "a running reduction")
    while reach < length:
        later = combine(rows[..., :-reach], rows[..., reach:], reach)
        rows, reach = functions.concat([rows[..., :reach], later], -1), 2 * reach
    return rows


def _enter_running_extreme(name: str, wins: Callable[[Value, Value], Value]) -> None:
    @converts(name)
    def extremes(c: CallSite, x: Value, axis: int) -> tuple[Value, Value]:
        """Return the running extremes and their indices. Of equal extremes the last counts, and a NaN beats
        any number.
        """
        rows = _rows(x.astype(i32) if x.dtype is boolean else x, axis)

        def better(earlier: Value, later: Value, _: int) -> Value:
            a, b = (functions.gather_elements(rows, each, -1) for each in (earlier, later))
            return Where()(wins(b, a) | (b != b), later, earlier)

        places = running(arange(rows.shape[-1]).broadcast_to(rows.shape), better)
        return _as_before(functions.gather_elements(rows, places, -1), x, axis), _as_before(places, x, axis)


_enter_running_extreme("cummax", Value.__ge__)
_enter_running_extreme("cummin", Value.__le__)


@converts("logcumsumexp")
def running_log_sum(c: CallSite, x: Value, axis: int) -> Value:
    def log_of_sum(a: Value, b: Value, _: int) -> Value:
        top = StopGradient()(Clip(-1e300, 1e300)(Maximum()(a, b)))
        total = Exp()(a - top) + Exp()(b - top)
        return Where()(total == 0, -math.inf, Log()(Where()(total == 0, 1, total)) + top)

    return _as_before(running(_rows(x.astype(f64), axis), log_of_sum), x, axis)


def searched(ordered: Value, x: Value, is_right: bool) -> Value:
    """Return where each of `x` would go in its sorted row: after equal elements if `is_right`, and else before them.

    `ordered` is one vector for all of `x`, or has a row for each row of `x`. It is a binary search, so the rows' length
    must be a number.
    """
    (length,), places = static(ordered.shape[-1:], "a search"), x.emitter.full(i64[x.shape], 0)
    for bit in reversed(range(length.bit_length())):
        further = places + (1 << bit)
        at = Minimum()(further, length) - 1
        met = Gather(0)(ordered, at) if ordered.rank == 1 else functions.gather_elements(ordered, at, -1)
        places = Where()(~(met > x if is_right else met >= x) & (further <= length), further, places)
    return places


@converts("searchsorted.Tensor searchsorted.Scalar")
def search(
    c: CallSite, ordered: Value, x: Any, _: bool, is_right: bool, side: str | None, order: Value | None
) -> Value:
    ordered, x = c.promoted(ordered, x)
    ordered = ordered if order is None else functions.gather_elements(ordered, order, -1)
    return searched(ordered, x, is_right or side == "right")


@converts("bucketize.Tensor bucketize.Scalar")
def bucketize(c: CallSite, x: Any, bounds: Value, _: bool, is_right: bool) -> Value:
    numbers, bounds = c.promoted(x, bounds)
    return searched(bounds, numbers, is_right)


@converts("isin.Tensor_Tensor isin.Tensor_Scalar isin.Scalar_Tensor")
def is_in(c: CallSite, x: Any, members: Any, _: bool, inverts: bool) -> Value:
    numbers, wanted = c.promoted(x, members)
    matches = (numbers[..., None] == wanted.reshape(product(wanted.shape))).sum(-1)
    return matches == 0 if inverts else matches > 0


def _enter_triangle(name: str, holds: Callable[[Value, Dim], Value]) -> None:
    """Enter the converter of `tril_indices` or `triu_indices`. `holds(column - row, offset)` marks the triangle."""

    @converts(name)
    def indices(c: CallSite, rows: Dim, columns: Dim, offset: Dim) -> Value:
        mask = holds(arange(columns) - arange(rows)[:, None], offset)
        return functions.concat([x[None] for x in coordinates_of(mask, c.shape[1])])


_enter_triangle("tril_indices", Value.__le__)
_enter_triangle("triu_indices", Value.__ge__)
