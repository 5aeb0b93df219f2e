"""This module finds memory for the trial, which may need more than a plan that only just fits its GPU."""

from __future__ import annotations

from typing import NamedTuple

from graphc.runtime.cuda.stream import Stream
from graphc.runtime.device import Block, Device
from graphc.runtime.host import available_bytes
from graphc.support.errors import require
from graphc.support.units import format_bytes

LEFT_FREE = 512 << 20  # bytes of the GPU, for the comparison and the workspaces of stock kernels
SHARE_OF_HOST = 0.8  # of its free memory


class Room(NamedTuple):
    """Holds a block for the trial's tensors, and says whether it lies on the host."""

    block: Block
    is_pinned: bool  # it is memory of the host, which the GPU's kernels read and write across the bus


def room_for(size: int, device: Device, stream: Stream) -> Room:
    """Return a block of `size` bytes on the GPU if that has room to spare, and otherwise in the host's pinned memory.

    It raises an error if the block would then take more than `SHARE_OF_HOST` of the host's free memory.
    """
    if size + LEFT_FREE <= stream.gpu.free_bytes():
        return Room(device.allocate(size), is_pinned=False)
    free = available_bytes()
    require(free is None or size <= SHARE_OF_HOST * free, f"cannot allocate {format_bytes(size)} for it anywhere")
    return Room(device.block_over(stream.pinned_bytes(size or 1), size), is_pinned=True)
