"""Times each kernel of a plan with onnxruntime's profiler."""

from __future__ import annotations

import dataclasses
import json
import statistics
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from graphc.errors import require
from graphc.ir import Array, Node
from graphc.plan import Plan
from graphc.runtime.machine import Machine
from graphc.runtime.sessions import Settings


class Timing(NamedTuple):
    node: Node
    microseconds: float  # the median over the runs


def kernel_events(plan: Plan, settings: Settings, feeds: Mapping[str, Array], runs: int) -> list[list[dict[str, Any]]]:
    """For each of the plan's kernels, the profiler's event in each run."""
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
    """A first run, which touches the memory, does not count."""
    events = kernel_events(plan, settings, feeds, runs + 1)
    return [
        Timing(node, statistics.median(e["dur"] for e in each[1:]))
        for node, each in zip(plan.kernels, events, strict=True)
    ]
