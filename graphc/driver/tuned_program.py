"""Opens a tuned file as a program that runs by the plan in the file."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping

from graphc.backend.tuned import Tuned
from graphc.driver.arguments import CompileArguments
from graphc.driver.compiling.selection import Selection
from graphc.driver.loading import Libraries, library_paths
from graphc.driver.program import Program
from graphc.driver.stored.tuned_files import save_tuned, with_stock_cuda_kernels
from graphc.ir import Lazy, Sizes, TensorType
from graphc.ir.keys import RESERVED
from graphc.plan import Plan, Report
from graphc.runtime.devices import target_on
from graphc.runtime.settings import Settings
from graphc.support.errors import GraphcError
from graphc.support.files import PathLike
from graphc.targets.cuda.library_ops import LibraryOp


class _TunedPlans:
    """Implements `Plans` with the only plan of a tuned file, which runs at one size."""

    takes_empty_inputs = False

    def __init__(self, tuned: Tuned) -> None:
        self.tuned = tuned
        self.inputs: Mapping[str, TensorType] = {name: node.type for name, node in tuned.plan.graph.inputs.items()}
        self.size_note: str | None = f"a tuned file runs at one size; this one was made by: {tuned.rebuild}"

    def plan(self) -> Plan:
        return self.tuned.plan

    def stages(self) -> None:
        return None

    def report(self) -> Report:
        return Report.of(self.tuned.plan)

    def select(self, sizes: Sizes, rows: tuple[int, ...] = ()) -> Selection:
        return Selection.of(self.tuned.plan)

    def weights(self) -> Mapping[str, Lazy]:
        graph = self.tuned.plan.graph
        return {
            key: data for key, data in graph.weights.items() if key not in graph.inputs and not key.startswith(RESERVED)
        }

    def write_tuned(self, path: PathLike, state: Mapping[str, Lazy] | None = None) -> None:
        save_tuned(self.tuned, state or {}, path, os.curdir)  # its names are relative already


def open_tuned(tuned: Tuned, path: PathLike, arguments: CompileArguments, custom_ops: Libraries = ()) -> Program:
    """Return the program for a tuned file. Of the arguments, only those that say where and how it runs count.

    `path` is only for messages.
    """
    settings = tuned_settings(tuned, path, arguments)
    if tuned.plan.generated and not tuned.plan.target.on_cpu and not target_on(settings.device, "cuda").generators:
        tuned = with_stock_cuda_kernels(tuned)
    return Program(_TunedPlans(tuned), dataclasses.replace(settings, custom_ops=library_paths(custom_ops)))


def tuned_settings(tuned: Tuned, path: PathLike, arguments: CompileArguments) -> Settings:
    """Return the settings with which a tuned file runs. A device that it is not tuned for is an error."""
    for_cpu = tuned.plan.target.name == "cpu"
    if for_cpu and arguments.device == "auto":
        arguments = dataclasses.replace(arguments, device="cpu")
    settings = arguments.settings()
    if for_cpu and not settings.device.is_host:
        rebuild = tuned.rebuild.replace("--target cpu", "--target cuda")
        raise GraphcError(
            f"{path} is tuned for the CPU, not for {settings.device}", notes=[f"rebuild it with: {rebuild}"]
        )
    for dtype in {node.type.dtype for node in tuned.plan.kernels if isinstance(node.op, LibraryOp)}:
        settings.device.require_precision(dtype.name)
    tuned.plan.check_limits()  # a stored plan is trusted no further than a new one
    return settings
