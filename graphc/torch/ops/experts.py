"""Converts the ops of a mixture of experts."""

from __future__ import annotations

from graphc.frontend.library import functions, selecting
from graphc.frontend.library.functions import arange
from graphc.ir import Value, ceil_div, f64, i64, static
from graphc.ir.dims import maximum, minimum
from graphc.ops.elementwise import Div, Floor, Minimum, Where
from graphc.ops.indexing import Gather
from graphc.ops.shapes import Transpose
from graphc.support.errors import require
from graphc.torch.ops.selections import counted, runs_of
from graphc.torch.table import CallSite, converts


@converts("histc")
def histogram(c: CallSite, x: Value, bins: int, low: float, high: float) -> Value:
    """Count the elements in each of `bins` equal bins. If `low` equals `high`, the range is that of the data.

    Elements outside of the range are not counted.
    """
    x = x.reshape(-1).astype(x.dtype.accumulator if x.dtype.is_float else f64)
    first, last = c.cast(low, x.dtype), c.cast(high, x.dtype)
    if low == high and x.type.size != 0:
        first, last = functions.reduce_min(x), functions.reduce_max(x)
    spare = (first == last).astype(x.dtype)
    first, last = first - spare, last + spare
    is_inside = (x >= first) & (x <= last)
    places = Floor()(Where()(is_inside, (x - first) * bins / (last - first), 0)).astype(i64)
    return counted(Minimum()(places, bins - 1), bins, is_inside)


@converts("_grouped_mm transformers::grouped_mm_fallback")
def grouped_product(c: CallSite, x: Value, weights: Value, ends: Value | None) -> Value:
    """Multiply each run of rows by its own expert's matrix. `ends` says where each run ends.

    `x` is `[rows, K]`, and `weights` is `[experts, K, N]`. Rows after the last run give zeros. Other ranks, a bias, and
    None for `ends` are refused.

    The runs are cut into blocks of equal height, each for one expert, whose matrix is gathered first. An expert with no
    row has no block. Whatever the runs are, the blocks hold fewer than `2 * (rows + experts)` rows.
    """
    require(x.rank == 2 and weights.rank == 3 and ends is not None, "graphc has it for rows and a stack of matrices")
    require(c.fakes[3:4] in ([], [None]), "graphc has it without a bias")
    assert ends is not None
    rows, (experts,) = x.shape[0], static(weights.shape[:1], "a grouped product")
    height, blocks = maximum(ceil_div(rows, experts), 1), minimum(rows, 2 * experts - 1)
    ends, tall = ends.astype(i64), c.b.lift(height, i64)
    starts = functions.pad(ends, [1], [-1])
    block_counts = Div()(ends - starts + tall - 1, tall)
    first_blocks = selecting.cumsum(block_counts, exclusive=True)
    last_row, take = c.b.lift(rows - 1, i64), Gather(0)

    owners = Minimum()(runs_of(first_blocks + block_counts, blocks), experts - 1)
    first_rows = take(starts, owners) + (arange(blocks) - take(first_blocks, owners)) * tall
    sources = first_rows[:, None] + arange(height)
    is_used = (sources < take(ends, owners)[:, None])[..., None]
    products = Where()(is_used, take(x, Minimum()(sources, last_row)), 0) @ _chosen(weights, owners)

    experts_of_rows = runs_of(ends, rows)
    has_expert, own = experts_of_rows < experts, Minimum()(experts_of_rows, experts - 1)
    places = Where()(has_expert, take(first_blocks, own) * tall + arange(rows) - take(starts, own), 0)
    return Where()(has_expert[:, None], take(products.reshape(blocks * height, weights.shape[2]), places), 0)


def _chosen(weights: Value, experts: Value) -> Value:
    """Return these experts' matrices. They are looked up before a transpose, which would touch all the others too."""
    op = weights.node.op
    if isinstance(op, Transpose) and op.perm[0] == 0:
        return op(_chosen(Value(weights.emitter, weights.node.inputs[0]), experts))
    return Gather(0)(weights, experts)
