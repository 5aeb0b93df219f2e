"""Converts the scatters that reduce all updates of one place, and the ops that are built on them."""

from __future__ import annotations

import math
from typing import Any

from graphc.frontend.library import functions, selecting
from graphc.frontend.library.functions import as_indices
from graphc.ir import Value, boolean, f64, i64
from graphc.ir.types import normalize_axis
from graphc.ops.elementwise import Maximum, Minimum, Where
from graphc.ops.gradient_marks import StopGradient
from graphc.ops.indexing import Gather, scatter_rows
from graphc.torch.ops.formulas import floor_quotient
from graphc.torch.ops.ordering import carrying, rising_order, running
from graphc.torch.ops.selections import counted
from graphc.torch.ops.tensors import gather, numbered, scatter_add, trimmed
from graphc.torch.table import CallSite, converts


def _last_of_each(x: Value, counts: Value) -> Value:
    """Return the last element of each run of a vector, given the runs' lengths. For an empty run it is arbitrary."""
    return Gather(0)(functions.pad(x, [1], [0]), selecting.cumsum(counts.astype(i64)))


def _products(places: Value, new: Value, counts: Value) -> Value:
    """Return the product of the updates `new` at each place. `counts` holds each place's number of updates.

    The result is arbitrary at a place with no update.
    """
    order = rising_order(places)
    owners, wide = Gather(0)(places, order), new.astype(f64 if new.dtype.is_float else i64)

    def times(earlier: Value, later: Value, reach: int) -> Value:
        return Where()(owners[:-reach] == owners[reach:], earlier, 1) * later

    return _last_of_each(running(Gather(0)(wide, order), times), counts).astype(new.dtype)


def _extremes(old: Value, places: Value, new: Value, counts: Value, is_largest: bool, includes_old: bool) -> Value:
    """Return the vector `old` with the largest or smallest of the updates `new` at each place that has any.

    `counts` holds each place's number of updates, and with `includes_old` the old value competes too. The updates are
    sorted by value and then by place. As in PyTorch, equal extremes share the gradient.
    """
    take, numbers = Gather(0), StopGradient()(Where()(new == new, new, 0))
    by_value = selecting.top_k(numbers, new.shape[0], 0, largest=not is_largest)[1]
    best = _last_of_each(take(numbers, take(by_value, rising_order(take(places, by_value)))), counts)
    if new.dtype.is_float:
        best = Where()(counted(places, old.shape[0], new != new) > 0, math.nan, best)
    best = (Maximum if is_largest else Minimum)()(best, old) if includes_old else best
    best = StopGradient()(Where()(counts > 0, best, old))
    if not new.dtype.is_float:
        return best
    old_wins, new_wins = (old == best).astype(f64), (new == take(best, places)).astype(f64)
    shares = 1 / Maximum()(old_wins + counted(places, old.shape[0], new_wins), 1)
    from_new = carrying(new, (new_wins * take(shares, places)).astype(new.dtype))
    of_old = old_wins * shares if includes_old else counts == 0
    return best + scatter_rows(old.type, 0, places, from_new) + carrying(old, of_old.astype(old.dtype))


@converts("scatter_reduce.two")
def scatter_reduce(
    c: CallSite, x: Value, axis: int, indices: Value, new: Value, reduction: str, includes_x: bool
) -> Value:
    shape = x.shape
    x, indices, new = (each.reshape(each.shape or (1,)) for each in (x, indices, new))
    x, new = (each.astype(i64) if each.dtype is boolean else each for each in (x, trimmed(new, indices.shape)))
    places = gather(c, numbered(x), axis, indices).reshape(-1)
    counts = counted(places, x.type.size)
    if reduction in ("sum", "mean"):
        counts = counts.reshape(x.shape)
        y = scatter_add(c, x if includes_x else Where()(counts > 0, 0, x), axis, indices, new)
        if reduction == "mean":
            divisors = Maximum()(counts + int(includes_x), 1).astype(x.dtype)
            y = y / divisors if x.dtype.is_float else floor_quotient(y, divisors)
    elif reduction == "prod":
        old, y = x.reshape(-1), _products(places, new.reshape(-1), counts)
        y = Where()(counts > 0, y * old if includes_x else y, old)
    else:
        y = _extremes(x.reshape(-1), places, new.reshape(-1), counts, reduction in ("amax", "max"), includes_x)
    return y.reshape(shape)


@converts("scatter.reduce scatter.value_reduce")
def scatter_by(c: CallSite, x: Value, axis: int, indices: Value, new: Any, reduction: str) -> Value:
    new = new if isinstance(new, Value) and new.rank else c.cast(new).broadcast_to(indices.shape)
    return scatter_reduce(c, x, axis, indices, new, "sum" if reduction == "add" else "prod", includes_x=True)


@converts("index_reduce")
def index_reduce(
    c: CallSite, x: Value, axis: int, indices: Value, new: Value, reduction: str, includes_x: bool
) -> Value:
    rank = max(1, x.rank)
    places = as_indices(indices).along(normalize_axis(axis, rank), rank).broadcast_to(new.shape or (1,))
    return scatter_reduce(c, x, axis, places, new, reduction, includes_x)
