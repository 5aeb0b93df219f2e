"""Converts Fourier transforms into products with small matrices. A long transform is factored into short ones."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from graphc.frontend.library import functions
from graphc.ir import Array, Dim, Value, static
from graphc.ir.types import normalize_axis
from graphc.support.errors import require
from graphc.torch.ops.complex_numbers import Complex, converts_complex
from graphc.torch.table import CallSite

LONGEST_PRODUCT = 128  # a longer transform is factored, unless its length is prime
LONGEST_PRIME = 4096


def _turns(like: Value, rows: int, columns: int, length: int, sign: int) -> Complex:
    """Return the matrix of `exp(sign * 2 pi i * row * column / length)`."""
    angles: Array = np.outer(np.arange(rows), np.arange(columns)) % length * (sign * 2 * math.pi / length)
    exact = (np.where(abs(x) < 1e-15, 0, x) for x in (np.cos(angles), np.sin(angles)))
    return Complex(*(like.emitter.constant(x, like.dtype) for x in exact))


def _transformed(z: Complex | Value, sign: int) -> Complex:
    """Return the unnormalized Fourier transform along the last axis. `sign` is -1 forward, and 1 for the inverse.

    The length must be a number, with no prime factor over `LONGEST_PRIME`, or this raises an error.
    """
    like = z.real if isinstance(z, Complex) else z
    (length,), outer = static(like.shape[-1:], "a Fourier transform"), like.shape[:-1]
    rows = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    if length <= LONGEST_PRODUCT or rows == 1:
        require(length <= LONGEST_PRIME, f"graphc has it for lengths whose prime factors are at most {LONGEST_PRIME}")
        matrix = _turns(like, length, length, length, sign)
        return z.product(matrix, Value.__matmul__) if isinstance(z, Complex) else matrix.map(z.__matmul__)
    columns = length // rows  # Cooley and Tukey: down the columns, a twiddle, and along the rows

    def by_column(x: Value) -> Value:
        return x.reshape(*outer, rows, columns).swap_axes(-1, -2)

    halfway = _transformed(z.map(by_column) if isinstance(z, Complex) else by_column(z), sign)
    halfway = halfway.product(_turns(like, columns, rows, length, sign)).map(lambda x: x.swap_axes(-1, -2))
    return _transformed(halfway, sign).map(lambda x: x.swap_axes(-1, -2).reshape(*outer, length))


def _along(z: Complex | Value, axis: int, sign: int) -> Complex:
    """Return the unnormalized Fourier transform along this axis."""

    def turned(x: Value) -> Value:
        return x.swap_axes(axis, -1)

    return _transformed(z.map(turned) if isinstance(z, Complex) else turned(z), sign).map(turned)


def _normalized(z: Complex, lengths: Sequence[Dim], mode: int) -> Complex:
    """Normalize a transform of these lengths: mode 0 does nothing, 1 divides by the root of their product, 2 by it."""
    factor = math.prod(static(lengths, "a Fourier transform")) ** (-mode / 2)
    return z.map(lambda x: x * factor) if mode else z


@converts_complex("_fft_c2c")
def complex_to_complex(c: CallSite, z: Complex, axes: Sequence[int], mode: int, is_forward: bool) -> Complex:
    for axis in axes:
        z = _along(z, axis, -1 if is_forward else 1)
    return _normalized(z, [c.shape[axis] for axis in axes], mode)


@converts_complex("_fft_r2c")
def real_to_complex(c: CallSite, x: Value, axes: Sequence[int], mode: int) -> Complex:
    last = normalize_axis(axes[-1], x.rank)
    z = _along(x, last, -1).map(lambda part: part.slice(last, 0, c.shape[last]))
    return _normalized(complex_to_complex(c, z, axes[:-1], 0, True), [x.shape[axis] for axis in axes], mode)


@converts_complex("_fft_c2r")
def complex_to_real(c: CallSite, z: Complex, axes: Sequence[int], mode: int) -> Value:
    """Return the real signal of a spectrum, of which the last of `axes` holds only half.

    Each term whose mirror image is left out counts twice. `mode` 0 leaves the signal unscaled, 1 divides it by the root
    of the product of its lengths on `axes`, and 2 by that product.
    """
    last, rank = normalize_axis(axes[-1], z.real.rank), z.real.rank
    (length,) = static(c.shape[last : last + 1], "a Fourier transform")
    terms = np.arange(length // 2 + 1)
    counts = c.b.constant(np.where(2 * terms % length, 2, 1), c.dtype).along(last, rank)

    def whole(part: Value) -> Value:
        half = (part.slice(last, 0, len(terms)) * counts).swap_axes(last, -1)
        return functions.pad(half, [0], [length - len(terms)]).swap_axes(last, -1)

    signal = _along(complex_to_complex(c, z, axes[:-1], 0, False).map(whole), last, 1)
    return _normalized(signal, [c.shape[axis] for axis in axes], mode).real
