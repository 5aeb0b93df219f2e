"""Keeps a model's own copy of its weights on disk, where nothing that later happens to their source reaches it."""

from __future__ import annotations

import io
import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from typing import IO

import numpy as np

from graphc.ir import Array, Lazy, TensorType
from graphc.support.errors import GraphcError
from graphc.support.files import read_at

MOST_IN_MEMORY = 1 << 20  # bytes; so little is not worth an open file
COPIED_AT_ONCE = 1 << 20


class PrivateFile:
    """Holds copies of tensors in a file with no name, which goes away with the last tensor that reads from it."""

    def __init__(self, size: int) -> None:
        """Open a file for about `size` bytes. It is kept in memory if it is small or the disk has no room."""
        self._file: IO[bytes] = io.BytesIO()
        with suppress(OSError):
            if size > MOST_IN_MEMORY and shutil.disk_usage(folder := _folder()).free > size + (64 << 20):
                self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
                weakref.finalize(self, _close, self._file)

    def append(self, array: Array) -> int:
        """Add the array's bytes in row-major order, and return their offset. A failed write raises a GraphcError."""
        try:
            offset = self._file.seek(0, io.SEEK_END)
            self._file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            self._file.flush()
        except OSError as error:
            note = "set TMPDIR to a folder with more room"
            raise GraphcError(f"cannot keep a copy of the weights in {_folder()}: {error}", notes=[note]) from None
        return offset

    def append_part(self, source: IO[bytes], start: int, size: int) -> int:
        """Add `size` bytes of another file from `start` on, and return their offset.

        Raise an EOFError if `source` ends too soon.
        """
        offset, piece = self._file.seek(0, io.SEEK_END), np.empty(min(size, COPIED_AT_ONCE), np.uint8)
        for done in range(0, size, COPIED_AT_ONCE):
            read_at(source, start + done, piece[: size - done])
            self.append(piece[: size - done])
        return offset

    def tensor(self, offset: int, type: TensorType, stored_as: np.dtype | None = None) -> Lazy:
        """Return the tensor at this offset. `stored_as` is the element type of its bytes, if that is not its own."""

        def read(start: int, stop: int) -> Array:
            rows = np.empty((stop - start, *map(int, type.shape[1:])), stored_as or type.dtype.numpy)
            read_at(self._file, offset + start * rows[:1].nbytes, rows)
            return rows.astype(type.dtype.numpy, copy=False)

        return Lazy.by_rows(type, read)

    def keep(self, array: Array) -> Lazy:
        """Add the array, and return it as a tensor that reads this copy."""
        data = Lazy.of(array)
        offsets = [self.append(piece) for piece in data.pieces()]
        return self.tensor(offsets[0], data.type)


def _folder() -> str:
    """Return the folder for private files: the temporary folder that the user has set, or else /var/tmp if writable.

    /tmp is in memory on many systems, and /var/tmp is not. The last resort is Python's default temporary folder.
    """
    is_chosen = any(os.environ.get(name) for name in ("TMPDIR", "TEMP", "TMP"))
    return "/var/tmp" if not is_chosen and os.access("/var/tmp", os.W_OK) else tempfile.gettempdir()


def _close(file: IO[bytes]) -> None:
    with suppress(OSError):  # on a full disk, it would try to write again
        file.close()
