"""Plans convolutions with cuDNN's graph interface, in which everything is a descriptor with numbered attributes."""

from __future__ import annotations

import ctypes
import enum
import math
import weakref
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from graphc.errors import GraphcError
from graphc.ir import TensorType, bf16, f16, f32, static
from graphc.runtime.cuda import nvidia
from graphc.targets.cuda.library_ops import Cudnn, CudnnBackwardData, CudnnBackwardFilter, CudnnForward
from graphc.units import format_bytes

OLDEST_VERSION = 90000
DATA_TYPES = {f32: 0, f16: 2, bf16: 9}
TENSOR_IDS = {"image": 1, "filter": 2, "output": 3}
ALIGNMENT = 32  # bytes that cuDNN may count on; it gains nothing from more
CROSS_CORRELATION = 1
HEURISTIC_MODES = (3, 2)  # its usual ranking, and then the engines that take nearly anything
MOST_NOTES = 32
KEPT_PLANS = 2048


class Kind(enum.IntEnum):
    """Of a descriptor."""

    CONVOLUTION, ENGINE, ENGINE_CONFIG, HEURISTICS, PLAN = 1, 2, 3, 4, 5
    FORWARD, BACKWARD_FILTER, BACKWARD_DATA = 10, 11, 12
    GRAPH, POINTERS, TENSOR = 15, 16, 17


class Type(enum.IntEnum):
    """Of an attribute's elements."""

    HANDLE, DATA_TYPE, INT64, FLOAT, ADDRESS, CONVOLUTION_MODE, HEURISTIC_MODE = 0, 1, 3, 4, 6, 7, 8
    NOTE, DESCRIPTOR, CHAR = 11, 15, 24


class Note(enum.IntEnum):
    """On an engine's arithmetic."""

    TENSOR_CORE, NARROWS_INPUTS, NARROW_SUMS, FFT, NONDETERMINISTIC = 0, 1, 2, 3, 4


class Attribute(enum.IntEnum):
    COMPUTE_TYPE, MODE, DILATIONS, STRIDES, PADS_AFTER, PADS_BEFORE, SPATIAL_RANK = range(100, 107)
    HEURISTIC_MODE, HEURISTIC_GRAPH, HEURISTIC_RESULTS = range(200, 203)
    ENGINE = 300
    PLAN_HANDLE, PLAN_CONFIG, PLAN_WORKSPACE = range(400, 403)
    GRAPH_HANDLE, GRAPH_OPS = 800, 801
    ALIGNMENT, DATA_TYPE, DIMENSIONS, TENSOR_STRIDES, TENSOR_ID = 900, 901, 902, 903, 906
    POINTER_IDS, POINTER_ADDRESSES, POINTER_WORKSPACE = 1000, 1001, 1003
    ENGINE_NOTES = 1303


# An operation's attributes are numbered in a row: alpha, beta, the convolution, the filter, the image, the output.
OPERATIONS: dict[type[Cudnn], tuple[Kind, int]] = {
    CudnnForward: (Kind.FORWARD, 700),
    CudnnBackwardData: (Kind.BACKWARD_DATA, 706),
    CudnnBackwardFilter: (Kind.BACKWARD_FILTER, 712),
}
C_TYPES: dict[Type, Any] = {
    **dict.fromkeys(Type, ctypes.c_int),
    **dict.fromkeys([Type.HANDLE, Type.INT64, Type.ADDRESS, Type.DESCRIPTOR], ctypes.c_int64),
    Type.FLOAT: ctypes.c_float,
    Type.CHAR: ctypes.c_ubyte,
}
Attributes = Mapping[int, tuple[Type, Sequence[Any]]]


class Descriptor:
    """It keeps alive those that it refers to."""

    def __init__(self, library: Any, kind: int, attributes: Attributes | None = None) -> None:
        """Given attributes, it is finalized, which is where cuDNN refuses what it cannot do."""
        self._library, self._attributes, address = library, attributes, ctypes.c_int64()
        nvidia.call(library, "cudnnBackendCreateDescriptor", kind, ctypes.byref(address))
        self.address = address.value
        weakref.finalize(self, nvidia.status_of, library, "cudnnBackendDestroyDescriptor", self.address).atexit = False
        for name, (type, values) in (attributes or {}).items():
            numbers = [x.address if isinstance(x, Descriptor) else x for x in values]
            array = (C_TYPES[type] * len(numbers))(*numbers)
            nvidia.call(library, "cudnnBackendSetAttribute", self.address, name, type, len(numbers), array)
        if attributes:
            nvidia.call(library, "cudnnBackendFinalize", self.address)

    def _read(self, name: int, type: Type, room: int, array: Any) -> int:
        count = ctypes.c_int64()
        nvidia.call(
            self._library, "cudnnBackendGetAttribute", self.address, name, type, room, ctypes.byref(count), array
        )
        return count.value

    def numbers(self, name: int, type: Type, most: int = 1) -> list[int]:
        array = (C_TYPES[type] * most)()
        return list(array[: self._read(name, type, most, array)])

    def descriptors(self, name: int, kind: Kind, count: int | None = None) -> list[Descriptor]:
        """cuDNN fills in ones that the caller has made."""
        count = self._read(name, Type.DESCRIPTOR, 0, None) if count is None else count
        made = [Descriptor(self._library, kind) for _ in range(count)]
        addresses = (ctypes.c_int64 * count)(*(each.address for each in made))
        for each in made:
            each._attributes = {name: (Type.DESCRIPTOR, [self])}
        return made[: self._read(name, Type.DESCRIPTOR, count, addresses)] if made else []


