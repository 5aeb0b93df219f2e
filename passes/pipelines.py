"""The passes by name, and the orders in which they run."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, cast

from graphc.backend.target import Target
from graphc.errors import GraphcError, unknown
from graphc.ir import Graph, Op, Variable, require
from graphc.ir.keys import matches
from graphc.ir.verify import verify
from graphc.ops.convolution import ConvTranspose, ConvWeightGrad
from graphc.ops.pooling import MaxPoolGrad
from graphc.passes.absorb_bias import absorb_bias
from graphc.passes.apply_updates import Groups, apply_updates
from graphc.passes.assign_buffers import assign_buffers
from graphc.passes.autodiff import GRAD, autodiff
from graphc.passes.block_layout import block_layout
from graphc.passes.bound_indices import bound_indices
from graphc.passes.bucket_gradients import bucket_gradients
from graphc.passes.cse import cse
from graphc.passes.dce import dce
from graphc.passes.expand import expand
from graphc.passes.fold_bn import fold_bn
from graphc.passes.fold_constants import fold_constants
from graphc.passes.freeze import drop_writes, freeze
from graphc.passes.fuse_convolutions import fuse_convolutions
from graphc.passes.fuse_patterns import fuse_patterns
from graphc.passes.guard_extremes import guard_extremes
from graphc.passes.in_place import in_place
from graphc.passes.insert_copies import insert_copies
from graphc.passes.optimizers import Optimizer
from graphc.passes.order_collectives import order_collectives
from graphc.passes.partition import partition
from graphc.passes.rematerialize import Order, Program, cheap_order, ladder, plain_order, rematerialize
from graphc.passes.replicate import replicate
from graphc.passes.reuse import reuse
from graphc.passes.rewrite import Log
from graphc.passes.schedule import schedule
from graphc.passes.select_algorithms import select_algorithms
from graphc.passes.simplify import simplify
from graphc.passes.tile_batch import tile_batch
from graphc.passes.tune_sweeps import tune_sweeps
from graphc.plan import Plan, Report
from graphc.plan.report import state_bytes
from graphc.plan.verify import verify_plan

GRAPH_PASSES: dict[str, Callable[..., Graph]] = {
    "freeze": freeze,
    "drop-writes": drop_writes,
    "simplify": simplify,
    "fuse-patterns": fuse_patterns,
    "fold-bn": fold_bn,
    "fold-constants": fold_constants,
    "cse": cse,
    "dce": dce,
    "absorb-bias": absorb_bias,
    "partition": partition,
    "replicate": replicate,
    "autodiff": autodiff,
    "bucket-gradients": bucket_gradients,
    "apply-updates": apply_updates,
    "order-collectives": order_collectives,
    "expand": expand,
    "bound-indices": bound_indices,
    "guard-extremes": guard_extremes,
    "select-algorithms": select_algorithms,
    "block-layout": block_layout,
    "tune-sweeps": tune_sweeps,
    "tile-batch": tile_batch,
    "fuse-convolutions": fuse_convolutions,
    "insert-copies": insert_copies,
    "schedule": schedule,
    "rematerialize": rematerialize,
}
PLAN_PASSES: dict[str, Callable[[Plan, Log], Plan]] = {"in-place": in_place, "reuse": reuse}
FILTER_GROWTH = 16  # allows for a filter in Winograd's form
ESTIMATE_ERROR = 0.95  # the planned peak can be this far under the one that `rematerialize` counts
# The rest are needed for a right result.
OPTIONAL = (
    "simplify",
    "fuse-patterns",
    "fold-bn",
    "fold-constants",
    "cse",
    "absorb-bias",
    "select-algorithms",
    "block-layout",
    "tune-sweeps",
    "tile-batch",
    "fuse-convolutions",
    "rematerialize",
    "in-place",
    "reuse",
)


def left_out(names: Iterable[str], inplace: bool, reuse: bool) -> list[str]:
    """The passes to disable: those named, and those whose switch is off."""
    return [*names, *["in-place"] * (not inplace), *["reuse"] * (not reuse)]


@dataclass
class Pipeline:
    """Runs passes and keeps their logs."""

    verify_each: ClassVar[bool] = False  # the tests turn this on
    disabled: Collection[str] = ()
    logs: list[Log] = field(default_factory=list)

    def __post_init__(self) -> None:
        for name in self.disabled:
            if name not in OPTIONAL:
                raise unknown("optional pass", name, OPTIONAL)

    def _run(self, name: str, subject: Any, **options: Any) -> Any:
        if name in self.disabled:
            return subject
        log = Log(name)
        result = (GRAPH_PASSES | PLAN_PASSES)[name](subject, log, **options)
        log.nodes_before, log.nodes_after = (
            len((x.graph if isinstance(x, Plan) else x).nodes) for x in (subject, result)
        )
        self.logs.append(log)
        if self.verify_each:
            try:
                verify_plan(result) if isinstance(result, Plan) else verify(result)
            except GraphcError as error:
                raise AssertionError(f"pass {name} left an invalid result: {error}") from error
        return result

    def apply(self, graph: Graph, *names: str, **options: Any) -> Graph:
        for name in names:
            graph = self._run(name, graph, **options)
        return graph

    def optimize(self, graph: Graph, keep: Collection[str] = ()) -> Graph:
        """The rewrites that help on any target. Variables in `keep` stay variables. Dimensions may be named."""
        graph = self.apply(self.apply(graph, "dce"), "freeze", keep=keep)
        return self.apply(graph, "simplify", "cse", "fuse-patterns", "fold-bn", "fold-constants")

    def before_training(self, graph: Graph) -> Graph:
        """The forward graph, with its frozen part optimized as in inference."""
        trainable = [
            key for key, node in graph.variables.items() if isinstance(node.op, Variable) and node.op.trainable
        ]
        return self.apply(self.optimize(graph, keep=trainable), "absorb-bias")

    def update(
        self,
        step: Graph,
        outputs: Collection[str],
        optimizer: Optimizer | None,
        gradients: Sequence[str],
        split: Groups | None = None,
    ) -> Graph:
        """From a differentiated graph to a whole step, which returns `outputs` and the gradients asked for."""
        if optimizer:
            return self.apply(step, "apply-updates", optimizer=optimizer, keep=gradients, split=split)
        wanted = [
            name for name in step.outputs if name in outputs or matches(name.removesuffix(GRAD), gradients or ["*"])
        ]
        return dataclasses.replace(step, outputs={name: step.outputs[name] for name in wanted})

    def standardize(self, graph: Graph, target: Target, keep: tuple[type[Op], ...] = ()) -> Graph:
        """Leave only ops that are one kernel on the target, and those in `keep`."""
        graph = self.apply(graph, "expand", fused=target.name != "portable", keep=keep)
        return self.apply(graph, "simplify", "cse", "fold-constants", "simplify", "cse")

    def lower(self, graph: Graph, target: Target) -> Graph:
        """From an optimized graph with bound dimensions to the kernels of a target."""
        have_fast_forms = (ConvTranspose, ConvWeightGrad, MaxPoolGrad) if target.block else ()
        graph = self.apply(self.standardize(graph, target, have_fast_forms), "bound-indices")
        if target.name == "cuda":
            graph = self.apply(graph, "guard-extremes")
        if target.block:
            graph = self.apply(graph, "select-algorithms", "block-layout", block=target.block)
            graph = self.apply(self.apply(graph, "cse", "fuse-convolutions"), "tune-sweeps", block=target.block)
            graph = self.apply(graph, "fold-constants", growth=FILTER_GROWTH)
            graph = self.apply(self.apply(self.apply(graph, "tile-batch"), "expand", fused=True), "fuse-convolutions")
        return self.apply(graph, "fold-constants", "cse")

    def plan(self, graph: Graph, alignment: int, trains: bool = False, budget: int | None = None) -> Plan:
        """The fastest plan within the budget, or else the smallest. Training always rebuilds what is cheap."""
        graph = self.apply(
            self.apply(graph, "insert-copies"), "schedule", recomputes=trains and "rematerialize" not in self.disabled
        )
        if budget is None or "rematerialize" in self.disabled:
            plan = self.pack(self.place(self.apply(graph, "rematerialize") if trains else graph, alignment))
        else:
            plan, logs = self._fit(Program(graph), alignment, trains, budget)
            self.logs += logs
        verify_plan(plan)
        return plan

    def place(self, graph: Graph, alignment: int) -> Plan:
        return cast(Plan, self._run("in-place", assign_buffers(graph, alignment)))

    def pack(self, plan: Plan) -> Plan:
        return cast(Plan, self._run("reuse", plan))

    def _fit(self, program: Program, alignment: int, trains: bool, budget: int) -> tuple[Plan, list[Log]]:
        """The first order that fits. No order depends on the budget, so a lower one never gets a larger plan."""
        state = state_bytes(program.graph)

        def attempt(order: Order, most: float) -> tuple[int, Plan, list[Log]] | None:
            """Two lower bounds often spare the work of packing."""
            if state + order.peak * ESTIMATE_ERROR > most:
                return None
            pipeline = Pipeline(self.disabled)
            plan = pipeline.place(pipeline.apply(program.graph, "rematerialize", order=(program, order)), alignment)
            if state + max(plan.live_bytes()) > most:
                return None
            total = Report.of(plan := pipeline.pack(plan)).total_bytes
            return (total, plan, pipeline.logs) if total <= most else None

        first = cheap_order(program) if trains else plain_order(program)
        found, rungs = attempt(first, budget), []
        if not found:
            rungs = ladder(program, first.peak)
            found = next(filter(None, (attempt(order, budget) for order in rungs)), None)
        if not found:
            for order in reversed([first, *rungs]):
                found = attempt(order, found[0] if found else math.inf) or found
        assert found
        return found[1:]

    def by_name(self, graph: Graph, names: Iterable[str]) -> Iterable[tuple[str, Graph | Plan]]:
        """The result after each of the named passes, as `graphc opt` and the golden tests run them."""
        subject: Graph | Plan = graph
        for name in names:
            if name in PLAN_PASSES:
                if isinstance(subject, Graph):
                    subject = assign_buffers(subject, Target("cpu").alignment)
                    try:
                        verify_plan(subject)
                    except GraphcError as error:
                        raise GraphcError(error.message, notes=["run insert-copies and schedule first"]) from None
            elif name not in GRAPH_PASSES:
                raise unknown("pass", name, GRAPH_PASSES | PLAN_PASSES)
            else:
                require(isinstance(subject, Graph), f"{name} must come before the passes that plan memory")
            subject = self._run(name, subject)
            yield name, subject
