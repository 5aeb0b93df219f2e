"""Defines packed filters, which lie in the order that the CPU's convolutions read, and the ops that use them.

That order is the same at every vector width. A constant filter is packed at compile time. A variable keeps its declared
layout, and a kernel packs it in each step.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphc.ir import Array, Examples, Node, Samples, TensorType, Value, bf16, ceil_div, f32, register, static
from graphc.ir.types import Ints
from graphc.ops.indexing import Gather
from graphc.ops.shapes import pad_axes
from graphc.support.errors import require
from graphc.targets.cpu.axes import axes_of
from graphc.targets.cpu.winograd import Scheme, scheme
from graphc.targets.fusion.channels_last import SAME, Convolving, fits_a_template

PANEL = 16  # filters side by side
LONG_ROW, THIN_LAYER, LARGE_IMAGE = 24, 32, 1 << 18  # pixels; channels; elements, which no level 2 cache keeps


def packed_rows_key(key: str) -> str:
    """Return the key of a matrix that is packed as `[panels, words, PANEL, word]`, with its rows as the filters."""
    return f"{key}@rows"


@dataclass(frozen=True, kw_only=True)
class Packing(Convolving):
    """This is the base of the ops that write or read a packed filter: `[groups * panels, points, channels, PANEL]`.

    `channels` counts those of one group. The points are Winograd's, or else the taps by phase, column and row. A
    depthwise filter is packed as one group. A filter that `has_pairs` is bfloat16, and its last two axes hold
    `[channels / 2, PANEL, 2]`.
    """

    filters: int  # the channels of the result
    tile: Ints = ()  # the positions in one of Winograd's tiles, if that is the algorithm
    has_pairs: bool = False

    def is_depthwise(self, channels: int) -> bool:
        """Say whether the convolution is depthwise, given the number of channels in one group."""
        return self.groups == self.filters > 1 and channels == 1

    def packed_groups(self, channels: int) -> int:
        return 1 if self.is_depthwise(channels) else self.groups

    def schemes(self) -> tuple[Scheme, Scheme]:
        """Return Winograd's schemes for the vertical and the horizontal axis.

        Raise a GraphcError if the op has no `tile` that fits its window, or has several groups.
        """
        require(len(self.tile) == 2 and self.groups == 1, "Winograd's convolution takes two axes and one group")
        y, x = (scheme(axis, tile, self.is_transposed) for axis, tile in zip(axes_of(self), self.tile, strict=True))
        return y, x

    def tap_order(self, channels: int) -> list[int]:
        """Return the row-major index of each tap, in the order in which the packed filter holds the taps.

        `channels` counts those of one group.
        """
        if self.is_depthwise(channels):
            return list(range(self.tap_count))
        phases = itertools.product(*(axis.phases(self.is_transposed) for axis in axes_of(self)))
        return [y * self.kernel_shape[1] + x for rows, columns in phases for x in columns.taps for y in rows.taps]

    def packed_type(self, channels: int) -> TensorType:
        """Return the type of the packed filter, given the channels of one group."""
        groups, points = self.packed_groups(channels), len(self.to_points()) if self.tile else self.tap_count
        require(not self.has_pairs or (channels % 2 == 0 and not self.tile), "this filter cannot be packed in pairs")
        return (bf16 if self.has_pairs else f32)[
            groups * ceil_div(self.filters // groups, PANEL), points, channels, PANEL
        ]

    def to_points(self) -> Array:
        """Return the matrix `[points, taps]` that transforms a filter's taps to Winograd's points."""
        y, x = self.schemes()
        return np.kron(y.g, x.g)


@register
class PackFilter(Packing):
    """Packs a filter from PyTorch's layout into the one that `PackedConv` reads."""

    name, computed = "pack_filter", ()
    rounds: bool = False  # it rounds the filter to bfloat16, as packing in pairs always does

    def expand(self, w: Value) -> Value:
        first, second, *kernel = static(w.shape)
        count = second * self.groups if self.is_transposed else first
        require((count, *kernel) == (self.filters, *self.kernel_shape), f"{w.type} is not this filter")
        w = w.astype(bf16).astype(f32) if self.rounds else w
        w = w.reshape(self.groups, first // self.groups, second, self.tap_count)
        w = w.swap_axes(1, 2) if self.is_transposed else w
        channels = int(w.shape[2])
        w = w @ self.to_points().T if self.tile else Gather(3)(w, w.emitter.constant(self.tap_order(channels)))
        points, w = w.shape[3], w.reshape(self.packed_groups(channels), -1, *w.shape[2:])
        w = pad_axes(w, {1: (0, -int(w.shape[1]) % PANEL)})
        if self.has_pairs:
            pairs = w.reshape(-1, PANEL, channels // 2, 2, points).transpose(0, 4, 2, 1, 3)
            return pairs.reshape(-1, points, channels, PANEL).astype(bf16)
        return w.reshape(-1, PANEL, channels, points).transpose(0, 3, 2, 1)

    @property
    def convolution(self) -> PackedConv:
        """The op that reads what this one packs."""
        return PackedConv(**{name: value for name, value in vars(self).items() if name != "rounds"})

    def pack(self, w: Array) -> Any:
        """Pack an array of filters `[filters, channels, *kernel]` of one group, padded to whole panels.

        A large constant can thus be packed a few panels at a time.
        """
        taps = np.pad(
            w.astype(np.float32, copy=False).reshape(*w.shape[:2], -1), [(0, -len(w) % PANEL), (0, 0), (0, 0)]
        )
        points = taps @ self.to_points().T if self.tile else taps[..., self.tap_order(w.shape[1])]
        packed = points.reshape(-1, PANEL, *points.shape[1:]).transpose(0, 3, 2, 1)
        if self.has_pairs:
            pairs = packed.reshape(*packed.shape[:2], -1, 2, PANEL).swapaxes(3, 4)
            return pairs.astype(bf16.numpy, order="C").reshape(packed.shape)
        return packed.astype(np.float32, order="C")

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(*SAME, (3, 3), filters=18), s.normal(18, 2, 3, 3)
        yield cls(*SAME, (3, 3), 1, (0, 0), filters=3, tile=(2, 4)), s.normal(2, 3, 3, 3)
        yield cls(*SAME, (3, 3), filters=18, has_pairs=True), s.normal(18, 4, 3, 3)


@register
class PackedConv(Packing):
    """Convolves a channels-last image with a filter that `PackFilter` has packed."""

    name, operands = "packed_conv", ("x", "packed")
    in_bfloat16: bool = False  # x holds only numbers of that type, as the filter's pairs do

    def check(self, *types: TensorType) -> None:
        x, packed = types
        require(fits_a_template(self, self.kernel_shape), "no template takes this packed convolution")
        require(x.dtype is f32 and x.rank == 4, f"{self.name} takes f32 images [N, H, W, C]")
        has_groups = self.groups >= 1 and self.filters % self.groups == 0
        require(has_groups and self.has_pairs >= self.in_bfloat16, "invalid packed convolution")
        wanted = self.packed_type(int(x.shape[3]) // self.groups)
        require(packed == wanted, f"the packed filter must be {wanted}, not {packed}")

    def gains_from_tiles(self, node: Node) -> bool:
        return self.is_depthwise(int(node.inputs[1].type.shape[2])) and not self.is_transposed

    def computes_in_prologue(self, node: Node, other: Node) -> bool:
        """Say whether the prologue should compute `other`, a 1x1 convolution, so that its image is never stored.

        The image must be too large for the cache. Each of its rows is one product, so the rows must also be long. At
        open sizes, few input channels are taken as the sign of an early layer, which has such an image. Return False
        unless `other` is such a convolution, with a result of the type of the node's first operand.
        """
        if not is_plain_product(other) or other.type != node.inputs[0].type:
            return False
        _, height, width, channels = other.type.shape
        if not isinstance(height, int) or not isinstance(width, int):
            return int(other.inputs[0].type.shape[3]) <= THIN_LAYER
        batch = other.type.shape[0] if isinstance(other.type.shape[0], int) else 1
        return width >= LONG_ROW and batch * height * width * int(channels) >= LARGE_IMAGE

    def expand(self, x: Value, packed: Value) -> Value:
        _, points, channels, _ = static(packed.shape)
        groups = self.packed_groups(channels)
        if self.has_pairs:
            packed = packed.astype(f32).reshape(-1, PANEL, 2).swap_axes(1, 2).reshape(packed.shape)
        w = packed.transpose(0, 3, 2, 1).reshape(groups, -1, channels, points)[:, : self.filters // groups]
        if self.tile:
            w = w @ np.linalg.pinv(self.to_points()).T
        else:
            w = Gather(3)(w, w.emitter.constant(np.argsort(self.tap_order(channels))))
        w = w.reshape(self.groups, -1, channels, self.tap_count)
        w = w.swap_axes(1, 2) if self.is_transposed else w
        return self.convolve(x, w.reshape(-1, w.shape[2], *self.kernel_shape))

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(*SAME, (3, 3), filters=18), s.normal(2, 4, 5, 2), s.normal(2, 9, 2, PANEL)
        yield cls(*SAME, (3, 3), 3, filters=3), s.normal(1, 4, 5, 3), s.normal(1, 9, 1, PANEL)


def is_plain_product(node: Node) -> bool:
    """Say whether the node is a 1x1 convolution that multiplies each pixel by one matrix.

    It must be a `PackedConv` with one group, several filters in float32, and no stride, padding or Winograd tile. A
    transposed one does not count.
    """
    op = node.op
    if (
        not isinstance(op, PackedConv)
        or op.groups > 1
        or op.tile
        or op.is_transposed
        or op.filters == 1
        or op.has_pairs
    ):
        return False
    return op.is_pointwise(node.inputs[0].type.shape, node.type.shape)
