"""This module connects the ranks of a run through mpi4py.

No wait blocks inside MPI, so a rank notices when another rank that it needs has left, and fails instead of hanging.
"""

from __future__ import annotations

import atexit
import json
import os
import sys
import time
from functools import cache
from typing import Any, NoReturn

import numpy as np

from graphc.ir import Array
from graphc.ops.collectives import AllGather, AllReduce, AllToAll, Collective, FromFirst, ReduceScatter
from graphc.runtime.launchers import check_alone
from graphc.support.errors import GraphcError

INSTALL = 'install the `mpi` extra: pip install ".[mpi]" in a clone of graphc, or pip install mpi4py mpich'
# Set to 1, it says that the MPI library takes device addresses. The libraries' own variables are no proof of that:
# sites set them for everyone, whichever library mpi4py loads.
CUDA_AWARE = "GRAPHC_CUDA_AWARE_MPI"
GOODBYE = 1  # the tag of the message that a rank sends when it leaves


def load_mpi() -> Any:
    """Import and return mpi4py's `MPI` module, or raise an error that says what to install.

    If this is the first import, only this process finalizes MPI at exit, and no forked child does.
    """
    is_first = "mpi4py.MPI" not in sys.modules
    try:
        import mpi4py

        if is_first:  # mpi4py would finalize in a forked child too, and so break its parent's connections
            mpi4py.rc.finalize = False
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise GraphcError(
            f"running on several ranks needs MPI: {str(error).splitlines()[0]}", notes=[INSTALL]
        ) from None
    if is_first:
        atexit.register(_finalize, MPI, os.getpid())
    return MPI


def _finalize(mpi: Any, process: int) -> None:
    if os.getpid() == process and mpi.Is_initialized() and not mpi.Is_finalized():
        mpi.Finalize()


@cache
def world() -> World:
    """Return the process's one `World`. Raise an error if several ranks were started, but MPI sees each alone."""
    mpi = load_mpi()
    if mpi.COMM_WORLD.size == 1:
        check_alone()
    return World(mpi)


