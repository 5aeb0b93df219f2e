"""Separates a `transformers` model into its weights, which go to a file, and a copy that holds none."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Mapping
from typing import Any

import torch

from graphc.frontend.model import Model, with_dims
from graphc.ir import Array, Lazy
from graphc.ir.private_file import PrivateFile
from graphc.support.errors import require
from graphc.torch.generation.attention import use_traceable_attention
from graphc.torch.inputs import Dynamic
from graphc.torch.module import inference_model_of
from graphc.torch.tensors import shared_array

INNER = "inner"  # the attribute under which a part holds the model
SIXTEEN_BITS = (torch.bfloat16, torch.float16)
COMPARED_ROWS = 256  # rows compared at a time, so that a matrix that needs all its bits is found early


class Part(torch.nn.Module):  # type: ignore[misc]
    """A part is a module whose `forward` calls the model in one way, on tensors alone. Each becomes one program."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.add_module(INNER, model)

    def _get_name(self) -> str:
        """Return the name that errors show."""
        return type(self.inner).__name__


class HollowModel:
    """Holds a snapshot of a model: its weights in a private file, and a `module` whose parameters have no values.

    The weights stay on disk until a program loads them, so the user's module can be freed. `module` computes in float32
    where the original has 16 bits.
    """

    def __init__(self, module: Any) -> None:
        parameters = dict(module.named_parameters())
        require(not any(x.is_meta for x in parameters.values()), "the module's weights are on the meta device")
        file = PrivateFile(sum(x.nbytes for x in parameters.values()))
        self._weights: dict[str, Lazy] = {f"{INNER}.{key}": file.keep(_stored(x)) for key, x in parameters.items()}
        # Memory that is never written takes no room.
        stand_ins = {
            id(x): torch.nn.Parameter(torch.empty(x.shape, dtype=_computed_in(x), device="cpu"), requires_grad=False)
            for x in parameters.values()
        }
        buffers = {id(x): x.detach().to("cpu", _computed_in(x), copy=True) for x in module.buffers()}
        self.module = copy.deepcopy(module, stand_ins | buffers).eval()
        use_traceable_attention(self.module)

    def twin(self) -> Any:
        """Return another copy of `module`, which shares its tensors."""
        tensors = itertools.chain(self.module.parameters(), self.module.buffers())
        return copy.deepcopy(self.module, {id(x): x for x in tensors})

    def traced(self, part: Part, example: Mapping[str, torch.Tensor], dynamic: Dynamic) -> Model:
        """Return a part of `module` as a model with the real weights. Its first plan is for open sizes of 1."""
        model = inference_model_of(part, example, dynamic, self._weights)
        return with_dims(model, dict.fromkeys(model.dims, 1))


def _computed_in(x: torch.Tensor) -> torch.dtype:
    return torch.float32 if x.dtype in SIXTEEN_BITS else x.dtype


def _stored(x: torch.Tensor) -> Array:
    """Return a parameter's values as they are stored: a matrix in 16 bits if that changes no value.

    Any other parameter of 16 bits is widened to float32.
    """
    if x.ndim != 2:
        return shared_array(x.detach().to(_computed_in(x)))
    for dtype in SIXTEEN_BITS if x.dtype is torch.float32 else ():
        if all(torch.equal(rows.to(dtype).float(), rows) for rows in x.detach().split(COMPARED_ROWS)):
            return shared_array(x.detach().to(dtype))
    return shared_array(x)
