"""Turns a model's traces into plans. Nothing here allocates a plan's memory."""

from __future__ import annotations

import copy
import dataclasses
import functools
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

from cachetools import LRUCache

from graphc.backend.tuned import Tuned
from graphc.driver.compiling import program_cache
from graphc.driver.compiling.fallbacks import Fallback, without_winograd, without_workspaces
from graphc.driver.compiling.options import Options
from graphc.driver.compiling.plan_cache import PlanCache
from graphc.driver.compiling.plans import StagedSelection
from graphc.driver.compiling.ranges import RangePlans
from graphc.driver.compiling.selection import Selection, input_ops
from graphc.driver.compiling.stages import StagePlans, Stages
from graphc.driver.stored.portable import write_portable
from graphc.driver.stored.size_checks import guards_to_check, with_size_checks
from graphc.driver.stored.tuned_files import save_tuned
from graphc.frontend.definition import ModelDefinition
from graphc.frontend.traces import Traces, needs_dims
from graphc.ir import ForeignType, Graph, Input, Lazy, Sizes, TensorType, ceil_div
from graphc.ir.target import Target
from graphc.ops.opaque import Opaque
from graphc.passes.lower.stages import Stage, needs_stages, require_one_stage
from graphc.passes.pipelines import Pipeline
from graphc.passes.rewrite import PassLog
from graphc.plan import Plan, Report
from graphc.runtime.host import available_bytes, compiling
from graphc.support.commands import compile_command
from graphc.support.errors import GraphcError, TooManyElementsError
from graphc.support.files import PathLike, check_output
from graphc.support.units import format_bytes, parse_bytes
from graphc.targets.portable import PORTABLE

KEPT_PLANS = 64  # for exact sizes
KEPT_STAGED = 8  # graphs in stages, of a model that is traced again for each size


