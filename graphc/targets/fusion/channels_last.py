"""Defines convolution, pooling and resizing of images `[N, H, W, C]`. Each op means what it expands to."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np

from graphc.ir import (
    Array,
    Examples,
    Node,
    Op,
    Samples,
    SeveralResults,
    Shape,
    Split,
    TensorType,
    Value,
    f32,
    f64,
    register,
    static,
)
from graphc.ir.types import Ints
from graphc.ops.convolution import Conv, ConvTranspose, ConvWeightGrad
from graphc.ops.elementwise import Where
from graphc.ops.pooling import AvgPool, MaxPool
from graphc.ops.reductions import ArgMax
from graphc.ops.resizing import ResizeGrad, linear_weights, multiply_along
from graphc.ops.shapes import Concat, Slice
from graphc.ops.windows import Windowed
from graphc.support.errors import require
from graphc.targets.fusion.expansion import DefinedByExpansion

MOST_TAPS, LONGEST_STRIDE, LONGEST_SPAN = 2048, 64, 1024
SAME = ((1, 1), (1, 1, 1, 1), (1, 1))  # the window of the examples


def fits_a_template(op: Windowed, kernel: Ints) -> bool:
    """Say whether the templates for images take this window's taps, strides and spans.

    A template has a table entry or a line of code for each tap and each phase, and scratch for all that a window spans.
    `kernel` holds the number of taps on each axis.
    """
    spans = static(op.spans(kernel))
    return math.prod(kernel) <= MOST_TAPS and max(op.strides) <= LONGEST_STRIDE and max(spans) <= LONGEST_SPAN


def to_last(x: Value) -> Value:
    return x.transpose(0, *range(2, x.rank), 1)


def to_first(x: Value) -> Value:
    return x.transpose(0, x.rank - 1, *range(1, x.rank - 1))


class Anchor(DefinedByExpansion):
    """This is the base of the ops that a template computes, and around which a kernel fuses elementwise ops."""

    computed: ClassVar[tuple[int, ...]] = (0,)  # the operands that a prologue may compute

    @property
    def has_epilogue(self) -> bool:
        """Whether the template hands its result to an epilogue. If not, the template stores the result by itself."""
        return bool(self.computed)

    def check(self, *types: TensorType) -> None:
        """Refuse operands that the template does not take."""
        require(all(x.dtype is f32 for x in types), f"{self.name} takes f32")
        require(all(types[index].rank == 4 for index in self.computed), f"{self.name} takes images [N, H, W, C]")

    def infer(self, *types: TensorType) -> TensorType:
        self.check(*types)
        return super().infer(*types)

    def gains_from_tiles(self, node: Node) -> bool:
        """Say whether the template may be faster if it also computes its first operand, a tile at a time."""
        return False

    def computes_in_prologue(self, node: Node, other: Node) -> bool:
        """Say whether the node's prologue should compute the anchor `other`, so that its result is never stored."""
        return False

    def splits(self, result: TensorType, *types: TensorType) -> Iterator[Split]:
        if self.computed:
            yield Split(tuple(0 if index in self.computed else None for index in range(len(types))), 0)


@dataclass(frozen=True)
class Sliding(Anchor, Windowed):
    """This is the base of the anchors that slide a window over the two axes of an image."""

    kernel_shape: Ints

    def infer(self, *types: TensorType) -> TensorType:
        require(
            len(self.strides) == 2 and fits_a_template(self, self.kernel_shape), f"no template takes this {self.name}"
        )
        return super().infer(*types)

    @property
    def tap_count(self) -> int:
        return math.prod(self.kernel_shape)

    def is_pointwise(self, x: Shape, y: Shape) -> bool:
        """Whether each pixel of the result reads that pixel of the operand alone.

        `x` is the operand's shape and `y` the result's.
        """
        return self.tap_count == 1 and x[:3] == y[:3] and self.strides == (1, 1) and not any(self.before)


