"""Loss and accuracy over batches, and how a run shows and records them."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from graphc.driver.step import Step, state_of
from graphc.driver.train import LOSS
from graphc.errors import GraphcError
from graphc.files import PathLike, reading, write_text
from graphc.frontend.library.losses import LABEL, BinaryCrossEntropy, BuiltInLoss, CrossEntropy
from graphc.ir import Array, DType

Record = dict[str, Any]
# From a batch and its results to a mean over its rows, or to a sum and a count.
Measures = Mapping[str, Callable[[Mapping[str, Array], Mapping[str, Array]], Any]]


@dataclass
class Tally:
    """Sums over an epoch. A short batch counts by its rows."""

    samples: int = 0
    loss: float = 0.0
    scored: float = 0  # rows, of which each counts by its share of labels that are not ignored
    correct: int = 0
    judged: int = 0
    seconds: float = 0.0
    measured: dict[str, list[float]] = field(
        default_factory=dict
    )  # the sum and the count of each of the user's measures

    def add(self, step: Step, batch: Mapping[str, Array], results: Mapping[str, Array], measures: Measures) -> None:
        rows, loss = next((len(x) for x in batch.values() if x.ndim), 1), step.train.loss
        self.samples += rows
        weight: float = rows
        for name, measure in measures.items():
            found = measure(batch, results)
            total, count = found if isinstance(found, tuple) else (np.mean(found) * rows, rows)
            earlier = self.measured.get(name, [0.0, 0.0])
            self.measured[name] = [earlier[0] + float(total), earlier[1] + float(count)]
        if (
            isinstance(loss, BinaryCrossEntropy)
            and LABEL in batch
            and (scores := _scores(step, loss, results)) is not None
        ):
            self.correct += int(np.count_nonzero((scores.ravel() > 0) == (batch[LABEL].ravel() > 0.5)))
            self.judged += scores.size
        if isinstance(loss, CrossEntropy) and LABEL in batch:
            scores = _scores(step, loss, results)
            is_dense = DType.of(batch[LABEL]).is_float
            truth = (batch[LABEL].argmax(loss.axis) if is_dense else batch[LABEL]).ravel()
            counts = np.full(truth.shape, True) if is_dense else truth != loss.ignore_index
            if scores is not None:
                self.correct += int(np.count_nonzero((scores.argmax(loss.axis).ravel() == truth) & counts))
                self.judged += int(counts.sum())
            if loss.reduction == "mean":  # the epoch's loss is a mean over the labels that count, like a batch's
                shares = 1 if loss.weight is None or is_dense else np.take(loss.weight, np.where(counts, truth, 0))
                weight = rows * float(np.mean(counts * shares))
        if LOSS in results:
            summed = isinstance(loss, BuiltInLoss) and loss.reduction == "sum"
            self.loss += float(results[LOSS].mean()) * (1 if summed else weight)
            self.scored += weight

    def means(self, prefix: str = "") -> Record:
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


def _scores(step: Step, loss: BuiltInLoss, results: Mapping[str, Array]) -> Array | None:
    """None if the step does not return them."""
    returned = [name for name in results if name != LOSS]
    names = returned if step.train.outputs is None else state_of(step).compiler.model.outputs
    return results.get(loss.output or next(iter(names)))


def describe(record: Record) -> str:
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
    """A bar on stderr, where that is a terminal."""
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
    """One JSON object a line. A resumed run keeps the lines up to its checkpoint."""

    def __init__(self, path: PathLike, epochs_done: int) -> None:
        self.path = path
        self.records: list[Record] = []
        if Path(path).suffix.lower() in (".safetensors", ".onnx", ".npy", ".npz") and Path(path).exists():
            raise GraphcError(f"writing the metrics would overwrite {path}", notes=["name a file such as run.jsonl"])
        if epochs_done and Path(path).exists():
            with reading(path, "a file of JSON lines"):
                records = [json.loads(line) for line in Path(path).read_text("utf-8").splitlines() if line.strip()]
                self.records = [record for record in records if record["epoch"] <= epochs_done]

    def add(self, record: Record) -> None:
        self.records.append(record)
        write_text(self.path, "".join(json.dumps(each) + "\n" for each in self.records))
