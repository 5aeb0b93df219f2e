"""This module times each kernel of a plan with onnxruntime's profiler, and measures the CPU's peak rates."""

from __future__ import annotations

import dataclasses
import functools
import json
import statistics
import tempfile
import timeit
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from graphc.ir import Array, Node
from graphc.plan import Plan
from graphc.runtime.cpu import Cpu
from graphc.runtime.machine import Machine
from graphc.runtime.sessions import one_node_session
from graphc.runtime.settings import Settings
from graphc.support.errors import require


class Timing(NamedTuple):
    node: Node
    microseconds: float  # the median over the runs


def kernel_events(plan: Plan, settings: Settings, feeds: Mapping[str, Array], runs: int) -> list[list[dict[str, Any]]]:
    """Run a plan `runs` times, and return for each of its kernels the profiler's event in each run.

    An island's events hold only `dur`, the microseconds. It raises an error if the profiler has dropped events, as it
    does after too many runs.
    """
    with tempfile.TemporaryDirectory() as folder:
        machine = Machine(dataclasses.replace(settings, profile=f"{folder}/", cuda_graph=False))
        for _ in range(runs):
            machine.run(plan, feeds)
        loaded, found = machine.loaded[plan], []
        for segment, session in zip(loaded.segments, loaded.sessions, strict=True):
            events = (
                json.loads(Path(session.end_profiling()).read_text("utf-8", "replace"), strict=False) if session else []
            )
            events = sorted((e for e in events if e["name"].endswith("_kernel_time")), key=lambda event: event["ts"])
            require(len(events) == runs * len(segment.kernels), "the profiler dropped events: ask for fewer runs")
            found += [events[index :: len(segment.kernels)] for index in range(len(segment.kernels))]
            for node in segment.then:
                found.append([{"dur": time} for time in (loaded.islands[node].microseconds or [])[-runs:]])
    return found


def time_kernels(plan: Plan, settings: Settings, feeds: Mapping[str, Array], runs: int) -> list[Timing]:
    """Return the median time of each kernel over `runs` runs, after one more that touches the memory and does not
    count.
    """
    events = kernel_events(plan, settings, feeds, runs + 1)
    return [
        Timing(node, statistics.median(e["dur"] for e in each[1:]))
        for node, each in zip(plan.kernels, events, strict=True)
    ]


class Limits(NamedTuple):
    """Holds the most floating-point operations that this CPU does in a second, and the most bytes that it moves."""

    operations: float
    bytes: float


def measure_limits(settings: Settings) -> Limits:
    """Measure the CPU's peak rates, with a stock matrix product that fits the cache and a stock addition that does not.

    `settings` gives only the number of threads.
    """
    rates = []
    for op_type, shape, work in ("MatMul", (768, 768), 2 * 768**3), ("Add", (1 << 23,), 3 * 4 * 2**23):
        session = one_node_session(Cpu(), op_type, 2, threads=settings.session_threads)
        binding, arrays = session.io_binding(), [np.ones(shape, np.float32) for _ in range(3)]
        for name, array in zip(("x0", "x1"), arrays, strict=False):
            binding.bind_cpu_input(name, array)
        binding.bind_output("y", "cpu", 0, np.float32, shape, arrays[2].ctypes.data)
        rates.append(
            work / min(timeit.repeat(functools.partial(session.run_with_iobinding, binding), number=1, repeat=8))
        )
    return Limits(*rates)
