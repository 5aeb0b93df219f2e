"""Max and average pooling. There is no ceil mode here: the layers turn it into padding."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphc import limits
from graphc.errors import require
from graphc.ir import Array, Examples, Gradients, Kernel, Samples, Split, TensorType, Value, i64, register, static
from graphc.ir.types import Ints
from graphc.ops.convolution import Conv, ConvTranspose
from graphc.ops.indexing import scatter_rows
from graphc.ops.shapes import pad_axes
from graphc.ops.windows import Windowed


@dataclass(frozen=True)
class Pool(Windowed):
    kernel_shape: Ints

    def infer(self, x: TensorType) -> TensorType:
        positions = self.positions(self.spatial(x), self.kernel_shape)
        small = all(pad < size for pad, size in zip(self.pads, self.kernel_shape * 2, strict=True))
        require(small, f"padding {list(self.pads)} must be smaller than the kernel {list(self.kernel_shape)}")
        return x.with_shape(x.shape[:2] + positions)

    def windows(self, x: Array, fill: float) -> Array:
        """The elements of each window, along a new first axis."""
        image, positions = self.padded(x, fill), self.positions(x.shape[2:], self.kernel_shape)
        return np.stack([image[at] for _, at in self.taps(self.kernel_shape, positions)])

    def splits(self, result: TensorType, *types: TensorType) -> Iterator[Split]:
        flat = result.dtype is i64  # indices count through the whole tensor
        return (Split((axis,) * len(types), axis) for axis in (0, 1) if not flat)

    def geometry(self) -> dict[str, Any]:
        return super().geometry() | {"kernel_shape": self.kernel_shape}

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls((2, 2), (0, 0, 0, 0), (1, 1), (2, 2)), s.normal(2, 3, 4, 6)
        yield cls((2, 2), (1, 1, 1, 1), (1, 1), (3, 3)), s.normal(1, 2, 6, 5)
        yield cls((2, 1), (0, 1, 1, 0), (1, 2), (3, 2)), s.normal(2, 2, 6, 5)
        yield cls((1,), (1, 2), (1,), (3,)), s.normal(2, 2, 5)
        yield cls((1, 2, 2), (0, 0, 1, 0, 0, 1), (1, 1, 1), (2, 2, 2)), s.normal(1, 2, 3, 4, 3)


@register
class MaxPool(Pool):
    name = "max_pool"

    def evaluate(self, x: Array) -> Any:
        return self.windows(x, -np.inf).max(0)

    def gradient(self, y: Value, dy: Value, x: Value) -> Gradients:
        return [MaxPoolGrad(self.strides, self.pads, self.dilations, self.kernel_shape)(x, dy)]

    def kernel(self, x: TensorType) -> Kernel:
        return Kernel("MaxPool", self.geometry())


@register
class MaxPoolIndices(Pool):
    """The flat index of each window's first maximum.

    It is apart from `MaxPool` because asking that kernel for indices makes it many times slower.
    """

    name, stepwise, differentiable = "max_pool_indices", True, False

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(i64, super().infer(x).shape)

    def evaluate(self, x: Array) -> Any:
        places = self.windows(np.arange(x.size).reshape(x.shape), 0)
        return np.take_along_axis(places, self.windows(x, -np.inf).argmax(0, keepdims=True), 0)[0]

    def kernel(self, x: TensorType) -> Kernel:
        return Kernel("MaxPool", self.geometry(), result=1)

    def scratch(self, result: TensorType, x: TensorType) -> int:
        return result.nbytes // 2  # the maxima, which nobody reads


@register
class MaxPoolGrad(Pool):
    """Each element of `dy`, added at its window's first maximum. It is an op so that lowering can choose its form."""

    name, operands, stepwise, differentiable = "max_pool_grad", ("x", "dy"), True, False

    def _winners(self) -> MaxPoolIndices:
        return MaxPoolIndices(self.strides, self.pads, self.dilations, self.kernel_shape)

    def infer(self, x: TensorType, *dy: TensorType) -> TensorType:
        require(dy == (super().infer(x),), f"{dy} is not the gradient of a pooling of {x}")
        return x

    def evaluate(self, x: Array, dy: Array) -> Any:
        return np.bincount(self._winners().evaluate(x).ravel(), dy.ravel(), x.size).reshape(x.shape)

    def expand(self, x: Value, dy: Value) -> Value:
        return scatter_rows(x.type.with_shape([x.type.size]), 0, self._winners()(x), dy).reshape(x.shape)

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        for op, x in ((op, x[0]) for op, *x in super().examples(s)):
            assert isinstance(op, Pool)
            yield op, x, s.normal(*op.windows(x, 0).shape[1:])