class Problem(NamedTuple):
    op: Cudnn
    types: tuple[TensorType, ...]  # of its operands and its result
    workspace_bytes: int


class Planner:
    """It takes the first engine in cuDNN's own ranking that fits. Nothing is timed, so every run takes that one."""

    def __init__(self, library: Any, on_gpu: Mapping[Kind, Attributes], tf32: bool, deterministic: bool) -> None:
        """`on_gpu` holds the attributes by which descriptors of each kind know the GPU."""
        self._library, self._on_gpu, self._tf32, self._deterministic = library, on_gpu, tf32, deterministic

    def _make(self, kind: Kind, attributes: Attributes) -> Descriptor:
        return Descriptor(self._library, kind, {**self._on_gpu.get(kind, {}), **attributes})

    def plan(self, problem: Problem) -> Descriptor:
        graph, refused = self._graph(problem), self._refused_notes(problem)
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
            notes=["use kernels='stock'"],
        )

    def _refused_notes(self, problem: Problem) -> set[int]:
        refused: set[int] = {Note.NARROWS_INPUTS, Note.NARROW_SUMS}
        if problem.types[0].dtype is f32 and not self._tf32:
            refused.add(Note.TENSOR_CORE)
        # An image may be recomputed, and must then equal the first.
        if self._deterministic or not isinstance(problem.op, CudnnBackwardFilter):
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

    def _graph(self, problem: Problem) -> Descriptor:
        op = problem.op
        unit = (1,) * (len(op.strides) == 1)  # a signal is an image of one row
        pads = [0] * len(unit) + list(static(op.before))
        convolution = self._make(
            Kind.CONVOLUTION,
            {
                Attribute.COMPUTE_TYPE: (Type.DATA_TYPE, [DATA_TYPES[f32]]),
                Attribute.MODE: (Type.CONVOLUTION_MODE, [CROSS_CORRELATION]),
                Attribute.SPATIAL_RANK: (Type.INT64, [len(pads)]),
                Attribute.DILATIONS: (Type.INT64, unit + op.dilations),
                Attribute.STRIDES: (Type.INT64, unit + op.strides),
                Attribute.PADS_BEFORE: (Type.INT64, pads),
                Attribute.PADS_AFTER: (Type.INT64, pads),
            },
        )
        types = dict(zip(op.tensors, problem.types, strict=True))
        kind, first = OPERATIONS[type(op)]
        described = [convolution, *(self._tensor(name, types[name], unit) for name in ("filter", "image", "output"))]
        values: list[tuple[Type, Sequence[Any]]] = [(Type.FLOAT, [1.0]), (Type.FLOAT, [0.0])]
        values += [(Type.DESCRIPTOR, [each]) for each in described]
        operation = self._make(kind, dict(enumerate(values, first)))
        return self._make(Kind.GRAPH, {Attribute.GRAPH_OPS: (Type.DESCRIPTOR, [operation])})

    def _tensor(self, name: str, type: TensorType, unit: tuple[int, ...]) -> Descriptor:
        """cuDNN lists the channels second, whatever the layout. It finds the groups from those of the filter."""
        first, *rest = static(type.shape)
        shape = [first, *unit, *rest]
        order = [0, len(shape) - 1, *range(1, len(shape) - 1)]
        return self._make(
            Kind.TENSOR,
            {
                Attribute.DATA_TYPE: (Type.DATA_TYPE, [DATA_TYPES[type.dtype]]),
                Attribute.DIMENSIONS: (Type.INT64, [shape[axis] for axis in order]),
                Attribute.TENSOR_STRIDES: (Type.INT64, [math.prod(shape[axis + 1 :]) for axis in order]),
                Attribute.TENSOR_ID: (Type.INT64, [TENSOR_IDS[name]]),
                Attribute.ALIGNMENT: (Type.INT64, [ALIGNMENT]),
            },
        )

    def pointers(self, op: Cudnn, addresses: Sequence[int], workspace: int) -> Descriptor:
        """Of the operands and the result."""
        return self._make(
            Kind.POINTERS,
            {
                Attribute.POINTER_IDS: (Type.INT64, [TENSOR_IDS[name] for name in op.tensors]),
                Attribute.POINTER_ADDRESSES: (Type.ADDRESS, addresses),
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
        plan, pointers = self._plan(problem), self._planner.pointers(problem.op, addresses, workspace)
        calls = [
            nvidia.Call(self._library, "cudnnSetStream", [self._handle, None]),
            nvidia.Call(self._library, "cudnnBackendExecute", [self._handle, plan.address, pointers.address]),
        ]
        return calls, (plan, pointers)
