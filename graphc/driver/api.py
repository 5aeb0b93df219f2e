"""`gc.compile`, `gc.export`, `gc.max_batch` and `gc.open`."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, overload

from graphc.driver.arguments import CompileArguments
from graphc.driver.compiling.capacity import max_batch_of
from graphc.driver.compiling.compiler import Compiler, inference_compiler
from graphc.driver.compiling.options import Options, Precision
from graphc.driver.compiling.settled_training import settled
from graphc.driver.compiling.train import Train, model_for, training_compiler
from graphc.driver.loading import Libraries, load
from graphc.driver.program import Program, group_of, joining
from graphc.driver.ranks.api import compile_on_ranks, rank_compiler
from graphc.driver.ranks.compiler import Rank
from graphc.driver.ranks.modes import Parallel
from graphc.driver.step import Step
from graphc.driver.stored.tuned_files import load_if_tuned
from graphc.driver.tuned_program import open_tuned
from graphc.frontend.definition import ModelDefinition
from graphc.frontend.model import Model, definition_of
from graphc.runtime.device import Slot
from graphc.runtime.devices import Kernels, share_of_host
from graphc.runtime.settings import Settings
from graphc.runtime.world import world
from graphc.support.errors import require
from graphc.support.files import PathLike


def planner(model: Model, arguments: CompileArguments, options: Options | None = None, ranks: int = 1) -> Compiler:
    """Return the compiler that `compile` would use, but load nothing. With `parallel`, it is that of rank 0."""
    definition = definition_of(model)
    train, options = settled(arguments.train, definition), options or arguments.options()
    if arguments.parallel:
        return rank_compiler(definition, train, options, arguments.parallel, Rank(0, ranks))
    return _compiler(definition, train, options)


def compiler_for(model: Model, target: str, disable: Collection[str] = (), **arguments: Any) -> Compiler:
    """Return the `planner` for a target, given other arguments of `compile`."""
    return planner(model, CompileArguments(target=target, disable=disable, **arguments))


def _compiler(model: ModelDefinition, train: Train | None, options: Options) -> Compiler:
    return inference_compiler(model, options) if train is None else training_compiler(model, train, options)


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
    arguments = CompileArguments(
        device=device, threads=threads, inplace=inplace, reuse=reuse, memory_budget=memory_budget, train=train,
        parallel=parallel, target=target, disable=disable, tf32=tf32, cuda_graph=cuda_graph, kernels=kernels,
        precision=precision, deterministic=deterministic, share=share,
    )  # fmt: skip
    return _compile(definition_of(model), arguments)


def _compile(model: ModelDefinition, arguments: CompileArguments) -> Program:
    mode = arguments.parallel if arguments.parallel and world().size > 1 else None
    if mode:
        require(not arguments.cuda_graph, "a CUDA graph cannot hold the messages between ranks")
        require(arguments.share is None, "a program on several ranks cannot share its variables")
        device, threads = share_of_host(world(), arguments.device, arguments.threads, arguments.is_for_the_cpu)
        arguments = dataclasses.replace(arguments, device=device, threads=threads)
    settings = dataclasses.replace(arguments.settings(), custom_ops=tuple(model.inference.builder.custom_ops))
    train, options = settled(arguments.train, model), arguments.options_on(settings.device)
    if mode:
        return compile_on_ranks(model, train, options, mode, settings)
    if arguments.share is None:
        return _program(model, train, options, settings, {})
    with (group := group_of(arguments.share)).lock:
        options, variables = group.prepare(model := model_for(model, train), options, settings)
        return joining(group, _program(model, train, options, settings, variables))


def _program(
    model: ModelDefinition, train: Train | None, options: Options, settings: Settings, variables: Mapping[str, Slot]
) -> Program:
    compiler = _compiler(model, train, options)
    if train is None:
        return Program(compiler, settings, None, variables)
    return Step(compiler, train, settings, None, variables)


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
    arguments = CompileArguments(train=train, target=target, kernels=kernels, precision=precision)
    return max_batch_of(planner(model, arguments), memory_budget, recompute)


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
    arguments = CompileArguments(
        device=device, threads=threads, tf32=tf32, cuda_graph=cuda_graph, deterministic=deterministic
    )
    if tuned := load_if_tuned(path, threads):
        return open_tuned(tuned, path, arguments, custom_ops)
    return _compile(definition_of(load(path, custom_ops=custom_ops)), arguments)
