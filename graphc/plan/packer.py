"""Packs buffers into one block. It sees intervals and sizes, nothing else."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphc.ir import Array


class Item(NamedTuple):
    """A buffer that is alive over the steps `[start, end)`."""

    start: int
    end: int
    size: int


def lower_bound(items: Sequence[Item]) -> int:
    events = sorted([(item.start, item.size) for item in items] + [(item.end, -item.size) for item in items])
    return max(itertools.accumulate(size for _, size in events), default=0)


def pack(items: Sequence[Item]) -> list[int]:
    """Offsets at which items that are alive together do not overlap. The same items give the same offsets."""
    if not items:
        return []
    start, end, size = np.array(items, np.int64).T
    bound = lower_bound(items)
    orders = [
        np.lexsort((start, -size)),
        np.lexsort((-end, -size)),
        np.lexsort((-size, start - end)),
        np.argsort(size * (start - end).astype(np.float64), kind="stable"),
    ]
    attempts: list[tuple[int, list[int]]] = []
    for order in orders:
        offsets = _first_fit(start[order], end[order], size[order])[np.argsort(order)]
        attempts.append((int((offsets + size).max()), offsets.tolist()))
        if attempts[-1][0] == bound:
            break
    return min(attempts)[1]


def _first_fit(start: Array, end: Array, size: Array) -> Array:
    """Put each item in turn at the lowest free offset."""
    offsets = np.zeros(len(size), np.int64)
    for i in range(1, len(size)):
        (met,) = np.nonzero((start[:i] < end[i]) & (end[:i] > start[i]))
        if len(met):
            met = met[np.argsort(offsets[met])]
            floors = np.concatenate([[0], np.maximum.accumulate(offsets[met] + size[met])])
            fits = np.append(offsets[met] - floors[:-1] >= size[i], True)
            offsets[i] = floors[fits.argmax()]
    return offsets
