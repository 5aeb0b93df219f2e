"""Converts the ops whose results have a size that depends on the data."""

from __future__ import annotations

from typing import Any

from graphc.frontend.library import functions, selecting
from graphc.frontend.library.functions import arange
from graphc.ir import Dim, Value, boolean, f64, i64, product, static
from graphc.ir.types import normalize_axis
from graphc.ops.elementwise import Maximum, Minimum, Where
from graphc.ops.indexing import CheckIndices, Gather, scatter_rows
from graphc.support.errors import require
from graphc.torch.table import CallSite, converts

MOST_COLUMNS = 256  # the limit on a slice's elements in `unique`, which sorts once for each


def counted(indices: Value, size: Dim, weights: Value | None = None) -> Value:
    """Return how often each number below `size` occurs among the indices, or the sum of its weights, in float64."""
    terms = indices.emitter.full(f64[indices.shape], 1) if weights is None else weights.astype(f64)
    return scatter_rows(f64[(size,)], 0, indices.reshape(-1), terms.reshape(-1))


def runs_of(ends: Value, size: Dim) -> Value:
    """Return the number of the run that each of `size` places lies in, given where each run ends.

    A run's end is one past its last place. The places after the last run get the number of runs.
    """
    return selecting.cumsum(
        counted(Minimum()(Maximum()(ends.astype(i64), 0), ends.emitter.lift(size, i64)), size + 1).astype(i64)
    )[:size]


def places_of(mask: Value, count: Dim) -> Value:
    """Return the flat places of the mask's true elements, of which there are `count`."""
    return runs_of(selecting.cumsum(mask.reshape(-1)), count)


def coordinates_of(mask: Value, count: Dim) -> list[Value]:
    """Return, for each axis of the mask, a vector with the coordinates of its `count` true elements."""
    places = places_of(mask, count)
    strides = (product(mask.shape[axis + 1 :]) for axis in range(mask.rank))
    return [
        places.emitter.call("div", places, places.emitter.lift(stride, i64)) % size if mask.rank > 1 else places
        for stride, size in zip(strides, mask.shape, strict=True)
    ]


@converts("nonzero")
def nonzero(c: CallSite, x: Value) -> Value:
    count = c.found_size(0, (mask := x.astype(boolean)).sum())
    columns = [column[:, None] for column in coordinates_of(mask, count)]
    return functions.concat(columns, 1) if columns else c.b.full(i64[count, 0], 0)


@converts("masked_select")
def masked_select(c: CallSite, x: Value, mask: Value) -> Value:
    shape = Where()(mask, x, x).shape
    mask = mask.broadcast_to(shape)
    return Gather(0)(x.broadcast_to(shape).reshape(-1), places_of(mask, c.found_size(0, mask.sum())))


@converts("repeat_interleave.Tensor")
def repeated_places(c: CallSite, repeats: Value) -> Value:
    c.check((repeats < 0).sum() == 0, "a number of repeats is negative")
    return runs_of(selecting.cumsum(repeats), c.found_size(0, repeats.sum()))


@converts("bincount")
def bincount(c: CallSite, x: Value, weights: Value | None, least: Dim) -> Value:
    highest = functions.reduce_max(functions.pad(x.astype(i64), [0], [1], value=-1))
    size = c.found_size(0, Maximum()(highest + 1, c.b.lift(least, i64)))
    return counted(CheckIndices(0, size)(x.astype(i64)), size, weights)


def _distinct_rows(c: CallSite, x: Value, axis: int | None, sorts: bool, inverse: bool, counts: bool) -> Any:
    """Return the distinct slices along an axis, each input slice's index among them, and the count of each.

    Unless it `sorts`, only equal neighbours are merged. With no axis the slices are the elements, and the indices and
    the counts are empty unless `inverse` and `counts` ask for them. Sorting slices of over `MOST_COLUMNS` elements
    raises an error.
    """
    along = 0 if axis is None else normalize_axis(axis, x.rank)
    axes = [along, *(other for other in range(x.rank) if other != along)]
    turned = x.reshape(-1) if axis is None else x.transpose(axes)
    rows = turned.reshape(turned.shape[0], product(turned.shape[1:])).astype(i64 if x.dtype is boolean else x.dtype)
    order = places = arange(rows.shape[0])
    columns = static(rows.shape[1:], "unique")[0] if sorts else 0
    require(columns <= MOST_COLUMNS, f"graphc has it for slices of up to {MOST_COLUMNS} elements")
    take = Gather(0)
    for column in reversed(range(columns)):  # each sort is stable
        order = take(order, selecting.top_k(take(rows[:, column], order), rows.shape[0], 0, largest=False)[1])
    is_first = ((take(rows, order) != take(rows, take(order, Maximum()(places - 1, 0)))).sum(1) > 0) | (places == 0)
    size, numbers = c.found_size(along, is_first.sum()), selecting.cumsum(is_first) - 1
    places = selecting.scatter_nd(numbers, order[:, None], numbers)
    nothing = c.b.full(i64[0], 0)
    return (
        Gather(along)(turned if axis is None else x, take(order, places_of(is_first, size))),
        (places.reshape(x.shape) if axis is None else places) if inverse or axis is not None else nothing,
        counted(numbers, size).astype(i64) if counts or axis is not None else nothing,
    )


converts("unique_consecutive")(lambda c, x, inverse, counts, axis: _distinct_rows(c, x, axis, False, inverse, counts))
converts("_unique2")(lambda c, x, _, inverse, counts: _distinct_rows(c, x, None, True, inverse, counts))
converts("unique_dim")(lambda c, x, axis: _distinct_rows(c, x, axis, True, True, True))
