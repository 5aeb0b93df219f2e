"""Ties the inputs and outputs of a plan's sessions to their addresses."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, cast

from graphc.backend.segments import Segment
from graphc.ir import Node, Result, SizeInput, Sizes, TensorType
from graphc.ops.opaque import Island
from graphc.plan.plan import Plan
from graphc.runtime.memory import Block, Slot

Addresses = Mapping[Node, tuple[Block, int]]  # a block and an offset in it


class _Name(NamedTuple):
    binding: Any
    name: str
    is_output: bool


class Bindings:
    """Addresses are fixed by the plan. A new size changes only the shapes that depend on it."""

    def __init__(self, plan: Plan, segments: Sequence[Segment], sessions: Sequence[Any], addresses: Addresses) -> None:
        self._graph, self._addresses = plan.graph, addresses
        self.of_sessions = [session and session.io_binding() for session in sessions]
        self.sizes: Sizes | None = None  # None until `resize` has finished
        self.inputs: dict[str, Slot] = {}
        self.outputs: dict[str, Slot] = {}
        self._between = [node for segment in segments for node in segment.then]
        self.operands: dict[Node, list[Slot]] = {}  # of the nodes between sessions
        self.results: dict[Node, dict[int, Slot]] = {}
        self._open_tensors: defaultdict[tuple[Block, int, TensorType], list[_Name]] = defaultdict(list)
        self._open_sizes: defaultdict[SizeInput, list[_Name]] = defaultdict(list)
        for segment, binding in zip(segments, self.of_sessions, strict=True):
            for ports, is_output in (segment.inputs, False), (segment.outputs, True):
                for port in ports:
                    block, offset = addresses[port.node]
                    if port.type.is_static:
                        block.binder(offset, port.type)(binding, port.name, is_output)
                    else:
                        self._open_tensors[block, offset, port.type].append(_Name(binding, port.name, is_output))
            for name, sizes in segment.sizes.items():
                self._open_sizes[sizes].append(_Name(binding, name, is_output=False))

    def _slot(self, node: Node, sizes: Sizes) -> Slot:
        return Slot(*self._addresses[node], node.type.bind(sizes))

    def resize(self, sizes: Sizes) -> None:
        self.sizes = None
        bind_type = cache(lambda type: type.bind(sizes))
        for (block, offset, type), names in self._open_tensors.items():
            bind = block.binder(offset, bind_type(type))
            for name in names:
                bind(*name)
        self._size_arrays = [each.evaluate(sizes) for each in self._open_sizes]  # a binding does not own its array
        for array, names in zip(self._size_arrays, self._open_sizes.values(), strict=True):
            for binding, label, _ in names:
                binding.bind_cpu_input(label, array)
        self.inputs = {key: self._slot(node, sizes) for key, node in self._graph.inputs.items()}
        self.outputs = {key: self._slot(node, sizes) for key, node in self._graph.outputs.items()}
        for node in self._between:
            operands = (x for x in node.inputs if not (x.is_constant and isinstance(node.op, Island)))
            self.operands[node] = [self._slot(x, sizes) for x in operands]
            results = {0: node} | {cast(Result, x.op).index: x for x in self._graph.further_results.get(node, ())}
            self.results[node] = {index: self._slot(x, sizes) for index, x in results.items()}
        self.sizes = sizes
