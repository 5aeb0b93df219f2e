"""Goes back to just before a step whose loss was not finite, to see where that began.

A step overwrites its weights, so a run keeps a recent copy of them in a temporary file.
"""

from __future__ import annotations

import contextlib
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator

import numpy as np

from graphc.driver.feeds import sizes_of
from graphc.driver.non_finite import Cause, first_non_finite
from graphc.driver.step import Step, state_of
from graphc.driver.train import LOSS, shape_labels
from graphc.errors import GraphcError
from graphc.ir import Array, Variable
from graphc.ops.opaque import Opaque
from graphc.passes.train.optimizers import by_rate
from graphc.training.batches import Batch

LEAST_SECONDS, TIMES_THE_COST = 30, 200  # between two copies in one epoch


class Replay:
    def __init__(self, step: Step) -> None:
        self.step, self.state = step, state_of(step)
        self.is_possible = step.ranks == 1 and not any(
            isinstance(x.op, Opaque) for x in self.state.compiler.graph.nodes
        )
        self._files = contextlib.ExitStack()
        self._due = 0.0

    def close(self) -> None:
        with contextlib.suppress(OSError):  # it flushes what a full disk did not take
            self._files.close()

    def mark(self, offset: int, if_due: bool = False) -> None:
        """Copy the variables, as they are at this position in the epoch."""
        if not self.is_possible or (if_due and time.perf_counter() < self._due):
            return
        start = time.perf_counter()
        self.close()
        try:
            self._file = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            for slot in self.state.executor.machine.variables.values():
                self._file.writelines(slot.contents().byte_pieces())
            self._file.flush()
        except OSError:  # a full disk is no reason to stop training
            self.is_possible = False
        self._keys, self._offset, self._steps = list(self.state.executor.machine.variables), offset, self.step.steps
        self._due = start + max(LEAST_SECONDS, TIMES_THE_COST * (time.perf_counter() - start))

    def _marked(self) -> Iterator[tuple[str, Array]]:
        self._file.seek(0)
        for key in self._keys:
            type = self.state.executor.machine.variables[key].type
            yield key, np.frombuffer(self._file.read(type.nbytes), type.dtype.numpy).reshape(list(map(int, type.shape)))

    def cause(self, batch: Batch, again: Callable[[int], Iterator[tuple[Batch, int]]] | None) -> Cause | None:
        """Of the last step's loss. `again` gives the epoch's batches from a position, if they can be had again."""
        if not self.is_possible:
            return None
        if not again:  # older weights still show a fault of the batch
            return self._in_step(batch, dict(self._marked()), None)
        last = self.step.steps - 1
        try:
            cause = self._in_step(*self._go_to(last, again), None)
            if cause and isinstance(cause.node.op, Variable) and last > self._steps:  # the update before broke it
                cause = self._in_step(*self._go_to(last - 1, again), cause.node.op.key) or cause
        finally:
            self.step.steps = last + 1
        return cause

    def _go_to(self, steps: int, again: Callable[[int], Iterator[tuple[Batch, int]]]) -> tuple[Batch, dict[str, Array]]:
        """The next batch, and the variables."""
        slots, batches = self.state.executor.machine.variables, again(self._offset)
        with self.state.executor.updating():
            for key, array in self._marked():
                slots[key].write(array)
        self.step.steps = self._steps
        for batch, _ in itertools.islice(batches, steps - self._steps):
            self.step.run(batch)
        return next(batches)[0], {key: slot.read() for key, slot in slots.items()}

    def _in_step(self, batch: Batch, variables: dict[str, Array], key: str | None) -> Cause | None:
        """Of the loss, or of this variable's update."""
        compiler, train = self.state.compiler, self.step.train
        feeds = shape_labels(train, compiler, batch)
        graph = compiler.graph_at(compiler.first_sizes | sizes_of(feeds, compiler.inputs))
        rates = (
            {
                name: np.array(each.rate(self.step.steps // train.accumulate))
                for name, each in by_rate(train.optimizer).items()
            }
            if key
            else {}
        )
        root = graph.outputs[LOSS] if key is None else graph.updates.get(key)
        with contextlib.suppress(GraphcError, MemoryError):  # the caller has an error to report already
            return first_non_finite(graph, root, variables | rates | feeds) if root else None
        return None
