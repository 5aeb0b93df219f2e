"""Runs a plan's collectives on its own memory."""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np

from graphc.ir import Array, f32, static
from graphc.ops.collectives import AllReduce, AllReduceStart, AllReduceWait, Collective
from graphc.runtime.cuda.stream import Stream
from graphc.runtime.memory import Slot
from graphc.runtime.world import World


class Messages:
    """MPI reads and writes the arena itself. A GPU's memory goes through the host, unless MPI can sum it in place."""

    def __init__(self, world: World, stream: Stream | None) -> None:
        self.world, self._stream = world, stream
        self.flying: deque[tuple[Any, Slot, Array | None]] = deque()  # waits come in the order of their starts

    def poll(self) -> None:
        """MPI moves a message on only while it is being asked about."""
        for request, _, _ in self.flying:
            request.Test()

    def run(self, op: Collective, x: Slot, y: Slot) -> None:
        if self._stream:
            self._stream.synchronize()
        if isinstance(op, AllReduceWait):
            self._finish(*self.flying.popleft())
            if x.address != y.address:
                y.write(x.read())
        elif isinstance(op, AllReduceStart):
            self.flying.append(self._start(op, x, y))
        else:
            self._finish(*self._start(op, x, y))

    def _start(self, op: Collective, x: Slot, y: Slot) -> tuple[Any, Slot, Array | None]:
        if y.block.device.kind == "cpu":
            return self.world.start(op, x.view, y.view), y, None
        if self.world.cuda_aware and isinstance(op, AllReduce) and x.address == y.address and x.type.dtype is f32:
            return self.world.sum_on_device(op, y.address, y.type.nbytes), y, None
        sent = x.read()
        received = sent if op.in_place else np.empty(static(y.type.shape), y.type.dtype.numpy)
        return self.world.start(op, sent, received), y, received

    def _finish(self, request: Any, y: Slot, staged: Array | None) -> None:
        self.world.wait(request)
        if staged is not None:
            y.write(staged)
