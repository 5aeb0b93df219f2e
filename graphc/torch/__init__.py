"""This package is the bridge to PyTorch, and the only part of graphc that imports it.

Its modules are loaded only on use, so `import graphc` does not import torch. There are three ways in:

- `gc.from_torch` (`module.py`) traces a module with `torch.export`, and returns a model.
- `torch.compile(module, backend="graphc")` (`backend.py`) runs Dynamo's graphs under PyTorch's autograd.
- `gc.generator` (`generation/`) runs a `transformers` model's `generate` on compiled programs.

Each gets a trace of ATen ops, which `convert.py` turns into graphc's IR with the converters in `ops/`.
"""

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
    """Make a model for inference and training from a copy of a PyTorch module, which stays as it is.

    A forward pass that keeps state in Python, writes to an input, or uses `random` or the time is refused.

    The tensors of a list become the inputs `name0`, `name1` and so on. An axis in `dynamic` stays open even if the
    example has size 1 there. A result that is no tensor, such as a cache object, is left out. An `ExportedProgram`
    keeps the bounds of its axes, and runs and trains in the mode in which it was exported.

    `trainable` in `gc.Train` overrides `requires_grad`. An embedding with `sparse=True` trains with the dense gradient,
    which has the same values. Inverses, determinants and Cholesky's factor are meant for small matrices.

    At a size that needs a new trace, the model traces its copy of the module. That size is refused if a global or a
    class attribute that `forward` reads has changed by then. What only training mode does wrong is refused when you
    compile a step.

    Args:
        module: A `torch.nn.Module`, or a `torch.export.ExportedProgram`, which brings its own example and axes.
        example_inputs: The arguments of `forward`, by name or in order.
        dynamic: For each input, a name for each of its open axes. By default, axis 0 is `N` in each input that is as
            long there as the first.
        seed: The seed of dropout.
        assume_constant: The attributes, inputs and calls for which every run may be like the first call, by the names
            that the error gives or by patterns of them.

    Returns:
        A model whose keys are those of the module's `state_dict`.

    Example:
        ```python
        import torch

        linear = gc.from_torch(torch.nn.Linear(4, 2), torch.ones(3, 4))
        result = gc.compile(linear).run({"input": torch.ones(5, 4)})["output"]
        ```
    """
    require(importlib.util.find_spec("torch"), "from_torch needs PyTorch: install graphc with its `torch` extra")
    from graphc.torch.module import model_of

    return model_of(module, example_inputs, dynamic, seed, assume_constant)


def generator(
    module: Any, max_length: int = 1024, weights: str | None = None, threads: int | None = None, **options: Any
) -> Generator:
    """Compile a `transformers` model for generating. The module may be freed afterwards.

    By default it computes in float32, so a model that was loaded in 16 bits gives the tokens of `module.float()`.
    Matrices stay in 16 bits wherever that changes no value. PyTorch is held to one thread during a call.

    The result's `report(rows)` gives a decoder's memory before it generates, where `rows` is the batch times the beams.
    An encoder-decoder is three programs, and a `memory_budget` holds for each.

    Args:
        module: A decoder, an encoder-decoder or Whisper.
        max_length: The most tokens that a sequence may have, its prompt included.
        weights: "int8" or "int4", to quantize them.
        threads: As in `gc.compile`.
        **options: The other options of `gc.compile`, such as `device` and `precision`.

    Returns:
        An object whose `generate` takes the arguments of the module's own, and gives the same results.

    Example:
        ```python
        import torch
        from transformers import GPT2Config, GPT2LMHeadModel

        lm = gc.generator(GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=48)), max_length=32)
        tokens = lm.generate(torch.tensor([[464, 6766]]), max_new_tokens=8)
        ```
    """
    for package in "torch", "transformers":
        require(importlib.util.find_spec(package), f"generator needs the package {package}: pip install {package}")
    from graphc.torch.generation.generator import Generator

    return Generator(module, max_length, weights, options | {"threads": threads})
