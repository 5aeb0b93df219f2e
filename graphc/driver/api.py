"""`gc.compile`, `gc.export`, `gc.max_batch` and `gc.open`."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from typing import overload

from graphc.driver.compiling.capacity import max_batch_of
from graphc.driver.compiling.compiler import Compiler, inference_compiler
from graphc.driver.compiling.options import Options, Precision
from graphc.driver.compiling.settled_training import settled
from graphc.driver.compiling.train import Train, model_for, training_compiler
from graphc.driver.loading import Libraries, load
from graphc.driver.program import Program
from graphc.driver.ranks.api import compile_on_ranks
from graphc.driver.ranks.modes import Parallel
from graphc.driver.step import Step
from graphc.driver.stored.tuned_files import load_if_tuned
from graphc.driver.tuned_program import open_tuned
from graphc.frontend.model import Model
from graphc.passes.pipelines import left_out
from graphc.runtime.device import Slot
from graphc.runtime.devices import Kernels, choose_device, settings_for, share_of_host, target_for, target_on
from graphc.runtime.settings import Settings
from graphc.runtime.world import world
from graphc.support.errors import require
from graphc.support.files import PathLike


def compiler_for(
    model: Model,
    target: str,
    disabled: Collection[str] = (),
    budget: int | str | None = None,
    train: Train | None = None,
    kernels: str = "auto",
    threads: int | None = None,
    precision: Precision = "f32",
) -> Compiler:
    _require_model(model)
    return compiler_with(
        model, train, Options(target_for(target, kernels, threads), disabled, budget, precision=precision)
    )


def compiler_with(model: Model, train: Train | None, options: Options) -> Compiler:
    train = settled(train, model)
    return inference_compiler(model, options) if train is None else training_compiler(model, train, options)


def _require_model(model: Model) -> None:
    require(isinstance(model, Model), f"expected a model from gc.load, not {model!r:.60}")


@overload
def compile(
    model: Model, device: str = ..., threads: int | None = ..., inplace: bool = ..., reuse: bool = ...,
    memory_budget: int | str | None = ..., *, train: Train, parallel: Parallel | None = ...,
    target: str | None = ..., disable: Collection[str] = ..., tf32: bool = ..., cuda_graph: bool = ...,
    kernels: Kernels = ..., precision: Precision = ..., deterministic: bool = ..., share: Program | None = ...,
) -> Step: ...  # fmt: skip
@overload
def compile(
    model: Model, device: str = ..., threads: int | None = ..., inplace: bool = ..., reuse: bool = ...,
    memory_budget: int | str | None = ..., *, train: None = ..., parallel: Parallel | None = ...,
    target: str | None = ..., disable: Collection[str] = ..., tf32: bool = ..., cuda_graph: bool = ...,
    kernels: Kernels = ..., precision: Precision = ..., deterministic: bool = ..., share: Program | None = ...,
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
    kernels: Kernels = "auto",
    precision: Precision = "f32",
    deterministic: bool = False,
    share: Program | None = None,
) -> Program:
    """Plan the model for a device and load it there. With `train`, each run is one training step.

    `target` is the lowering, by default the device's own. `disable` names passes to leave out.
    `kernels` is "generated", "stock" for onnxruntime's own, or "auto": generated ones if a C compiler works, and on
    CUDA only those that have agreed with the stock kernels in a trial on that GPU.
    `precision` is that of products and convolutions: with "bf16" or "f16", all else stays float32.
    `tf32`, `cuda_graph` and `deterministic` apply on CUDA only.
    With `parallel`, every rank of an MPI run must make this call.
    With `share`, the variables that have the same key in that program are one storage, and start from its values.
    """
    require(
        isinstance(parallel, Parallel | None),
        f"expected gc.DataParallel(), gc.SemiAuto() or gc.Auto(), not {parallel!r:.60}",
    )
    ranks, device = world() if parallel else None, str(device)
    if ranks and ranks.size > 1:
        require(not cuda_graph, "a CUDA graph cannot hold the messages between ranks")
        device, threads = share_of_host(ranks, device, threads, cpu_only=target in ("cpu", "portable"))
    settings = settings_for(
        "cpu" if target in ("cpu", "portable") and device == "auto" else device,
        threads,
        tf32,
        cuda_graph,
        deterministic,
        kernels,
    )
    settings.device.require_precision(precision)
    require(target in (None, "cuda") or settings.device.is_host, f"the {target} target cannot run on CUDA")
    disabled = left_out([disable] if isinstance(disable, str) else disable or (), inplace, reuse)
    _require_model(model)
    train = settled(train, model)
    settings = dataclasses.replace(settings, custom_ops=tuple(model._inference.builder.custom_ops))
    records = cuda_graph and settings.device.records_runs
    lowering = target_on(settings.device, target or settings.device.kind, kernels, threads)
    disabled += [name for name in settings.device.unfit_passes() if name in lowering.passes]
    options = Options(lowering, disabled, memory_budget, exact_plans_only=records, precision=precision)
    require(isinstance(share, Program | None), f"share takes a compiled program, not {share!r:.60}")
    if parallel and ranks and ranks.size > 1:
        require(share is None, "a program on several ranks cannot share its variables")
        return compile_on_ranks(model, train, options, parallel, settings)
    if share is None:
        return _program(compiler_with(model, train, options), train, settings, {})
    with (group := share._group).lock:
        options, variables = group.prepare(model := model_for(model, train), options, settings)
        program = _program(compiler_with(model, train, options), train, settings, variables)
        program._group = group
        group.add(program._executor)
        return program


def _program(compiler: Compiler, train: Train | None, settings: Settings, variables: Mapping[str, Slot]) -> Program:
    return (
        Program(compiler, settings, None, variables)
        if train is None
        else Step(compiler, train, settings, None, variables)
    )


def export(
    model: Model,
    path: PathLike,
    train: Train | None = None,
    *,
    disable: Collection[str] = (),
    opset: int | None = None,
    precision: Precision = "f32",
) -> None:
    """Write standard ONNX, for any runtime. Named dimensions stay open.

    `opset` is by default that of an ONNX source and else 18, or the lowest above it that has all of the ops.
    """
    compiler_for(model, "portable", disable, train=train, precision=precision).write_portable(path, opset)


def max_batch(
    model: Model,
    memory_budget: int | str,
    train: Train | None = None,
    *,
    recompute: bool = False,
    target: str | None = None,
    kernels: Kernels = "auto",
    precision: Precision = "f32",
) -> int:
    """The largest batch whose plan fits the budget, found without allocating it.

    With `recompute`, it is the largest that `compile` fits under that `memory_budget`, to within 2%.
    `target` is by default this machine's device. For cuda, a margin is left for what lies outside the plan.
    """
    compiler = compiler_for(
        model, target or choose_device("auto").kind, train=train, kernels=kernels, precision=precision
    )
    return max_batch_of(compiler, memory_budget, recompute)


def open(
    path: PathLike,
    device: str = "auto",
    threads: int | None = None,
    *,
    tf32: bool = False,
    cuda_graph: bool = False,
    deterministic: bool = False,
    custom_ops: Libraries = (),
) -> Program:
    """Load a file that graphc wrote. A tuned file runs by the plan in it; any other ONNX file is compiled."""
    if tuned := load_if_tuned(path, threads):
        return open_tuned(tuned, path, device, threads, tf32, cuda_graph, custom_ops, deterministic)
    model = load(path, custom_ops=custom_ops)
    return compile(model, device, threads, tf32=tf32, cuda_graph=cuda_graph, deterministic=deterministic)
