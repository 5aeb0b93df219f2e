"""A machine that reads its caller's arrays as variables, and stops in the middle of a plan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from graphc.ir import Array, Constant, Graph, Node, Sizes, TensorType, ancestors
from graphc.ir.keys import CHECK
from graphc.ops.pause import Pause
from graphc.plan import Plan
from graphc.runtime.machine import Machine
from graphc.runtime.memory import Block, Slot
from graphc.runtime.settings import Device, Settings


class PausingMachine(Machine):
    """Between `run_to_pause` and `resume`, its arena holds all that the rest of the plan needs."""

    def __init__(
        self, settings: Settings, sessions: WeakValueDictionary[object, Any], arrays: Mapping[str, Array]
    ) -> None:
        """Machines that share their `sessions` share their threads."""
        super().__init__(settings)
        self._sessions = sessions
        self._pauses: dict[Plan, tuple[Node, set[str]]] = {}
        self.borrow(arrays)

    def borrow(self, arrays: Mapping[str, Array]) -> None:
        """They are contiguous, and no plan writes them."""
        for key, array in arrays.items():
            if key not in self.variables or self.variables[key].address != array.ctypes.data:
                block = Block(Device(), array.nbytes, array.reshape(-1).view(np.uint8))
                self.variables[key] = Slot(block, 0, TensorType.of(array))
                self._unbind_all()

    def release_arena(self) -> None:
        self.arena = None
        self._unbind_all()

    def run_to_pause(self, plan: Plan, feeds: Mapping[str, Array], sizes: Sizes) -> list[Array]:
        """Copies of the pause's operands."""
        loaded = self.load(plan, sizes)
        if plan not in self._pauses:
            self._pauses = {each: self._pauses.get(each) or _pause_of(each.graph) for each in self.loaded}
        (pause, checks), bindings = self._pauses[plan], loaded.bindings
        assert bindings
        end = next(index for index, segment in enumerate(loaded.segments, 1) if pause in segment.then)
        for name, slot in bindings.inputs.items():
            slot.write(feeds[name])
        with self._running():
            self._run_segments(loaded, bindings, slice(end))
        self._check_indices(loaded, checks.intersection(loaded.checks.after_run))
        self._rest = loaded, bindings, pause, end
        slots = iter(bindings.operands[pause])
        return [np.array(x.op.evaluate()) if isinstance(x.op, Constant) else next(slots).read() for x in pause.inputs]

    def resume(self, gradients: Sequence[Array | None], keeps: bool) -> dict[str, Array]:
        """The outputs, given one gradient for each operand of the pause. With `keeps`, it can be resumed again."""
        loaded, bindings, pause, end = self._rest
        assert self.arena and isinstance(pause.op, Pause)
        before = self.arena.owner.copy() if keeps else None
        try:
            for index, slot in bindings.results[pause].items():
                given = gradients[pause.op.wanted[index]]
                slot.write(np.zeros((), slot.type.dtype.numpy) if given is None else given)
            with self._running():
                self._run_segments(loaded, bindings, slice(end, None))
            self._check_indices(loaded, loaded.checks.after_run)
            return {name: slot.read() for name, slot in bindings.outputs.items() if not name.startswith(CHECK)}
        finally:
            if before is not None:
                self.arena.owner[...] = before


def _pause_of(graph: Graph) -> tuple[Node, set[str]]:
    """With the checks of the indices that it waits for."""
    pause = next(node for node in graph.nodes if isinstance(node.op, Pause))
    earlier = ancestors([pause])
    return pause, {name for name, x in graph.outputs.items() if name.startswith(CHECK) and x.inputs[0] in earlier}
