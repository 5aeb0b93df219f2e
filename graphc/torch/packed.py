"""Traces packed sequences. A mask of each batch's valid steps takes the place of its `batch_sizes`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from graphc.support.errors import require


class PackedBatches:
    """Stands in for the functions that pack, unpack and run packed sequences, and remembers each batch's mask."""

    def __init__(self) -> None:
        self._masks: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # by the id of `batch_sizes`, which it keeps

    def pack(self, x: torch.Tensor, lengths: torch.Tensor, batch_first: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """Stand in for `torch._pack_padded_sequence`: return the packed data and its `batch_sizes`.

        Each run checks that the lengths are sorted, longest first, and lie from 1 to the padded length.
        """
        x = x.transpose(0, 1) if batch_first else x
        torch._assert_async(((lengths > 0) & (lengths <= x.shape[0])).all(), "a length is 0, or past the padding")
        torch._assert_async((lengths <= lengths.cummin(0).values).all(), "the lengths must be sorted, longest first")
        mask = torch.arange(x.shape[0], device=lengths.device)[:, None] < lengths
        batch_sizes = mask.sum(1)[mask[:, 0]]
        self._masks[id(batch_sizes)] = batch_sizes, mask.to(x.device)
        return x[mask], batch_sizes

    def rows_of(self, x: Any) -> Any:
        """Return the number of sequences if `x` is the `batch_sizes` of a batch, and else None."""
        return self._masks[id(x)][1].shape[1] if id(x) in self._masks else None

    def unpack(
        self, data: torch.Tensor, batch_sizes: torch.Tensor, batch_first: bool, padding: float, total_length: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Stand in for `torch._pad_packed_sequence`: return the padded sequences and their lengths.

        `batch_sizes` must be the very tensor that `pack` returned, or this raises an error.
        """
        mask = self._mask(batch_sizes)
        x = self._padded(data, mask, padding)
        if total_length is not mask.shape[0]:
            steps = torch.arange(total_length, device=x.device)
            x = torch.cat([x, torch.full_like(x[:1], padding)])[steps.clamp(max=x.shape[0])]
        return x.transpose(0, 1) if batch_first else x, mask.sum(0).cpu()

    def run(self, layers: Callable[..., Any], data: torch.Tensor, batch_sizes: torch.Tensor) -> Any:
        """Run recurrent layers on packed data, and return the packed output followed by the last states.

        `layers` takes padded sequences and their lengths.
        """
        mask = self._mask(batch_sizes)
        y, *lasts = layers(self._padded(data, mask, 0), mask.sum(0))
        packed = y[mask]
        torch._check(packed.shape[0] == data.shape[0])
        return packed, *lasts

    def _mask(self, batch_sizes: torch.Tensor) -> torch.Tensor:
        require(id(batch_sizes) in self._masks, "a packed sequence must be packed inside forward: pass it padded")
        return self._masks[id(batch_sizes)][1]

    def _padded(self, data: torch.Tensor, mask: torch.Tensor, padding: float) -> torch.Tensor:
        rows = (mask.flatten().cumsum(0) - 1).view(mask.shape)
        return torch.where(mask.view(*mask.shape, *[1] * (data.ndim - 1)), data[rows], padding)