class Compiler:
    """Makes and keeps the plans of one model in one mode, inference or training.

    `optimize` runs once, with sizes open, unless the model must be traced again for a size. Most sizes share one
    lowering, and run in plans for ranges. These get an exact plan instead:

    - the first sizes, which `report` describes;
    - sizes at which a value is empty, the model must be traced again, or the range's plan would be too large;
    - all sizes on several ranks or with `cuda_graph`.

    Which kind of plan a size gets depends on no earlier call.
    """

    def __init__(
        self, model: ModelDefinition, traces: Traces, optimize: Callable[[Pipeline, Graph], Graph], options: Options
    ) -> None:
        self.model, self.traces, self.options = model, traces, options
        self.target = options.target
        self.trains = traces.builder.is_step
        self.size_note = model.source.size_note
        self.takes_empty_inputs = traces.builder.imports_onnx and not self.trains  # as a cache before its first token
        self.inputs: Mapping[str, TensorType] = traces.builder.input_types
        self.first_sizes = traces.smallest_sizes(model.dims)
        self.optimize = optimize
        self._pipeline = options.pipeline()
        self._plans = PlanCache(KEPT_PLANS)
        self._stages: LRUCache[tuple[int, ...] | None, Stages | None] = LRUCache(KEPT_STAGED)
        self._written: frozenset[str] = frozenset()  # the keys that the graph of some size writes
        self._own_bytes = 0  # of the constants that only the trace of the latest sizes has
        self._open: Graph | None = None
        self._first_trace = traces.at(self.first_sizes)
        self.graph = self._optimized(self._first_trace, self._pipeline)
        self.fixed_sizes = {name: n for name, n in self.first_sizes.items() if name not in self.graph.dim_names}

    @property
    def logs(self) -> list[PassLog]:
        """The log of each pass that ran for the first plan."""
        return self._pipeline.logs

    def source_graph(self, sizes: Sizes) -> Graph:
        """Return the trace for these sizes, with the model's weights and before any pass."""
        return self.model.weighted(self.traces.at(sizes))

    @compiling()
    def _optimized(self, trace: Graph, pipeline: Pipeline) -> Graph:
        """Return the optimized graph of a trace.

        A variable that one size writes is no constant at any other size, so all earlier plans are dropped if this trace
        is the first to write some variable.
        """
        keeping = dataclasses.replace(pipeline, kept={*pipeline.kept, *self._written})
        graph = self.optimize(keeping, self.model.weighted(trace))
        is_news = any(key in trace.updates and key not in self._written for key in graph.updates)
        self._written |= graph.updates.keys() & trace.updates.keys()
        if is_news and trace is not self._first_trace:
            self.start_over()
        return graph

    def start_over(self) -> None:
        """Forget all plans, and optimize the first trace again."""
        self._plans, self._stages = PlanCache(KEPT_PLANS), LRUCache(KEPT_STAGED)
        self._pipeline, self._open = self.options.pipeline(), None
        self.graph = self._optimized(self._first_trace, self._pipeline)

    def _graph_at(self, sizes: Sizes, pipeline: Pipeline) -> Graph:
        trace = self._first_trace if sizes == self.first_sizes else self.traces.at(sizes)
        self._own_bytes = sum(x.type.nbytes for key, x in trace.weights.items() if key not in self._first_trace.weights)
        return (self.graph if trace is self._first_trace else self._optimized(trace, pipeline)).bind(sizes)

    def graph_at(self, sizes: Sizes) -> Graph:
        """Return the optimized graph with these sizes bound, not yet lowered."""
        return self._graph_at(sizes, self.options.pipeline())

    def _plannable_graph(self, sizes: Sizes, pipeline: Pipeline) -> Graph:
        graph = self._graph_at(sizes, pipeline)
        require_one_stage(graph)
        return graph

    def stages(self, sizes: Sizes | None = None) -> Stages | None:
        """Return the stages of the graph at these sizes, by default the first, or None if one plan can hold
        the graph.
        """
        if not self.graph.has(Opaque) and not any(isinstance(type, ForeignType) for type in self.inputs.values()):
            return None
        sizes = sizes or self.first_sizes
        is_first = sizes == self.first_sizes or self._has_first_trace(sizes)
        key = None if is_first else tuple(sizes.values())
        if key not in self._stages:
            graph = self.graph if is_first else self._optimized(self.traces.at(sizes), self.options.pipeline())
            plans_of = functools.partial(_stage_plans, self.options, self.trains, self.first_sizes)
            is_staged = needs_stages(graph)
            self._stages[key] = Stages(self.options.pipeline().before_stages(graph), plans_of) if is_staged else None
        return self._stages[key]

    def report(self) -> Report:
        stages = self.stages()
        return stages.report(self.first_sizes) if stages else Report.of(self.plan())

    def largest_plan(self) -> Plan:
        """Return the first plan or, for a graph in stages, the plan with the largest arena that is known
        before a run.
        """
        stages = self.stages()
        return max(stages.known_plans(self.first_sizes), key=lambda plan: plan.arena_bytes) if stages else self.plan()

    def _has_first_trace(self, sizes: Sizes) -> bool:
        """Say whether these sizes use the same open trace as the first sizes."""
        return self._first_trace is self.traces.first and self.traces.is_first_at(sizes)

    def select(self, sizes: Sizes, rows: tuple[int, ...] = ()) -> Selection | StagedSelection:
        """Return what runs these sizes: the graph's stages, a plan for a range that holds the sizes, or an exact plan.

        `rows` holds each rank's share of the batch, and is empty for the usual shares or a single process.
        """
        sizes = self.first_sizes | dict(sizes)
        if stages := self.stages(sizes):
            return StagedSelection(stages, {key: op.bind(sizes) for key, op in input_ops(stages.graph).items()}, sizes)
        if self._may_share_a_plan(sizes):
            graph = self._open_graph()
            open_sizes = {name: sizes[name] for name in graph.dim_names}
            lower = functools.partial(_range_plans, self.options, self.trains, graph)
            if selection := self._plans.in_a_range(open_sizes, lower):
                return selection
        return Selection.of(self.plan(sizes))

    def _may_share_a_plan(self, sizes: Sizes) -> bool:
        """Say whether these sizes may run in a plan for a range.

        The answer depends on the sizes alone, so that no result depends on earlier calls.
        """
        if sizes == self.first_sizes or self.options.exact_plans_only:
            return False
        return self.traces.is_first_at(sizes)

    def _open_graph(self) -> Graph:
        """Return the optimized graph with the most open sizes. The first sizes may have needed a trace of their own."""
        if self._first_trace is self.traces.first:
            return self.graph
        self._open = self._open or self._optimized(self.traces.first, self.options.pipeline())
        return self._open

    def plan(self, sizes: Sizes | None = None, rows: tuple[int, ...] = ()) -> Plan:
        """Return the plan for exactly these sizes, by default the first. Raise if it exceeds the budget.

        A graph that needs stages is an error too. The plan is kept for later calls. `rows` holds each rank's share of
        the batch, and is empty for the usual shares or a single process.
        """
        sizes = self.first_sizes | dict(sizes or {})
        key = (tuple(sizes.values()), rows)
        if plan := self._plans.exact(key):
            return plan
        plan = self.fit_plan(sizes, self.options.budget_bytes, None if self._plans.has_exact else self._pipeline, rows)
        check_budget(plan, self.options.memory_budget, sizes)
        return self._plans.keep(key, plan, self._own_bytes)

    def fit_plan(
        self, sizes: Sizes, budget: int | None, pipeline: Pipeline | None = None, rows: tuple[int, ...] = ()
    ) -> Plan:
        """Return a new exact plan, with slower kernels that need less memory if the usual ones exceed the budget.

        The result may still exceed the budget. If the slower kernels make it fit, it warns, and if it gave up
        Winograd's convolutions, so do the compiler's later plans. The arguments are those of `make_plan`.
        """
        pipeline = pipeline or self.options.pipeline()
        first_log = len(pipeline.logs)
        plan = self.make_plan(sizes, budget, pipeline, rows)
        if budget is None or Report.of(plan).total_bytes <= budget or not (fallback := self._fallback_from(plan)):
            return plan
        leaner = self.make_plan(sizes, budget, other := fallback.options.pipeline(), rows)
        if Report.of(leaner).total_bytes >= Report.of(plan).total_bytes:
            return plan
        if Report.of(leaner).total_bytes <= budget:
            warnings.warn(f"the budget of {format_bytes(budget)} has no room for {fallback.reason}", stacklevel=1)
            self.options = fallback.options if fallback.lasts else self.options
        pipeline.logs[first_log:] = other.logs
        return leaner

    def _fallback_from(self, plan: Plan) -> Fallback | None:
        """Return the slower kernels to try for a plan that exceeds its budget, or None if there are none."""
        # The program's other plans would keep their filters, so only its first plan may give up Winograd's.
        is_first_inference = not self.trains and self._plans.is_empty
        return without_workspaces(plan, self.options) or (
            without_winograd(self.graph, self.options) if is_first_inference else None
        )

    @compiling()
    def make_plan(
        self, sizes: Sizes, budget: int | None, pipeline: Pipeline | None = None, rows: tuple[int, ...] = ()
    ) -> Plan:
        """Return a new exact plan with the pipeline's kernels: the fastest within the budget, or else the smallest.

        `pipeline` gets the passes' logs, and is by default a new one from the options. `rows`, each rank's share of the
        batch, matters only on several ranks. A graph that needs stages is an error.
        """
        pipeline = pipeline or self.options.pipeline()
        return program_cache.lowered_and_planned(pipeline, self._plannable_graph(sizes, pipeline), self.trains, budget)

    @compiling()
    def make_range_plan(self, budget: int | None) -> Plan:
        """Return a new plan for all sizes up to the first ones, with the kernels that every range has."""
        graph = program_cache.lowered(self.options.pipeline(), self._open_graph())
        graph = dataclasses.replace(graph, bounds={name: self.first_sizes[name] for name in graph.dim_names})
        return program_cache.planned(self.options.pipeline(), graph, self.trains, budget)

    def bounded_inputs(self, sizes: Sizes) -> dict[str, Input]:
        """Return the input ops at these sizes, with the valid range of each input that holds indices."""
        pipeline = self.options.pipeline()
        return input_ops(pipeline.apply(self._graph_at(self.first_sizes | dict(sizes), pipeline), "bound-indices"))

    def beside(self, traces: Traces, optimize: Callable[[Pipeline, Graph], Graph]) -> Compiler:
        """Return a compiler for inference on this compiler's variables, with the same model and options.

        `optimize` turns one of the inference's `traces`, with its weights, into the optimized graph.
        """
        return Compiler(self.model, traces, optimize, self.options)

    def with_weights(self, weights: Mapping[str, Lazy], shared: Collection[str] = ()) -> Self:
        """Return a copy of the compiler with these weights replaced, and no plans yet.

        `shared` adds to the keys that stay variables.
        """
        other = copy.copy(self)
        other.options = dataclasses.replace(self.options, shared=self.options.shared.union(shared))
        other.model = self.model.with_weights(weights)
        other.start_over()
        return other

    def with_options(self, **changes: Any) -> Self:
        """Return a compiler for the same traces and weights, with these fields of `Options` changed."""
        other = copy.copy(self)
        other.options = dataclasses.replace(self.options, **changes)
        other.start_over()
        return other

    def weights(self) -> Mapping[str, Lazy]:
        """Return the first value of each of the model's variables."""
        return self.model.first_values(self.traces)

    def write_portable(self, path: PathLike, opset: int | None = None) -> None:
        """Write the model as standard ONNX, with each named dimension open that the model allows to be.

        An ONNX source is traced once more for this, to keep the nodes that a runtime has one kernel for. The file of
        any other source gets checks of its sizes. With no `opset`, it takes that of an ONNX source or the default, or
        another if that lacks an op. It sets `fixed_sizes` to the dimensions that became numbers in the file.
        """
        check_output(path, *self.model.source.files, contents="an ONNX model")
        traces, graph = self.traces, self.graph
        if traces.builder.imports_onnx and not self.trains:
            traces = self.model.traces(training=False, for_file=True)
            trace = traces.at(self.first_sizes) if traces.bound else traces.first
            graph = dataclasses.replace(self.options.pipeline(), target=PORTABLE).optimize(self.model.weighted(trace))
        if unsized := [name for name in traces.bound if name not in self.model.dims and not self.trains]:
            raise needs_dims(
                GraphcError(f"the model computes with {' and '.join(unsized)}, so a file holds one size"), unsized
            )
        self.fixed_sizes = {name: n for name, n in self.first_sizes.items() if name not in graph.dim_names}
        header = self.model.source.header
        if header is None:  # the file that replaces an ONNX source takes the sizes that its nodes take, as that did
            graph = with_size_checks(graph, guards_to_check(traces, self.first_sizes))
        # Where a kept node has no form at the opset, graphc's own ops may have one.
        is_spare = header is not None and graph is not self.graph and self.graph.dim_names == graph.dim_names
        write_portable(
            [graph, self.graph] if is_spare else [graph],
            self.options.pipeline(),
            path,
            opset,
            header,
            is_open=not self.fixed_sizes,
            trains=self.trains,
            trace=self.model.weighted(traces.first),
            undecided=traces.builder.undecided,
        )

    def write_tuned(self, path: PathLike, state: Mapping[str, Lazy] | None = None) -> None:
        """Write a tuned file, with the plan for the sizes that the model was loaded with.

        `state` holds the present values of the variables. Without it, the file gets their first values.
        """
        check_output(path, *self.model.source.files, contents="an ONNX model")
        source, options = self.model.source, self.options
        rebuild = f"gc.compile(model{', train=train' if self.trains else ''}).save(path)"
        if source.loaded_by and not self.trains:
            rebuild = compile_command(
                source.loaded_by,
                self.target.name,
                self.first_sizes,
                options.disabled,
                options.memory_budget,
                _kernels_flag(self.target),
                options.precision,
            )
        save_tuned(Tuned(self.plan(), rebuild), state or {}, path, source.folder)


