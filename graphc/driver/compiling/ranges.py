"""Makes and keeps plans for ranges of sizes.

A new size is rounded up to its bucket. The plan is made at those bounds with its sizes still open, and runs any smaller
size at the same addresses, so the data is never padded.

All ranges of a program share one lowering, so on the CPU they give the same bits. Whether a size gets such a plan or an
exact one depends on no earlier call.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from graphc.driver.compiling.selection import Selection
from graphc.ir import Graph, Guard, Sizes
from graphc.plan.plan import Plan
from graphc.plan.verify import SizeRange

KEPT_RANGES = 16
BUCKET_BITS = 2  # bounds are 1, 2, 3, 4, 6, 8, 12, 16, ...: less than 1.5 times the size


def bucket_bound(size: int) -> int:
    """Return the size, rounded up to `BUCKET_BITS` significant bits."""
    unit = 1 << max(0, size.bit_length() - BUCKET_BITS)
    return size + -size % unit


def bounds_for(sizes: Sizes, guards: Sequence[Guard]) -> dict[str, int]:
    """Return, for each dimension, the largest size in its bucket at which the guards hold."""
    bounds = dict(sizes)
    for name, size in sizes.items():
        rules = [guard for guard in guards if name in guard.names]
        candidates = range(bucket_bound(size), size - 1, -1)
        bounds[name] = next(n for n in candidates if all(rule.holds(bounds | {name: n}) for rule in rules))
    return bounds


class RangePlans:
    """Keeps the plans of one lowered graph whose sizes are open.

    All run the same kernels, and so on the CPU give the same bits.
    """

    def __init__(self, lowered: Graph, make_plan: Callable[[Graph], Plan | None]) -> None:
        """`make_plan` plans the graph at its bounds, and returns None for bounds that are too large."""
        self._lowered, self._make_plan = lowered, make_plan
        self._ranges: dict[Plan, SizeRange] = {}  # the last was used most recently

    def select(self, sizes: Sizes) -> Selection | None:
        """Select a plan whose range holds these sizes, and make it if need be: at the buckets' bounds, or else at the
        sizes themselves. Return None if the sizes need an exact plan.
        """
        for plan, sizes_of_plan in reversed(self._ranges.items()):
            if sizes_of_plan.admits(sizes):
                self._ranges[plan] = self._ranges.pop(plan)
                return Selection.of(plan, sizes)
        for bounds in bounds_for(sizes, self._lowered.guards), dict(sizes):
            graph = dataclasses.replace(self._lowered, bounds=bounds)
            if SizeRange(graph).admits(sizes) and (new := self._make_plan(graph)):
                return Selection.of(new, sizes, self._add(new))
        return None

    def _add(self, plan: Plan) -> list[Plan]:
        """Keep a new plan, and return the plans that it displaces: all inside its range, or else, if `KEPT_RANGES` are
        kept already, the least recently used.
        """
        sizes_of_plan = SizeRange(plan.graph)
        dropped = [other for other in self._ranges if sizes_of_plan.admits(other.graph.bounds)]
        if not dropped and len(self._ranges) == KEPT_RANGES:
            dropped = [next(iter(self._ranges))]
        for other in dropped:
            del self._ranges[other]
        self._ranges[plan] = sizes_of_plan
        return dropped
