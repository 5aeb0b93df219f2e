"""Has cuDNN plan an operation, and prepares the calls that run it."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from graphc.errors import GraphcError
from graphc.ir import f32
from graphc.runtime.cuda import nvidia
from graphc.runtime.cuda.cudnn_descriptors import Attribute, Attributes, Descriptor, Kind, Note, Type
from graphc.runtime.cuda.cudnn_operations import Problem, addresses_by_id, describe
from graphc.targets.cuda.attention_ops import CudnnAttentionGrad
from graphc.targets.cuda.library_ops import Cudnn, CudnnBackwardFilter
from graphc.units import format_bytes

OLDEST_VERSION = 90000
ATTENTION_FROM = 92900  # the oldest version with which attention and its gradient have been planned
HEURISTIC_MODES = (3, 2)  # its usual ranking, and then the engines that take nearly anything
MOST_NOTES = 32
KEPT_PLANS = 2048


class Planner:
    """It takes the first engine in cuDNN's own ranking that fits. Nothing is timed, so every run takes that one."""

    def __init__(self, library: Any, on_gpu: Mapping[Kind, Attributes], tf32: bool, deterministic: bool) -> None:
        """`on_gpu` holds the attributes by which descriptors of each kind know the GPU."""
        self._library, self._on_gpu, self._tf32, self._deterministic = library, on_gpu, tf32, deterministic

    def _make(self, kind: Kind, attributes: Attributes) -> Descriptor:
        return Descriptor(self._library, kind, {**self._on_gpu.get(kind, {}), **attributes})

    def plan(self, problem: Problem) -> Descriptor:
        graph, refused = describe(self._make, problem), self._refused_notes(problem)
        for config in self._configs(graph):
            (engine,) = config.descriptors(Attribute.ENGINE, Kind.ENGINE, 1)
            if not refused.isdisjoint(engine.numbers(Attribute.ENGINE_NOTES, Type.NOTE, MOST_NOTES)):
                continue
            try:
                plan = self._make(Kind.PLAN, {Attribute.PLAN_CONFIG: (Type.DESCRIPTOR, [config])})
            except GraphcError:  # the ranking also lists engines that turn out not to take it
                continue
            if plan.numbers(Attribute.PLAN_WORKSPACE, Type.INT64)[0] <= problem.workspace_bytes:
                return plan
        raise GraphcError(
            f"cuDNN has no {'deterministic ' if self._deterministic else ''}engine for {problem.op.name} of "
            f"{problem.types[0]} and {problem.types[1]} within {format_bytes(problem.workspace_bytes)} of workspace",
            notes=["use kernels='stock'" if isinstance(problem.op, Cudnn) else "disable the pass call-attention"],
        )

    def _refused_notes(self, problem: Problem) -> set[int]:
        refused: set[int] = {Note.NARROWS_INPUTS, Note.NARROW_SUMS}
        if problem.types[0].dtype is f32 and not self._tf32:
            refused.add(Note.TENSOR_CORE)
        # An image may be recomputed, and must then equal the first.
        if self._deterministic or not isinstance(problem.op, CudnnBackwardFilter | CudnnAttentionGrad):
            refused.add(Note.NONDETERMINISTIC)
        return refused

    def _configs(self, graph: Descriptor) -> Iterator[Descriptor]:
        for mode in HEURISTIC_MODES:
            attributes: Attributes = {
                Attribute.HEURISTIC_GRAPH: (Type.DESCRIPTOR, [graph]),
                Attribute.HEURISTIC_MODE: (Type.HEURISTIC_MODE, [mode]),
            }
            try:
                ranking = self._make(Kind.HEURISTICS, attributes)
                configs = ranking.descriptors(Attribute.HEURISTIC_RESULTS, Kind.ENGINE_CONFIG)
            except GraphcError:  # this mode knows no engine for it
                continue
            yield from configs

    def pointers(self, problem: Problem, addresses: Sequence[int], workspace: int) -> Descriptor:
        """Of the operands and the results."""
        by_id = addresses_by_id(problem, addresses)
        return self._make(
            Kind.POINTERS,
            {
                Attribute.POINTER_IDS: (Type.INT64, list(by_id)),
                Attribute.POINTER_ADDRESSES: (Type.ADDRESS, list(by_id.values())),
                Attribute.POINTER_WORKSPACE: (Type.ADDRESS, [workspace]),
            },
        )


class CudnnHandle:
    """One program's, on the GPU that is current. A handle serves one stream at a time."""

    def __init__(self, tf32: bool, deterministic: bool) -> None:
        self._library = library = nvidia.library("cudnn")
        if (version := library.cudnnGetVersion()) < OLDEST_VERSION:
            raise GraphcError(f"this is cuDNN {version}, and graphc needs 9 or later; {nvidia.INSTALL}")
        self._handle = nvidia.created(library, "cudnnCreate")
        weakref.finalize(self, nvidia.status_of, library, "cudnnDestroy", self._handle).atexit = False
        handle = (Type.HANDLE, [self._handle])
        on_gpu: dict[Kind, Attributes] = {
            Kind.GRAPH: {Attribute.GRAPH_HANDLE: handle},
            Kind.PLAN: {Attribute.PLAN_HANDLE: handle},
        }
        self._planner = Planner(library, on_gpu, tf32, deterministic)
        self._plan = lru_cache(KEPT_PLANS)(self._planner.plan)

    def calls(self, problem: Problem, addresses: Sequence[int], workspace: int) -> tuple[list[nvidia.Call], object]:
        """With what must live as long as they are made."""
        plan, pointers = self._plan(problem), self._planner.pointers(problem, addresses, workspace)
        calls = [
            nvidia.Call(self._library, "cudnnSetStream", [self._handle, None]),
            nvidia.Call(self._library, "cudnnBackendExecute", [self._handle, plan.address, pointers.address]),
        ]
        return calls, (plan, pointers)
