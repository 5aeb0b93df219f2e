"""One GPU, as the driver shows it, and the generated kernels that are loaded on it."""

from __future__ import annotations

import ctypes
import hashlib
import threading
from collections.abc import Iterable
from functools import cache, cached_property

from graphc.ir.target import GeneratedKernel
from graphc.runtime.cuda import nvidia
from graphc.targets.cuda.generate import header

CAPABILITY_MAJOR, CAPABILITY_MINOR = 75, 76  # attributes of a device


def gpu_count() -> int:
    """Asking the driver takes no memory on any GPU, as opening one would."""
    driver, count = nvidia.driver(), ctypes.c_int()
    if driver is None or nvidia.status_of(driver, "cuInit", 0):
        return 0
    return 0 if nvidia.status_of(driver, "cuDeviceGetCount", ctypes.byref(count)) else count.value


def driver_version() -> int:
    """The newest CUDA that it runs, such as 13020 for 13.2."""
    return nvidia.created(nvidia.driver(), "cuDriverGetVersion")


def kernel_name(kernel: GeneratedKernel) -> str:
    return f"kernel_{hashlib.sha256(kernel.source.encode()).hexdigest()[:32]}"


def program_text(kernels: Iterable[GeneratedKernel]) -> str:
    return header() + "".join(kernel.source.replace("KERNEL", kernel_name(kernel)) for kernel in kernels)


class Gpu:
    """Its kernels stay loaded until the process ends."""

    def __init__(self, index: int) -> None:
        self.driver = nvidia.driver()
        self._device = nvidia.created(self.driver, "cuDeviceGet", index)
        major, minor = (
            nvidia.created(self.driver, "cuDeviceGetAttribute", attribute, self._device)
            for attribute in (CAPABILITY_MAJOR, CAPABILITY_MINOR)
        )
        self.capability = 10 * major + minor
        self.functions: dict[str, list[int]] = {}  # by source, one for each launch
        self.spare_streams: list[tuple[int, int]] = []  # each with its event
        self._loading = threading.Lock()

    @cached_property
    def _context(self) -> int:
        return nvidia.created(self.driver, "cuDevicePrimaryCtxRetain", self._device)

    def make_current(self) -> None:
        """For this thread. It is the context that onnxruntime works in."""
        nvidia.call(self.driver, "cuCtxSetCurrent", self._context)

    def free_bytes(self) -> int:
        self.make_current()
        return nvidia.created(self.driver, "cuMemGetInfo_v2", ctypes.byref(ctypes.c_size_t()))

    def load(self, kernels: Iterable[GeneratedKernel]) -> None:
        """Those that are new are compiled as one program, which is several times as fast as one by one."""
        with self._loading:
            new = {each.source: each for each in kernels if each.launches and each.source not in self.functions}
            if not new:
                return
            cubin = nvidia.cached_cubin(program_text(new.values()), self.capability)
            self.make_current()
            module = nvidia.created(self.driver, "cuModuleLoadData", cubin)
            for source, kernel in new.items():
                names = (f"{kernel_name(kernel)}{ending}".encode() for ending, _ in kernel.launches)
                self.functions[source] = [
                    nvidia.created(self.driver, "cuModuleGetFunction", module, name) for name in names
                ]


@cache
def gpu_at(index: int) -> Gpu:
    return Gpu(index)
