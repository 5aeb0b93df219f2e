"""What `compile` and `plan` share: a compiler for the flags, and the summary of its plan."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from graphc.cli import output

if TYPE_CHECKING:
    from graphc.driver.compiling.compiler import Compiler
    from graphc.driver.compiling.options import Precision
    from graphc.driver.compiling.train import Train
    from graphc.driver.ranks.modes import Parallel
    from graphc.frontend.model import Model


def compiler_of(
    model: Model,
    target: str | None,
    disabled: list[str],
    budget: str | None,
    train: Train | None,
    mode: Parallel | None = None,
    ranks: int = 1,
    kernels: str = "auto",
    precision: Precision = "f32",
    probes: bool = True,
) -> Compiler:
    """With no target, the compiler for the device that `graphc run` would take here.

    Without `probes`, it takes for granted that a C compiler works, and so never calls one.
    """
    from graphc.driver.api import compiler_with
    from graphc.driver.compiling.options import Options
    from graphc.driver.compiling.settled_training import settled
    from graphc.driver.ranks.api import rank_compiler
    from graphc.driver.ranks.compiler import Rank
    from graphc.runtime.devices import choose_device, target_for
    from graphc.runtime.sessions import quiet

    quiet()
    target = target or choose_device("auto").kind
    options = Options(target_for(target, kernels, probes=probes), disabled, budget, precision=precision)
    if mode:
        return rank_compiler(model, settled(train, model), options, mode, Rank(0, ranks))
    return compiler_with(model, train, options)


def summary_of(compiler: Compiler) -> dict[str, Any]:
    memory = output.memory_json(compiler.report(), compiler.largest_plan())
    described = {"model": compiler.model.name, "planned_for": compiler.target.name, "dims": compiler.first_sizes}
    return described | memory | {"passes": output.passes_json(compiler.logs)}
