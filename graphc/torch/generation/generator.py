"""Defines `Generator`, the object that `gc.generator` returns."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import numpy as np
import torch
from transformers.cache_utils import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutputWithPast

from graphc.driver.arguments import CompileArguments
from graphc.driver.program import executor_of
from graphc.ir import Array
from graphc.ir.attributes import coerce
from graphc.plan import Report
from graphc.quantization.api import WeightRounding
from graphc.support.errors import GraphcError, require, unknown
from graphc.torch.generation.hollow import HollowModel
from graphc.torch.generation.parts import ArgumentNames
from graphc.torch.generation.programs import CacheShape, Decoder, Encoder, PartCompiler, as_array
from graphc.torch.generation.requests import refuse_model, refuse_options, refuse_unused
from graphc.torch.generation.sequences import Sequences
from graphc.torch.generation.suppression import with_quick_suppression

COMPILE_OPTIONS = (
    "device", "inplace", "reuse", "memory_budget", "target", "disable", "tf32", "cuda_graph", "kernels", "precision",
    "deterministic",
)  # fmt: skip


class Generator:
    """Generates tokens as a `transformers` model does, with compiled programs. Threads may share it: calls
    take turns.
    """

    def __init__(self, module: Any, max_length: int, weights: str | None, options: Mapping[str, Any]) -> None:
        refuse_model(module)
        self.max_length = coerce(max_length, int, "max_length")
        require(self.max_length > 1, f"max_length must be at least 2, not {max_length}")
        for name in options.keys() - {"threads", *COMPILE_OPTIONS}:
            raise unknown("option of gc.generator", name, COMPILE_OPTIONS)
        arguments = CompileArguments(**options)
        arguments.options_on(arguments.settings().device)  # a wrong option shows now
        rounding = None if weights is None else WeightRounding(weights)
        self._compiler = PartCompiler(HollowModel(module), arguments, rounding)
        self._names = ArgumentNames.of(module)
        self._encoder = Encoder(self._compiler) if module.config.is_encoder_decoder else None
        self._decoder: Decoder | None = None
        self._sequences: Sequences | None = None  # those that the decoder holds now
        self._lock = threading.RLock()
        self._front = self._new_front()
        self.config, self.generation_config = self._front.config, self._front.generation_config

    def __repr__(self) -> str:
        return f"<graphc generator of {type(self._front).__name__}, for {self.max_length} tokens>"

    def generate(self, *inputs: Any, **options: Any) -> Any:
        """Generate as the module's own `generate` does, with the same arguments and results.

        It raises an error for a request that could pass `max_length`, and for an option that the programs cannot
        honour, such as `past_key_values` or `output_attentions`.
        """
        with self._lock, _one_torch_thread():
            self._front.generation_config = self.generation_config
            given = inspect.signature(self._front.generate).bind(*inputs, **options)
            named = {**given.arguments, **given.kwargs}
            refuse_options(named, named.get("generation_config") or self.generation_config)
            for name in "inputs", "input_ids", self._names.tokens:
                self._refuse_long_prompt(named.get(name))
            try:
                result = self._front.generate(*inputs, **options)
                if isinstance(sequences := getattr(result, self._names.cache, None), Sequences):
                    result[self._names.cache] = sequences.copied()
                return result
            finally:
                self._sequences = None

    def report(self, rows: int = 1) -> Report:
        """Compile for `rows` sequences, the batch times the beams, and return the memory that the decoder takes.

        An encoder-decoder's memory depends on its input, so it ignores `rows`. Its report is that of the last call of
        `generate`, and it raises an error before the first.
        """
        with self._lock:
            if not self._encoder:
                require(coerce(rows, int, "rows") > 0, f"rows must be at least 1, not {rows}")
                self._decoder_for(CacheShape(rows, self.max_length))
            require(self._decoder, "an encoder-decoder has a report once it has generated")
            assert self._decoder
            reports = [Report.of(plan) for plan in executor_of(self._decoder.program).machine.loaded]
            return max(reports, key=lambda report: report.total_bytes)

    def _new_front(self) -> Any:
        """Return the copy of the model whose `generate` runs, with programs in place of `forward` and of the encoder.

        A call of any other layer raises an error, since the copy has no weights.
        """
        front = self._compiler.model.twin()
        front.generation_config.cache_implementation = None  # some models ask for a kind of cache by default
        for name, module in front.named_modules():
            module._forward_hooks.clear()  # the traces hold what they do
            module._forward_pre_hooks.clear()
            module.forward = _in_place_of(module.forward, functools.partial(_refuse_layer, name))
        front.forward = _in_place_of(front.forward, self._forward)
        if self._encoder:
            front.get_encoder().forward = _in_place_of(front.get_encoder().forward, self._encode)
        front._validate_generated_length = functools.partial(self._check_length, front._validate_generated_length)
        front._get_logits_processor = functools.partial(with_quick_suppression, front._get_logits_processor)
        return front

    def _refuse_long_prompt(self, tokens: Any) -> None:
        if isinstance(tokens, torch.Tensor) and tokens.ndim == 2 and not tokens.is_floating_point():
            self._require_room(tokens.shape[1], f"the prompt has {tokens.shape[1]} tokens")

    def _require_room(self, length: int, what: str, advice: str = "shorten it") -> None:
        if length > self.max_length:
            note = f"{advice}, or give gc.generator a larger max_length"
            raise GraphcError(f"{what}, and the generator's max_length is {self.max_length}", notes=[note])

    def _check_length(self, check: Callable[..., None], config: Any, prompt_length: int, *rest: Any) -> None:
        """Run the library's own `check` of the lengths, and refuse a request that could pass `max_length`."""
        check(config, prompt_length, *rest)
        asked = f"{prompt_length} tokens and up to {config.max_length - prompt_length} new ones are asked for"
        self._require_room(config.max_length, asked, "pass a smaller max_new_tokens")

    def _encode(self, **arguments: Any) -> BaseModelOutput:
        """Stand in for the encoder's `forward`."""
        assert self._encoder
        names = (self._front.main_input_name, "attention_mask")
        inputs = {name: as_array(x) for name in names if (x := arguments.pop(name, None)) is not None}
        refuse_unused(arguments)
        return BaseModelOutput(torch.from_numpy(self._encoder.encode(inputs)))

    def _forward(self, **arguments: Any) -> CausalLMOutputWithPast:
        """Stand in for the model's `forward`, but return only the last token's logits.

        Given the cache that it returned last, it continues those sequences. No cache, or an empty one, starts new
        sequences, and any other is refused.
        """
        names = self._names
        tokens, mask, positions = (
            None if (x := arguments.pop(name, None)) is None else as_array(x)
            for name in (names.tokens, names.mask, names.positions or "")
        )
        cache = arguments.pop(names.cache, None)
        source = {name: arguments.pop(name, None) for name in self._source_names}
        refuse_unused(arguments)
        require(tokens is not None and tokens.ndim == 2 and tokens.size, "the prompt must be tokens [batch, length]")
        assert tokens is not None
        if cache is None or cache is not self._sequences:
            _require_an_empty(cache)
            self._begin(len(tokens), source)
        assert self._decoder
        length = self._decoder.length + tokens.shape[1]
        self._require_room(length, f"the sequence has {length} tokens")
        if mask is not None:
            expected = len(tokens), length
            require(mask.shape == expected, f"{names.mask} is {list(mask.shape)}, but the tokens are {list(expected)}")
        fits = positions is None or positions.shape in (tokens.shape, (1, tokens.shape[1]))
        require(fits, f"{names.mask} or {names.positions} does not fit the tokens, which are {list(tokens.shape)}")
        logits = torch.from_numpy(self._decoder.extend(tokens, mask, positions))
        is_kept = arguments.get("use_cache") is not False
        return CausalLMOutputWithPast(logits=logits, **{names.cache: self._sequences if is_kept else None})

    @property
    def _source_names(self) -> tuple[str, ...]:
        """Return the arguments of `forward` that hold the encoder's input or result. A lone decoder has none."""
        return (self._front.main_input_name, "attention_mask", "encoder_outputs") if self._encoder else ()

    def _begin(self, rows: int, source: dict[str, Any]) -> None:
        """Start `rows` new sequences, and compile the decoder first if its cache needs another shape.

        `source` holds the arguments of `forward` for the encoder's input or its result, and `encoder_outputs` is popped
        from it. It is empty for a lone decoder.
        """
        shape, encoded, mask = CacheShape(rows, self.max_length), dict[str, Array](), None
        if self._encoder:
            hidden = as_array((source.pop("encoder_outputs") or self._encode(**source))[0])
            mask = None if source["attention_mask"] is None else as_array(source["attention_mask"])
            room, mask_shape = hidden.shape[1], None if mask is None else mask.shape
            if self._encoder.reads_text:  # then the state has room for every length
                self._require_room(room, f"the prompt has {room} tokens")
                mask = np.ones(hidden.shape[:2], np.int64) if mask is None else mask
                room, mask_shape = self.max_length, (rows, self.max_length)
            encoded = self._encoder.project(hidden)
            shapes = tuple((name, (*x.shape[:-2], room, x.shape[-1])) for name, x in encoded.items())
            shape = CacheShape(rows, self.max_length, shapes, mask_shape)
        decoder = self._decoder_for(shape)
        decoder.begin(encoded, mask)
        self._sequences = Sequences(decoder, encoded)

    def _decoder_for(self, shape: CacheShape) -> Decoder:
        """Return the decoder for this shape of the cache. One decoder is kept, so another shape compiles again."""
        if not self._decoder or self._decoder.shape != shape:
            self._decoder = self._sequences = None  # first, so that the weights are never held twice
            self._decoder = Decoder(self._compiler, shape)
        return self._decoder


def _require_an_empty(cache: Any) -> None:
    """Refuse any cache but the empty one that `generate` makes by default."""
    own = cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache
    is_default = own is None or (type(own) is DynamicCache and not own.get_seq_length())
    require(is_default, "the generator has one cache of its own, and cannot follow a second set of sequences")


def _in_place_of(forward: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that calls `replacement` with all arguments by name.

    It has the signature of `forward`, which `generate` inspects.
    """
    signature = inspect.signature(forward)

    @functools.wraps(forward)
    def call(*positional: Any, **named: Any) -> Any:
        return replacement(**dict(zip(signature.parameters, positional, strict=False)), **named)

    return call


def _refuse_layer(name: str, /, **_: Any) -> NoReturn:
    raise GraphcError(f"generate calls the layer '{name}' by itself, and gc.generator compiles only the whole model")


@contextlib.contextmanager
def _one_torch_thread() -> Iterator[None]:
    """Hold PyTorch to one thread. After each small op, its idle threads would spin on the program's cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
