"""Rounds a filter's weights in turn, and moves each error onto the later weights whose inputs vary with its own.

This is the method of GPTQ (Frantar and others, 2022). Neighbouring pixels and the channels after a ReLU are strongly
correlated, so errors that plain rounding would add up mostly cancel.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from graphc.ir import Array, ceil_div, static
from graphc.quantization.layers import Layer

LONGEST_RUN = 320  # weights of a filter that make up for each other; time and memory grow with it
WINDOWS_A_BATCH = 2048
DAMPING = 0.01  # of the inputs' mean square, which keeps the changes to the weights small
STEP = 16  # weights whose errors reach the rest of the run in one product


class Correlations:
    """Holds the summed products of a layer's inputs with each other, as `[groups, runs, run, run]`.

    The depth is cut into `runs` runs of `run` weights, and only weights of one run make up for each other.
    """

    def __init__(self, layer: Layer) -> None:
        self.layer, self.runs = layer, ceil_div(layer.depth, LONGEST_RUN)
        self.run = ceil_div(layer.depth, self.runs)
        self.sums: Array | None = None
        self.count = 0

    def add(self, x: Array, rng: np.random.Generator) -> None:
        """Take in a sample of the windows of an image, or of the rows of a matrix.

        `x` is a batch of the layer's inputs: `[N, channels, ...]` for a convolution, and `[..., depth]` for a matrix.
        It is ignored if it meets only a part of the weight, or the layer is a transposed convolution.
        """
        layer = self.layer
        if layer.kind == "convolution":
            kernel, axes = static(layer.type.shape[2:]), tuple(range(2, x.ndim))
            spans = [(taps - 1) * step + 1 for taps, step in zip(kernel, layer.dilations, strict=True)]
            x = np.pad(x, [(0, 0), (0, 0), *((span // 2, span // 2) for span in spans)])
            spanned: Any = sliding_window_view(x, spans, axes)
            windows = np.moveaxis(spanned[..., *(slice(None, None, step) for step in layer.dilations)], 1, x.ndim - 1)
            places = windows.shape[: x.ndim - 1]
        else:
            windows, places = x[None], (1, *x.shape[:-1])
        if windows.size != np.prod(places) * layer.groups * layer.depth or layer.kind == "transposed convolution":
            return  # it reads a part of the weight
        taken = rng.permutation(int(np.prod(places)))[:WINDOWS_A_BATCH]
        rows = self._in_runs(windows[np.unravel_index(taken, places)].reshape(len(taken), layer.groups, layer.depth))
        rows = np.ascontiguousarray(rows.transpose(1, 2, 0, 3))
        with np.errstate(over="ignore", invalid="ignore"):
            self.sums = rows.mT @ rows + (0 if self.sums is None else self.sums)
        self.count += len(taken)

    def _in_runs(self, x: Array, fill: float = 0) -> Array:
        """Pad the last axis, the depth, with `fill`, and split it into `[runs, run]`."""
        padding = [*((0, 0) for _ in x.shape[1:]), (0, self.runs * self.run - self.layer.depth)]
        return np.pad(x, padding, constant_values=fill).reshape(*x.shape[:-1], self.runs, self.run)

    @property
    def are_usable(self) -> bool:
        return self.sums is not None and bool(np.isfinite(self.sums).all() and self.sums.any())

    def _damped(self) -> Array:
        """Return the matrices `X.T @ X` of the layer's inputs, scaled so that their diagonals average 1, and then
        damped.

        Damping enlarges the diagonal. The fewer the samples, the larger it gets, and so the less their correlations
        count.
        """
        assert self.sums is not None
        sums, identity = self.sums.astype(np.float64), np.eye(self.run)
        sums /= np.maximum(np.einsum("grii->gr", sums) / self.run, 1e-300)[..., None, None]
        doubt = min(1, self.run / self.count)
        damped: Array = sums * (1 + doubt * identity) + (DAMPING + doubt**2) * identity
        return damped

    def mean_squares(self) -> Array:
        """Return the inputs' mean square at each index of a matrix's depth, relative to the others of its run.

        That is how much a weight's rounding error counts there.
        """
        return self._damped().diagonal(0, 2, 3).reshape(-1)[: self.layer.depth].astype(np.float32)

    def compensated(self, weight: Array, scales: Array, limit: int) -> Array:
        """Round each filter's weights in turn, and move each error onto the later weights of its run.

        `weight` has its filters on the first axis, and `scales` holds a scale for every weight, in the same shape. The
        result is `[filters, depth]`, with integers from `-limit` to `limit - 1`. Call it only if `are_usable`.
        """
        shape = self.layer.groups, -1, self.layer.depth
        rest, steps = (
            np.ascontiguousarray(self._in_runs(x.astype(np.float32).reshape(shape), fill).transpose(0, 2, 3, 1))
            for x, fill in ((weight, 0), (scales, 1))
        )
        factor = np.linalg.cholesky(np.linalg.inv(self._damped()))
        shares = (factor / np.einsum("grii->gri", factor)[:, :, None]).astype(np.float32)  # of each error, by column
        integers = np.empty(rest.shape, np.int8)
        for first in range(0, self.run, STEP):
            end = min(first + STEP, self.run)
            for i in range(first, end):  # each weight's place then holds its error
                integers[:, :, i] = np.clip(np.rint(rest[:, :, i] / steps[:, :, i]), -limit, limit - 1)
                rest[:, :, i] -= integers[:, :, i] * steps[:, :, i]
                rest[:, :, i + 1 : end] -= shares[:, :, i + 1 : end, i, None] * rest[:, :, i, None]
            rest[:, :, end:] -= shares[:, :, end:, first:end] @ rest[:, :, first:end]
        return integers.transpose(0, 3, 1, 2).reshape(self.layer.filters, -1)[:, : self.layer.depth]