@dataclass(frozen=True)
class Convolving(Sliding):
    """This is the base of the anchors that compute a convolution or a transposed one."""

    groups: int = 1
    output_padding: Shape = ()  # a transposed convolution has it, and no other
    is_gradient: bool = False

    @property
    def is_transposed(self) -> bool:
        return bool(self.output_padding)

    def convolve(self, x: Value, w: Value) -> Value:
        """Emit the ordinary convolution that this op means, for a channels-last image and a filter in
        PyTorch's layout.
        """
        require(w.shape[2:] == self.kernel_shape, f"{w.type} is no filter of {list(self.kernel_shape)}")
        if self.is_transposed:
            return to_last(ConvTranspose(*self.window, self.output_padding, self.groups)(to_first(x), w))
        return to_last(Conv(*self.window, self.groups)(to_first(x), w))


@register
class ConvLast(Convolving):
    """Convolves a channels-last image with a filter that is still in PyTorch's layout."""

    name, operands = "conv_last", ("x", "w")

    def expand(self, x: Value, w: Value) -> Value:
        return self.convolve(x, w)

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(*SAME, (3, 3)), s.normal(2, 4, 5, 3), s.normal(2, 3, 3, 3)
        yield cls((2, 2), (1, 1, 1, 1), (1, 1), (3, 3), 2, (1, 0)), s.normal(1, 3, 3, 4), s.normal(4, 3, 3, 3)


@register
class WeightGradLast(Sliding):
    """Computes a filter's gradient, in PyTorch's layout, from a channels-last image and its result's gradient."""

    name, operands, computed = "weight_grad_last", ("x", "dy"), (0, 1)
    groups: int = 1
    tile: Ints = ()  # the positions in one of Winograd's tiles, if that is the algorithm
    in_bfloat16: bool = False  # both operands hold only numbers of that type

    def is_depthwise(self, result: TensorType) -> bool:
        return self.groups > 1 and result.shape[:2] == (self.groups, 1)

    def splits(self, result: TensorType, *types: TensorType) -> Iterator[Split]:
        yield Split((0, 0), None)

    def expand(self, x: Value, dy: Value) -> Value:
        return ConvWeightGrad(*self.window, self.kernel_shape, self.groups)(to_first(x), to_first(dy))

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(*SAME, (3, 3)), s.normal(2, 4, 5, 3), s.normal(2, 4, 5, 2)


@register
class PoolLast(Sliding):
    """Gives each window's maximum, its sum, or its *winner*: the number of the first tap that holds the maximum."""

    name = "pool_last"
    mode: Literal["max", "sum", "winner"] = "max"

    def expand(self, x: Value) -> Value:
        image = to_first(x)
        if self.mode == "max":
            return to_last(MaxPool(*self.window, self.kernel_shape)(image))
        if self.mode == "sum":
            return to_last(AvgPool(*self.window, self.kernel_shape)(image)) * self.tap_count
        rows, columns = self.positions(image.shape[2:], self.kernel_shape)
        padded, taps = to_last(self.pad_apart(image, -math.inf)[1]), []
        for y_tap, x_tap in np.ndindex(self.kernel_shape):
            row = Slice(1, y_tap * self.dilations[0], rows, self.strides[0])(padded)
            taps.append(Slice(2, x_tap * self.dilations[1], columns, self.strides[1])(row))
        stacked = Concat(0)(*(tap.reshape(1, *tap.shape) for tap in taps))
        return ArgMax(0)(stacked).reshape(taps[0].shape).astype(f32)

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        for mode in "max", "sum", "winner":
            yield cls((2, 1), (1, 0, 1, 1), (1, 1), (3, 2), mode), s.normal(2, 5, 4, 3)


@register
class UnpoolLast(Sliding):
    """Computes the gradient of max pooling: it adds each element of `dy` to the pixel that won its window."""

    name, operands, computed = "unpool_last", ("dy", "winners"), (0, 1)
    output_padding: Shape

    def expand(self, dy: Value, winners: Value) -> Value:
        require(dy.type == winners.type, f"{winners.type} are not the winners of {dy.type}")
        (*pixels, channels), taps = dy.shape, self.tap_count
        numbers = dy.emitter.constant(np.arange(taps), f32)
        by_tap = Where()(winners.reshape(*dy.shape, 1) == numbers, dy.reshape(*dy.shape, 1), 0)
        by_tap = by_tap.reshape(*pixels, channels * taps)
        one_hot = (numbers[:, None] == numbers).astype(f32).broadcast_to([channels, taps, taps])
        spread = ConvTranspose(*self.window, self.output_padding, int(channels))
        return to_last(spread(to_first(by_tap), one_hot.reshape(channels * taps, 1, *self.kernel_shape)))

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield (
            cls((2, 2), (0,) * 4, (1, 1), (3, 2), (1, 0)),
            s.normal(2, 3, 2, 3),
            s.integers(0, 6, 2, 3, 2, 3).astype("f"),
        )


