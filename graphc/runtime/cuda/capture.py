"""This module records prepared calls as a CUDA graph, in which independent kernels may run side by side.

A kernel waits only for earlier kernels with which it shares memory that either of them writes, so no result changes.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from graphc.runtime.cuda import nvidia
from graphc.runtime.cuda.stream import Stream

RELAXED = 2  # a mode of capture, in which other threads may go on using the GPU
REPLACE_DEPENDENCIES = 1
Span = tuple[int, int]  # an address and a number of bytes


class Work(NamedTuple):
    """Holds the calls of one kernel, and the memory that they read and write."""

    calls: Sequence[nvidia.Call]
    reads: Sequence[Span]
    writes: Sequence[Span]


def dependencies(works: Sequence[Work]) -> Iterator[list[int]]:
    """For each kernel, yield the indices of the earlier kernels that it must wait for.

    A kernel is left out if another of those kernels waits for it anyway.
    """
    touched = [
        (address, address + size, number, is_write)
        for number, work in enumerate(works)
        for is_write, spans in enumerate((work.reads, work.writes))
        for address, size in spans
    ]
    starts, ends, owners, writes = np.array(touched, np.int64).reshape(-1, 4).T
    ancestors: list[int] = []  # for each kernel, one bit for itself and for each that is sure to have ended before it
    for number in range(len(works)):
        first, end = np.searchsorted(owners, [number, number + 1])
        own = slice(first, end), None
        meets = (starts[own] < ends[:first]) & (starts[:first] < ends[own]) & (writes[own] | writes[:first] != 0)
        direct, covered = [], 1 << number
        for earlier in np.unique(owners[:first][meets.any(0)])[::-1].tolist():
            if not covered >> earlier & 1:
                direct.append(earlier)
                covered |= ancestors[earlier]
        ancestors.append(covered)
        yield direct


class CudaGraph:
    """Records some kernels as a CUDA graph. Recording runs nothing, and `launch` is the one call that replays them."""

    def __init__(self, stream: Stream, works: Sequence[Work]) -> None:
        driver, graph = stream.gpu.driver, ctypes.c_uint64()
        nvidia.call(driver, "cuStreamBeginCapture_v2", stream.handle, RELAXED)
        try:
            _record(stream, works)
        finally:
            nvidia.call(driver, "cuStreamEndCapture", stream.handle, ctypes.byref(graph))
        try:
            runnable = nvidia.created(driver, "cuGraphInstantiateWithFlags", graph.value, 0)
        finally:
            nvidia.call(driver, "cuGraphDestroy", graph.value)
        weakref.finalize(self, nvidia.status_of, driver, "cuGraphExecDestroy", runnable).atexit = False
        self.launch = nvidia.Call(driver, "cuGraphLaunch", [runnable, None])


def _record(stream: Stream, works: Sequence[Work]) -> None:
    """Launch each kernel on a capturing stream, with only its real dependencies in place of the stream's order."""
    driver = stream.gpu.driver
    ends: list[list[int]] = []  # the last nodes of each kernel
    for work, earlier in zip(works, dependencies(works), strict=True):
        after = list(dict.fromkeys(node for number in earlier for node in ends[number]))
        nodes = (ctypes.c_uint64 * len(after))(*after) if after else None
        update = "cuStreamUpdateCaptureDependencies_v2"
        nvidia.call(driver, update, stream.handle, nodes, None, len(after), REPLACE_DEPENDENCIES)
        for call in work.calls:
            stream.launch(call)
        status, last, edges, count = ctypes.c_int(), ctypes.c_uint64(), ctypes.c_uint64(), ctypes.c_size_t()
        answers = ctypes.byref(status), None, None, *map(ctypes.byref, (last, edges, count))
        nvidia.call(driver, "cuStreamGetCaptureInfo_v3", stream.handle, *answers)
        ends.append(list((ctypes.c_uint64 * count.value).from_address(last.value)) if count.value else [])
