"""`gc.fit`."""

from __future__ import annotations

import dataclasses
import signal
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from rich.progress import Progress

from graphc.arrays import file_and_key
from graphc.driver.step import Step, state_of
from graphc.driver.train import LOSS
from graphc.errors import GraphcError, require
from graphc.files import PathLike, check_output, claiming
from graphc.ir import ceil_div
from graphc.ir.attributes import coerce
from graphc.passes.train.loss_scaling import LEAST_SCALE
from graphc.signals import deferred
from graphc.training.data import Arrays, Batch, Batches, Data, batches_of
from graphc.training.metrics import MetricsFile, Record, Tally, describe, progress_bar
from graphc.training.position import Position, next_epoch, resumed, settings_of
from graphc.training.prefetch import run_all
from graphc.training.saving import ADVICE, Saver

MOST_LOST_STEPS = 10


def fit(
    step: Step,
    data: Data,
    epochs: int = 1,
    batch_size: int | None = None,
    *,
    evaluate: Data | None = None,
    scale: Mapping[str, float] | None = None,
    shuffle: bool = True,
    seed: int = 0,
    max_steps: int | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_every: int | None = None,
    resume: bool = False,
    metrics: PathLike | None = None,
    progress: bool = True,
) -> list[Record]:
    """Train for `epochs` epochs, or until `max_steps` steps are done in all, and return a record for each epoch.

    A later call goes on with the next epoch. With `resume`, `epochs` counts those before the checkpoint too.
    Ctrl-C and SIGTERM finish the step, save the checkpoint and raise KeyboardInterrupt.
    """
    require(isinstance(step, Step), "fit takes a program that was compiled with train=...")
    counts = {"epochs": epochs, "batch_size": batch_size, "max_steps": max_steps, "checkpoint_every": checkpoint_every}
    for name, count in counts.items():
        require(
            (count is None and name != "epochs") or coerce(count, int, name) >= 1,
            f"{name} must be at least 1, not {count}",
        )
    require(coerce(seed, int, "the seed") >= 0, f"the seed cannot be negative: {seed}")
    require(checkpoint or not (resume or checkpoint_every), "resume and checkpoint_every need a checkpoint file")
    given = [x for part in (data, evaluate) if isinstance(part, Mapping) for x in part.values()]
    files = [file_and_key(x)[0] for x in given if isinstance(x, str | Path)]
    state = state_of(step)
    source = state.source
    leads = step.rank == 0  # only rank 0 prints and writes
    progress, metrics = progress and leads, metrics if leads else None
    with ExitStack() as claims:
        with state.communicator.together():
            if checkpoint and leads:  # it may replace the weights that the run started from, which are kept beside it
                check_output(checkpoint, source.path, *files)
                claims.enter_context(state.claiming(checkpoint))
            if metrics:
                check_output(metrics, checkpoint, *source.files, *files)
                claims.enter_context(claiming(metrics))
        batches = batches_of(step, data, batch_size, epochs, scale or {})
        held_out = None if evaluate is None else batches_of(step, evaluate, batch_size, epochs, scale or {})
        sizes = {"the data's length": batches.size, "the length of the held-out data": held_out and held_out.size}
        options = {"the seed": seed, "shuffle": shuffle, "resume": resume, "saving": bool(checkpoint)}
        state.communicator.agree(counts | sizes | options)

        position = Position(int(seed), bool(shuffle), batches.size, settings=settings_of(step, batches))
        if resume and checkpoint:
            position = resumed(step, checkpoint, position)
        else:
            position.epoch = next_epoch(step)
            epochs += position.epoch
        if isinstance(held_out, Arrays):  # a fault in it should show now, not after the first epoch
            step.evaluate(next(held_out.epoch(0, None))[0])
        _check_rates(step, batches, position, epochs, max_steps)
        if progress:
            for name in batches.scaled_as_pixels:
                with suppress(OSError):
                    note = f"note: '{name}' holds uint8, so it is scaled by 1/255; the scale option changes that"
                    print(note, file=sys.stderr)
        log = MetricsFile(metrics, position.epoch) if metrics else None
        run = _Run(step, position, Saver(step, checkpoint, resume), max_steps, checkpoint_every)
        try:
            return run.train(epochs, batches, held_out, log, progress)
        finally:
            state.position = dataclasses.asdict(position)


