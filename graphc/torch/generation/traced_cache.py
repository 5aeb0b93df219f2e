"""Defines the cache of keys and values that a model sees while it is traced. Its tensors become the program's state."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from transformers.cache_utils import Cache, CacheLayerMixin

from graphc.frontend.library.transformers import update_slice
from graphc.ir import Value
from graphc.torch.table import CallSite, converts

# The starts of the states' keys: of what the decoder has seen so far, and of what the encoder made.
PAST, ENCODED = "cache.past.", "cache.encoded."
POSITION_AXIS = -2  # of each of those states

torch.library.define("graphc::appended", "(str key, Tensor new, Tensor start, int capacity) -> Tensor")
torch.library.define("graphc::held", "(str key, Tensor like, int[] shape, ScalarType dtype) -> Tensor")
torch.library.register_fake(
    "graphc::appended", lambda key, new, start, capacity: new.new_empty(*new.shape[:-2], capacity, new.shape[-1])
)
torch.library.register_fake("graphc::held", lambda key, like, shape, dtype: like.new_empty(shape, dtype=dtype))


@converts("graphc::appended")
def _appended(c: CallSite, key: str, new: Value, start: Value) -> Value:
    """Write new keys or values into the state `key` from position `start`, and return the whole state."""
    state = c.b.state(key, c.dtype[c.shape])
    return c.b.assign(state, update_slice(state, new, start, POSITION_AXIS))


converts("graphc::held")(lambda c, key: c.b.state(key, c.dtype[c.shape]))


def held(name: str, like: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Return a tensor for a state that holds a result of the encoder, and that the program only reads.

    `like` is any tensor of the trace.
    """
    return torch.ops.graphc.held(ENCODED + name, like, shape, dtype)


class _Layer(CacheLayerMixin):  # type: ignore[misc]
    """Caches one layer's keys and values. There is room for `capacity` positions, of which `length` are filled."""

    is_sliding = False  # a window is left to the mask

    def __init__(self, index: int, length: Any, capacity: int) -> None:
        super().__init__()
        self._index, self._length, self._capacity = index, length, capacity

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """Do nothing, since the program declares the memory."""

    def update(self, key_states: Any, value_states: Any, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        self.keys, self.values = (
            torch.ops.graphc.appended(f"{PAST}{self._index}.{name}", new, self._length, self._capacity)
            for name, new in (("keys", key_states), ("values", value_states))
        )
        self._length, self.is_initialized = self._length + key_states.shape[POSITION_AXIS], True
        return self.keys, self.values

    def get_mask_sizes(self, query_length: Any) -> tuple[int, int]:
        return self._capacity, 0

    def get_seq_length(self) -> Any:
        return self._length

    def get_max_length(self) -> int:
        return self._capacity


def past_cache(layers: int, start: torch.Tensor, capacity: int) -> Cache:
    """Return a cache that holds `start` positions, and writes new ones after those."""
    return Cache(layers=[_Layer(index, start, capacity) for index in range(layers)])


def filled_cache(tensors: Sequence[torch.Tensor]) -> Cache:
    """Return a cache that holds these tensors: the first layer's keys, its values, the second layer's keys, ..."""
    layers = []
    for index, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
        layers.append(layer := _Layer(index, keys.shape[POSITION_AXIS], keys.shape[POSITION_AXIS]))
        layer.keys, layer.values, layer.is_initialized = keys, values, True
    return Cache(layers=layers)
