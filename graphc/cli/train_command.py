"""`graphc train`."""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from graphc.cli import flags, launching, output, parallel_flags
from graphc.cli.output import say
from graphc.cli.training_flags import Schedule, TrainingFlags, with_training_flags
from graphc.errors import GraphcError
from graphc.files import check_output
from graphc.training import DEFAULT_BATCH

if TYPE_CHECKING:
    from graphc.frontend.model import Model


@with_training_flags
def train(
    context: typer.Context,
    source: flags.Source,
    inputs: flags.Inputs = None,
    held_out: Annotated[
        list[str] | None, Option("--eval", metavar="NAME=FILE", help="Data to evaluate on after each epoch.")
    ] = None,
    epochs: Annotated[int, Option(min=1, help="Epochs in all, those before a resume included.")] = 1,
    max_steps: Annotated[int | None, Option(min=1, help="Stop after this many steps in all.")] = None,
    batch_size: Annotated[int | None, Option(min=1, help=f"By default the batch's --dim, or {DEFAULT_BATCH}.")] = None,
    schedule: Annotated[Schedule, Option(help="How the rate changes over the epochs.")] = "constant",
    scale: flags.Scale = None,
    shuffle: Annotated[bool, Option(help="Take the rows in a new order each epoch.")] = True,
    checkpoint: Annotated[Path | None, Option(help="By default, <name>.checkpoint.safetensors.")] = None,
    checkpoint_every: Annotated[int | None, Option(min=1, metavar="STEPS", help="Save inside epochs too.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on from the checkpoint.")] = False,
    metrics: Annotated[Path | None, Option(help="Write a JSON line for each epoch.")] = None,
    weights: flags.Weights = None,
    dim: flags.Dims = None,
    sets: flags.Sets = None,
    seed: flags.Seed = 0,
    device: flags.Device = "auto",
    threads: flags.Threads = None,
    memory_budget: flags.Budget = None,
    tf32: flags.Tf32 = False,
    cuda_graph: flags.CudaGraph = False,
    deterministic: flags.Deterministic = False,
    custom_ops: flags.CustomOps = None,
    ranks: Annotated[int | None, Option(min=1, max=4096, help="Start this many MPI ranks on this machine.")] = None,
    parallel: parallel_flags.Mode = None,
    sync_bn: parallel_flags.SyncBn = False,
    grad_reduce: parallel_flags.GradReduce = "mean",
    bandwidth: parallel_flags.Bandwidth = parallel_flags.BANDWIDTH,
    latency: parallel_flags.Latency = parallel_flags.LATENCY,
    kernels: flags.Kernels = "auto",
    precision: flags.Precision = "f32",
    *,
    training: TrainingFlags,
) -> None:
    """Train a model on arrays from files. Its checkpoint serves as --weights for the other commands.

    Example: graphc train net.dsl --input image=x.npy --input label=y.npy --optimizer adam --epochs 5
    """
    files, sizes = flags.pairs(inputs, "--input"), flags.sizes(dim)
    if not files:
        raise typer.BadParameter("give the data, as in --input image=x.npy --input label=y.npy", param_hint="--input")

    mode = parallel_flags.mode_of(parallel, sync_bn, grad_reduce, bandwidth, latency)
    count = launching.join_ranks(ranks, context.obj)

    import graphc as gc
    from graphc.arrays import read_array
    from graphc.ir.dims import ceil_div, dim_names
    from graphc.runtime.sessions import quiet
    from graphc.units import format_bytes

    quiet()
    checkpoint = checkpoint or Path(f"{source.stem}.checkpoint.safetensors")
    if not output.muted:  # only the first rank writes it
        check_output(checkpoint, source)
    model = flags.load_model(source, weights, sizes, sets, seed, custom_ops)
    model, batch_size = _planned_for_batch(model, batch_size)
    has_open_rows = [name for name in files if name in model.inputs and dim_names(model.inputs[name].shape[1:])]
    model = flags.sized_by_data(model, {name: read_array(files[name], name) for name in has_open_rows})
    name, path = next(iter(files.items()))
    steps = functools.cache(lambda: epochs * ceil_div(len(read_array(path, name)), batch_size))
    step = gc.compile(
        model,
        device,
        threads,
        memory_budget=memory_budget,
        train=training.build(schedule, steps),
        parallel=mode if count > 1 else None,
        tf32=tf32,
        cuda_graph=cuda_graph,
        deterministic=deterministic,
        kernels=kernels,
        precision=precision,
    )
    planned = f"{format_bytes(step.report.total_bytes)} planned{' on each' if count > 1 else ''}"
    where = f"{count} ranks of {step.device}" if count > 1 else step.device
    with contextlib.suppress(GraphcError):  # the first epoch's line reports it, once there is a checkpoint
        say(f"training {model.name} on {where}: batches of {batch_size}, {planned}")
    try:
        history = gc.fit(
            step,
            files,
            epochs,
            batch_size,
            evaluate=flags.pairs(held_out, "--eval") or None,
            scale=flags.scales(scale, files),
            shuffle=shuffle,
            seed=seed,
            max_steps=max_steps,
            checkpoint=checkpoint,
            checkpoint_every=checkpoint_every,
            resume=resume,
            metrics=metrics,
        )
    except KeyboardInterrupt as interrupt:
        output.note(
            f"interrupted; {interrupt}; go on with --resume" if interrupt.args else "interrupted without saving"
        )
        raise typer.Exit(130) from None
    say(
        f"wrote {checkpoint}"
        if history
        else f"{checkpoint} is already at step {step.steps}: there is nothing left to do"
    )


def _planned_for_batch(model: Model, batch_size: int | None) -> tuple[Model, int]:
    """The model with its batch dimension at the batch size, so that the first plan is the one that runs."""
    if (batch := model._batch_dim()) is None:
        raise GraphcError(f"{model.name} has no input with a batch axis")
    if isinstance(batch, int):
        return model, batch_size or batch
    size = batch_size or model.dims.get(batch.names[0], DEFAULT_BATCH)
    return model._sized({batch.names[0]: size}), size
