"""Rounds a layer's weight to integers, with the scales that leave the least error."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from graphc.ir import Array, Lazy, bf16
from graphc.ops.quantization import UNSIGNED_ZERO, pack_nibbles
from graphc.quantization.compensation import Correlations
from graphc.quantization.layers import Layer

ROUNDED_AT_ONCE = 1 << 16  # elements, which stay in the cache through all candidates
# The integers that a block's largest weight may stand at. It goes to the negative end, which has one integer more.
CANDIDATES = {4: (-8, -8.4, -7.6, -7.2, -8.9, -6.8), 8: (-128, -127, -126)}


class Rounded(NamedTuple):
    """Holds a weight's integers and scales, and the error of rounding to them."""

    integers: Lazy  # two to a byte, if they have 4 bits
    scales: Lazy
    error: float  # relative to the weight


def rounded_weight(layer: Layer, weight: Array, bits: int, block: int, seen: Correlations | None = None) -> Rounded:
    """Round a weight with a scale for each `block` weights of its depth, or for each filter if `block` is 0.

    `weight` and the integers are laid out as the layer stores them. 4 `bits` need blocks. Where calibration has `seen`
    the layer's inputs, later weights of a filter make up for the errors of earlier ones.
    """
    by_filter = np.moveaxis(weight, layer.filter_axis, 0)
    rows = by_filter.reshape(layer.filters, layer.depth // (block or layer.depth), -1)
    integers, scales = np.empty(rows.shape, np.int8), np.empty(rows.shape[:2], bf16.numpy if block else np.float32)
    count = max(1, ROUNDED_AT_ONCE // layer.depth)
    importance = seen.mean_squares() if seen and block else None
    for first in range(0, len(rows), count):
        part, where = rows[first : first + count].astype(np.float32), slice(first, first + count)
        scale = _best_block_scales(part, bits, importance) if block else _usable(np.abs(part).max(-1) / 127)
        integers[where], scales[where] = _nearest(part, scale, bits), scale
    if seen:
        each_scale = np.broadcast_to(scales.astype(np.float32)[..., None], rows.shape)
        integers[:] = seen.compensated(rows, each_scale, 1 << bits - 1).reshape(rows.shape)
    noise = signal = 0.0
    for first in range(0, len(rows), count):
        part, where = rows[first : first + count].astype(np.float32), slice(first, first + count)
        noise += float(np.square(part - integers[where] * scales[where, :, None].astype(np.float32), dtype=float).sum())
        signal += float(np.square(part, dtype=float).sum())
    laid_out = np.ascontiguousarray(np.moveaxis(integers.reshape(*by_filter.shape), 0, layer.filter_axis))
    shaped = np.moveaxis(scales.reshape(layer.filters, -1, *(1,) * (weight.ndim - 2)), 0, layer.filter_axis)
    error = math.sqrt(noise / signal) if signal else 0.0
    return Rounded(Lazy.of(pack_nibbles(laid_out) if bits == 4 else laid_out), Lazy.of(shaped.copy()), error)


def as_unsigned(integers: Lazy) -> Lazy:
    """Return signed bytes as unsigned ones, with `UNSIGNED_ZERO` added.

    Other runtimes multiply a weight with one scale a filter by unsigned activations, as integers. If that weight is
    signed, their sums saturate on an x86 CPU without VNNI.
    """
    return Lazy.of((integers.load().astype(np.int16) + UNSIGNED_ZERO).astype(np.uint8))


def _usable(scales: Array) -> Array:
    """Replace each scale of 0 by 1, and each subnormal scale by the least normal float.

    A filter of zeros takes any scale, and a subnormal scale would be slow and inexact.
    """
    least = np.finfo(np.float32).tiny
    return np.where(scales == 0, 1, np.where(np.abs(scales) < least, least, scales)).astype(np.float32)


def _nearest(blocks: Array, scales: Array, bits: int) -> Array:
    whole: Array = np.rint(blocks / scales[..., None])
    return np.clip(whole, -(1 << bits - 1), (1 << bits - 1) - 1, out=whole)


def _best_block_scales(blocks: Array, bits: int, importance: Array | None) -> Array:
    """Return the scale for each block, among the `CANDIDATES`, that leaves the least squared error.

    `blocks` is `[filters, blocks, block]`, and the result lacks the last axis. `importance` weights the error at each
    index of the depth, and None weights all alike. A scale may be negative, and bfloat16 holds it exactly.
    """
    largest = np.take_along_axis(blocks, np.abs(blocks).argmax(-1)[..., None], -1)[..., 0]
    shares = np.ones(blocks.shape[1:], np.float32) if importance is None else importance.reshape(blocks.shape[1:])
    candidates, errors = [], []
    for end in CANDIDATES[bits]:
        candidates.append(_usable(largest / end).astype(bf16.numpy).astype(np.float32))
        misses = _nearest(blocks, candidates[-1], bits) * (candidates[-1] / _usable(largest))[..., None]
        misses -= blocks / _usable(largest)[..., None]
        errors.append(np.einsum("fbk,fbk,bk->fb", misses, misses, shares))
    best: Array = np.take_along_axis(np.stack(candidates), np.argmin(errors, 0)[None], 0)[0]
    return best
