"""Moves a build's files into the user's folder once all are made, and never replaces a file of the user's."""

from __future__ import annotations

import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from graphc.building.library import FIRST_LINE
from graphc.building.weights_file import MAGIC
from graphc.support.errors import GraphcError


class OutputFolder:
    """Guards the folder that a build writes to. It knows graphc's own files by their first bytes."""

    def __init__(self, path: Path, name: str, libraries: Collection[str]) -> None:
        self._path, self._name, self._libraries = path, name, libraries

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """Check that the build would overwrite no foreign file, and yield an empty subfolder in which to build.

        The folder is made if it is missing. On exit the subfolder is deleted with all that is in it, so call `take`
        inside the block to keep the files. An `OSError`, in the block too, becomes a `GraphcError`.
        """
        try:
            self._refuse_foreign([*(f"{self._name}.{x}" for x in ("h", "c", "system.c", "weights")), *self._libraries])
            self._path.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".graphc-", dir=self._path, ignore_cleanup_errors=True) as staged:
                yield Path(staged).resolve()
        except FileExistsError:
            raise GraphcError(f"cannot build in {self._path}: it is a file, and no folder") from None
        except OSError as error:
            raise GraphcError(f"cannot build in {self._path}: {error.strerror or error}") from None

    def take(self, staged: Path, files: Collection[str]) -> None:
        """Move the staged files into the folder, and remove the C files that only an earlier build of this name had.

        `files` are names inside `staged`. If one would replace a file that graphc did not write, it raises before any
        is moved.
        """
        self._refuse_foreign(files)
        for file in files:  # a program that has the old weights mapped keeps them
            (staged / file).replace(self._path / file)
        for old in self._path.glob(f"{self._name}.*.c"):
            if old.name not in files and self._is_built(old):
                old.unlink()

    def _refuse_foreign(self, files: Collection[str]) -> None:
        for path in (self._path / file for file in files):
            # A compiled library has no mark of its own, so its header speaks for it.
            if path.exists() and not self._is_built(
                self._path / f"{self._name}.h" if path.name in self._libraries else path
            ):
                note = "choose another folder, or another name for the library"
                raise GraphcError(f"building would overwrite {path}, which graphc did not write", notes=[note])

    @staticmethod
    def _is_built(path: Path) -> bool:
        with suppress(OSError), path.open("rb") as file:
            return file.read(len(FIRST_LINE)).startswith((FIRST_LINE.strip().encode(), MAGIC.encode()))
        return False
