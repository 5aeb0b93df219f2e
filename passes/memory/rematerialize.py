"""Drops values between their uses and computes them again, to lower the peak.

It walks the scheduled order with a limit on live bytes. When over it, it drops the value with the least cost to rebuild
for each byte and step that it frees. Writes are never repeated, and a variable is read again only while it holds the
same version, so results stay the same bit for bit.
"""

from __future__ import annotations

import heapq
import math
from bisect import bisect_right, insort
from collections import Counter, defaultdict
from typing import NamedTuple
from weakref import WeakKeyDictionary

from graphc.ir import Copy, Graph, Input, Result
from graphc.ir.target import KernelCosts, Target
from graphc.passes.memory.timeline import Order, Timeline
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog

SLACK = 1.02  # over the lowest peak, which spares most of the recomputing
SMALL = 1 << 15  # bytes; such a value is kept, however long
CHEAP_TRAFFIC = 8.8  # a rebuild is cheap up to the time of moving the value this often: about four elementwise kernels
NEXT_LIMIT = 0.94  # each limit on live bytes that is tried, as a share of the one before
MOST_EXTRA = 1.0  # recomputing may at most double the time
# With no budget, a step of at least LARGE_PEAK bytes may spend USUAL_EXTRA of its time on recomputing, if each
# hundredth of its time frees WORTH_OF_TIME hundredths of its memory.
LARGE_PEAK, USUAL_EXTRA, WORTH_OF_TIME = 256 << 20, 0.065, 3
LONGEST_RECIPE = 300  # kernels


class _Recipe(NamedTuple):
    """A recipe says how to compute a dropped value again, and how many nanoseconds that takes."""

    cost: float
    rebuilt: list[int]  # the value, and what else must be computed for it
    kept: list[int]  # the values that must stay for it after all


