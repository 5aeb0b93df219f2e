"""The checkpoint format: safetensors, with the model's keys, graphc's own, and a JSON record in the metadata."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import safetensors
import safetensors.numpy

from graphc.errors import GraphcError
from graphc.files import PathLike, check_format, reading, replacing
from graphc.frontend.weights import match_weights, read_safetensors
from graphc.ir import Array, TensorType, require
from graphc.ir.keys import RESERVED

FORMAT = 1
RECORD = "graphc.checkpoint"


@dataclass(frozen=True)
class Checkpoint:
    arrays: dict[str, Array]
    steps: int
    position: dict[str, Any] | None


def _digest(arrays: Mapping[str, Array]) -> str:
    total = hashlib.sha256()
    for key in sorted(arrays):
        total.update(key.encode() + arrays[key].tobytes())
    return total.hexdigest()


def write(
    path: PathLike, arrays: Mapping[str, Array], model: str, steps: int, position: Mapping[str, Any] | None
) -> None:
    record = {"format": FORMAT, "model": model, "steps": steps, "position": position, "sha256": _digest(arrays)}
    try:
        text = json.dumps(record)
    except (TypeError, ValueError) as error:
        raise GraphcError(f"a checkpoint's position must be plain JSON: {error}") from None
    with replacing(path) as temporary:
        temporary.write_bytes(safetensors.numpy.save(dict(arrays), {RECORD: text}))


def read(path: PathLike, types: Mapping[str, TensorType]) -> Checkpoint:
    """The whole checkpoint, which must hold exactly these tensors."""
    tensors, metadata = read_safetensors(path)
    if RECORD not in metadata:
        raise GraphcError(f"{path} is not a checkpoint", notes=["to start from its weights, pass it as the weights"])
    with reading(path, "a checkpoint"):
        record = json.loads(metadata[RECORD])
        check_format(path, record["format"], FORMAT)
        own = {key: type for key, type in types.items() if key.startswith(RESERVED)}
        name = f"{path}, a checkpoint of '{record['model']}',"
        match_weights(tensors, {key: type for key, type in types.items() if key not in own}, {}, name)
        if {key: data.type for key, data in tensors.items() if key.startswith(RESERVED)} != own:
            note = "resume with the same optimizer and frozen keys, or start afresh by passing it as the weights"
            raise GraphcError(f"the optimizer state in {path} does not fit this training", notes=[note])
        arrays = {key: data.load() for key, data in tensors.items()}
        require(_digest(arrays) == record["sha256"], f"{path} is damaged: its checksum does not match")
        require(type(record["steps"]) is int and record["steps"] >= 0, f"{path} is damaged: its step count is invalid")
        return Checkpoint(arrays, record["steps"], record["position"])
