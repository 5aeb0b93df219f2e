"""This module implements the CPU as a device. Its memory is NumPy's, and its queue does all work at once."""

from __future__ import annotations

from types import MappingProxyType
from typing import Any

import numpy as np
import onnxruntime as ort

from graphc.backend.onnx_types import element_type
from graphc.ir import Array, TensorType, static
from graphc.runtime.device import ALIGNMENT, Binder, Block, Device, Feed, Queue, Slot, stored_as
from graphc.runtime.host import available_bytes


class Cpu(Device):
    kind, provider = "cpu", "CPUExecutionProvider"
    is_host, packs_weights, shares_sessions, records_runs = True, True, True, False

    def _allocate(self, size: int) -> Block:
        whole = np.empty(size + ALIGNMENT, np.uint8)
        return HostBlock(whole[-whole.ctypes.data % ALIGNMENT :], size)

    def block_over(self, memory: Array, size: int) -> Block:
        return HostBlock(memory, size)

    def free_bytes(self) -> int | None:
        return available_bytes()

    def new_queue(self, threads: int | None) -> Queue:
        return CpuQueue()

    def provider_options(self, tf32: bool, records: bool, deterministic: bool) -> dict[str, object]:
        return {}

    def require_precision(self, precision: str) -> None:
        """Accept every precision, since the CPU has kernels for each."""

    def unfit_passes(self) -> list[str]:
        return []


class HostBlock(Block):
    """A host block lies in the memory of a NumPy array."""

    def __init__(self, memory: Array, size: int) -> None:
        """`memory` is a contiguous array of at least `size` bytes."""
        super().__init__(Cpu(), size, memory.ctypes.data, memory)

    def slot(self, offset: int, type: TensorType) -> Slot:
        return HostSlot(self, offset, type)

    def binder(self, offset: int, type: TensorType) -> Binder:
        """Return a binder that binds an `OrtValue`, since binding by address searches all of the model's names each
        time.
        """
        array = np.ndarray(static(type.shape), stored_as(type.dtype), self.owner, offset)
        value = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, element_type(type.dtype))
        return lambda binding, name, is_output: (
            binding.bind_ortvalue_output if is_output else binding.bind_ortvalue_input
        )(name, value)


class HostSlot(Slot):
    def __init__(self, block: Block, offset: int, type: TensorType) -> None:
        super().__init__(block, offset, type)
        self.view = block.owner[offset : offset + type.nbytes].view(type.dtype.numpy).reshape(static(type.shape))

    def write(self, array: Feed) -> None:
        self.view[...] = array

    def read(self) -> Array:
        array: Array = self.view.copy()
        return array


def slot_over(array: Array) -> Slot:
    """Return a slot whose memory is that of a contiguous array."""
    return HostBlock(array.reshape(-1).view(np.uint8), array.nbytes).slot(0, TensorType.of(array))


class CpuQueue(Queue):
    provider_options = MappingProxyType({})

    def activate(self) -> None:
        pass

    def send(self, slot: Slot, feed: Feed) -> None:
        slot.view[...] = feed

    def receive(self, slot: Slot) -> Array:
        array: Array = slot.view.copy()
        return array

    def receive_into(self, array: Array, slot: Slot) -> None:
        np.copyto(array, slot.view)

    def copy(self, to: Slot, source: Slot) -> None:
        to.view[...] = source.view

    def clear(self, slot: Slot) -> None:
        slot.view[...] = 0

    def launch(self, session: Any, binding: Any) -> None:
        session.run_with_iobinding(binding)

    def synchronize(self) -> None:
        pass
