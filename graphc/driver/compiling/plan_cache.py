"""Keeps the plans of one graph: the latest for exact sizes, and those for ranges of sizes."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from cachetools import LRUCache

from graphc.driver.compiling.ranges import RangePlans
from graphc.driver.compiling.selection import Selection
from graphc.ir import Sizes
from graphc.plan import Plan
from graphc.support.errors import UnknownSizeError

BYTES_A_PLAN = 512 << 10  # this many bytes of a plan's own constants count as one more plan


class PlanCache:
    """Keeps the plans of a whole model in one mode, or of one of its stages."""

    def __init__(self, most_exact: int) -> None:
        self._exact: LRUCache[Hashable, tuple[Plan, int]] = LRUCache(most_exact, getsizeof=lambda entry: entry[1])
        self._ranges: dict[Hashable, RangePlans | None] = {}

    @property
    def is_empty(self) -> bool:
        return not self._exact and not any(self._ranges.values())

    @property
    def has_exact(self) -> bool:
        return bool(self._exact)

    def exact(self, key: Hashable) -> Plan | None:
        """Return the exact plan that is kept under this key, or None if there is none or it was dropped."""
        return self._exact[key][0] if key in self._exact else None

    def keep(self, key: Hashable, plan: Plan, own_bytes: int = 0) -> Plan:
        """Keep an exact plan, and return it.

        A plan that alone keeps `own_bytes` of constants alive counts as several, so that fewer such plans are kept.
        """
        self._exact[key] = plan, min(1 + own_bytes // BYTES_A_PLAN, int(self._exact.maxsize) // 2)
        return plan

    def in_a_range(self, sizes: Sizes, lower: Callable[[], RangePlans], key: Hashable = ()) -> Selection | None:
        """Select the plan of a range that holds these sizes, or return None if they need an exact plan.

        `lower` gives the ranges of the graph that `key` names, and is called once. If it raises `UnknownSizeError`, the
        answer for that key is always None.
        """
        if key not in self._ranges:
            try:
                self._ranges[key] = lower()
            except UnknownSizeError:  # the target's form of some op needs a size as a number
                self._ranges[key] = None
        ranges = self._ranges[key]
        return ranges.select(sizes) if ranges else None
