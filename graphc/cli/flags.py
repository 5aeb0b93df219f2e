"""Declares the flags that several commands share, and parses their values."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

from graphc.support.errors import GraphcError, unknown

if TYPE_CHECKING:
    from graphc.frontend.model import Model
    from graphc.ir import Array

TargetName = Literal["portable", "cpu", "cuda"]

Source = Annotated[Path, Argument(help="The model: a .dsl or .onnx file.", show_default=False)]
Weights = Annotated[Path | None, Option(help="A .safetensors or .npz file, or a checkpoint.")]
UseEma = Annotated[bool, Option("--use-ema", help="Take the parameters' moving averages from the checkpoint.")]
Dims = Annotated[list[str] | None, Option("--dim", metavar="NAME=SIZE", help="The size to plan a dimension for.")]
Sets = Annotated[list[str] | None, Option("--set", metavar="NAME=VALUE", help="A compile-time parameter of the model.")]
Seed = Annotated[int, Option(min=0, help="The seed of initializers, dropout and shuffling.")]
Inputs = Annotated[list[str] | None, Option("--input", "-i", metavar="NAME=FILE", help="An input: .npy, .npz or IDX.")]
Scale = Annotated[list[str] | None, Option(metavar="NAME=FACTOR", help="Multiply an input, as in image=1/255.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:<number>.")]
Threads = Annotated[int | None, Option(min=1, help="CPU threads. By default, one for each core.")]
Kernels = Annotated[
    Literal["auto", "generated", "stock"],
    Option(help="auto generates kernels if a C compiler works, and on CUDA takes those that pass a trial."),
]
Precision = Annotated[
    Literal["f32", "bf16", "f16"], Option(help="Of products and convolutions. All else stays float32.")
]
Inplace = Annotated[bool, Option(help="Let kernels overwrite operands that are no longer needed.")]
Reuse = Annotated[bool, Option(help="Let buffers that are never alive together share memory.")]
Disable = Annotated[list[str] | None, Option(metavar="PASS", help="Leave out a pass.")]
Budget = Annotated[str | None, Option(metavar="SIZE", help="Recompute values to fit in this, such as 2GiB.")]
Explain = Annotated[bool, Option("--explain", help="Say why each rule that declined did so.")]
Train = Annotated[bool, Option("--train", help="A whole training step, with the loss and optimizer flags below.")]
CustomOps = Annotated[list[Path] | None, Option(metavar="LIBRARY", help="A library of custom ops for onnxruntime.")]
Json = Annotated[bool, Option("--json", help="Print the report as JSON.")]
Tf32 = Annotated[bool, Option("--tf32", help="On CUDA, allow TF32: faster, with about three digits in products.")]
Deterministic = Annotated[bool, Option("--deterministic", help="On CUDA, give the same bits in every run.")]
CudaGraph = Annotated[
    bool, Option("--cuda-graph", help="On CUDA, replay the whole run, stock kernels too, as a CUDA graph.")
]


def pairs(texts: list[str] | None, flag: str) -> dict[str, str]:
    """Parse the `NAME=VALUE` arguments of a repeated flag into a dict. `flag` names the flag in errors.

    An argument without a name or a value, or a name that is given twice, is a usage error.
    """
    found: dict[str, str] = {}
    for text in texts or []:
        name, _, value = (part.strip() for part in text.partition("="))
        if not name or not value:
            raise typer.BadParameter(f"expected NAME=VALUE, not '{text}'", param_hint=flag)
        if name in found:
            raise typer.BadParameter(f"'{name}' is given twice", param_hint=flag)
        found[name] = value
    return found


def number(text: str, flag: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise typer.BadParameter(f"expected a number, not '{text}'", param_hint=flag) from None


def numbers(text: str | None, flag: str) -> list[float] | None:
    """Parse a list of numbers with commas between them, or return None if the flag was not given."""
    return None if text is None else [number(each, flag) for each in text.split(",")]


def sizes(texts: list[str] | None, flag: str = "--dim") -> dict[str, int]:
    """Parse `NAME=SIZE` arguments into whole numbers by name."""
    found = pairs(texts, flag)
    for name, value in found.items():
        if not value.isdecimal() or len(value) > 18:
            raise typer.BadParameter(f"the size of {name} must be a whole number, not '{value}'", param_hint=flag)
    return {name: int(value) for name, value in found.items()}


def _setting(text: str) -> Any:
    """Parse the value of a `--set` flag as JSON, such as a number, a bool or a list. Any other text stays a string."""
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except ValueError:
        try:
            return float(text)
        except ValueError:
            return text


def load_model(
    source: Path,
    weights: Path | None,
    dims: dict[str, int],
    sets: list[str] | None,
    seed: int,
    custom_ops: list[Path] | None = None,
    strict: bool = True,
    ema: bool = False,
) -> Model:
    """Load the model that a command's flags describe. `sets` holds the `NAME=VALUE` arguments of `--set`.

    Without `strict`, weights that do not fit are skipped. `ema` takes the moving averages from the checkpoint.
    """
    from graphc.driver.loading import load

    options = {name: _setting(text) for name, text in pairs(sets, "--set").items()}
    return load(source, dims, weights, options, seed, custom_ops=custom_ops or (), strict=strict, ema=ema)


def scales(texts: list[str] | None, inputs: Collection[str]) -> dict[str, float]:
    """Parse the `--scale` arguments into a factor for each named input. A factor may be a fraction such as 1/255.

    A name that is not among `inputs` is an error.
    """
    found = {}
    for name, text in pairs(texts, "--scale").items():
        if name not in inputs:
            raise unknown("input", name, inputs)
        top, _, bottom = text.partition("/")
        try:
            found[name] = float(top) / float(bottom or 1)
        except (ValueError, ZeroDivisionError):
            raise typer.BadParameter(f"expected a number such as 1/255, not '{text}'", param_hint="--scale") from None
    return found


def disabled(names: list[str] | None, inplace: bool, reuse: bool) -> list[str]:
    """Return the names of the passes that `--disable`, `--no-inplace` and `--no-reuse` leave out."""
    from graphc.passes.pipelines import left_out

    return left_out((name.strip() for text in names or [] for name in text.split(",")), inplace, reuse)


def refuse_for_tuned(source: Path, **given: object) -> None:
    """Raise an error if any of these flags has a true value, since they cannot apply to a tuned file."""
    if names := [f"--{name.replace('_', '-')}" for name, value in given.items() if value]:
        raise GraphcError(
            f"{source} is already compiled, so {' and '.join(names)} cannot apply", notes=["compile its source again"]
        )


def sized_by_data(model: Model, arrays: Mapping[str, Array]) -> Model:
    """Return the model with the data's sizes wherever `--dim` gave none, so that the first plan is the one that runs.

    `arrays` goes by input name. One that is empty, has the wrong rank or names no input is passed over.
    """
    from graphc.backend.array_files import with_declared_rows
    from graphc.frontend.model import with_dims
    from graphc.ir.types import size_sources

    for name, array in arrays.items():
        type = model.inputs.get(name)
        if type and array.size and len(shape := with_declared_rows(array, type).shape) == type.rank:
            sources = size_sources({name: type})
            found = {size: shape[axis] // k or 1 for size, (_, axis, k) in sources.items()}
            model = with_dims(model, found | model.dims)
    return model
