"""Defines `gc.load`, which picks the front end for a source."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from graphc.backend.array_files import is_torch_module
from graphc.driver.stored.checkpoints import notes_of, plain_options
from graphc.frontend.definition import Source
from graphc.frontend.library.registry import bind_arguments
from graphc.frontend.model import Model
from graphc.frontend.weight_files import Weights, read_weights, shards_of
from graphc.frontend.weights import averaged
from graphc.ir import Lazy
from graphc.ir.attributes import coerce
from graphc.ir.dims import dim_names
from graphc.migrations.checkpoints import migrated_weights
from graphc.runtime.host import compiling
from graphc.support.commands import LoadArguments
from graphc.support.errors import GraphcError, require, unknown
from graphc.support.files import PathLike, as_path, shareable_name

Libraries = PathLike | Sequence[PathLike]


def library_paths(custom_ops: Libraries) -> tuple[str, ...]:
    """Return the absolute path of each library of custom ops. A missing file is an error."""
    given: Sequence[Any] = custom_ops if isinstance(custom_ops, list | tuple) else [custom_ops]
    paths = list(map(as_path, given))
    for path in paths:
        require(path.is_file(), f"cannot load the custom ops in {path}: there is no such file")
    return tuple(str(path.resolve()) for path in paths)


@compiling()
def load(
    source: PathLike | onnx.ModelProto | Callable[..., Any],
    dims: Mapping[str, int] | None = None,
    weights: Weights | None = None,
    options: Mapping[str, Any] | None = None,
    seed: int = 0,
    *,
    until: str | None = None,
    custom_ops: Libraries = (),
    strict: bool = True,
    ema: bool = False,
) -> Model:
    """Read a model from a file or a builder function.

    One error lists all keys of `weights` that are missing, unexpected or of another shape, but `num_batches_tracked` is
    ignored. Floats take the width that the model declares. A checkpoint also brings the options of the `.dsl` model
    that wrote it.

    A builder function that returns one tensor names it `output`. It is refused if it draws random numbers with no seed
    or in only one mode, or declares more variables at another size.

    In an ONNX model, an unnamed first axis is `N`. That of a further input is `<input>_0`, unless the model needs the
    two equal. A default from which a shape or an axis is computed becomes a constant. Without its `custom_ops`, a model
    can be optimized and written, but not run.

    Args:
        source: A `.dsl` file, an `.onnx` file, an `onnx.ModelProto` or a builder function.
        dims: The first size to plan for, of each named dimension. A program also runs at other sizes.
        weights: A `.safetensors` or `.npz` file, the `.index.json` of shards, a checkpoint, or a mapping of keys to
            arrays. Without it, an ONNX model has its own, and any other gets its initializers' values.
        options: The model's compile-time parameters.
        seed: The seed of the initializers and of dropout.
        until: The value at which to cut an ONNX model. It becomes the one output.
        custom_ops: The libraries that hold an ONNX model's custom ops. Loading one runs its code.
        strict: If false, weights that do not fit are skipped with a warning.
        ema: Take the moving averages from the checkpoint in `weights`.

    Returns:
        A model, which keeps its own copy of the weights and never changes.

    Example:
        ```python
        model = gc.load("net.dsl", dims={"N": 8}, weights="model.safetensors")
        print(model.inputs, model.outputs)
        ```
    """
    require(
        isinstance(dims or {}, Mapping) and isinstance(options or {}, Mapping), "dims and options map names to values"
    )
    sizes = {name: coerce(size, int, f"the size of {name}") for name, size in (dims or {}).items()}
    for name, size in sizes.items():
        require(size >= 1, f"the size of {name} must be at least 1, not {size}")
    require(coerce(seed, int, "the seed") >= 0, f"the seed cannot be negative: {seed}")
    notes = notes_of(weights) if isinstance(weights, str | os.PathLike) else {}
    trained_with = notes.get("options", {})
    require(weights is not None or not ema, "ema needs a checkpoint as the weights")
    tensors = None if weights is None else read_weights(weights)
    found, named = _read(source, options or {}, sizes, until, library_paths(custom_ops), trained_with, tensors)
    given = plain_options(found.options)
    if changes := [f"{k} was {x}, and is now {given[k]}" for k, x in trained_with.items() if given.get(k, x) != x]:
        warnings.warn(f"{weights} was trained with other options: {'; '.join(changes)}", stacklevel=2)
    tensors = averaged(tensors, f"{weights!s:.200}") if tensors is not None and ema else tensors
    files: tuple[str, ...] = ()
    weights_file = None
    if weights is not None and not isinstance(weights, Mapping):
        files = (os.fspath(weights), *map(str, dict.fromkeys(shards_of(weights).values())))
        weights_file = shareable_name(weights, found.folder)
    loaded_by = None
    if found.path and until is None and not isinstance(weights, Mapping) and strict and not ema:
        sized_options = {name: size for name, size in sizes.items() if name not in named}
        loaded_by = LoadArguments(Path(found.path).name, weights_file, int(seed), sized_options, dict(options or {}))
    found = dataclasses.replace(
        found, has_weights=found.has_weights and weights is None, files=found.files + files, loaded_by=loaded_by
    )
    found = dataclasses.replace(found, notes=notes if strict else {})  # with other layers, it has other classes
    origin = "the mapping of weights" if isinstance(weights, Mapping) else str(weights)
    model = Model(found, named, int(seed), tensors, origin, strict, migrated_weights)
    known = dim_names(dim for type in model.inputs.values() for dim in type.shape)
    for name in named.keys() - set(known):
        error = unknown("dimension", name, known)
        error.notes = error.notes or ["the model's inputs have no named dimension"]
        raise error
    return model


def _read(
    source: PathLike | onnx.ModelProto | Callable[..., Any],
    options: Mapping[str, Any],
    dims: dict[str, int],
    until: str | None,
    libraries: tuple[str, ...],
    trained_with: Mapping[str, Any],
    weights: Mapping[str, Lazy] | None,
) -> tuple[Source, dict[str, int]]:
    """Read the source with its front end.

    Return the `Source`, and the entries of `dims` that are left for named dimensions, since a `.dsl` model takes some
    as options. `libraries` holds the paths of custom ops, and `trained_with` the options that a checkpoint recorded,
    which only a `.dsl` model takes. Of the front ends, only ONNX's reads `weights`.
    """
    suffix = Path(source).suffix.lower() if isinstance(source, str | os.PathLike) else None
    require(until is None or not (callable(source) or suffix == ".dsl"), "only an ONNX model can be cut")
    require(not is_torch_module(source), "a PyTorch module needs example inputs: pass it to gc.from_torch")
    if callable(source):
        name, signature = getattr(source, "__name__", "model"), inspect.signature(source)
        if not any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
            bind_arguments(name, signature, [None], options)
        return Source(name, functools.partial(source, **options), is_users_python=True), dims
    if not isinstance(source, str | os.PathLike | onnx.ModelProto):
        raise GraphcError(f"expected a path, an onnx.ModelProto or a builder function, not {source!r:.60}")
    if suffix == ".dsl" and not isinstance(source, onnx.ModelProto):
        from graphc.frontend.language.program import read_dsl

        return read_dsl(source, options, dims, trained_with)
    from graphc.frontend.onnx_import.reader import read_onnx

    try:
        found = read_onnx(source, until, libraries, weights=weights)
    except GraphcError as error:
        if suffix not in (".onnx", None):
            error.notes.append("a model in graphc's language needs a file name that ends in .dsl")
        raise
    require(not options, f"an ONNX model has no options, but got: {', '.join(options)}")
    return found, dims
