"""Finds how much recomputation a memory budget needs."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from graphc.ir import Graph
from graphc.passes.memory.rematerialize import cheap_order, ladder, plain_order
from graphc.passes.memory.timeline import Order, Timeline
from graphc.plan import Plan, Report
from graphc.plan.report import state_bytes

if TYPE_CHECKING:
    from graphc.passes.pipelines import Pipeline

ESTIMATE_ERROR = 0.95  # the planned peak can be this far under the one that `rematerialize` counts


def fit_budget(
    graph: Graph, alignment: int, trains: bool, budget: int, new_pipeline: Callable[[], Pipeline]
) -> tuple[Plan, Pipeline]:
    """The plan of the first order that fits, or else the smallest, and the pipeline that made it.

    No order depends on the budget, so a lower one never gets a larger plan.
    """
    timeline, state = Timeline(graph), state_bytes(graph)

    def attempt(order: Order, most: float) -> tuple[int, Plan, Pipeline] | None:
        """Two lower bounds often spare the work of packing."""
        if state + order.peak * ESTIMATE_ERROR > most:
            return None
        pipeline = new_pipeline()
        plan = pipeline.place(pipeline.apply(graph, "rematerialize", order=(timeline, order)), alignment)
        if state + max(plan.live_bytes()) > most:
            return None
        total = Report.of(plan := pipeline.pack(plan)).total_bytes
        return (total, plan, pipeline) if total <= most else None

    first = cheap_order(timeline) if trains else plain_order(timeline)
    found, rungs = attempt(first, budget), []
    if not found:
        rungs = ladder(timeline, first.peak)
        found = next(filter(None, (attempt(order, budget) for order in rungs)), None)
    if not found:
        for order in reversed([first, *rungs]):
            found = attempt(order, found[0] if found else math.inf) or found
    assert found
    return found[1:]
