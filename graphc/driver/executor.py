"""Checks a call's feeds, and runs its plan on the machine that holds a program's variables."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, cast
from weakref import WeakSet

from graphc.driver.capacity import check_available
from graphc.driver.communicator import Communicator, Feeds
from graphc.driver.compiler import Compiler
from graphc.driver.feeds import check_types, check_values, sizes_of
from graphc.driver.plans import Plans, Selection
from graphc.errors import GraphcError, require
from graphc.ir import Array, Lazy
from graphc.plan.plan import Plan
from graphc.runtime.machine import Machine
from graphc.runtime.sessions import Settings
from graphc.signals import deferred


class Call(NamedTuple):
    """All that could be refused without changing a variable has been checked."""

    selection: Selection
    feeds: Feeds


class Executor:
    """Whoever uses it holds `lock`."""

    def __init__(self, plans: Plans, settings: Settings, communicator: Communicator, half_updated: str) -> None:
        """`half_updated` says what to do after a call that was cut short."""
        self.settings, self.communicator, self._half_updated = settings, communicator, half_updated
        self.lock = threading.RLock()
        self.is_whole = True
        self._defaults: Feeds = {}
        _executors.add(self)
        self.start(plans)

    def start(self, plans: Plans) -> None:
        """Load the first plan on a new machine. If that fails, nothing has changed."""
        with self.communicator.together():
            first, machine = plans.plan(), Machine(self.settings)
            _check_memory(machine, plans, first)
            machine.load(first)
        self.communicator.check_messages(first)
        self.plans, self.first, self.machine = plans, first, machine
        self._last: tuple[object, Selection] | None = None

    def prepare(
        self, plans: Plans, feeds: Feeds, sharded: bool, adapt: Callable[[Feeds], Feeds] = lambda feeds: feeds
    ) -> Call:
        """`plans` may be another source, whose plans read the same variables. `adapt` may reshape the feeds."""
        communicator = self.communicator
        feeds, rows = communicator.begin_call("run" if plans is self.plans else "evaluate", plans, feeds, sharded)
        with communicator.together():
            self.require_whole()
            # Feeds of the same types as the last ones need only their values checked.
            types = (plans, rows, [(name, x.shape, x.dtype) for name, x in feeds.items()])
            if self._last is None or self._last[0] != types:
                self._last = types, self._select(plans, adapt(feeds), rows)
            selection = self._last[1]
            arrays = self._checked_values(selection, feeds)
            is_new = selection.plan not in self.machine.loaded
            self.machine.load(selection.plan, selection.sizes).checks.check_feeds(arrays)
            for replaced in selection.replaces:  # only now, so that the new plan could take over their sessions
                self.machine.unload(replaced)
        if communicator.on_any_rank(is_new):
            communicator.check_messages(selection.plan)
        return Call(selection, arrays)

    def _select(self, plans: Plans, feeds: Feeds, rows: tuple[int, ...]) -> Selection:
        selection = plans.select(sizes_of(feeds, plans.inputs), rows)
        check_types(feeds, selection.inputs, plans.size_note)
        if selection.sizes and self._last is None:  # the first sizes were not the ones that run
            self.machine.unload(self.first)
        _check_memory(self.machine, plans, selection.plan)
        return selection

    def _checked_values(self, selection: Selection, feeds: Feeds) -> Feeds:
        """This rank's part of each input."""
        arrays = {}
        for name, op in selection.inputs.items():
            if name in feeds:
                array = check_values(name, feeds[name].reshape(cast(Any, op.type.shape)), op)
            else:
                if name not in self._defaults:
                    self._defaults[name] = selection.defaults[name].load()
                array = self._defaults[name]
            arrays[name] = array[selection.boxes[name]] if name in selection.boxes and array.ndim else array
        return arrays

    def run(self, call: Call) -> dict[str, Array]:
        return self.machine.run(call.selection.plan, call.feeds, call.selection.sizes)

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Variables are written in place. Ctrl-C waits for the end; after any other stop they are unusable."""
        would_interrupt = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        with deferred(*([signal.SIGINT] if would_interrupt else [])) as interrupts:
            self.is_whole = False
            try:
                yield
            except GraphcError as error:
                error.notes.append(self._half_updated)
                raise
            self.is_whole = True
        if interrupts:
            raise KeyboardInterrupt

    def require_whole(self) -> None:
        require(self.is_whole, f"an earlier call was cut short, so {self._half_updated}")

    def variables(self) -> dict[str, Lazy]:
        """Whatever each variable holds when it is read."""
        slots = self.machine.variables
        return {key: self.communicator.read_variable(key, slots[key]) for key in sorted(slots)}


def _check_memory(machine: Machine, plans: Plans, plan: Plan) -> None:
    if plan not in machine.loaded:
        compiler = plans if isinstance(plans, Compiler) else None
        check_available(plan, machine.settings.device, machine.held_bytes(), compiler)


_executors: WeakSet[Executor] = WeakSet()


def _unlock_all() -> None:
    """A thread that was inside a call does not exist in a forked child, and would hold its lock for ever."""
    for executor in _executors:
        executor.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_all)
