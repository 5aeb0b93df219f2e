"""This module runs one kernel or library call in memory of its own, and compares its results with its stock form's."""

from __future__ import annotations

import dataclasses
import math
import time
from typing import cast

import numpy as np

from graphc.driver.compiling.stock_forms import stock_form
from graphc.ir import Graph, Input, Lazy, Node, Value, Variable, bf16, f16, f32, f64, u8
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
TOLERANCES = {f64: 1e-9, f32: 2e-4, f16: 4e-3, bf16: 2e-2}
WITH_TF32 = 4e-3
# What rounding leaves of a result that is 0 in exact arithmetic, from operands near 1: in general, and of a long mean.
NOISE, NOISE_OF_A_MEAN = 1e-6, 1e-4
JUMPS = 1e-4  # the share of elements that may lie on the other side of a comparison with a rounded value
ROUNDS, ROUND_SECONDS = 4, 2e-4
NOT_A_NUMBER = np.full(4096, 255, np.uint8)  # these bytes are a NaN in every type of float


def node_of(subject: Graph) -> Node:
    """Return the one kernel or library call that a subject holds."""
    return maker_of(subject.roots[0])[0]


class Bench:
    """Holds one subject's made-up operands, room for its results, and the results that its stock form gives.

    Each tensor has a place of its own, and a subject with open sizes is tried at its bounds. `can_time` is false under
    `deterministic`, and where the GPU has no room, so that the tensors lie on the host.
    """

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
        """Fill the operands, run the subject's stock form, and return the slots of its results.

        `flag` is the value of each operand that is a single bool. If a result is not finite, as the root of a negative
        number is not, this is repeated once with positive operands.
        """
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
        """Return the calls that launch the subject's generated kernel on the bench's tensors."""
        self._table.resize(self._sizes)
        return self._table.calls[self.node]

    def library_addresses(self) -> tuple[list[int], int]:
        """Return a list of the addresses of a library call's operands and its result, and the address of its
        workspace.
        """
        return [slot.address for slot in (*self._operands.values(), *self._results)], self._workspace.address

    def fault(self, calls: list[nvidia.Call]) -> str:
        """Make the calls, and say how their results differ from the stock form's. Return an empty string if they agree.

        The results are first filled with NaNs, so that an element which is never written shows. Where the kernel
        compares rounded values, a share of `JUMPS` of the elements may differ.
        """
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
        """Return the time that the calls take in the fastest of several short rounds, since others may share
        the GPU.
        """
        runs = math.ceil(ROUND_SECONDS / self._run(calls))
        return min(self._run(calls * runs) for _ in range(ROUNDS)) / runs * 1e6

    def _run(self, calls: list[nvidia.Call]) -> float:
        """Make the calls, wait for the GPU, and return the seconds that this took."""
        stream, start = self._handles.stream, time.perf_counter()
        for call in calls:
            stream.launch(call)
        stream.synchronize()
        return time.perf_counter() - start

    def _tolerance(self) -> float:
        """Return the tolerance of the least precise floats that the subject works with, TF32 included."""
        inside = self.node.op.body.graph.nodes if isinstance(self.node.op, Fused) else ()
        tolerance = max(TOLERANCES.get(x.type.dtype, 0) for x in (self.node, *inside))
        takes_tf32 = self._handles.settings.tf32 and isinstance(self.node.op, LibraryOp)
        return max(tolerance, WITH_TF32 if takes_tf32 else 0)


def _for_stock_kernels(handles: Handles) -> Settings:
    """Return the settings for the stock form: the program's own, but with no TF32 and with `deterministic`.

    With `deterministic`, onnxruntime does not search for the fastest convolution, which would take long.
    """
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
    """Return the absolute error that each result may have on top of its tolerance.

    A batch norm's moments get more, since they include what rounding has left of a mean.
    """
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
