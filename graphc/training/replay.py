"""Takes a run back to the last good state after a loss or a weight that is not finite, and finds where that began.

A step overwrites its weights. So a run keeps a recent copy of them in a temporary file, and runs the steps since again.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any, NamedTuple

import numpy as np

from graphc.driver.compiling.train import shape_labels
from graphc.driver.feeds import sizes_of
from graphc.driver.running.non_finite import Cause, first_non_finite
from graphc.driver.state.per_parameter import with_own_counts
from graphc.driver.step import Step, rates_of, state_of, updates_of_group
from graphc.frontend.library.losses import LOSS
from graphc.ir import Array, Lazy, static
from graphc.ops.opaque import Opaque
from graphc.passes.train.accumulate import ENDS_GROUP
from graphc.runtime.device import Slot
from graphc.support.errors import GraphcError
from graphc.support.signals import held
from graphc.training.batches import Batch
from graphc.training.position import Position

LEAST_SECONDS, TIMES_THE_COST = 30, 200  # the least gap between two copies in one epoch
LOGGED_BYTES = 256 << 20  # of a loader's batches since the last copy; past that, a new copy is due
FREE_SECONDS, SHARE_OF_TIME = 2, 0.02  # that a run may spend on such batches, and on copies before their time
RUNAWAY = 10  # the weights have run away once a batch's loss exceeds this many times (its earlier loss + 1)
Again = Callable[[int], Iterator[tuple[Batch, int]]]  # gives an epoch's batches from an offset on


class _Stored:
    """Keeps tensors in a nameless temporary file. Writing may raise OSError."""

    def __init__(self) -> None:
        self._file: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        self.size = 0

    def add(self, dtype: np.dtype, shape: tuple[int, ...], pieces: Iterable[Any]) -> Callable[[], Array]:
        """Write one tensor's bytes, and return the function that reads it back."""
        start, size = self.size, dtype.itemsize * math.prod(shape)
        self.size += size
        self._file.writelines(pieces)
        self._file.flush()

        def load() -> Array:
            self._file.seek(start)
            return np.frombuffer(self._file.read(size), dtype).reshape(shape)

        return load

    def add_variable(self, slot: Slot) -> Lazy:
        type = slot.type
        return Lazy(type, self.add(type.dtype.numpy, static(type.shape), slot.contents().byte_pieces()))

    def close(self) -> None:
        with contextlib.suppress(OSError):  # it flushes what a full disk did not take
            self._file.close()


class _Done(NamedTuple):
    """Records a step that has run since the copy, so that it can be run again."""

    batch: Mapping[str, Callable[[], Array]] | None  # None if the data gives it again
    options: Batch  # its rates, and whether it ended a group
    loss: float
    position: Position  # after it


class Outcome(NamedTuple):
    """Says where a run has gone back to, and which op first gave a value that is not finite, if that was found."""

    position: Position  # of the state that the step now has
    cause: Cause | None


