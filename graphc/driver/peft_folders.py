"""Writes LoRA's adapters as the folder that the PEFT library loads."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from graphc.driver.compiling.adapted import AdaptedModel
from graphc.ir import Array, static
from graphc.passes.train.lora import Adapter
from graphc.support.errors import GraphcError, listing
from graphc.support.files import PathLike, as_path, replacing, write_text

PREFIX = "base_model.model."  # of each key in such a folder
ADVICE = "step.state_dict() and step.model() hold every change"


def write_adapters(
    folder: PathLike, model: AdaptedModel, changed: Collection[str], weights: Mapping[str, Array]
) -> None:
    """Write the adapters as a PEFT folder, and with them every weight of each other layer that has a `changed` key.

    `weights` has the present values by key, the adapters' too. A change that PEFT would read differently is an error,
    before anything is written.
    """
    adapters = model.adapters
    others = set(changed) - {key for adapter in adapters.values() for key in adapter.keys}
    base = [key for key in model.weights if not any(key in adapter.keys for adapter in adapters.values())]
    whole = sorted({_layer_of(key) for key in others})
    # PEFT takes every layer whose name ends like one of those, and then wants all of its keys.
    saved = [key for key in base if any(layer.endswith(tuple(whole)) for layer in _layers_around(key))]
    ties = model.inference.builder.ties.values()
    _refuse([key for key in adapters if not key.endswith(".weight")], "PEFT adapts only the `weight` of a layer")
    _refuse([key for key in others if not _layer_of(key)], "PEFT saves only what belongs to a layer")
    _refuse([key for key in (*adapters, *others) if key in ties], "PEFT would change a tied weight under one name only")
    _refuse([key for key in saved if key in adapters], "PEFT cannot both adapt a layer and train its other weights")
    tensors = {key: weights[key] for key in saved}
    for adapter in adapters.values():
        tensors |= _as_in_peft(adapter, *(weights[key] for key in adapter.keys))
    first = next(iter(adapters.values()))
    config = {
        "peft_type": "LORA",
        "r": first.rank,
        "lora_alpha": first.scale * first.rank,
        "target_modules": [adapter.layer for adapter in adapters.values()],
        "modules_to_save": whole or None,
        "fan_in_fan_out": any(each.inputs_first and not each.is_looked_up for each in adapters.values()),
        "inference_mode": True,
    }
    try:
        as_path(folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise GraphcError(f"cannot make the folder {folder}: {error.strerror}") from None
    with replacing(Path(folder, "adapter_model.safetensors")) as temporary:
        arrays = {PREFIX + key: np.array(x, order="C") for key, x in tensors.items()}
        safetensors.numpy.save_file(arrays, temporary, {"format": "pt"})
    write_text(Path(folder, "adapter_config.json"), json.dumps(config, indent=2) + "\n")


def _layer_of(key: str) -> str:
    return key.rpartition(".")[0]


def _layers_around(key: str) -> list[str]:
    """Return the names of the layers that hold a key, from the innermost outward."""
    return [layer, *_layers_around(layer)] if (layer := _layer_of(key)) else []


def _refuse(keys: list[str], reason: str) -> None:
    if keys:
        raise GraphcError(f"cannot save the changes to {listing(keys)}: {reason}", notes=[ADVICE])


def _as_in_peft(adapter: Adapter, a: Array, b: Array) -> dict[str, Array]:
    """Return an adapter's matrices under PEFT's keys and in its shapes.

    An embedding's have keys of their own, and a convolution's are filters.
    """
    if adapter.is_looked_up:
        return {f"{adapter.layer}.lora_embedding_A": a, f"{adapter.layer}.lora_embedding_B": b}
    if adapter.weight.rank > 2:
        a, b = a.reshape(-1, *static(adapter.weight.shape[1:])), b.reshape(*b.shape, *[1] * (adapter.weight.rank - 2))
    return dict(zip(adapter.keys, (a, b), strict=True))