@dataclass
class _Run:
    step: Step
    position: Position
    saver: Saver
    max_steps: int | None
    save_every: int | None
    signals: list[int] = field(default_factory=list)
    stopped: bool = False
    lost_in_a_row: int = 0  # steps whose loss was not finite

    def stops(self) -> bool:
        """All ranks stop at the same step, whichever got the signal."""
        self.stopped = state_of(self.step).communicator.on_any_rank(bool(self.signals))
        return self.stopped

    def _has_steps_left(self) -> bool:
        return self.max_steps is None or self.step.steps < self.max_steps

    def train(
        self, epochs: int, batches: Batches, held_out: Batches | None, log: MetricsFile | None, progress: bool
    ) -> list[Record]:
        step, position, history = self.step, self.position, []
        with deferred(signal.SIGINT, signal.SIGTERM) as self.signals, progress_bar(progress) as bar:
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
                    record |= _evaluate(step, held_out) if held_out else {}
                    history.append(record)
                    if log:
                        log.add(record)
                    if progress:
                        self._print(f"{label}  step {step.steps}  {describe(record)}")
        if self.stops():
            saved = self.saver.saved_at
            raise KeyboardInterrupt(*([f"{self.saver.path} holds step {saved}"] if saved else []))
        return history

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
        try:
            skipped = step.skipped_steps
            for batch, offset, results in self._steps(batches):
                skipped_before, skipped = skipped, step.skipped_steps
                if np.isfinite(results[LOSS]).all():
                    tally.add(step, batch, results)
                    self.lost_in_a_row = 0
                else:
                    self._pass_over_overflow(was_skipped=skipped > skipped_before)
                position.offset, started, clock = offset, clock, time.perf_counter()
                tally.seconds += clock - started
                if not bar.disable:
                    bar.update(task, completed=offset, status=describe(tally.means() | tally.speed()))
                if self.stops() or not self._has_steps_left():
                    return offset == batches.size
                if self.save_every and step.steps % self.save_every == 0:
                    self.saver.save(position)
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

    def _pass_over_overflow(self, was_skipped: bool) -> None:
        """float16 skips a batch on which the model overflows, but no loss scale mends a model that always does."""
        self.lost_in_a_row += 1
        if not was_skipped or self.lost_in_a_row >= MOST_LOST_STEPS:
            raise self._not_finite()

    def _not_finite(self) -> GraphcError:
        return GraphcError(
            f"the loss is not finite at step {self.step.steps}{self.saver.whereabouts()}", notes=[ADVICE]
        )

    def _steps(self, batches: Batches) -> Iterator[tuple[Batch, int, Batch]]:
        """Each batch, the position after it and its results. Where a batch is at fault, the steps before are saved."""
        step, position = self.step, self.position
        order = np.random.default_rng([position.seed, position.epoch]) if position.shuffle else None
        first = step.steps
        try:
            # A generator has no length, and may make each batch from the latest weights.
            yield from run_all(step, batches.epoch(position.offset, order), reads_ahead=batches.size is not None)
        except Exception as error:
            # Saving takes all ranks, and the others may not have failed.
            if self.saver.path and step.steps > first and state_of(step).executor.is_whole and step.ranks == 1:
                with suppress(GraphcError):
                    self.saver.save(position)
            if isinstance(error, GraphcError) and step.steps > first:
                error.message += self.saver.whereabouts()
            raise


def _check_rates(step: Step, batches: Batches, position: Position, epochs: int, max_steps: int | None) -> None:
    """A list of rates that is too short should fail now, not hours in."""
    optimizer = step.train.optimizer
    if optimizer and not callable(optimizer.lr) and batches.size and position.epoch < epochs:
        size = batches.batch_size if isinstance(batches, Arrays) else 1
        this_epoch, later_epochs = batches.size - position.offset, epochs - position.epoch - 1
        last = step.steps + ceil_div(this_epoch, size) + later_epochs * ceil_div(batches.size, size)
        optimizer.rate(max(0, min(last, max_steps or last) - 1))


def _evaluate(step: Step, batches: Batches) -> Record:
    tally = Tally()
    for batch, _ in batches.epoch(0, None):
        tally.add(step, batch, step.evaluate(batch))
    return tally.means("eval_")
