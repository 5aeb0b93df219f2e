"""`gc.compile`, `gc.export` and `gc.open`."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import overload

from graphc.backend.target import Target
from graphc.backend.tuned import Tuned, read_if_tuned, write_tuned
from graphc.driver.capacity import max_batch_of
from graphc.driver.compiler import Compiler, Options, inference_compiler
from graphc.driver.loading import load
from graphc.driver.parallel import Parallel
from graphc.driver.parallel_program import compile_on_ranks
from graphc.driver.program import Program
from graphc.driver.step import Step
from graphc.driver.train import Train, training_compiler
from graphc.errors import GraphcError
from graphc.files import PathLike
from graphc.frontend.model import Model
from graphc.ir import Lazy, TensorType, require
from graphc.ir.attributes import coerce
from graphc.ir.keys import RESERVED
from graphc.passes.pipelines import left_out
from graphc.plan import Plan
from graphc.runtime.devices import choose_device, cpu_block, share_of_host
from graphc.runtime.sessions import Settings
from graphc.runtime.world import world


def options_for(model: Model, target: str, disabled: Collection[str], budget: int | str | None) -> Options:
    require(isinstance(model, Model), f"expected a model from gc.load, not {model!r:.60}")
    return Options(Target(target, cpu_block() if target == "cpu" else 0), disabled, budget)


def compiler_for(
    model: Model,
    target: str,
    disabled: Collection[str] = (),
    budget: int | str | None = None,
    train: Train | None = None,
) -> Compiler:
    options = options_for(model, target, disabled, budget)
    return inference_compiler(model, options) if train is None else training_compiler(model, train, options)


def settings_for(device: str, threads: int | None, tf32: bool = False, cuda_graph: bool = False) -> Settings:
    require(threads is None or 1 <= coerce(threads, int, "threads") <= 4096, f"cannot run on {threads} threads")
    return Settings(choose_device(device), threads, tf32, cuda_graph)


@overload
def compile(
    model: Model, device: str = ..., threads: int | None = ..., inplace: bool = ..., reuse: bool = ...,
    memory_budget: int | str | None = ..., *, train: Train, parallel: Parallel | None = ...,
    target: str | None = ..., disable: Collection[str] = ..., tf32: bool = ..., cuda_graph: bool = ...,
) -> Step: ...  # fmt: skip
@overload
def compile(
    model: Model, device: str = ..., threads: int | None = ..., inplace: bool = ..., reuse: bool = ...,
    memory_budget: int | str | None = ..., *, train: None = ..., parallel: Parallel | None = ...,
    target: str | None = ..., disable: Collection[str] = ..., tf32: bool = ..., cuda_graph: bool = ...,
) -> Program: ...  # fmt: skip
def compile(
    model: Model,
    device: str = "auto",
    threads: int | None = None,
    inplace: bool = True,
    reuse: bool = True,
    memory_budget: int | str | None = None,
    *,
    train: Train | None = None,
    parallel: Parallel | None = None,
    target: str | None = None,
    disable: Collection[str] = (),
    tf32: bool = False,
    cuda_graph: bool = False,
) -> Program:
    """Plan the model for a device and load it there. With `train`, each run is one training step.

    `target` is the lowering, by default the device's own. `disable` names passes to leave out.
    `tf32` and `cuda_graph` apply on CUDA only. With `parallel`, every rank of an MPI run must make this call.
    """
    require(
        isinstance(parallel, Parallel | None),
        f"expected gc.DataParallel(), gc.SemiAuto() or gc.Auto(), not {parallel!r:.60}",
    )
    ranks = world() if parallel else None
    if ranks and ranks.size > 1:
        require(not cuda_graph, "a CUDA graph cannot hold the messages between ranks")
        device, threads = share_of_host(ranks, device, threads, cpu_only=target in ("cpu", "portable"))
    settings = settings_for(
        "cpu" if target in ("cpu", "portable") and device == "auto" else device, threads, tf32, cuda_graph
    )
    require(target in (None, "cuda") or settings.device.kind == "cpu", f"the {target} target cannot run on CUDA")
    disabled = left_out([disable] if isinstance(disable, str) else disable or (), inplace, reuse)
    if parallel and ranks and ranks.size > 1:
        return compile_on_ranks(
            model,
            train,
            options_for(model, target or settings.device.kind, disabled, memory_budget),
            parallel,
            settings,
        )
    compiler = compiler_for(model, target or settings.device.kind, disabled, memory_budget, train)
    return Program(compiler, settings) if train is None else Step(compiler, train, settings)


def export(model: Model, path: PathLike, train: Train | None = None, *, disable: Collection[str] = ()) -> None:
    """Write standard ONNX, for any runtime. Named dimensions stay named, except in a training step."""
    compiler_for(model, "portable", disable, train=train).write_portable(path)


def max_batch(
    model: Model,
    memory_budget: int | str,
    train: Train | None = None,
    *,
    recompute: bool = False,
    target: str | None = None,
) -> int:
    """The largest batch whose plan fits the budget, found without allocating it.

    With `recompute`, it is the largest that `compile` fits under that `memory_budget`, to within 2%.
    `target` is by default this machine's device. For cuda, a margin is left for what lies outside the plan.
    """
    compiler = compiler_for(model, target or choose_device("auto").kind, train=train)
    return max_batch_of(compiler, memory_budget, recompute)


class _TunedPlans:
    """The one plan of a tuned file."""

    def __init__(self, tuned: Tuned) -> None:
        self.tuned = tuned
        self.inputs: Mapping[str, TensorType] = {name: node.type for name, node in tuned.plan.graph.inputs.items()}
        self.size_note: str | None = f"a tuned file runs at one size; this one was made by: {tuned.rebuild}"

    def plan(self, sizes: Mapping[str, int] | None = None) -> Plan:
        return self.tuned.plan

    def weights(self) -> Mapping[str, Lazy]:
        graph = self.tuned.plan.graph
        return {
            key: data for key, data in graph.weights.items() if key not in graph.inputs and not key.startswith(RESERVED)
        }

    def write_tuned(self, path: PathLike, state: Mapping[str, Lazy] | None = None) -> None:
        write_tuned(self.tuned, state or {}, path)


def open(
    path: PathLike, device: str = "auto", threads: int | None = None, *, tf32: bool = False, cuda_graph: bool = False
) -> Program:
    """Load a file that graphc wrote. A tuned file runs by the plan in it; any other ONNX file is compiled."""
    if tuned := read_if_tuned(path):
        return open_tuned(tuned, path, device, threads, tf32, cuda_graph)
    return compile(load(path), device, threads, tf32=tf32, cuda_graph=cuda_graph)


def open_tuned(
    tuned: Tuned, path: PathLike, device: str, threads: int | None, tf32: bool, cuda_graph: bool = False
) -> Program:
    return Program(_TunedPlans(tuned), tuned_settings(tuned, path, device, threads, tf32, cuda_graph))


def tuned_settings(
    tuned: Tuned, path: PathLike, device: str, threads: int | None, tf32: bool = False, cuda_graph: bool = False
) -> Settings:
    """Refuses a device that the file is not tuned for."""
    for_cpu = tuned.target.name == "cpu"
    settings = settings_for("cpu" if for_cpu and device == "auto" else device, threads, tf32, cuda_graph)
    if for_cpu and settings.device.kind != "cpu":
        rebuild = tuned.rebuild.replace("--target cpu", "--target cuda")
        raise GraphcError(
            f"{path} is tuned for the CPU, not for {settings.device}", notes=[f"rebuild it with: {rebuild}"]
        )
    if tuned.target.block not in (0, cpu_block()):
        here = f"uses blocks of {cpu_block()}" if cpu_block() else "has no blocked kernels"
        message = f"{path} is tuned for a CPU that uses channel blocks of {tuned.target.block}, and this one {here}"
        raise GraphcError(message, notes=[f"rebuild it with: {tuned.rebuild}"])
    return settings
