"""Lays out the one block of memory that an open library writes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from graphc.backend.segments import call_entries
from graphc.building.sizes import LibrarySizes
from graphc.ir import Node, TensorType, ancestors
from graphc.ir.dims import round_up
from graphc.plan import Plan
from graphc.runtime.checks import early_checks

ALIGNMENT = 64
OWN_BYTES = 8192  # at the start, for the `Library` and the pool of library.h
WORD_BYTES, FLOAT_BYTES = 8, 4


class Span(NamedTuple):
    """Names a run of bytes in the library's memory."""

    offset: int
    bytes: int


class MemoryBytes(NamedTuple):
    """A library on `threads` threads takes `fixed + threads * for_each_thread` bytes."""

    fixed: int
    for_each_thread: int


class Layout:
    """Holds the offset of each part of the library's memory.

    In order, the parts are the library's own state, the variables, the settings, the arena, the table of calls, a
    backup of the variables that `early_writes` lists, the values of the size formulas, and the scratch. Only one of the
    plans runs, so they all share the arena and the table.
    """

    def __init__(self, plans: Sequence[Plan], settings: Mapping[str, TensorType], sizes: LibrarySizes) -> None:
        self._plans, self._sizes, self._end = plans, sizes, OWN_BYTES
        types = {key: node.type for plan in plans for key, node in plan.graph.variables.items()}
        self.variables = {key: self._take(type.nbytes) for key, type in types.items()}
        self.settings = {key: self._take(type.nbytes) for key, type in settings.items()}
        self.arena = self._take(max(plan.arena_bytes for plan in plans)).offset
        words = max(1 + sum(map(len, call_entries(plan).values())) for plan in plans)
        self.table = self._take(WORD_BYTES * words).offset
        self.backup = self._take(max(sum(span.bytes for span in self.early_writes(plan)) for plan in plans)).offset
        self.formulas = self._end

    def _take(self, size: int) -> Span:
        start, self._end = self._end, self._end + round_up(size, ALIGNMENT)
        return Span(start, size)

    def offset_of(self, plan: Plan, node: Node) -> int:
        variable, offset = plan.address(node)
        return offset + (self.arena if variable is None else self.variables[variable].offset)

    def early_writes(self, plan: Plan) -> list[Span]:
        """Return the spans of the variables that are written by the kernels that the plan's early checks need.

        Those checks look at indices before the run proper. A run backs the variables up before the checks and restores
        them afterwards, since the kernels then run again.
        """
        written = dict.fromkeys(plan.address(node)[0] for node in early_kernels(plan))
        return [self.variables[key] for key in written if key is not None]

    def scratch(self, formulas: int) -> int:
        """Return the offset of the scratch, which comes last, after the values of this many formulas."""
        return self.formulas + round_up(WORD_BYTES * formulas, ALIGNMENT)

    def bytes_with(self, formulas: int, has_budget: bool) -> MemoryBytes:
        """Return the size of the library's memory, with room for the values of this many formulas.

        A formula is a size that each run works out, and the open sizes count among them. Under a budget the size is
        fixed: it holds the scratch of as many threads as the plan allows, however many the caller starts.
        """
        highest = self._sizes.highest
        counts = {(plan, kernel.scratch_dims({})) for plan in self._plans for kernel in plan.generated.values()}
        needs = [(plan, highest(shared), highest(own)) for plan, (shared, own) in counts]
        start = self.scratch(formulas) + ALIGNMENT  # a caller's memory may start anywhere
        if has_budget:
            floats = max((shared + plan.threads_for(shared, own) * own for plan, shared, own in needs), default=0)
            return MemoryBytes(start + FLOAT_BYTES * floats, 0)
        alone = max((shared + own for _, shared, own in needs), default=0)
        further = max((own for _, _, own in needs), default=0)
        return MemoryBytes(start + FLOAT_BYTES * (alone - further), FLOAT_BYTES * further)


def early_kernels(plan: Plan) -> list[Node]:
    """Return the kernels that compute what the early checks look at, in the plan's order."""
    needed = ancestors(early_checks(plan.graph))
    return [node for node in plan.kernels if node in needed]
