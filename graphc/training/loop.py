"""`gc.fit`."""

from __future__ import annotations

import dataclasses
import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from graphc.arrays import file_and_key
from graphc.driver.step import Step, state_of
from graphc.errors import require
from graphc.files import PathLike, check_output, claiming
from graphc.ir import ceil_div
from graphc.ir.attributes import coerce
from graphc.passes.train.optimizers import by_rate
from graphc.training.batches import PIXEL_SCALE, Batches, ByRows
from graphc.training.callbacks import Callback, KeepBest, StepLog, as_callbacks
from graphc.training.data import Data, batches_of
from graphc.training.metrics import Measures, MetricsFile, Record
from graphc.training.position import Position, next_epoch, resumed, settings_of
from graphc.training.run import Run
from graphc.training.saving import Saver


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
    callbacks: Sequence[Callback | Callable[[Step, Record], Any]] = (),
    measures: Measures | None = None,
    evaluate_ema: bool = False,
) -> list[Record]:
    """Train for `epochs` epochs, or until `max_steps` steps are done in all, and return a record for each epoch.

    A later call goes on with the next epoch. With `resume`, `epochs` counts those before the checkpoint too.
    `measures` adds figures to the records. With `evaluate_ema`, the held-out data meets the moving averages.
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
    require(not evaluate_ema or step.train.ema is not None, "evaluate_ema needs gc.Train(ema=...)")
    is_valid = isinstance(measures, Mapping | None) and all(map(callable, (measures or {}).values()))
    require(is_valid, "measures maps names to functions of a batch and its results")
    listeners = as_callbacks(callbacks)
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
            for each in listeners:
                if isinstance(each, KeepBest | StepLog) and leads:
                    check_output(each.path, checkpoint, metrics, source.path, *files)
        batches = batches_of(step, data, batch_size, epochs, scale or {})
        held_out = None if evaluate is None else batches_of(step, evaluate, batch_size, epochs, scale or {}, data)
        sizes = {"the data's length": batches.size, "the length of the held-out data": held_out and held_out.size}
        options = {"the seed": seed, "shuffle": shuffle, "resume": resume, "saving": bool(checkpoint)}
        state.communicator.agree(counts | sizes | options)

        position = Position(int(seed), bool(shuffle), batches.size, settings=settings_of(step, batches))
        if resume and checkpoint:
            position = resumed(step, checkpoint, position)
        else:
            position.epoch = next_epoch(step)
            epochs += position.epoch
        if isinstance(held_out, ByRows):  # a fault in it should show now, not after the first epoch
            for batch, _ in itertools.islice(held_out.epoch(0, None), 1):
                step.evaluate(batch)
        _check_rates(step, batches, position, epochs, max_steps)
        if progress:
            for name in batches.scaled_as_pixels:
                with suppress(OSError):
                    note = f"note: '{name}' holds uint8, so it is scaled by 1/255; the scale option changes that"
                    print(note, file=sys.stderr)
        log = MetricsFile(metrics, position.epoch) if metrics else None
        state.notes["scale"] = dict.fromkeys(batches.scaled_as_pixels, PIXEL_SCALE) | batches.scale
        saver = Saver(step, checkpoint, resume)
        run = Run(step, position, saver, max_steps, checkpoint_every, listeners, measures or {}, evaluate_ema)
        try:
            return run.train(epochs, batches, held_out, log, progress)
        finally:
            state.position = dataclasses.asdict(position)


def _check_rates(step: Step, batches: Batches, position: Position, epochs: int, max_steps: int | None) -> None:
    """A list of rates that is too short should fail now, not hours in."""
    if batches.size and position.epoch < epochs:
        size = batches.batch_size if isinstance(batches, ByRows) else 1
        this_epoch, later_epochs = batches.size - position.offset, epochs - position.epoch - 1
        last = step.steps + ceil_div(this_epoch, size) + later_epochs * ceil_div(batches.size, size)
        for optimizer in by_rate(step.train.optimizer).values():
            if not callable(optimizer.lr):
                optimizer.rate(max(0, min(last, max_steps or last) - 1) // step.train.accumulate)
