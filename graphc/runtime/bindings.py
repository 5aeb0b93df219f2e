"""Ties the inputs and outputs of a plan's sessions to their addresses."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort

from graphc.backend.segments import CALLS, Segment
from graphc.ir import Array, Constant, Node, SizeInput, Sizes, TensorType
from graphc.ir.keys import CHECK
from graphc.ops.opaque import Island
from graphc.ops.pause import Pause
from graphc.ops.shapes import Reshape
from graphc.plan.plan import Plan
from graphc.runtime.calls import Addresses, CallTable
from graphc.runtime.memory import Block, Slot
from graphc.support.signals import held

LARGE_OUTPUT = 4 << 20  # bytes


class _Name(NamedTuple):
    binding: Any
    name: str
    is_output: bool


class Bindings:
    """Addresses are fixed by the plan. A new size changes only the shapes that depend on it."""

    def __init__(
        self,
        plan: Plan,
        segments: Sequence[Segment],
        sessions: Sequence[Any],
        addresses: Addresses,
        calls: CallTable | None,
    ) -> None:
        self._graph, self._addresses, self._calls = plan.graph, addresses, calls
        self.of_sessions = [session and session.io_binding() for session in sessions]
        self.sizes: Sizes | None = None  # None until `resize` has finished
        self.inputs: dict[str, Slot] = {}
        self.outputs: dict[str, Slot] = {}
        self._between = [node for segment in segments for node in segment.then]
        self.operands: dict[Node, list[Slot]] = {}  # of the nodes between sessions
        self.results: dict[Node, dict[int, Slot]] = {}
        self._open_tensors: defaultdict[tuple[Block, int, TensorType], list[_Name]] = defaultdict(list)
        self._open_sizes: defaultdict[SizeInput, list[_Name]] = defaultdict(list)
        self._final = _final_kernels(plan)
        self._final_ports: dict[Node, tuple[_Name, TensorType]] = {}
        for segment, binding in zip(segments, self.of_sessions, strict=True):
            if calls and segment.generated:
                table = ort.OrtValue.ortvalue_from_numpy(calls.array)
                binding.bind_ortvalue_input(CALLS, table)
                binding.bind_ortvalue_output(CALLS, table)
            for port in (port for port in segment.outputs if port.node in self._final):
                self._final_ports[port.node] = _Name(binding, port.name, is_output=True), port.type
            for ports, is_output in (segment.inputs, False), (segment.outputs, True):
                for port in ports:
                    block, offset = addresses[port.node]
                    if port.type.is_static:
                        block.binder(offset, port.type)(binding, port.name, is_output)
                    else:
                        self._open_tensors[block, offset, port.type].append(_Name(binding, port.name, is_output))
            for name, sizes in segment.sizes.items():
                self._open_sizes[sizes].append(_Name(binding, name, is_output=False))

    def before_run(self) -> None:
        if self._calls:
            self._calls.before_run()

    def _slot(self, node: Node, sizes: Sizes) -> Slot:
        return Slot(*self._addresses[node], node.type.bind(sizes))

    @contextmanager
    def writing_outputs_apart(self, targets: Mapping[str, Array] | None = None) -> Iterator[dict[str, Array]]:
        """Large outputs go straight into arrays for the caller. That spares a copy, and their room in the arena.

        The arrays are new, or else the contiguous ones among `targets`.
        """
        arrays, apart = {}, []
        for node, name in self._final.items():
            slot, is_generated = self.outputs[name], self._calls and node in self._calls.result_slots
            if (
                slot.type.nbytes >= LARGE_OUTPUT
                and slot.block.device.kind == "cpu"
                and (is_generated or node in self._final_ports)
                and (targets is None or targets[name].flags.c_contiguous)
            ):
                memory = None if targets is None else targets[name].reshape(-1).view(np.uint8)
                apart.append((node, Slot(Block(slot.block.device, slot.type.nbytes, memory), 0, slot.type), slot))
                arrays[name] = apart[-1][1].view
        with held() if apart else nullcontext():  # an interrupt could leave a binding on memory that is then freed
            try:
                for node, own, _ in apart:
                    self._write_to(node, own)
                yield arrays
            finally:
                for node, _, in_arena in apart:
                    self._write_to(node, in_arena)

    def _write_to(self, node: Node, slot: Slot) -> None:
        if self._calls and node in self._calls.result_slots:
            self._calls.array[self._calls.result_slots[node]] = slot.address
        else:
            name, type = self._final_ports[node]
            slot.block.binder(slot.offset, type.bind(self.sizes or {}))(*name)

    def resize(self, sizes: Sizes) -> None:
        self.sizes = None
        if self._calls:
            self._calls.resize(sizes)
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
            operands = (x for x in node.inputs if not _holds_itself(node, x))
            self.operands[node] = [self._slot(x, sizes) for x in operands]
            results = self._graph.results_of(node)
            self.results[node] = {index: self._slot(x, sizes) for index, x in results.items()}
        self.sizes = sizes


def _holds_itself(node: Node, operand: Node) -> bool:
    """Whether a node between sessions needs no address for this operand."""
    if isinstance(node.op, Pause):
        return isinstance(operand.op, Constant)
    return isinstance(node.op, Island) and operand.is_constant


def _final_kernels(plan: Plan) -> dict[Node, str]:
    """The kernels whose result is a large output and nothing else, maybe reshaped; with that output's name."""
    graph, found = plan.graph, {}
    large = {name: node for name, node in graph.outputs.items() if graph.nbytes(node) >= LARGE_OUTPUT}
    for name, node in large.items():
        while graph.use_counts[node] == 1 and isinstance(node.op, Reshape) and not plan.runs_kernel(node):
            node = node.inputs[0]
        if graph.use_counts[node] == 1 and node not in graph.versions and not name.startswith(CHECK):
            found[node] = name
    return found