class World:
    """Stands for all ranks of an MPI run as this rank sees them, and runs collectives among them.

    Every rank must start the same collectives in the same order. An uncaught exception on one rank aborts all ranks.
    """

    def __init__(self, mpi: Any) -> None:
        self.mpi, self.comm = mpi, mpi.COMM_WORLD.Dup()
        self.rank: int = self.comm.rank
        self.size: int = self.comm.size
        self.local_rank: int = self.comm.Split_type(mpi.COMM_TYPE_SHARED).rank
        self.cuda_aware = os.environ.get(CUDA_AWARE) == "1"
        self._groups: dict[tuple[int, int], Any] = {(1, self.size): self.comm}
        self._started = 0  # the number of collectives so far; every rank starts the same ones
        self._left: dict[int, int] = {}  # for each rank that has left, how many collectives it had started
        self._process = os.getpid()  # a forked child is no rank
        if self.size > 1:
            atexit.register(self._leave)
            self._print_error, sys.excepthook = sys.excepthook, self._uncaught

    def _uncaught(self, *error: Any) -> None:
        self._print_error(*error)
        if os.getpid() == self._process:
            self.abort(1)

    def fail(self, message: str) -> NoReturn:
        """Print an error that names this rank, and abort all ranks."""
        print(f"error: on rank {self.rank}: {message}", file=sys.stderr)
        self.abort(1)

    def abort(self, status: int) -> NoReturn:
        """End all ranks with this exit status, once this rank's output has had time to leave."""
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(0.2)  # the launcher drops output that it has not yet passed on
        self.comm.Abort(status)
        raise SystemExit(status)

    def _leave(self) -> None:
        """At exit, tell the other ranks how many collectives this rank started, and wait until they have all
        left too.
        """
        if os.getpid() == self._process and not self.mpi.Is_finalized():
            count = np.array([self._started])
            sent = [self.comm.Isend(count, rank, GOODBYE) for rank in range(self.size) if rank != self.rank]
            while len(self._left) < len(sent) or not self.mpi.Request.Testall(sent):
                self._listen()
                time.sleep(0.002)

    def _listen(self) -> None:
        """Note each rank that has said goodbye, with the number of collectives that it had started."""
        status, count = self.mpi.Status(), np.zeros(1, int)
        while self.comm.Iprobe(self.mpi.ANY_SOURCE, GOODBYE, status):
            self.comm.Recv(count, status.source, GOODBYE)
            self._left[status.source] = int(count[0])

    def wait(self, request: Any) -> None:
        """Poll an MPI request until it has ended. Abort the run if a rank has left without starting that collective."""
        since = time.monotonic()
        while not request.Test():
            waited = time.monotonic() - since
            if waited < 0.2 and hasattr(os, "sched_yield"):
                os.sched_yield()  # there may be more ranks than cores
                continue
            time.sleep(0.0002)
            self._listen()
            if gone := [rank for rank, started in self._left.items() if started < self._started]:
                self.fail(f"rank {gone[0]} has ended, and this one still needs it")

    def numbers(self, *own: int) -> Array:
        """Gather these integers from every rank, and return them as a matrix with a row for each rank."""
        self._started += 1
        mine, everyones = np.array(own, np.int64), np.zeros((self.size, len(own)), np.int64)
        self.wait(self.comm.Iallgather(mine, everyones))
        return everyones

    def exchange(self, own: Any) -> list[Any]:
        """Gather a value from every rank, and return the values in the order of the ranks. They travel as JSON."""
        text = np.frombuffer(json.dumps(own).encode(), np.uint8)
        lengths = self.numbers(len(text))[:, 0]
        joined = np.zeros(lengths.sum(), np.uint8)
        self.run(AllGather(1, self.size, tuple(lengths.tolist()), self.rank), text, joined)
        return [json.loads(part.tobytes()) for part in np.split(joined, lengths.cumsum()[:-1])]

    def from_first(self, array: Array) -> Array:
        """Overwrite a contiguous array with rank 0's contents, and return it."""
        data = array.reshape(-1).view(np.uint8)  # MPI has no 16-bit floats
        self.run(FromFirst(1, self.size), data, data)
        return array

    def run(self, op: Collective, x: Array, y: Array) -> None:
        """Run a collective from `x` into `y`, and wait until it has ended."""
        self.wait(self.start(op, x, y))

    def _group(self, op: Collective) -> Any:
        """Return the MPI communicator of the op's group. The first call for a group makes it, together with
        all ranks.
        """
        if (op.stride, op.count) not in self._groups:
            self.numbers(0)  # everyone is here, so splitting cannot hang
            self._groups[op.stride, op.count] = self.comm.Split(op.members(self.rank)[0], self.rank)
        return self._groups[op.stride, op.count]

    def sum_on_device(self, op: AllReduce, address: int, size: int) -> Any:
        """Start to sum `size` bytes of float32 in place in a GPU's memory, and return MPI's request."""
        comm = self._group(op)
        self._started += 1
        return comm.Iallreduce(self.mpi.IN_PLACE, [self.mpi.buffer.fromaddress(address, size), self.mpi.FLOAT])

    def start(self, op: Collective, x: Array, y: Array) -> Any:
        """Start a collective from `x` into `y`, and return MPI's request.

        Both arrays must be contiguous, and must live until the request has ended.
        """
        comm, mpi = self._group(op), self.mpi
        self._started += 1
        if op.in_place and x.ctypes.data != y.ctypes.data:
            y[...] = x
        sent, received = x.reshape(-1), y.reshape(-1)
        match op:
            case AllReduce():
                return comm.Iallreduce(mpi.IN_PLACE, received)
            case FromFirst():
                return comm.Ibcast(received)
            case AllToAll():
                return comm.Ialltoall(sent, received)
            case AllGather():
                return comm.Iallgatherv(sent, [received, [rows * y.size // max(len(y), 1) for rows in op.rows]])
        assert isinstance(op, ReduceScatter)
        return comm.Ireduce_scatter(sent, received, [rows * x.size // max(len(x), 1) for rows in op.rows])
