"""`gc.fit`."""

from __future__ import annotations

import dataclasses
import shutil
import signal
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from rich.progress import Progress

from graphc.driver.step import Step
from graphc.driver.train import LOSS
from graphc.errors import GraphcError, require
from graphc.files import PathLike, check_output, is_same_file, replacing
from graphc.ir.attributes import coerce
from graphc.training.data import Arrays, Batches, Data, batches_of
from graphc.training.metrics import MetricsFile, Record, Tally, describe, progress_bar
from graphc.training.position import Position, resumed, settings_of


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
    """Train until `epochs` epochs or `max_steps` steps are done in all, and return a record for each epoch.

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
    files = [
        x for part in (data, evaluate) if isinstance(part, Mapping) for x in part.values() if isinstance(x, str | Path)
    ]
    source = step._compiler.model._source
    leads = step.rank == 0  # only rank 0 prints and writes
    progress, metrics = progress and leads, metrics if leads else None
    if checkpoint and leads:  # it may replace the weights that the run started from, which are then kept beside it
        check_output(checkpoint, source.path, *files)
    if metrics:
        check_output(metrics, checkpoint, *source.files, *files)
    batches = batches_of(step, data, batch_size, epochs, scale or {})
    held_out = None if evaluate is None else batches_of(step, evaluate, batch_size, epochs, scale or {})
    sizes = {"the data's length": batches.size, "the length of the held-out data": held_out and held_out.size}
    step._agree(counts | sizes | {"the seed": seed, "shuffle": shuffle, "resume": resume, "saving": bool(checkpoint)})
    if isinstance(held_out, Arrays):  # a fault in it should show now, not after the first epoch
        step.evaluate(next(held_out.epoch(0, None))[0])
    position = Position(int(seed), bool(shuffle), batches.size, settings=settings_of(step, batches))
    if resume and checkpoint:
        position = resumed(step, checkpoint, position)
    _check_rates(step, batches, position, epochs, max_steps)
    log = MetricsFile(metrics, position.epoch) if metrics else None
    run = _Run(
        step, position, checkpoint, previous=_previous(checkpoint, source.files) if leads and not resume else None
    )
    if progress:
        for name in batches.scaled_as_pixels:
            print(
                f"note: '{name}' holds uint8, so it is scaled by 1/255; the scale option changes that", file=sys.stderr
            )

    history = []
    with _deferred_signals() as stop, progress_bar(progress) as bar:
        while position.epoch < epochs and (max_steps is None or step.steps < max_steps) and not run.stops(stop):
            label = f"epoch {position.epoch + 1}/{epochs}"
            whole = run.epoch(batches, bar, label, stop, max_steps, checkpoint_every)
            record = {"epoch": position.epoch + 1, "step": step.steps} | position.tally.means() | position.tally.speed()
            if whole or not run.stopped:
                record |= _evaluate(step, held_out) if held_out else {}
                history.append(record)
                if log:
                    log.add(record)
                if progress:
                    print(f"{label}  step {step.steps}  {describe(record)}", flush=True)
            if whole:
                position.epoch, position.offset, position.tally = position.epoch + 1, 0, Tally()
            run.save()
    if run.stops(stop):
        raise KeyboardInterrupt(*([f"{checkpoint} holds step {run.saved_at}"] if run.saved_at else []))
    return history


@dataclass
class _Run:
    step: Step
    position: Position
    checkpoint: PathLike | None
    previous: Path | None  # where the file that is there now is kept: a forgotten `resume` must not cost a run
    saved_at: int | None = None
    stopped: bool = False

    def stops(self, signals: list[int]) -> bool:
        """All ranks stop at the same step, whichever got the signal."""
        self.stopped = self.step._on_any_rank(bool(signals))
        return self.stopped

    def epoch(
        self, batches: Batches, bar: Progress, label: str, stop: list[int], max_steps: int | None, every: int | None
    ) -> bool:
        """Train on the rest of the epoch, and say whether its end was reached."""
        step, position, tally = self.step, self.position, self.position.tally
        order = np.random.default_rng([position.seed, position.epoch]) if position.shuffle else None
        task = bar.add_task(label, total=batches.size, completed=position.offset, status="")
        clock = time.perf_counter()
        try:
            for batch, offset in batches.epoch(position.offset, order):
                results = step.run(batch)
                if not np.isfinite(results[LOSS]).all():
                    kept = f"{self.checkpoint} is as it was" + (f" at step {self.saved_at}" if self.saved_at else "")
                    notes = [
                        *([kept] if self.checkpoint else []),
                        "check the data, lower the rate, or clip the gradients",
                    ]
                    raise GraphcError(f"the loss is not finite at step {step.steps}", notes=notes)
                tally.add(step, batch, results)
                position.offset, started, clock = offset, clock, time.perf_counter()
                tally.seconds += clock - started
                if not bar.disable:
                    bar.update(task, completed=offset, status=describe(tally.means() | tally.speed()))
                if self.stops(stop) or step.steps == max_steps:
                    return offset == batches.size
                if every and step.steps % every == 0:
                    self.save()
        finally:
            bar.remove_task(task)
        require(tally.samples, "the data has no batches")
        return True

    def save(self) -> None:
        if not self.checkpoint:
            return
        path = Path(self.checkpoint)
        if self.previous and path.exists():
            with replacing(self.previous) as temporary:
                shutil.copyfile(path, temporary)
        self.previous = None
        self.step.save_checkpoint(path, dataclasses.asdict(self.position))
        self.saved_at = self.step.steps


def _previous(checkpoint: PathLike | None, inputs: Sequence[str]) -> Path | None:
    """A run that starts from the kept file must not replace it."""
    if not checkpoint:
        return None
    path = Path(checkpoint)
    names = (path.with_name(f"{path.stem}.previous{number}{path.suffix}") for number in ("", 2))
    return next(name for name in names if not any(is_same_file(name, each) for each in inputs))


def _check_rates(step: Step, batches: Batches, position: Position, epochs: int, max_steps: int | None) -> None:
    """A list of rates that is too short should fail now, not hours in."""
    optimizer = step.train.optimizer
    if optimizer and not callable(optimizer.lr) and batches.size and position.epoch < epochs:
        size = batches.batch_size if isinstance(batches, Arrays) else 1
        last = (
            step.steps
            + -(-(batches.size - position.offset) // size)
            + (epochs - position.epoch - 1) * -(-batches.size // size)
        )
        optimizer.rate(max(0, min(last, max_steps or last) - 1))


def _evaluate(step: Step, batches: Batches) -> Record:
    tally = Tally()
    for batch, _ in batches.epoch(0, None):
        tally.add(step, batch, step.evaluate(batch))
    return tally.means("eval_")


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C and SIGTERM, which inside a step would leave half an update. A second one acts at once."""
    received: list[int] = []

    def collect(number: int, frame: object) -> None:
        if received:
            raise KeyboardInterrupt
        received.append(number)

    main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, collect) for number in (signal.SIGINT, signal.SIGTERM) if main}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
