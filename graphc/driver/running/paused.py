"""Runs a model for a caller that keeps its own weights and loss, as PyTorch's autograd does.

Both passes are one plan, so values are stored, recomputed and reused as in any step. A `pause` node between the passes
ends a segment, and the run waits there for the gradients of the outputs. The pause also says which outputs have a
gradient, and masks keep the other outputs out of the sums.
"""

from __future__ import annotations

import dataclasses
import functools
import threading
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any, cast

from graphc.driver.compiling.compiler import Compiler
from graphc.driver.compiling.options import Options
from graphc.driver.running.communicator import Communicator, Feeds
from graphc.driver.running.executor import Executor
from graphc.frontend.definition import ModelDefinition
from graphc.frontend.library.losses import LOSS
from graphc.ir import Emitter, Graph, Value
from graphc.ops.gradient_marks import StopGradient
from graphc.ops.pause import Pause
from graphc.passes.pipelines import Pipeline
from graphc.passes.train.autodiff import GRAD
from graphc.passes.train.unused_outputs import UnusedOutputs
from graphc.runtime.pausing import Lent, PausingMachine
from graphc.runtime.settings import Settings


def _forward_only(pipeline: Pipeline, graph: Graph) -> Graph:
    return pipeline.optimize(graph, keep=graph.variables)


def _both_passes(wanted: tuple[int, ...], sources: Collection[str], pipeline: Pipeline, graph: Graph) -> Graph:
    """Return a graph of the forward pass, a pause and the backward pass.

    The pause gives the caller's gradients of the `wanted` outputs, and the graph's outputs are the gradients of the
    `sources`.
    """
    forward = pipeline.apply(_forward_only(pipeline, graph), "absorb-bias")
    emitter = Emitter.extending(forward)
    ys = [Value(emitter, y) for y in forward.outputs.values()]
    used, *dys = emitter.emit_all(Pause(wanted), *ys)
    terms = [(ys[index] * StopGradient()(dy)).sum() for index, dy in zip(wanted, dys, strict=True)]
    loss = sum((term.astype(terms[0].dtype) for term in terms[1:]), terms[0])
    step = dataclasses.replace(forward, nodes=tuple(emitter.nodes), outputs={LOSS: loss.node}, weights=emitter.weights)
    mask = UnusedOutputs(forward, [ys[index].node for index in wanted], used.node)
    step = pipeline.apply(step, "autodiff", loss=LOSS, inputs=[x for x in sources if x in step.inputs], mask=mask)
    # The pause's own result is an output, so that it stays even if no gradient is left to compute.
    gradients = {name: dx for name, dx in step.outputs.items() if name != LOSS}
    return pipeline.apply(dataclasses.replace(step, outputs={**gradients, "used": used.node}).pruned(), "join-slices")


class Runner:
    """Runs a model's forward passes.

    Each forward pass that waits for its backward pass holds an arena, and a new forward pass reuses an idle arena if
    there is any.
    """

    def __init__(
        self,
        model: ModelDefinition,
        wanted: Sequence[int],
        sources: Collection[str],
        options: Options,
        settings: Settings,
    ) -> None:
        """`wanted` holds the indices of the outputs that the caller may give gradients for.

        If it is empty, there is no backward pass. `sources` names the inputs and variables that those gradients go to.
        """
        self._settings, self._pauses = settings, bool(wanted)
        if wanted:
            both_passes = functools.partial(_both_passes, tuple(wanted), sources)
            self._compiler = Compiler(model, model.traces(training=True), both_passes, options)
        else:
            self._compiler = Compiler(model, model.inference, _forward_only, options)
        self._sessions: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()
        self._idle: list[Executor] = []
        self._lock = threading.Lock()

    def start(self, feeds: Mapping[str, Lent], variables: Mapping[str, Lent], results: Sequence[Lent]) -> PausedRun:
        """Run the forward pass, write its outputs into `results`, and return the run, which `finish` continues.

        The variables are read where they lie. No work on a GPU may still be waiting to touch the lent tensors, here or
        in `finish`, and none is left afterwards. If the runner has no backward pass, the run is over already, and
        `finish` must not be called.
        """
        with self._lock:
            if not self._idle:
                machine = functools.partial(PausingMachine, self._settings, self._sessions, variables)
                self._idle.append(Executor(self._compiler, self._settings, Communicator(), "", machine))
            run = PausedRun(executor := self._idle.pop(), self._idle)
            run.machine.borrow(variables)
            checked = executor.prepare(self._compiler, cast(Feeds, dict(feeds)), sharded=False)
        plan, sizes = checked.selection.plan, checked.selection.sizes
        if self._pauses:
            run.still_read = run.machine.run_to_pause(plan, checked.feeds, sizes, results)
        else:
            run.machine.run_into(plan, checked.feeds, sizes, results)
            run.release()
        return run

    def release_idle_memory(self) -> None:
        with self._lock:
            for executor in self._idle:
                cast(PausingMachine, executor.machine).release_arena()


class PausedRun:
    """Holds a forward pass that has run.

    Its arena becomes idle after the backward pass, or when nothing refers to it.
    """

    def __init__(self, executor: Executor, idle: list[Executor]) -> None:
        self.machine = cast(PausingMachine, executor.machine)
        self.still_read: Sequence[str] = ()  # the variables that the backward pass reads
        self.release = weakref.finalize(self, idle.append, executor)

    def finish(
        self, dys: Sequence[Lent | None], variables: Mapping[str, Lent], dxs: Mapping[str, Lent], keeps: bool
    ) -> None:
        """Run the backward pass from the gradient of each output, and write the results into the arrays `dxs`.

        `dxs` has one of the caller's arrays for each input or variable that wants a gradient. In `dys`, None marks an
        output without a gradient. `variables` has the caller's arrays for the variables that the backward pass reads.
        With `keeps`, there may be another backward pass.
        """
        assert self.release.alive
        try:
            self.machine.borrow(variables)
            self.machine.resume(dys, {name + GRAD: dx for name, dx in dxs.items()}, keeps)
        finally:
            if not keeps:
                self.release()
