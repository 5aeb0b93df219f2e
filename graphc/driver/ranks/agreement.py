"""Checks at start-up that all ranks mean the same run, and gives each of them rank 0's weights."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import tempfile
import weakref
from collections.abc import Iterable, Mapping
from typing import IO

import numpy as np

from graphc.driver.compiling.train import Train
from graphc.frontend.definition import ModelDefinition
from graphc.ir import Array, Lazy, static
from graphc.passes.train.optimizers import by_rate
from graphc.runtime.world import World
from graphc.support.errors import GraphcError


def _digest(pieces: Iterable[bytes | memoryview]) -> str:
    total = hashlib.sha256()
    for piece in pieces:
        total.update(piece)
    return total.hexdigest()


def agree(world: World, settings: Mapping[str, object]) -> None:
    """Raise the same error on every rank unless all have the same settings.

    The error shows the first line that differs.
    """
    texts = {name: value if isinstance(value, str) else repr(value) for name, value in settings.items()}
    digests = world.exchange({name: _digest([text.encode(errors="replace")]) for name, text in texts.items()})
    for rank, theirs in enumerate(digests):
        for name in {**digests[0], **theirs}:
            if theirs.get(name) != digests[0].get(name):
                everyones = world.exchange(texts.get(name, "nothing") if world.rank in (0, rank) else "")
                lines = itertools.zip_longest(
                    everyones[0].split("\n"), everyones[rank].split("\n"), fillvalue="nothing"
                )
                first, other = next(pair for pair in lines if pair[0] != pair[1])
                notes = [f"rank 0 has {first.strip():.200}", f"rank {rank} has {other.strip():.200}"]
                raise GraphcError(f"ranks 0 and {rank} disagree on {name}", notes=notes)


def describe_training(train: Train | None) -> dict[str, object]:
    """Return the training settings on which the ranks must agree.

    The loss is left out because it shows in the graph, and the learning rate because each step compares it.
    """
    if train is None:
        return {"the training": "inference"}
    optimizers = [repr(dataclasses.replace(each, lr=0)) for each in by_rate(train.optimizer).values()]
    return {
        "the training": "training",
        "the optimizer": ", ".join(optimizers or ["None"]).replace("lr=0, ", ""),
        "the optimizers' patterns": list(train.optimizer) if isinstance(train.optimizer, Mapping) else None,
        "accumulate": train.accumulate,
        "ema": train.ema,
        "clip_norm": train.clip_norm,
        "eval_mode": train.eval_mode,
        "freeze": train.freeze,
        "gradients": train.gradients,
    }


def with_first_weights(world: World, model: ModelDefinition, declared: Mapping[str, Lazy]) -> ModelDefinition:
    """Return the model with rank 0's values for the `declared` weights.

    Only tensors that differ travel, one at a time. They wait on disk, so that no rank holds the whole model in memory.
    All ranks must call it.
    """
    digests = world.exchange({key: _digest(data.byte_pieces()) for key, data in declared.items()})
    changed: dict[str, Lazy] = {}
    store: _Store | None = None
    for key, data in declared.items():
        if any(theirs[key] != digests[0][key] for theirs in digests):
            array = world.from_first(np.array(data.load(), order="C"))
            if digests[world.rank][key] != digests[0][key]:
                store = store or _Store()
                changed[key] = store.add(array)
    return model.with_weights(changed) if changed else model


class _Store:
    """Keeps arrays in a temporary file, from which they are read when wanted."""

    def __init__(self) -> None:
        self.file: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def add(self, array: Array) -> Lazy:
        start, type = self.file.seek(0, 2), Lazy.of(array).type
        self.file.write(array.reshape(-1).view(np.uint8).data)

        def load() -> Array:
            self.file.seek(start)
            return np.frombuffer(self.file.read(type.nbytes), type.dtype.numpy).reshape(static(type.shape))

        return Lazy(type, load)