@register
class ResampleLast(Anchor):
    """Interpolates an image linearly at the given places of its rows and columns, which must never decrease.

    With `sizes`, it is the transpose of that, which gives the gradient for an image of those sizes.
    """

    name, operands = "resample_last", ("x", "rows", "columns")
    sizes: Shape = ()

    def expand(self, x: Value, *places: Value) -> Value:
        require(all(at.rank == 1 for at in places), "the places of an axis are a vector")
        if self.sizes:
            return to_last(ResizeGrad(self.sizes)(to_first(x), *places))
        for axis, at in enumerate(places, 1):
            x = multiply_along(x, axis, linear_weights(at, x.shape[axis]).transpose())
        return x

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        places = np.linspace(0, 1, 3, dtype="f"), np.linspace(0, 2, 4, dtype="f")
        yield cls(), s.normal(2, 2, 3, 5), *places
        yield cls((2, 3)), s.normal(2, 3, 4, 5), *places


@register
class ChannelMoments(SeveralResults):
    """Gives three statistics for each channel: a centre, the mean difference from it, and the mean squared difference.

    The channels are the last axis. The centre is the mean as float32 holds it, so the mean difference is what that
    rounding left. A generated kernel sums in doubles, so that a large mean does not spoil the variance.
    """

    name, differentiable, accumulates = "channel_moments", False, True

    def infer_all(self, x: TensorType) -> tuple[TensorType, ...]:
        require(x.dtype is f32 and x.rank >= 2, f"{self.name} takes f32 rows, not {x}")
        return (f32[static(x.shape[-1:])],) * 3

    def evaluate_all(self, x: Array) -> Sequence[Any]:
        rows = x.reshape(-1, x.shape[-1])
        centre = rows.mean(0)
        return centre, (rows - centre).mean(0), ((rows - centre) ** 2).mean(0)

    def expand_all(self, x: Value) -> Sequence[Value]:
        axes = range(x.rank - 1)
        centred = x - (centre := x.mean(axes))
        return centre, centred.mean(axes), (centred * centred).mean(axes)

    @staticmethod
    def of_totals(totals: Value, count: int) -> Sequence[Value]:
        """Return the op's three results from those of `channel_totals` over `count` rows, rounded as in moments.h.

        `totals` is `f64[2, channels]`: the sums, and the sums of the squares.
        """
        means = totals / count
        mean, square = means[0], means[1]
        variance, offset = square - mean * mean, mean - mean.astype(f32).astype(f64)
        return [x.astype(f32) for x in (mean, offset, Where()(variance < 0, 0, variance) + offset * offset)]

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(), s.normal(2, 4, 3)


@register
class ChannelTotals(Op):
    """Sums each channel, the last axis, in doubles. With `squares`, a second row holds the sums of the squares."""

    name, differentiable = "channel_totals", False
    squares: bool = False

    def infer(self, x: TensorType) -> TensorType:
        require(x.dtype is f32 and x.rank >= 2, f"{self.name} takes f32 rows, not {x}")
        return f64[1 + self.squares, int(x.shape[-1])]

    def evaluate(self, x: Array) -> Array:
        rows = x.reshape(-1, x.shape[-1]).astype(np.float64)
        return np.stack([rows.sum(0), (rows * rows).sum(0)][: 1 + self.squares])

    def expand(self, x: Value) -> Value:
        rows = x.reshape(-1, x.shape[-1]).astype(f64)
        sums = rows.sum(0, keepdims=True)
        return Concat(0)(sums, (rows * rows).sum(0, keepdims=True)) if self.squares else sums

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(), s.normal(2, 4, 3)
        yield cls(squares=True), s.normal(5, 2)
