"""Defines the three ways in which generation calls a model, each as a module that can be traced."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from transformers.cache_utils import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from graphc.torch.generation.attention import own_attention
from graphc.torch.generation.hollow import Part
from graphc.torch.generation.traced_cache import filled_cache, held, past_cache

HIDDEN = "hidden"  # the encoder's result


class ArgumentNames(NamedTuple):
    """Holds the names that a model's `forward` has for its decoder's arguments. `positions` is None if it
    takes none.
    """

    tokens: str
    mask: str
    positions: str | None
    cache: str
    takes_logits_to_keep: bool

    @staticmethod
    def of(model: Any) -> ArgumentNames:
        taken = inspect.signature(model.forward).parameters
        prefix = "decoder_" if model.config.is_encoder_decoder else ""
        positions = f"{prefix}position_ids" if f"{prefix}position_ids" in taken else None
        cache = "cache" if "cache" in taken else "past_key_values"
        return ArgumentNames(
            f"{prefix}input_ids", f"{prefix}attention_mask", positions, cache, "logits_to_keep" in taken
        )


class Encoding(Part):
    """Runs the encoder."""

    @own_attention()
    def forward(self, **inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        return {HIDDEN: self.inner.get_encoder()(**inputs, return_dict=True)[0]}


class Projecting(Part):
    """Makes the keys and values of each layer's cross-attention from the encoder's result.

    It calls the whole decoder, of which the program keeps only what those keys and values depend on.
    """

    @own_attention()
    def forward(self, hidden: torch.Tensor) -> dict[str, torch.Tensor]:
        names, cache = ArgumentNames.of(self.inner), EncoderDecoderCache(DynamicCache(), DynamicCache())
        tokens = hidden.new_zeros(hidden.shape[0], 1, dtype=torch.int64)
        self.inner(
            **{names.tokens: tokens, names.cache: cache}, encoder_outputs=BaseModelOutput(hidden), use_cache=True
        )
        layers = enumerate(cache.cross_attention_cache.layers)
        return {f"{index}.{name}": getattr(layer, name) for index, layer in layers for name in ("keys", "values")}


class Decoding(Part):
    """Takes the next tokens, adds them to the cache, and returns the logits after the last one."""

    def __init__(self, model: Any, encoded: Mapping[str, tuple[int, ...]]) -> None:
        """Wrap the model. `encoded` holds the shapes of the results of `Encoding` and `Projecting`, if it has those."""
        super().__init__(model)
        self.encoded = dict(encoded)

    @own_attention()
    def forward(
        self, tokens: torch.Tensor, start: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor | None = None,
        source_mask: torch.Tensor | None = None,
    ) -> dict[str, torch.Tensor]:  # fmt: skip
        """Append `tokens` at position `start` of the cache. `mask` covers the cache's whole capacity."""
        model, names = self.inner, ArgumentNames.of(self.inner)
        layers = len(self.encoded) // 2 or model.config.get_text_config(decoder=True).num_hidden_layers
        cache = past_cache(layers, start, mask.shape[1])
        arguments = {names.tokens: tokens, names.mask: mask, "use_cache": True, "return_dict": True}
        arguments |= {names.positions: positions} if names.positions else {}
        arguments |= {"logits_to_keep": 1} if names.takes_logits_to_keep else {}
        if self.encoded:
            states = {name: held(name, tokens, shape, model.dtype) for name, shape in self.encoded.items()}
            arguments |= {"encoder_outputs": BaseModelOutput(states.pop(HIDDEN)), "attention_mask": source_mask}
            cache = EncoderDecoderCache(cache, filled_cache(list(states.values())))
        return {"logits": model(**arguments, **{names.cache: cache}).logits[:, -1:]}
