"""From a model's traces to a plan for each size. Nothing here allocates a plan's memory."""

from __future__ import annotations

import copy
import shlex
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from graphc.backend.dataflow import to_onnx
from graphc.backend.onnx_files import write_model
from graphc.backend.tuned import Tuned, write_tuned
from graphc.errors import GraphcError
from graphc.files import PathLike, check_output
from graphc.frontend.model import Model, Traces, needs_dims
from graphc.ir import Graph, Lazy, Sizes, TensorType
from graphc.ir.target import Target
from graphc.passes.pipelines import Pipeline
from graphc.passes.rewrite import PassLog
from graphc.plan import Plan, Report
from graphc.runtime.host import collector_paused
from graphc.units import format_bytes, parse_bytes

KEPT_PLANS = 64


@dataclass(frozen=True)
class Options:
    target: Target
    disabled: Collection[str] = ()
    memory_budget: int | str | None = None

    def pipeline(self) -> Pipeline:
        return Pipeline(self.disabled, self.target)


class Compiler:
    """One mode of one model. `optimize` runs once, with sizes open, and the rest once for each size."""

    def __init__(
        self, model: Model, traces: Traces, optimize: Callable[[Pipeline, Graph], Graph], options: Options
    ) -> None:
        self.model, self.traces, self.options = model, traces, options
        self.target = options.target
        self.trains = traces.builder.training
        self.size_note: str | None = None
        self.inputs: Mapping[str, TensorType] = traces.builder.input_types
        self.first_sizes = traces.smallest_sizes(model.dims)
        self.optimize = optimize
        self._pipeline = options.pipeline()
        self._plans: dict[tuple[int, ...], Plan] = {}
        self._first_trace = traces.at(self.first_sizes)
        self.graph = self._optimized(self._first_trace, self._pipeline)
        self.fixed_sizes = {name: n for name, n in self.first_sizes.items() if name not in self.graph.dim_names}

    @property
    def logs(self) -> list[PassLog]:
        """What the passes did for the first plan."""
        return self._pipeline.logs

    def source_graph(self, sizes: Sizes) -> Graph:
        return self.model._weighted(self.traces.at(sizes))

    @collector_paused()
    def _optimized(self, trace: Graph, pipeline: Pipeline) -> Graph:
        return self.optimize(pipeline, self.model._weighted(trace))

    def _graph_at(self, sizes: Sizes, pipeline: Pipeline) -> Graph:
        trace = self._first_trace if sizes == self.first_sizes else self.traces.at(sizes)
        return (self.graph if trace is self._first_trace else self._optimized(trace, pipeline)).bind(sizes)

    def plan(self, sizes: Sizes | None = None) -> Plan:
        sizes = self.first_sizes | dict(sizes or {})
        key = tuple(sizes.values())
        plan = self._plans.pop(key, None) or self._checked_plan(sizes)
        self._plans[key] = plan
        if len(self._plans) > KEPT_PLANS:
            del self._plans[next(iter(self._plans))]
        return plan

    def _checked_plan(self, sizes: Sizes) -> Plan:
        given = self.options.memory_budget
        plan = self.make_plan(
            sizes, None if given is None else parse_bytes(given), None if self._plans else self._pipeline
        )
        check_budget(plan, given, sizes)
        return plan

    @collector_paused()
    def make_plan(self, sizes: Sizes, budget: int | None, pipeline: Pipeline | None = None) -> Plan:
        """A new plan: the fastest within the budget, or else the smallest."""
        pipeline = pipeline or self.options.pipeline()
        return pipeline.plan(pipeline.lower(self._graph_at(sizes, pipeline)), self.trains, budget)

    def beside(self, traces: Traces, optimize: Callable[[Pipeline, Graph], Graph]) -> Compiler:
        """A compiler for inference that shares this one's variables."""
        return Compiler(self.model, traces, optimize, self.options)

    def with_weights(self, weights: Mapping[str, Lazy]) -> Self:
        other = copy.copy(self)
        other.model, other._plans, other._pipeline = self.model._with(weights), {}, self.options.pipeline()
        other.graph = other._optimized(self._first_trace, other._pipeline)
        return other

    def weights(self) -> Mapping[str, Lazy]:
        """The first value of each of the model's variables."""
        return self.model._first_values(self.traces)

    def write_portable(self, path: PathLike) -> None:
        """Standard ONNX, with the named dimensions that the model allows."""
        check_output(path, *self.model._source.files)
        if unsized := [name for name in self.traces.bound if name not in self.model.dims and not self.trains]:
            raise needs_dims(
                GraphcError(f"the model computes with {' and '.join(unsized)}, so a file holds one size"), unsized
            )
        write_model(*to_onnx(self.options.pipeline().export(self.graph)), path)

    def write_tuned(self, path: PathLike, state: Mapping[str, Lazy] | None = None) -> None:
        check_output(path, *self.model._source.files)
        write_tuned(Tuned(self.plan(), self._rebuild()), state or {}, path, self.model._source.folder)

    def _rebuild(self) -> str:
        """The command that makes the same tuned file. Where flags cannot say how, it is the call."""
        source, budget = self.model._source, self.options.memory_budget
        if source.flags is None or self.trains:
            return f"gc.compile(model{', train=train' * self.trains}).save(path)"
        words = [Path(str(source.path)).name, "--target", self.target.name]
        words += [word for name, size in self.first_sizes.items() for word in ("--dim", f"{name}={size}")]
        words += [word for name in self.options.disabled for word in ("--disable", name)]
        words += ["--memory-budget", str(budget)] * (budget is not None)
        return "graphc compile " + shlex.join([*words, *source.flags])


def inference_compiler(model: Model, options: Options) -> Compiler:
    return Compiler(model, model._inference, Pipeline.optimize, options)


def check_budget(plan: Plan, memory_budget: int | str | None, sizes: Sizes) -> None:
    if memory_budget is not None and (needed := Report.of(plan).total_bytes) > (budget := parse_bytes(memory_budget)):
        at = "".join(f" at {name}={size}" for name, size in sizes.items() if name.isidentifier())
        raise GraphcError(
            f"the plan{at} needs {format_bytes(needed)} ({needed} bytes), over the budget of {format_bytes(budget)}",
            notes=[f"the smallest budget that works is {needed} bytes; {-(-needed >> 20)}MiB will do"],
        )
