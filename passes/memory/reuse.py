"""Lets buffers that are never alive together share addresses."""

import dataclasses

from graphc.ir.dims import round_up
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog
from graphc.plan import Plan
from graphc.plan.packer import Item, pack


@register_pass(optional=True, on_plan=True)
def reuse(plan: Plan, log: PassLog) -> Plan:
    """Give each buffer its offset in the arena, so that buffers which are never alive together may overlap.

    `pack` tries first fit in up to four orders. If the best is over 1.5% above the lower bound, a seeded search of
    fixed effort follows.
    """
    lifetimes = plan.lifetimes()
    buffers = list(plan.buffers)
    items = [Item(first, last + 1, round_up(buffers[b].size, plan.alignment)) for b, (first, last) in lifetimes.items()]
    for number, offset in zip(lifetimes, pack(items), strict=True):
        buffers[number] = buffers[number]._replace(offset=offset)
    return dataclasses.replace(plan, buffers=tuple(buffers))
