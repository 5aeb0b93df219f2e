"""This module makes the report of `graphc doctor`: what this machine offers, and whether kernels are right on it."""

from __future__ import annotations

import contextlib
import platform
import re
import warnings
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from graphc.driver.api import compile, planner
from graphc.driver.arguments import CompileArguments
from graphc.driver.compiling.options import Precision
from graphc.driver.compiling.proving import try_again
from graphc.driver.compiling.train import Train
from graphc.driver.loading import load
from graphc.driver.program import executor_of
from graphc.driver.verification import random_feeds, relative_error
from graphc.frontend.model import Model
from graphc.runtime import cache
from graphc.runtime.c_compiler import CCompiler
from graphc.runtime.cuda import nvidia
from graphc.runtime.cuda.device import BF16_FROM
from graphc.runtime.cuda.gpu import gpu_at
from graphc.runtime.cuda.verdicts import verdicts_on
from graphc.runtime.device import Device
from graphc.runtime.devices import cuda_problem, library_problem
from graphc.runtime.host import available_bytes, usable_cores
from graphc.runtime.libraries import compiler_problem
from graphc.support.errors import GraphcError
from graphc.support.units import format_bytes
from graphc.targets.cpu.cpus import this_cpu
from graphc.trial import examples

PACKAGES = ("numpy", "onnx", "onnxruntime", "onnxruntime-gpu", "ziglang", "cuda-bindings", "mpi4py", "torch")
TOLERANCES: dict[Precision, float] = {"f32": 1e-3, "bf16": 5e-2, "f16": 1e-2}  # for the losses of a few steps
EXAMPLES = (examples.convolutional_network, examples.transformer)
STEPS = 4


class Line(NamedTuple):
    """Holds one line of the report, and says whether that line reports a fault."""

    topic: str
    text: str
    is_fault: bool = False


def machine_lines(device: Device) -> Iterator[Line]:
    """Yield the lines that describe the system, the CPU, the compiler, the packages, and the GPU or why it is unusable.

    The failures that the cache remembers from trials on this GPU come last.
    """
    yield Line(
        "graphc", f"{metadata.version('graphc')}, on Python {platform.python_version()} and {platform.platform()}"
    )
    memory = available_bytes()
    yield Line("CPU", f"{_cpu_name()}, {usable_cores()} cores" + (f", {format_bytes(memory)} free" if memory else ""))
    yield Line("instructions", " ".join(sorted(this_cpu().instructions)) or "no vectors that graphc knows")
    problem = compiler_problem()
    yield Line("C compiler", problem or Path(CCompiler.find(this_cpu()).command[0]).name, bool(problem))
    yield Line("cache", f"up to {format_bytes(cache.limit_bytes())}" if cache.folder_for("kernels") else "not in use")
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            yield Line(package, metadata.version(package))
    if problem := cuda_problem(device.index):
        yield Line("GPU", f"none: {problem}")
        return
    gpu = gpu_at(device.index)
    yield Line("GPU", f"{gpu.name}, sm_{gpu.capability}, {format_bytes(gpu.free_bytes())} free")
    if problem := library_problem(device.index):
        yield Line("libraries", problem, True)
        return
    yield from (Line(name, version) for name, version in nvidia.versions().items())
    yield from (Line("remembered", verdict.fault) for verdict in verdicts_on(gpu).values() if verdict.fault)


def _cpu_name() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"(?m)^model name\s*: (.*)", Path("/proc/cpuinfo").read_text("utf-8", "replace")):
            return found[1]
    return platform.processor() or platform.machine()


def trial_lines(device: Device, tries_gpu: bool) -> Iterator[Line]:
    """Train each example network for a few steps, and yield lines that compare it with the CPU's stock kernels.

    With `tries_gpu`, each network also runs in 16 bits, and its trial is first run again. A `GraphcError` is not
    raised, but yielded as a line with a fault.
    """
    precisions: list[Precision] = ["f32"]
    if tries_gpu:
        precisions.append("bf16" if gpu_at(device.index).capability >= BF16_FROM else "f16")
    for network in EXAMPLES:
        model = load(network)
        for precision in precisions:
            topic = f"{network.__name__.replace('_', ' ')}, {precision}"
            try:
                if tries_gpu:
                    yield from _tried_again(topic, model, device, precision)
                yield _trained(topic, model, device, precision)
            except GraphcError as error:
                yield Line(topic, error.message, True)


def _tried_again(topic: str, model: Model, device: Device, precision: Precision) -> Iterator[Line]:
    """Run the trial of a model's training step afresh. Yield a line that counts the passes, and a line for
    each fault.
    """
    arguments = CompileArguments(device=str(device), target="cuda", train=Train(), precision=precision)
    plan, settings = planner(model, arguments, arguments.options_on(device)).plan(), arguments.settings()
    findings = try_again(plan, settings)
    faults = [str(each) for each in findings if each.verdict.fault and each.name]
    yield Line(topic, f"{len(findings) - len(faults)} of {len(findings)} kernels and engines passed the trial")
    yield from (Line(topic, fault, True) for fault in faults)


def _trained(topic: str, model: Model, device: Device, precision: Precision) -> Line:
    """Train a model for a few steps, and return a line on how far its losses are from those of the CPU's
    stock kernels.
    """
    with warnings.catch_warnings(action="ignore"):  # the report has lines of its own for what they say
        step = compile(model, str(device), train=Train(), precision=precision)
    stock = compile(model, "cpu", train=Train(), kernels="stock")
    feeds = random_feeds(executor_of(stock).graph)
    actual, expected = ([each.run(feeds)["loss"].item() for _ in range(STEPS)] for each in (step, stock))
    error = relative_error(actual, expected)
    text = f"{STEPS} steps on {device} differ from those of the CPU's stock kernels by {error:.1e}"
    return Line(topic, text, error > TOLERANCES[precision])
