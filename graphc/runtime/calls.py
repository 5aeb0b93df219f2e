"""The table from which the custom op learns what to call, and with which addresses and sizes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import cast

import numpy as np

from graphc.backend.segments import ENTRY_HEAD, call_entries
from graphc.ir import Constant, Node, Result, Sizes
from graphc.ir.dims import bind_dim
from graphc.plan import Plan
from graphc.runtime.memory import Block

LEAST_SHARED_NANOSECONDS = 2000  # a shorter kernel runs on one thread


class CallTable:
    """An entry holds the function, its own length, the threads, the two sizes of the scratch, and the arguments."""

    def __init__(
        self, plan: Plan, functions: Mapping[str, int], addresses: Mapping[Node, tuple[Block, int]], scratch: Block
    ) -> None:
        self._plan, self._scratch = plan, scratch
        self._entries = call_entries(plan)
        self.array = np.zeros(1 + sum(map(len, self._entries.values())), np.int64)
        self.array[0] = scratch.address
        self._constants = {  # these have no place in the plan
            x: x.op.evaluate().copy() for node in plan.generated for x in node.inputs if isinstance(x.op, Constant)
        }
        self.result_slots: dict[Node, int] = {}
        for node, kernel in plan.generated.items():
            further = sorted(plan.graph.further_results.get(node, ()), key=lambda x: cast(Result, x.op).index)
            assert len(further) + 1 == len(node.types), "a result of a generated kernel has no place"
            is_short = plan.target.nanoseconds(plan.graph.at_bounds[node]) < LEAST_SHARED_NANOSECONDS
            at = self._entries[node].start
            self.array[at : at + 3] = (
                functions[kernel.source],
                len(self._entries[node]),
                1 if is_short else plan.target.threads,
            )
            for slot, x in enumerate((*node.inputs, node, *further), at + ENTRY_HEAD):
                if x in self._constants:
                    self.array[slot] = self._constants[x].ctypes.data
                else:
                    self.array[slot] = addresses[x][0].address + addresses[x][1]
                if x is node or x in further:
                    self.result_slots[x] = slot

    def resize(self, sizes: Sizes) -> None:
        assert self._plan.generated_scratch_bytes(sizes) <= self._scratch.size, "the scratch is too small"
        for node, kernel in self._plan.generated.items():
            at = self._entries[node].start
            self.array[at + 3 : at + ENTRY_HEAD] = kernel.scratch_floats(sizes)
            if kernel.sizes:
                start = at + ENTRY_HEAD + len(node.inputs) + len(node.types)
                self.array[start : start + len(kernel.sizes)] = [bind_dim(dim, sizes) for dim in kernel.sizes]
