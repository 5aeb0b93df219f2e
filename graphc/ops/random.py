"""Makes random numbers with a counter-based generator, which gives the same bits on every device and in every plan."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

from graphc.ir import Array, Examples, Op, Samples, TensorType, Value, i32, i64, register, u32, u64
from graphc.ir.types import broadcast_shapes
from graphc.ops.elementwise import Div
from graphc.support.errors import require

# All are odd, so each step of the generator is a permutation.
COUNTER_STEP = 0x5851F42D4C957F2D
INDEX_STEP = 0x9E3779B9
ROUND_CONSTANTS = (
    0x7FEB352D,
    0x846CA68B,
    0x21F0AAAD,
    0xD35A2D97,
)  # with three rounds, keys that differ in one bit correlate
MOST_BITS = 31


@register
class RandomBits(Op):
    """Gives each element a uniform whole number below `2 ** bits`, which is a hash of a key and the element's index.

    The key is `counter * COUNTER_STEP + site`, in 64 bits. The index is the sum of the `terms`, which broadcast, in
    32 bits. With a short vector for each axis, the op is elementwise and reads almost no memory, so it is split,
    transposed and computed again like any other.

    A round exchanges the halves of a word `x` and takes `x * (2 x + c)`, a permutation like RC6's. Philox and Threefry
    need an exclusive or, for which onnxruntime has no CUDA kernel. This takes only sums, products and quotients.
    """

    name, operands, elementwise, differentiable = "random_bits", ("counter", "site", "terms*"), True, False
    is_costly = True
    bits: int = MOST_BITS

    def infer(self, counter: TensorType, site: TensorType, *terms: TensorType) -> TensorType:
        require(1 <= self.bits <= MOST_BITS, f"random_bits gives from 1 to {MOST_BITS} bits, not {self.bits}")
        for x in counter, site:
            require(x.dtype is i64 and x.size == 1, f"the counter and the site must each be one i64, not {x}")
        require(bool(terms) and all(x.dtype is i32 for x in terms), "the index must have one or more i32 terms")
        return TensorType(i32, broadcast_shapes("combine", counter, site, *terms))

    def evaluate(self, counter: Array, site: Array, *terms: Array) -> Any:
        shape = np.broadcast_shapes(*(x.shape for x in (counter, site, *terms)))
        high, low = divmod((counter.item() * COUNTER_STEP + site.item()) % 2**64, 2**32)
        # NumPy warns when a scalar wraps around, and not when an array does.
        x = functools.reduce(operator.add, (np.atleast_1d(term).astype(np.uint32) for term in terms)) * INDEX_STEP + low
        for number, constant in enumerate(ROUND_CONSTANTS):
            x = (x << 16 | x >> 16) + (0 if number else high)
            x = x * (x + x + constant)
        return (x >> (32 - self.bits)).astype(np.int32).reshape(shape)

    def expand(self, counter: Value, site: Value, *terms: Value) -> Value:
        """Emit the hash as arithmetic on unsigned words.

        They wrap around by themselves, so no `Mod` is needed, which a CUDA graph cannot hold.
        """
        key = (counter * COUNTER_STEP + site).astype(u64)
        x = sum((term.astype(u32) * INDEX_STEP for term in terms), key.astype(u32))
        for number, constant in enumerate(ROUND_CONSTANTS):
            x = x * 2**16 + Div()(x, 2**16)
            x = x if number else x + Div()(key, 2**32).astype(u32)
            x = x * (x + x + constant)
        return Div()(x, 2 ** (32 - self.bits)).astype(i32)

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        def term(*shape: int) -> Array:
            return s.integers(-(2**31), 2**31, *shape).astype(np.int32)

        counter, site = s.integers(-(2**63), 2**63), s.integers(-(2**63), 2**63)
        yield cls(), counter, site, term(2, 1, 1), term(4, 1), term(6)
        yield cls(24), counter, site, term(20)
        yield cls(1), counter, site, term(), term(3, 4)
        yield cls(8), counter, site, term()
