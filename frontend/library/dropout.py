"""Dropout. A mask is a function of seed, step, site and index, so no schedule or recomputation changes it."""

from __future__ import annotations

import zlib

from graphc.errors import require
from graphc.frontend.builder import MASK, Builder, builder_of
from graphc.frontend.library.registry import function
from graphc.ir import Shape, Value, product
from graphc.ops.shapes import Iota

# The hash uses only int64 Mul, Add and Mod, which CUDA has. The square of a residue fits an int64.
PRIME = 2**31 - 1
ROUNDS = 3


def _scramble(x: Value, keys: list[Value] | list[int]) -> Value:
    for key in keys:
        x = (x * x + key) % PRIME
    return x


def random_numbers(b: Builder, shape: Shape, name: str) -> Value:
    """Whole numbers below PRIME, which differ with each step."""
    site = b.key(name)
    site = f"{site}#{b.next_name(MASK + site)}"  # two dropouts with one name still differ
    counter = b.random_counter() % PRIME
    start, *keys = (
        _scramble(counter, [zlib.crc32(f"{site}/{i}/{j}".encode()) % PRIME for j in range(ROUNDS)])
        for i in range(ROUNDS + 1)
    )
    # The start stays under 2^29, so that the first square fits for any index under 2^31.
    return _scramble(b.emit(Iota(product(shape))) + start % 2**29, keys).reshape(shape)


def keep_mask(x: Value, p: float, name: str | None = None) -> Value:
    """Flags in the shape of `x`, each false with probability `p`."""
    b = builder_of(x)
    return random_numbers(b, x.shape, name or b.next_name("dropout")) >= round(p * PRIME)


@function()
def dropout(x: Value, p: float = 0.5, name: str | None = None) -> Value:
    """In training, zero each element with probability `p` and scale the rest by 1 / (1 - p)."""
    require(0 <= p <= 1, f"the probability of dropout must be from 0 to 1, not {p}")
    return dropped(x, p, name) if builder_of(x).training else x


def dropped(x: Value, p: float, name: str | None = None) -> Value:
    """Dropout in any mode."""
    if p == 0:
        return x
    return x * keep_mask(x, p, name).astype(x.dtype) * (1 / (1 - p) if p < 1 else 0.0)
