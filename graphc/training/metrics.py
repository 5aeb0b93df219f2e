"""Loss and accuracy over batches, and how a run shows and records them."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from graphc.driver.step import Step, state_of
from graphc.driver.train import LOSS
from graphc.errors import GraphcError
from graphc.files import PathLike, reading, write_text
from graphc.frontend.library.losses import LABEL, BuiltInLoss, CrossEntropy
from graphc.ir import Array, DType

Record = dict[str, Any]


@dataclass
class Tally:
    """Sums over an epoch. A short batch counts by its rows."""

    samples: int = 0
    loss: float = 0.0
    scored: float = 0  # rows, of which each counts by its share of labels that are not ignored
    correct: int = 0
    judged: int = 0
    seconds: float = 0.0

    def add(self, step: Step, batch: Mapping[str, Array], results: Mapping[str, Array]) -> None:
        rows, loss = next((len(x) for x in batch.values() if x.ndim), 1), step.train.loss
        self.samples += rows
        weight: float = rows
        if isinstance(loss, CrossEntropy) and LABEL in batch:
            returned = [name for name in results if name != LOSS]
            names = returned if step.train.outputs is None else state_of(step).compiler.model.outputs
            scores = results.get(loss.output or next(iter(names)))
            is_dense = DType.of(batch[LABEL]).is_float
            truth = (batch[LABEL].argmax(loss.axis) if is_dense else batch[LABEL]).ravel()
            counts = np.full(truth.shape, True) if is_dense else truth != loss.ignore_index
            if scores is not None:
                self.correct += int(np.count_nonzero((scores.argmax(loss.axis).ravel() == truth) & counts))
                self.judged += int(counts.sum())
            if loss.reduction == "mean":  # the epoch's loss is a mean over the labels that count, like a batch's
                weight = rows * float(counts.mean())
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
        return {prefix + name: value for name, value in means.items()}

    def speed(self) -> Record:
        return {"samples_per_second": self.samples / max(self.seconds, 1e-9)}


def describe(record: Record) -> str:
    formats = {
        "loss": "loss {:.4f}", "accuracy": "accuracy {:.2%}", "eval_loss": "eval loss {:.4f}",
        "eval_accuracy": "eval accuracy {:.2%}", "samples_per_second": "{:,.0f} samples/s",
        "skipped_steps": "skipped steps {}",
    }  # fmt: skip
    return "  ".join(
        form.format(math.nan if record[name] is None else record[name])
        for name, form in formats.items()
        if name in record
    )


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
