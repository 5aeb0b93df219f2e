"""This module queues collectives on a CUDA stream, through NCCL's C interface. Its constants are those of nccl.h."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Iterable
from typing import Any

from graphc.ir import DType, f32, f64, i32, i64
from graphc.ops.collectives import AllGather, AllReduce, AllToAll, Collective, FromFirst, ReduceScatter, Shares
from graphc.runtime.cuda import nvidia
from graphc.runtime.cuda.stream import Stream
from graphc.runtime.device import Slot

SUM = 0
BYTES = 1  # ncclUint8, as which any tensor is moved
SUMMED = {i32: 2, i64: 4, f32: 7, f64: 8}


class UniqueId(ctypes.Structure):
    """Names a communicator that is about to be made. NCCL takes it by value."""

    _fields_ = (("internal", ctypes.c_ubyte * 128),)


def new_id() -> bytes:
    """Return the name for a new communicator, which one member makes and passes to the others."""
    nvidia.call(nvidia.library("nccl"), "ncclGetUniqueId", ctypes.byref(made := UniqueId()))
    return bytes(made)


def can_run(op: Collective, dtype: DType) -> bool:
    """Say whether NCCL takes this collective. It moves tensors of any type, but graphc has it sum only those in
    `SUMMED`.
    """
    return dtype in SUMMED or not isinstance(op, AllReduce | ReduceScatter)


class Nccl:
    """Holds one member's end of an NCCL communicator, on the thread's current GPU. It lasts until the process ends."""

    def __init__(self, name: bytes, count: int, index: int) -> None:
        """Join the communicator `name` as its member `index`, and return once all `count` members have joined."""
        self._library = nvidia.library("nccl")
        self._handle = nvidia.created(self._library, "ncclCommInitRank", count, UniqueId.from_buffer_copy(name), index)

    def abort(self) -> None:
        """End the communicator, with any of its kernels that still wait for another member."""
        nvidia.status_of(self._library, "ncclCommAbort", self._handle)

    def run(self, op: Collective, x: Slot, y: Slot, stream: Stream) -> None:
        """Queue the collective from `x` to `y`, and return without waiting for it."""
        calls = list(_calls(op, x, y))
        nvidia.call(self._library, "ncclGroupStart")
        for name, *arguments in calls:
            nvidia.call(self._library, name, *arguments, self._handle, stream.handle)
        nvidia.call(self._library, "ncclGroupEnd")


def _calls(op: Collective, x: Slot, y: Slot) -> Iterable[tuple[Any, ...]]:
    """Yield the name and the first arguments of each NCCL call that makes up a collective.

    NCCL has no single call for uneven shares, so those take a call for each member.
    """
    match op:
        case AllReduce():
            yield "ncclAllReduce", x.address, y.address, int(x.type.size), SUMMED[x.type.dtype], SUM
        case FromFirst():
            yield "ncclBroadcast", x.address, y.address, x.type.nbytes, BYTES, 0
        case AllToAll():
            size = x.type.nbytes // op.count
            for member in range(op.count):
                yield "ncclSend", x.address + member * size, size, BYTES, member
                yield "ncclRecv", y.address + member * size, size, BYTES, member
        case AllGather() if len(set(op.rows)) == 1:
            yield "ncclAllGather", x.address, y.address, x.type.nbytes, BYTES
        case AllGather():
            for member, address, size in _shares(op, y):
                yield "ncclBroadcast", x.address, address, size, BYTES, member
        case _:
            assert isinstance(op, ReduceScatter)
            dtype = x.type.dtype
            for member, address, size in _shares(op, x):
                yield "ncclReduce", address, y.address, size // dtype.numpy.itemsize, SUMMED[dtype], SUM, member


def _shares(op: Shares, whole: Slot) -> Iterable[tuple[int, int, int]]:
    """Yield each member that has rows of the whole tensor, with the address of those rows and their size in bytes."""
    row = whole.type.with_dim(0, 1).nbytes
    for member, (rows, end) in enumerate(zip(op.rows, itertools.accumulate(op.rows), strict=True)):
        if rows:
            yield member, whole.address + (end - rows) * row, rows * row
