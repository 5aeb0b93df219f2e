"""The table from which the custom op learns what to launch on CUDA."""

from __future__ import annotations

import ctypes
from functools import cached_property
from typing import cast

import numpy as np

from graphc.backend.segments import ENTRY_HEAD
from graphc.errors import require
from graphc.ir import Node, Sizes
from graphc.ir.dims import bind_dim
from graphc.plan import Plan
from graphc.runtime.calls import Addresses, CallTable
from graphc.runtime.cuda import nvidia
from graphc.runtime.cuda.cublas import CublasHandle
from graphc.runtime.cuda.cudnn import CudnnHandle
from graphc.runtime.cuda.cudnn_operations import Problem
from graphc.runtime.cuda.gpu import gpu_at
from graphc.runtime.memory import Block
from graphc.runtime.settings import Settings
from graphc.targets.cuda.attention_ops import CudnnAttending
from graphc.targets.cuda.expressions import THREADS
from graphc.targets.cuda.library_ops import CublasProduct, Cudnn, Workspace

MOST_ARGUMENTS = 24  # of a call, as in shim.c


class Handles:
    """One program's way to its GPU. A library is loaded when a plan first needs it."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self.gpu = settings, gpu_at(settings.device.index)

    @cached_property
    def cudnn(self) -> CudnnHandle:
        return CudnnHandle(self._settings.tf32, self._settings.deterministic)

    @cached_property
    def cublas(self) -> CublasHandle:
        return CublasHandle(self._settings.tf32)


class GpuCallTable(CallTable):
    """An entry holds the address of its calls, its own length, their number, and what a launch is given.

    That is the address of its one parameter, and then the parameter: the scratch's address and the arguments.
    """

    def __init__(self, plan: Plan, handles: Handles, addresses: Addresses, scratch: Block) -> None:
        super().__init__(plan, addresses, scratch)
        self._handles = handles
        self._held: list[object] = []  # all that the table points to

    def resize(self, sizes: Sizes) -> None:
        super().resize(sizes)
        self._handles.gpu.make_current()
        self._held = []
        for node, entry in self.entries.items():
            rows = np.array([self._row(call, node) for call in self._calls(node, sizes)], np.int64)
            self._held.append(rows)
            head = rows.ctypes.data, len(entry), len(rows), self._address(entry.start + 4), self.scratch.address
            self.array[entry.start : entry.start + ENTRY_HEAD] = head

    def _address(self, slot: int) -> int:
        return int(self.array.ctypes.data) + slot * self.array.itemsize

    def _calls(self, node: Node, sizes: Sizes) -> list[nvidia.Call]:
        handles, kernel, start = self._handles, self.plan.generated[node], self.entries[node].start
        if kernel.launches:
            launches = zip(handles.gpu.functions[kernel.source], kernel.launches, strict=True)
            parameters = self._address(start + 3)
            return [
                nvidia.Call(
                    handles.gpu.driver,
                    "cuLaunchKernel",
                    [function, int(bind_dim(blocks, sizes)), 1, 1, THREADS, 1, 1, 0, None, parameters, 0],
                )
                for function, (_, blocks) in launches
            ]
        if isinstance(node.op, Workspace):
            return []
        *operands, workspace_type = (type.bind(sizes) for type in node.input_types)
        types, room = (*operands, *(type.bind(sizes) for type in node.types)), workspace_type.nbytes
        addresses = self.array[start + ENTRY_HEAD :][: len(types) + 1].tolist()
        workspace = addresses.pop(len(operands))
        if isinstance(node.op, CublasProduct):
            return handles.cublas.calls(node.op, types, addresses, workspace, room)
        problem = Problem(cast(Cudnn | CudnnAttending, node.op).bind(sizes), types, room)
        calls, descriptors = handles.cudnn.calls(problem, addresses, workspace)
        self._held.append(descriptors)
        return calls

    def _row(self, call: nvidia.Call, node: Node) -> list[int]:
        """The function, its name for an error, where the stream goes, and the arguments."""
        name = ctypes.create_string_buffer(f"{call.name} for {node.describe()}".encode("ascii", "replace")[:300])
        self._held.append(name)
        function = ctypes.cast(getattr(call.library, call.name), ctypes.c_void_p).value or 0
        stream_at = call.arguments.index(None) if None in call.arguments else -1
        arguments = [x or 0 for x in call.arguments] + [0] * (MOST_ARGUMENTS - len(call.arguments))
        return [function, ctypes.addressof(name), stream_at, *arguments]


def handles_for(settings: Settings) -> Handles:
    require(settings.device.kind == "cuda", f"generated CUDA kernels do not run on {settings.device}")
    return Handles(settings)
