"""Defines `gc.fit`, which checks its arguments and sets up a `Run`."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from graphc.backend.array_files import file_and_key
from graphc.driver.state.training_state import CLASSES
from graphc.driver.step import Step, state_of
from graphc.ir import ceil_div
from graphc.ir.attributes import coerce
from graphc.ir.keys import PENDING
from graphc.passes.train.optimizers import by_rate
from graphc.support.errors import require
from graphc.support.files import PathLike, check_output, claiming
from graphc.training.batches import Batches, ByRows
from graphc.training.callbacks import Callback, KeepBest, StepLog, as_callbacks
from graphc.training.data import Data, batches_of
from graphc.training.images import ImageFolder
from graphc.training.metrics import Measures, MetricsFile, Record, Scorer
from graphc.training.position import Position, next_epoch, resumed, settings_of
from graphc.training.run import Run
from graphc.training.saving import Saver
from graphc.training.scales import Scales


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
    """Train a step on data for some epochs. A later call goes on with the next epoch.

    Ctrl-C and SIGTERM finish the step, save the checkpoint and raise `KeyboardInterrupt`. Your own handler of that
    signal is called between the saving and the raising. A second signal, or a loader that gives no batch for 2 seconds,
    ends the wait, and the run still saves.

    An epoch over arrays ends with a short batch if the rows do not divide evenly. A `.npy` file over 64 MiB is read as
    it is needed, so overwriting it stops the run. Integer labels for a float input need a `scale` only if they are
    uint8 and exceed 1. The step and its checkpoints remember each scale, and apply it to later data of the same element
    type.

    A record holds `epoch`, `step`, `loss` and `samples_per_second`, and where they apply `accuracy`, `eval_loss`,
    `eval_accuracy` and `skipped_steps`. A figure that is not finite is None. `max_steps` and `checkpoint_every` count
    runs of the step, also where it accumulates gradients.

    A loss or a weight that is not finite takes the step back to its last good state and raises an error. For that,
    `fit` keeps a recent copy of the variables and a loader's latest batches in a temporary file. In float16 it passes
    over such a batch, and stops only after ten in a row or once the loss scale has fallen to 2^-24.

    A resumed run keeps the checkpoint's order of the data. It warns of a change of the loss, the optimizer or the batch
    size.

    Args:
        step: What `gc.compile` has returned for a `train`.
        data: A mapping of input names to arrays or files, a `gc.ImageFolder`, or any iterable of batches.
        epochs: How often to go through the data. With `resume`, it counts those before the checkpoint too.
        batch_size: The rows of a batch, by default the size in the model's `dims`, or else 64.
        evaluate: Held-out data, which is evaluated after each epoch.
        scale: A factor for each input whose data is integers, such as `{"image": 1 / 255}`. It multiplies all
            data of that name in this call, held-out data too, which must not mix integers and floats.
        shuffle: Take the rows in a new order in each epoch.
        seed: The seed of that order, and of augmentation.
        max_steps: Stop once the step has run this often in all.
        checkpoint: A file that is written after each epoch, and when the run ends early.
        checkpoint_every: Also write it after each so many steps.
        resume: Go on from that checkpoint.
        metrics: A file that gets a line of JSON for each epoch.
        progress: Show how far the run is.
        callbacks: Objects of `gc.Callback`, or functions of the step and an epoch's record.
        measures: Functions of a batch and its results, by the name of the figure that each adds to the records.
        evaluate_ema: Evaluate the parameters' moving averages.

    Returns:
        A record for each epoch, with its `loss` and the other figures.

    Example:
        ```python
        history = gc.fit(step, {"image": images, "label": labels}, epochs=2, checkpoint="run.safetensors")
        print(history[-1]["loss"])
        ```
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
                check_output(checkpoint, source.path, *files, contents="a checkpoint")
                claims.enter_context(state.claiming(checkpoint))
            if metrics:
                check_output(metrics, checkpoint, *source.files, *files, contents="JSON lines")
                claims.enter_context(claiming(metrics))
            for each in listeners:
                if isinstance(each, KeepBest | StepLog) and leads:
                    check_output(each.path, checkpoint, metrics, source.path, *files, contents=each.contents)
        stored = state.read(checkpoint) if resume and checkpoint else None
        notes = stored.notes if stored else state.notes
        scales = Scales(step.inputs, scale or {}, notes)
        if isinstance(data, ImageFolder):
            data.keep_numbers(list(notes.get(CLASSES, ())), resumes=bool(stored))
        batches = batches_of(step, data, batch_size, epochs, scales)
        held_out = None if evaluate is None else batches_of(step, evaluate, batch_size, epochs, scales, data)
        sizes = {"the data's length": batches.size, "the length of the held-out data": held_out and held_out.size}
        options = {"the seed": seed, "shuffle": shuffle, "resume": resume, "saving": bool(checkpoint)}
        state.communicator.agree(counts | sizes | options)

        position = Position(int(seed), bool(shuffle), batches.size, settings=settings_of(step, batches))
        if stored and checkpoint:
            position = resumed(step, checkpoint, stored, position)
        else:
            position.epoch = next_epoch(step)
            epochs += position.epoch
        if isinstance(held_out, ByRows):  # a fault in it should show now, not after the first epoch
            for batch, _ in itertools.islice(held_out.epoch(0, None), 1):
                step.evaluate(batch)
        _check_rates(step, batches, position, epochs, max_steps)
        log = MetricsFile(metrics, position.epoch) if metrics else None
        state.notes |= scales.notes
        if isinstance(data, ImageFolder):
            state.notes[CLASSES] = {name: number for number, name in enumerate(data.classes)}
        saver, scorer = Saver(step, checkpoint, resume), Scorer(step, measures or {}, evaluate_ema)
        run = Run(step, position, saver, max_steps, checkpoint_every, listeners, scorer, evaluate_ema)
        try:
            return run.train(epochs, batches, held_out, log, progress)
        finally:
            state.position = dataclasses.asdict(position)


def _check_rates(step: Step, batches: Batches, position: Position, epochs: int, max_steps: int | None) -> None:
    """Raise now, and not hours in, if a list of learning rates is too short for the updates that the run will make."""
    if batches.size and position.epoch < epochs:
        size = batches.batch_size if isinstance(batches, ByRows) else 1
        count, updates = step.train.accumulate, state_of(step).updates(step.train.accumulate)
        pending, last = int(state_of(step).scalar(PENDING, 0)), max_steps or math.inf
        now, each = ceil_div(batches.size - position.offset, size), ceil_div(batches.size, size)
        runs = int(max(0, min(now + (epochs - position.epoch - 1) * each, last - step.steps)))
        whole_epochs, rest = divmod(max(0, runs - now), each)  # each epoch ends its last group
        updates += (
            ceil_div(pending + min(now, runs), count) + whole_epochs * ceil_div(each, count) + ceil_div(rest, count)
        )
        for optimizer in by_rate(step.train.optimizer).values():
            if not callable(optimizer.lr):
                optimizer.rate(max(0, updates - 1))
