"""Finds memory for a trial, which needs more than a plan that only just fits its GPU."""

from __future__ import annotations

from graphc.runtime.cuda.device import CudaBlock
from graphc.runtime.cuda.stream import Stream
from graphc.runtime.device import Block, Device
from graphc.runtime.host import available_bytes
from graphc.support.errors import require
from graphc.support.units import format_bytes

LEFT_FREE = 512 << 20  # bytes of the GPU, for the comparison and the workspaces of stock kernels
SHARE_OF_HOST = 0.8  # of its free memory


class PinnedBlock(CudaBlock):
    """Memory of the host that a GPU's kernels read and write as their own, across the bus."""

    def __init__(self, device: Device, size: int, stream: Stream) -> None:
        free = available_bytes()
        require(free is None or size <= SHARE_OF_HOST * free, f"cannot allocate {format_bytes(size)} for it anywhere")
        memory = stream.pinned_bytes(size or 1)
        super().__init__(device, size, memory.ctypes.data, memory)


def room_for(size: int, device: Device, stream: Stream) -> Block:
    """Return a block on the GPU if that has room, and else on the host."""
    return device.allocate(size) if size + LEFT_FREE <= stream.gpu.free_bytes() else PinnedBlock(device, size, stream)
