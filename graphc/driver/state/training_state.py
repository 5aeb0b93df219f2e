"""Holds all that training changes, and writes and reads its checkpoints."""

from __future__ import annotations

import copy
import dataclasses
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, cast

import numpy as np

from graphc.driver.compiling.compiler import Compiler
from graphc.driver.compiling.train import Train, evaluation
from graphc.driver.running.communicator import Tensors
from graphc.driver.running.executor import Executor
from graphc.driver.running.state_loading import set_weights
from graphc.driver.state.per_parameter import owner_in, owners, with_own_counts
from graphc.driver.stored import checkpoints
from graphc.driver.stored.checkpoints import Checkpoint
from graphc.ir import Array, Graph, Lazy, f32, i64
from graphc.ir.keys import ACCUMULATED, AVERAGE, HAS_AVERAGES, LOSS_SCALE, RANDOM, RESERVED, SCALING
from graphc.migrations.checkpoints import migrated_state
from graphc.passes.train.accumulate import LACKING_RUNS
from graphc.runtime.memory import upload
from graphc.support.errors import GraphcError, require
from graphc.support.files import PathLike, check_output, claiming
from graphc.support.signals import held, released

# The notes that belong to the weights, and so come back with them: what the data's integers were multiplied by, with
# their element types, the numbers of the classes, and the best figures that were kept.
SCALE, SCALED_TYPES, CLASSES, BEST = "scale", "scaled_types", "classes", "best"


class NotFiniteError(GraphcError):
    """A loss or a variable is not finite, so the state is not worth saving."""


