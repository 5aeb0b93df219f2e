"""Runs the epochs and the steps of one call of `gc.fit`."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from operator import methodcaller

import numpy as np
from rich.progress import Progress

from graphc.driver.state.training_state import NotFiniteError
from graphc.driver.step import Step, rates_of, state_of
from graphc.frontend.library.losses import LOSS
from graphc.ir.keys import LOSS_SCALE
from graphc.passes.train.loss_scaling import LEAST_SCALE
from graphc.support.errors import GraphcError, printable, require
from graphc.support.signals import held
from graphc.training.batches import Batch, Batches, Positioned
from graphc.training.callbacks import Callback
from graphc.training.metrics import MetricsFile, Record, Scorer, Tally, describe, progress_bar
from graphc.training.position import Position
from graphc.training.prefetch import runs_of
from graphc.training.replay import Replay
from graphc.training.saving import Saver
from graphc.training.stopping import StopRequest

MOST_LOST_STEPS = 10
ADVICE = "check the data, lower the rate, or clip the gradients"


@dataclass
class Run:
    """Trains a step from a position on. However the run ends, the steps that it has finished are kept."""

    step: Step
    position: Position
    saver: Saver
    max_steps: int | None
    save_every: int | None
    callbacks: Sequence[Callback]
    scorer: Scorer
    evaluates_ema: bool
    is_ended: bool = False  # by a callback
    is_stopped: bool = False  # by a signal
    lost_in_a_row: int = 0  # steps whose loss was not finite
    bad_batch: Batch | None = None  # the one whose loss ends the run

    def __post_init__(self) -> None:
        self.state, self.first_steps = state_of(self.step), self.step.steps
        self.stop, self.replay = StopRequest(may_leave_a_loader=self.step.ranks == 1), Replay(self.step)

    def train(
        self, epochs: int, batches: Batches, held_out: Batches | None, log: MetricsFile | None, progress: bool
    ) -> list[Record]:
        """Train until `epochs` are done, and return a record for each.

        After Ctrl-C or SIGTERM, raise KeyboardInterrupt. `epochs` counts those before the position too. `held_out` is
        evaluated after each epoch. `max_steps` or a callback may end the run sooner, and the last record may then be
        that of part of an epoch.
        """
        history = []
        with self.stop.listening(), closing(self.replay), ExitStack() as ends:
            for each in self.callbacks:
                ends.callback(each.on_end, self.step)
            try:
                try:
                    history = self._epochs(epochs, batches, held_out, log, progress)
                except NotFiniteError as error:
                    self._go_back(error)
                    raise
            except NotFiniteError:
                raise
            except BaseException as error:
                try:
                    self._save_finished_steps(error)
                finally:  # a signal's handler may have raised just before, as each of a loader's dying workers makes it
                    self._save_finished_steps(error)
                # The signal has reached the loader's workers and the C compiler too, so their failure is no news.
                self.is_stopped = isinstance(error, KeyboardInterrupt) or bool(
                    self.stop.signal and isinstance(error, Exception)
                )
                if not self.is_stopped:
                    if isinstance(error, GraphcError) and self.step.steps > self.first_steps:
                        error.message += self.saver.whereabouts()
                    raise
        if self.is_stopped or self._stops():
            self.stop.pass_on()
            saved = self.saver.saved_at
            raise KeyboardInterrupt(*([f"{self.saver.path} holds step {saved}"] if saved else []))
        return history

    def _save_finished_steps(self, error: BaseException) -> None:
        """Save the unsaved steps after an error.

        Saving takes all ranks, so it is left out if the others may not have failed. A `GraphcError` from saving is
        swallowed, and a state that is not finite is first taken back to the last good one.
        """
        with held(), suppress(GraphcError):
            if self._has_unsaved_steps() and self.state.executor.is_whole and self.state.communicator.all_have(error):
                try:
                    self.saver.save(self.position)
                except NotFiniteError as hidden:
                    self._go_back(hidden)

    def _has_unsaved_steps(self) -> bool:
        return self.step.steps > max(self.first_steps, self.saver.saved_at or 0)

    def _go_back(self, error: NotFiniteError) -> None:
        """Give the step and the checkpoint the last good state, and say so in the error."""
        rescued, kept = None, ""
        with held(), suppress(GraphcError):
            if rescued := self.replay.go_back(self.bad_batch):
                vars(self.position).update(vars(rescued.position))
                if rescued.cause:
                    error.location, error.notes = rescued.cause.node.origin.location, [str(rescued.cause)]
                if self.saver.path and self._has_unsaved_steps():
                    kept = self.saver.save_beside_the_last(self.position)
        error.message += self.saver.whereabouts() + kept
        error.notes += [ADVICE, *([f"the step is back at its state after step {self.step.steps}"] if rescued else [])]

    def _stops(self) -> bool:
        """Say whether any rank has had a signal, so that all ranks stop at the same step."""
        self.is_stopped = self.state.communicator.on_any_rank(bool(self.stop.signal))
        return self.is_stopped

    def _has_steps_left(self) -> bool:
        return not self.is_ended and (self.max_steps is None or self.step.steps < self.max_steps)

    def _tell(self, event: Callable[[Callback], bool | None]) -> None:
        """Call `event` on every callback, even after one has asked for the end, and note whether any has."""
        if self.callbacks:
            with self.state.communicator.together():
                answers = [event(each) for each in self.callbacks]
            self.is_ended |= self.state.communicator.on_any_rank(any(answers))

    def _epochs(
        self, epochs: int, batches: Batches, held_out: Batches | None, log: MetricsFile | None, progress: bool
    ) -> list[Record]:
        """Run, save and report each epoch that is left, and return their records."""
        step, position, history = self.step, self.position, []
        with progress_bar(progress) as bar:
            self._tell(lambda each: each.on_start(step, list(position.history)))
            lacks_a_line = self.state.communicator.on_any_rank(log is not None and not log.has(position.epoch))
            if position.unreported and (self.callbacks or lacks_a_line):
                history.append(self._report(position.unreported, epochs, held_out, log, progress))
            position.unreported, is_heard = {}, self.callbacks or self.state.communicator.on_any_rank(log is not None)
            while position.epoch < epochs and self._has_steps_left() and not self._stops():
                whole = self._epoch(batches, bar, f"epoch {position.epoch + 1}/{epochs}")
                record = {"epoch": position.epoch + 1, "step": step.steps}
                record |= position.tally.means() | position.tally.speed()
                if step.skipped_steps:
                    record["skipped_steps"] = step.skipped_steps
                with held():
                    if whole:
                        position.begin_epoch(position.epoch + 1)
                    position.unreported = record if whole and is_heard else {}
                    self.saver.save(position)  # first, since evaluating and reporting can fail
                if whole or not self.is_stopped:
                    history.append(self._report(record, epochs, held_out, log, progress))
        return history

    def _report(
        self, record: Record, epochs: int, held_out: Batches | None, log: MetricsFile | None, progress: bool
    ) -> Record:
        """Add the held-out figures to an epoch's record, pass it to the log, the terminal and the callbacks, and return
        it.

        A resumed run also calls this for an epoch whose report was cut short.
        """
        step, position = self.step, self.position
        record = record | (self._evaluate(held_out) if held_out else {})
        if log:
            log.add(record)
        if progress:
            _print(f"epoch {record['epoch']}/{epochs}  step {step.steps}  {describe(record)}")
        if position.unreported and self.callbacks:
            self._tell(methodcaller("on_epoch", step, dict(record)))
            with held():
                position.history.append(record)
                position.unreported = {}
                self.saver.save(position)  # so that a resumed run's callbacks know of this epoch
        position.unreported = {}
        return record

    def _evaluate(self, batches: Batches) -> Record:
        """Evaluate all held-out batches, and return their figures under names that start with `eval_`."""
        tally, options = Tally(), {"ema": True} if self.evaluates_ema else {}
        for batch, _ in self.stop.fetching(batches.epoch(0, None)):
            results = self.step.evaluate(batch, **options)
            tally.add(self.scorer.tally(batch, results, trains=False))
            tally.add_measured(self.scorer.measured(batch, results))
        return tally.means("eval_")

    def _epoch(self, batches: Batches, bar: Progress, label: str) -> bool:
        """Train on the rest of the epoch, and say whether its end was reached."""
        step, position = self.step, self.position
        rest = self._rest_of_epoch(batches)
        again = functools.partial(self._batches_from, batches, position.epoch) if batches.repeats else None
        self.replay.mark(position, again)
        task = bar.add_task(label, total=batches.size, completed=position.offset, status="")
        self._clock, self._skipped = time.perf_counter(), step.skipped_steps
        try:
            for batch, offset, run in runs_of(step, batches, rest):
                with held():  # the position must never be a step behind the weights
                    results = run()
                    figures = self._count(batches, batch, offset, results)
                figures.measured = self.scorer.measured(batch, results)
                if not self.lost_in_a_row:
                    position.tally.add_measured(figures.measured)
                self.replay.note(batch, results[LOSS], position)
                if self.callbacks:
                    rates = {name: float(str(rate)) for name, rate in rates_of(step).items()}
                    record = {"epoch": position.epoch + 1, "step": step.steps} | figures.means() | rates
                    self._tell(methodcaller("on_step", step, record))
                if not bar.disable:
                    bar.update(task, completed=offset, status=describe(position.tally.means() | position.tally.speed()))
                if self._stops() or not self._has_steps_left():
                    return offset == batches.size
                if self.save_every and step.steps % self.save_every == 0:
                    self.saver.save(position)
                if self.replay.is_due():
                    self.saver.require_finite()
                    self.replay.mark(position, again)
        finally:
            bar.remove_task(task)
        if self.lost_in_a_row and not position.tally.samples:
            raise self._not_finite()
        if step.loss_scale <= LEAST_SCALE:
            raise GraphcError(f"the gradients are not finite at any loss scale, by step {step.steps}", notes=[ADVICE])
        require(position.tally.samples, "the data has no batches")
        return True

    def _rest_of_epoch(self, batches: Batches) -> Iterator[Positioned]:
        """Return the batches that are left, which are all if the data cannot show that it has kept its order.

        In that case, the position goes back to the epoch's start.
        """
        position = self.position
        batches.augmentation = position.seed, position.epoch
        rest = batches.rest_of_epoch(position.offset, position.order(), position.fingerprint)
        if self.state.communicator.on_any_rank(rest.start != position.offset):
            position.begin_epoch(position.epoch)
        return self.stop.fetching(batches.ending_the_last_group(rest.batches))

    def _batches_from(self, batches: Batches, epoch: int, offset: int) -> Iterator[Positioned]:
        return batches.epoch(offset, self.position.order(epoch))

    def _count(self, batches: Batches, batch: Batch, offset: int, results: Batch) -> Tally:
        """Move the position past a step that has run, and return that step's own figures.

        `offset` is the position after the batch. A loss that is not finite raises `NotFiniteError`, unless float16's
        loss scaling skips the step, whose figures then stay out of the epoch's.
        """
        position, was_skipped = self.position, self.step.skipped_steps > self._skipped
        self._skipped += was_skipped
        is_finite = np.isfinite(results[LOSS]).all()
        if not is_finite:
            self._pass_over_overflow(batch, was_skipped)
        started, self._clock = self._clock, time.perf_counter()
        position.offset, position.tally.seconds = offset, position.tally.seconds + self._clock - started
        if self.saver.path:
            position.fingerprint = batches.fingerprint(position.fingerprint, batch)
        figures = self.scorer.tally(batch, results, trains=True)
        if is_finite:
            position.tally.add(figures)
            self.lost_in_a_row = 0
        return figures

    def _pass_over_overflow(self, batch: Batch, was_skipped: bool) -> None:
        """Count a step whose loss is not finite, and raise unless float16's loss scaling skips it.

        After `MOST_LOST_STEPS` in a row it raises anyway, since no loss scale mends a model that always overflows.
        """
        self.lost_in_a_row += 1
        will_be_skipped = self.step.train.accumulate > 1 and LOSS_SCALE in self.state.executor.machine.variables
        if not (was_skipped or will_be_skipped) or self.lost_in_a_row >= MOST_LOST_STEPS:
            self.bad_batch = batch
            raise self._not_finite()

    def _not_finite(self) -> NotFiniteError:
        return NotFiniteError(f"the loss is not finite at step {self.step.steps}")


def _print(line: str) -> None:
    try:
        print(printable(line), flush=True)
    except OSError as error:
        raise GraphcError(f"cannot write to stdout: {error.strerror}") from None