@compiling()
def _plan_range(options: Options, trains: bool, graph: Graph) -> Plan | None:
    """Plan a lowered graph at its bounds.

    Return None if the plan is too large for the budget, a kernel or this machine.
    """
    budget = options.budget_bytes
    try:
        plan = program_cache.planned(options.pipeline(), graph, trains, budget)
    except TooManyElementsError:
        return None
    report, free = Report.of(plan), available_bytes() if options.target.name != "cuda" else None
    fits_budget = budget is None or report.total_bytes <= budget
    return plan if fits_budget and (free is None or report.arena_bytes <= free) else None


@compiling()
def _range_plans(options: Options, trains: bool, graph: Graph) -> RangePlans:
    return RangePlans(program_cache.lowered(options.pipeline(), graph), functools.partial(_plan_range, options, trains))


@compiling()
def _exact_plan(options: Options, trains: bool, graph: Graph) -> Plan:
    plan = program_cache.lowered_and_planned(options.pipeline(), graph, trains, options.budget_bytes)
    check_budget(plan, options.memory_budget, {})
    return plan


def _stage_plans(options: Options, trains: bool, first_sizes: Sizes, stage: Stage) -> StagePlans:
    return StagePlans(
        stage,
        functools.partial(_exact_plan, options, trains),
        functools.partial(_range_plans, options, trains),
        first_sizes,
    )


def _kernels_flag(target: Target) -> str:
    """Return the value of the `kernels` argument that selects this target's kernels."""
    return "auto" if target.generators or target.name == PORTABLE.name else "stock"


def inference_compiler(model: ModelDefinition, options: Options) -> Compiler:
    return Compiler(model, model.inference, Pipeline.optimize, options)


def check_budget(plan: Plan, memory_budget: int | str | None, sizes: Sizes) -> None:
    """Raise if the plan exceeds the budget, and name the smallest budget that works.

    `sizes` are only for the message.
    """
    if memory_budget is not None and (needed := Report.of(plan).total_bytes) > (budget := parse_bytes(memory_budget)):
        at = "".join(f" at {name}={size}" for name, size in sizes.items())
        raise GraphcError(
            f"the plan{at} needs {format_bytes(needed)} ({needed} bytes), over the budget of {format_bytes(budget)}",
            notes=[f"the smallest budget that works is {needed} bytes; {ceil_div(needed, 2**20)}MiB will do"],
        )
