"""This module lists cuDNN's engines for a convolution, and prepares the calls that run one of them."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from graphc.ir import f32
from graphc.runtime.cuda import nvidia
from graphc.runtime.cuda.cudnn_descriptors import Attribute, Attributes, Descriptor, Kind, Note, Type
from graphc.runtime.cuda.cudnn_operations import Problem, addresses_by_id, describe
from graphc.support.errors import GraphcError
from graphc.targets.cuda.library_ops import CudnnForward

OLDEST_VERSION = 90000
HEURISTIC_MODES = (3, 2)  # its usual ranking, and then the engines that take nearly anything
MOST_NOTES, MOST_KNOBS = 32, 64
NOT_SUPPORTED = range(3000, 4000)  # the statuses with which an engine turns a problem down
COMPILES_AT_RUN_TIME = 0  # a note on an engine's behaviour
KEPT_PLANS = 2048


class Engine(NamedTuple):
    """An engine is one of cuDNN's ways to compute a convolution. `engines.py` gives negative numbers to other ways."""

    number: int
    knobs: tuple[tuple[int, int], ...] = ()  # the kind and the value of each of its settings, such as a tile's size


class Planner:
    """Asks cuDNN for engines and their execution plans. It runs nothing."""

    def __init__(self, library: Any, on_gpu: Mapping[Kind, Attributes], tf32: bool, deterministic: bool) -> None:
        """`on_gpu` holds, for each kind of descriptor that needs them, the attributes that tell cuDNN which GPU is
        meant.
        """
        self._library, self._on_gpu, self._tf32, self._deterministic = library, on_gpu, tf32, deterministic
        self._graph = lru_cache(KEPT_PLANS)(lambda problem: describe(self._make, problem))

    def _make(self, kind: Kind, attributes: Attributes) -> Descriptor:
        return Descriptor(self._library, kind, {**self._on_gpu.get(kind, {}), **attributes})

    def engines(self, problem: Problem) -> Iterator[Engine]:
        """Yield the engines whose arithmetic the options allow, in cuDNN's own ranking.

        Engines that compile a kernel at run time come last, since every process would spend that time again.
        """
        refused, seen, compiling = self._refused_notes(problem), set(), []
        for config in self._ranked_configs(problem):
            (described,) = config.descriptors(Attribute.ENGINE, Kind.ENGINE, 1)
            knobs = sorted(
                (*knob.numbers(Attribute.KNOB_KIND, Type.KNOB_KIND), *knob.numbers(Attribute.KNOB_VALUE, Type.INT64))
                for knob in config.descriptors(Attribute.KNOBS, Kind.KNOB, MOST_KNOBS)
            )
            (number,) = described.numbers(Attribute.ENGINE_NUMBER, Type.INT64)
            engine = Engine(number, tuple((kind, value) for kind, value in knobs))
            if engine in seen or refused & {*described.numbers(Attribute.ENGINE_NOTES, Type.NOTE, MOST_NOTES)}:
                continue
            seen.add(engine)
            if COMPILES_AT_RUN_TIME in described.numbers(Attribute.ENGINE_BEHAVIOUR, Type.BEHAVIOUR, MOST_NOTES):
                compiling.append(engine)
            else:
                yield engine
        yield from compiling

    def _refused_notes(self, problem: Problem) -> set[int]:
        """Return cuDNN's notes on arithmetic that rule an engine out for this problem.

        No engine may narrow its inputs or its sums. float32 may use tensor cores only with `tf32`.
        """
        refused: set[int] = {Note.NARROWS_INPUTS, Note.NARROW_SUMS}
        if problem.types[0].dtype is f32 and not self._tf32:
            refused.add(Note.TENSOR_CORE)
        # A forward convolution may be recomputed, and must then give the same bits.
        if self._deterministic or isinstance(problem.op, CudnnForward):
            refused.add(Note.NONDETERMINISTIC)
        return refused

    def _ranked_configs(self, problem: Problem) -> Iterator[Descriptor]:
        """Yield the engine configurations that each of cuDNN's heuristics proposes, from the best on. Some
        may repeat.
        """
        graph = self._graph(problem)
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

    def plan(self, problem: Problem, engine: Engine) -> Descriptor | None:
        """Return the engine's execution plan, or None if it does not take the problem within its workspace."""
        graph = self._graph(problem)
        try:
            described = self._make(
                Kind.ENGINE,
                {
                    Attribute.ENGINE_GRAPH: (Type.DESCRIPTOR, [graph]),
                    Attribute.ENGINE_NUMBER: (Type.INT64, [engine.number]),
                },
            )
            config: dict[int, tuple[Type, Sequence[Any]]] = {Attribute.ENGINE: (Type.DESCRIPTOR, [described])}
            if engine.knobs:
                config[Attribute.KNOBS] = Type.DESCRIPTOR, [self._knob(*knob) for knob in engine.knobs]
            configured = self._make(Kind.ENGINE_CONFIG, config)
            plan = self._make(Kind.PLAN, {Attribute.PLAN_CONFIG: (Type.DESCRIPTOR, [configured])})
        except nvidia.StatusError as error:
            if error.status in NOT_SUPPORTED:  # the ranking also lists such engines
                return None
            raise
        return plan if plan.numbers(Attribute.PLAN_WORKSPACE, Type.INT64)[0] <= problem.workspace_bytes else None

    def _knob(self, kind: int, value: int) -> Descriptor:
        return self._make(
            Kind.KNOB, {Attribute.KNOB_KIND: (Type.KNOB_KIND, [kind]), Attribute.KNOB_VALUE: (Type.INT64, [value])}
        )

    def pointers(self, problem: Problem, addresses: Sequence[int], workspace: int) -> Descriptor:
        """Return the descriptor that gives cuDNN the addresses of the operands, the result and the workspace."""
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
    """Holds one program's cuDNN handle and execution plans, on the current GPU. A handle serves one stream at
    a time.
    """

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
        self.planner = Planner(library, on_gpu, tf32, deterministic)
        self._plan = lru_cache(KEPT_PLANS)(self.planner.plan)

    def calls(
        self, problem: Problem, engine: Engine, addresses: Sequence[int], workspace: int
    ) -> tuple[list[nvidia.Call], object] | None:
        """Return the calls that run an engine at these addresses, and the descriptors that must outlive those calls.

        `addresses` are those of the two operands and the result, and `workspace` is the address of the workspace.
        Return None if the engine does not take the problem.
        """
        if not (plan := self._plan(problem, engine)):
            return None
        pointers = self.planner.pointers(problem, addresses, workspace)
        calls = [
            nvidia.Call(self._library, "cudnnSetStream", [self._handle, None]),
            nvidia.Call(self._library, "cudnnBackendExecute", [self._handle, plan.address, pointers.address]),
        ]
        return calls, (plan, pointers)
