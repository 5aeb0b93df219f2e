"""Gives each `fused` node the schedule that suits the target's hardware."""

from __future__ import annotations

from graphc.ir import Graph
from graphc.ir.target import Target
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog


@register_pass()
def choose_schedules(graph: Graph, log: PassLog, target: Target) -> Graph:
    """Give each `fused` node the schedule that the target chooses for its hardware. Only the CPU has schedules."""
    scheduled = graph.with_ops(target.scheduled)
    for old, new in zip(graph.nodes, scheduled.nodes, strict=True):
        if new.op is not old.op:
            log.applied[getattr(new.op, "algorithm", new.op.name)] += 1
    return scheduled
