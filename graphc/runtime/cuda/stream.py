"""This module wraps a CUDA stream, the queue of work that one program has on its GPU."""

from __future__ import annotations

import ctypes
import weakref

import numpy as np

from graphc.ir import Array
from graphc.runtime.cuda import nvidia
from graphc.runtime.cuda.gpu import Gpu

NON_BLOCKING = 1  # a stream's flag: it does not wait for the default stream by itself
NO_TIMING = 2  # an event's flag
DEFAULT_STREAM = 1  # the handle of CUDA's legacy default stream


class Stream:
    """Wraps a CUDA stream, whose work the GPU does in order while the host goes on."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self._driver = gpu, gpu.driver
        gpu.make_current()
        try:
            self.handle, self._event = gpu.spare_streams.pop()
        except IndexError:
            self.handle = nvidia.created(self._driver, "cuStreamCreate", NON_BLOCKING)
            self._event = nvidia.created(self._driver, "cuEventCreate", NO_TIMING)
        # A stream is never destroyed, since onnxruntime may still use it while a session closes.
        weakref.finalize(self, gpu.spare_streams.append, (self.handle, self._event))

    def synchronize(self) -> None:
        """Wait until the GPU has done all of the stream's work. A kernel's fault is raised here."""
        nvidia.call(self._driver, "cuStreamSynchronize", self.handle)

    def wait_for(self, other: Stream | int) -> None:
        """Start this stream's later work only after the present work of another, which may be given by its handle."""
        nvidia.call(self._driver, "cuEventRecord", self._event, other if isinstance(other, int) else other.handle)
        nvidia.call(self._driver, "cuStreamWaitEvent", self.handle, self._event, 0)

    def launch(self, call: nvidia.Call) -> None:
        """Make a prepared call on this stream."""
        nvidia.call(call.library, call.name, *(self.handle if x is None else x for x in call.arguments))

    def copy(self, to: int, source: int, size: int) -> None:
        """Queue a copy of `size` bytes between two addresses, each on the GPU or in pinned memory. It does not wait."""
        nvidia.call(self._driver, "cuMemcpyAsync", to, source, size, self.handle)

    def pinned_bytes(self, size: int) -> Array:
        """Allocate host memory that the GPU reads and writes by itself. It is freed with the returned array."""
        address = nvidia.created(self._driver, "cuMemHostAlloc", size, 0)
        memory = (ctypes.c_ubyte * size).from_address(address)
        weakref.finalize(memory, nvidia.status_of, self._driver, "cuMemFreeHost", address).atexit = False
        return np.ctypeslib.as_array(memory)
