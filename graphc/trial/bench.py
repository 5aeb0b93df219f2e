"""Holds one kernel or library call in memory of its own, beside the results of its stock form."""

from __future__ import annotations

import dataclasses
import math
import time
from typing import cast

import numpy as np

from graphc.driver.compiling.stock_forms import stock_form
from graphc.ir import Graph, Input, Lazy, Node, Value, Variable, bf16, f16, f32, u8
from graphc.ir.graph import maker_of
from graphc.ops.fused import Fused
from graphc.passes.memory.assign_buffers import assign_buffers
from graphc.passes.pipelines import Pipeline
from graphc.passes.rewrite import Rewriter, rewrite
from graphc.runtime.cuda import nvidia
from graphc.runtime.cuda.calls import GpuCallTable, Handles
from graphc.runtime.device import Slot
from graphc.runtime.machine import Machine
from graphc.runtime.settings import Settings
from graphc.targets.cuda.library_ops import LibraryOp
from graphc.targets.cuda.target import GENERATING_CUDA, STOCK_CUDA
from graphc.targets.fusion.channels_last import ChannelMoments
from graphc.trial.comparison import compare
from graphc.trial.operands import fill, operand_patterns
from graphc.trial.room import room_for

TRIED = GENERATING_CUDA.with_eager_fallback()  # a subject may be a single op that is not fused
# As shares of the largest result. They leave room for Winograd's and Fourier's rounding, and for long sums.
TOLERANCES = {f32: 2e-4, f16: 4e-3, bf16: 2e-2}
WITH_TF32 = 4e-3
# What rounding leaves of a result that is 0 in exact arithmetic, from operands near 1: in general, and of a long mean.
NOISE, NOISE_OF_A_MEAN = 1e-6, 1e-4
JUMPS = 1e-4  # the share of elements that may lie on the other side of a comparison with a rounded value
ROUNDS, ROUND_SECONDS = 4, 2e-4
NOT_A_NUMBER = np.full(4096, 255, np.uint8)  # in every type of float


def node_of(subject: Graph) -> Node:
    return maker_of(subject.roots[0])[0]


