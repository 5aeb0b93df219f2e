"""Reads rows of an array that may be mapped from a file, which its owner can overwrite during a run."""

from __future__ import annotations

import os
import weakref

import numpy as np

from graphc.ir import Array
from graphc.support.errors import require
from graphc.support.files import read_at, reading


class Rows:
    """Reads rows of an array, and raises if the file that it is mapped from has changed.

    Touching a mapping past the end of a shortened file kills the process, so where it can it reads the file and not the
    mapping.
    """

    def __init__(self, array: Array, just_mapped: bool = False) -> None:
        """`just_mapped` says that the array is a whole file's, and that this file is still the one under its name."""
        self.array, self.path = array, None
        mapping = array
        while isinstance(mapping.base, np.ndarray):
            mapping = mapping.base
        if (
            isinstance(mapping, np.memmap)
            and mapping.mode == "r"
            and mapping.filename
            and os.path.isfile(mapping.filename)
        ):
            self.path = mapping.filename
            with reading(self.path, "a data file"):
                self._file = open(self.path, "rb", buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            self._stamp = self._modified()
            self._start = mapping.offset if just_mapped and array.flags.c_contiguous else None

    def _modified(self) -> tuple[int, int]:
        found = os.fstat(self._file.fileno())
        return found.st_size, found.st_mtime_ns

    def _check_unchanged(self) -> None:
        require(self._modified() == self._stamp, f"{self.path} was overwritten while this run was reading it")

    def take(self, rows: Array) -> Array:
        if self.path is None:
            return self.array[rows]
        self._check_unchanged()
        try:
            return self.array[rows] if self._start is None else self._read(rows, self._start)
        finally:
            self._check_unchanged()

    def _read(self, rows: Array, start: int) -> Array:
        """Read these rows from the file, in which the array begins at the byte `start`."""
        taken = np.empty((len(rows), *self.array.shape[1:]), self.array.dtype)
        runs = [0, *(np.flatnonzero(np.diff(rows) != 1) + 1).tolist()]  # each is read at once
        row_bytes = taken[:1].nbytes
        with reading(str(self.path), "a data file"):
            for first, end in zip(runs, [*runs[1:], len(rows)], strict=True):
                read_at(self._file, start + int(rows[first]) * row_bytes, taken[first:end])
        return taken
