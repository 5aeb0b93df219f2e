"""A machine that reads its caller's arrays as variables, and stops in the middle of a plan."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, cast
from weakref import WeakValueDictionary

import numpy as np

from graphc.ir import Array, Constant, Node, Sizes, TensorType, ancestors
from graphc.ir.keys import CHECK
from graphc.ops.pause import Pause
from graphc.plan import Plan
from graphc.runtime.bindings import Bindings
from graphc.runtime.cuda import nvidia
from graphc.runtime.cuda.arrays import DeviceArray, binding_session
from graphc.runtime.machine import Machine, _Loaded
from graphc.runtime.memory import Block, Slot
from graphc.runtime.settings import Device, Settings

Lent = Array | DeviceArray  # a caller's array, on the host or on the machine's GPU


class _Halves(NamedTuple):
    """How a pause divides a plan."""

    pause: Node
    end: int  # the number of segments before it
    checks: set[str]  # of the indices that it waits for
    variables: list[str]  # the keys of those that are read after it


class PausingMachine(Machine):
    """Between `run_to_pause` and `resume`, its arena holds all that the rest of the plan needs."""

    def __init__(
        self, settings: Settings, sessions: WeakValueDictionary[object, Any], arrays: Mapping[str, Lent]
    ) -> None:
        """Machines that share their `sessions` share their threads."""
        super().__init__(settings)
        self._sessions = sessions
        self._halves: dict[Plan, _Halves] = {}
        self.borrow(arrays)

    def borrow(self, arrays: Mapping[str, Lent]) -> None:
        """Read these arrays as variables from now on. They are contiguous, on this device, and no plan writes them."""
        for key, array in arrays.items():
            address = array.address if isinstance(array, DeviceArray) else array.ctypes.data
            if key not in self.variables or self.variables[key].address != address:
                self.variables[key] = _slot_of(array)
                self._unbind_all()

    def release_arena(self) -> None:
        self.arena = None
        self._unbind_all()

    def run_into(self, plan: Plan, feeds: Mapping[str, Lent], sizes: Sizes, results: Sequence[Lent]) -> None:
        """Run a plan that has no pause, and write its outputs into these arrays."""
        loaded = self.load(plan, sizes)
        bindings = loaded.bindings
        assert bindings
        targets = dict(zip((name for name in bindings.outputs if not name.startswith(CHECK)), results, strict=True))
        with self._running(), bindings.writing_outputs_apart(cast(Mapping[str, Array], targets)) as apart:
            self._feed(bindings, feeds)
            self._run_segments(loaded, bindings)
            self._hand_over((bindings.outputs[name], y) for name, y in targets.items() if name not in apart)
        self._check_indices(loaded, loaded.checks.after_run)

    def run_to_pause(
        self, plan: Plan, feeds: Mapping[str, Lent], sizes: Sizes, results: Sequence[Lent]
    ) -> Sequence[str]:
        """Write the pause's operands into these arrays. Return the keys of the variables that the rest reads."""
        loaded = self.load(plan, sizes)
        bindings = loaded.bindings
        assert bindings
        if plan not in self._halves:
            self._halves = {each: self._halves.get(each) or _halves_of(each, self.loaded[each]) for each in self.loaded}
        halves = self._halves[plan]
        slots = iter(bindings.operands[halves.pause])
        values = [x.op.evaluate() if isinstance(x.op, Constant) else next(slots) for x in halves.pause.inputs]
        with self._running():
            self._feed(bindings, feeds)
            self._run_segments(loaded, bindings, slice(halves.end))
            self._hand_over(zip(values, results, strict=True))
        self._check_indices(loaded, halves.checks.intersection(loaded.checks.after_run))
        self._paused = plan, sizes
        return halves.variables

    def resume(self, gradients: Sequence[Lent | None], results: Mapping[str, Lent], keeps: bool) -> None:
        """Run the rest, given a gradient or None for each operand of the pause. With `keeps`, it can be resumed again.

        Each array of `results` gets the output of its name, or zeros if the plan has none.
        """
        loaded, halves = self.load(*self._paused), self._halves[self._paused[0]]  # a variable may have moved
        bindings, pause = loaded.bindings, halves.pause
        assert bindings and isinstance(pause.op, Pause)
        given = [gradients[index] for index in pause.op.wanted]
        given.insert(0, np.array([dy is not None for dy in given], np.float32))
        with self._restoring_arena() if keeps else nullcontext():
            with self._running():
                for index, slot in bindings.results[pause].items():
                    self._write(slot, given[index])
                self._run_segments(loaded, bindings, slice(halves.end, None))
                self._hand_over((bindings.outputs.get(name), result) for name, result in results.items())
            self._check_indices(loaded, loaded.checks.after_run)

    @contextmanager
    def _restoring_arena(self) -> Iterator[None]:
        arena = self.arena
        assert arena
        before = Block(arena.device, arena.size)
        self._copy_block(before, arena)
        try:
            yield
        finally:
            self._copy_block(arena, before)

    def _copy_block(self, to: Block, source: Block) -> None:
        with self._running():
            if self.stream:
                self.stream.copy(to.address, source.address, source.size)
            else:
                to.owner[: source.size] = source.owner[: source.size]

    def _feed(self, bindings: Bindings, feeds: Mapping[str, Lent]) -> None:
        for name, slot in bindings.inputs.items():
            self._write(slot, feeds[name])

    def _write(self, slot: Slot, array: Lent | None) -> None:
        """Copy an array into a slot of this device, or zeros for None. On a GPU, the copy is only queued."""
        if not (self.stream and self._transfers and slot.type.nbytes):
            slot.view[...] = 0 if array is None else array
        elif array is None:
            arguments = slot.address, 0, slot.type.nbytes, None
            self.stream.launch(nvidia.Call(self.stream.gpu.driver, "cuMemsetD8Async", arguments))
        elif isinstance(array, DeviceArray):
            assert array.type == slot.type, f"it has {array.type} for {slot.type}"
            self.stream.copy(slot.address, array.address, slot.type.nbytes)
        else:
            self._transfers.send(slot, array)

    def _hand_over(self, pairs: Iterable[tuple[Slot | Array | None, Lent]]) -> None:
        """Copy each value, or zeros for None, into the caller's array."""
        arriving = []
        for value, result in pairs:
            if isinstance(result, DeviceArray) and isinstance(value, Slot):
                assert self.stream and result.type == value.type, f"it has {value.type} for {result.type}"
                self.stream.copy(result.address, value.address, value.type.nbytes)
            elif isinstance(result, DeviceArray):
                self._write(_slot_of(result), cast("Array | None", value))
            elif isinstance(value, Slot):
                arriving.append((result, self._transfers.receive(value) if self._transfers else value.view))
            else:
                result[...] = 0 if value is None else value
        if self._transfers and arriving:
            self._transfers.finish()
        for result, array in arriving:
            np.copyto(result, array)


class _LentBlock(Block):
    """Memory on a GPU that is the caller's."""

    def __init__(self, array: DeviceArray) -> None:
        self.device, self.size, self.address, self.owner = array.device, array.type.nbytes, array.address, array
        self.session = binding_session(array.device)


def _slot_of(array: Lent) -> Slot:
    if isinstance(array, DeviceArray):
        return Slot(_LentBlock(array), 0, array.type)
    return Slot(Block(Device(), array.nbytes, array.reshape(-1).view(np.uint8)), 0, TensorType.of(array))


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
