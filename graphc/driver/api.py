"""Defines `gc.compile`, `gc.export`, `gc.max_batch` and `gc.open`."""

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
    """Return the compiler that `compile` would use, but load nothing. With `parallel`, it is rank 0's among `ranks`.

    `options` stand in for those that `arguments.options()` would give.
    """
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
    """Plan a model's kernels and memory for a device, and load it there.

    Args:
        model: What `gc.load`, `gc.from_torch` or `gc.quantize` has returned.
        device: "auto" takes CUDA where that works. "cpu", "cuda" and "cuda:1" never fall back.
        threads: The CPU's threads, by default one for each physical core that the process may use.
        inplace: Let kernels overwrite operands that are no longer needed.
        reuse: Let values that are never alive together share memory.
        memory_budget: Bytes, or a text such as "512MiB". Values are recomputed until the plan fits.
        train: Makes each run one training step.
        parallel: How to share the work between the ranks of an MPI run, each of which must make this call.
        target: What to lower for, by default the device's own target.
        disable: The names of optional passes to leave out.
        tf32: On CUDA, allow TF32 in products, which is faster and keeps about three digits.
        cuda_graph: On CUDA, replay the whole run, stock kernels too, as a CUDA graph.
        kernels: "generated" for graphc's own, or "stock" for onnxruntime's. "auto" generates them if a C compiler
            works, and on CUDA takes those that agree with the stock ones in a trial on that GPU.
        precision: The type of products and convolutions. With "bf16" or "f16", all else stays float32.
        deterministic: On CUDA, give the same bits in every run.
        share: A program whose variables this one uses too, wherever their keys are equal.

    Returns:
        A `Program`, or with `train` a `Step`.

    Example:
        ```python
        program = gc.compile(model, threads=2)
        scores = program.run({"image": images})["y"]
        ```
    """
    arguments = CompileArguments(
        device=device, threads=threads, inplace=inplace, reuse=reuse, memory_budget=memory_budget, train=train,
        parallel=parallel, target=target, disable=disable, tf32=tf32, cuda_graph=cuda_graph, kernels=kernels,
        precision=precision, deterministic=deterministic, share=share,
    )  # fmt: skip
    return _compile(definition_of(model), arguments)


def _compile(model: ModelDefinition, arguments: CompileArguments) -> Program:
    """Do the work of `compile`: for one process, for several ranks, or on the variables of the program to `share`."""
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
    """Write a model as standard ONNX, which any runtime can read. Its named dimensions stay open.

    A variable that changes becomes an input under its key, with its first value as the default, and an output
    `<key>.next`. A step's `lr` is an input with a default too. Weights keep their names, but one that a pass has
    changed is named `<key>@<hash>`.

    The file relies on its runtime to refuse a label or a token that is out of range. onnxruntime's CPU provider does
    so, but its CUDA kernels read zeros. With "f16" the file computes in float16. With "bf16" it casts up around each
    product, since few runtimes have kernels for bfloat16.

    Args:
        model: The model to write.
        path: The file, which is replaced only once it is whole.
        train: Write a whole training step. Each variable is then an input, with an output `<key>.next`.
        disable: The names of optional passes to leave out.
        opset: By default that of an ONNX source and else 18, or the lowest above it that has all of the ops.
        precision: The type of products and convolutions.

    Example:
        ```python
        gc.export(model, "net.onnx")
        ```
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
    """Find the largest batch whose plan fits a budget, without allocating any.

    Any other named dimension keeps its size from the model's `dims`. Memory does not grow quite steadily with the
    batch, since the algorithms and the recomputed values change with it.

    Args:
        model: A model whose batch is a named dimension.
        memory_budget: Bytes, or a text such as "8GiB".
        train: Count a training step, and not inference.
        recompute: Find the largest batch that `gc.compile` fits under that `memory_budget`, to within 2%.
        target: "cpu" or "cuda", by default this machine's device. On CUDA, a margin is left beside the plan.
        kernels: As in `gc.compile`.
        precision: As in `gc.compile`.

    Returns:
        The number of rows.

    Example:
        ```python
        rows = gc.max_batch(model, "4MiB", gc.Train(), target="cpu")
        ```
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
    """Load an ONNX file as a program. A file from `Program.save` runs by the plan in it, and any other is compiled.

    The other arguments are those of `gc.compile` and `gc.load`.

    Args:
        path: The file.

    Returns:
        A program that is ready to run.

    Example:
        ```python
        gc.compile(model).save("net.tuned.onnx")
        scores = gc.open("net.tuned.onnx").run({"image": images[:1]})["y"]
        ```
    """
    arguments = CompileArguments(
        device=device, threads=threads, tf32=tf32, cuda_graph=cuda_graph, deterministic=deterministic
    )
    if tuned := load_if_tuned(path, threads):
        return open_tuned(tuned, path, arguments, custom_ops)
    return _compile(definition_of(load(path, custom_ops=custom_ops)), arguments)
