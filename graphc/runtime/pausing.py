"""A machine that reads its caller's arrays as variables, and stops in the middle of a plan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from graphc.ir import Array, Constant, Node, Sizes, TensorType, ancestors
from graphc.ir.keys import CHECK
from graphc.ops.pause import Pause
from graphc.plan import Plan
from graphc.runtime.bindings import Bindings
from graphc.runtime.machine import Machine, _Loaded
from graphc.runtime.memory import Block, Slot
from graphc.runtime.settings import Device, Settings


class _Halves(NamedTuple):
    """How a pause divides a plan."""

    pause: Node
    end: int  # the number of segments before it
    checks: set[str]  # of the indices that it waits for
    variables: list[str]  # the keys of those that are read after it


class PausingMachine(Machine):
    """Between `run_to_pause` and `resume`, its arena holds all that the rest of the plan needs."""

    def __init__(
        self, settings: Settings, sessions: WeakValueDictionary[object, Any], arrays: Mapping[str, Array]
    ) -> None:
        """Machines that share their `sessions` share their threads."""
        super().__init__(settings)
        self._sessions = sessions
        self._halves: dict[Plan, _Halves] = {}
        self.borrow(arrays)

    def borrow(self, arrays: Mapping[str, Array]) -> None:
        """Read these arrays as variables from now on. They are contiguous, and no plan writes them."""
        for key, array in arrays.items():
            if key not in self.variables or self.variables[key].address != array.ctypes.data:
                block = Block(Device(), array.nbytes, array.reshape(-1).view(np.uint8))
                self.variables[key] = Slot(block, 0, TensorType.of(array))
                self._unbind_all()

    def release_arena(self) -> None:
        self.arena = None
        self._unbind_all()

    def run_into(self, plan: Plan, feeds: Mapping[str, Array], sizes: Sizes, results: Sequence[Array]) -> None:
        """Run a plan that has no pause, and write its outputs into these arrays."""
        loaded, bindings = self._fed(plan, feeds, sizes)
        targets = dict(zip((name for name in bindings.outputs if not name.startswith(CHECK)), results, strict=True))
        with self._running(), bindings.writing_outputs_apart(targets) as apart:
            self._run_segments(loaded, bindings)
        self._check_indices(loaded, loaded.checks.after_run)
        for name in targets.keys() - apart.keys():
            np.copyto(targets[name], bindings.outputs[name].view)

    def run_to_pause(
        self, plan: Plan, feeds: Mapping[str, Array], sizes: Sizes, results: Sequence[Array]
    ) -> Sequence[str]:
        """Write the pause's operands into these arrays. Return the keys of the variables that the rest reads."""
        loaded, bindings = self._fed(plan, feeds, sizes)
        if plan not in self._halves:
            self._halves = {each: self._halves.get(each) or _halves_of(each, self.loaded[each]) for each in self.loaded}
        halves = self._halves[plan]
        with self._running():
            self._run_segments(loaded, bindings, slice(halves.end))
        self._check_indices(loaded, halves.checks.intersection(loaded.checks.after_run))
        self._paused = plan, sizes
        slots = iter(bindings.operands[halves.pause])
        for x, result in zip(halves.pause.inputs, results, strict=True):
            np.copyto(result, x.op.evaluate() if isinstance(x.op, Constant) else next(slots).view)
        return halves.variables

    def resume(self, gradients: Sequence[Array | None], results: Mapping[str, Array], keeps: bool) -> None:
        """Run the rest, given a gradient or None for each operand of the pause. With `keeps`, it can be resumed again.

        Each array of `results` gets the output of its name, or zeros if the plan has none.
        """
        loaded, halves = self.load(*self._paused), self._halves[self._paused[0]]  # a variable may have moved
        bindings, pause = loaded.bindings, halves.pause
        assert self.arena and bindings and isinstance(pause.op, Pause)
        before = self.arena.owner.copy() if keeps else None
        given = [gradients[index] for index in pause.op.wanted]
        given.insert(0, np.array([dy is not None for dy in given]))
        try:
            for index, slot in bindings.results[pause].items():
                slot.view[...] = 0 if given[index] is None else given[index]
            with self._running():
                self._run_segments(loaded, bindings, slice(halves.end, None))
            self._check_indices(loaded, loaded.checks.after_run)
            for name, result in results.items():
                result[...] = bindings.outputs[name].view if name in bindings.outputs else 0
        finally:
            if before is not None:
                self.arena.owner[...] = before

    def _fed(self, plan: Plan, feeds: Mapping[str, Array], sizes: Sizes) -> tuple[_Loaded, Bindings]:
        loaded = self.load(plan, sizes)
        assert loaded.bindings
        for name, slot in loaded.bindings.inputs.items():
            slot.write(feeds[name])
        return loaded, loaded.bindings


def _halves_of(plan: Plan, loaded: _Loaded) -> _Halves:
    graph = plan.graph
    pause = next(node for node in graph.nodes if isinstance(node.op, Pause))
    end = next(index for index, segment in enumerate(loaded.segments, 1) if pause in segment.then)
    earlier = ancestors([pause])
    checks = {name for name, x in graph.outputs.items() if name.startswith(CHECK) and x.inputs[0] in earlier}
    later = plan.kernels[plan.kernels.index(pause) + 1 :]
    reads = [*(x for node in later for x in node.inputs), *graph.outputs.values()]
    homes = (plan.address(x)[0] for x in reads if x in plan.places)
    return _Halves(pause, end, checks, sorted({key for key in homes if key is not None}))
