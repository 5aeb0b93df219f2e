"""Defines the object that `generate` holds in place of a cache."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import torch
from transformers.cache_utils import Cache, DynamicCache, EncoderDecoderCache

from graphc.ir import Array
from graphc.torch.generation.parts import HIDDEN
from graphc.torch.generation.programs import Decoder, as_array


class Sequences(Cache):  # type: ignore[misc]
    """Presents a decoder's sequences as a `Cache`. The keys and values stay in the program, and are copied on
    request.
    """

    def __init__(self, decoder: Decoder, encoded: Mapping[str, Array]) -> None:
        super().__init__(layers=[])
        self._decoder = decoder
        self._across = [x for name, x in encoded.items() if name != HIDDEN]
        self._copy: tuple[int, DynamicCache] | None = None  # with the length that it has

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._decoder.length

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self._decoder.reorder(as_array(beam_idx))
        self._copy = None

    @property
    def self_attention_cache(self) -> DynamicCache:
        if not self._copy or self._copy[0] != self._decoder.length:
            self._copy = self._decoder.length, _cache_of(self._decoder.past())
        return self._copy[1]

    @functools.cached_property
    def cross_attention_cache(self) -> DynamicCache:
        return _cache_of(self._across)

    def copied(self) -> Cache:
        """Return a cache of one of the classes of `transformers`, with a copy of the contents."""
        own = self.self_attention_cache
        return EncoderDecoderCache(own, self.cross_attention_cache) if self._across else own


def _cache_of(arrays: Sequence[Array]) -> DynamicCache:
    """Return a cache of these arrays: the first layer's keys, its values, the second layer's keys, and so on."""
    tensors = [*map(torch.from_numpy, arrays)]
    return DynamicCache(list(zip(tensors[::2], tensors[1::2], strict=True)))
