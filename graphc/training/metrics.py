"""Adds up loss and accuracy over batches, and shows and records them."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from graphc.driver.compiling.train import repeats_the_tokens
from graphc.driver.step import Step, state_of
from graphc.frontend.library.losses import (
    LABEL,
    LABELS,
    LOSS,
    BinaryCrossEntropy,
    BuiltInLoss,
    CrossEntropy,
    ForeignLoss,
)
from graphc.ir import Array
from graphc.passes.train.accumulate import ENDS_GROUP
from graphc.support.files import PathLike, reading, write_text
from graphc.training.loss_weights import LossWeights

Record = dict[str, Any]
# From a batch and its results to a mean over its rows, or to a sum and a count.
Measures = Mapping[str, Callable[[Mapping[str, Array], Mapping[str, Array]], Any]]


@dataclass
class Tally:
    """Holds the sums from which the figures of several batches follow, as if they were one batch."""

    samples: int = 0
    loss: float = 0.0  # each batch's, times its divisor
    scored: float = 0  # the divisors; 1 for a loss that is a sum, however many batches there are
    correct: int = 0
    judged: int = 0
    seconds: float = 0.0
    measured: dict[str, list[float]] = field(
        default_factory=dict
    )  # the sum and the count of each of the user's measures
    is_sum: bool = False

    def add(self, other: Tally) -> None:
        """Add another tally's samples, loss and hits, but neither its time nor the user's measures."""
        self.samples, self.loss, self.is_sum = self.samples + other.samples, self.loss + other.loss, other.is_sum
        self.scored = other.scored if other.is_sum else self.scored + other.scored
        self.correct, self.judged = self.correct + other.correct, self.judged + other.judged

    def add_measured(self, measured: Mapping[str, list[float]]) -> None:
        for name, (total, count) in measured.items():
            earlier = self.measured.get(name, [0.0, 0.0])
            self.measured[name] = [earlier[0] + total, earlier[1] + count]

    def copy(self) -> Tally:
        return replace(self, measured=dict(self.measured))

    def means(self, prefix: str = "") -> Record:
        """Return the loss, the accuracy and the user's measures, with `prefix` before each name.

        None stands for a figure that is not finite. The loss and the accuracy are left out if nothing has counted
        towards them.
        """
        means: Record = {}
        if self.scored:
            means["loss"] = self.loss / self.scored if math.isfinite(self.loss) else None  # JSON has no NaN
        if self.judged:
            means["accuracy"] = self.correct / self.judged
        for name, (total, count) in self.measured.items():
            means[name] = total / count if count and math.isfinite(total) else None
        return {prefix + name: value for name, value in means.items()}

    def speed(self) -> Record:
        return {"samples_per_second": self.samples / max(self.seconds, 1e-9)}


class Scorer:
    """Turns a batch and a step's results for it into a tally."""

    def __init__(self, step: Step, measures: Measures, evaluates_ema: bool) -> None:
        self._step, self._measures, self._evaluates_ema = step, measures, evaluates_ema
        self._weights: dict[bool, LossWeights] = {}  # by whether they are those of training

    def measured(self, batch: Mapping[str, Array], results: Mapping[str, Array]) -> dict[str, list[float]]:
        """Return the sum and the count of each of the user's measures."""
        feeds, rows, sums = {k: x for k, x in batch.items() if k != ENDS_GROUP}, _rows(batch), {}
        for name, measure in self._measures.items():
            found = measure(feeds, results)
            sums[name] = list(map(float, found if isinstance(found, tuple) else (np.mean(found) * rows, rows)))
        return sums

    def tally(self, batch: Mapping[str, Array], results: Mapping[str, Array], trains: bool) -> Tally:
        """Return the tally of one batch's loss and accuracy. `trains` is false for the results of an evaluation."""
        step, tally = self._step, Tally(samples=_rows(batch))
        tally.correct, tally.judged = _accuracy(step, batch, results)
        if LOSS in results:
            if trains not in self._weights:
                state = state_of(step)
                compiler = state.compiler if trains else state.evaluator(step.train, self._evaluates_ema)
                self._weights[trains] = LossWeights(step.train, compiler)
            divisor = self._weights[trains].of(batch)
            tally.is_sum, tally.scored = divisor is None, 1 if divisor is None else divisor
            tally.loss = (
                float(value.mean() if (value := results[LOSS]).ndim else value) * tally.scored if tally.scored else 0.0
            )
        return tally


