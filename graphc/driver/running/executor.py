"""Checks a call's feeds, and runs its plan on the machine that holds a program's variables."""

from __future__ import annotations

import copy
import dataclasses
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from graphc.driver.compiling.capacity import check_available
from graphc.driver.compiling.compiler import Compiler, check_budget
from graphc.driver.compiling.plans import Plans, StagedSelection
from graphc.driver.compiling.proving import proven, proven_at
from graphc.driver.compiling.selection import Selection
from graphc.driver.compiling.stages import operand_names
from graphc.driver.feeds import ARRAYS, FeedChecks, check_types, sizes_of
from graphc.driver.running.communicator import Communicator, Feeds
from graphc.ir import Array, Graph, Lazy, Node, Sizes
from graphc.ir.keys import PRINT
from graphc.ops.checks import WriteGate
from graphc.plan import Plan, Report
from graphc.runtime.checks import RefusedDataError
from graphc.runtime.cuda.calls import UntriedSizeError
from graphc.runtime.device import Slot
from graphc.runtime.host import compiling
from graphc.runtime.islands import IslandSession
from graphc.runtime.machine import Machine, Meanwhile
from graphc.runtime.settings import Settings
from graphc.support.errors import GraphcError
from graphc.support.signals import held, released
from graphc.targets.cuda.target import require_deterministic


@dataclasses.dataclass(slots=True)
class CheckedRun:
    """Holds a loaded plan and its feeds. All that could be refused without changing a variable has been checked."""

    selection: Selection
    feeds: Feeds
    earlier: Feeds | None = None  # the values of earlier stages
    outputs: Mapping[str, str] | None = None  # after stages, the name of each output's value


class _Choice(NamedTuple):
    """Holds the plan and the checks that were chosen for some feeds, which serve all feeds of the same shapes and
    types.
    """

    types: object
    selection: Selection | StagedSelection
    checks: FeedChecks


