"""A compiled program."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol, cast

from graphc.driver.capacity import check_available
from graphc.driver.compiler import Compiler
from graphc.driver.feeds import as_arrays, check_types, check_values, sizes_of
from graphc.files import PathLike
from graphc.ir import Array, Input, Lazy, TensorType
from graphc.plan import Plan, Report
from graphc.runtime.machine import Machine
from graphc.runtime.sessions import Settings


class Plans(Protocol):
    """Where a program gets its plans: the compiler, or a tuned file with its one plan."""

    inputs: Mapping[str, TensorType]
    size_note: str | None

    def plan(self, sizes: Mapping[str, int] | None = None) -> Plan: ...
    def weights(self) -> Mapping[str, Lazy]: ...
    def write_tuned(self, path: PathLike, state: Mapping[str, Lazy] | None = None) -> None: ...


class Program:
    """A model planned for a device. Threads may share it: calls take turns."""

    def __init__(self, plans: Plans, settings: Settings) -> None:
        self._plans = plans
        self._machine = Machine(settings)
        self._defaults: dict[str, Array] = {}
        self._last: tuple[object, Plan] | None = None
        self._first = plans.plan()
        self._check_memory(plans, self._first)
        self._machine.load(self._first)
        self.device = str(settings.device)
        self.report = Report.of(self._first)
        self.inputs = dict(plans.inputs)

    def __repr__(self) -> str:
        return f"<graphc.Program {self._first.graph.name} on {self.device}>"

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        """The outputs by name, as arrays that the caller owns. A new batch size is planned once."""
        with self._machine.lock:
            return self._machine.run(*self._prepare(self._plans, as_arrays(feeds)))

    def _prepare(self, plans: Plans, feeds: dict[str, Array]) -> tuple[Plan, dict[str, Array]]:
        """Feeds of the same types as the last ones need only their values checked."""
        types = (plans, [(name, x.shape, x.dtype) for name, x in feeds.items()])
        if self._last is None or self._last[0] != types:
            arrays = self._adapted(plans, feeds)
            plan = plans.plan(sizes_of(arrays, plans.inputs))
            check_types(arrays, plan.graph, plans.size_note)
            self._check_memory(plans, plan)
            self._last = types, plan
        plan = self._last[1]
        arrays = {}
        for name, node in plan.graph.inputs.items():
            assert isinstance(node.op, Input)
            if name in feeds:
                arrays[name] = check_values(name, feeds[name].reshape(cast(Any, node.type.shape)), node.op)
            else:
                if name not in self._defaults:
                    self._defaults[name] = plan.graph.weights[name].load()
                arrays[name] = self._defaults[name]
        return plan, arrays

    def _check_memory(self, plans: Plans, plan: Plan) -> None:
        if plan not in self._machine.loaded:
            compiler = plans if isinstance(plans, Compiler) else None
            check_available(plan, self._machine.settings.device, self._machine.held_bytes(), compiler)

    def _adapted(self, plans: Plans, feeds: dict[str, Array]) -> dict[str, Array]:
        """The feeds, reshaped where the program takes other shapes than the model's."""
        return feeds

    def state_dict(self) -> dict[str, Array]:
        """Today's value of each of the model's variables, in the layout that the source declared."""
        with self._machine.lock:
            live = self._machine.variables
            return {
                key: live[key].read() if key in live else data.load().copy()
                for key, data in self._plans.weights().items()
            }

    def save(self, path: PathLike) -> None:
        """Write the tuned file for the first planned size, with today's variables. `gc.open` runs it."""
        with self._machine.lock:
            self._plans.write_tuned(path, self._saved_state())

    def _saved_state(self) -> dict[str, Lazy]:
        slots = {key: self._machine.variables[key] for key in self._first.graph.variables}
        return {key: Lazy(slot.type, slot.read) for key, slot in slots.items()}
