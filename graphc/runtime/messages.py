"""This module runs a plan's collectives on the plan's own memory, between its segments."""

from __future__ import annotations

from collections import deque
from typing import Any, NamedTuple

import numpy as np

from graphc.ir import Array, f32, static
from graphc.ops.collectives import AllReduce, AllReduceStart, AllReduceWait, Collective
from graphc.runtime.cuda.nccl import Nccl, can_run
from graphc.runtime.cuda.nccl_startup import nccl_for
from graphc.runtime.cuda.stream import Stream
from graphc.runtime.device import Slot
from graphc.runtime.world import World


class _ByMpi(NamedTuple):
    """Holds a message that MPI has started, and the slot for its result."""

    request: Any
    result: Slot
    staged: Array | None = None  # where the result arrives, on its way to a GPU


class Messages:
    """Sends one machine's messages: between GPUs by NCCL, without the host waiting, and otherwise by MPI.

    MPI reads and writes the arena itself. A GPU's memory goes through the host, unless MPI can sum it in place.
    """

    def __init__(self, world: World, stream: Stream | None) -> None:
        """`stream` is the stream on which the machine's kernels run, or None if they do not run on a GPU."""
        self.world, self._stream = world, stream
        self._flying: deque[_ByMpi | Stream] = deque()  # waits come in the order of their starts
        self._groups: dict[tuple[int, int], Nccl | None] = {}
        self._latest = stream  # the stream that has NCCL's latest message

    def poll(self) -> None:
        """Advance the MPI messages that are in flight. MPI moves a message on only while it is being polled."""
        for message in self._flying:
            if isinstance(message, _ByMpi):
                message.request.Test()

    def run(self, op: Collective, x: Slot, y: Slot) -> None:
        """Run a collective from the slot `x` into the slot `y`, so that the kernels that follow see its result.

        An `AllReduceStart` only starts its message, and an `AllReduceWait` finishes the oldest message in flight.
        """
        if isinstance(op, AllReduceWait):
            self._finish(self._flying.popleft())
            self._copy(x, y)
            return
        nccl = self._nccl(op, y) if can_run(op, x.type.dtype) else None
        message = self._start_by_nccl(nccl, op, x, y) if nccl else self._start_by_mpi(op, x, y)
        if isinstance(op, AllReduceStart):
            self._flying.append(message)
        else:
            self._finish(message)

    def _nccl(self, op: Collective, y: Slot) -> Nccl | None:
        """Return NCCL's communicator for the op's group, or None if the group uses MPI.

        NCCL is started at a group's first message, since all ranks are known to reach that point.
        """
        if (group := (op.stride, op.count)) not in self._groups:
            if self._latest:
                self._latest.synchronize()
            gpu = self._stream.gpu if self._stream else None
            self._groups[group] = nccl_for(self.world, gpu, y.block.device, op)
        return self._groups[group]

    def _start_by_nccl(self, nccl: Nccl, op: Collective, x: Slot, y: Slot) -> Stream:
        """Queue a collective through NCCL, and return the stream that it is on.

        A bucket gets a stream of its own. The kernels then go on meanwhile, and can later wait for this bucket without
        waiting for the next.
        """
        assert self._stream and self._latest
        stream = self._stream
        if isinstance(op, AllReduceStart):
            self._copy(x, y)  # later kernels may overwrite the operand
            x, stream = y, Stream(stream.gpu)
            stream.wait_for(self._stream)
        if self._latest not in (stream, self._stream):  # two groups' messages at once could block each other
            stream.wait_for(self._latest)
        nccl.run(op, x, y, stream)
        self._latest = stream
        return stream

    def _start_by_mpi(self, op: Collective, x: Slot, y: Slot) -> _ByMpi:
        """Start a collective through MPI, after waiting for any kernels that are queued on the GPU."""
        if self._stream:
            self._stream.synchronize()
        if y.block.device.is_host:
            return _ByMpi(self.world.start(op, x.view, y.view), y)
        if self.world.cuda_aware and isinstance(op, AllReduce) and x.address == y.address and x.type.dtype is f32:
            return _ByMpi(self.world.sum_on_device(op, y.address, y.type.nbytes), y)
        sent = x.read()
        received = sent if op.in_place else np.empty(static(y.type.shape), y.type.dtype.numpy)
        return _ByMpi(self.world.start(op, sent, received), y, received)

    def _finish(self, message: _ByMpi | Stream) -> None:
        """Make a started message's result ready for the kernels that follow."""
        if isinstance(message, _ByMpi):
            self.world.wait(message.request)
            if message.staged is not None:  # no queued kernel touches it: the stream was empty at the start
                message.result.write(message.staged)
        elif self._stream and message is not self._stream:
            self._stream.wait_for(message)

    def _copy(self, x: Slot, y: Slot) -> None:
        if x.address == y.address:
            return
        if self._stream:
            self._stream.copy(y.address, x.address, y.type.nbytes)
        else:
            y.write(x.read())
