"""This module is the interface to a device, which allocates memory and queues copies and kernels.

A `Device` allocates a `Block` of bytes, a `Slot` is a tensor in a block, and a `Queue` takes the work. `cpu.py` and
`cuda/device.py` implement all four.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from graphc.ir import Array, DType, Lazy, TensorType, bf16, u16
from graphc.support.errors import GraphcError
from graphc.support.units import format_bytes

ALIGNMENT = 256  # bytes, of each block and of each tensor that `upload` puts in one
Binder = Callable[[Any, str, bool], None]  # takes a session's binding, a name in it, and whether that is an output
Feed = Any  # a NumPy array, or a `DeviceArray` that lies on the device already


def stored_as(dtype: DType) -> np.dtype[Any]:
    """Return the NumPy type in which onnxruntime takes an array of `dtype`. Of bfloat16 it takes only the bits."""
    return u16.numpy if dtype is bf16 else dtype.numpy


@dataclass(frozen=True)
class Device(ABC):
    """A device is a processor with its memory: the CPU, or one GPU. Two objects for the same device are equal."""

    index: int = 0

    kind: ClassVar[str]  # its name for users, and that of its target
    provider: ClassVar[str]  # onnxruntime's execution provider for it
    is_host: ClassVar[bool]  # NumPy reads its memory in place, and its kernels run on the threads of a session
    packs_weights: ClassVar[bool]  # its sessions keep constant matrices in a layout of their own
    shares_sessions: ClassVar[bool]  # one session serves equal segments of plans for different sizes
    records_runs: ClassVar[bool]  # onnxruntime can record a run once, and then replay it

    def __str__(self) -> str:
        return f"{self.kind}:{self.index}" if self.index else self.kind

    def allocate(self, size: int) -> Block:
        """Return a new block of `size` bytes, whose contents are undefined."""
        try:
            return self._allocate(size)
        except Exception as error:
            raise GraphcError(f"cannot allocate {format_bytes(size)} on {self}: {error}") from None

    @abstractmethod
    def _allocate(self, size: int) -> Block: ...

    @abstractmethod
    def block_over(self, memory: Array, size: int) -> Block:
        """Return a block of `size` bytes whose memory is that of a contiguous array. For a GPU, it must be pinned."""

    @abstractmethod
    def free_bytes(self) -> int | None:
        """Return how many bytes can still be allocated, or None if the system does not say."""

    @abstractmethod
    def new_queue(self, threads: int | None) -> Queue:
        """Return a new queue of work. Its copies may use `threads` threads of the host, or for None one for
        each core.
        """

    @abstractmethod
    def provider_options(self, tf32: bool, records: bool, deterministic: bool) -> dict[str, object]:
        """Return the options with which a session opens this device's execution provider.

        With `records`, onnxruntime captures the session's run as a CUDA graph.
        """

    @abstractmethod
    def require_precision(self, precision: str) -> None:
        """Raise an error if the device cannot compute products in this precision."""

    @abstractmethod
    def unfit_passes(self) -> list[str]:
        """Return the optional passes whose results the device cannot run."""


class Block(ABC):
    """A block is a run of bytes on a device. It holds their `owner`, so they stay allocated as long as the
    block lives.
    """

    def __init__(self, device: Device, size: int, address: int, owner: Any) -> None:
        self.device, self.size, self.address, self.owner = device, size, address, owner

    @abstractmethod
    def slot(self, offset: int, type: TensorType) -> Slot:
        """Return the tensor of this type that starts at an offset."""

    @abstractmethod
    def binder(self, offset: int, type: TensorType) -> Binder:
        """Return a function that makes a session read or write a tensor of this type at an offset."""


class Slot(ABC):
    """A slot is a tensor inside a block. Its methods take effect at once, without waiting for any queue."""

    def __init__(self, block: Block, offset: int, type: TensorType) -> None:
        assert 0 <= offset <= block.size - type.nbytes
        self.block, self.offset, self.type = block, offset, type
        self.address = block.address + offset

    view: Any  # the tensor itself: a NumPy array on the host or if it is empty, and else onnxruntime's value

    @abstractmethod
    def write(self, array: Feed) -> None:
        """Copy an array of the slot's shape into the slot."""

    @abstractmethod
    def read(self) -> Array:
        """Return a copy of the tensor as a NumPy array, which the caller owns."""

    def _rows(self, start: int, stop: int) -> Slot:
        """Return the slot of the rows from `start` to `stop` along the first axis."""
        if not self.type.rank or stop - start == self.type.shape[0]:
            return self
        skipped = self.type.with_dim(0, start).nbytes
        return self.block.slot(self.offset + skipped, self.type.with_dim(0, stop - start))

    def fill(self, data: Lazy) -> None:
        """Write the data a few rows at a time, so that no second copy of a large tensor exists."""
        start = 0
        for piece in data.pieces():
            stop = start + (len(piece) if piece.ndim else 1)
            self._rows(start, stop).write(piece)
            start = stop

    def contents(self) -> Lazy:
        """Return a lazy tensor, whose loading reads whatever the slot holds at that time."""
        return Lazy.by_rows(self.type, lambda start, stop: self._rows(start, stop).read())


class Queue(ABC):
    """A queue takes the copies and kernels of one machine, and has its device do them in order.

    The CPU's queue does each at once, and CUDA's is a stream. All work is done when `synchronize` returns.
    """

    provider_options: Mapping[str, object]  # these make a session put its kernels on the queue

    @abstractmethod
    def activate(self) -> None:
        """Let the calling thread use the queue. Each thread calls this before the other methods."""

    @abstractmethod
    def send(self, slot: Slot, feed: Feed) -> None:
        """Copy an array into a slot. An array on the host may be changed as soon as this returns."""

    @abstractmethod
    def receive(self, slot: Slot) -> Array:
        """Copy a slot into a new array, and return that array. Its contents are valid only after `synchronize`."""

    @abstractmethod
    def receive_into(self, array: Array, slot: Slot) -> None:
        """Copy a slot into an array of its shape, with any strides. The array is valid only after `synchronize`."""

    @abstractmethod
    def copy(self, to: Slot, source: Slot) -> None:
        """Copy one slot into another of the same type."""

    @abstractmethod
    def clear(self, slot: Slot) -> None:
        """Fill a slot with zeros."""

    @abstractmethod
    def launch(self, session: Any, binding: Any) -> None:
        """Run the kernels of a session on the tensors that are bound to it."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait until all of the work is done. A kernel's fault may be raised only here."""
