"""Makes a compiler from the flags and summarizes its plan, for both `graphc compile` and `graphc plan`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from graphc.cli import output

if TYPE_CHECKING:
    from graphc.driver.compiling.compiler import Compiler
    from graphc.frontend.model import Model


def compiler_of(model: Model, ranks: int = 1, probes: bool = True, **given: Any) -> Compiler:
    """Return the compiler for these arguments of `gc.compile`. With no target, it is for this machine's device.

    With `parallel`, it plans for the first of this many `ranks`, and starts none. Without `probes`, it takes for
    granted that a C compiler works, and so never calls one.
    """
    from graphc.driver.api import planner
    from graphc.driver.arguments import CompileArguments
    from graphc.runtime.sessions import quiet

    quiet()
    arguments = CompileArguments(**given)
    return planner(model, arguments, arguments.options(probes), ranks)


def summary_of(compiler: Compiler) -> dict[str, Any]:
    """Return the report that `--json` prints: the model, the target, the sizes, the memory and the passes."""
    memory = output.memory_json(compiler.report(), compiler.largest_plan())
    described = {"model": compiler.model.name, "planned_for": compiler.target.name, "dims": compiler.first_sizes}
    return described | memory | {"passes": output.passes_json(compiler.logs)}
