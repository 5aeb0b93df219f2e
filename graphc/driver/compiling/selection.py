"""Describes the plan that a program selects for the sizes of one call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

from graphc.ir import Graph, Input, Lazy, Sizes
from graphc.passes.parallel.shardings import Box
from graphc.plan import Plan


@dataclass(frozen=True)
class Selection:
    """Holds the plan for one size of the inputs, and says what the feeds must look like."""

    plan: Plan
    inputs: Mapping[str, Input]  # with their sizes and bounds as numbers; on ranks, with their whole types
    defaults: Mapping[str, Lazy]
    sizes: Sizes = field(default_factory=dict)  # of the dimensions that the plan leaves open
    boxes: Mapping[str, Box] = field(default_factory=dict)  # the part of each input that this rank reads
    replaces: Sequence[Plan] = ()  # plans that no later call will select

    @staticmethod
    def of(plan: Plan, sizes: Sizes | None = None, replaces: Sequence[Plan] = ()) -> Selection:
        inputs = {name: op.bind(sizes or {}) for name, op in input_ops(plan.graph).items()}
        return Selection(plan, inputs, plan.graph.weights, sizes or {}, replaces=replaces)


def input_ops(graph: Graph) -> dict[str, Input]:
    return {name: cast(Input, node.op) for name, node in graph.inputs.items()}
