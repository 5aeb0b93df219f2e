"""Defines convolutions and matrix products of bytes, as ops that a template of the CPU computes exactly.

Their sums are exact in 32 bits on every microkernel, so nothing saturates and all CPUs give the same sums. The sums
become floats, and the scales, bias, activation and next rounding are the epilogue. The operands are read from memory,
with no prologue.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphc.ir import Array, Examples, Op, Samples, Split, TensorType, Value, bf16, ceil_div, f32, i8, i32, register, u8
from graphc.ir.types import broadcast_shapes
from graphc.ops.quantization import UnpackNibbles, pack_nibbles
from graphc.support.errors import require
from graphc.targets.cpu.filters import PANEL
from graphc.targets.fusion.channels_last import SAME, Convolving

WORD = 4  # bytes of one filter that lie side by side
LONGEST_DEPTH = 1 << 15  # up to which no sum of products of centred bytes overflows 32 bits
POINTWISE = ((1, 1), (0, 0, 0, 0), (1, 1), (1, 1))  # the window of a matrix product


@dataclass(frozen=True, kw_only=True)
class IntegerAnchor(Convolving):
    """Multiplies an image of u8, less its zero point, by a packed filter: `i8[groups * panels, words, PANEL, WORD]`.

    Each row of a filter's taps has words of its own, in which the channels of each tap follow each other.
    With `has_nibbles`, a word's bytes hold four integers in their low halves, and the next four in their high halves.
    """

    computed = ()
    filters: int
    has_nibbles: bool = False

    @property
    def has_epilogue(self) -> bool:
        return True

    @property
    def word_integers(self) -> int:
        return WORD * (1 + self.has_nibbles)

    def line_words(self, channels: int) -> int:
        """Return the number of words in one row of taps, given the channels of one group."""
        return ceil_div(self.kernel_shape[1] * channels, self.word_integers)

    def packed_type(self, channels: int) -> TensorType:
        panels = self.groups * ceil_div(self.filters // self.groups, PANEL)
        return i8[panels, self.kernel_shape[0] * self.line_words(channels), PANEL, WORD]

    def check(self, *types: TensorType) -> None:
        x, packed, zero_point = types[:3]
        require(x.dtype is u8 and x.rank == 4 and zero_point == u8[()], f"{self.name} takes u8 images [N, H, W, C]")
        channels = int(x.shape[3])
        has_groups = self.groups >= 1 and self.filters % self.groups == channels % self.groups == 0
        require(has_groups and not self.is_transposed, f"invalid {self.name}")
        require(channels // self.groups * self.tap_count <= LONGEST_DEPTH, f"the sums of {self.name} might overflow")
        wanted = self.packed_type(channels // self.groups)
        require(packed == wanted, f"the packed filter must be {wanted}, not {packed}")

    def pack(self, w: Array) -> Array:
        """Pack filters `i8[filters, channels, *kernel]` of one group, padded with zeros to whole panels."""
        lines = (
            w.reshape(*w.shape[:2], *self.kernel_shape).transpose(0, 2, 3, 1).reshape(len(w), self.kernel_shape[0], -1)
        )
        lines = np.pad(lines, [(0, -len(w) % PANEL), (0, 0), (0, -lines.shape[2] % self.word_integers)])
        if self.has_nibbles:
            lines = pack_nibbles(lines.reshape(len(lines), -1, 2, WORD).swapaxes(2, 3))
        return np.ascontiguousarray(lines.reshape(len(lines) // PANEL, PANEL, -1, WORD).swapaxes(1, 2))

    def unpacked(self, packed: Value, channels: int) -> Value:
        """Return the filter as floats, in PyTorch's layout, given the channels of one group."""
        (rows, columns), w = self.kernel_shape, packed.swap_axes(1, 2)
        if self.has_nibbles:
            w = UnpackNibbles()(w).reshape(-1, WORD, 2).swap_axes(1, 2)
        w = w.reshape(self.groups, -1, rows, self.line_words(channels) * self.word_integers)
        w = w[:, : self.filters // self.groups, :, : columns * channels].astype(f32)
        return w.reshape(self.filters, rows, columns, channels).transpose(0, 3, 1, 2)


@register
class IntegerConv(IntegerAnchor):
    """Gives the exact sums, rounded to floats. The padding holds the zero point, and so adds nothing."""

    name, operands = "integer_conv", ("x", "packed", "zero_point", "filter_zero_points?")

    def check(self, *types: TensorType) -> None:
        super().check(*types)
        require(types[3:] in ((), (i32[self.filters],)), f"{self.name} takes a zero point for each filter")

    def expand(self, x: Value, packed: Value, zero_point: Value, filter_zero_points: Value | None = None) -> Value:
        w = self.unpacked(packed, int(x.shape[3]) // self.groups)
        w = w if filter_zero_points is None else w - filter_zero_points.astype(f32).along(0, 4)
        return self.convolve(x.astype(f32) - zero_point.astype(f32), w)

    def splits(self, result: TensorType, *types: TensorType) -> Iterator[Split]:
        yield Split((0, *(None for _ in types[1:])), 0)

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        op, x, zero_point = cls(*SAME, (3, 3), filters=18), s.integers(0, 256, 2, 4, 5, 3).astype("u1"), np.uint8(9)
        packed = op.pack(s.integers(-128, 128, 18, 3, 3, 3).astype("i1"))
        yield op, x, packed, np.asarray(zero_point)
        yield op, x, packed, np.asarray(zero_point), s.integers(-128, 128, 18).astype("i4")


@register
class BlockProduct(IntegerAnchor):
    """Multiplies the rows of `x` by a matrix. The sum over each block of the depth is exact, and has two scales.

    The rows' scales are `[rows, blocks]`, and the filters' `[panels, blocks, PANEL]`.
    """

    name, operands = "block_product", ("x", "packed", "zero_point", "row_scales", "filter_scales")

    def check(self, *types: TensorType) -> None:
        super().check(*types)
        (batch, height, rows, depth), row_scales, filter_scales = types[0].shape, *types[3:]
        is_matrix = (batch, height, self.groups) == (1, 1, 1) and (*self.window, self.kernel_shape) == POINTWISE
        require(is_matrix and row_scales.rank == 2, f"{self.name} multiplies matrices")
        blocks = int(row_scales.shape[1])
        require(blocks and depth % (blocks * self.word_integers) == 0, "a block must hold whole words")
        panels = (ceil_div(self.filters, PANEL), blocks, PANEL)
        require(
            row_scales == f32[rows, blocks] and filter_scales in (f32[panels], bf16[panels]), "the scales do not fit"
        )

    def expand(self, x: Value, packed: Value, zero_point: Value, row_scales: Value, filter_scales: Value) -> Value:
        (rows, blocks), depth = row_scales.shape, int(x.shape[3])
        a = (x.astype(f32) - zero_point.astype(f32)).reshape(rows, blocks, -1) * row_scales.reshape(rows, blocks, 1)
        scales = filter_scales.astype(f32).swap_axes(1, 2).reshape(-1, blocks, 1)[: self.filters]
        w = self.unpacked(packed, depth).reshape(self.filters, blocks, -1) * scales
        return self.convolve(a.reshape(x.shape), w.reshape(self.filters, depth, 1, 1))

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        for has_nibbles in False, True:
            op, x = cls(*POINTWISE, filters=18, has_nibbles=has_nibbles), s.integers(0, 256, 1, 1, 3, 16).astype("u1")
            packed = op.pack(s.integers(-8, 8, 18, 16).astype("i1"))
            yield op, x, packed, np.array(128, "u1"), s.positive(3, 2), s.positive(2, 2, PANEL)


@register
class MultiplyAdd(Op):
    """Gives `a * b + c`, with one rounding where the CPU has the instruction. Requantizing is made of these."""

    name, operands, elementwise, differentiable = "multiply_add", ("a", "b", "c"), True, False
    formula = "multiply_add({0}, {1}, {2})"

    def infer(self, *types: TensorType) -> TensorType:
        require(all(x.dtype is f32 for x in types), f"{self.name} takes f32")
        return f32[broadcast_shapes("combine", *types)]

    def evaluate(self, a: Array, b: Array, c: Array) -> Any:
        return a * b + c

    def expand(self, a: Value, b: Value, c: Value) -> Value:
        return a * b + c

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(), s.normal(2, 3), s.normal(3), s.normal(2, 1)
