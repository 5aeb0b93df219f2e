"""Compiles the parts of a model, and runs them on arrays."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch

from graphc.driver.arguments import CompileArguments
from graphc.driver.compiling.compiler import inference_compiler
from graphc.driver.program import Program, executor_of
from graphc.frontend.model import definition_of
from graphc.ir import Array
from graphc.quantization.api import WeightRounding
from graphc.support.errors import require
from graphc.torch.generation.hollow import HollowModel, Part
from graphc.torch.generation.parts import HIDDEN, ArgumentNames, Decoding, Encoding, Projecting
from graphc.torch.generation.traced_cache import ENCODED, PAST
from graphc.torch.inputs import Dynamic
from graphc.torch.tensors import as_tensor

LONGEST_RUN = 128  # tokens. A longer prompt takes several runs, so that one plan of a known size serves every prompt
EXAMPLE_SIZE = 3  # of each open axis in a trace


@dataclasses.dataclass(frozen=True)
class PartCompiler:
    """Compiles any part of one model into a program, with the same options and the same rounding of weights."""

    model: HollowModel
    arguments: CompileArguments
    rounding: WeightRounding | None

    def compile(self, part: Part, example: Mapping[str, Array], dynamic: Dynamic) -> Program:
        traced = self.model.traced(part, {name: as_tensor(x) for name, x in example.items()}, dynamic)
        definition = definition_of(self.rounding.applied_to(traced) if self.rounding else traced)
        settings = self.arguments.settings()
        # No run writes what the encoder made, yet it is no constant.
        written = frozenset(key for key in definition.weights if key.startswith(ENCODED))
        options = dataclasses.replace(self.arguments.options_on(settings.device), shared=written)
        return Program(inference_compiler(definition, options), settings)


class Encoder:
    """Runs the encoder of an encoder-decoder, and makes the keys and values that the decoder reads from it."""

    def __init__(self, compiler: PartCompiler) -> None:
        self._compiler = compiler
        self.reads_text = compiler.model.module.main_input_name == "input_ids"
        self._programs: dict[type[Part], tuple[object, Program]] = {}  # with the types of inputs that each one takes

    def encode(self, inputs: Mapping[str, Array]) -> Array:
        return self._run(Encoding, inputs)[HIDDEN]

    def project(self, hidden: Array) -> dict[str, Array]:
        """Return the encoder's result and each layer's cross-attention keys and values, by name."""
        return {HIDDEN: hidden} | self._run(Projecting, {HIDDEN: hidden})

    def _run(self, part: type[Part], inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Run a part's program, compiling it first if the inputs' types are new. The batch and a text's length are
        open.
        """
        axes = {0: "N", 1: "S"} if self.reads_text else {0: "N"}
        types = {name: ((EXAMPLE_SIZE,) * len(axes) + x.shape[len(axes) :], x.dtype) for name, x in inputs.items()}
        if part not in self._programs or self._programs[part][0] != types:
            self._programs.pop(part, None)
            example = {name: np.zeros(*type) for name, type in types.items()}
            module = part(self._compiler.model.module)
            self._programs[part] = types, self._compiler.compile(module, example, dict.fromkeys(inputs, axes))
        return self._programs[part][1].run(inputs)


class CacheShape(NamedTuple):
    """Holds all that decides the shapes of a decoder's state and inputs, beside the number of new tokens."""

    rows: int  # sequences that grow side by side: the batch times the beams
    capacity: int  # positions in each
    encoded: tuple[tuple[str, tuple[int, ...]], ...] = ()  # the shape of each state that comes from the encoder
    source_mask: tuple[int, ...] | None = None  # that of the mask of the encoder's input


