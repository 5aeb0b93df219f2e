"""Defines max and average pooling. There is no ceil mode here: the layers turn it into padding."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphc.ir import Array, Examples, Gradients, Guard, Kernel, Samples, Split, TensorType, Value, i64, register
from graphc.ir.dims import at_most
from graphc.ir.types import Ints
from graphc.ops.convolution import Conv, ConvTranspose
from graphc.ops.indexing import Gather, scatter_rows
from graphc.ops.shapes import narrow
from graphc.ops.windows import Windowed
from graphc.support.errors import require


@dataclass(frozen=True)
class Pool(Windowed):
    """This is the base class of ops that work on each window of `kernel_shape`, in each channel on its own."""

    kernel_shape: Ints

    def infer(self, x: TensorType) -> TensorType:
        positions = self.positions(self.spatial(x), self.kernel_shape)
        small = all(at_most(pad, size - 1) for pad, size in zip(self.pads, self.kernel_shape * 2, strict=True))
        require(small, f"padding {list(self.pads)} must be smaller than the kernel {list(self.kernel_shape)}")
        return x.with_shape(x.shape[:2] + positions)

    def guards(self, x: TensorType, *rest: TensorType) -> Iterator[Guard]:
        return self.window_guards(x.shape[2 : 2 + len(self.strides)], self.kernel_shape)

    def windows(self, x: Array, fill: float) -> Array:
        """Return the elements of each window, stacked along a new first axis. The padding holds `fill`."""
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
        return [MaxPoolGrad(*self.window, self.kernel_shape)(x, dy)]

    def expand(self, x: Value) -> Value | None:
        if not self.has_open_pads:
            return None
        op, padded = self.pad_apart(x, -math.inf)
        return op(padded)

    def kernel(self, x: TensorType) -> Kernel:
        return Kernel("MaxPool", self.geometry())


@register
class MaxPoolIndices(Pool):
    """Gives the index of each window's first maximum, counted through the whole flattened operand.

    It is apart from `MaxPool` because asking that kernel for indices makes it many times slower.
    """

    name, stepwise, differentiable = "max_pool_indices", True, False

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(i64, super().infer(x).shape)

    def evaluate(self, x: Array) -> Any:
        places, values = self.windows(np.arange(x.size).reshape(x.shape), -1), self.windows(x, -np.inf)
        is_maximum = (places >= 0) & ((values == values.max(0)) | (values != values))  # the padding never is
        return np.take_along_axis(places, is_maximum.argmax(0, keepdims=True), 0)[0]

    def kernel(self, x: TensorType) -> Kernel:
        return Kernel("MaxPool", self.geometry(), result=1)


@register
class MaxPoolGrad(Pool):
    """Computes the gradient of `MaxPool`, by adding each element of `dy` at its window's first maximum.

    It is an op of its own so that lowering can choose how to compute it.
    """

    name, operands, stepwise = "max_pool_grad", ("x", "dy"), True
    accumulates = True

    def _winners(self) -> MaxPoolIndices:
        return MaxPoolIndices(*self.window, self.kernel_shape)

    def infer(self, x: TensorType, *dy: TensorType) -> TensorType:
        require(dy == (super().infer(x),), f"{dy} is not the gradient of a pooling of {x}")
        return x

    def evaluate(self, x: Array, dy: Array) -> Any:
        return np.bincount(self._winners().evaluate(x).ravel(), dy.ravel(), x.size).reshape(x.shape)

    def gradient(self, dx: Value, ddx: Value, x: Value, dy: Value) -> Gradients:
        if self.has_open_pads:
            (op, x), (_, ddx) = self.pad_apart(x, -math.inf), self.pad_apart(ddx, 0)
            return op.gradient(dx, ddx, x, dy)
        return None, Gather(0)(ddx.reshape(-1), self._winners()(x))

    def expand(self, x: Value, dy: Value) -> Value:
        if self.has_open_pads:
            op, padded = self.pad_apart(x, -math.inf)
            dx = op(padded, dy)
            for axis, before in enumerate(self.before, 2):
                dx = narrow(dx, axis, before, x.shape[axis])
            return dx
        return scatter_rows(x.type.with_shape([x.type.size]), 0, self._winners()(x), dy).reshape(x.shape)

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        for op, x in ((op, x[0]) for op, *x in super().examples(s)):
            assert isinstance(op, Pool)
            yield op, x, s.normal(*op.windows(x, 0).shape[1:])


def _with_known_channels(x: Value) -> Value:
    """Return `x` with a fixed number of channels: an open number of them is merged into the batch axis.

    A convolution with one group for each channel needs this, since its count of groups must be a number.
    """
    return x if isinstance(x.shape[1], int) else x.reshape(x.shape[0] * x.shape[1], 1, *x.shape[2:])


@register
class AvgPool(Pool):
    name = "avg_pool"
    accumulates = True
    count_pad: bool = True  # whether padding counts in the divisor

    def divisors(self, x: Value) -> int | Value:
        """Return how many elements each window averages: a number, or a tensor if padding is left out of the count.

        The tensor is `[1, 1, *positions]`. Only the type of `x` matters, and not its data.
        """
        taps = math.prod(self.kernel_shape)
        if self.count_pad or not any(self.pads):
            return taps
        ones = x.emitter.full(x.type.with_shape((1, 1, *x.shape[2:])), 1)
        return dataclasses.replace(self, count_pad=True)(ones) * taps

    def evaluate(self, x: Array) -> Any:
        return self.windows(x, 0).sum(0) / self.windows(np.ones_like(x[:1, :1]), self.count_pad).sum(0)

    def gradient(self, y: Value, dy: Value, x: Value) -> Gradients:
        sizes, planes = x.shape[2:], x.shape[0] * x.shape[1]
        share, unread = dy / self.divisors(x), self.unread(sizes, self.kernel_shape)
        if self.strides == self.kernel_shape == self.spans(self.kernel_shape) and not any(self.pads + unread):
            tiles = list(zip(y.shape[2:], self.kernel_shape, strict=True))
            share = share.reshape(planes, *(dim for count, _ in tiles for dim in (count, 1)))
            return [share.broadcast_to([planes, *(dim for tile in tiles for dim in tile)]).reshape(x.shape)]
        share = _with_known_channels(share)
        spread = ConvTranspose(*self.window, unread, int(share.shape[1]))
        return [spread(share, self._ones(share)).reshape(x.shape)]

    def _ones(self, x: Value) -> Value:
        """Emit the filter of ones with which a depthwise convolution of `x` sums each window."""
        return x.emitter.full(x.type.with_shape([x.shape[1], 1, *self.kernel_shape]), 1)

    def expand(self, x: Value) -> Value | None:
        """Emit a dilated pooling as a convolution, and open padding as a pad of its own. Otherwise return None.

        In opset 18, ONNX's AveragePool has no dilation.
        """
        if max(self.dilations) > 1:
            planes = _with_known_channels(x)
            sums = Conv(*self.window, int(planes.shape[1]))(planes, self._ones(planes))
            return sums.reshape(*x.shape[:2], *sums.shape[2:]) / self.divisors(x)
        return self.after_a_pad(x) if self.has_open_pads else None

    def after_a_pad(self, x: Value) -> Value:
        """Emit the op as a pad, and then a pooling without padding."""
        op, padded = self.pad_apart(x)
        return op(padded) if self.count_pad else op(padded) * (math.prod(self.kernel_shape) / self.divisors(x))

    def kernel(self, x: TensorType) -> Kernel:
        return Kernel("AveragePool", self.geometry() | {"count_include_pad": int(self.count_pad)})

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        for op, *x in super().examples(s):
            assert isinstance(op, AvgPool)
            yield op, *x
            yield dataclasses.replace(op, count_pad=False), *x
