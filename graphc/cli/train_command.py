"""`graphc train` trains a model on arrays or images from files, and writes checkpoints."""

from __future__ import annotations

import contextlib
import functools
import json
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from graphc.cli import flags, launching, output, parallel_flags
from graphc.cli.output import say
from graphc.cli.recorded_flags import checkpoint_path, with_recorded_flags
from graphc.cli.training_flags import Schedule, TrainingFlags, with_training_flags
from graphc.support.errors import GraphcError
from graphc.support.files import check_output
from graphc.support.signals import handled
from graphc.support.units import format_bytes
from graphc.training import DEFAULT_BATCH

if TYPE_CHECKING:
    from graphc.frontend.model import Model


@with_recorded_flags
@with_training_flags
def train(
    context: typer.Context,
    source: flags.Source,
    inputs: flags.Inputs = None,
    held_out: Annotated[
        list[str] | None, Option("--eval", metavar="NAME=FILE", help="Data to evaluate on after each epoch.")
    ] = None,
    images: Annotated[str | None, Option(metavar="FOLDER", help="Images, in a folder for each class.")] = None,
    eval_images: Annotated[str | None, Option(metavar="FOLDER", help="Images to evaluate on.")] = None,
    crop: Annotated[float, Option(help="The share of each side of an image to take, at a random place.")] = 1.0,
    flip: Annotated[bool, Option("--flip", help="Mirror half of the images.")] = False,
    mean: Annotated[str, Option(metavar="R,G,B", help="Subtract this from the images' values of 0 to 1.")] = "0",
    std: Annotated[str, Option(metavar="R,G,B", help="Then divide them by this.")] = "1",
    skip_unreadable: Annotated[bool, Option("--skip-unreadable", help="Pass over damaged images.")] = False,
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
    step_log: Annotated[str | None, Option(metavar="FILE", help="Write a JSON line for each step.")] = None,
    tensorboard: Annotated[str | None, Option(metavar="FOLDER", help="Write events for TensorBoard.")] = None,
    patience: Annotated[int | None, Option(min=0, help="Stop after this many epochs with no new best.")] = None,
    keep_best: Annotated[str | None, Option(metavar="FILE", help="Write the best epoch's checkpoint here.")] = None,
    monitor: Annotated[str | None, Option(help="The figure that decides the best: eval_loss, or else loss.")] = None,
    eval_ema: Annotated[bool, Option("--eval-ema", help="Evaluate the parameters' moving averages.")] = False,
    weights: flags.Weights = None,
    strict: Annotated[bool, Option(help="With --no-strict, skip the weights that do not fit.")] = True,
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
    if files and images:
        raise typer.BadParameter("give either arrays or images", param_hint="--input")
    if not files and not images:
        if resume and not (path := checkpoint_path(source, checkpoint)).exists():
            raise typer.BadParameter(
                f"there is no checkpoint {path}: name yours with --checkpoint", param_hint="--resume"
            )
        raise typer.BadParameter("give the data, as in --input image=x.npy --input label=y.npy", param_hint="--input")
    if not (images or eval_images) and (crop != 1 or flip or mean != "0" or std != "1"):
        raise typer.BadParameter("--crop, --flip, --mean and --std apply only to folders of images")

    mode = parallel_flags.mode_of(parallel, sync_bn, grad_reduce, bandwidth, latency)
    count = launching.join_ranks(ranks, context.obj)

    import graphc as gc
    from graphc.backend.array_files import read_array
    from graphc.driver.step import state_of
    from graphc.driver.stored.checkpoints import recorded
    from graphc.ir.dims import ceil_div, dim_names
    from graphc.runtime.sessions import quiet

    quiet()
    checkpoint = checkpoint_path(source, checkpoint)
    if not output.muted:  # only the first rank writes it
        check_output(checkpoint, source, contents="a checkpoint")
    if resume:
        sets = [
            f"{name}={json.dumps(x)}"
            for name, x in recorded(checkpoint, "options").items()
            if name not in {*flags.pairs(sets, "--set"), *sizes}
        ] + (sets or [])
        if source.suffix.lower() == ".onnx" and checkpoint.exists():  # its keys tell which of the file's ties hold
            weights = weights or checkpoint
    model = flags.load_model(source, weights, sizes, sets, seed, custom_ops, strict)
    model, batch_size = _planned_for_batch(model, batch_size)
    has_open_rows = [name for name in files if name in model.inputs and dim_names(model.inputs[name].shape[1:])]
    model = flags.sized_by_data(model, {name: read_array(files[name], name) for name in has_open_rows})
    means, spreads = flags.numbers(mean, "--mean") or 0, flags.numbers(std, "--std") or 1

    def read_folder(path: str) -> gc.ImageFolder:
        return gc.ImageFolder(path, crop=crop, flip=flip, mean=means, std=spreads, skip_unreadable=skip_unreadable)

    folder = read_folder(images) if images else None

    @functools.cache
    def updates() -> int:
        rows = len(folder) if folder else next(len(read_array(path, name)) for name, path in files.items())
        return epochs * ceil_div(ceil_div(rows, batch_size), training.accumulate)

    stopping = gc.EarlyStopping(monitor, patience) if patience is not None else None
    callbacks = [
        gc.StepLog(step_log) if step_log else None,
        gc.TensorBoard(tensorboard) if tensorboard else None,
        gc.KeepBest(keep_best, monitor) if keep_best else None,
        stopping,
    ]
    step = gc.compile(
        model,
        device,
        threads,
        memory_budget=memory_budget,
        train=training.build(schedule, updates, model.outputs),
        parallel=mode if count > 1 else None,
        tf32=tf32,
        cuda_graph=cuda_graph,
        deterministic=deterministic,
        kernels=kernels,
        precision=precision,
    )
    state_of(step).notes["flags"] = context.meta["flags"]
    planned = f"{format_bytes(step.report.total_bytes)} planned{' on each' if count > 1 else ''}"
    where = f"{count} ranks of {step.device}" if count > 1 else step.device
    with contextlib.suppress(GraphcError):  # the first epoch's line reports it, once there is a checkpoint
        say(f"training {model.name} on {where}: batches of {batch_size}, {planned}")
    try:
        with handled([signal.SIGINT, signal.SIGTERM], signal.default_int_handler):  # both end in the same note
            history = gc.fit(
                step,
                folder or files,
                epochs,
                batch_size,
                evaluate=read_folder(eval_images) if eval_images else flags.pairs(held_out, "--eval") or None,
                scale=flags.scales(scale, files),
                shuffle=shuffle,
                seed=seed,
                max_steps=max_steps,
                checkpoint=checkpoint,
                checkpoint_every=checkpoint_every,
                resume=resume,
                metrics=metrics,
                callbacks=[each for each in callbacks if each],
                evaluate_ema=eval_ema,
            )
    except KeyboardInterrupt as interrupt:
        output.note(
            f"interrupted; {interrupt}; go on with --resume" if interrupt.args else "interrupted without saving"
        )
        raise typer.Exit(130) from None
    if stopping and stopping.has_run_out:
        kept = f", and the best epoch is in {keep_best}" if keep_best else ""
        say(f"stopped early: {stopping.epochs_since_best} epochs had no new best{kept}; a higher --patience goes on")
    say(
        f"wrote {checkpoint}"
        if history
        else f"{checkpoint} is already at step {step.steps}: there is nothing left to do"
    )


def _planned_for_batch(model: Model, batch_size: int | None) -> tuple[Model, int]:
    """Return the model with its batch dimension set to the batch size, and that size.

    The first plan is then the one that runs. If `batch_size` is None, the size is the model's own or `DEFAULT_BATCH`. A
    model whose batch has a fixed size is returned as it is, and one with no batch axis is an error.
    """
    from graphc.frontend.model import definition_of, with_dims

    if (batch := definition_of(model).batch_dim()) is None:
        raise GraphcError(f"{model.name} has no input with a batch axis")
    if isinstance(batch, int):
        return model, batch_size or batch
    size = batch_size or model.dims.get(batch.names[0], DEFAULT_BATCH)
    return with_dims(model, {batch.names[0]: size}), size
