"""`graphc build` compiles a model to a C library."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

from graphc.cli import flags, output
from graphc.cli.output import say
from graphc.cli.training_flags import TrainingFlags, with_training_flags


@with_training_flags
def build(
    source: flags.Source,
    out: Annotated[
        Path | None, Option("--output", "-o", help="A folder. By default, one named as the model's file.")
    ] = None,
    name: Annotated[str, Option(help="Of the library's files and functions.")] = "net",
    platform: Annotated[str, Option(help="native, or a triple such as x86_64-linux-gnu or aarch64-macos.")] = "native",
    weights: flags.Weights = None,
    dim: flags.Dims = None,
    bound: Annotated[
        list[str] | None, Option(metavar="NAME=SIZE", help="Leave a dimension open, up to this size.")
    ] = None,
    sets: flags.Sets = None,
    seed: flags.Seed = 0,
    link_weights: Annotated[bool, Option("--link-weights", help="Put the weights into the libraries too.")] = False,
    precision: flags.Precision = "f32",
    memory_budget: flags.Budget = None,
    threads: Annotated[int | None, Option(min=1, help="The threads that a budget leaves room for.")] = None,
    disable: flags.Disable = None,
    use_ema: flags.UseEma = False,
    train: flags.Train = False,
    *,
    training: TrainingFlags,
) -> None:
    """Build a model, or its training step, as a C library.

    Example: graphc build net.dsl --weights model.safetensors --bound N=8 -o out/net
    """
    bounds, dims = flags.sizes(bound, "--bound"), flags.sizes(dim)

    from graphc.building import api
    from graphc.runtime.sessions import quiet

    quiet()
    out = out or Path(source.stem)
    model = flags.load_model(source, weights, dims | bounds, sets, seed, ema=use_ema)
    output.note_seeded(model)
    api.build(
        model,
        out,
        name,
        training.if_wanted(train, model.outputs),
        platform,
        bounds=bounds,
        precision=precision,
        memory_budget=memory_budget,
        threads=threads,
        link_weights=link_weights,
        disable=flags.disabled(disable, inplace=True, reuse=True),
    )
    say(f"wrote {out / name}.h and its library")
