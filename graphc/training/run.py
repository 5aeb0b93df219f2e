"""The epochs and the steps of one call of `gc.fit`."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from operator import methodcaller

import numpy as np
from rich.progress import Progress

from graphc.driver.step import Step, rates_of, state_of
from graphc.driver.train import LOSS
from graphc.errors import GraphcError, require
from graphc.ir.keys import LOSS_SCALE
from graphc.passes.train.loss_scaling import LEAST_SCALE
from graphc.signals import deferred
from graphc.training.batches import Batch, Batches
from graphc.training.callbacks import Callback
from graphc.training.metrics import Measures, MetricsFile, Record, Tally, describe, progress_bar
from graphc.training.position import Position
from graphc.training.prefetch import run_all
from graphc.training.replay import Replay
from graphc.training.saving import ADVICE, Saver

MOST_LOST_STEPS = 10


class _NotFiniteError(GraphcError):
    """The weights are then not worth saving."""


@dataclass
class Run:
    step: Step
    position: Position
    saver: Saver
    max_steps: int | None
    save_every: int | None
    callbacks: Sequence[Callback]
    measures: Measures
    evaluates_ema: bool
    is_ended: bool = False  # by a callback
    signals: list[int] = field(default_factory=list)
    stopped: bool = False
    lost_in_a_row: int = 0  # steps whose loss was not finite

    def stops(self) -> bool:
        """All ranks stop at the same step, whichever got the signal."""
        self.stopped = state_of(self.step).communicator.on_any_rank(bool(self.signals))
        return self.stopped

    def _has_steps_left(self) -> bool:
        return not self.is_ended and (self.max_steps is None or self.step.steps < self.max_steps)

    def _tell(self, event: Callable[[Callback], bool | None]) -> None:
        """Every callback hears of it, even after one has asked for the end."""
        if self.callbacks:
            with state_of(self.step).communicator.together():
                answers = [event(each) for each in self.callbacks]
            self.is_ended |= state_of(self.step).communicator.on_any_rank(any(answers))

    def train(
        self, epochs: int, batches: Batches, held_out: Batches | None, log: MetricsFile | None, progress: bool
    ) -> list[Record]:
        step, position, history = self.step, self.position, []
        with (
            deferred(signal.SIGINT, signal.SIGTERM) as self.signals,
            progress_bar(progress) as bar,
            ExitStack() as ends,
        ):
            self.replay = ends.enter_context(closing(Replay(step)))
            for each in self.callbacks:
                ends.callback(each.on_end, step)
            self._tell(lambda each: each.on_start(step, list(position.history)))
            while position.epoch < epochs and self._has_steps_left() and not self.stops():
                label = f"epoch {position.epoch + 1}/{epochs}"
                whole = self.epoch(batches, bar, label)
                record = {"epoch": position.epoch + 1, "step": step.steps}
                record |= position.tally.means() | position.tally.speed()
                if step.skipped_steps:
                    record["skipped_steps"] = step.skipped_steps
                if whole:
                    position.epoch, position.offset, position.tally = position.epoch + 1, 0, Tally()
                self.saver.save(position)  # first, since evaluating and reporting can fail
                if whole or not self.stopped:
                    record |= self._evaluate(held_out) if held_out else {}
                    history.append(record)
                    if log:
                        log.add(record)
                    if progress:
                        self._print(f"{label}  step {step.steps}  {describe(record)}")
                if whole and self.callbacks:
                    self._tell(methodcaller("on_epoch", step, dict(record)))
                    position.history.append(record)
                    self.saver.save(position)  # so that a resumed run's callbacks know of this epoch
        if self.stops():
            saved = self.saver.saved_at
            raise KeyboardInterrupt(*([f"{self.saver.path} holds step {saved}"] if saved else []))
        return history

    def _evaluate(self, batches: Batches) -> Record:
        tally, state = Tally(), state_of(self.step)
        with state.executor.lock, state.averaged(self.evaluates_ema):
            for batch, _ in batches.epoch(0, None):
                tally.add(self.step, batch, self.step.evaluate(batch), self.measures)
        return tally.means("eval_")

    def _print(self, line: str) -> None:
        try:
            print(line, flush=True)
        except OSError as error:
            raise GraphcError(f"cannot write to stdout: {error.strerror}{self.saver.whereabouts()}") from None

    def epoch(self, batches: Batches, bar: Progress, label: str) -> bool:
        """Train on the rest of the epoch, and say whether its end was reached."""
        step, position, tally = self.step, self.position, self.position.tally
        task = bar.add_task(label, total=batches.size, completed=position.offset, status="")
        clock = time.perf_counter()
        batches.augmentation = position.seed, position.epoch
        self.replay.mark(position.offset)
        try:
            skipped = step.skipped_steps
            with self._saving_on_a_fault():
                for batch, offset, results in self._steps(batches):
                    skipped_before, skipped = skipped, step.skipped_steps
                    is_finite = np.isfinite(results[LOSS]).all()
                    if not is_finite:
                        self._pass_over_overflow(batches, batch, was_skipped=skipped > skipped_before)
                    position.offset, started, clock = offset, clock, time.perf_counter()
                    tally.seconds += clock - started
                    if is_finite:
                        tally.add(step, batch, results, self.measures)
                        self.lost_in_a_row = 0
                    if self.callbacks:
                        self._tell(methodcaller("on_step", step, self._record_of(batch, results)))
                    if not bar.disable:
                        bar.update(task, completed=offset, status=describe(tally.means() | tally.speed()))
                    if self.stops() or not self._has_steps_left():
                        return offset == batches.size
                    if self.save_every and step.steps % self.save_every == 0:
                        self.saver.save(position)
                    self.replay.mark(offset, if_due=True)
        finally:
            bar.remove_task(task)
        if self.lost_in_a_row and not tally.samples:
            raise self._not_finite()
        if step.loss_scale <= LEAST_SCALE:
            raise GraphcError(
                f"the gradients are not finite at any loss scale, by step {step.steps}{self.saver.whereabouts()}",
                notes=[ADVICE],
            )
        require(tally.samples, "the data has no batches")
        return True

    def _record_of(self, batch: Batch, results: Batch) -> Record:
        (tally := Tally()).add(self.step, batch, results, self.measures)
        return {"epoch": self.position.epoch + 1, "step": self.step.steps} | tally.means() | rates_of(self.step)

    def _pass_over_overflow(self, batches: Batches, batch: Batch, was_skipped: bool) -> None:
        """float16 skips a batch on which the model overflows, but no loss scale mends a model that always does."""
        self.lost_in_a_row += 1
        will_be_skipped = (
            self.step.train.accumulate > 1 and LOSS_SCALE in state_of(self.step).executor.machine.variables
        )
        if not (was_skipped or will_be_skipped) or self.lost_in_a_row >= MOST_LOST_STEPS:
            error = self._not_finite()
            again = (lambda offset: batches.epoch(offset, self._order())) if batches.repeats else None
            if cause := self.replay.cause(batch, again):
                error.location, error.notes = cause.node.origin.location, [str(cause), *error.notes]
            raise error

    def _not_finite(self) -> GraphcError:
        return _NotFiniteError(
            f"the loss is not finite at step {self.step.steps}{self.saver.whereabouts()}", notes=[ADVICE]
        )

    def _order(self) -> np.random.Generator | None:
        return np.random.default_rng([self.position.seed, self.position.epoch]) if self.position.shuffle else None

    def _steps(self, batches: Batches) -> Iterator[tuple[Batch, int, Batch]]:
        """Each batch, the position after it and its results."""
        epoch = batches.epoch(self.position.offset, self._order())
        # A generator has no length, and may make each batch from the latest weights.
        return run_all(self.step, epoch, reads_ahead=batches.size is not None)

    @contextmanager
    def _saving_on_a_fault(self) -> Iterator[None]:
        """Where a batch or a callback is at fault, the steps before are saved."""
        step, first = self.step, self.step.steps
        try:
            yield
        except _NotFiniteError:
            raise
        except Exception as error:
            # Saving takes all ranks, and the others may not have failed.
            if self.saver.path and step.steps > first and state_of(step).executor.is_whole and step.ranks == 1:
                with suppress(GraphcError):
                    self.saver.save(self.position)
            if isinstance(error, GraphcError) and step.steps > first and self.saver.whereabouts() not in error.message:
                error.message += self.saver.whereabouts()
            raise
