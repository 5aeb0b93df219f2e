"""Defines `gc.build`, which plans a library, writes its sources and weights, and compiles them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path

from graphc.building.c_text import check_library_name
from graphc.building.library import Library
from graphc.building.output_folder import OutputFolder
from graphc.building.planning import LibraryPlanner
from graphc.building.platforms import Platform
from graphc.building.toolchain import compile_and_link, libraries_of
from graphc.driver.arguments import CompileArguments
from graphc.driver.compiling.options import Precision
from graphc.driver.compiling.train import Train
from graphc.driver.ranks.modes import Parallel
from graphc.frontend.model import Model
from graphc.ir import ceil_div
from graphc.runtime.host import compiling
from graphc.support.errors import GraphcError, require
from graphc.support.files import PathLike, as_path
from graphc.support.signals import held
from graphc.support.units import format_bytes, parse_bytes

BUDGET_ATTEMPTS = 3


def build(
    model: Model,
    folder: PathLike,
    name: str = "net",
    train: Train | None = None,
    platform: str = "native",
    *,
    bounds: Mapping[str, int] | None = None,
    precision: Precision = "f32",
    memory_budget: int | str | None = None,
    threads: int | None = None,
    link_weights: bool = False,
    disable: Collection[str] = (),
    parallel: Parallel | None = None,
) -> None:
    """Write a model, or its training step, as a C library that needs only libc and threads.

    A build replaces the files of an earlier one only once all are made, and never replaces a file that graphc did not
    write. The first build for a platform also compiles zig's runtime, which takes a minute or two for Windows.

    The library refuses a size at which a tensor would be empty, and a bool that is neither 0 nor 1. It does not print
    what the model's `print` does.

    A step with several optimizers has `<name>_set_lr_0` and so on. `<name>_save` refuses a state that is not finite,
    and `<name>_restore` needs a checkpoint whose frozen weights are the library's.

    To compile the sources yourself under `link_weights`, pass their folder with `-I`. Leave out `<name>.system.c` if
    the program opens the library only with `<name>_open_in`.

    Args:
        model: A model with no opaque nodes.
        folder: It gets `<name>.h`, `lib<name>.a`, a shared library, `<name>.weights` and the C sources.
        name: The start of the name of each file and function. It must be a C identifier.
        train: Makes each run one training step.
        platform: "native" for this machine, or zig's triple, such as "aarch64-linux-gnu".
        bounds: The largest size of each dimension that is to stay open. The others keep their sizes from the model's
            `dims`, or else take the smallest that the model allows.
        precision: As in `gc.compile`.
        memory_budget: The limit for the header's `TOTAL_BYTES`.
        threads: The threads that a budget leaves room for, by default this machine's.
        link_weights: Put the weights into the libraries too, so that a program needs no file.
        disable: As in `gc.compile`.
        parallel: It is refused, since a library runs in one process.

    Example:
        ```python
        gc.build(model, "out", bounds={"N": 8})
        ```
    """
    check_library_name(name)
    require(isinstance(bounds, Mapping | None), f"bounds maps names of dimensions to sizes, not {bounds!r:.60}")
    arguments = CompileArguments(train=train, precision=precision, threads=threads, disable=disable, parallel=parallel)
    system, budget = Platform.named(platform), None if memory_budget is None else parse_bytes(memory_budget)
    libraries = libraries_of(name, system)
    output = OutputFolder(as_path(folder), name, libraries)
    with compiling():
        planner = LibraryPlanner(model, arguments, system, bounds or {})
        with output.staging() as staged:
            texts = _fitting_library(name, planner, staged, budget, link_weights).texts()
            for file, text in texts.items():
                (staged / file).write_text(text, "utf-8")
            compile_and_link(name, system, staged, (file for file in texts if file.endswith(".c")))
            with held():
                output.take(staged, [*texts, f"{name}.weights", *libraries])


def _fitting_library(
    name: str, planner: LibraryPlanner, folder: Path, budget: int | None, links_weights: bool
) -> Library:
    """Plan the library within the memory budget, and write its weights into the folder.

    The library's tables count against the budget, but their size is known only from a plan. So if the total is over,
    the plans are made again with that much less, a few times at most. A library that is then still over the budget is
    an error.
    """
    if budget is None:
        return Library(name, planner, folder, None, links_weights)
    for_plans = budget
    for _ in range(BUDGET_ATTEMPTS):
        library = Library(name, planner, folder, for_plans, links_weights)
        if (needed := library.total_bytes) <= budget:
            return library
        for_plans = max(0, min(for_plans, library.planned_bytes) - (needed - budget))
    raise GraphcError(
        f"the library needs {format_bytes(needed)} ({needed} bytes), over the budget of {format_bytes(budget)}",
        notes=[f"{ceil_div(needed, 2**20)}MiB will do"],
    )
