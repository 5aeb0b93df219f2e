"""This module moves a run's feeds and results through pinned memory, so that the host waits for the GPU only once.

Several threads fill the pinned memory in pieces, while the GPU fetches the pieces that are ready. A run that moves more
than the pinned memory holds waits several times.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from graphc.ir import Array, static
from graphc.runtime.cuda.arrays import DeviceArray
from graphc.runtime.cuda.stream import DEFAULT_STREAM, Stream
from graphc.runtime.device import Slot

LEAST_PINNED_BYTES, MOST_PINNED_BYTES = 64 << 10, 128 << 20  # what does not fit takes several waits
PIECE_BYTES = 2 << 20  # the GPU fetches one piece while the host copies the next ones
MOST_THREADS = 8  # one thread copies at a fifth of the bus's speed


class Transfers:
    """Copies arrays between NumPy and the GPU for one machine, through pinned memory that grows as needed."""

    def __init__(self, stream: Stream, threads: int) -> None:
        self._stream, self._copiers = stream, ThreadPoolExecutor(min(threads, MOST_THREADS))
        self._pinned, self._address, self._used = np.empty(0, np.uint8), 0, 0
        self._arriving: list[tuple[Array, Array]] = []  # each result's bytes, and where the GPU puts them

    def send(self, slot: Slot, feed: Array | DeviceArray) -> None:
        """Queue the copy of a feed. An array on the host may be changed as soon as this returns."""
        if isinstance(feed, DeviceArray):
            self._stream.wait_for(DEFAULT_STREAM)  # which DLPack has made wait for the array
            self._stream.copy(slot.address, feed.value.data_ptr(), slot.type.nbytes)
            return
        data = _bytes_of(np.require(feed, slot.type.dtype.numpy, "C"))
        assert len(data) == slot.type.nbytes
        for start, address, pinned in self._rooms(len(data)):
            for at, size in self._copy(pinned, data[start : start + len(pinned)]):
                self._stream.copy(slot.address + start + at, address + at, size)

    def receive(self, slot: Slot) -> Array:
        """Queue the copy of a result, and return the array that holds it once `finish` has returned."""
        result = np.empty(static(slot.type.shape), slot.type.dtype.numpy)
        for start, address, pinned in self._rooms(result.nbytes):
            self._stream.copy(address, slot.address + start, len(pinned))
            self._arriving.append((_bytes_of(result)[start : start + len(pinned)], pinned))
        return result

    def finish(self) -> None:
        """Wait for all of the stream's work, and fill in the results."""
        self._stream.synchronize()
        arriving, self._arriving, self._used = self._arriving, [], 0
        for result, pinned in arriving:
            list(self._copy(result, pinned))

    def _rooms(self, size: int) -> Iterator[tuple[int, int, Array]]:
        """Reserve pinned memory for `size` bytes, in parts. Yield each part's offset, and its memory's address and
        array.

        If the pinned memory is full, the queued copies are finished first, and the memory grows up to its limit.
        """
        for start in range(0, size, MOST_PINNED_BYTES):
            part = min(size - start, MOST_PINNED_BYTES)
            if (wanted := self._used + part) > len(self._pinned):
                self.finish()
                if len(self._pinned) < MOST_PINNED_BYTES:
                    grown = min(wanted + wanted // 4 + LEAST_PINNED_BYTES, MOST_PINNED_BYTES)
                    self._pinned = self._stream.pinned_bytes(grown)
                    self._address = self._pinned.ctypes.data
            first, self._used = self._used, self._used + part
            yield start, self._address + first, self._pinned[first : self._used]

    def _copy(self, to: Array, source: Array) -> Iterator[tuple[int, int]]:
        """Copy bytes on the host, and yield the offset and the size of each piece as soon as it is there."""

        def copy_piece(at: int) -> tuple[int, int]:
            to[at : at + PIECE_BYTES] = source[at : at + PIECE_BYTES]
            return at, min(PIECE_BYTES, len(to) - at)

        starts = range(0, len(to), PIECE_BYTES)
        if len(starts) > 1:
            with contextlib.suppress(RuntimeError):  # once the main thread has ended, Python's pools take no work
                return self._copiers.map(copy_piece, starts)
        return map(copy_piece, starts)


def _bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)
