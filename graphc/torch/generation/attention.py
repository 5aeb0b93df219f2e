"""Registers the attention function that a `transformers` model calls while it is traced."""

from __future__ import annotations

import math
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

NAME = "graphc"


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


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, sdpa_mask)


def use_own_attention(model: Any) -> None:
    """Switch each part of the model to graphc's attention function, if it can switch and is not set to "eager"."""
    for module in model.modules():
        config: Any = getattr(module, "config", None)
        can_switch = isinstance(config, PreTrainedConfig) and hasattr(module, "_can_set_attn_implementation")
        if can_switch and config._attn_implementation != "eager" and module._can_set_attn_implementation():
            config._attn_implementation_internal = NAME
