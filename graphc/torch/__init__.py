"""The bridge to PyTorch. Its modules import torch, so they are loaded only when it is used."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from graphc.support.errors import require

if TYPE_CHECKING:
    from graphc.frontend.model import Model
    from graphc.torch.generation.generator import Generator


def from_torch(
    module: Any,
    example_inputs: Any = None,
    dynamic: Mapping[str, Mapping[int, str]] | None = None,
    *,
    seed: int = 0,
    assume_constant: Sequence[str] = (),
) -> Model:
    """Make a model for inference and training from a copy of a `torch.nn.Module`, which stays as it is.

    `example_inputs` maps the names of `forward`'s arguments to values, or lists them in order.
    `dynamic` names the open axes of each input; by default, axis 0 is `N`. `seed` is that of dropout.
    A `torch.export.ExportedProgram` may take the module's place, and brings its own example and open axes.
    It refuses a forward pass that keeps state in Python, writes to an input, or uses `random` or the time.
    `assume_constant` names those attributes, inputs and calls for which every run may be like the first call.
    """
    require(importlib.util.find_spec("torch"), "from_torch needs PyTorch: install graphc with its `torch` extra")
    from graphc.torch.module import model_of

    return model_of(module, example_inputs, dynamic, seed, assume_constant)


def generator(
    module: Any, max_length: int = 1024, weights: str | None = None, threads: int | None = None, **options: Any
) -> Generator:
    """Return an object whose `generate` is that of a `transformers` model, run by compiled programs.

    `max_length` is the most tokens that a sequence may have, its prompt included. `weights` is "int8" or "int4" to
    quantize them. `threads` and the other options are those of `gc.compile`. The module may be freed afterwards.

        lm = gc.generator(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"))
        tokens = lm.generate(**tokenizer("Once upon a time", return_tensors="pt"), max_new_tokens=20)
    """
    for package in "torch", "transformers":
        require(importlib.util.find_spec(package), f"generator needs the package {package}: pip install {package}")
    from graphc.torch.generation.generator import Generator

    return Generator(module, max_length, weights, options | {"threads": threads})
