"""This module asks the driver about a GPU, and compiles and loads generated kernels on it."""

from __future__ import annotations

import ctypes
import hashlib
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property, partial

from graphc.ir import Sizes, ceil_div
from graphc.ir.dims import bind_dim
from graphc.ir.target import GeneratedKernel
from graphc.runtime.cuda import nvidia
from graphc.runtime.host import usable_cores
from graphc.support import progress
from graphc.targets.cuda.expressions import THREADS
from graphc.targets.cuda.generate import header

PROCESSORS, CAPABILITY_MAJOR, CAPABILITY_MINOR = 16, 75, 76  # attributes of a device
KERNELS_A_PROGRAM, MOST_PROGRAMS = 8, 8  # each start of NVRTC takes as long as a kernel


def gpu_count() -> int:
    """Return the number of GPUs, or 0 if no driver works. Unlike opening a GPU, asking takes no memory on any
    of them.
    """
    driver, count = nvidia.driver(), ctypes.c_int()
    if driver is None or nvidia.status_of(driver, "cuInit", 0):
        return 0
    return 0 if nvidia.status_of(driver, "cuDeviceGetCount", ctypes.byref(count)) else count.value


def driver_version() -> int:
    """Return the newest version of CUDA that the driver runs, such as 13020 for 13.2."""
    return nvidia.created(nvidia.driver(), "cuDriverGetVersion")


def kernel_name(kernel: GeneratedKernel) -> str:
    return f"kernel_{hashlib.sha256(kernel.source.encode()).hexdigest()[:32]}"


def program_text(kernels: Iterable[GeneratedKernel]) -> str:
    """Return the CUDA source of one NVRTC program: the shared header, and then each kernel under its own name."""
    return header() + "".join(kernel.source.replace("KERNEL", kernel_name(kernel)) for kernel in kernels)


class Gpu:
    """Holds one GPU's properties, its context and the kernels loaded on it, which stay until the process ends."""

    def __init__(self, index: int) -> None:
        self.driver = nvidia.driver()
        self._device = nvidia.created(self.driver, "cuDeviceGet", index)
        self.processors, major, minor = (
            nvidia.created(self.driver, "cuDeviceGetAttribute", attribute, self._device)
            for attribute in (PROCESSORS, CAPABILITY_MAJOR, CAPABILITY_MINOR)
        )
        self.capability = 10 * major + minor
        name = ctypes.create_string_buffer(256)
        nvidia.call(self.driver, "cuDeviceGetName", name, len(name), self._device)
        self.name = name.value.decode(errors="replace")
        self._functions: dict[str, list[int]] = {}  # by source, one for each launch
        self.spare_streams: list[tuple[int, int]] = []  # each with its event
        self._loading = threading.Lock()

    @cached_property
    def _context(self) -> int:
        return nvidia.created(self.driver, "cuDevicePrimaryCtxRetain", self._device)

    def make_current(self) -> None:
        """Make the GPU's primary context current on this thread. That is the context in which onnxruntime works too."""
        nvidia.call(self.driver, "cuCtxSetCurrent", self._context)

    def free_bytes(self) -> int:
        self.make_current()
        return nvidia.created(self.driver, "cuMemGetInfo_v2", ctypes.byref(ctypes.c_size_t()))

    def load(self, kernels: Iterable[GeneratedKernel]) -> None:
        """Compile the kernels that are new, as up to `MOST_PROGRAMS` NVRTC programs side by side, and load them."""
        with self._loading:
            new = {each.source: each for each in kernels if each.launches and each.source not in self._functions}
            if not new:
                return
            progress.step(f"{len(new)} kernels in CUDA")
            count = min(ceil_div(len(new), KERNELS_A_PROGRAM), MOST_PROGRAMS)
            programs = [list(new.values())[first::count] for first in range(count)]
            compiled = partial(nvidia.cached_cubin, capability=self.capability)
            with ThreadPoolExecutor(usable_cores()) as pool:
                cubins = list(pool.map(compiled, map(program_text, programs)))
            self.make_current()
            for program, cubin in zip(programs, cubins, strict=True):
                module = nvidia.created(self.driver, "cuModuleLoadData", cubin)
                for kernel in program:
                    names = (f"{kernel_name(kernel)}{ending}".encode() for ending, _ in kernel.launches)
                    self._functions[kernel.source] = [
                        nvidia.created(self.driver, "cuModuleGetFunction", module, name) for name in names
                    ]

    def launches(self, kernel: GeneratedKernel, sizes: Sizes, parameters: int) -> list[nvidia.Call]:
        """Return the calls that run a loaded kernel. `parameters` is where the address of its one parameter lies."""
        blocks = (int(bind_dim(count, sizes)) for _, count in kernel.launches)
        return [
            nvidia.Call(self.driver, "cuLaunchKernel", [function, count, 1, 1, THREADS, 1, 1, 0, None, parameters, 0])
            for function, count in zip(self._functions[kernel.source], blocks, strict=True)
        ]


@cache
def gpu_at(index: int) -> Gpu:
    return Gpu(index)