class Bench:
    """The memory in which one subject is tried. All of its tensors have places of their own."""

    def __init__(self, subject: Graph, handles: Handles, flag: bool = True) -> None:
        """`flag` is the value of each operand that is a single bool."""
        self.node, self._sizes, self._handles = node_of(subject), subject.bounds, handles
        self._bound, device = subject.at_bounds[self.node], handles.settings.device
        plan = assign_buffers(subject, TRIED)
        handles.gpu.load(plan.generated.values())
        block, is_pinned = room_for(plan.arena_bytes, device, handles.stream)
        scratch = device.allocate(plan.generated_scratch_bytes(self._sizes) or 1)
        self.can_time = not is_pinned and not handles.settings.deterministic
        slots = {x: block.slot(plan.address(x)[1], subject.at_bounds[x].type) for x in subject.nodes}
        self._table = GpuCallTable(plan, handles, [], {x: (block, slot.offset) for x, slot in slots.items()}, scratch)
        self._operands = {key: slots[x] for key, x in subject.inputs.items()}
        if isinstance(self.node.op, LibraryOp):
            _, self._workspace = self._operands.popitem()
        self._results = [slots[y] for y in subject.roots]
        self._expected = self._stock_results(subject.bind(self._sizes), flag)

    def _stock_results(self, subject: Graph, flag: bool) -> list[Slot]:
        """Fill the operands, and run the stock form. Where it takes a negative number's root, they are all positive."""
        pipeline, machine = Pipeline(target=STOCK_CUDA), Machine(_for_stock_kernels(self._handles))
        plan = pipeline.plan(_reading_variables(stock_form(subject)))
        machine.variables |= self._operands
        machine.arena = room_for(plan.arena_bytes, machine.settings.device, self._handles.stream).block
        for is_signed in True, False:
            patterns = operand_patterns(self._bound, is_signed, flag)
            for slot, pattern in zip(self._operands.values(), patterns, strict=False):
                fill(slot, pattern, self._handles.stream)
            self._handles.stream.synchronize()
            expected = list(machine.run_in_place(plan).values())
            if not any(compare(y, y).unknown for y in expected):
                break
        return expected

    def generated_calls(self) -> list[nvidia.Call]:
        self._table.resize(self._sizes)
        return self._table.calls[self.node]

    def library_addresses(self) -> tuple[list[int], int]:
        """Return the addresses of a library call's operands and its result, and that of its workspace."""
        return [slot.address for slot in (*self._operands.values(), *self._results)], self._workspace.address

    def fault(self, calls: list[nvidia.Call]) -> str:
        """Make the calls, and say how their results differ from the stock form's. If they agree, return no text."""
        stream = self._handles.stream
        for slot in self._results:
            fill(slot.block.slot(slot.offset, u8[slot.type.nbytes]), NOT_A_NUMBER[: slot.type.nbytes], stream)
        self._run(calls)
        for actual, expected, noise in zip(self._results, self._expected, _noises(self.node), strict=True):
            wrong, size = compare(actual, expected, self._tolerance(), noise).wrong, int(actual.type.size)
            if wrong > (JUMPS * size if _compares_rounded_values(self.node) else 0):
                return f"differed from the stock kernels in {wrong} of {size} numbers"
        return ""

    def microseconds(self, calls: list[nvidia.Call]) -> float:
        """Time the calls. The fastest of several short rounds counts, since other programs may share the GPU."""
        runs = math.ceil(ROUND_SECONDS / self._run(calls))
        return min(self._run(calls * runs) for _ in range(ROUNDS)) / runs * 1e6

    def _run(self, calls: list[nvidia.Call]) -> float:
        stream, start = self._handles.stream, time.perf_counter()
        for call in calls:
            stream.launch(call)
        stream.synchronize()
        return time.perf_counter() - start

    def _tolerance(self) -> float:
        """Return that of the narrowest floats that the subject works with."""
        inside = self.node.op.body.graph.nodes if isinstance(self.node.op, Fused) else ()
        tolerance = max(TOLERANCES.get(x.type.dtype, 0) for x in (self.node, *inside))
        takes_tf32 = self._handles.settings.tf32 and isinstance(self.node.op, LibraryOp)
        return max(tolerance, WITH_TF32 if takes_tf32 else 0)


def _for_stock_kernels(handles: Handles) -> Settings:
    """With `deterministic`, onnxruntime does not search for the fastest convolution, which would take long."""
    return dataclasses.replace(handles.settings, tf32=False, deterministic=True)


def _reading_variables(graph: Graph) -> Graph:
    """Turn the inputs into variables, which a machine reads where they lie and never overwrites."""

    def rule(r: Rewriter, node: Node) -> Value | None:
        if not isinstance(node.op, Input):
            return None
        r.nodes.pop()  # inputs are never pruned, so the old one has to go here
        r.weights[node.op.key] = Lazy(node.type, lambda: np.zeros(cast(tuple[int], node.type.shape)))
        return r.emit(Variable(node.type, node.op.key))

    return rewrite(graph, rule)


def _noises(node: Node) -> list[float]:
    """Return the noise of each result. A batch norm's moments include what rounding has left of a mean."""
    results = node.op.body.graph.roots if isinstance(node.op, Fused) else [node]
    return [NOISE_OF_A_MEAN if isinstance(maker_of(y)[0].op, ChannelMoments) else NOISE for y in results]


def _compares_rounded_values(node: Node) -> bool:
    """Say whether an op that jumps, as a ReLU's gradient does, follows one that two kernels may round differently."""
    rounded: set[Node] = set()
    for inner in node.op.body.graph.nodes if isinstance(node.op, Fused) else ():
        follows = not rounded.isdisjoint(inner.inputs)
        if follows and (inner.op.stepwise or not inner.type.dtype.is_float):
            return True
        if follows or inner.op.accumulates or inner.op.is_costly:
            rounded.add(inner)
    return False
