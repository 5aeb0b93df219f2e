"""Defines the callbacks that `gc.fit` calls as it goes."""

from __future__ import annotations

import importlib.util
import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

from graphc.driver.state.training_state import BEST
from graphc.driver.step import Step, state_of
from graphc.driver.stored.checkpoints import recorded
from graphc.ir.attributes import coerce
from graphc.support.errors import GraphcError, did_you_mean, require, unknown
from graphc.support.files import Contents, PathLike, as_path, check_output, reading, write_text
from graphc.support.signals import held
from graphc.training.metrics import Record
from graphc.training.saving import copy_file, previous_path

Mode = Literal["min", "max"]


class Callback:
    """Holds code of your own that `gc.fit` calls. Override what you need, and return True from a method to end the run.

    On several ranks, each rank calls it.

    Example:
        ```python
        class StopWhenGood(gc.Callback):
            def on_step(self, step, record):
                return record["loss"] < 0.1

        gc.fit(step, {"image": images, "label": labels}, callbacks=[StopWhenGood()])
        ```
    """

    def on_start(self, step: Step, history: Sequence[Record]) -> bool | None:
        """Act before the first step. `history` holds the records of the epochs before a resumed checkpoint."""
        return None

    def on_step(self, step: Step, record: Record) -> bool | None:
        """Act after each step, whose figures the record holds."""
        return None

    def on_epoch(self, step: Step, record: Record) -> bool | None:
        """Act after each epoch, once its checkpoint is written and its evaluation is done.

        It is not called for an epoch that the run ends in the middle of.
        """
        return None

    def on_end(self, step: Step) -> None:
        """Act when the run ends, also after an error."""


class _Function(Callback):
    def __init__(self, function: Callable[[Step, Record], Any]) -> None:
        self.function = function

    def on_epoch(self, step: Step, record: Record) -> bool:
        return bool(self.function(step, record))


def as_callbacks(given: Any) -> list[Callback]:
    """Return one callback or several as a list of `Callback`s. A plain function becomes a callback's `on_epoch`."""
    callbacks = list(given) if isinstance(given, list | tuple) else [given]
    for each in callbacks:
        is_valid = isinstance(each, Callback) or (callable(each) and not isinstance(each, type))
        require(is_valid, f"a callback is a gc.Callback, or a function of the step and a record, not {each!r:.60}")
    return [each if isinstance(each, Callback) else _Function(each) for each in callbacks]


def _mode_of(monitor: str | None) -> Mode:
    """Return "max" for the name of an accuracy, and "min" for that of a loss or for None.

    Any other name is an error.
    """
    is_accuracy = "accuracy" in (monitor or "").lower()
    if monitor and is_accuracy == ("loss" in monitor.lower()):
        raise GraphcError(
            f"the name of the figure to monitor, '{monitor}', does not tell which way is better: "
            "choose a loss or an accuracy, or in Python pass mode='max' or mode='min'",
            notes=did_you_mean(monitor, ["loss", "accuracy", "eval_loss", "eval_accuracy"]),
        )
    return "max" if is_accuracy else "min"


class _Monitor(Callback):
    """Follows the best value of one figure of the records: by default `eval_loss`, or without held-out data `loss`."""

    def __init__(self, monitor: str | None, mode: Mode | None, min_delta: float) -> None:
        self.monitor, self.min_delta = coerce(monitor, str | None, "monitor"), coerce(min_delta, float, "min_delta")
        self.mode = coerce(mode, Mode | None, "mode") or _mode_of(monitor)
        self.best: float | None = None
        self.epochs_since_best = 0

    def on_start(self, step: Step, history: Sequence[Record]) -> bool | None:
        self.best, self.epochs_since_best = None, 0
        for record in history:
            self._improves(record)
        return None

    def _figure(self, record: Record) -> str:
        name = self.monitor or ("eval_loss" if "eval_loss" in record else "loss")
        if name not in record:
            raise unknown("figure to monitor", name, record)
        return name

    def _improves(self, record: Record) -> bool:
        """Say whether the record's figure is a new best, and update `best` and `epochs_since_best`."""
        value, sign = record[self._figure(record)], 1 if self.mode == "min" else -1
        if (
            value is None
            or not math.isfinite(value)
            or (self.best is not None and sign * (self.best - value) <= self.min_delta)
        ):
            self.epochs_since_best += 1
            return False
        self.best, self.epochs_since_best = value, 0
        return True


