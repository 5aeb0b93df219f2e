"""Reads and writes checkpoints: safetensors files with the model's keys, and graphc's own keys under `graphc.`.

The metadata `graphc.checkpoint` is a JSON record of the `format`, the `model`'s name, the `steps`, a loop's `position`,
the tensors' `sha256`, an optional `progress_sha256` of the steps and the position, and optional `notes`. The notes hold
the run's `options` and `flags`, the data's `scale` and `scaled_types`, the `classes`, the `best` figures, and whether
the optimizer's `counts` are for each parameter. A reader refuses a format that it does not know.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import safetensors

from graphc.frontend.weight_files import read_metadata, read_safetensors
from graphc.frontend.weights import match_weights
from graphc.ir import Lazy, TensorType
from graphc.ir.keys import RESERVED
from graphc.support.errors import GraphcError, require
from graphc.support.files import PathLike, check_format, reading, replacing

FORMAT = 1
RECORD = "graphc.checkpoint"
Adapt = Callable[[Mapping[str, Lazy]], Mapping[str, Lazy]]


@dataclass(frozen=True)
class Checkpoint:
    """Holds the contents of a checkpoint that has been read and checked."""

    tensors: Mapping[str, Lazy]
    steps: int
    position: dict[str, Any] | None
    notes: dict[str, Any]  # what the run that wrote it was given, and what it found


def _progress_digest(steps: int, position: Mapping[str, Any] | None) -> str:
    as_read = json.loads(json.dumps([steps, position]))  # keys become strings, and may then be equal
    return hashlib.sha256(json.dumps(as_read).encode()).hexdigest()


def entry_of(type: TensorType, offsets: list[int]) -> dict[str, Any]:
    """Return what the file's header says of a tensor. `offsets` holds the start and the end of its bytes."""
    return {"dtype": type.dtype.name.upper(), "shape": type.shape, "data_offsets": offsets}


def write(
    path: PathLike,
    tensors: Mapping[str, Lazy],
    model: str,
    steps: int,
    position: Mapping[str, Any] | None,
    notes: Mapping[str, Any],
) -> None:
    """Write a checkpoint a tensor at a time, in the order of the keys. safetensors' writer would need all at once.

    A built library reads just this text and order, in `checkpoints.c`.
    """
    entries, end = {}, 0
    for key, data in sorted(tensors.items()):
        entries[key] = entry_of(data.type, [end, end := end + data.type.nbytes])

    def header(digest: str) -> bytes:
        record = {"format": FORMAT, "model": model, "steps": steps, "position": position, "sha256": digest}
        record["notes"] = notes
        try:
            record["progress_sha256"] = _progress_digest(steps, position)
            text = json.dumps({"__metadata__": {RECORD: json.dumps(record)}, **entries}).encode()
        except (TypeError, ValueError) as error:
            raise GraphcError(f"a checkpoint's position must be plain JSON: {error}") from None
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text

    total = hashlib.sha256()
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.write(header(total.hexdigest()))
        for key in entries:
            total.update(key.encode())
            for piece in tensors[key].byte_pieces():
                total.update(piece)
                file.write(piece)
        file.seek(0)
        file.write(header(total.hexdigest()))


def read(
    path: PathLike, types: Mapping[str, TensorType], optional: Mapping[str, TensorType], adapt: Adapt
) -> Checkpoint:
    """Read a checkpoint, and check its format, its tensors' types and its checksums.

    After `adapt`, it must hold tensors of just these `types`, except that `optional` keys may be there or not. `adapt`
    gets the stored tensors by key, and returns those that the result is to hold.
    """
    stored, metadata = read_safetensors(path)
    if RECORD not in metadata:
        raise GraphcError(f"{path} is not a checkpoint", notes=["to start from its weights, pass it as the weights"])
    with reading(path, "a checkpoint"):
        record = json.loads(metadata[RECORD])
        check_format(path, record["format"], FORMAT)
        tensors = adapt(stored)
        types = {key: type for key, type in types.items() if key not in optional}
        types |= {key: type for key, type in optional.items() if key in tensors}
        own = {key: type for key, type in types.items() if key.startswith(RESERVED)}
        name = f"{path}, a checkpoint of '{record['model']}',"
        match_weights(tensors, {key: type for key, type in types.items() if key not in own}, {}, name)
        if {key: data.type for key, data in tensors.items() if key.startswith(RESERVED)} != own:
            note = "resume with the same optimizer, frozen keys and dropout, or start afresh with it as the weights"
            raise GraphcError(f"the optimizer state in {path} does not fit this training", notes=[note])
        require(all(tensors[key].type == type for key, type in types.items()), f"{path} is damaged: a type is wrong")
        total = hashlib.sha256()
        for key in sorted(stored):
            total.update(key.encode())
            for piece in stored[key].byte_pieces():
                total.update(piece)
        progress = _progress_digest(record["steps"], record["position"])
        whole = total.hexdigest() == record["sha256"] and progress == record.get("progress_sha256", progress)
        require(whole, f"{path} is damaged: its checksum does not match")
        require(
            type(record["steps"]) is int and 0 <= record["steps"] < 2**63,
            f"{path} is damaged: its step count is invalid",
        )
        return Checkpoint(tensors, record["steps"], record["position"], _notes(record))


def plain_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that JSON can hold, with their values as JSON gives them back."""
    plain = {}
    for name, value in options.items():
        with contextlib.suppress(TypeError, ValueError):
            plain[name] = json.loads(json.dumps(value))
    return plain


def notes_of(path: PathLike) -> dict[str, dict[str, Any]]:
    """Return the notes of the run that wrote a checkpoint, without reading its tensors. Any other file has none."""
    with contextlib.suppress(
        GraphcError, AttributeError, KeyError, TypeError, ValueError
    ):  # loading it reports a fault
        return _notes(json.loads(read_metadata(path)[RECORD]))
    return {}


def stored_keys(path: PathLike) -> list[str]:
    """Return the keys of a checkpoint's tensors, without reading their data."""
    with reading(path, "a checkpoint"):
        file: Any = safetensors.safe_open(os.fspath(path), "numpy", backend="pread")
        return list(file.keys())


def recorded(path: PathLike, name: str) -> dict[str, Any]:
    """Return one of a checkpoint's notes, such as its `options`. A note that is absent is empty."""
    return notes_of(path).get(name, {})


def _notes(record: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    return {name: dict(note) for name, note in dict(record.get("notes", {})).items()}
