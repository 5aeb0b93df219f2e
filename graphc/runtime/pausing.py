"""This module holds the machine of the `torch.compile` backend, which can stop in the middle of a plan.

A `pause` node between the forward and the backward pass ends a segment, and the run waits there until the caller has
the gradients of the outputs. The machine reads the caller's arrays in place as its variables.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, cast
from weakref import WeakValueDictionary

import numpy as np

from graphc.ir import Array, Constant, Node, Sizes, ancestors, u8
from graphc.ops.pause import Pause
from graphc.plan import Plan
from graphc.runtime import cpu
from graphc.runtime.bindings import Bindings
from graphc.runtime.cuda import device as cuda
from graphc.runtime.cuda.arrays import DeviceArray
from graphc.runtime.device import Slot
from graphc.runtime.machine import LoadedPlan, Machine
from graphc.runtime.settings import Settings

Lent = Array | DeviceArray  # a caller's array, on the host or on the machine's GPU


class _Halves(NamedTuple):
    """Says how a pause divides a plan into the part before it and the part after it."""

    pause: Node
    end: int  # the number of segments before it
    checks: set[str]  # the names of the checks whose indices are computed before it
    variables: list[str]  # the keys of the variables that are read after it


class PausingMachine(Machine):
    """Runs a plan up to its pause and the rest later, with the caller's arrays as its variables.

    Between `run_to_pause` and `resume`, the arena holds all that the rest of the plan needs.
    """

    def __init__(
        self, settings: Settings, sessions: WeakValueDictionary[object, Any], arrays: Mapping[str, Lent]
    ) -> None:
        """`arrays` are borrowed as variables. Machines that are given the same `sessions` share sessions and
        threads.
        """
        super().__init__(settings)
        self._sessions = sessions
        self._halves: dict[Plan, _Halves] = {}
        self.borrow(arrays)

    def borrow(self, arrays: Mapping[str, Lent]) -> None:
        """Read these arrays in place from now on, each as the variable of its key. Other variables stay as they are.

        They must be contiguous and on the machine's device, and no plan may write them.
        """
        for key, array in arrays.items():
            address = array.address if isinstance(array, DeviceArray) else array.ctypes.data
            if key not in self.variables or self.variables[key].address != address:
                self.variables[key] = _slot_over(array)
                self._unbind_all()

    def release_arena(self) -> None:
        """Free the arena until the next run. A paused run cannot be resumed afterwards."""
        self.arena = None
        self._unbind_all()

    def run_into(self, plan: Plan, feeds: Mapping[str, Lent], sizes: Sizes, results: Sequence[Lent]) -> None:
        """Run a plan that has no pause, and write its outputs into `results`, in their order."""
        loaded = self.load(plan, sizes)
        bindings = loaded.bindings
        assert bindings
        targets = dict(zip(bindings.outputs, results, strict=True))
        with self._running, bindings.writing_outputs_apart(cast(Mapping[str, Array], targets)) as apart:
            self._feed(bindings, feeds)
            self._run_segments(loaded, bindings)
            self._hand_over((bindings.outputs[name], y) for name, y in targets.items() if name not in apart)
        self._check_indices(loaded, loaded.checks.after_run)

    def run_to_pause(
        self, plan: Plan, feeds: Mapping[str, Lent], sizes: Sizes, results: Sequence[Lent]
    ) -> Sequence[str]:
        """Run a plan up to its pause, and write the pause's operands into `results`.

        Return the keys of the variables that the rest of the plan reads.
        """
        loaded = self.load(plan, sizes)
        bindings = loaded.bindings
        assert bindings
        if plan not in self._halves:
            self._halves = {each: self._halves.get(each) or _halves_of(each, self.loaded[each]) for each in self.loaded}
        halves = self._halves[plan]
        slots = iter(bindings.operands[halves.pause])
        values = [x.op.evaluate() if isinstance(x.op, Constant) else next(slots) for x in halves.pause.inputs]
        with self._running:
            self._feed(bindings, feeds)
            self._run_segments(loaded, bindings, slice(halves.end))
            self._hand_over(zip(values, results, strict=True))
        self._check_indices(loaded, halves.checks.intersection(loaded.checks.after_run))
        self._paused = plan, sizes
        return halves.variables

    def resume(self, gradients: Sequence[Lent | None], results: Mapping[str, Lent], keeps: bool) -> None:
        """Run the rest of the paused plan, given a gradient or None for each operand of the pause.

        Each array of `results` gets the output of its name, or zeros if the plan has no such output. With `keeps`, the
        arena is restored afterwards, so that the run can be resumed again.
        """
        loaded, halves = self.load(*self._paused), self._halves[self._paused[0]]  # a variable may have moved
        bindings, pause = loaded.bindings, halves.pause
        assert bindings and isinstance(pause.op, Pause)
        given = [gradients[index] for index in pause.op.wanted]
        given.insert(0, np.array([dy is not None for dy in given], np.float32))
        with self._restoring_arena() if keeps else nullcontext():
            with self._running:
                for index, slot in bindings.results[pause].items():
                    self._write(slot, given[index])
                self._run_segments(loaded, bindings, slice(halves.end, None))
                self._hand_over((bindings.outputs.get(name), result) for name, result in results.items())
            self._check_indices(loaded, loaded.checks.after_run)

    @contextmanager
    def _restoring_arena(self) -> Iterator[None]:
        """Copy the whole arena aside, and put its contents back when the block ends."""
        assert self.arena
        type = u8[self.arena.size]
        arena, before = self.arena.slot(0, type), self.arena.device.allocate(self.arena.size).slot(0, type)
        with self._running:
            self.queue.copy(before, arena)
        try:
            yield
        finally:
            with self._running:
                self.queue.copy(arena, before)

    def _feed(self, bindings: Bindings, feeds: Mapping[str, Lent]) -> None:
        for name, slot in bindings.inputs.items():
            self._write(slot, feeds[name])

    def _write(self, slot: Slot, value: Slot | Lent | None) -> None:
        """Queue the copy of a value into a slot, or of zeros for None."""
        if value is None:
            self.queue.clear(slot)
        elif isinstance(value, Slot | DeviceArray):
            assert value.type == slot.type, f"it has {value.type} for {slot.type}"
            self.queue.copy(slot, value if isinstance(value, Slot) else _slot_over(value))
        else:
            self.queue.send(slot, value)

    def _hand_over(self, pairs: Iterable[tuple[Slot | Array | None, Lent]]) -> None:
        """Queue the copy of each value, or of zeros for None, into the caller's array."""
        for value, result in pairs:
            if isinstance(result, DeviceArray):
                self._write(_slot_over(result), value)
            elif isinstance(value, Slot):
                self.queue.receive_into(result, value)
            else:
                result[...] = 0 if value is None else value


def _slot_over(array: Lent) -> Slot:
    return cuda.slot_over(array) if isinstance(array, DeviceArray) else cpu.slot_over(array)


def _halves_of(plan: Plan, loaded: LoadedPlan) -> _Halves:
    """Find a plan's pause, the checks that can be made there, and the variables that are read after it."""
    graph = plan.graph
    pause = next(node for node in graph.nodes if isinstance(node.op, Pause))
    end = next(index for index, segment in enumerate(loaded.segments, 1) if pause in segment.then)
    earlier = ancestors([pause])
    checks = {name for name, x in graph.checks.items() if x.inputs[0] in earlier}
    later = plan.kernels[plan.kernels.index(pause) + 1 :]
    reads = [*(x for node in later for x in node.inputs), *graph.outputs.values()]
    homes = (plan.address(x)[0] for x in reads if x in plan.places)
    return _Halves(pause, end, checks, sorted({key for key in homes if key is not None}))