class Replay:
    """Keeps the last copy of a step's variables, and what it takes to run the steps since then again."""

    def __init__(self, step: Step) -> None:
        self.step, self.state = step, state_of(step)
        self._file: _Stored | None = None  # None while there is no copy
        self._done: list[_Done] = []
        self._began, self._spent, self._due = time.perf_counter(), 0.0, 0.0

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None

    def is_due(self) -> bool:
        """Say whether to copy the variables now: when that costs little beside the steps since the last copy, or once
        those steps cannot be run again.
        """
        now = time.perf_counter()
        is_needed = self._file is not None and not self._follows(0) and self._can_afford(now)
        return self.state.communicator.on_any_rank(now > self._due or is_needed)

    def _follows(self, new: int) -> bool:
        """Say whether only the noted steps, and `new` more steps, have written the variables since the copy."""
        count = len(self._done) + new
        return (self.step.steps, updates_of_group(self.step)) == (self._steps + count, self._updates + count)

    def _can_afford(self, now: float) -> bool:
        return self._spent < FREE_SECONDS + SHARE_OF_TIME * (now - self._began)

    def mark(self, position: Position, again: Again | None) -> None:
        """Copy the variables, which must be finite, as they are at this position.

        `again` gives the epoch's batches once more, and is None if `note` must store them. The earlier copy and the
        noted steps are dropped. If the file cannot be written, there is no copy, and no error.
        """
        start = time.perf_counter()
        with held():
            self.close()
            self._position, self._steps, self._again, self._done = position.copy(), self.step.steps, again, []
            self._updates, self._logged = updates_of_group(self.step), 0
            try:
                self._file = _Stored()
                slots = self.state.executor.machine.variables
                self._copy = {key: self._file.add_variable(x) for key, x in slots.items()}
            except OSError:  # a full disk is no reason to stop training
                self.close()
        cost = time.perf_counter() - start
        self._spent, self._due = self._spent + cost, start + max(LEAST_SECONDS, TIMES_THE_COST * cost)

    def note(self, batch: Batch, loss: Array, position: Position) -> None:
        """Remember the step that has just run, unless an earlier step is missing or storing its batch would cost too
        much.
        """
        if not self._file or not self._follows(1):
            return
        logged, start = None, time.perf_counter()
        if not self._again:
            self._logged += sum(x.nbytes for x in batch.values())
            has_objects = any(x.dtype.hasobject for x in batch.values())
            if self._logged > LOGGED_BYTES or has_objects or not self._can_afford(start):
                return
            try:
                logged = {name: self._file.add(x.dtype, x.shape, [x.tobytes()]) for name, x in batch.items()}
            except OSError:  # the disk is full
                return
            self._spent += time.perf_counter() - start
        self._done.append(_Done(logged, self._options(batch), _size_of(loss), position.copy()))

    def _options(self, batch: Batch) -> Batch:
        ending = {ENDS_GROUP: batch[ENDS_GROUP]} if ENDS_GROUP in batch else {}
        return ending | rates_of(self.step)

    def go_back(self, bad: Batch | None) -> Outcome | None:
        """Give the step its last good state, and return the outcome, or None if there is no copy.

        That is the state just before the step that went wrong or, if the weights had already run away by then, the
        copy. `bad` is the batch whose loss was not finite, if there was such a batch.
        """
        communicator = self.state.communicator
        if communicator.on_any_rank(self._file is None):
            return None
        del self._done[communicator.least(len(self._done)) :]
        is_next = self._steps + len(self._done) + 1 == self.step.steps  # else the state before it cannot be had again
        bad = bad | self._options(bad) if bad and is_next else None
        count, broken = len(self._done), self._go_to(len(self._done))
        if broken:
            count, bad, broken = self._first_to_break()
            self._go_to(count)
        cause = self._cause(bad, broken) if bad else None
        if count:
            count = 0 if self._has_run_away() else count
            self._go_to(count)
        return Outcome(self._done[count - 1].position if count else self._position, cause)

    def _feeds(self) -> Iterator[Batch]:
        """Yield the feeds of each step since the copy."""
        fresh = self._again(self._position.offset) if self._again else iter(())
        for done in self._done:
            batch = next(fresh)[0] if done.batch is None else {name: load() for name, load in done.batch.items()}
            yield batch | done.options

    def _go_to(self, count: int) -> str | None:
        """Restore the copy, and run this many steps again.

        Return the key of a variable that is then not finite, or None.
        """
        executor, copy = self.state.executor, self._copy
        with executor.lock, executor.updating():
            if self.state.compiler.options.per_parameter:
                copy = with_own_counts(copy, executor.graph)
            for key in copy.keys() & executor.machine.variables.keys():
                executor.machine.variables[key].fill(copy[key])
            self.step.steps = self._steps
        for feeds in itertools.islice(self._feeds(), count):
            self.step.run(feeds)
        return self.state.not_finite()

    def _first_to_break(self) -> tuple[int, Batch | None, str | None]:
        """Find the first step since the copy that leaves a variable not finite.

        Return the number of steps before it, its feeds and that variable's key, or `0, None, None` if there is no such
        step.
        """
        if not self._go_to(0):
            for count, feeds in enumerate(self._feeds()):
                self.step.run(feeds)
                if key := self.state.not_finite():
                    return count, feeds, key
        return 0, None, None

    def _has_run_away(self) -> bool:
        """Say whether the first batch since the copy now has a far larger loss than it had. This runs the step."""
        loss = _size_of(self.step.run(next(self._feeds()))[LOSS])
        return math.isfinite(self._done[0].loss) and not loss <= RUNAWAY * (self._done[0].loss + 1)

    def _cause(self, feeds: Batch, key: str | None) -> Cause | None:
        """Run the next step in NumPy, and return the op that spoils its loss or the update of the variable `key`.

        None means that no op was found, as on several ranks or with opaque nodes.
        """
        compiler = self.state.compiler
        if self.step.ranks > 1 or compiler.graph.has(Opaque):
            return None
        feeds = shape_labels(self.step.train, compiler, feeds)
        graph = compiler.graph_at(compiler.first_sizes | sizes_of(feeds, compiler.inputs))
        variables = {name: slot.read() for name, slot in self.state.executor.machine.variables.items()}
        root = graph.outputs[LOSS] if key is None else graph.updates.get(key)
        with contextlib.suppress(GraphcError, MemoryError):  # the caller has an error to report already
            return first_non_finite(graph, root, variables | feeds) if root else None
        return None


def _size_of(loss: Array) -> float:
    return abs(float(loss.mean() if loss.ndim else loss))