def _rows(batch: Mapping[str, Array]) -> int:
    return next((len(x) for x in batch.values() if x.ndim), 1)


def _accuracy(step: Step, batch: Mapping[str, Array], results: Mapping[str, Array]) -> tuple[int, int]:
    """Return the number of right predictions, and of predictions that count.

    Both are 0 unless the labels name classes.
    """
    loss = step.train.loss
    if isinstance(loss, ForeignLoss) and (axis := loss.class_axis()) is not None:
        loss = CrossEntropy(axis=axis)
    if isinstance(loss, BinaryCrossEntropy | CrossEntropy) and LABEL in batch:
        scores = _scores(step, loss, results)
        return (0, 0) if scores is None else _hits(loss, scores, batch[LABEL])
    scores, labels = results.get("logits"), batch.get(LABELS)
    if (
        loss != LOSS
        or scores is None
        or labels is None
        or labels.dtype.kind != "i"
        or scores.shape[:-1] != labels.shape
    ):
        return 0, 0
    if repeats_the_tokens(batch):  # each position predicts the next
        scores, labels = scores[:, :-1], labels[:, 1:]
    return _hits(CrossEntropy(), scores, labels) if scores.shape[-1] > 1 else (0, 0)


def _hits(loss: BuiltInLoss, scores: Array, label: Array) -> tuple[int, int]:
    """Return the number of right predictions, and of predictions that count, which leaves out ignored labels."""
    if not isinstance(loss, CrossEntropy):
        return int(np.count_nonzero((scores.ravel() > 0) == (label.ravel() > 0.5))), scores.size
    is_dense = label.dtype.kind not in "iub"
    truth = (label.argmax(loss.axis) if is_dense else label).ravel()
    counts = np.full(truth.shape, True) if is_dense else truth != loss.ignore_index
    return int(np.count_nonzero((scores.argmax(loss.axis).ravel() == truth) & counts)), int(counts.sum())


def _scores(step: Step, loss: BuiltInLoss, results: Mapping[str, Array]) -> Array | None:
    """Return the output that the loss scores, or None if the step does not return it."""
    returned = [name for name in results if name != LOSS]
    names = returned if step.train.outputs is None else state_of(step).compiler.model.outputs
    return results.get(loss.output or next(iter(names)))


def describe(record: Record) -> str:
    """Return a record's figures as one line of text."""
    formats = {
        "loss": "loss {:.4f}", "accuracy": "accuracy {:.2%}", "eval_loss": "eval loss {:.4f}",
        "eval_accuracy": "eval accuracy {:.2%}", "samples_per_second": "{:,.0f} samples/s",
        "skipped_steps": "skipped steps {}",
    }  # fmt: skip
    shown = {name: math.nan if x is None else x for name, x in record.items() if name not in ("epoch", "step")}
    own = [f"{name} {value:.4g}" for name, value in shown.items() if name not in formats]
    return "  ".join([*(form.format(shown[name]) for name, form in formats.items() if name in shown), *own])


@contextmanager
def progress_bar(shown: bool) -> Iterator[Progress]:
    """Give the block a progress bar on stderr, which is drawn only if `shown` and stderr is a terminal.

    It is erased when the block ends.
    """
    columns = (
        TextColumn("{task.description}"),
        BarColumn(20),
        TimeRemainingColumn(),
        TextColumn("{task.fields[status]}"),
    )
    console = Console(stderr=True)
    with Progress(
        *columns, console=console, transient=True, disable=not (shown and sys.stderr.isatty()), refresh_per_second=4
    ) as bar:
        yield bar


class MetricsFile:
    """Writes each epoch's record as a line of JSON. A resumed run keeps the lines up to its checkpoint."""

    def __init__(self, path: PathLike, epochs_done: int) -> None:
        self.path = path
        self.records: list[Record] = []
        if epochs_done and Path(path).exists():
            with reading(path, "a file of JSON lines"):
                records = [json.loads(line) for line in Path(path).read_text("utf-8").splitlines() if line.strip()]
                self.records = [record for record in records if record["epoch"] <= epochs_done]

    def has(self, epoch: int) -> bool:
        """Say whether the file's last line is of this epoch."""
        return bool(self.records) and self.records[-1]["epoch"] == epoch

    def add(self, record: Record) -> None:
        """Write the file again with this record last, in the place of any earlier record of the same step."""
        self.records = [each for each in self.records if each.get("step") != record["step"]] + [record]
        write_text(self.path, "".join(json.dumps(each) + "\n" for each in self.records))
