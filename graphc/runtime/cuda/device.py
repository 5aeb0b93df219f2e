"""This module implements an NVIDIA GPU as a device. Its memory is onnxruntime's, and its queue is a CUDA stream."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import onnxruntime as ort

from graphc.backend.onnx_types import element_type
from graphc.ir import Array, TensorType, static
from graphc.runtime.cuda import nvidia
from graphc.runtime.cuda.arrays import DeviceArray, binding_session
from graphc.runtime.cuda.gpu import gpu_at
from graphc.runtime.cuda.stream import Stream
from graphc.runtime.cuda.transfers import Transfers
from graphc.runtime.device import Binder, Block, Device, Feed, Queue, Slot, stored_as
from graphc.runtime.host import usable_cores
from graphc.runtime.sessions import one_node_session
from graphc.support.errors import GraphcError
from graphc.targets.cuda.tensor_cores import FIRST_CAPABILITY

BF16_FROM = 80  # the compute capability


class Cuda(Device):
    kind, provider = "cuda", "CUDAExecutionProvider"
    # A session serves one size, since cuDNN plans for one shape.
    is_host, packs_weights, shares_sessions, records_runs = False, False, False, True

    def _allocate(self, size: int) -> Block:
        """Allocate a block through a session of its own, which reserves the exact size and frees it when the block
        goes.
        """
        session = one_node_session(self, "Identity", 1)
        owner = session.create_ortvalue_from_shape_and_type([size or 1], np.uint8, "cuda", self.index)
        return CudaBlock(self, size, owner.data_ptr(), owner, session)

    def block_over(self, memory: Array, size: int) -> Block:
        return CudaBlock(self, size, memory.ctypes.data, memory)

    def free_bytes(self) -> int:
        return gpu_at(self.index).free_bytes()

    def new_queue(self, threads: int | None) -> Queue:
        return CudaQueue(Stream(gpu_at(self.index)), threads or usable_cores())

    def provider_options(self, tf32: bool, records: bool, deterministic: bool) -> dict[str, object]:
        return {
            "device_id": self.index,
            "use_tf32": int(tf32),
            "enable_cuda_graph": int(records),
            "arena_extend_strategy": "kSameAsRequested",
            "prefer_nhwc": 0,
            "fuse_conv_bias": 0,
            # An exhaustive search goes by the clock, and so may end otherwise in each run.
            "cudnn_conv_algo_search": "HEURISTIC" if deterministic else "EXHAUSTIVE",
        }

    def require_precision(self, precision: str) -> None:
        if precision == "bf16" and (capability := gpu_at(self.index).capability) < BF16_FROM:
            message = f"{self} is an sm_{capability}, and bf16 needs sm_{BF16_FROM} or later"
            raise GraphcError(message, notes=["use the precision f16"])

    def unfit_passes(self) -> list[str]:
        return ["call-attention"] if gpu_at(self.index).capability < FIRST_CAPABILITY else []


class CudaBlock(Block):
    def __init__(self, device: Device, size: int, address: int, owner: Any, session: Any = None) -> None:
        """`session` is the session that allocated the memory, or None if the memory belongs to someone else."""
        super().__init__(device, size, address, owner)
        self.session = session or binding_session(device)

    def slot(self, offset: int, type: TensorType) -> Slot:
        return CudaSlot(self, offset, type)

    def binder(self, offset: int, type: TensorType) -> Binder:
        where = ("cuda", self.device.index, element_type(type.dtype), static(type.shape), self.address + offset)
        return lambda binding, name, is_output: (binding.bind_output if is_output else binding.bind_input)(name, *where)


class CudaSlot(Slot):
    block: CudaBlock

    @cached_property
    def view(self) -> Any:
        shape, dtype = static(self.type.shape), self.type.dtype
        if not self.type.nbytes:
            return np.empty(shape, dtype.numpy)
        self._binding = self.block.session.io_binding()  # the one way to an OrtValue at a given address
        self._binding.bind_output("y", "cuda", self.block.device.index, stored_as(dtype).type, shape, self.address)
        return self._binding.get_outputs()[0]

    def write(self, array: Feed) -> None:
        if not self.type.nbytes:
            return
        if isinstance(array, DeviceArray):
            self.view.update_inplace(array.value)
        else:
            dtype = self.type.dtype
            self.view.update_inplace(np.require(array, dtype.numpy, ["C", "A"]).view(stored_as(dtype)))

    def read(self) -> Array:
        if not self.type.nbytes:
            return np.empty(static(self.type.shape), self.type.dtype.numpy)
        return np.asarray(self.view.numpy()).view(self.type.dtype.numpy)


def slot_over(array: DeviceArray) -> Slot:
    """Return a slot whose memory is that of an array on a GPU."""
    return CudaBlock(array.device, array.type.nbytes, array.address, array).slot(0, array.type)


class CudaQueue(Queue):
    """Puts all copies and kernels on one CUDA stream.

    Copies to and from the host go through pinned memory, so that the host normally waits only in `synchronize`.
    """

    def __init__(self, stream: Stream, threads: int) -> None:
        self.stream, self._transfers = stream, Transfers(stream, threads)
        self.provider_options = {"user_compute_stream": str(stream.handle)}
        self._without_waiting = ort.RunOptions()
        self._without_waiting.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self._arriving: list[tuple[Array, Array]] = []  # a caller's array, and the one that is to be copied into it

    def activate(self) -> None:
        self.stream.gpu.make_current()

    def send(self, slot: Slot, feed: Feed) -> None:
        self._transfers.send(slot, feed)

    def receive(self, slot: Slot) -> Array:
        return self._transfers.receive(slot)

    def receive_into(self, array: Array, slot: Slot) -> None:
        self._arriving.append((array, self.receive(slot)))

    def copy(self, to: Slot, source: Slot) -> None:
        if to.type.nbytes:
            self.stream.copy(to.address, source.address, to.type.nbytes)

    def clear(self, slot: Slot) -> None:
        if slot.type.nbytes:
            arguments = slot.address, 0, slot.type.nbytes, None
            self.stream.launch(nvidia.Call(self.stream.gpu.driver, "cuMemsetD8Async", arguments))

    def launch(self, session: Any, binding: Any) -> None:
        session.run_with_iobinding(binding, self._without_waiting)

    def synchronize(self) -> None:
        arriving, self._arriving = self._arriving, []
        self._transfers.finish()
        for array, received in arriving:
            np.copyto(array, received)


def stream_of(queue: Queue) -> Stream | None:
    """Return the CUDA stream behind a queue, for NVIDIA's libraries, or None for a queue of another device."""
    return queue.stream if isinstance(queue, CudaQueue) else None
