"""This module puts weights and variables into a device's memory, a piece at a time."""

from __future__ import annotations

import mmap
import tempfile
from collections.abc import Mapping

import numpy as np

from graphc.ir import Lazy
from graphc.ir.dims import round_up
from graphc.runtime.cpu import HostBlock
from graphc.runtime.device import ALIGNMENT, Device, Slot

TABLE_WRITE = 16 << 10  # bytes


def map_table(data: Lazy) -> Slot:
    """Write a constant to a nameless temporary file, and return a slot that maps the file.

    Only the rows that are read then take memory. It raises OSError if the file cannot be written.
    """
    with tempfile.TemporaryFile() as file:
        for piece in data.byte_pieces():  # Linux caches, and later maps, as much at a time as was written at once
            file.writelines(piece[at : at + TABLE_WRITE] for at in range(0, len(piece), TABLE_WRITE))
        file.flush()
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return HostBlock(np.frombuffer(mapping, np.uint8), data.type.nbytes).slot(0, data.type)


def upload(device: Device, tensors: Mapping[str, Lazy]) -> dict[str, Slot]:
    """Copy the tensors into one new block on the device, one at a time, and return their slots by key.

    The largest go first: their temporaries then exist while most of the block is still untouched.
    """
    if not tensors:
        return {}
    block = device.allocate(sum(round_up(data.type.nbytes, ALIGNMENT) for data in tensors.values()))
    slots, offset = {}, 0
    for key, data in tensors.items():
        slots[key] = block.slot(offset, data.type)
        offset += round_up(data.type.nbytes, ALIGNMENT)
    for key in sorted(tensors, key=lambda key: -tensors[key].type.nbytes):
        slots[key].fill(tensors[key])
    return slots
