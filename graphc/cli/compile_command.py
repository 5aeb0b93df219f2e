"""`graphc compile` writes a model as a portable or a tuned ONNX file."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from graphc.cli import flags, output
from graphc.cli.output import say, say_lines
from graphc.cli.planning import compiler_of, summary_of
from graphc.cli.training_flags import TrainingFlags, with_training_flags
from graphc.support.files import check_output


@with_training_flags
def compile_model(
    source: flags.Source,
    out: Annotated[
        Path | None, Option("--output", "-o", help="By default, <name>.onnx or <name>.<target>.onnx.")
    ] = None,
    weights: flags.Weights = None,
    dim: flags.Dims = None,
    sets: flags.Sets = None,
    target: Annotated[
        flags.TargetName, Option(help="portable runs anywhere; cpu and cuda are tuned, with a plan.")
    ] = "portable",
    seed: flags.Seed = 0,
    inplace: flags.Inplace = True,
    reuse: flags.Reuse = True,
    disable: flags.Disable = None,
    memory_budget: flags.Budget = None,
    verify: Annotated[bool, Option("--verify", help="Check the result against the source on random inputs.")] = False,
    explain: flags.Explain = False,
    timings: Annotated[bool, Option("--timings", help="Print the time that each pass took.")] = False,
    as_json: flags.Json = False,
    train: flags.Train = False,
    opset: Annotated[int | None, Option(help="Of a portable file. By default, an ONNX source's, or 18.")] = None,
    custom_ops: flags.CustomOps = None,
    use_ema: flags.UseEma = False,
    kernels: flags.Kernels = "auto",
    precision: flags.Precision = "f32",
    *,
    training: TrainingFlags,
) -> None:
    """Compile a model to an ONNX file.

    Example: graphc compile net.dsl --weights model.safetensors --dim N=8 -o net.onnx
    """
    if opset is not None and target != "portable":
        raise BadParameter("it applies to a portable file only", param_hint="--opset")
    out = out or _default_output(source, target, train)
    check_output(out, source, weights, contents="an ONNX model")
    model = flags.load_model(source, weights, flags.sizes(dim), sets, seed, custom_ops, ema=use_ema)
    output.note_seeded(model)
    compiler = compiler_of(
        model,
        target=None if target == "portable" else target,
        disable=flags.disabled(disable, inplace, reuse),
        memory_budget=memory_budget,
        train=training.if_wanted(train, model.outputs),
        kernels=kernels,
        precision=precision,
        probes=target != "portable",
    )
    optimizing = list(compiler.logs)
    summary: dict[str, Any] = summary_of(compiler) | {"target": target, "output": str(out)}
    if target == "portable":
        summary["passes"] = output.passes_json(optimizing)
    if verify:
        from graphc.driver.verification import verify_compilation

        summary["verify"] = verify_compilation(compiler, target == "portable", opset)
    if target == "portable":
        compiler.write_portable(out, opset)
        for name, size in compiler.fixed_sizes.items():
            output.note(f"the file runs only at {name}={size}, since the model needs that size as a number")
    else:
        compiler.write_tuned(out)
    if as_json:
        say_lines(json.dumps(summary, indent=2))
        return
    output.print_passes(optimizing if target == "portable" else compiler.logs, explain)
    if timings:
        output.print_timings(compiler.logs)
    output.print_memory(compiler.report(), compiler.largest_plan(), compiler.target.name, compiler.first_sizes)
    if verify:
        say(
            "verified: relative error {error:.1e}, tolerance {tolerance:.0e}, against {reference}".format(
                **summary["verify"]
            )
        )
    say(f"wrote {out} ({target})")


def _default_output(source: Path, target: str, train: bool) -> Path:
    parts = [source.stem, "train"] if train else [source.stem]
    if target != "portable" or source.suffix.lower() == ".onnx":  # else it would have the source's name
        parts.append(target)
    return Path(".".join([*parts, "onnx"]))
