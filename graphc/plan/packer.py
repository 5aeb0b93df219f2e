"""Packs buffers into one block of memory, knowing only their sizes and the intervals in which they are live."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from graphc.ir import Array

CLOSE = 1.015  # packing stops once it is within this factor of the lower bound
WORK = 1_500_000_000  # array elements that a search may visit: a few seconds
CELLS = 20_000  # items times trials that are packed at once
MOST_SEARCHED = 4000  # items; the search takes memory quadratic in them


class Item(NamedTuple):
    """An item is a buffer of `size` bytes that is live over the steps `[start, end)`."""

    start: int
    end: int
    size: int


def lower_bound(items: Sequence[Item]) -> int:
    """Return the most bytes that are live at once. No packing of the items can be smaller."""
    events = sorted([(item.start, item.size) for item in items] + [(item.end, -item.size) for item in items])
    return max(itertools.accumulate(size for _, size in events), default=0)


def pack(items: Sequence[Item]) -> list[int]:
    """Return an offset for each item, such that items that are live together do not overlap and the block is small.

    The same items always give the same offsets.
    """
    if not items:
        return []
    start, end, size = np.array(items, np.int64).T
    goal = lower_bound(items) * CLOSE
    orders = [
        np.lexsort((start, -size)),
        np.lexsort((-end, -size)),
        np.lexsort((-size, start - end)),
        np.argsort(size * (start - end).astype(np.float64), kind="stable"),
    ]
    attempts: list[tuple[int, Array]] = []
    for order in orders:
        offsets = _first_fit(start, end, size, order)
        attempts.append((int((offsets + size).max()), offsets))
        if attempts[-1][0] <= goal:
            break
    best = min(attempts, key=lambda attempt: attempt[0])[1]
    return cast(list[int], _search(start, end, size, best, goal).tolist())


def _search(start: Array, end: Array, size: Array, offsets: Array, goal: float) -> Array:
    """Search for a packing that is lower than `offsets`, and return the best offsets found. Stop at the height `goal`.

    The search evolves the items' priorities for `_bottom_up`. Its effort is counted in work, never in time, and its
    draws are seeded, so the result is reproducible. `start`, `end` and `size` hold those fields of each item. With over
    `MOST_SEARCHED` items, `offsets` is returned as it is.
    """
    count, height = len(size), (offsets + size).max()
    if height <= goal or count > MOST_SEARCHED:
        return offsets
    meets = (start[:, None] < end) & (end[:, None] > start)
    load = np.array([size[(start <= step) & (step < end)].sum() for step in start])  # at each item's start
    crowded = np.array(
        [load[(first <= start) & (start < last)].max(initial=0) for first, last in zip(start, end, strict=True)]
    )
    life = (end - start).astype(np.float64)
    features = np.array([np.argsort(np.argsort(-x, kind="stable")) / count for x in (life, size, life * size, crowded)])
    rng, trials = np.random.default_rng(0), int(np.clip(CELLS // count, 4, 64))
    ranks = (rng.random((trials, len(features))) ** 3) @ features
    best, lowest = ranks[0], np.inf
    for _ in range(max(1, min(count // 2, WORK // (count * (count * trials + 20_000))))):
        ranks = np.argsort(np.argsort(ranks, 1, kind="stable"), 1, kind="stable")
        tried = _bottom_up(meets, size, ranks)
        tops = tried + size
        scores = tops.max(1) + (np.maximum(tops - goal, 0) @ (life / life.sum()))  # overshoot breaks ties
        if scores.min() <= lowest:
            best, lowest = ranks[scores.argmin()] / count, scores.min()
        if tops.max(1).min() < height:
            offsets, height = tried[tops.max(1).argmin()], tops.max(1).min()
        if height <= goal:
            break
        share = rng.random((trials, 1)) ** 2 * 0.3
        ranks = best + rng.standard_normal((trials, count)) * 0.3 * (rng.random((trials, count)) < share)
    return offsets


def _bottom_up(meets: Array, size: Array, ranks: Array) -> Array:
    """Pack the items once for each row of `ranks`, and return a row of offsets for each.

    `ranks` is `[trials, items]`, and `meets[i, j]` says whether items i and j are live together. Each round places the
    item that can lie lowest, on top of the placed items that it meets. The lower rank breaks a tie.
    """
    trials, count = ranks.shape
    rows, shift = np.arange(trials), count.bit_length()
    unit = np.gcd.reduce(size) or 1
    size = size // unit
    dtype = np.int32 if (int(size.sum()) + 1) << shift < 2**31 else np.int64
    keys, ranks = ranks.astype(dtype), ranks.astype(dtype)  # an item's floor, then its rank
    offsets = np.zeros((trials, count), np.int64)
    for _ in range(count):
        chosen = keys.argmin(1)
        offsets[rows, chosen] = floor = keys[rows, chosen] >> shift
        raised = meets[chosen] * ((floor + size[chosen]) << shift).astype(dtype)[:, None]
        raised += ranks
        np.maximum(keys, raised, out=keys)
        keys[rows, chosen] = np.iinfo(dtype).max
    return cast(Array, offsets * unit)


def _first_fit(start: Array, end: Array, size: Array, order: Array) -> Array:
    """Put each item, in this order, at the lowest offset where it fits, and return the offsets by item."""
    start, end, size = start[order], end[order], size[order]
    offsets = np.zeros(len(size), np.int64)
    for i in range(1, len(size)):
        (met,) = np.nonzero((start[:i] < end[i]) & (end[:i] > start[i]))
        if len(met):
            met = met[np.argsort(offsets[met], kind="stable")]  # the fastest kind here: they are nearly in order
            floors = np.concatenate([[0], np.maximum.accumulate(offsets[met] + size[met])])
            fits = np.append(offsets[met] - floors[:-1] >= size[i], True)
            offsets[i] = floors[fits.argmax()]
    return cast(Array, offsets[np.argsort(order)])