@register
class AvgPool(Pool):
    name = "avg_pool"
    count_pad: bool = True  # whether padding counts in the divisor

    def divisors(self, sizes: Ints) -> int | Array:
        """How many elements each window averages."""
        if self.count_pad or not any(self.pads):
            return math.prod(self.kernel_shape)
        positions = self.positions(sizes, self.kernel_shape)
        limits.check_table(math.prod(positions))
        counts = np.ones((1, 1))
        for axis, size in enumerate(sizes):
            starts = np.arange(positions[axis]) * self.strides[axis] - self.before[axis]
            # On each axis, the taps from the first that is inside up to the first that is past the end.
            first, end = (
                np.clip(-((starts - edge) // self.dilations[axis]), 0, self.kernel_shape[axis]) for edge in (0, size)
            )
            counts = counts[..., None] * (end - first)
        return counts

    def evaluate(self, x: Array) -> Any:
        return self.windows(x, 0).sum(0) / self.windows(np.ones_like(x[:1, :1]), self.count_pad).sum(0)

    def gradient(self, y: Value, dy: Value, x: Value) -> Gradients:
        sizes, planes = static(x.shape[2:]), x.shape[0] * x.shape[1]
        share, unread = dy / self.divisors(sizes), self.unread(sizes, self.kernel_shape)
        if self.strides == self.kernel_shape == self.spans(self.kernel_shape) and not any(self.pads + unread):
            tiles = list(zip(y.shape[2:], self.kernel_shape, strict=True))
            share = share.reshape(planes, *(dim for count, _ in tiles for dim in (count, 1)))
            return [share.broadcast_to([planes, *(dim for tile in tiles for dim in tile)]).reshape(x.shape)]
        channels = int(x.shape[1])
        spread = ConvTranspose(self.strides, self.pads, self.dilations, unread, channels)
        return [spread(share, self._ones(x))]

    def _ones(self, x: Value) -> Value:
        return x.emitter.full(x.type.with_shape([x.shape[1], 1, *self.kernel_shape]), 1)

    def expand(self, x: Value) -> Value | None:
        """onnxruntime has had wrong results for uneven padding, and opset 18 has no dilation."""
        divisors = self.divisors(static(x.shape[2:]))
        if max(self.dilations) > 1:
            # A count of groups must be a number, so named channels go to the batch axis.
            planes = x if isinstance(x.shape[1], int) else x.reshape(x.shape[0] * x.shape[1], 1, *x.shape[2:])
            sums = Conv(self.strides, self.pads, self.dilations, int(planes.shape[1]))(planes, self._ones(planes))
            return sums.reshape(*x.shape[:2], *sums.shape[2:]) / divisors
        if self.before == self.after:
            return None
        padded = pad_axes(x, dict(enumerate(zip(self.before, self.after, strict=True), 2)))
        mean = dataclasses.replace(self, pads=(0,) * len(self.pads), count_pad=True)(padded)
        return mean if self.count_pad else mean * (math.prod(self.kernel_shape) / divisors)

    def kernel(self, x: TensorType) -> Kernel:
        return Kernel("AveragePool", self.geometry() | {"count_include_pad": int(self.count_pad)})

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        for op, *x in super().examples(s):
            assert isinstance(op, AvgPool)
            yield op, *x
            yield dataclasses.replace(op, count_pad=False), *x
