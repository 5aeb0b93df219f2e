"""Finds how much recomputation a memory budget needs."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple, Protocol

from graphc.ir import Graph
from graphc.ir.target import Target
from graphc.passes.memory.rematerialize import cheap_order, plain_order, smaller_orders, usual_order
from graphc.passes.memory.timeline import Order, Timeline
from graphc.passes.rewrite import PassLog
from graphc.plan import Plan, Report
from graphc.plan.report import state_bytes


class Planner(Protocol):
    """This is the part of `Pipeline` that the search for a plan calls."""

    target: Target
    logs: list[PassLog]

    def with_new_logs(self) -> Planner: ...

    def apply(self, graph: Graph, *names: str, **options: Any) -> Graph: ...

    def place(self, graph: Graph) -> Plan: ...

    def pack(self, plan: Plan) -> Plan: ...


class _Attempt(NamedTuple):
    total_bytes: int
    plan: Plan
    logs: list[PassLog]


def fit_budget(graph: Graph, trains: bool, budget: int, outer: Planner) -> Plan:
    """Return the fastest plan that fits the budget, or else the smallest.

    `graph` must be scheduled. `outer` runs the passes, and only those of the returned plan are added to its logs. A
    graph that `trains` starts with the recomputation that a step has without a budget, and any other with none. The
    search tries orders with more and more recomputation, first for the whole batch and then after `split-batch`. No
    order depends on the budget, so a lower budget never gets a larger plan. If none fits, the smallest plan also limits
    its kernels' scratch.
    """
    found = _fit(graph, trains, budget, outer)
    if found.total_bytes > budget:
        pipeline = outer.with_new_logs()
        if (split := pipeline.apply(graph, "split-batch")) is not graph:
            split = pipeline.apply(pipeline.apply(split, "choose-schedules"), "schedule", keeps_order=True)
            in_pieces = _fit(split, trains, budget, outer)
            if in_pieces.total_bytes < found.total_bytes:
                found = in_pieces._replace(logs=pipeline.logs + in_pieces.logs)
    outer.logs += found.logs
    return found.plan if found.total_bytes <= budget else _with_fewer_threads(found.plan, found.total_bytes - budget)


def _with_fewer_threads(plan: Plan, excess: int) -> Plan:
    """Return the plan with its generated kernels' scratch limited to `excess` bytes less, so they use fewer threads.

    Each thread of a generated kernel has scratch of its own, and no result depends on their number.
    """
    return dataclasses.replace(plan, scratch_limit=max(0, plan.generated_scratch_bytes(plan.graph.bounds) - excess))


def _fit(graph: Graph, trains: bool, budget: int, outer: Planner) -> _Attempt:
    """Plan orders with more and more recomputation, and return the first that fits the budget, or else the smallest.

    If the graph `trains`, even the first order recomputes what is cheap. The logs are returned with the plan, and
    `outer`'s stay as they are.
    """
    timeline, state = Timeline(graph, outer.target), state_bytes(graph)
    start, first = (cheap_order(timeline), usual_order(timeline)) if trains else (plain_order(timeline),) * 2

    def attempt(order: Order, most: float) -> _Attempt | None:
        """Plan this order, or return None if it takes over `most` bytes."""
        pipeline = outer.with_new_logs()
        plan = pipeline.place(pipeline.apply(graph, "rematerialize", order=(timeline, order)))
        if state + max(plan.live_bytes()) > most:  # no packing can help, so that work is spared
            return None
        plan = pipeline.pack(plan)
        total = Report.of(plan).total_bytes
        return _Attempt(total, plan, pipeline.logs) if total <= most else None

    orders = [first]
    found = attempt(first, budget) if budget > state else None
    if not found:
        orders += [order for order in smaller_orders(timeline, start.peak) if order.peak < first.peak]
    if not found and budget > state:
        found = next(filter(None, (attempt(order, budget) for order in orders[1:])), None)
    if not found:
        for order in reversed(orders):  # the counted peaks rise from here, so the first that gains nothing ends it
            smaller = attempt(order, found.total_bytes if found else math.inf)
            if not smaller:
                break
            found = smaller
    assert found
    return found
