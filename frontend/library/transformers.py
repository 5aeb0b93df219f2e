"""Defines attention, rotary embeddings, and the slice update that fills a transformer's key-value cache."""

from __future__ import annotations

import math

import numpy as np

from graphc.frontend.builder import builder_of
from graphc.frontend.library.dropout import random_numbers
from graphc.frontend.library.functions import as_indices
from graphc.frontend.library.registry import function
from graphc.ir import Dim, Value, i64, static
from graphc.ir.types import normalize_axis
from graphc.ops.attention import Attention
from graphc.ops.elementwise import Cos, Sin
from graphc.ops.rotary import Rotary
from graphc.ops.shapes import Iota
from graphc.ops.update_slice import UpdateSlice
from graphc.support.errors import require


@function()
def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    causal: bool = False,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Value:
    """Compute PyTorch's scaled dot-product attention on `[N, heads, T, D]`. `k` and `v` may have fewer heads."""
    require(q.rank == k.rank == v.rank == 4, f"attention takes [N, heads, T, D], not {q.type}, {k.type} and {v.type}")
    require(0 <= dropout <= 1, f"the probability of dropout must be from 0 to 1, not {dropout}")
    return attend(q, k, v, mask, causal, scale, dropout if builder_of(q).training else 0)


def attend(
    q: Value, k: Value, v: Value, mask: Value | None, causal: bool, scale: float | None, dropout: float
) -> Value:
    """Compute scaled dot-product attention on `[N, heads, T, D]`, with `dropout` even if the trace is for inference.

    `mask` broadcasts to the scores `[N, heads, T, S]`: floats are added to them, and bools are true where a query may
    attend. A `scale` of None means 1 / sqrt(D).
    """
    b, rest = builder_of(q), []
    if scale is None:
        scale = 1 / math.sqrt(max(1, *static(q.shape[3:], "attention's default scale")))
    if mask is not None:
        require(mask.rank <= 4, f"the mask {mask.type} has more axes than the scores [N, heads, T, S]")
        mask = b.conformed(mask.reshape((1,) * (4 - mask.rank) + mask.shape), (*q.shape[:3], k.shape[2]))
        rest.append(mask.astype(q.dtype) if mask.dtype.is_float else mask)
    if dropout in (0, 1):
        y = Attention(scale, causal)(q, k, v, *rest)
        return y * 0.0 if dropout else y
    return Attention(scale, causal, dropout)(q, k, v, *rest, random_numbers(b, q.shape[:3], "attention"))


@function()
def rotary(x: Value, positions: Value | Dim = 0, base: float = 10000.0, interleaved: bool = False) -> Value:
    """Apply a rotary embedding to `[N, ..., T, D]`. `positions` is the first token's position, or every token's as
    `[T]` or `[N, T]`.
    """
    require(x.rank >= 2 and x.dtype.is_float, f"rotary takes floats [..., T, D], not {x.type}")
    b, (width,) = builder_of(x), static(x.shape[-1:], "rotary")
    require(width % 2 == 0, f"rotary takes pairs, so the last axis of {x.type} must be even")
    require(base > 0, f"the base of rotary must be above 0, not {base}")
    places = b.lift(positions)
    require(places.rank < min(3, x.rank), f"the positions of {x.type} are a number, [T] or [N, T], not {places.type}")
    if not places.rank:
        places = places.astype(x.dtype.accumulator if places.dtype.is_float else i64)
        places = b.emit(Iota(x.shape[-2])).astype(places.dtype) + places
    if places.rank == 2:
        places = places.reshape(places.shape[0], *(1,) * (x.rank - 3), places.shape[1])
    frequencies = base ** (-np.arange(0, width, 2) / width)
    frequencies = np.repeat(frequencies, 2) if interleaved else np.tile(frequencies, 2)
    angles = places.astype(x.dtype.accumulator)[..., None] * frequencies
    return Rotary(interleaved)(x, Cos()(angles).astype(x.dtype), Sin()(angles).astype(x.dtype))


@function()
def update_slice(x: Value, new: Value, start: Value | Dim, axis: int) -> Value:
    """Return `x` with `new` written along `axis` from `start` on. The write is in place if nothing reads `x`
    afterwards.
    """
    first = as_indices(start) if isinstance(start, Value) else x.emitter.lift(start, i64)
    require(first.type.size == 1, f"the start of a slice must be one number, not {first.type}")
    return UpdateSlice(normalize_axis(axis, x.rank))(x, new, first.reshape(()))
