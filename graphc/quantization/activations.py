"""Gathers statistics of a layer's inputs during calibration, and chooses from them how the inputs are rounded.

The *form* of a layer's inputs is one of `layers.Activations`: floats, or 8 bits with one kind of scale.
"""

from __future__ import annotations

import numpy as np

from graphc.ir import Array
from graphc.quantization.compensation import Correlations
from graphc.quantization.layers import BLOCK, Activations, FixedScale, Layer

SAMPLED_ROWS = 512  # that are kept of a layer's inputs
MOST_ERROR = 0.025  # that a quicker kind of scale may add to a matrix's result
CLIPPING_WEIGHT = 8  # clipping errs in one direction, and unseen inputs reach further than the calibration's
SHARES_OF_RANGE = np.linspace(1, 0.2, 33)
FEWEST_PRODUCTS = 64  # for each element of an input; with fewer, finding its scale at run time takes more than it saves
with np.errstate(invalid="ignore"):
    # The middle of each bin of a histogram whose bins are the values of bfloat16.
    BIN_VALUES = (np.arange(1 << 16, dtype=np.uint32) << 16 | 1 << 15).view(np.float32).astype(np.float64)


class Observed:
    """Holds the range of a layer's inputs, their histogram, a sample of their rows, and their correlations."""

    def __init__(self, layer: Layer) -> None:
        self.layer, self.low, self.high = layer, 0.0, 0.0
        self.counts = np.zeros(len(BIN_VALUES), np.int64)
        self.rows: Array | None = None  # each holds the channels of a pixel, or one row of a matrix
        self.correlations = Correlations(layer)
        self._ranks = np.empty(0)  # the sample is the rows that have drawn the lowest
        self._rng = np.random.default_rng(0)

    def add(self, x: Array) -> None:
        """Add one batch of the layer's inputs to the statistics.

        `x` is the operand as the layer reads it: a matrix's has its depth last, and a convolution's has its channels on
        axis 1.
        """
        if not x.size:
            return
        x = np.ascontiguousarray(x, np.float32)
        self.low, self.high = np.minimum(self.low, x.min()), np.maximum(self.high, x.max())
        self.counts += np.bincount((x.view(np.uint32) >> 16).ravel(), minlength=len(BIN_VALUES))
        self.correlations.add(x, self._rng)
        rows = x if self.layer.kind == "matrix" else np.moveaxis(x, 1, -1)
        ranks = self._rng.random(x.size // rows.shape[-1])
        taken = np.argsort(ranks)[:SAMPLED_ROWS]
        new = rows.reshape(1, *rows.shape)[np.unravel_index(taken, (1, *rows.shape[:-1]))]
        if self.rows is not None and self.rows.shape[1] == new.shape[1]:
            new, ranks = np.concatenate([self.rows, new]), np.concatenate([self._ranks, ranks[taken]])
        else:
            ranks = ranks[taken]
        kept = np.argsort(ranks)[:SAMPLED_ROWS]
        self.rows, self._ranks = new[kept], ranks[kept]

    @property
    def is_usable(self) -> bool:
        """Whether some inputs were seen, all of them finite and not all zero."""
        return self.rows is not None and bool(np.isfinite([self.low, self.high]).all()) and self.high > self.low

    def fixed_scale(self) -> FixedScale:
        """Return the scale and zero point with the least estimated squared error over the histogram.

        The range may clip a few far values, so that the rest are rounded more finely. Call it only if `is_usable`.
        """
        is_seen = (self.counts > 0) & (np.abs(BIN_VALUES) > np.finfo(np.float32).tiny)
        values, counts = np.clip(BIN_VALUES[is_seen], self.low, self.high), self.counts[is_seen]
        lows, highs = self.low * SHARES_OF_RANGE[:, None], self.high * SHARES_OF_RANGE[:, None]
        below, above = (np.square(np.maximum(beyond, 0)) @ counts for beyond in (lows - values, values - highs))
        errors = CLIPPING_WEIGHT * (below[:, None] + above) + counts.sum() * np.square((highs.T - lows) / 255) / 12
        i, j = np.unravel_index(errors.argmin(), errors.shape)
        low, high = float(lows[i, 0]), float(highs[j, 0])
        # Zero is one of the integers, and both ends lie within them.
        zero_point = int(np.clip(round(255 * -low / (high - low)), low < 0, 255 - (high > 0)))
        scale = max(-low / max(zero_point, 1), high / max(255 - zero_point, 1), float(np.finfo(np.float32).tiny))
        return FixedScale(float(np.float32(scale)), zero_point)

    def error_of(self, form: Activations, weight: Array) -> float:
        """Estimate the relative error that rounding the inputs to this form adds to the layer's result.

        The error is a ratio of root mean squares. `weight` is the layer's weight in floats, as it is stored. The form
        must not be "floats", and calibration must have seen inputs that are finite and not all zero (`is_usable`).
        """
        assert self.rows is not None
        rows, layer = self.rows.astype(np.float64), self.layer
        by_filter = np.moveaxis(weight, layer.filter_axis, 0).astype(np.float32)
        squares = np.square(by_filter.reshape(layer.groups, -1, *by_filter.shape[1:]), dtype=np.float64)
        gains = squares.sum((1, *range(3, squares.ndim))).ravel()
        gains = gains if len(gains) == rows.shape[1] else np.ones(rows.shape[1])
        noise = np.square(_rounded_rows(rows, form) - rows) @ gains
        signal = np.square(rows - np.median(rows, 0)) @ gains + np.square(rows) @ gains / 100
        if layer.kind != "matrix":
            return float(np.sqrt(noise.sum() / signal.sum())) if signal.any() else 0.0
        # Each row counts alike, or a few tokens with outliers would hide what their scale does to all others.
        return float(np.sqrt((noise[signal > 0] / signal[signal > 0]).mean())) if signal.any() else 0.0


def _rounded_rows(rows: Array, form: Activations) -> Array:
    """Return `[rows, channels]` as they are after rounding to 8 bits in this form, in floats.

    Any form but a fixed scale, or blocks that divide the channels, gets a scale for each row.
    """
    if isinstance(form, FixedScale):
        return np.asarray(np.clip(np.rint(rows / form.scale), -form.zero_point, 255 - form.zero_point) * form.scale)
    runs = rows.reshape(len(rows), -1, BLOCK if form == "blocks" and rows.shape[1] % BLOCK == 0 else rows.shape[1])
    scales = np.maximum(np.abs(runs).max(-1, keepdims=True) / 127, 1e-300)
    return np.reshape(np.rint(runs / scales) * scales, rows.shape)


def run_time_form(layer: Layer) -> Activations:
    """Return the most exact form of a layer's inputs that needs no calibration and is still faster than floats.

    A matrix gets a scale for each block of a row if its depth allows, and else for each row: transformers have outliers
    in a few channels, which in blocks do not coarsen the rest of the row. A convolution of one or two axes gets a scale
    for each sample, unless it has groups or is very thin. Any other layer gets "floats". No such scale depends on the
    other samples of a batch.
    """
    if layer.kind == "matrix":
        return "blocks" if layer.depth % BLOCK == 0 else "rows"
    products = int(layer.type.size) // int(layer.type.shape[1]) // layer.groups
    return "samples" if layer.convolves_images and layer.groups == 1 and products >= FEWEST_PRODUCTS else "floats"


def calibrated_form(observed: Observed, weight: Array, needs_blocks: bool) -> tuple[Activations, float | None]:
    """Return the fastest form that is exact enough for a layer's inputs, and the error that it adds.

    A convolution of one or two axes gets a fixed scale. A matrix gets the first of a fixed scale, one for each row and
    its `run_time_form` that adds at most `MOST_ERROR`; it gets the last if none does, or with `needs_blocks`. Any other
    layer, or one with no usable statistics, gets its `run_time_form`, and None for the error.
    """
    layer, last = observed.layer, run_time_form(observed.layer)
    if not observed.is_usable or not (layer.kind == "matrix" or layer.convolves_images):
        return last, None
    fixed = observed.fixed_scale()
    if layer.kind == "convolution":
        return fixed, observed.error_of(fixed, weight)
    forms: list[Activations] = [last] if needs_blocks else [fixed, "rows", last]
    errors = [observed.error_of(form, weight) for form in forms]
    return next((pair for pair in zip(forms, errors, strict=True) if pair[1] <= MOST_ERROR), (last, errors[-1]))
