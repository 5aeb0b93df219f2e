"""Refuses the models and the options of `generate` that a generator cannot honour."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from transformers import GenerationMixin

from graphc.support.errors import GraphcError, require

OWN_CACHE = "the generator has one cache of its own"
NO_LAYERS = "the generator's programs return only logits"
ONE_TOKEN = "the generator returns the logits of one token at a time"
REFUSED_OPTIONS = {
    **dict.fromkeys(("cache", "past_key_values", "cache_implementation", "cache_config", "compile_config"), OWN_CACHE),
    **dict.fromkeys(("output_attentions", "output_hidden_states", "return_token_timestamps"), NO_LAYERS),
    **dict.fromkeys(("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit"), ONE_TOKEN),
    **dict.fromkeys(("inputs_embeds", "decoder_inputs_embeds"), "the generator takes tokens"),
}
ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
SETTLED_ARGUMENTS = ("use_cache", "return_dict", "debug_io")  # they change nothing that a generator returns


def refuse_model(module: Any) -> None:
    """Raise an error unless this is a generating model whose only state between tokens is keys and values."""
    name = type(module).__name__
    can_generate = isinstance(module, GenerationMixin) and hasattr(module, "config")
    require(can_generate, f"expected a transformers model that generates, as AutoModelForCausalLM loads, not a {name}")
    kinds = set(getattr(module.config.get_text_config(decoder=True), "layer_types", None) or ())
    if not kinds <= ATTENTION_LAYERS:
        raise GraphcError(f"{name} keeps other state than attention's keys and values, so gc.generator cannot take it")


def refuse_options(given: Mapping[str, Any], config: Any) -> None:
    """Raise an error for an option of `generate`, or of its configuration, that cannot be honoured."""
    for name, reason in REFUSED_OPTIONS.items():
        value = given.get(name, getattr(config, name, None))
        require(value is None or value is False, f"generate cannot honour {name}: {reason}")
    guides = given.get("guidance_scale", config.guidance_scale) not in (None, 1)
    require(not guides, f"generate cannot honour guidance_scale: {OWN_CACHE}")


def refuse_unused(arguments: Mapping[str, Any]) -> None:
    """Raise an error if one of these further arguments of `forward` would have changed its result."""
    for name, value in arguments.items():
        if name == "logits_to_keep":
            require(isinstance(value, int) and value == 1, f"generate cannot honour logits_to_keep: {ONE_TOKEN}")
        elif name not in SETTLED_ARGUMENTS:
            require(value is None or value is False, f"generate cannot honour {name}: no compiled program takes it")
