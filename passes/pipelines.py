"""The orders in which the passes run."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, cast

from graphc.backend.target import Target
from graphc.discovery import import_all
from graphc.errors import GraphcError, require, unknown
from graphc.ir import Graph, Op, f32
from graphc.ir.keys import matches
from graphc.ir.verify import verify
from graphc.ops.convolution import ConvTranspose, ConvWeightGrad
from graphc.ops.pooling import MaxPoolGrad
from graphc.ops.reductions import ReduceMean
from graphc.passes.lower.cuda_limits import check_cuda_limits
from graphc.passes.memory.assign_buffers import assign_buffers
from graphc.passes.memory.budget import fit_budget
from graphc.passes.registry import PASSES
from graphc.passes.rewrite import Log
from graphc.passes.train.apply_updates import Groups
from graphc.passes.train.autodiff import GRAD
from graphc.passes.train.optimizers import Optimizer
from graphc.plan import Plan
from graphc.plan.verify import verify_plan

import_all("graphc.passes")

FILTER_GROWTH = 16  # allows for a filter in Winograd's form
OPTIONAL = tuple(name for name, each in PASSES.items() if each.optional)
_OPTIMIZING = sorted((each.optimize_at, name) for name, each in PASSES.items() if each.optimize_at is not None)


def left_out(names: Iterable[str], inplace: bool, reuse: bool) -> list[str]:
    """The passes to disable: those named, and those whose switch is off."""
    return [*names, *["in-place"] * (not inplace), *["reuse"] * (not reuse)]


def _returning(graph: Graph, wanted: Callable[[str], bool]) -> Graph:
    return dataclasses.replace(graph, outputs={name: node for name, node in graph.outputs.items() if wanted(name)})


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
        result = PASSES[name].function(subject, log, **options)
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
        return self.apply(graph, *(name for _, name in _OPTIMIZING))

    def before_training(self, graph: Graph) -> Graph:
        """The forward graph, with its frozen part optimized as in inference."""
        return self.apply(self.optimize(graph, keep=graph.trainable), "absorb-bias")

    def step(
        self,
        forward: Graph,
        loss: str,
        optimizer: Optimizer | None,
        gradients: Sequence[str],
        split: Groups | None = None,
    ) -> Graph:
        """A whole step, which returns the forward graph's outputs and the gradients asked for.

        On ranks, `split` says which ranks share each variable, and `loss` is an output only for this purpose.
        """
        inputs = [name for name, x in forward.inputs.items() if x.type.dtype is f32 and matches(name, gradients)]
        step = self.apply(forward, "autodiff", loss=loss, inputs=inputs)
        if split is not None:
            step = _returning(self.apply(step, "bucket-gradients"), lambda name: name != loss)
        if optimizer:
            return self.apply(step, "apply-updates", optimizer=optimizer, keep=gradients, split=split)
        return _returning(
            step, lambda name: name in forward.outputs or matches(name.removesuffix(GRAD), gradients or ["*"])
        )

    def compile(self, graph: Graph, target: Target, trains: bool, budget: int | None, is_part: bool = False) -> Plan:
        plan = self.plan(self.lower(graph, target, is_part), target.alignment, trains, budget)
        if target.name == "cuda":
            check_cuda_limits(plan)
        return plan

    def standardize(self, graph: Graph, target: Target, keep: tuple[type[Op], ...] = ()) -> Graph:
        """Leave only ops that are one kernel on the target, and those in `keep`."""
        graph = self.apply(graph, "expand", fused=target.name != "portable", keep=keep)
        return self.apply(graph, "exact-integers", "simplify", "cse", "fold-constants", "simplify", "cse")

    def export(self, graph: Graph) -> Graph:
        """From an optimized graph to the nodes of a portable file."""
        return self.standardize(self.apply(graph, "refuse-negative-labels"), Target("portable"))

    def lower(self, graph: Graph, target: Target, is_part: bool = False) -> Graph:
        """From an optimized graph with bound dimensions to the kernels of a target.

        A rank's part of a graph has had its indices bounded while it was whole.
        """
        have_fast_forms = (ConvTranspose, ConvWeightGrad, MaxPoolGrad, ReduceMean) if target.block else ()
        graph = self.standardize(graph, target, have_fast_forms)
        graph = self.apply(graph if is_part else self.apply(graph, "bound-indices"), "return-checks")
        if target.name == "cuda":
            graph = self.apply(graph, "guard-extremes", "merge-axes")
        if target.block:
            graph = self.apply(graph, "select-algorithms", "block-layout", block=target.block)
            graph = self.apply(graph, "expand", only=(ReduceMean,))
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
            plan, chosen = fit_budget(graph, alignment, trains, budget, lambda: Pipeline(self.disabled))
            self.logs += chosen.logs
        verify_plan(plan)
        return plan

    def place(self, graph: Graph, alignment: int) -> Plan:
        return cast(Plan, self._run("in-place", assign_buffers(graph, alignment)))

    def pack(self, plan: Plan) -> Plan:
        return cast(Plan, self._run("reuse", plan))

    def by_name(self, graph: Graph, names: Iterable[str]) -> Iterable[tuple[str, Graph | Plan]]:
        """The result after each of the named passes, as `graphc opt` and the golden tests run them."""
        subject: Graph | Plan = graph
        for name in names:
            if name not in PASSES:
                raise unknown("pass", name, PASSES)
            if PASSES[name].on_plan:
                if isinstance(subject, Graph):
                    subject = assign_buffers(subject, Target("cpu").alignment)
                    try:
                        verify_plan(subject)
                    except GraphcError as error:
                        raise GraphcError(error.message, notes=["run insert-copies and schedule first"]) from None
            else:
                require(isinstance(subject, Graph), f"{name} must come before the passes that plan memory")
            subject = self._run(name, subject)
            yield name, subject