class _Walk:
    """A walk follows a timeline once, and drops values whenever the live bytes would pass `limit`.

    A value is known by the step that first computes it. With `cheap_only`, a value is dropped only if rebuilding it
    takes no product and little time.
    """

    def __init__(self, timeline: Timeline, limit: float, cheap_only: bool) -> None:
        self.timeline, self.limit, self.cheap_only = timeline, limit, cheap_only
        self.uses = [list(uses) for uses in timeline.uses]  # these grow by the reads of planned recomputations
        self.held = {step for step, node in enumerate(timeline.nodes) if isinstance(node.op, Input)}
        self.live = self.peak = sum(timeline.size[step] for step in self.held)
        self.rebuild_cost: dict[int, float] = {}  # of the values that are dropped and wanted again
        self.candidates: list[tuple[float, int]] = []  # a heap; each score is at most the true one
        self.pending = [0] * len(timeline.nodes)  # the reads that the current step still has to make
        self.planned: defaultdict[int, set[int]] = defaultdict(set)  # by step, what its recomputations should read
        self.now = 0

    def run(self) -> Order | None:
        """Return the order of the steps with their repeats, or None if those would add over `MOST_EXTRA` of the time.

        The order's peak may be over `limit`, where nothing more could be dropped.
        """
        timeline, order, total, spent = self.timeline, [], sum(self.timeline.cost), 0.0
        for self.now in range(len(timeline.nodes)):
            planned = sorted(self.planned.pop(self.now, ()))
            todo = self._missing([*self._overdue(planned), self.now] if planned else [self.now])
            for step in todo:
                for source in timeline.sources[step]:
                    self.pending[source] += 1
            for step in todo:
                self._compute(step)
            for step in planned:
                if step in self.held:
                    self._after_use(step)
            order += todo
            spent += sum(timeline.cost[step] for step in todo[:-1])
            if spent > MOST_EXTRA * total:
                return None
        return Order(order, self.peak, spent / max(total, 1))

    def _overdue(self, planned: list[int]) -> list[int]:
        """Plan anew the dropped values among `planned`, and return those that have no recipe and must be rebuilt now.

        A planned read does not happen if its reader was rebuilt sooner. A dropped value then needs a new recipe for its
        next use, since the old recipe's operands were kept only until now.
        """
        needed, overdue = set(self._missing([self.now])), []
        for step in planned:
            when = self._next_use(step)
            if step in self.held or step in needed or when is None:
                continue
            if recipe := self._recipe(step, when):
                self._plan(recipe, when)
            else:
                overdue.append(step)
        return overdue

    def _missing(self, roots: list[int]) -> list[int]:
        """Return the steps to run for `roots`, in order: each root comes after the dropped values that it needs."""
        if len(roots) == 1 and self.held.issuperset(self.timeline.sources[roots[0]]):  # as for most steps
            return roots
        done: dict[int, None] = {}
        stack = roots[::-1]
        while stack:
            waiting = [x for x in self.timeline.sources[stack[-1]] if x not in self.held and x not in done]
            if waiting:
                stack.append(waiting[0])
            else:
                done[stack.pop()] = None
        return list(done)

    def _next_use(self, step: int) -> int | None:
        index = bisect_right(self.uses[step], self.now)
        return self.uses[step][index] if index < len(self.uses[step]) else None

    def _hold(self, step: int) -> None:
        if step not in self.held:
            self.held.add(step)
            self.live += self.timeline.size[step]

    def _release(self, step: int) -> None:
        self.held.remove(step)
        self.live -= self.timeline.size[step]

    def _compute(self, step: int) -> None:
        """Account for running a step: drop values until its result fits, and free the operands that die."""
        timeline = self.timeline
        in_place = any(self.pending[x] == 1 and self._next_use(x) is None for x in timeline.overwrites[step])
        wanted = 0 if in_place or step in self.held else timeline.size[step]
        while self.live + wanted > self.limit and self._drop_one():
            pass
        self.peak = max(self.peak, self.live + wanted)
        self.limit = max(self.limit, self.peak)  # staying under a peak that has been reached gains nothing
        self._hold(step)
        for source in timeline.sources[step]:
            self.pending[source] -= 1
            self._after_use(source)
        self._after_use(step)

    def _after_use(self, step: int) -> None:
        """Free a value that has no further use, or else make it a candidate for dropping."""
        if self.timeline.size[step] and not self.pending[step]:
            if self._next_use(step) is None:
                self._release(step)
            elif self.timeline.repeatable[step] and self.timeline.size[step] > SMALL:
                heapq.heappush(self.candidates, (0, step))

    def _drop_one(self) -> bool:
        """Drop the value that costs least to rebuild for each byte and step freed. Return False if none can go."""
        while self.candidates:
            _, step = heapq.heappop(self.candidates)
            when = self._next_use(step)
            if step not in self.held or self.pending[step] or when is None or not (found := self._recipe(step, when)):
                continue
            if when < len(self.timeline.nodes) and isinstance(self.timeline.nodes[when].op, Result):
                continue  # a repeat gives only the first result
            score = found.cost / (self.timeline.size[step] * (when - self.now))
            if self.candidates and score > self.candidates[0][0]:
                heapq.heappush(self.candidates, (score, step))
                continue
            self._release(step)
            self._plan(found, when)
            return True
        return False

    def _plan(self, recipe: _Recipe, when: int) -> None:
        """Record that the recipe runs at the step `when`, so that its operands are there by then."""
        self.rebuild_cost.update((x, self.timeline.cost[x]) for x in recipe.rebuilt)
        self.rebuild_cost[recipe.rebuilt[0]] = recipe.cost
        for x in recipe.kept:
            self._hold(x)
        for source in {source for x in recipe.rebuilt for source in self.timeline.sources[x]}:
            insort(self.uses[source], when)
            self.planned[when].add(source)

    def _recipe(self, step: int, when: int) -> _Recipe | None:
        """Return a recipe that rebuilds the value of `step` at the later step `when`, or None if there is none.

        Only tiny values are kept for it, unless that cannot work. A gradient often cannot be rebuilt from scratch,
        since the weights behind it have been updated by then.
        """
        size = self.timeline.size
        recipe = self._recipe_keeping(step, when, size[step] // 64)
        if recipe or self.cheap_only:
            return recipe
        recipe = self._recipe_keeping(step, when, size[step] // 4)
        return recipe if recipe and sum(size[x] for x in recipe.kept) <= 0.75 * size[step] else None

    def _recipe_keeping(self, step: int, when: int, largest_kept: int) -> _Recipe | None:
        """Return a recipe that rebuilds the value of `step` at `when`, or None if there is none.

        An operand that would be dead by then is kept if it has up to `largest_kept` or `SMALL` bytes, and else rebuilt.
        """
        timeline, rebuilt, kept, seen, cost = self.timeline, [step], [], {step}, 0.0
        most = (
            CHEAP_TRAFFIC * timeline.size[step] / timeline.costs.bytes_per_nanosecond if self.cheap_only else math.inf
        )
        for x in rebuilt:
            cost += timeline.cost[x]
            for source in timeline.sources[x]:
                if source in seen:
                    continue
                seen.add(source)
                if timeline.expires.get(source, math.inf) < when:
                    return None
                op = timeline.nodes[source].op
                if self.uses[source][-1] >= when:
                    if source not in self.held and (self._next_use(source) or 0) >= when:
                        cost += self.rebuild_cost[source]
                elif timeline.repeatable[source] and isinstance(op, Copy):  # a join wants one of its own
                    rebuilt.append(source)
                elif timeline.size[source] <= max(SMALL, largest_kept) or isinstance(op, Input):
                    kept.append(source)
                elif timeline.repeatable[source]:
                    rebuilt.append(source)
                else:
                    return None
            if cost > most or len(rebuilt) > LONGEST_RECIPE or (self.cheap_only and timeline.has_products[x]):
                return None
        return _Recipe(cost, rebuilt, kept)


def plain_order(timeline: Timeline) -> Order:
    """Return the scheduled order, with no recomputation."""
    return Order(list(range(len(timeline.nodes))), timeline.liveness.peak(timeline.graph.nodes), 0.0)


_cheap_orders: WeakKeyDictionary[Graph, dict[KernelCosts, Order]] = WeakKeyDictionary()  # the scheduler asks first


def cheap_order(timeline: Timeline) -> Order:
    """Return the order with the lowest peak that cheap recomputation reaches. It is cached for each graph.

    A cheap rebuild takes no product and little time. If that gains too little, the order is the scheduled one.
    """
    known = _cheap_orders.setdefault(timeline.graph, {})
    if timeline.costs not in known:
        known[timeline.costs] = _find_cheap_order(timeline)
    return known[timeline.costs]


def _find_cheap_order(timeline: Timeline) -> Order:
    """Return the order of cheap recomputation, from two walks.

    The first walk finds how low the peak can go. The second recomputes only what that peak needs.
    """
    whole, lowest = plain_order(timeline), _Walk(timeline, 0, True).run()
    order = _Walk(timeline, lowest.peak * SLACK, True).run() if lowest and lowest.peak * SLACK < whole.peak else None
    return order if order and order.peak < whole.peak else whole


def usual_order(timeline: Timeline) -> Order:
    """Return the order of a training step with no budget.

    It rebuilds what is cheap, and in a large step also what frees far more memory than it costs time.
    """
    cheap = cheap_order(timeline)
    total = cheap.peak + sum(x.type.nbytes for x in timeline.graph.variables.values())
    if cheap.peak < LARGE_PEAK:
        return cheap
    orders = [cheap, *smaller_orders(timeline, cheap.peak, USUAL_EXTRA)]
    return min(orders, key=lambda order: order.peak / total + WORTH_OF_TIME * order.extra)


def smaller_orders(timeline: Timeline, peak: int, most_extra: float = MOST_EXTRA) -> list[Order]:
    """Return orders under this peak, each smaller and slower than the one before, up to this share of extra time.

    The list is empty if none is found.
    """
    orders: list[Order] = []
    limit, misses = float(peak), 0
    while misses < 3:
        limit *= NEXT_LIMIT
        order = _Walk(timeline, limit, False).run()
        if order and order.extra > most_extra:
            break
        misses = 0 if order and order.peak <= limit else misses + 1
        if order and order.peak < (orders[-1].peak if orders else peak):
            orders = [*(other for other in orders if other.extra < order.extra), order]
    return orders


@register_pass(optional=True)
def rematerialize(graph: Graph, log: PassLog, target: Target, order: tuple[Timeline, Order] | None = None) -> Graph:
    """Lower a scheduled graph's peak memory by computing values again in place of keeping them.

    `order` holds the graph's timeline and the steps to follow, repeats included. By default they are `usual_order`.
    """
    timeline = order[0] if order else Timeline(graph, target)
    chosen = order[1] if order else usual_order(timeline)
    repeats = Counter(chosen.steps) - Counter(range(len(timeline.nodes)))
    for step, count in repeats.items():
        log.applied[timeline.nodes[step].op.name] += count
    return timeline.rebuilt(chosen)
