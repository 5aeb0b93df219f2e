"""Draws SpecAugment's masks with tensor ops. The speech models of `transformers` draw them in NumPy."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from graphc.support.errors import require

NAME = "_compute_mask_indices"  # each of those models' modules has its own copy of the function


def drawing_functions(namespaces: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the functions of `transformers` in these namespaces that `span_mask` stands in for, by their
    full names.
    """
    own = (each for each in namespaces if NAME in each and str(each.get("__name__")).startswith("transformers."))
    return {f"{each['__name__']}.{NAME}": each[NAME] for each in own}


def span_mask(
    shape: tuple[int, int], mask_prob: float, mask_length: int, attention_mask: Any = None, min_masks: int = 0
) -> torch.Tensor:
    """Return a mask of random spans in each row, with the arguments and distribution of `_compute_mask_indices`."""
    rows, length = shape
    require(1 <= mask_length <= length, f"a span of {mask_length} cannot be masked in a length of {length}")
    rounding, places = torch.rand(()), torch.arange(length)

    def span_count(lengths: torch.Tensor) -> torch.Tensor:
        count = (
            (mask_prob * lengths / mask_length + rounding).long().clamp(min=min_masks).clamp(max=length // mask_length)
        )
        return torch.minimum(count, (lengths - mask_length + 1).clamp(min=0))

    whole = torch.full((rows, 1), length)
    lengths = whole if attention_mask is None else attention_mask.sum(-1, keepdim=True)
    counts = span_count(lengths)
    scores = torch.where(places <= lengths - mask_length, torch.rand(rows, length), 2)
    begun = (scores.argsort(-1).argsort(-1) < counts).cumsum(-1)  # the spans start at the lowest scores
    ended = torch.nn.functional.pad(begun, (mask_length, 0))[:, :length]
    # A row with no span has its last place masked, unless a row of the whole length has no span either.
    return (begun > ended) | ((counts == 0) & (span_count(whole) > 0) & (places == length - 1))
