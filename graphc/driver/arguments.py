"""Holds the arguments of `gc.compile` as one object, and derives a program's settings and options from them."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from graphc.driver.compiling.options import Options, Precision
from graphc.driver.compiling.train import Train
from graphc.driver.program import Program
from graphc.driver.ranks.modes import Parallel
from graphc.ir.target import Target
from graphc.passes.pipelines import left_out
from graphc.runtime.device import Device
from graphc.runtime.devices import Kernels, choose_device, settings_for, target_for, target_on
from graphc.runtime.settings import Settings
from graphc.support.errors import require


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompileArguments:
    """Holds all that a caller of `gc.compile` asks for, beside the model. That function says what each field means.

    The commands and the `torch.compile` backend make these arguments too. From them follow the `Settings`, which say
    where and how the program runs, and the `Options`, which decide its plans.
    """

    device: str = "auto"
    threads: int | None = None
    inplace: bool = True
    reuse: bool = True
    memory_budget: int | str | None = None
    train: Train | None = None
    parallel: Parallel | None = None
    target: str | None = None
    disable: Collection[str] = ()
    tf32: bool = False
    cuda_graph: bool = False
    kernels: Kernels = "auto"
    precision: Precision = "f32"
    deterministic: bool = False
    share: Program | None = None

    def __post_init__(self) -> None:
        modes = "gc.DataParallel(), gc.SemiAuto() or gc.Auto()"
        require(isinstance(self.parallel, Parallel | None), f"expected {modes}, not {self.parallel!r:.60}")
        require(isinstance(self.share, Program | None), f"share takes a compiled program, not {self.share!r:.60}")
        object.__setattr__(self, "device", str(self.device))  # so that a torch.device works
        names = [self.disable] if isinstance(self.disable, str) else self.disable or ()
        object.__setattr__(self, "disable", tuple(names))

    @property
    def is_for_the_cpu(self) -> bool:
        """Whether the requested target runs only on the CPU."""
        return self.target in ("cpu", "portable")

    def settings(self) -> Settings:
        """Choose the device, and return the settings of a program on it."""
        device = "cpu" if self.is_for_the_cpu and self.device == "auto" else self.device
        settings = settings_for(device, self.threads, self.tf32, self.cuda_graph, self.deterministic, self.kernels)
        require(
            self.target in (None, "cuda") or settings.device.is_host, f"the {self.target} target cannot run on CUDA"
        )
        return settings

    def options_on(self, device: Device) -> Options:
        """Return the options for a program that is to run on this device, without what the device cannot do."""
        device.require_precision(self.precision)
        target = target_on(device, self.target or device.kind, self.kernels, self.threads)
        unfit = [name for name in device.unfit_passes() if name in target.passes]
        return self._options(target, unfit, exact_plans_only=self.cuda_graph and device.records_runs)

    def options(self, probes: bool = True) -> Options:
        """Return the options for plans that are only written or reported, so that their device need not be here.

        Without `probes`, it takes for granted that a C compiler works, and so never calls one.
        """
        name = self.target or choose_device(self.device).kind
        return self._options(target_for(name, self.kernels, self.threads, probes), [], exact_plans_only=False)

    def _options(self, target: Target, unfit: list[str], exact_plans_only: bool) -> Options:
        disabled = left_out(self.disable, self.inplace, self.reuse) + unfit
        return Options(target, disabled, self.memory_budget, exact_plans_only, self.precision)
