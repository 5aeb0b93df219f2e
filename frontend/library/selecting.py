"""Defines the library functions that pick, place and order elements."""

from __future__ import annotations

from typing import Literal

from graphc.frontend.library.functions import arange, as_indices, where
from graphc.frontend.library.registry import function
from graphc.ir import Dim, DType, Value, f32, i64
from graphc.ir.types import normalize_axis
from graphc.ops.indexing_nd import GatherND, ScatterND
from graphc.ops.ordering import CumSum, TopK
from graphc.support.errors import require


def _as_i64(indices: Value) -> Value:
    require(indices.dtype.is_integer, f"indices must be integers, not {indices.type}")
    return as_indices(indices).astype(i64)


@function()
def gather_nd(x: Value, indices: Value, batch_axes: int = 0) -> Value:
    """Pick slices of `x` by index tuples. The last axis of `indices` holds an index for each leading axis of `x` after
    its `batch_axes`.
    """
    return GatherND(batch_axes)(x, _as_i64(indices))


@function()
def scatter_nd(x: Value, indices: Value, updates: Value, reduction: Literal["none", "add"] = "none") -> Value:
    """Return `x` with `updates` written or added where `gather_nd` would read. Indices may repeat only when adding."""
    written = ScatterND()(x, _as_i64(indices), updates)
    if reduction == "none":
        return written
    x, indices, updates = (Value(x.emitter, node) for node in written.node.inputs)  # with their sizes made to agree
    return x + GatherND().add_back(x.type, indices, updates)


@function()
def cumsum(x: Value, axis: int = -1, exclusive: bool = False, reverse: bool = False) -> Value:
    """Compute running sums along an axis. Bools and integers of under 32 bits are summed as i64."""
    is_small = not x.dtype.is_float and x.dtype.numpy.itemsize < 4
    return CumSum(normalize_axis(axis, x.rank), exclusive, reverse)(x.astype(i64) if is_small else x)


@function()
def top_k(x: Value, k: Dim, axis: int = -1, largest: bool = True) -> tuple[Value, ...]:
    """Return the `k` largest elements along an axis in order, or else the smallest, and their indices."""
    return x.emitter.emit_all(TopK(normalize_axis(axis, x.rank), k, largest), x)


def _diagonals(x: Value) -> Value:
    """Return the number of the diagonal, column minus row, for each element of the last two axes."""
    require(x.rank >= 2, f"{x.type} has no diagonal")
    return arange(x.shape[-1]) - arange(x.shape[-2])[:, None]


@function()
def tril(x: Value, diagonal: Dim | Value = 0) -> Value:
    """Zero the elements above this diagonal of the last two axes."""
    return where(_diagonals(x) <= diagonal, x, x.emitter.full(x.dtype[()], 0))


@function()
def triu(x: Value, diagonal: Dim | Value = 0) -> Value:
    """Zero the elements below this diagonal of the last two axes."""
    return where(_diagonals(x) >= diagonal, x, x.emitter.full(x.dtype[()], 0))


@function()
def one_hot(x: Value, classes: Dim, dtype: DType = f32) -> Value:
    """Encode integers as one-hot vectors along a new last axis. An integer that names no class gives zeros."""
    return (_as_i64(x)[..., None] == arange(classes)).astype(dtype)
