"""Converts the ops that make tensors, move their elements and index them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphc.frontend.library import functions, selecting
from graphc.frontend.library.dropout import random_numbers
from graphc.frontend.library.functions import arange, as_indices
from graphc.ir import Dim, Guard, Shape, Sym, Value, boolean, f32, f64, i64, product, u8
from graphc.ir.dims import maximum, minimum
from graphc.ir.types import normalize_axes, normalize_axis
from graphc.ops.activations import Clip
from graphc.ops.elementwise import Cos, Log, Sqrt, Where
from graphc.ops.gradient_marks import StopGradient
from graphc.ops.indexing import CheckIndices, Gather, GatherElements, ScatterAdd
from graphc.ops.shapes import narrow
from graphc.support.errors import require
from graphc.torch.ops.selections import coordinates_of, counted
from graphc.torch.sizes import REASON
from graphc.torch.table import CallSite, converts

ENDLESS = 2**62  # PyTorch's end of a slice that has none is past this

converts("alias clone contiguous detach lift_fresh lift_fresh_copy resolve_conj resolve_neg")(lambda c, x: x)
converts("_to_copy to.dtype to.dtype_layout to.device to.other type_as prims::convert_element_type")(lambda c, x: x)
converts("view view_copy view_as _unsafe_view reshape reshape_as flatten.using_ints unflatten.int unsqueeze")(
    lambda c, x: x.reshape(c.shape)
)
converts("expand expand_as broadcast_to")(lambda c, x: x.broadcast_to(c.shape))
converts("permute permute_copy")(lambda c, x, axes: x.transpose(axes))
converts("transpose.int transpose")(lambda c, x, a, b: x.swap_axes(a, b) if x.rank else x)
converts("t numpy_T")(lambda c, x: x.transpose())
converts("select.int")(lambda c, x, axis, index: x[(slice(None),) * normalize_axis(axis, x.rank) + (index,)])
converts("repeat")(lambda c, x, counts: functions.tile(x.reshape((1,) * (len(counts) - x.rank) + x.shape), counts))
converts("tril")(lambda c, x, diagonal: selecting.tril(x, diagonal))
converts("triu")(lambda c, x, diagonal: selecting.triu(x, diagonal))
converts("copy")(
    lambda c, x, source: c.cast(source).reshape(source.shape[max(0, source.rank - x.rank) :]).broadcast_to(x.shape)
)


@converts("squeeze.dim squeeze.dims")
def squeeze(c: CallSite, x: Value, axes: int | Sequence[int] | None) -> Value:
    """Drop those of these axes whose size is 1. An open axis stays, with a guard that makes a size of 1 trace again.

    If `axes` is None, all axes count.
    """
    for axis in normalize_axes(axes if x.rank else None, x.rank):
        if isinstance(x.shape[axis], Sym):
            c.b.guard(Guard(2, "<=", x.shape[axis], REASON))
    return x.reshape(c.shape)


converts("squeeze")(lambda c, x: squeeze(c, x, None))


@converts("slice.Tensor")
def sliced(c: CallSite, x: Value, axis: int, start: Dim | None, stop: Dim | None, step: int) -> Value:
    return x.slice(
        normalize_axis(axis, x.rank), start, None if isinstance(stop, int) and stop > ENDLESS else stop, step
    )


converts("split_with_sizes")(lambda c, x, sizes, axis: functions.split(x, sizes, axis))


@converts("cat concat")
def concat(c: CallSite, xs: Sequence[Value], axis: int) -> Value:
    """Join tensors along an axis. Empty ones are left out, since PyTorch takes an empty vector beside any rank."""
    return functions.concat([c.cast(x) for x in xs if x.type.size != 0] or [full(c, 0)], axis)


@converts("stack")
def stack(c: CallSite, xs: Sequence[Value], axis: int) -> Value:
    return functions.concat([functions.unsqueeze(c.cast(x), axis) for x in xs], axis)


@converts("flip")
def flip(c: CallSite, x: Value, axes: Sequence[int]) -> Value:
    for axis in normalize_axes(axes, x.rank):
        x = x.slice(axis, None, None, -1)
    return x


@converts("pad")
def pad(c: CallSite, x: Value, counts: Sequence[Dim], mode: str, value: float | None) -> Value:
    """Pad a tensor. `counts` holds a pair of counts, before and after, for each padded axis from the last backwards."""
    ours: Any = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    return functions.pad(x, counts[::2][::-1], counts[1::2][::-1], ours, value or 0)


converts("constant_pad_nd")(lambda c, x, counts, value: pad(c, x, counts, "constant", value))
converts("reflection_pad1d reflection_pad2d reflection_pad3d")(lambda c, x, counts: pad(c, x, counts, "reflect", 0))
converts("replication_pad1d replication_pad2d replication_pad3d")(lambda c, x, counts: pad(c, x, counts, "edge", 0))


@converts("diagonal")
def diagonal(c: CallSite, x: Value, offset: int, rows: int, columns: int) -> Value:
    axes = [normalize_axis(axis, x.rank) for axis in (rows, columns)]
    x = x.transpose([*(axis for axis in range(x.rank) if axis not in axes), *axes])
    x = x[..., max(-offset, 0) :, max(offset, 0) :]
    return Gather(x.rank - 2)(x.reshape(*x.shape[:-2], -1), arange(minimum(*x.shape[-2:])) * (x.shape[-1] + 1))


@converts("as_strided as_strided_copy")
def as_strided(c: CallSite, x: Value, shape: Shape, strides: Shape, offset: Dim | None) -> Value:
    require(c.fakes[0].is_contiguous() and c.fakes[0].storage_offset() == 0, "graphc has it for contiguous tensors")
    steps = ((arange(size) * strides[axis]).along(axis, len(shape)) for axis, size in enumerate(shape))
    return Gather(0)(x.reshape(-1), sum(steps, c.cast(offset or 0, i64)))


@converts("unfold")
def unfold(c: CallSite, x: Value, axis: int, size: Dim, step: Dim) -> Value:
    axis = normalize_axis(axis, x.rank)
    windows = Gather(axis)(x, arange(c.shape[axis])[:, None] * step + arange(size))
    return windows.transpose([*(each for each in range(x.rank + 1) if each != axis + 1), axis + 1])


# New tensors.


@converts("scalar_tensor prims::scalar_tensor")
def full(c: CallSite, value: Any) -> Value:
    return c.cast(value).broadcast_to(c.shape)


converts("zeros zeros_like new_zeros zero empty.memory_format empty_like empty_strided empty_permuted new_empty")(
    lambda c: full(c, 0)
)
converts("ones ones_like new_ones")(lambda c: full(c, 1))
converts("full full_like fill.Scalar fill.Tensor")(lambda c, like, value: full(c, value))
converts("new_full")(lambda c, like, shape, value: full(c, value))


@converts("arange.start_step")
def steps(c: CallSite, start: Any, end: Any, step: Any) -> Value:
    numbers, wide = arange(c.shape[0]), f64 if isinstance(start, float) or isinstance(step, float) else i64
    wide = f64 if c.dtype.is_float else wide
    is_plain = all(isinstance(x, int) for x in (start, step)) and (start, step) == (0, 1)
    return numbers if is_plain else numbers.astype(wide) * c.cast(step, wide) + c.cast(start, wide)


converts("arange")(lambda c: steps(c, 0, None, 1))
converts("arange.start")(lambda c, start: steps(c, start, None, 1))


@converts("linspace linspace.Tensor_Tensor linspace.Tensor_Scalar linspace.Scalar_Tensor")
def linspace(c: CallSite, start: Any, end: Any, count: Dim) -> Value:
    """Return evenly spaced numbers. For integers, PyTorch first truncates the ends, which its decomposition omits."""
    first, last = (c.cast(c.cast(x, f64 if c.dtype.is_float else i64), f64) for x in (start, end))
    places, gaps = arange(count).astype(f64), c.cast(count - 1, f64)
    step, is_early = (last - first) / c.cast(maximum(count - 1, 1), f64), places < c.cast(maximum(count // 2, 1), f64)
    return StopGradient()(Where()(is_early, first + step * places, last - step * (gaps - places)))


def uniform(c: CallSite) -> Value:
    """Return random numbers strictly between 0 and 1, in the shape of this PyTorch call's result.

    They are float64 if that result is float64 or no float, and otherwise float32.
    """
    cells = 2**23
    whole = random_numbers(c.b, c.shape, "random", 23)
    return (whole.astype(c.dtype.accumulator if c.dtype.is_float else f64) + 0.5) / cells


@converts("uniform")
def uniform_between(c: CallSite, like: Value, low: Any, high: Any) -> Value:
    """Return uniform random numbers from `low` up to `high`. As in PyTorch, one that rounds to `high` becomes `low`."""
    y = c.cast(uniform(c) * (high - low) + low)
    return Where()(y >= c.cast(high), c.cast(low), y)


@converts("rand rand_like")
def fractions(c: CallSite) -> Value:
    """Return uniform random numbers below 1. One that 16 bits would round up to 1 becomes the largest float under 1."""
    if c.dtype is c.dtype.accumulator:
        return uniform(c)
    return Clip(max=1 - torch.finfo(c.result.dtype).eps / 2)(uniform(c))


@converts("randn randn_like")
def normal(c: CallSite) -> Value:
    """Return standard normal random numbers, by the Box-Muller transform."""
    return Sqrt()(-2 * Log()(uniform(c))) * Cos()(2 * math.pi * uniform(c))


@converts("bernoulli.p bernoulli.float bernoulli.Tensor")
def bernoulli(c: CallSite, like: Value, p: Any) -> Value:
    return random_numbers(c.b, c.shape, "random", 24).astype(f32) < c.cast(p, f32) * (1 << 24)


converts("bernoulli")(lambda c, p: bernoulli(c, p, p))
converts("normal normal_functional")(lambda c, like, mean, spread: normal(c) * spread + mean)


# Indexing.


@converts("index_select")
def index_select(c: CallSite, x: Value, axis: int, indices: Value) -> Value:
    return Gather(normalize_axis(axis, x.rank), wraps=False)(x, as_indices(indices).reshape(-1))


def trimmed(x: Value, shape: Shape, but: int | None = None) -> Value:
    """Return `x` cut down to `shape`, keeping the start of each axis. The axis `but` stays whole."""
    for axis, size in enumerate(shape):
        x = x if axis == but or x.shape[axis] == size else narrow(x, axis, 0, size)
    return x


@converts("gather")
def gather(c: CallSite, x: Value, axis: int, indices: Value) -> Value:
    if indices.type.size == 0:  # PyTorch then takes any rank
        return c.b.full(x.dtype[indices.shape], 0)
    x, places = (each.reshape(each.shape or (1,)) for each in (x, indices))
    axis = normalize_axis(axis, x.rank)
    return GatherElements(axis, wraps=False)(trimmed(x, places.shape, axis), as_indices(places)).reshape(indices.shape)


def _stacked(indices: Sequence[Value]) -> Value:
    """Broadcast the indices against each other, and stack them along a new last axis."""
    indices = [x.astype(i64) for x in indices]
    shape = sum(indices[1:], indices[0]).shape
    return functions.concat([x.broadcast_to(shape)[..., None] for x in indices], -1)


def _indexed_first(x: Value, indices: Sequence[Value | None]) -> tuple[list[int], list[Value], int]:
    """Prepare advanced indexing, in which an axis whose index is None is taken whole.

    Return an order of the axes that starts with the indexed ones, the indices of those axes, and the axis of the result
    at which NumPy puts the indices' shape.
    """
    chosen = {axis: index for axis, index in enumerate(indices) if index is not None}
    are_adjacent = max(chosen) - min(chosen) + 1 == len(chosen)
    order = [*chosen, *(axis for axis in range(x.rank) if axis not in chosen)]
    return order, list(chosen.values()), min(chosen) if are_adjacent else 0


def _is_mask(x: Value | None) -> bool:
    return x is not None and x.dtype in (boolean, u8)


def _without_masks(indices: Sequence[Value | None], size_of: Callable[[Value], Dim]) -> list[Value | None]:
    """Return the indices with each mask replaced by the coordinates of its true elements.

    `size_of` turns the count of those elements into a dimension.
    """
    plain: list[Value | None] = []
    for x in indices:
        mask = x.astype(boolean) if x is not None and _is_mask(x) else None
        require(mask is None or mask.rank, "graphc cannot index with a single bool")
        plain += [x] if mask is None else coordinates_of(mask, size_of(mask.sum()))
    return plain


@converts("index.Tensor _unsafe_index.Tensor")
def index(c: CallSite, x: Value, indices: Sequence[Value | None]) -> Value:
    if sum(x is not None for x in indices) == 1:
        axis = next(axis for axis, x in enumerate(indices) if x is not None)
        indices = _without_masks(indices, functools.partial(c.found_size, axis))
    order, given, at = _indexed_first(x, _without_masks(indices, c.symbols.found))
    places = _stacked(given)
    if len(given) == 1:
        return Gather(at)(x, given[0].astype(i64))
    y, count = selecting.gather_nd(x.transpose(order), places), places.rank - 1
    return y.transpose([*range(count, count + at), *range(count), *range(count + at, y.rank)])


@converts("index_put _unsafe_index_put")
def index_put(c: CallSite, x: Value, indices: Sequence[Value | None], new: Value, accumulates: bool) -> Value:
    (order, given, at), new = _indexed_first(x, indices), c.cast(new)
    if len(given) == 1 and given[0].dtype is boolean and new.type.size == 1:
        mask = given[0].reshape(given[0].shape + (1,) * (x.rank - at - given[0].rank))
        return Where()(mask, x + new.reshape(()) if accumulates else new.reshape(()), x)

    def size_of(count: Value) -> Dim:
        """Return the number of a mask's true elements as a dimension.

        For a lone mask it is the number of rows of the new values, unless those are broadcast.
        """
        back = x.rank - at - given[0].rank + 1
        if len(given) > 1 or new.rank < back or new.shape[-back] == 1:
            return c.symbols.found(count)
        c.check(count == c.b.lift(new.shape[-back], i64), "the mask selects another number of elements than is given")
        return new.shape[-back]

    order, given, at = _indexed_first(x, _without_masks(indices, size_of))
    places, turned = _stacked(given), x.transpose(order)
    count, rest = places.rank - 1, turned.shape[len(given) :]
    shape = (*rest[:at], *places.shape[:-1], *rest[at:])
    new = new.reshape(new.shape[max(0, new.rank - len(shape)) :]).broadcast_to(shape)
    new = new.transpose([*range(at, at + count), *range(at), *range(at + count, new.rank)])
    y = selecting.scatter_nd(turned, places, new, "add" if accumulates else "none")
    return y.transpose([order.index(axis) for axis in range(x.rank)])


def _places_along(x: Value, axis: int, indices: Value) -> Value:
    """Return the full coordinates of each element that a scatter along this axis writes, after checking the indices."""
    checked = CheckIndices(0, x.shape[axis])(as_indices(indices))
    others = (arange(size).along(each, x.rank) for each, size in enumerate(indices.shape))
    return _stacked([checked if each == axis else other for each, other in enumerate(others)])


@converts("scatter.src scatter.value")
def scatter(c: CallSite, x: Value, axis: int, indices: Value, new: Any) -> Value:
    new = (
        trimmed(new, indices.shape) if isinstance(new, Value) and new.rank else c.cast(new).broadcast_to(indices.shape)
    )
    return selecting.scatter_nd(x, _places_along(x, normalize_axis(axis, x.rank), indices), new)


@converts("scatter_add")
def scatter_add(c: CallSite, x: Value, axis: int, indices: Value, new: Value) -> Value:
    axis, new = normalize_axis(axis, x.rank), trimmed(new, indices.shape)
    if x.dtype.is_float and trimmed(x, indices.shape, axis) is x:
        return ScatterAdd(axis, wraps=False)(x, as_indices(indices), new)
    return selecting.scatter_nd(x, _places_along(x, axis, indices), new, "add")


def _put_along(c: CallSite, x: Value, axis: int, indices: Value, new: Value, accumulates: bool) -> Value:
    """Do `index_put` on one axis, but refuse a negative index, which PyTorch's decompositions would let through."""
    rows = x.reshape(x.shape or (1,))
    axis = normalize_axis(axis, rows.rank)
    checked = CheckIndices(0, rows.shape[axis])(as_indices(indices).reshape(-1))
    return index_put(c, rows, [*[None] * axis, checked], new, accumulates).reshape(x.shape)


