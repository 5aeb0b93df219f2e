"""`graphc quantize` writes a model with integer weights as standard ONNX."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from graphc.cli import flags, output
from graphc.cli.output import say
from graphc.support.files import check_output


def quantize(
    source: flags.Source,
    inputs: Annotated[
        list[str] | None,
        Option(
            "--input", "-i", metavar="NAME=FILE", help="Calibration data, a row for each sample: .npy, .npz or IDX."
        ),
    ] = None,
    out: Annotated[Path | None, Option("--output", "-o", help="By default, <name>.int8.onnx.")] = None,
    to: Annotated[Literal["int8", "int4"], Option(help="The type of the weights.")] = "int8",
    keep: Annotated[list[str] | None, Option(metavar="PATTERN", help="Layers that stay as they are.")] = None,
    max_error: Annotated[
        float | None, Option(help="The outputs' relative error to stay within. By default 0.05, or 0.2 for int4.")
    ] = None,
    weights: flags.Weights = None,
    dim: flags.Dims = None,
    sets: flags.Sets = None,
    scale: flags.Scale = None,
    seed: flags.Seed = 0,
    custom_ops: flags.CustomOps = None,
    use_ema: flags.UseEma = False,
) -> None:
    """Write a model with integer weights and products, as standard ONNX.

    Example: graphc quantize net.onnx --input image=calibration.npy -o net.int8.onnx
    """
    files = flags.pairs(inputs, "--input")
    if str(weights) in ("int8", "int4") and weights and not weights.exists():  # as `gc.quantize` names the type
        to, weights = "int8" if str(weights) == "int8" else "int4", None

    from graphc.backend.array_files import file_and_key
    from graphc.driver.api import export
    from graphc.quantization import api
    from graphc.runtime.sessions import quiet

    quiet()
    out = out or Path(f"{source.stem}.{to}.onnx")
    check_output(out, source, weights, *(file_and_key(path)[0] for path in files.values()), contents="an ONNX model")
    model = flags.load_model(source, weights, flags.sizes(dim), sets, seed, custom_ops, ema=use_ema)
    output.note_seeded(model)
    factors = flags.scales(scale, files)
    export(api.quantize(model, files or None, to, keep or (), max_error=max_error, scale=factors), out)
    say(f"wrote {out}")
