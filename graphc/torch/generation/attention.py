"""Chooses the attention function that a `transformers` model calls while it is traced."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AttentionInterface, PreTrainedConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.utils.generic import is_flash_attention_requested

SDPA, EAGER = "sdpa", "eager"  # the library's names for two implementations of attention


def _attention(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, dropout: float = 0.0,
    scaling: float | None = None, position_bias: Any = None, **rest: Any,
) -> Any:  # fmt: skip
    """Compute what the "sdpa" of `transformers` does, but with no copy of shared heads and no branch on the length.

    Return the output, and None for the attention weights. Causal attention with no mask, and attention with a
    `softcap`, are left to the library's function.
    """
    is_causal = getattr(module, "is_causal", True) if rest.get("is_causal") is None else rest["is_causal"]
    if (attention_mask is None and is_causal) or rest.get("softcap") is not None:
        rest |= {"dropout": dropout, "scaling": scaling, "position_bias": position_bias}
        return sdpa_attention_forward(module, query, key, value, attention_mask, **rest)
    mask = position_bias if attention_mask is None else attention_mask
    if position_bias is not None and attention_mask is not None:
        mask = torch.where(mask, position_bias, -math.inf) if mask.dtype is torch.bool else mask + position_bias
    y = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, mask, dropout, scale=scaling, enable_gqa=query.shape[1] != key.shape[1]
    )
    return y.transpose(1, 2).contiguous(), None


@contextlib.contextmanager
def own_attention() -> Iterator[None]:
    """Let graphc's function compute "sdpa" attention in this thread, until the block ends.

    It does not get a name of its own, since some models build another mask for any name that they do not know.
    """
    usual, thread = AttentionInterface()[SDPA], threading.get_ident()

    def attention(*arguments: Any, **options: Any) -> Any:
        is_replaced = usual is sdpa_attention_forward and threading.get_ident() == thread
        return (_attention if is_replaced else usual)(*arguments, **options)

    AttentionInterface.register(SDPA, attention)
    try:
        yield
    finally:
        AttentionInterface.register(SDPA, usual)


def use_traceable_attention(model: Any) -> None:
    """Switch each part of the model from a kernel that cannot be traced, such as flash attention, to "sdpa".

    A part whose attention "sdpa" cannot compute, as with sinks or a cap on the scores, gets "eager" instead.
    """
    for module in model.modules():
        config: Any = getattr(module, "config", None)
        can_switch = isinstance(config, PreTrainedConfig) and hasattr(module, "_can_set_attn_implementation")
        if can_switch and _is_kernel(config) and module._can_set_attn_implementation():
            config._attn_implementation_internal = SDPA if module._supports_sdpa else EAGER


def _is_kernel(config: Any) -> bool:
    """Say whether the config names one of the library's fast kernels, and so no attention function of the user's."""
    return bool(is_flash_attention_requested(config) or config._attn_implementation == "flex_attention")