class Decoder:
    """Runs the decoder's program for one shape of the cache. It holds one batch of sequences at a time.

    Call `begin` before the first `extend`, since a new decoder's cache holds the tokens of its warm-up.
    """

    def __init__(self, compiler: PartCompiler, shape: CacheShape) -> None:
        module = compiler.model.module
        self.shape, self.length = shape, 0
        self._takes_positions = ArgumentNames.of(module).positions is not None
        self._source = {"source_mask": np.ones(shape.source_mask, np.int64)} if shape.source_mask else {}
        positions = getattr(module.config.get_text_config(decoder=True), "max_position_embeddings", None)
        self._longest_run = min(LONGEST_RUN, shape.capacity, positions or LONGEST_RUN)
        example = self._feeds(np.zeros((shape.rows, min(EXAMPLE_SIZE, shape.capacity)), np.int64), None, None)
        dynamic: Dynamic = {name: {1: "T"} for name in ("tokens", "positions") if name in example}
        self.program = compiler.compile(Decoding(module, dict(shape.encoded)), example, dynamic)
        self._states = executor_of(self.program).machine.variables
        require(
            any(key.startswith(PAST) for key in self._states),
            f"{type(module).__name__} keeps no cache of keys and values, so gc.generator cannot take it",
        )
        for count in 1, self._longest_run:  # this loads both plans, so that no token waits for one
            self.program.run(self._feeds(np.zeros((shape.rows, count), np.int64), None, None))
        self.length = self._longest_run

    def begin(self, encoded: Mapping[str, Array], source_mask: Array | None) -> None:
        """Forget the sequences so far, and take what the encoder made for the next ones.

        `encoded` is the result of `Encoder.project`, and empty for a lone decoder. `source_mask` is the mask of the
        encoder's input, as `[rows, length]`, and None keeps the last one.
        """
        for past in self._filled_states():
            past[...] = 0  # a mask does not hide a NaN
        self.length = 0
        for name, x in encoded.items():
            if ENCODED + name in self._states:
                with self._editing(ENCODED + name) as state:
                    state[..., : x.shape[-2], :], state[..., x.shape[-2] :, :] = x, 0
        if source_mask is not None:
            self._source = {"source_mask": _widened(source_mask, self._source["source_mask"].shape[1])}

    def extend(self, tokens: Array, mask: Array | None, positions: Array | None) -> Array:
        """Append tokens to each sequence, and return the last token's logits as `[rows, 1, vocabulary]`.

        `tokens` is `[rows, new]`, and the caller must check that they fit the cache. `mask` is `[rows, earlier + new]`,
        with 0 for each token to hide, and None hides nothing. `positions` is `[rows, new]` or `[1, new]`, and None
        counts on from the length so far. A model that takes no positions ignores them.
        """
        for first in range(0, tokens.shape[1], self._longest_run):
            run = slice(first, first + self._longest_run)
            feeds = self._feeds(tokens[:, run], mask, None if positions is None else positions[:, run])
            logits = self.program.run(feeds)["logits"]
            self.length += feeds["tokens"].shape[1]
        return logits

    def reorder(self, sources: Array) -> None:
        """Let each sequence `i` continue from the one in row `sources[i]`, as beam search asks."""
        moved = np.flatnonzero(sources != np.arange(len(sources)))
        for past in self._filled_states() if len(moved) else ():
            past[moved] = past[sources[moved]]

    def past(self) -> list[Array]:
        """Return a copy of the cache so far: the first layer's keys, its values, the second layer's keys, and so on."""
        keys = sorted(
            (key for key in self._states if key.startswith(PAST)), key=lambda key: (int(key.split(".")[-2]), key)
        )
        return [self._states[key].read()[..., : self.length, :] for key in keys]

    def _feeds(self, tokens: Array, mask: Array | None, positions: Array | None) -> dict[str, Array]:
        """Return the feeds that append these tokens. By default the mask hides nothing, and the positions count on."""
        end = self.length + tokens.shape[1]
        seen = np.ones((self.shape.rows, end), np.int64) if mask is None else mask[:, :end]
        feeds = {"tokens": tokens, "start": np.array(self.length), "mask": _widened(seen, self.shape.capacity)}
        if self._takes_positions:
            feeds["positions"] = np.empty(tokens.shape, np.int64)
            feeds["positions"][:] = np.arange(self.length, end) if positions is None else positions
        return feeds | self._source

    def _filled_states(self) -> Iterator[Array]:
        """Yield the filled part of each state of past keys or values, for the caller to change."""
        for key in self._states:
            if key.startswith(PAST):
                with self._editing(key) as state:
                    yield state[..., : self.length, :]

    @contextlib.contextmanager
    def _editing(self, key: str) -> Iterator[Array]:
        """Yield a state as an array for the caller to change, and write it back on exit if the array is a copy.

        A copy is not written back if the block raises an error.
        """
        slot = self._states[key]
        array = slot.view if isinstance(slot.view, np.ndarray) else slot.read()
        yield array
        if array is not slot.view:
            slot.write(array)


def _widened(mask: Array, width: int) -> Array:
    """Return the mask padded on the right with zeros, to this width."""
    wide = np.zeros((len(mask), width), np.int64)
    wide[:, : mask.shape[1]] = mask
    return wide


def as_array(x: torch.Tensor) -> Array:
    """Return a tensor's values on the host. Floats of 16 bits become float32."""
    is_narrow = x.is_floating_point() and x.itemsize < 4
    array: Array = (x.float() if is_narrow else x).numpy(force=True)
    return array
