"""Replaces the logits processors that only forbid some tokens with quicker ones.

Those of `transformers` compare each token of the vocabulary with the forbidden tokens at each step, which takes as long
as a small model's whole step.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from transformers import (
    MinLengthLogitsProcessor,
    MinNewTokensLengthLogitsProcessor,
    SuppressTokensAtBeginLogitsProcessor,
    SuppressTokensLogitsProcessor,
)

# For each kind: the attribute that holds its tokens, and whether it forbids them after a sequence of some length.
KINDS: dict[type, tuple[str, Callable[[Any, int], bool]]] = {
    SuppressTokensLogitsProcessor: ("suppress_tokens", lambda own, length: True),
    SuppressTokensAtBeginLogitsProcessor: ("begin_suppress_tokens", lambda own, length: length == own.begin_index),
    MinLengthLogitsProcessor: ("eos_token_id", lambda own, length: length < own.min_length),
    MinNewTokensLengthLogitsProcessor: (
        "eos_token_id",
        lambda own, length: length - own.prompt_length_to_skip < own.min_new_tokens,
    ),
}


class _Suppression:
    """Stands in for the processor `own`, and sets the scores of its forbidden tokens to -inf by index."""

    def __init__(self, own: Any) -> None:
        attribute, self._applies = KINDS[type(own)]
        self._own, self._tokens = own, getattr(own, attribute).flatten().long()

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if not self._applies(self._own, input_ids.shape[-1]):
            return scores
        return scores.index_fill(1, self._tokens[(self._tokens >= 0) & (self._tokens < scores.shape[1])], -torch.inf)


def with_quick_suppression(make: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Call `make` for its logits processors, and return them with a quick stand-in for each whose kind is in
    `KINDS`.
    """
    made = make(*arguments, **options)
    return type(made)(_Suppression(each) if type(each) in KINDS else each for each in made)
