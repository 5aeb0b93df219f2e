"""Runs a model for a caller that keeps its own weights and loss, as PyTorch's autograd does.

Both passes are one plan, which pauses between them. So values are stored, recomputed and reused as in any step.
"""

from __future__ import annotations

import dataclasses
import functools
import threading
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any, cast

from graphc.driver.communicator import Communicator
from graphc.driver.compiler import Compiler, Options
from graphc.driver.executor import Executor
from graphc.driver.train import LOSS
from graphc.errors import require
from graphc.frontend.builder import Builder
from graphc.frontend.model import Model, Outputs
from graphc.ir import Array, Graph, Node, Result
from graphc.ops.gradient_marks import StopGradient
from graphc.ops.pause import Pause
from graphc.passes.pipelines import Pipeline
from graphc.passes.train.autodiff import GRAD
from graphc.runtime.pausing import PausingMachine
from graphc.runtime.settings import Settings


def sources_of(graph: Graph, names: Collection[str]) -> list[frozenset[str]]:
    """For each output, those of these inputs and variables that its gradient reaches."""
    leaves = graph.inputs | graph.variables
    found: dict[Node, frozenset[str]] = {leaves[name]: frozenset([name]) for name in names}
    for node in graph.nodes:
        if node not in found and any(type.dtype.is_float for type in node.types):
            reads = () if isinstance(node.op, StopGradient) else node.inputs
            reads = tuple(x for x in reads if x in found and (x.type.dtype.is_float or isinstance(node.op, Result)))
            found[node] = frozenset[str]().union(*(found[x] for x in reads))
    return [found[y] if y.type.dtype.is_float else frozenset() for y in graph.outputs.values()]


def _with_pause(gradients: Collection[str], b: Builder, outputs: Outputs) -> Outputs:
    """A loss whose gradient at each output is what the caller will give."""
    ys, graph = list(outputs.values()), b.finish("", {name: y.node for name, y in outputs.items()})
    wanted = tuple(index for index, needs in enumerate(sources_of(graph, gradients)) if needs)
    dys = b.emit_all(Pause(wanted), *ys)
    terms = [(ys[index] * StopGradient()(dy)).sum() for index, dy in zip(wanted, dys, strict=True)]
    return {LOSS: sum((term.astype(terms[0].dtype) for term in terms[1:]), terms[0])}


def _forward_only(pipeline: Pipeline, graph: Graph) -> Graph:
    return pipeline.optimize(graph, keep=graph.variables)


def _both_passes(gradients: Sequence[str], pipeline: Pipeline, graph: Graph) -> Graph:
    step = pipeline.step(pipeline.apply(_forward_only(pipeline, graph), "absorb-bias"), LOSS, None, gradients)
    return dataclasses.replace(step, outputs={name: y for name, y in step.outputs.items() if name != LOSS}).pruned()


class Runner:
    """Each forward pass that waits for its backward pass holds an arena. The next one reuses an idle arena."""

    def __init__(self, model: Model, gradients: Sequence[str], options: Options, settings: Settings) -> None:
        """`gradients` names inputs and variables. With none, there is no backward pass."""
        self._settings, self._pauses = settings, bool(gradients)
        if gradients:
            traces = model._traces(True, (), functools.partial(_with_pause, gradients))
            self._compiler = Compiler(model, traces, functools.partial(_both_passes, gradients), options)
        else:
            self._compiler = Compiler(model, model._inference, _forward_only, options)
        self._sessions: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()
        self._idle: list[Executor] = []
        self._lock = threading.Lock()

    def start(self, feeds: Mapping[str, Array], variables: Mapping[str, Array]) -> PausedRun:
        """The forward pass. It reads the variables where they lie, and so does the backward pass."""
        with self._lock:
            if not self._idle:
                machine = functools.partial(PausingMachine, self._settings, self._sessions, variables)
                self._idle.append(Executor(self._compiler, self._settings, Communicator(), "", machine))
            run = PausedRun(executor := self._idle.pop(), self._idle)
            run.machine.borrow(variables)
            call = executor.prepare(self._compiler, dict(feeds), sharded=False)
        if self._pauses:
            run.results = run.machine.run_to_pause(call.selection.plan, call.feeds, call.selection.sizes)
        else:
            run.results = list(executor.run(call).values())
            run.release()
        return run

    def release_idle_memory(self) -> None:
        with self._lock:
            for executor in self._idle:
                cast(PausingMachine, executor.machine).release_arena()


class PausedRun:
    """Its arena becomes idle after the backward pass, or when nothing refers to the run any more."""

    def __init__(self, executor: Executor, idle: list[Executor]) -> None:
        self.machine = cast(PausingMachine, executor.machine)
        self.results: list[Array] = []
        self.release = weakref.finalize(self, idle.append, executor)

    def take_results(self) -> list[Array]:
        results, self.results = self.results, []
        return results

    def finish(self, gradients: Sequence[Array | None], keeps: bool) -> dict[str, Array]:
        """The backward pass, from the gradient of each result. With `keeps`, there may be another."""
        require(self.release.alive, "this backward pass has run already: pass retain_graph=True to the first")
        try:
            return {name.removesuffix(GRAD): x for name, x in self.machine.resume(gradients, keeps).items()}
        finally:
            if not keeps:
                self.release()