class Executor:
    """Runs a program's plans on one machine. Whoever uses it must hold `lock`.

    It keeps the plan and the `FeedChecks` of the last feeds, so a call with the same shapes and element types only
    checks the values of indices, copies and runs. On CUDA, stock kernels first replace any that fail the trial.
    """

    def __init__(
        self,
        plans: Plans,
        settings: Settings,
        communicator: Communicator,
        half_updated: str,
        new_machine: Callable[[], Machine] | None = None,
        variables: Mapping[str, Slot] | None = None,
    ) -> None:
        """Load the first plan.

        `half_updated` tells the user what to do after a call that was cut short, and `variables` holds the slots of
        variables that exist already. `new_machine` makes the machine for a graph without stages, by default a plain
        `Machine`.
        """
        self._held: Mapping[str, Slot] = {}
        self._new_machine = new_machine or functools.partial(Machine, settings)
        self.settings, self.communicator, self._half_updated = settings, communicator, half_updated
        self.lock = threading.RLock()
        self.is_whole = True
        self.updates = 0  # how often it has written its variables
        self._defaults: Feeds = {}
        self._replaced: WeakKeyDictionary[Plan, Plan] = WeakKeyDictionary()  # successors, after a failed trial
        _executors.add(self)
        self.start(plans, variables)

    @compiling()
    def start(self, plans: Plans, variables: Mapping[str, Slot] | None = None) -> None:
        """Load the first plan on a new machine, which takes over the present variables and `variables`.

        A failure changes nothing.
        """
        first, islands, kept = None, {}, {**self._held, **(variables or {})}
        with self.communicator.together():
            if stages := plans.stages():
                graph, machine = stages.graph, Machine(self.settings, len(stages.stages))
                machine.variables |= kept
                machine.hold_variables(graph)
                islands = {each.island: machine.island(each.island, graph) for each in stages.stages if each.island}
            else:
                first, machine = plans.plan(), self._new_machine()
                graph = first.graph
                machine.variables |= kept
                machine.load(first := self._runnable(machine, plans, first))
        if first:
            self.communicator.check_messages(first)
        with held():
            self.plans, self.graph, self.machine, self._first = plans, graph, machine, first
            self._held = machine.variables
            replaced = first if first in list(self._replaced.values()) else None
            self.report = functools.cache(functools.partial(Report.of, replaced) if replaced else plans.report)
            self._islands: WeakKeyDictionary[Node, IslandSession] = WeakKeyDictionary(islands)
            self._last: _Choice | None = None
            # The GPU on which feeds may lie already. Ranks and stages cut theirs up or pass them on as NumPy's arrays.
            takes_them = first and not self.settings.device.is_host and self.communicator.ranks == 1
            self.feeding_gpu = self.settings.device if takes_them else None

    def prepare(
        self, plans: Plans, feeds: Feeds, sharded: bool, adapt: Callable[[Plans, Feeds], Feeds] | None = None
    ) -> CheckedRun:
        """Check the feeds, load the plan for their sizes, and return both for `run`.

        `plans` may be another source than the program's own, if its plans read the same variables. With `sharded`, each
        rank passes only its own rows. `adapt` returns the feeds in the shapes by which the plan is chosen, and is
        called only when their shapes or types change. Of a graph in stages, all stages but the last run here.
        """
        communicator = self.communicator
        feeds, rows = communicator.begin_call("run" if plans is self.plans else "evaluate", plans, feeds, sharded)
        with communicator.together():
            self.require_whole()
            types: list[object] = [plans, rows]
            for name, x in feeds.items():
                types.append((name, x.shape, x.dtype) if type(x) in ARRAYS else name)
            if self._last is None or self._last.types != types:
                with released():
                    selection = self._select(plans, adapt(plans, feeds) if adapt else feeds, rows)
                    self._last = _Choice(types, selection, self._checks_for(selection, feeds))
            _, selection, checks = self._last
            if isinstance(selection, StagedSelection):
                return self._run_early_stages(plans, selection, checks.apply(feeds))
            is_new = selection.plan not in self.machine.loaded
            checked = self._load(plans, selection, checks.apply(feeds))
        if communicator.on_any_rank(is_new):
            communicator.check_messages(checked.selection.plan)
        return checked

    def _select(self, plans: Plans, feeds: Feeds, rows: tuple[int, ...]) -> Selection | StagedSelection:
        """Select the plan or the stages for the feeds' sizes, and check the feeds' names and shapes."""
        selection = plans.select(sizes_of(feeds, plans.inputs, plans.takes_empty_inputs, plans.size_note), rows)
        check_types(feeds, selection.inputs, plans.size_note)
        if isinstance(selection, Selection):
            if selection.sizes and self._last is None and self._first:  # the first sizes were not the ones that run
                self.machine.unload(self._first)
            return dataclasses.replace(selection, plan=self._runnable(self.machine, plans, selection.plan))
        return selection

    def _checks_for(self, selection: Selection | StagedSelection, feeds: Feeds) -> FeedChecks:
        defaults = selection.defaults if isinstance(selection, Selection) else selection.stages.graph.weights
        absent = [name for name in selection.inputs if name not in feeds]
        self._defaults |= {name: defaults[name].load() for name in absent if name not in self._defaults}
        return FeedChecks(selection.inputs, feeds, {name: self._defaults[name] for name in absent})

    def _runnable(self, machine: Machine, plans: Plans, plan: Plan, sizes: Sizes | None = None) -> Plan:
        """Return the plan, with stock kernels for any that fail the trial. Refuse a plan that cannot run here.

        With `sizes`, a plan for a range is tried again at those sizes.
        """
        plan = self._successor(plan)
        if plan in machine.loaded and not sizes:
            return plan
        compiler = plans if isinstance(plans, Compiler) else None
        pipeline, budget = (compiler.options.pipeline(), compiler.options.budget_bytes) if compiler else (None, None)
        for_advice = None if plans.stages() else compiler
        with released():  # the trial may take minutes
            _check_plan(machine, for_advice, plan)
            given = self.settings, pipeline, budget
            runnable = proven_at(plan, sizes, *given) if sizes else proven(plan, *given)
        if runnable is not plan:
            check_budget(runnable, budget, {})
            _check_plan(machine, for_advice, runnable)
            machine.unload(plan)
            self._replaced[plan], self._last = runnable, None
        return runnable

    def _successor(self, plan: Plan) -> Plan:
        """Return the latest plan that replaced this plan after a trial, or else the plan itself."""
        return self._successor(self._replaced[plan]) if plan in self._replaced else plan

    def _load(self, plans: Plans, selection: Selection, arrays: Feeds) -> CheckedRun:
        """Load the plan, and check the indices that follow from these arrays, which have the inputs' types.

        On several ranks, each entry of `arrays` is replaced by this rank's part. The plans that the selection replaces
        are unloaded.
        """
        for name, box in selection.boxes.items():  # this rank's part of each input
            if name in arrays and arrays[name].ndim:
                arrays[name] = arrays[name][box]
        try:
            loaded = self.machine.load(selection.plan, selection.sizes)
        except UntriedSizeError:
            plan = self._runnable(self.machine, plans, selection.plan, selection.sizes)
            selection = dataclasses.replace(selection, plan=plan)
            loaded = self.machine.load(selection.plan, selection.sizes)
        loaded.checks.check_feeds(arrays, self.machine.variables)
        for replaced in selection.replaces:  # only now, so that the new plan could take over their sessions
            self.machine.unload(self._successor(replaced))
        return CheckedRun(selection, arrays)

    def _run_early_stages(self, plans: Plans, selection: StagedSelection, values: Feeds) -> CheckedRun:
        """Run all stages but the last, which write no variable, and return the run of the last."""
        stages, sizes = selection.stages, dict(selection.sizes)
        for index, stage in enumerate(stages.stages):
            chosen = stage.select(sizes, [name for name in stages.graph.finders if sizes.get(name) == 1])
            chosen = dataclasses.replace(chosen, plan=self._runnable(self.machine, plans, chosen.plan))
            feeds = {name: values[name] for name in chosen.inputs if name in values}
            checked = self._load(plans, chosen, self._checks_for(chosen, feeds).apply(feeds))
            if not stage.island:
                break
            values |= self.run(checked)
            if stage.island not in self._islands:
                self._islands[stage.island] = self.machine.island(stage.island, stages.graph)
            results = self._islands[stage.island].run([values[name] for name in operand_names(stage.island)])
            stages.learn_sizes(stage.island, results, sizes)
            values |= zip(stage.results, results, strict=True)
            values = {name: value for name, value in values.items() if stages.last_reader.get(name, 0) > index}
        return dataclasses.replace(checked, earlier=values, outputs=stages.outputs)

    def run(self, checked: CheckedRun, meanwhile: Meanwhile | None = None) -> dict[str, Array]:
        """Run the plan, and return its outputs.

        `meanwhile` is called while the kernels run. A plan that writes variables does so inside `updating`.
        """
        graph = checked.selection.plan.graph
        if not graph.updates:
            return self._outputs(checked, meanwhile)
        with self.updating(graph):
            return self._outputs(checked, meanwhile)

    def _outputs(self, checked: CheckedRun, meanwhile: Meanwhile | None) -> dict[str, Array]:
        plan, sizes = checked.selection.plan, checked.selection.sizes
        if self.machine.checks_after_a_run(plan):
            with self.communicator.together():  # such a check may fail on one rank alone
                results = self.machine.run(plan, checked.feeds, sizes, meanwhile)
        else:
            results = self.machine.run(plan, checked.feeds, sizes, meanwhile)
        if checked.outputs is None:
            return results
        values = (checked.earlier or {}) | results
        # Each is copied, so that no output shares its memory with a feed or another output.
        return {name: copy.deepcopy(values[value]) for name, value in checked.outputs.items()}

    def printing(self, results: dict[str, Array]) -> dict[str, Array]:
        """Print the results that the model only prints, remove them from `results`, and return it.

        Only rank 0 prints, to stderr.
        """
        for name in tuple(results):
            if name.startswith(PRINT):
                text = np.array2string(results.pop(name), precision=5, threshold=64)
                if self.communicator.rank == 0:
                    print(f"{name.partition(' ')[2]} {text}", file=sys.stderr)
        return results

    @contextmanager
    def updating(self, graph: Graph | None = None) -> Iterator[None]:
        """Let the block write variables, as a run of `graph` does, while signal handlers wait.

        After a failure the variables are unusable, unless the data was refused and the graph's write gate kept the old
        values. A block that ends without an error marks them as whole, and adds 1 to `updates`.
        """
        with held():
            self.is_whole = False
            try:
                yield
            except GraphcError as error:
                self.is_whole = isinstance(error, RefusedDataError) and bool(graph and graph.has(WriteGate))
                error.notes += [] if self.is_whole else [self._half_updated]
                raise
            self.is_whole = True
            self.updates += 1

    def require_whole(self) -> None:
        """Raise if an earlier call was cut short while it wrote the variables."""
        if not self.is_whole:
            raise GraphcError(f"an earlier call was cut short, so {self._half_updated}")

    def variables(self) -> dict[str, Lazy]:
        """Return each variable as lazy data, which reads the variable's value at the time when it is loaded."""
        slots = self.machine.variables
        return {key: self.communicator.read_variable(key, slots[key]) for key in sorted(slots)}


def _check_plan(machine: Machine, compiler: Compiler | None, plan: Plan) -> None:
    """Refuse a plan that does not fit the free memory, or that cannot be deterministic on CUDA when it must be."""
    if machine.settings.deterministic and not machine.settings.device.is_host:
        require_deterministic(plan.kernels)
    check_available(plan, machine.settings.device, machine.held_bytes(), compiler)


_executors: WeakSet[Executor] = WeakSet()


def _unlock_all() -> None:
    """Give each executor a new lock in a forked child.

    A thread that was inside a call does not exist there, and would hold the old lock for ever.
    """
    for executor in _executors:
        executor.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_all)
