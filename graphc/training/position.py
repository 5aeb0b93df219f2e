"""Records how far a run has come, and resumes a run from the position in its checkpoint."""

from __future__ import annotations

import math
import numbers
import warnings
from dataclasses import dataclass, field, fields, replace
from typing import Any, get_origin

import numpy as np

from graphc.driver.step import Step, state_of
from graphc.driver.stored.checkpoints import Checkpoint, plain_options
from graphc.frontend.library.losses import BuiltInLoss
from graphc.ir.attributes import annotations_of
from graphc.passes.train.optimizers import RATE, by_rate
from graphc.support.errors import GraphcError
from graphc.support.files import PathLike, reading
from graphc.training.batches import Batches, ByRows
from graphc.training.metrics import Record, Tally


@dataclass
class Position:
    """Holds a run's epoch, its offset in that epoch and its figures so far.

    The order of an epoch's rows follows from the seed and the epoch's number.
    """

    seed: int
    shuffle: bool
    size: int | None
    epoch: int = 0
    offset: int = 0
    tally: Tally = field(default_factory=Tally)
    settings: dict[str, str] = field(default_factory=dict)  # kept only to tell a resumed run what it changes
    history: list[Record] = field(default_factory=list)  # of the epochs so far, if there are callbacks to tell
    fingerprint: list[int] = field(default_factory=list)  # of an iterable's batches so far in this epoch
    unreported: Record = field(default_factory=dict)  # the last epoch's record, until the callbacks have had it

    def copy(self) -> Position:
        """Return a position that later steps in this epoch do not change."""
        return replace(self, tally=self.tally.copy())

    def begin_epoch(self, epoch: int) -> None:
        self.epoch, self.offset, self.tally, self.fingerprint = epoch, 0, Tally(), []

    def order(self, epoch: int | None = None) -> np.random.Generator | None:
        """Return the generator that shuffles an epoch's rows, by default the present epoch's, or None without
        `shuffle`.
        """
        return np.random.default_rng([self.seed, self.epoch if epoch is None else epoch]) if self.shuffle else None

    @staticmethod
    def from_json(saved: Any) -> Position:
        """Return the position that a checkpoint holds. A field of the wrong type or range raises `ValueError`.

        Anything that lacks a position's fields, such as None, raises `TypeError` or `KeyError`.
        """
        position = Position(**saved | {"tally": Tally(**saved["tally"])})
        for record in position, position.tally:
            for name, annotation in annotations_of(type(record)).items():
                value = getattr(record, name)
                annotation = get_origin(annotation) if get_origin(annotation) in (dict, list) else annotation
                in_range = not isinstance(value, int) or 0 <= value < (math.inf if name == "seed" else 2**63)
                if not in_range or not isinstance(value, int | float if annotation is float else annotation):
                    raise ValueError(f"its {name} is {value!r:.40}")
        return position


def settings_of(step: Step, batches: Batches) -> dict[str, str]:
    """Return the run's settings as texts by name, so that a resumed run can warn of those that have changed."""
    train = step.train
    settings: dict[str, object] = {"the batch size": batches.batch_size} if isinstance(batches, ByRows) else {}
    settings |= {"accumulate": train.accumulate, "ema": train.ema, "the scale": batches.scales.given}
    settings |= {"the clip norm of all optimizers": train.clip_norm, "eval_mode": train.eval_mode}
    settings["the model's options"] = sorted(plain_options(state_of(step).source.options).items())
    if isinstance(train.loss, BuiltInLoss | str):
        settings["the loss"] = f"{train.loss!r:.300}"
    for name, optimizer in by_rate(train.optimizer).items():
        own = {each.name: getattr(optimizer, each.name) for each in fields(optimizer)}
        # A user's function is not called here: it may count its calls.
        rate = optimizer.lr if isinstance(optimizer.lr, numbers.Real) else getattr(optimizer.lr, "label", "a schedule")
        own |= {"the optimizer": type(optimizer).__name__, "lr": rate}
        settings |= {key + name.removeprefix(RATE): value for key, value in own.items()}
    return {name: str(value) for name, value in settings.items()}


def resumed(step: Step, path: PathLike, checkpoint: Checkpoint, fresh: Position) -> Position:
    """Give the step the state of the checkpoint that was read from `path`, and return its position.

    `fresh` is the position of a new run with this call's arguments, and is returned if the checkpoint has none.
    Settings that differ from it get a warning, and the checkpoint's seed and shuffling stay. Data of another length is
    an error if the checkpoint stopped inside an epoch.
    """
    with reading(path, "a checkpoint of gc.fit or graphc train"):
        position = Position.from_json(checkpoint.position) if checkpoint.position else fresh
    if position.offset and position.size != fresh.size:
        raise GraphcError(f"{path} stopped inside an epoch of length {position.size}, not {fresh.size} as here")
    state_of(step).restore(checkpoint)
    now = fresh.settings
    notes = [
        f"{name} was {was}, and is now {now[name]}"
        for name, was in position.settings.items()
        if now.get(name, was) != was
    ]
    if (position.seed, position.shuffle) != (fresh.seed, fresh.shuffle):
        notes.append(f"the data keeps its order: seed {position.seed}, {'' if position.shuffle else 'not '}shuffled")
    if notes and step.rank == 0:
        warnings.warn(f"resuming {path} with other options: {'; '.join(notes)}", stacklevel=3)
    position.size, position.settings = fresh.size, now
    return position


def next_epoch(step: Step) -> int:
    """Return the first epoch that neither an earlier `fit` of this step nor the checkpoint that it loaded has begun.

    Epochs count from 0.
    """
    try:
        position = Position.from_json(state_of(step).position)
    except (TypeError, ValueError, KeyError):  # there is none, or it is that of the user's own loop
        return 0
    return position.epoch + (1 if position.offset else 0)
