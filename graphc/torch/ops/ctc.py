"""Converts the loss of connectionist temporal classification (CTC)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from graphc.frontend.library import functions, norms, selecting
from graphc.frontend.library.functions import arange
from graphc.ir import Dim, Value, f64, i64
from graphc.ops.elementwise import Exp, Maximum, Minimum, Where
from graphc.ops.gradient_marks import StopGradient, WithSlope
from graphc.ops.indexing import CheckIndices, Gather, GatherElements
from graphc.ops.scan import scan
from graphc.torch.table import CallSite, converts

IMPOSSIBLE = -1e30  # the logarithm of no probability. With -inf, gradients would be NaN


torch.library.define(
    "graphc::ctc_loss",
    "(Tensor log_probs, Tensor targets, Tensor frames, Tensor sizes, int blank, int reduction, bool zero_infinity)"
    " -> Tensor",
)
torch.library.register_fake(
    "graphc::ctc_loss",
    lambda x, targets, frames, sizes, blank, reduction, _: x.new_empty(() if reduction else x.shape[1:-1]),
)


def traced_ctc_loss(
    log_probs: Any, targets: Any, input_lengths: Any, target_lengths: Any, blank: int = 0, reduction: str = "mean",
    zero_infinity: bool = False,
) -> Any:  # fmt: skip
    """Stand in for `F.ctc_loss`, which needs the lengths' values while it is traced."""
    lengths = (
        x if torch.is_tensor(x) else torch.stack([torch.full((), n) for n in tree_leaves(x)])
        for x in (input_lengths, target_lengths)
    )
    number = ("none", "mean", "sum").index(reduction)
    return torch.ops.graphc.ctc_loss(log_probs, targets, *lengths, blank, number, zero_infinity)


def _lengths(c: CallSite, given: Value | Sequence[Dim]) -> Value:
    if isinstance(given, Value):
        return given.reshape(-1).astype(i64)
    return functions.concat([c.b.lift(n, i64).reshape(1) for n in given])


def _step(earlier: Value, scores: Value, is_running: Value, may_skip: Value) -> list[Value]:
    """Advance the logarithm of each state's probability by one frame. A path stays, moves on, or skips a blank.

    `earlier` and this frame's `scores` are `[batch, states]`, and `may_skip` marks the states that a skip may lead to.
    A row whose `is_running` is false stays as it is.
    """
    moved, skipped = (functions.pad(earlier, [n], [0], value=IMPOSSIBLE)[:, :-n] for n in (1, 2))
    ways = functions.concat([x[None] for x in (earlier, moved, Where()(may_skip, skipped, IMPOSSIBLE))])
    return [Where()(is_running[:, None], norms.log_sum_exp(ways, (0,)).reshape(earlier.shape) + scores, earlier)]


@converts("ctc_loss.Tensor ctc_loss.IntList graphc::ctc_loss")
def ctc_loss(
    c: CallSite, log_probs: Value, targets: Value, frames: Value | Sequence[Dim], sizes: Value | Sequence[Dim],
    blank: int, reduction: int, zero_infinity: bool,
) -> Value:  # fmt: skip
    """Return the CTC loss, by the forward algorithm in float64. The states are the labels, with blanks around each.

    `frames` and `sizes` are the lengths of the inputs and of the targets. `reduction` is 0 for none, 1 for the mean and
    2 for the sum.
    """
    x = (log_probs if log_probs.rank == 3 else log_probs[:, None]).astype(f64)
    (steps, batch, _), counts = x.shape, _lengths(c, sizes)
    running = arange(steps)[:, None] < CheckIndices(0, steps + 1)(_lengths(c, frames))
    if targets.rank == 2:
        width, starts = targets.shape[1], arange(batch) * targets.shape[1]
        counts = CheckIndices(0, width + 1)(counts)
    else:  # they are joined end to end. More labels than frames are impossible
        width, starts = steps, selecting.cumsum(counts, exclusive=True)
        c.check(counts.sum() <= c.b.lift(targets.shape[0], i64), "the targets are fewer than their lengths say")
    states = arange(2 * width + 1)
    is_label = (states % 2 == 1) & (states < 2 * counts[:, None])
    joined = functions.pad(targets.reshape(-1).astype(i64), [0], [1])
    places = Minimum()(starts[:, None] + c.b.call("div", states, c.cast(2, i64)), c.b.lift(joined.shape[0] - 1, i64))
    labels = Where()(is_label, Gather(0)(joined, places), blank)
    may_skip = is_label & (labels != functions.pad(labels, [2], [0], value=-1)[:, :-2])
    scores = GatherElements(2, wraps=False)(x, labels.broadcast_to((steps, *labels.shape)))

    first = Where()(states == 0, c.b.full(f64[labels.shape], 0), IMPOSSIBLE)
    (last,) = scan(_step, [first], [Maximum()(scores, IMPOSSIBLE), running], [may_skip])
    is_final = (states == 2 * counts[:, None]) | (states == 2 * counts[:, None] - 1)
    losses = -norms.log_sum_exp(Where()(is_final, last, IMPOSSIBLE), (1,)).reshape(batch)
    # PyTorch's gradient takes for granted that a log_softmax came before, and so has this term too.
    zeros = WithSlope()(x, Where()(running[..., None], Exp()(StopGradient()(x)), 0), c.b.full(f64[()], 0))
    losses = Where()(losses > -IMPOSSIBLE / 2, 0 if zero_infinity else math.inf, losses + zeros.sum((0, 2)))
    if reduction == 1:
        return (losses / Maximum()(counts, 1).astype(f64)).mean()
    return losses.sum() if reduction else losses.reshape(c.shape)