class EarlyStopping(_Monitor):
    """A callback that ends the run once a figure has stopped getting better.

    A figure whose name holds `loss` is best when least, and one with `accuracy` when greatest. A resumed run remembers
    its best.

    Args:
        monitor: The figure's name: by default `eval_loss`, or with no held-out data `loss`.
        patience: How many epochs in a row may pass with no new best.
        min_delta: By how much more than this a new best must be better.
        mode: "min" or "max", for a figure whose name holds neither `loss` nor `accuracy`.

    Example:
        ```python
        gc.fit(step, {"image": images, "label": labels}, 3, callbacks=[gc.EarlyStopping(patience=1)])
        ```
    """

    def __init__(
        self, monitor: str | None = None, patience: int = 3, *, min_delta: float = 0.0, mode: Mode | None = None
    ) -> None:
        super().__init__(monitor, mode, min_delta)
        self.patience = coerce(patience, int, "patience")
        require(self.patience >= 0, f"patience cannot be negative: {patience}")

    @property
    def has_run_out(self) -> bool:
        """Whether so many epochs have passed with no new best that the run ends."""
        return self.epochs_since_best >= max(1, self.patience)

    def on_start(self, step: Step, history: Sequence[Record]) -> bool:
        super().on_start(step, history)
        return self.has_run_out

    def on_epoch(self, step: Step, record: Record) -> bool:
        self._improves(record)
        return self.has_run_out


class KeepBest(_Monitor):
    """A callback that writes a checkpoint after each epoch that is the step's best, earlier calls of `fit` included.

    A file that another run left at `path` is kept as `<name>.previous.safetensors`. `monitor` and `mode` are as in
    `gc.EarlyStopping`.

    Example:
        ```python
        gc.fit(step, {"image": images, "label": labels}, callbacks=[gc.KeepBest("best.safetensors")])
        ```
    """

    contents: Contents = "a checkpoint"

    def __init__(self, path: PathLike, monitor: str | None = None, *, mode: Mode | None = None) -> None:
        super().__init__(monitor, mode, 0.0)
        self.path = as_path(path)

    def on_epoch(self, step: Step, record: Record) -> None:
        state, key = state_of(step), f"{self.mode} {self._figure(record)} in {self.path}"
        if key in state.notes.get(BEST, ()):  # this step has written the file, which knows its own figure
            stored = state.communicator.first(recorded(self.path, BEST).get(key) if step.rank == 0 else None)
            self.best = coerce(stored, float | None, f"the best figure in {self.path}")
        is_ours = self.best is not None
        if self._improves(record):
            with held():
                if not is_ours and step.rank == 0 and self.path.exists():
                    copy_file(self.path, previous_path(self.path, state.source.files))
                state.notes[BEST] = state.notes.get(BEST, {}) | {key: self.best}
                step.save_checkpoint(self.path)


class StepLog(Callback):
    """A callback that writes a line of JSON for each step. A run that goes on keeps the lines before its first step.

    Example:
        ```python
        gc.fit(step, {"image": images, "label": labels}, callbacks=[gc.StepLog("steps.jsonl")])
        ```
    """

    contents: Contents = "JSON lines"

    def __init__(self, path: PathLike) -> None:
        self.path = as_path(path)

    def on_start(self, step: Step, history: Sequence[Record]) -> None:
        if step.rank == 0:
            check_output(self.path, contents=self.contents)
            with reading(self.path, "a log of steps"):  # a killed run may have left half a line at the end
                lines = self.path.read_text("utf-8").split("\n")[:-1] if self.path.exists() else []
                kept = [line for line in lines if json.loads(line)["step"] <= step.steps]
            write_text(self.path, "".join(line + "\n" for line in kept))

    def on_step(self, step: Step, record: Record) -> None:
        if step.rank == 0:
            with self.path.open("a", encoding="utf-8") as file:
                print(json.dumps(record), file=file)


class TensorBoard(Callback):
    """A callback that writes events for TensorBoard: each step's figures under `step/`, and each epoch's by name.

    Example:
        ```python
        gc.fit(step, {"image": images, "label": labels}, callbacks=[gc.TensorBoard("events")])
        ```
    """

    def __init__(self, folder: PathLike) -> None:
        require(importlib.util.find_spec("tensorboardX"), "TensorBoard needs graphc's `tensorboard` extra")
        self.folder: Path = as_path(folder)
        self._writer: Any = None

    def on_start(self, step: Step, history: Sequence[Record]) -> None:
        from tensorboardX import SummaryWriter

        try:
            if step.rank == 0:  # what a killed run wrote after its checkpoint is hidden
                self._writer = SummaryWriter(
                    str(self.folder.absolute()), purge_step=step.steps + 1 if step.steps else None
                )
        except OSError as error:
            raise GraphcError(f"cannot write to {self.folder}: {error.strerror}") from None

    def _write(self, prefix: str, record: Record) -> None:
        for name, value in record.items() if self._writer else ():
            if name not in ("step", "epoch") and value is not None:
                self._writer.add_scalar(prefix + name, value, record["step"])

    def on_step(self, step: Step, record: Record) -> None:
        self._write("step/", record)

    def on_epoch(self, step: Step, record: Record) -> None:
        self._write("", record)

    def on_end(self, step: Step) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None
