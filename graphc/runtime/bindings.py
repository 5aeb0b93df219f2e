"""This module binds the inputs and outputs of a plan's sessions to their planned addresses."""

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
from graphc.ops.opaque import Island
from graphc.ops.pause import Pause
from graphc.ops.shapes import Reshape
from graphc.plan.plan import Plan
from graphc.runtime.calls import Addresses, CallTable
from graphc.runtime.cpu import HostBlock
from graphc.runtime.device import Block, Slot
from graphc.support.signals import held

LARGE_OUTPUT = 4 << 20  # bytes


class _Name(NamedTuple):
    """Names one input or output of a session's binding. Its fields are the arguments of a `Binder`."""

    binding: Any
    name: str
    is_output: bool


class BoundSegment(NamedTuple):
    """Holds a segment with its session and that session's binding. Both are None if the segment has no kernels."""

    segment: Segment
    session: Any
    binding: Any


class Bindings:
    """Binds every tensor of a plan's sessions to its address, and holds the slots of the plan's inputs and outputs.

    The plan fixes the addresses. Tensors with static shapes are bound once, and `resize` binds only those whose shapes
    depend on the open sizes. It must be called before the first run.
    """

    def __init__(
        self,
        plan: Plan,
        segments: Sequence[Segment],
        sessions: Sequence[Any],
        addresses: Addresses,
        calls: CallTable | None,
    ) -> None:
        self._graph, self._addresses, self._calls = plan.graph, addresses, calls
        self.segments = [
            BoundSegment(segment, session, session and session.io_binding())
            for segment, session in zip(segments, sessions, strict=True)
        ]
        self.sizes: Sizes | None = None  # None until `resize` has finished
        self.inputs: dict[str, Slot] = {}
        self.outputs: dict[str, Slot] = {}  # the outputs that a run returns
        self.checked: dict[str, Slot] = {}  # the outputs that only hold indices to check
        self.large_outputs: dict[str, Node] = {}  # the kernel of each output that can be written outside the arena
        self._between = [node for segment in segments for node in segment.then]
        self.operands: dict[Node, list[Slot]] = {}  # of the nodes between sessions
        self.results: dict[Node, dict[int, Slot]] = {}
        self._open_tensors: defaultdict[tuple[Block, int, TensorType], list[_Name]] = defaultdict(list)
        self._open_sizes: defaultdict[SizeInput, list[_Name]] = defaultdict(list)
        self._final = _final_kernels(plan)
        self._final_ports: dict[Node, tuple[_Name, TensorType]] = {}
        for segment, _, binding in self.segments:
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
        block, offset = self._addresses[node]
        return block.slot(offset, node.type.bind(sizes))

    @contextmanager
    def writing_outputs_apart(self, targets: Mapping[str, Array] | None = None) -> Iterator[dict[str, Array]]:
        """Have the kernels write the `large_outputs` straight into arrays for the caller, and yield those arrays by
        name.

        That spares a copy, and leaves the outputs' room in the arena untouched. The arrays are new, or else those that
        `targets` has under the outputs' names. An output whose target is not contiguous stays in the arena, and is not
        yielded. On exit the kernels write to the arena again, and the arrays keep their contents. If any array is
        yielded, signal handlers wait until then.
        """
        apart = {}
        for name in self.large_outputs:
            slot = self.outputs[name]
            if targets is None:
                apart[name] = slot.block.device.allocate(slot.type.nbytes).slot(0, slot.type)
            elif targets[name].flags.c_contiguous:
                apart[name] = HostBlock(targets[name].reshape(-1).view(np.uint8), slot.type.nbytes).slot(0, slot.type)
        with held() if apart else nullcontext():  # an interrupt could leave a binding on memory that is then freed
            try:
                for name, own in apart.items():
                    self._write_to(self.large_outputs[name], own)
                yield {name: own.view for name, own in apart.items()}
            finally:
                for name in apart:
                    self._write_to(self.large_outputs[name], self.outputs[name])

    def _can_move(self, node: Node, name: str) -> bool:
        """Say whether this kernel can write the output `name` outside the arena, and the output is large enough for
        that.
        """
        slot, is_generated = self.outputs[name], self._calls is not None and node in self._calls.result_slots
        is_bound = is_generated or node in self._final_ports
        return is_bound and slot.type.nbytes >= LARGE_OUTPUT and slot.block.device.is_host

    def _write_to(self, node: Node, slot: Slot) -> None:
        """Make a kernel write its result into this slot from now on."""
        if self._calls and node in self._calls.result_slots:
            self._calls.array[self._calls.result_slots[node]] = slot.address
        else:
            name, type = self._final_ports[node]
            slot.block.binder(slot.offset, type.bind(self.sizes or {}))(*name)

    def resize(self, sizes: Sizes) -> None:
        """Bind the open shapes and sizes for these sizes, and make the slots that a run reads and writes."""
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
        self.checked = {key: self.outputs.pop(key) for key in self._graph.checks}
        self.large_outputs = {name: node for node, name in self._final.items() if self._can_move(node, name)}
        for node in self._between:
            operands = (x for x in node.inputs if not _holds_itself(node, x))
            self.operands[node] = [self._slot(x, sizes) for x in operands]
            results = self._graph.results_of(node)
            self.results[node] = {index: self._slot(x, sizes) for index, x in results.items()}
        self.sizes = sizes


def _holds_itself(node: Node, operand: Node) -> bool:
    """Say whether a node between sessions has a constant operand built in, and so needs no slot for it."""
    if isinstance(node.op, Pause):
        return isinstance(operand.op, Constant)
    return isinstance(node.op, Island) and operand.is_constant


def _final_kernels(plan: Plan) -> dict[Node, str]:
    """Find the kernels whose result is used only as a large output, maybe reshaped. Return each with that output's
    name.
    """
    graph, found = plan.graph, {}
    large = {name: node for name, node in graph.outputs.items() if graph.nbytes(node) >= LARGE_OUTPUT}
    for name, node in large.items():
        while graph.use_counts[node] == 1 and isinstance(node.op, Reshape) and not plan.runs_kernel(node):
            node = node.inputs[0]
        if graph.use_counts[node] == 1 and node not in graph.versions and name not in graph.checks:
            found[node] = name
    return found
