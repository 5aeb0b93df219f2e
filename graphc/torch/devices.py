"""Chooses the device of a graph's plan, and lends PyTorch's tensors to that plan where they lie."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Graph
from torch.utils._pytree import tree_leaves

from graphc.driver.arguments import CompileArguments
from graphc.ir import TensorType
from graphc.runtime.cuda.arrays import DeviceArray
from graphc.runtime.cuda.device import Cuda
from graphc.runtime.device import ALIGNMENT
from graphc.runtime.pausing import Lent
from graphc.support.errors import require
from graphc.torch.tensors import dtype_of, has_plain_memory, require_memory, shared_array

CPU = torch.device("cpu")


def device_for(graph: Graph, arguments: Sequence[Any]) -> torch.device:
    """Return the one GPU that a trace uses, or else the CPU. On a GPU, the trace's CPU ops run there too.

    It raises an error for several GPUs, for another kind of device, or if a GPU is used and a parameter with axes among
    the call's `arguments` is on the CPU.
    """
    fakes = tree_leaves([node.meta.get("val") for node in graph.nodes])
    others = {x.device for x in fakes if isinstance(x, torch.Tensor)} - {CPU}
    names = " and ".join(sorted(map(str, others)))
    require(all(each.type == "cuda" for each in others), f"it runs on the CPU and CUDA, and this part is on {names}")
    require(len(others) <= 1, f"a plan runs on one GPU, and this part is on {names}")
    has_host_weights = any(isinstance(x, torch.nn.Parameter) and x.is_cpu and x.ndim for x in arguments)
    require(not (others and has_host_weights), f"this part is on {names}, and has parameters on the CPU")
    return next(iter(others), CPU)


@functools.lru_cache  # each call of a compiled graph asks for it
def _replaced(given: CompileArguments, **changes: Any) -> CompileArguments:
    return dataclasses.replace(given, **changes)


def with_current_switches(given: CompileArguments, device: torch.device) -> CompileArguments:
    """Return the compile arguments for this device, with PyTorch's current threads, or its TF32 and determinism."""
    if device == CPU:
        return _replaced(given, device="cpu", threads=torch.get_num_threads())
    backends = torch.backends
    tf32 = backends.cuda.matmul.fp32_precision == backends.cudnn.conv.fp32_precision == "tf32"  # graphc has one switch
    deterministic = torch.are_deterministic_algorithms_enabled() or backends.cudnn.deterministic
    return _replaced(given, device=str(device), tf32=tf32, deterministic=deterministic)


def keeping_current(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Return a context that selects this GPU and then restores the caller's, which a plan's run would not do."""
    return contextlib.nullcontext() if device == CPU else torch.cuda.device(device)


def is_being_captured(device: torch.device) -> bool:
    """Say whether the caller is capturing a CUDA graph, which cannot hold a plan's waits for the GPU."""
    return bool(device != CPU and torch.cuda.is_current_stream_capturing())


def can_be_read_in_place(x: torch.Tensor, device: torch.device) -> bool:
    """Say whether a plan on this device can read the tensor where it lies. A GPU's kernels need aligned memory."""
    if device == CPU:
        return bool(x.is_contiguous())
    return bool(not x.is_cpu and x.is_contiguous() and x.numel() and x.data_ptr() % ALIGNMENT == 0)


class Loan:
    """Lends PyTorch's tensors to one pass of a plan. GPU tensors stay on the GPU, with contiguous copies if need be.

    The plan has a stream of its own, and returns only when that stream is idle. So once `wait` has returned, PyTorch's
    streams and its allocator need to know nothing of the plan.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []  # each strided result, and what stands in for it

    def to_read(self, x: torch.Tensor) -> Lent:
        """Lend a tensor for the plan to read."""
        if x.is_cpu:
            return shared_array(x)
        is_ready = x.is_contiguous() and has_plain_memory(x)
        return self._on_gpu(x if is_ready else _contiguous_like(x).copy_(x.detach()))

    def to_write(self, x: torch.Tensor) -> Lent:
        """Lend a new tensor for the plan to write. The tensor has its values after `settle`."""
        if x.is_cpu:
            return shared_array(x)
        if not x.is_contiguous():
            self._copies.append((x, _contiguous_like(x)))
            return self._on_gpu(self._copies[-1][1])
        return self._on_gpu(x)

    def wait(self) -> None:
        """Wait until PyTorch's current stream has written what is lent, and is done with the memory of new tensors."""
        if self._device != CPU:
            torch.cuda.current_stream(self._device).synchronize()

    def settle(self) -> None:
        """Copy each result that the plan wrote to a contiguous stand-in into its strided tensor."""
        for x, written in self._copies:
            x.copy_(written)

    def _on_gpu(self, x: torch.Tensor) -> Lent:
        require_memory(x)
        dtype, shape = dtype_of(x.dtype), tuple(x.shape)
        if not x.numel():
            return np.empty(shape, dtype.numpy)
        return DeviceArray.at(x.data_ptr(), TensorType(dtype, shape), Cuda(self._device.index), x)


def _contiguous_like(x: torch.Tensor) -> torch.Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device=x.device)
