"""Converts the ops that look up rows of an embedding table."""

from __future__ import annotations

from graphc.frontend.library import functions, selecting
from graphc.ir import Value, f64, i64
from graphc.ops.activations import Clip
from graphc.ops.elementwise import Cast, Where
from graphc.ops.gradient_marks import StopGradient, WithSlope
from graphc.ops.indexing import CheckIndices, Gather
from graphc.support.errors import require
from graphc.torch.ops.reductions import norm_of
from graphc.torch.ops.scatters import scatter_reduce
from graphc.torch.ops.selections import counted, runs_of
from graphc.torch.table import CallSite, converts

MEAN, MAXIMUM = 1, 2  # modes of a bag, beside 0 for the sum


@converts("embedding")
def embedding(c: CallSite, table: Value, indices: Value, padding: int, by_frequency: bool) -> Value:
    # A table that is stored in fewer bits stays so. In training, its gradient is added up in the wider type.
    stored = Value(c.b, table.node.inputs[0]) if isinstance(table.node.op, Cast) and not c.b.is_step else table
    y = Gather(0, wraps=False)(stored, functions.as_indices(indices)).astype(table.dtype)
    if by_frequency and c.b.is_step:
        counts = Gather(0)(counted(indices, table.shape[0]), indices)
        y = WithSlope()(y, (1 / counts[..., None]).astype(y.dtype), StopGradient()(y))
    return Where()((indices == padding)[..., None], StopGradient()(y), y) if padding >= 0 and c.b.is_step else y


@converts("embedding_renorm")
def renormalized(c: CallSite, table: Value, indices: Value, most: float, order: float) -> Value:
    """Return the table with each row that is looked up scaled down to a norm of `most`, if its norm is larger."""
    sizes = norm_of(table.astype(f64), order, [1]).astype(f64)
    is_long = (counted(indices, table.shape[0]) > 0) & (sizes > most)
    return table * Where()(is_long, most / (sizes + 1e-7), 1).astype(table.dtype)[:, None]


@converts("embedding_bag embedding_bag.padding_idx")
def embedding_bag(
    c: CallSite, table: Value, indices: Value, starts: Value, by_frequency: bool, mode: int, sparse: bool,
    weights: Value | None, has_end: bool,
) -> tuple[Value | None, ...]:  # fmt: skip
    """Return the sum, mean or maximum of each bag's rows, and None for the op's three other results.

    `mode` is 0, 1 or 2, in that order. `starts` holds the position in `indices` at which each bag starts, and with
    `has_end` its last element ends the last bag. `weights` has a factor for each index. `by_frequency` is refused in
    training.
    """
    require(indices.rank == 1 and not (by_frequency and c.b.is_step), "graphc has no scale_grad_by_freq for bags")
    padding, count = (*c.fakes, None)[8], indices.shape[0]
    is_counted = (indices != (-1 if padding is None else padding % table.shape[0]))[:, None]
    rows = embedding(c, table, indices, -1, False)
    # One spare bag takes what is not counted, and one what follows the end.
    bags = Where()(is_counted, runs_of(CheckIndices(0, count + 1)(starts), count)[:, None] - 1, starts.shape[0])

    def totals(x: Value) -> Value:
        zeros = c.b.full(x.dtype[starts.shape[0] + 1, x.shape[1]], 0)
        return selecting.scatter_nd(zeros, bags, x, "add")[: c.shape[0]]

    if mode == MAXIMUM:  # of equal ones, the first gets all of the gradient
        places, numbers = bags.broadcast_to(rows.shape), functions.arange(count)[:, None].broadcast_to(rows.shape)
        shape = (starts.shape[0] + 1, rows.shape[1])
        best = scatter_reduce(c, c.b.full(rows.dtype[shape], 0), 0, places, StopGradient()(rows), "amax", False)
        wins = (rows == functions.gather_elements(best, places)) | (rows != rows)
        last = c.b.lift(count, i64)
        first = scatter_reduce(c, last.broadcast_to(shape), 0, places, Where()(wins, numbers, last), "amin", True)
        y = functions.gather_elements(functions.pad(rows, [0, 0], [1, 0]), first[: c.shape[0]])
    else:
        y = totals(Where()(is_counted, rows if weights is None else rows * weights[:, None], 0))
    return y / Clip(min=1.0)(totals(is_counted.astype(table.dtype))) if mode == MEAN else y, None, None, None
