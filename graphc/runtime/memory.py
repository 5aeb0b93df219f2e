"""Blocks of memory on a device, and tensors at fixed addresses in them."""

from __future__ import annotations

import mmap
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnxruntime as ort

from graphc.backend.onnx_types import element_type
from graphc.ir import Array, DType, Lazy, TensorType, bf16, static, u16
from graphc.ir.dims import round_up
from graphc.runtime.cuda.arrays import DeviceArray
from graphc.runtime.sessions import one_node_session
from graphc.runtime.settings import Device
from graphc.support.errors import GraphcError
from graphc.support.units import format_bytes

ALIGNMENT = 256
TABLE_WRITE = 16 << 10  # bytes
Binder = Callable[[Any, str, bool], None]  # takes a session's binding, a name in it, and whether that is an output


def _stored_as(dtype: DType) -> np.dtype[Any]:
    """onnxruntime takes no array of bfloat16, only its bits."""
    return u16.numpy if dtype is bf16 else dtype.numpy


def _aligned(size: int) -> Array:
    whole = np.empty(size + ALIGNMENT, np.uint8)
    return whole[-whole.ctypes.data % ALIGNMENT :]


class Block:
    """Memory that lives as long as this object."""

    def __init__(self, device: Device, size: int, mapping: Array | None = None) -> None:
        self.device, self.size = device, size
        self.owner: Any
        try:
            if device.kind == "cpu":
                self.owner = _aligned(size) if mapping is None else mapping
                self.address: int = self.owner.ctypes.data
            else:
                # A session of its own reserves the exact size, and returns it to the driver when it goes.
                self.session = one_node_session(device, "Identity", 1)
                self.owner = self.session.create_ortvalue_from_shape_and_type(
                    [size or 1], np.uint8, "cuda", device.index
                )
                self.address = self.owner.data_ptr()
        except Exception as error:
            raise GraphcError(f"cannot allocate {format_bytes(size)} on {device}: {error}") from None

    def binder(self, offset: int, type: TensorType) -> Binder:
        """What has sessions read or write a tensor of this type here."""
        shape, element = static(type.shape), element_type(type.dtype)
        if self.device.kind == "cpu":  # binding by address searches all of the model's names each time
            array = np.ndarray(shape, _stored_as(type.dtype), self.owner, offset)
            value = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, element)
            return lambda binding, name, is_output: (
                binding.bind_ortvalue_output if is_output else binding.bind_ortvalue_input
            )(name, value)
        where = ("cuda", self.device.index, element, shape, self.address + offset)
        return lambda binding, name, is_output: (binding.bind_output if is_output else binding.bind_input)(name, *where)


class Slot:
    """A tensor inside a block."""

    def __init__(self, block: Block, offset: int, type: TensorType) -> None:
        assert 0 <= offset <= block.size - type.nbytes
        self.block, self.offset, self.type = block, offset, type
        self.address = block.address + offset
        shape, dtype = static(type.shape), type.dtype.numpy
        self.view: Any
        if block.device.kind == "cpu":
            self.view = block.owner[offset : offset + type.nbytes].view(dtype).reshape(shape)
        elif not type.nbytes:
            self.view = np.empty(shape, dtype)
        else:
            self.binding = block.session.io_binding()  # the one way to an OrtValue at a given address
            self.binding.bind_output(
                "y", "cuda", block.device.index, _stored_as(type.dtype).type, shape, block.address + offset
            )
            self.view = self.binding.get_outputs()[0]

    def write(self, array: Array | DeviceArray) -> None:
        if isinstance(self.view, np.ndarray):
            self.view[...] = array
        elif isinstance(array, DeviceArray):
            self.view.update_inplace(array.value)
        else:
            self.view.update_inplace(
                np.require(array, self.type.dtype.numpy, ["C", "A"]).view(_stored_as(self.type.dtype))
            )

    def read(self) -> Array:
        """A copy that the caller owns."""
        if isinstance(self.view, np.ndarray):
            return self.view.copy()
        return np.asarray(self.view.numpy()).view(self.type.dtype.numpy)

    def _rows(self, start: int, stop: int) -> Slot:
        if not self.type.rank or stop - start == self.type.shape[0]:
            return self
        skipped = self.type.with_dim(0, start).nbytes
        return Slot(self.block, self.offset + skipped, self.type.with_dim(0, stop - start))

    def fill(self, data: Lazy) -> None:
        """Write a piece at a time, so that no second copy of a large tensor exists."""
        start = 0
        for piece in data.pieces():
            stop = start + (len(piece) if piece.ndim else 1)
            self._rows(start, stop).write(piece)
            start = stop

    def contents(self) -> Lazy:
        """Whatever the slot holds when it is read."""
        return Lazy.by_rows(self.type, lambda start, stop: self._rows(start, stop).read())


def map_table(data: Lazy) -> Slot:
    """A constant on the CPU, in a nameless file: only the rows that are read take memory. It may raise OSError."""
    with tempfile.TemporaryFile() as file:
        for piece in data.byte_pieces():  # Linux caches, and later maps, as much at a time as was written at once
            file.writelines(piece[at : at + TABLE_WRITE] for at in range(0, len(piece), TABLE_WRITE))
        file.flush()
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return Slot(Block(Device(), data.type.nbytes, np.frombuffer(mapping, np.uint8)), 0, data.type)


def upload(device: Device, tensors: Mapping[str, Lazy]) -> dict[str, Slot]:
    """Put the tensors in one new block, loading one at a time.

    The largest go first: their temporaries then exist while most of the block is still untouched.
    """
    if not tensors:
        return {}
    block = Block(device, sum(round_up(data.type.nbytes, ALIGNMENT) for data in tensors.values()))
    slots, offset = {}, 0
    for key, data in tensors.items():
        slots[key] = Slot(block, offset, data.type)
        offset += round_up(data.type.nbytes, ALIGNMENT)
    for key in sorted(tensors, key=lambda key: -tensors[key].type.nbytes):
        slots[key].fill(tensors[key])
    return slots