class TrainingState:
    """Holds a step's variables and counts, and evaluates, saves and restores them."""

    def __init__(self, executor: Executor) -> None:
        self.executor, self.communicator = executor, executor.communicator
        self.source = self.compiler.model.source
        self.notes: dict[str, Any] = {}  # for each checkpoint, beside the model's options
        self.take_notes(self.source.notes)
        self._steps = 0
        self.evaluations = 0  # since the step last ran
        self.position: Mapping[str, Any] | None = None  # from the last `fit`, or the last checkpoint loaded
        self.last_saved: os.stat_result | None = None  # the checkpoint that `fit` wrote last
        self._claimed: set[str] = set()  # the files that a `fit` is keeping other runs from
        self._evaluators: dict[tuple[bool, bool], Compiler] = {}  # by whether they score, and read averages
        self._evaluated: tuple[Compiler, int] | None = None  # their source compiler, and its count of variables
        self._fitting: Graph | None = None
        self._first_owners = owners(executor.graph)

    @property
    def compiler(self) -> Compiler:
        return cast(Compiler, self.executor.plans)

    @property
    def steps(self) -> int:
        return self._steps

    @steps.setter
    def steps(self, steps: int) -> None:
        self._steps, self.evaluations = steps, 0

    def scalar(self, key: str, without: float) -> float:
        """Return the value of one of graphc's own variables, or `without` if the step has no variable of that key."""
        with self.executor.lock:
            slot = self.executor.machine.variables.get(key)
            return float(slot.read()) if slot else without

    def updates(self, accumulate: int) -> int:
        """Count the groups of runs that have ended, which is the place in the schedule of rates.

        `accumulate` is the number of runs in a full group. A group that an epoch's end cut short counts as one too.
        """
        return (self.steps + int(self.scalar(LACKING_RUNS, 0))) // accumulate if accumulate > 1 else self.steps

    def has_averages(self) -> bool:
        """Say whether the moving averages have begun. Until the first update, the parameters stand for them.

        Raise if the step keeps no averages.
        """
        require(
            HAS_AVERAGES in self.executor.machine.variables, "this step keeps no moving average: pass ema to gc.Train"
        )
        return bool(self.scalar(HAS_AVERAGES, 0))

    def averages(self) -> dict[str, Array]:
        """Return each parameter's moving average, under the parameter's key and in its type.

        There are none before the first update. Raise if the step keeps no averages.
        """
        live = self.executor.variables() if self.has_averages() else {}
        keys = [key for key in live if AVERAGE + key in live]
        return {key: live[AVERAGE + key].load().astype(live[key].type.dtype.numpy, copy=False) for key in keys}

    def evaluator(self, train: Train | None, ema: bool) -> Compiler:
        """Return the compiler for inference on the live variables, or with `ema` their averages.

        `train` adds its loss.
        """
        variables, kind = self.executor.machine.variables, (train is not None, ema and self.has_averages())
        if self._evaluated != (self.compiler, len(variables)):  # a new size may have brought more variables
            self._evaluators, self._evaluated = {}, (self.compiler, len(variables))
        if kind not in self._evaluators:
            live = {key: slot.type for key, slot in variables.items()}
            with released():
                self._evaluators[kind] = self.compiler.beside(*evaluation(self.compiler.model, train, live, kind[1]))
        return self._evaluators[kind]

    def fits(self, graph: Graph) -> bool:
        """Say whether this graph's updates can go on from the state. They cannot if it trains other parameters."""
        if graph is not self._fitting and owners(graph) == owners(self.executor.graph):
            self._fitting = graph
        return graph is self._fitting

    def count_per_parameter(self) -> None:
        """Compile the step again so that each parameter counts its own updates, and carry the state over."""
        executor = self.executor
        with held():
            with released():
                compiler = self.compiler.with_options(per_parameter=True)
            shared = {
                key: x
                for key, x in self._tensors().items()
                if key in executor.graph.variables or not key.startswith(RESERVED)
            }
            earlier = list(executor.graph.variables)
            executor.start(compiler)
            for key in earlier:  # the counts that all shared
                if key not in executor.graph.variables:
                    shared[key] = Lazy.of(shared[key].load())
                    del executor.machine.variables[key]
            own = with_own_counts(shared, executor.graph, {key: x.type for key, x in executor.variables().items()})
            set_weights(executor, {key: data for key, data in own.items() if key not in shared})

    def _tensors(self) -> dict[str, Lazy]:
        """Return the tensors that a checkpoint holds: the live variables, and the frozen weights."""
        return {**self.compiler.weights(), **self.executor.variables()}

    def _own_not_finite(self) -> str | None:
        """Return the key of a variable that is no longer finite on this rank, or None.

        A variable that starts with infinities, as a mask does, may keep them. Under a loss scale, accumulated gradients
        may overflow.
        """
        for key, slot in sorted(self.executor.machine.variables.items()):
            may_overflow = key.startswith(ACCUMULATED) and LOSS_SCALE in self.executor.machine.variables
            if not may_overflow and not all(np.isfinite(piece).all() for piece in slot.contents().pieces()):
                start = self.executor.graph.weights.get(key) or self.compiler.weights().get(key)
                now, first = slot.read(), start.load() if start else 0
                if any(kind(now).any() and not kind(first).any() for kind in (np.isnan, np.isinf)):
                    return key
        return None

    def not_finite(self) -> str | None:
        """Return the key of a variable that is no longer finite on some rank, or None. All ranks must call it."""
        key = self._own_not_finite()
        if not self.communicator.on_any_rank(key is not None):
            return None
        return key or "a part of the weights on another rank"

    def save(self, path: PathLike, position: Mapping[str, Any] | None) -> None:
        """Write a checkpoint with a loop's `position`. A state that is half updated or not finite is refused."""

        def write(tensors: Tensors) -> None:
            check_output(path, self.source.path, contents="a checkpoint")
            notes = self.notes | {"options": checkpoints.plain_options(self.source.options)}
            notes |= {"counts": {"per_parameter": True}} if self.compiler.options.per_parameter else {}
            with nullcontext() if os.path.realpath(path) in self._claimed else claiming(path):
                checkpoints.write(path, tensors, self.compiler.model.name, self.steps, position, notes)

        with self.executor.lock, held():
            self.executor.require_whole()
            with self.communicator.together() if self.communicator.has_split_variables else nullcontext():
                key = self._own_not_finite()
                require(not key, f"'{key}' is not finite after step {self.steps}, so {path} was not written")
            self.communicator.write_checkpoint(self._tensors(), write)

    @contextmanager
    def claiming(self, path: PathLike) -> Iterator[None]:
        """Keep other runs from writing the checkpoint at `path` during the block.

        Raise if another run has claimed it already.
        """
        with claiming(path):
            self._claimed.add(real := os.path.realpath(path))
            try:
                yield
            finally:
                self._claimed.remove(real)

    def read(self, path: PathLike) -> Checkpoint:
        """Read and check a checkpoint, and return it with a tensor for each of this step's variables.

        No variable changes its value. But the step compiles again if the checkpoint needs a count for each parameter.
        """
        has_own_counts, trains_more = False, False
        if self.communicator.rank == 0:
            with suppress(GraphcError):  # reading it whole reports that
                has_own_counts = bool(checkpoints.recorded(path, "counts").get("per_parameter"))
                stored = {owner_in(key, self.compiler.traces.first) for key in checkpoints.stored_keys(path)}
                trains_more = bool(self._first_owners) and stored - {None} > self._first_owners
        if self.communicator.on_any_rank(has_own_counts or trains_more) and not self.compiler.options.per_parameter:
            self.count_per_parameter()
        present, graph, traces = self._tensors(), self.executor.graph, self.compiler.traces
        types = {key: data.type for key, data in present.items()}
        # A checkpoint of another precision leaves the loss scale at its start. Only some sizes may draw random numbers.
        optional = dict.fromkeys(SCALING, f32[()])
        if RANDOM not in graph.variables and (traces.bound or traces.first.input_guards):
            optional[RANDOM] = i64[()]

        def adapt(stored: Mapping[str, Lazy]) -> Mapping[str, Lazy]:
            tensors = migrated_state(stored, types, traces.builder.folded_tables)
            is_shared = self.compiler.options.per_parameter and not has_own_counts
            is_whole = self._first_owners <= {owner_in(key, graph) for key in tensors}
            return with_own_counts(tensors, graph, types) if is_shared and is_whole else tensors

        def read_whole() -> Checkpoint:
            checkpoint = checkpoints.read(path, types, optional, adapt)
            tensors = {key: graph.weights.get(key, present[key]) for key in optional if key in types}
            kept = {key: data for key, data in checkpoint.tensors.items() if key in types or key == RANDOM}
            return dataclasses.replace(checkpoint, tensors=tensors | kept)

        with held():  # the reader would report a handler's exception as damage to the file
            return self.communicator.read_checkpoint(types, read_whole)

    def restore(self, checkpoint: Checkpoint) -> None:
        """Take the state of a checkpoint that `read` has returned."""
        executor = self.executor
        with executor.lock, held():
            if RANDOM in checkpoint.tensors and RANDOM not in executor.machine.variables:
                executor.machine.variables |= upload(executor.settings.device, {RANDOM: checkpoint.tensors[RANDOM]})
            set_weights(executor, checkpoint.tensors)
            self.steps, self.position = checkpoint.steps, copy.deepcopy(checkpoint.position)
            self.take_notes(checkpoint.notes, BEST)

    def take_notes(self, notes: Mapping[str, Any], *others: str) -> None:
        """Take over the data's scales and the names of its classes from a checkpoint's notes, and the notes named in
        `others`.

        Each replaces the step's own note of that name.
        """
        self.notes |= {name: notes[name] for name in (SCALE, SCALED_TYPES, CLASSES, *others) if name in notes}
