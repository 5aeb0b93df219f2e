"""Writes the checkpoint of a run of `fit`, and keeps the file that it replaces."""

from __future__ import annotations

import dataclasses
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from graphc.driver.state.training_state import NotFiniteError
from graphc.driver.step import Step, state_of
from graphc.support.files import PathLike, is_same_file, remove_leftovers, replacing
from graphc.support.signals import held
from graphc.training.position import Position


class Saver:
    """Saves a run's checkpoint at `path`. Without a path, it only makes sure that the weights are finite."""

    def __init__(self, step: Step, path: PathLike | None, resume: bool) -> None:
        self.step, self.state, self.path = step, state_of(step), path
        self.saved_at = step.steps if resume else None  # the step that the file holds, if it is this run's
        self.previous: Path | None = None  # where another run's file goes: a forgotten `resume` must not cost a run
        if path and step.rank == 0:
            kept = previous_path(Path(path), self.state.source.files)
            remove_leftovers(kept)
            if not resume and os.path.exists(path) and not self._wrote_it():
                self.previous = kept

    def _wrote_it(self) -> bool:
        """Say whether the file at `path` is from an earlier `fit` of the same step."""
        last, now = self.state.last_saved, os.stat(str(self.path))
        return last is not None and os.path.samestat(last, now) and last.st_mtime_ns == now.st_mtime_ns

    def require_finite(self) -> None:
        if key := self.state.not_finite():
            raise NotFiniteError(f"'{key}' is not finite after step {self.step.steps}")

    def save(self, position: Position) -> None:
        """Write the checkpoint, or raise `NotFiniteError`. A file that another run left there is first copied aside."""
        self.require_finite()
        if not self.path:
            return
        with held(), self.state.communicator.together():
            if self.previous and os.path.exists(self.path):
                copy_file(self.path, self.previous)
        with held():
            self.previous = None
            self.step.save_checkpoint(self.path, dataclasses.asdict(position))
            self.saved_at = self.step.steps
            if self.step.rank == 0:
                self.state.last_saved = os.stat(self.path)

    def save_beside_the_last(self, position: Position) -> str:
        """Save, but keep this run's last checkpoint too, since weights can be ruined while they are still finite.

        Return the end of an error's message, which names that file, or is empty if there was no such checkpoint.
        """
        path, note = Path(self.path or ""), ""
        if self.saved_at is not None:
            kept = path.with_name(f"{path.stem}.step{self.saved_at}{path.suffix}")
            self.previous, note = kept if self.step.rank == 0 else None, f", and {kept} step {self.saved_at}"
        self.save(position)
        return note

    def whereabouts(self) -> str:
        """Return the end of an error's message, which says what checkpoint is left to go on from."""
        if self.saved_at is not None:
            return f"; {self.path} holds step {self.saved_at}"
        return "; this run saved no checkpoint" if self.path else ""


def previous_path(path: Path, inputs: Sequence[str]) -> Path:
    """Return where the file that a run replaces is kept: `<stem>.previous<suffix>`, beside it.

    If that is one of `inputs`, the files that the run started from, it is `<stem>.previous2<suffix>`.
    """
    names = (path.with_name(f"{path.stem}.previous{number}{path.suffix}") for number in ("", 2))
    return next(name for name in names if not any(is_same_file(name, each) for each in inputs))


def copy_file(source: PathLike, target: PathLike) -> None:
    """Copy a file, so that the target is either whole or as it was."""
    with replacing(target) as temporary:
        shutil.copyfile(source, temporary)
