"""A compiled program."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NoReturn, Protocol, cast
from weakref import WeakSet

from graphc.driver.capacity import check_available
from graphc.driver.compiler import Compiler
from graphc.driver.feeds import as_arrays, check_types, check_values, sizes_of
from graphc.errors import GraphcError, require
from graphc.files import PathLike
from graphc.ir import Array, Graph, Input, Lazy, TensorType
from graphc.plan import Plan, Report
from graphc.runtime.machine import Machine
from graphc.runtime.sessions import Settings
from graphc.signals import deferred


class Plans(Protocol):
    """Where a program gets its plans: the compiler, or a tuned file with its one plan."""

    inputs: Mapping[str, TensorType]
    size_note: str | None

    def plan(self, sizes: Mapping[str, int] | None = None) -> Plan: ...
    def weights(self) -> Mapping[str, Lazy]: ...
    def write_tuned(self, path: PathLike, state: Mapping[str, Lazy] | None = None) -> None: ...


class Program:
    """A model planned for a device. Threads may share it: calls take turns."""

    rank, ranks = 0, 1
    _HALF_UPDATED = "this program's state may be half updated: compile or open it again"

    def __init__(self, plans: Plans, settings: Settings) -> None:
        self._lock = threading.RLock()
        self._is_whole = True
        _programs.add(self)
        self._start(plans, settings)

    def _start(self, plans: Plans, settings: Settings) -> None:
        self._plans = plans
        self._machine = Machine(settings)
        self._defaults: dict[str, Array] = {}
        self._last: tuple[object, Plan, Graph] | None = None
        self._first = plans.plan()
        self._check_memory(plans, self._first)
        self._machine.load(self._first)
        self.device = str(settings.device)
        self.report = Report.of(self._first)
        self.inputs = dict(plans.inputs)

    def __repr__(self) -> str:
        return f"<graphc.Program {self._first.graph.name} on {self.device}>"

    def __reduce__(self) -> NoReturn:
        raise GraphcError(
            "a compiled program cannot be pickled, copied or sent to another process: "
            "write a file with save() or gc.export, and call gc.open there"
        )

    def run(self, feeds: Mapping[str, Any], sharded: bool = False) -> dict[str, Array]:
        """The outputs by name, as arrays that the caller owns. A new batch size is planned once.

        On several ranks, each passes the whole batch, or with `sharded` its own rows.
        """
        with self._lock:
            plan, arrays = self._checked(self._plans, as_arrays(feeds), sharded)
            with self._updating() if plan.graph.updates else nullcontext():
                return self._machine.run(plan, arrays)

    def _checked(self, plans: Plans, feeds: dict[str, Array], sharded: bool) -> tuple[Plan, dict[str, Array]]:
        """A loaded plan and its feeds, after all that can be refused without changing a variable."""
        self._require_whole()
        plan, arrays = self._prepare(plans, feeds)
        self._machine.load(plan).checks.check_feeds(arrays)
        return plan, arrays

    @contextmanager
    def _updating(self) -> Iterator[None]:
        """Variables are written in place. Ctrl-C waits for the end; after any other stop they are unusable."""
        would_interrupt = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        with deferred(*([signal.SIGINT] if would_interrupt else [])) as interrupts:
            self._is_whole = False
            try:
                yield
            except GraphcError as error:
                error.notes.append(self._HALF_UPDATED)
                raise
            self._is_whole = True
        if interrupts:
            raise KeyboardInterrupt

    def _require_whole(self) -> None:
        require(self._is_whole, f"an earlier call was cut short, so {self._HALF_UPDATED}")

    def _prepare(self, plans: Plans, feeds: dict[str, Array]) -> tuple[Plan, dict[str, Array]]:
        """Feeds of the same types as the last ones need only their values checked."""
        types = (plans, [(name, x.shape, x.dtype) for name, x in feeds.items()])
        if self._last is None or self._last[0] != types:
            adapted = self._adapted(plans, feeds)
            plan, interface = self._plan(plans, adapted)
            check_types(adapted, interface, plans.size_note)
            self._check_memory(plans, plan)
            self._last = types, plan, interface
        _, plan, interface = self._last
        arrays = {}
        for name, node in interface.inputs.items():
            assert isinstance(node.op, Input)
            if name in feeds:
                arrays[name] = check_values(name, feeds[name].reshape(cast(Any, node.type.shape)), node.op)
            else:
                if name not in self._defaults:
                    self._defaults[name] = interface.weights[name].load()
                arrays[name] = self._defaults[name]
        return plan, arrays

    def _plan(self, plans: Plans, feeds: dict[str, Array]) -> tuple[Plan, Graph]:
        """The plan for these feeds, and a graph with the inputs that they must fit."""
        plan = plans.plan(sizes_of(feeds, plans.inputs))
        return plan, plan.graph

    def _agree(self, settings: Mapping[str, object]) -> None:
        """On several ranks, all must have these settings."""

    def _together(self) -> AbstractContextManager[None]:
        """On several ranks, an error inside is raised on all."""
        return nullcontext()

    def _on_any_rank(self, flag: bool) -> bool:
        return flag

    def _variable(self, key: str) -> Lazy:
        return self._machine.variables[key].contents()

    def _check_memory(self, plans: Plans, plan: Plan) -> None:
        if plan not in self._machine.loaded:
            compiler = plans if isinstance(plans, Compiler) else None
            check_available(plan, self._machine.settings.device, self._machine.held_bytes(), compiler)

    def _adapted(self, plans: Plans, feeds: dict[str, Array]) -> dict[str, Array]:
        """The feeds, reshaped where the program takes other shapes than the model's."""
        return feeds

    def state_dict(self) -> dict[str, Array]:
        """Today's value of each of the model's variables, in the layout that the source declared."""
        with self._lock:
            self._require_whole()
            live = self._machine.variables
            return {
                key: self._variable(key).load() if key in live else data.load().copy()
                for key, data in self._plans.weights().items()
            }

    def save(self, path: PathLike) -> None:
        """Write the tuned file for the first planned size, with today's variables. `gc.open` runs it."""
        with self._lock:
            self._require_whole()
            self._plans.write_tuned(path, self._saved_state())

    def _saved_state(self) -> dict[str, Lazy]:
        return {key: self._variable(key) for key in self._first.graph.variables}


_programs: WeakSet[Program] = WeakSet()


def _unlock_programs() -> None:
    """A thread that was inside a call does not exist in a forked child, and would hold its lock for ever."""
    for program in _programs:
        program._lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_programs)
