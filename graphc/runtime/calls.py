"""This module fills the table that tells the custom op which generated kernels to call, and with which arguments.

The table is an input of the op's ONNX node, so no model holds an address, and new sizes change only the table.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from graphc.backend.segments import ENTRY_HEAD, call_entries
from graphc.ir import Constant, Lazy, Node, Sizes
from graphc.ir.dims import bind_dim
from graphc.plan import Plan
from graphc.runtime.device import Block
from graphc.runtime.memory import upload

LEAST_SHARED_NANOSECONDS = 2000  # a kernel that is estimated to take less runs on one thread
Addresses = Mapping[Node, tuple[Block, int]]  # a block and an offset in it


def tensors_of(plan: Plan, node: Node) -> dict[int, Node]:
    """Return a generated kernel's operands and results, by their places among its arguments.

    A result that the kernel skips is left out, and its address in the table stays 0.
    """
    results = {len(node.inputs) + index: x for index, x in plan.graph.results_of(node).items()}
    has_places = len(results) == len(node.types) or plan.generated[node].skips_results
    assert has_places, "a result of a generated kernel has no place"
    return dict(enumerate(node.inputs)) | results


def is_short(plan: Plan, node: Node) -> bool:
    """Say whether a kernel ends so soon that it runs on one thread."""
    return plan.target.nanoseconds(plan.graph.at_bounds[node]) < LEAST_SHARED_NANOSECONDS


class CallTable:
    """Holds the table of calls of one plan as an array of int64: the scratch's address, then an entry for each kernel.

    An entry has a head of `ENTRY_HEAD` numbers, which each device fills in its own way. Then come the addresses of the
    kernel's operands and results, and its open sizes.
    """

    def __init__(self, plan: Plan, addresses: Addresses, scratch: Block) -> None:
        self.plan, self.scratch, self.entries = plan, scratch, call_entries(plan)
        self.array = np.zeros(1 + sum(map(len, self.entries.values())), np.int64)
        self.array[0] = scratch.address
        # Inline constants have no place in the plan, so they get a block of their own.
        constants = {x: x.op for node in plan.generated for x in node.inputs if isinstance(x.op, Constant)}
        slots = upload(scratch.device, {str(i): Lazy.of(op.evaluate()) for i, op in enumerate(constants.values())})
        self._constants = dict(zip(constants, slots.values(), strict=True))
        self.result_slots: dict[Node, int] = {}
        for node, entry in self.entries.items():
            for index, x in tensors_of(plan, node).items():
                slot = entry.start + ENTRY_HEAD + index
                if x in self._constants:
                    self.array[slot] = self._constants[x].address
                else:
                    self.array[slot] = addresses[x][0].address + addresses[x][1]
                if index >= len(node.inputs):
                    self.result_slots[x] = slot

    def resize(self, sizes: Sizes) -> None:
        """Write into the table all that depends on the open sizes. This must be called before the first run."""
        assert self.plan.generated_scratch_bytes(sizes) <= self.scratch.size, "the scratch is too small"
        for node, kernel in self.plan.generated.items():
            if kernel.sizes:
                end = self.entries[node].stop
                self.array[end - len(kernel.sizes) : end] = [bind_dim(dim, sizes) for dim in kernel.sizes]

    def before_run(self) -> None:
        """Do whatever the table needs before each run."""


class CpuCallTable(CallTable):
    """Holds the table of calls to kernels in C.

    An entry's head holds the function's address, the entry's length, the number of threads, and the floats of scratch
    that the threads share and that each has for itself.
    """

    def __init__(self, plan: Plan, functions: Mapping[str, int], addresses: Addresses, scratch: Block) -> None:
        super().__init__(plan, addresses, scratch)
        for node, entry in self.entries.items():
            self.array[entry.start : entry.start + 2] = functions[plan.generated[node].source], len(entry)
        self._short = {x for x in self.entries if is_short(plan, x)}

    def resize(self, sizes: Sizes) -> None:
        super().resize(sizes)
        for node, entry in self.entries.items():
            floats = self.plan.generated[node].scratch_floats(sizes)
            threads = 1 if node in self._short else self.plan.threads_for(*floats)
            self.array[entry.start + 2 : entry.start + ENTRY_HEAD] = threads, *floats