@converts("index_add")
def index_add(c: CallSite, x: Value, axis: int, indices: Value, new: Value, alpha: Any) -> Value:
    return _put_along(c, x, axis, indices, new if alpha == 1 else new * c.cast(alpha), accumulates=True)


@converts("index_copy")
def index_copy(c: CallSite, x: Value, axis: int, indices: Value, new: Value) -> Value:
    return _put_along(c, x, axis, indices, new, accumulates=False)


@converts("index_fill.int_Scalar index_fill.int_Tensor")
def index_fill(c: CallSite, x: Value, axis: int, indices: Value, value: Any) -> Value:
    rank = max(1, x.rank)
    size = (x.shape or (1,))[axis := normalize_axis(axis, rank)]
    is_filled = counted(CheckIndices(-size, size)(as_indices(indices)), size) > 0
    return Where()(is_filled.along(axis, rank), c.cast(value), x).reshape(x.shape)


@converts("max_unpool2d max_unpool3d")
def max_unpool(c: CallSite, x: Value, indices: Value, sizes: Shape) -> Value:
    planes = product(x.shape[: -len(sizes)])
    flat = planes, product(x.shape[-len(sizes) :])
    zeros = c.b.full(x.dtype[planes, product(c.shape[-len(sizes) :])], 0)
    return scatter(c, zeros, 1, indices.reshape(flat), x.reshape(flat)).reshape(c.shape)


