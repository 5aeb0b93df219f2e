"""Implements dropout.

A mask depends only on the seed, the step, the call site and the index, so no schedule or recomputation changes it.
"""

from __future__ import annotations

import hashlib

from graphc.frontend.builder import MASK, Builder, builder_of
from graphc.frontend.library.registry import function
from graphc.ir import Shape, Value, f32, i32, i64, product
from graphc.ops.random import MOST_BITS, RandomBits
from graphc.ops.shapes import Iota
from graphc.support.errors import require

MASK_BITS = 24  # a float32 holds them exactly, and generated kernels compare floats


def random_numbers(b: Builder, shape: Shape, name: str, bits: int = MOST_BITS) -> Value:
    """Return uniform i32 numbers below `2 ** bits`, which differ with each step and with each call.

    `name` names the call site within the current scope, and the numbers depend on it.
    """
    site = b.key(name)
    site = f"{site}#{b.next_name(MASK + site)}"  # two dropouts with one name still differ
    number = int.from_bytes(hashlib.sha256(site.encode()).digest()[:7], "little")
    terms = [
        (b.emit(Iota(size)) * product(shape[axis + 1 :])).astype(i32).along(axis, len(shape))
        for axis, size in enumerate(shape)
    ]
    return RandomBits(bits)(b.random_counter(), b.constant(number, i64), *terms or [b.constant(0, i32)])


def keep_mask(x: Value, p: float, name: str | None = None) -> Value:
    """Return flags in the shape of `x`, each false with probability `p`.

    The flags depend on `name`, which names the call site and is by default `dropout_0`, `dropout_1` and so on.
    """
    b = builder_of(x)
    draws = random_numbers(b, x.shape, name or b.next_name("dropout"), MASK_BITS).astype(f32)
    return draws >= round(p * (1 << MASK_BITS))


@function()
def dropout(x: Value, p: float = 0.5, name: str | None = None) -> Value:
    """In training, zero each element with probability `p` and scale the rest by 1 / (1 - p)."""
    require(0 <= p <= 1, f"the probability of dropout must be from 0 to 1, not {p}")
    return dropped(x, p, name) if builder_of(x).training else x


def dropped(x: Value, p: float, name: str | None = None) -> Value:
    """Apply dropout with probability `p`, whether or not the trace is for training."""
    if p == 0:
        return x
    return x * keep_mask(x, p, name).astype(x.dtype) * (1 / (1 - p) if p < 1 else 0.0)
