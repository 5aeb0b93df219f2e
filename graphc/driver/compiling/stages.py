"""Plans a graph that runs in stages, because some of its sizes depend on the data or graphc has no type for a value.

The graph is cut after differentiation and before lowering. Each stage is a graph with its own plans, in the one arena,
and values pass between stages as arrays. All writes are in the last stage, so a failure before it changes nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from graphc.driver.compiling.plan_cache import PlanCache
from graphc.driver.compiling.ranges import RangePlans
from graphc.driver.compiling.selection import Selection
from graphc.ir import ForeignType, Graph, Input, Node, Sizes, TensorType
from graphc.ir.dims import named
from graphc.passes.lower.stages import Stage, cut_into_stages
from graphc.plan import Plan, Report
from graphc.plan.report import state_bytes
from graphc.support.errors import GraphcError, require

KEPT_PLANS = 16  # of one stage, for exact sizes


class StagePlans:
    """Makes and keeps the plans of one stage, for exact sizes and for ranges."""

    def __init__(
        self,
        stage: Stage,
        plan_exactly: Callable[[Graph], Plan],
        plan_ranges: Callable[[Graph], RangePlans],
        first_sizes: Sizes,
    ) -> None:
        self.graph, self.island, self.results = stage
        self._plan_exactly, self._plan_ranges, self._first_sizes = plan_exactly, plan_ranges, first_sizes
        self._plans = PlanCache(KEPT_PLANS)

    def select(self, sizes: Sizes, empty: Iterable[str] = ()) -> Selection:
        """Select the stage's plan for these sizes: an exact plan at the first sizes, and else a range's if it can.

        A dimension that the data decides holds its size plus 1. `empty` names those whose size is 0: they are bound
        first, because no range holds that size.
        """
        sizes = {name: sizes[name] for name in self.graph.dim_names}
        bound = {name: 1 for name in empty if name in sizes}
        if len(bound) < len(sizes) and not sizes.items() <= self._first_sizes.items():
            rest = {name: size for name, size in sizes.items() if name not in bound}
            if found := self._plans.in_a_range(rest, lambda: self._plan_ranges(self.graph.bind(bound)), tuple(bound)):
                return found
        return Selection.of(self.plan(sizes))

    def plan(self, sizes: Sizes) -> Plan:
        key = tuple(sizes[name] for name in self.graph.dim_names)
        return self._plans.exact(key) or self._plans.keep(key, self._plan_exactly(self.graph.bind(sizes)))


class Stages:
    """Holds a graph's stages in order, and for each value that passes between them the last stage that reads it."""

    def __init__(self, graph: Graph, plans_of: Callable[[Stage], StagePlans]) -> None:
        self.graph, stages, self.outputs = cut_into_stages(graph)
        self.stages = list(map(plans_of, stages))
        self.last_reader = {
            name: index
            for index, stage in enumerate(stages)
            for name in (*stage.graph.inputs, *operand_names(stage.island))
        }
        self.last_reader |= dict.fromkeys(self.outputs.values(), len(stages))

    def known_plans(self, sizes: Sizes) -> list[Plan]:
        """Return the plans of the stages whose sizes follow from the inputs' `sizes`.

        The first stage is always among them.
        """
        return [stage.plan(sizes) for stage in self.stages if sizes.keys() >= set(stage.graph.dim_names)]

    def report(self, sizes: Sizes) -> Report:
        """Return the memory of the stages that can be planned before a run. All else is listed as outside the plan."""
        reports = list(map(Report.of, self.known_plans(sizes)))
        outside = [stage.island.op.outside_the_plan() for stage in self.stages if stage.island]
        outside += [line for report in reports for line in report.outside]
        outside.append("the values that pass from one stage to the next")
        if later := len(self.stages) - len(reports):
            outside.append(f"{later} of the {len(self.stages)} stages, each planned once the data has told its sizes")
        return Report(
            arena_bytes=max(report.arena_bytes for report in reports),
            live_peak_bytes=max(report.live_peak_bytes for report in reports),
            no_reuse_bytes=sum(report.no_reuse_bytes for report in reports),
            state_bytes=state_bytes(self.graph),
            scratch_bytes=max(report.scratch_bytes for report in reports),
            outside=tuple(dict.fromkeys(outside)),
        )

    def learn_sizes(self, island: Node, results: list[Any], sizes: dict[str, int]) -> None:
        """Add to `sizes` the dimensions that an island's results tell, and check the results' types and the guards.

        Each such dimension gets its size plus 1, since a size may be 0 and a named dimension may not.
        """
        known = set(sizes)
        pairs = [pair for pair in zip(island.types, results, strict=True) if not isinstance(pair[0], ForeignType)]
        for type, array in pairs:
            for dim, size in zip(type.shape, np.shape(array), strict=False):
                for name in getattr(dim, "names", ()):
                    if name not in sizes and dim == named(name) - 1:
                        sizes[name] = size + 1
        for type, array in pairs:
            found = TensorType.of(array)
            require(found == type.bind(sizes), f"{island.origin} gave {found}, where {type} was expected")
        for guard in self.graph.guards:
            if sizes.keys() >= set(guard.names) and not known.issuperset(guard.names) and not guard.holds(sizes):
                raise GraphcError(f"at the sizes that this data gives, {guard.reason}", notes=[f"in {guard.origin}"])


def operand_names(island: Node | None) -> list[str]:
    """Return the names of the values that an island takes from the feeds or from earlier stages."""
    return [x.op.key for x in island.inputs if isinstance(x.op, Input)] if island else []