def numbered(x: Value) -> Value:
    """Return each element's flat index, in the shape of `x`."""
    return arange(product(x.shape)).reshape(x.shape)


def written(x: Value, places: Value, new: Value) -> Value:
    """Return `x` with `new` at these flat indices, such as a view of `numbered(x)` holds."""
    return selecting.scatter_nd(x.reshape(-1), places.reshape(-1, 1), new.reshape(-1)).reshape(x.shape)


@converts("slice_scatter")
def slice_scatter(
    c: CallSite, x: Value, new: Value, axis: int, start: Dim | None, stop: Dim | None, step: int
) -> Value:
    return written(x, sliced(c, numbered(x), axis, start, stop, step), c.cast(new))


@converts("select_scatter")
def select_scatter(c: CallSite, x: Value, new: Value, axis: int, at: Dim) -> Value:
    return written(x, numbered(x)[(slice(None),) * normalize_axis(axis, x.rank) + (at,)], c.cast(new))


converts("diagonal_scatter")(
    lambda c, x, new, offset, rows, columns: written(x, diagonal(c, numbered(x), offset, rows, columns), c.cast(new))
)
converts("narrow_copy")(
    lambda c, x, axis, start, length: sliced(c, x, axis, start, None, 1).slice(normalize_axis(axis, x.rank), 0, length)
)


@converts("put")
def put(c: CallSite, x: Value, indices: Value, new: Value, accumulates: bool) -> Value:
    return index_put(c, x.reshape(-1), [indices.reshape(-1)], new.reshape(-1), accumulates).reshape(x.shape)


@converts("masked_scatter")
def masked_scatter(c: CallSite, x: Value, mask: Value, source: Value) -> Value:
    mask = mask.broadcast_to(c.shape)
    places = selecting.cumsum(mask.reshape(-1), exclusive=True).reshape(c.shape)
    return Where()(mask, Gather(0)(source.reshape(-1), Where()(mask, places, 0)), x)


@converts("one_hot")
def one_hot(c: CallSite, x: Value, classes: Dim) -> Value:
    classes = c.found_size(-1, functions.reduce_max(x) + 1) if classes == -1 else classes
    return selecting.one_hot(CheckIndices(0, classes)(x), classes, c.dtype)
