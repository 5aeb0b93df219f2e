"""Plans a model for each CPU of a library, and refuses what only onnxruntime or MPI could run."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from graphc.building.platforms import Platform
from graphc.building.sizes import LibrarySizes
from graphc.driver.api import planner
from graphc.driver.arguments import CompileArguments
from graphc.driver.compiling.compiler import Compiler
from graphc.driver.compiling.options import Options
from graphc.frontend.model import Model, definition_of, with_dims
from graphc.ir import ForeignType, Node, Sizes
from graphc.ir.attributes import coerce
from graphc.ir.hardware import Hardware
from graphc.ir.target import Target
from graphc.ops.opaque import Opaque
from graphc.plan import Plan
from graphc.runtime.host import usable_cores
from graphc.support.errors import GraphcError, listing, require, unknown
from graphc.targets.cpu.target import generating_cpu

MOST_LISTED = 20  # nodes in an error
MOST_THREADS = 256


class LibraryPlanner:
    """Plans a model once for each CPU that a library supports, with compilers that differ only in their targets."""

    def __init__(self, model: Model, arguments: CompileArguments, platform: Platform, bounds: Sizes) -> None:
        self.train, self._threads = arguments.train, arguments.threads or min(usable_cores(), MOST_THREADS)
        require(1 <= coerce(self._threads, int, "threads") <= MOST_THREADS, f"cannot run on {self._threads} threads")
        for name, bound in bounds.items():
            require(coerce(bound, int, f"the bound of {name}") >= 1, f"the bound of {name} must be at least 1")
        model = with_dims(model, {**definition_of(model).dims, **bounds}) if bounds else model
        options = Options(self._target(platform.cpus[0]), arguments.disable, precision=arguments.precision)
        self.compiler = planner(model, dataclasses.replace(arguments, parallel=None), options)
        _refuse_what_needs_a_runtime(self.compiler, has_ranks=arguments.parallel is not None)
        self.sizes = _sizes_of(self.compiler, bounds)
        targets = map(self._target, platform.cpus_for(self.compiler.graph, arguments.precision))
        self._compilers = [
            self.compiler if target is options.target else self.compiler.with_options(target=target)
            for target in targets
        ]

    def _target(self, cpu: Hardware) -> Target:
        return generating_cpu(dataclasses.replace(cpu, threads=self._threads))

    def plans(self, budget: int | None) -> list[Plan]:
        """Return a plan for each CPU: the fastest within the budget, or the smallest if none fits.

        A node for which graphc generates no kernel is an error.
        """
        return [self._plan(compiler, budget) for compiler in self._compilers]

    def _plan(self, compiler: Compiler, budget: int | None) -> Plan:
        if self.sizes.bounds:
            plan = compiler.make_range_plan(budget)
        else:
            plan = compiler.fit_plan(compiler.first_sizes, budget)
        plan = dataclasses.replace(plan, target=plan.target.with_eager_fallback())
        if stock := [node for node in plan.kernels if node not in plan.generated]:
            note = "only onnxruntime has kernels for these ops at these types; gc.compile and gc.export take them"
            raise GraphcError(f"a library cannot hold these nodes: {_described(stock)}", notes=[note])
        return plan


def _refuse_what_needs_a_runtime(compiler: Compiler, has_ranks: bool) -> None:
    """Raise an error that lists all that only onnxruntime or MPI could run: ranks, opaque nodes and foreign inputs."""
    causes = ["it runs in one process, so `parallel` cannot apply"] * has_ranks
    if messages := [node for node in compiler.graph.nodes if node.op.communicates]:
        causes.append(f"these nodes need several ranks: {_described(messages)}")
    if opaque := [node for node in compiler.graph.nodes if isinstance(node.op, Opaque)]:
        causes.append(f"only onnxruntime can compute these opaque nodes: {_described(opaque)}")
    if foreign := [f"'{name}'" for name, type in compiler.inputs.items() if isinstance(type, ForeignType)]:
        causes.append(f"these inputs are no tensors of numbers: {listing(foreign)}")
    if causes:
        note = "gc.compile runs such a model, and gc.export writes it for onnxruntime"
        raise GraphcError(f"cannot build a library: {'; '.join(causes)}", notes=[note])


def _described(nodes: Sequence[Node]) -> str:
    kinds = (node.op.label if isinstance(node.op, Opaque) else f"{node.op.name} of {node.type.dtype}" for node in nodes)
    texts = [f"{kind} at {x.origin}" if str(x.origin) else kind for kind, x in zip(kinds, nodes, strict=True)]
    return listing(texts, MOST_LISTED)


def _sizes_of(compiler: Compiler, bounds: Sizes) -> LibrarySizes:
    """Split the compiler's first sizes into those that are fixed in the C library and those that stay open.

    `bounds` has the largest size of each open dimension, which is also its first size. Refuse a bound on a dimension
    that is unknown or cannot stay open, and bounds that break a guard of the model.
    """
    sizes, traces = compiler.first_sizes, compiler.traces
    for name in bounds.keys() - sizes.keys():
        raise unknown("dimension", name, sizes)
    if numbers := [name for name in bounds if name in traces.bound]:
        note = "give it one size, with --dim or `dims`"
        raise GraphcError(f"{listing(numbers)} cannot stay open, since the model needs it as a number", notes=[note])
    for guard in traces.first.input_guards if bounds else ():
        if not guard.holds(sizes):
            error = guard.error(sizes, {})
            error.notes.append("with open sizes, a library takes only those that keep this rule; its bounds must too")
            raise error
    fixed = {name: size for name, size in sizes.items() if name not in bounds}
    return LibrarySizes(fixed, {name: size for name, size in sizes.items() if name in bounds})
