"""This module finds out what this computer can really run, and chooses a program's device and target by that."""

from __future__ import annotations

import contextlib
import io
import re
import socket
from functools import cache
from typing import Literal

import numpy as np
import onnxruntime as ort

from graphc.ir.attributes import coerce
from graphc.ir.target import Target
from graphc.runtime.cpu import Cpu
from graphc.runtime.cuda import nvidia
from graphc.runtime.cuda.cudnn import OLDEST_VERSION
from graphc.runtime.cuda.device import Cuda
from graphc.runtime.cuda.gpu import driver_version, gpu_at, gpu_count
from graphc.runtime.device import Device
from graphc.runtime.host import allowed_cpus, usable_cores
from graphc.runtime.launchers import undo_default_binding
from graphc.runtime.libraries import compiler_problem, say_once
from graphc.runtime.sessions import run_one_node
from graphc.runtime.settings import Settings
from graphc.runtime.world import World
from graphc.support.errors import GraphcError, require
from graphc.targets import target_named

Kernels = Literal["auto", "generated", "stock"]


def choose_device(name: str) -> Device:
    """Return the device for a name: `auto`, `cpu`, `cuda` or `cuda:<number>`.

    `auto` is CUDA if a test convolution runs there, and otherwise the CPU. Asking for CUDA never gives the CPU: it
    raises an error that says what is missing.
    """
    match = re.fullmatch(r"auto|cpu|cuda(?::(\d{1,4}))?", name := str(name))  # so a torch.device works
    if not match:
        raise GraphcError(f"unknown device '{name}'", notes=["expected auto, cpu, cuda or cuda:<number>"])
    if name == "cpu":
        return Cpu()
    device = Cuda(int(match[1] or 0))
    problem = cuda_problem(device.index)
    if problem and name != "auto":
        raise GraphcError(f"cannot run on {device}: {problem}")
    return Cpu() if problem else device


def share_of_host(world: World, device: str, threads: int | None, cpu_only: bool) -> tuple[str, int]:
    """Return the name of this rank's device, and its number of threads. Every rank must make this call.

    The ranks of a host take its GPUs in turn, and share its cores unless `threads` is given. `auto` becomes the CPU
    only if no rank can use CUDA, and with `cpu_only` it is left as it is. Otherwise `auto` and `cuda` raise an error
    if any rank cannot use CUDA. `cpu` and `cuda:<number>` are returned as they are.
    """
    if device == "cuda" or (device == "auto" and not cpu_only):
        own_gpu = world.local_rank % max(1, gpu_count())
        problems = world.exchange(cuda_problem(own_gpu))
        if device == "auto" and all(problems):
            device = "cpu"
        else:
            for rank, problem in enumerate(problems):
                require(not problem, f"rank {rank} cannot run on CUDA: {problem}")
            device = f"cuda:{own_gpu}"
    if threads is None:
        undo_default_binding()
    host, cpus = socket.gethostname(), allowed_cpus()
    everyones = world.exchange([host, cpus])
    sharing = sum(other == host and not set(cpus).isdisjoint(theirs) for other, theirs in everyones)
    return device, max(1, usable_cores() // sharing) if threads is None else threads


@cache
def cuda_problem(index: int = 0) -> str | None:
    """Return the reason why onnxruntime cannot run on this GPU, or None if it can.

    The last test is a real convolution, since the GPU wheel lists its CUDA provider even where there is no GPU.
    """
    if "CUDAExecutionProvider" not in ort.get_available_providers():
        return "this onnxruntime has no CUDA provider; install onnxruntime-gpu in its place"
    count = gpu_count()
    if not count:
        return "the NVIDIA driver sees no GPU" if nvidia.driver() else "no NVIDIA driver was found; install one"
    if index >= count:
        return f"the NVIDIA driver sees only {count} GPU{'s' if count > 1 else ''}"
    needed, offered = int(ort.cuda_version.partition(".")[0] or 0), driver_version() // 1000
    if offered < needed:
        return f"the NVIDIA driver runs CUDA {offered}, and onnxruntime needs {needed}; install a newer driver"
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            ort.preload_dlls()
        ones = np.ones((1, 1, 3, 3), np.float32)
        total = run_one_node(Cuda(index), "Conv", ones, ones).item()  # cuDNN loads at its first use
    except Exception as error:
        return f"CUDA or cuDNN does not load; {nvidia.INSTALL} ({nvidia.first_line(error)})"
    return None if total == ones.size else "a test convolution gave a wrong result"


def target_for(name: str, kernels: str = "auto", threads: int | None = None, probes: bool = True) -> Target:
    """Return the target of this name, with generated or stock kernels as `kernels` asks.

    Where no C compiler works, `auto` warns once and takes stock kernels, and `generated` raises an error. Without
    `probes`, the compiler is not tested. The CPU's generated kernels are planned for `threads` threads, or for None one
    for each usable core.
    """
    kernels = coerce(kernels, Kernels, "kernels")
    require(kernels != "generated" or name != "portable", f"the {name} target has no generated kernels")
    if name not in ("cpu", "cuda") or kernels == "stock":
        return target_named(name)
    if probes and (problem := compiler_problem()):
        require(kernels == "auto", f"cannot generate kernels: {problem}")
        say_once(problem)
        return target_named(name)
    return target_named(name, 1 if name == "cuda" else threads or usable_cores())


def target_on(device: Device, name: str, kernels: str = "auto", threads: int | None = None) -> Target:
    """Return the target for a program that is to run on this device.

    Unlike `target_for`, `auto` also takes CUDA's stock kernels if the device is no GPU, or if NVRTC, cuDNN 9 or cuBLAS
    is missing there. A missing library is one warning.
    """
    if name != "cuda" or kernels != "auto":
        return target_for(name, kernels, threads)
    if not has_gpu(device):  # onnxruntime's CPU provider has the stock kernels too
        return target_named(name)
    if problem := library_problem(device.index):
        say_once(problem)
        return target_named(name)
    return target_for(name, kernels, threads)


def has_gpu(device: Device) -> bool:
    return isinstance(device, Cuda)


def library_problem(index: int) -> str | None:
    """Return the reason why NVIDIA's libraries cannot serve generated kernels on this GPU, or None if they can."""
    try:
        nvidia.require_architecture(gpu_at(index).capability)
        version = int(nvidia.versions()["cuDNN"])
    except GraphcError as error:
        return error.message
    return f"this is cuDNN {version}, and graphc needs 9 or later" if version < OLDEST_VERSION else None


def settings_for(
    device: str,
    threads: int | None,
    tf32: bool = False,
    cuda_graph: bool = False,
    deterministic: bool = False,
    kernels: str = "auto",
) -> Settings:
    """Return the `Settings` for a user's options, after checking the threads and choosing the device by its name.

    `kernels` decides only whether generated CUDA kernels must pass the trial: they must unless it is `generated`.
    """
    require(threads is None or 1 <= coerce(threads, int, "threads") <= 4096, f"cannot run on {threads} threads")
    return Settings(choose_device(device), threads, tf32, cuda_graph, deterministic, kernels != "generated")
