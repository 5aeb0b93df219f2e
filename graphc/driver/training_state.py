"""All that training changes, and its checkpoints."""

from __future__ import annotations

import copy
import dataclasses
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, cast

import numpy as np

from graphc.driver import checkpoints
from graphc.driver.checkpoints import Checkpoint
from graphc.driver.communicator import Tensors
from graphc.driver.compiler import Compiler
from graphc.driver.executor import Executor
from graphc.driver.state_loading import set_weights
from graphc.driver.train import Train, evaluation
from graphc.errors import require
from graphc.files import PathLike, check_output, claiming
from graphc.ir import Lazy
from graphc.ir.keys import ACCUMULATED, AVERAGE, HAS_AVERAGES, LOSS_SCALE, SCALING


class TrainingState:
    def __init__(self, executor: Executor) -> None:
        self.executor, self.communicator = executor, executor.communicator
        self.source = self.compiler.model._source
        self.notes: dict[str, Any] = {}  # for each checkpoint, beside the model's options
        self.steps = 0
        self.position: Mapping[str, Any] | None = None  # from the last `fit`, or the last checkpoint loaded
        self.last_saved: os.stat_result | None = None  # the checkpoint that `fit` wrote last
        self._claimed: set[str] = set()  # the files that a `fit` is keeping other runs from
        self._evaluators: dict[bool, Compiler] = {}
        self._evaluated: Compiler | None = None  # whose weights those have

    @property
    def compiler(self) -> Compiler:
        return cast(Compiler, self.executor.plans)

    @contextmanager
    def averaged(self, is_wanted: bool = True) -> Iterator[None]:
        """Meanwhile, each parameter holds its moving average. The two change places where their types allow."""
        slots = self.executor.machine.variables
        require(HAS_AVERAGES in slots or not is_wanted, "this step keeps no moving average: pass ema to gc.Train")
        if not is_wanted or not slots[HAS_AVERAGES].read():
            yield
            return
        pairs = [(slots[key.removeprefix(AVERAGE)], slot) for key, slot in slots.items() if key.startswith(AVERAGE)]
        wider = {average: average.read() for weight, average in pairs if weight.type != average.type}

        def exchange() -> None:
            with self.executor.updating():
                for weight, average in pairs:
                    own = weight.read()
                    weight.write(average.read())
                    average.write(own)

        self.executor.require_whole()
        exchange()
        try:
            yield
        finally:
            exchange()
            for average, exact in wider.items():
                average.write(exact)

    def evaluator(self, train: Train | None) -> Compiler:
        """The plans for inference on the live variables. With `train`, they also give its loss."""
        scored = train is not None
        if self._evaluated is not self.compiler:
            self._evaluators, self._evaluated = {}, self.compiler
        if scored not in self._evaluators:
            live = list(self.executor.machine.variables)
            self._evaluators[scored] = self.compiler.beside(*evaluation(self.compiler.model, train, live))
        return self._evaluators[scored]

    def _tensors(self) -> dict[str, Lazy]:
        """What a checkpoint holds."""
        return {**self.compiler.weights(), **self.executor.variables()}

    def require_finite(self, consequence: str) -> None:
        """Of this rank's variables. One that starts with infinities, as a mask does, may keep them."""
        for key, slot in sorted(self.executor.machine.variables.items()):
            may_overflow = key.startswith(ACCUMULATED) and LOSS_SCALE in self.executor.machine.variables
            if (
                key in self.executor.graph.weights
                and not may_overflow
                and not all(np.isfinite(piece).all() for piece in slot.contents().pieces())
            ):
                now, first = slot.read(), self.executor.graph.weights[key].load()
                is_new = [kind(now).any() and not kind(first).any() for kind in (np.isnan, np.isinf)]
                require(not any(is_new), f"'{key}' is not finite after step {self.steps}{consequence}")

    def save(self, path: PathLike, position: Mapping[str, Any] | None) -> None:
        def write(tensors: Tensors) -> None:
            check_output(path, self.source.path)
            notes = self.notes | {"options": checkpoints.plain_options(self.source.options)}
            with nullcontext() if os.path.realpath(path) in self._claimed else claiming(path):
                checkpoints.write(path, tensors, self.compiler.model.name, self.steps, position, notes)

        with self.executor.lock:
            self.executor.require_whole()
            with self.communicator.together() if self.communicator.has_split_variables else nullcontext():
                self.require_finite(f", so {path} was not written")
            self.communicator.write_checkpoint(self._tensors(), write)

    @contextmanager
    def claiming(self, path: PathLike) -> Iterator[None]:
        """Meanwhile, only this step may write the checkpoint."""
        with claiming(path):
            self._claimed.add(real := os.path.realpath(path))
            try:
                yield
            finally:
                self._claimed.remove(real)

    def read(self, path: PathLike) -> Checkpoint:
        types = {key: data.type for key, data in self._tensors().items()}

        def read_whole() -> Checkpoint:
            """One of another precision leaves the loss scale at its start."""
            checkpoint = checkpoints.read(path, types, self.compiler.traces.builder.folded_tables)
            scaling = {key: self.executor.graph.weights[key] for key in SCALING if key in types}
            tensors = {**scaling, **checkpoint.tensors}
            return dataclasses.replace(checkpoint, tensors={key: tensors[key] for key in types})

        return self.communicator.read_checkpoint(types, read_whole)

    def restore(self, checkpoint: Checkpoint) -> None:
        with self.executor.lock:
            set_weights(self.executor, checkpoint.tensors)
            self.steps, self.position = checkpoint.steps, copy.deepcopy(checkpoint.position)
