"""Defines convolution in one to three dimensions, its transpose and its weight gradient, in PyTorch's layouts."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from graphc.ir import (
    Array,
    Dim,
    Examples,
    Gradients,
    Guard,
    Kernel,
    Samples,
    Shape,
    Split,
    TensorType,
    Value,
    register,
    static,
)
from graphc.ir.dims import at_most, maximum, minimum
from graphc.ir.types import Ints
from graphc.ops.shapes import narrow, pad_axes
from graphc.ops.windows import Windowed
from graphc.support.errors import require


def _grouped(x: Array, axis: int, groups: int) -> Array:
    """Split one axis of the array into two: the groups, and the channels of each group."""
    return x.reshape(*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])


def _with_bias(y: Array, bias: Array | None) -> Any:
    return y if bias is None else y + bias.reshape(-1, *(1,) * (y.ndim - 2))


def _filter_shape(x: TensorType, w: TensorType, groups: int) -> Shape:
    """Return the shape of the filter `w`, after checking that it fits `x` and divides into `groups`."""
    require(w.dtype is x.dtype and w.rank == x.rank, f"the filter {w} does not fit the input {x}")
    require(groups >= 1 and w.shape[0] % groups == 0, f"{w.shape[0]} channels cannot be split into {groups} groups")
    return w.shape


def _bias_gradient(dy: Value, bias: Value | None) -> list[Value]:
    return [] if bias is None else [dy.sum([0, *range(2, dy.rank)])]


def _fixed_output_padding(wanted: Dim, stride: int) -> int:
    """Return a number that ONNX's ConvTranspose can take as its output padding, in place of `wanted`.

    An open padding gives its largest value, `stride - 1`. A padding that may reach the stride gives 0, and is left to a
    pad afterwards.
    """
    if not at_most(wanted, stride - 1):
        return 0
    return wanted if isinstance(wanted, int) else stride - 1


class Convolution(Windowed):
    """This is the base class of a convolution, its transpose and its weight gradient."""

    accumulates = True


@register
class Conv(Convolution):
    """Convolves `x` with the filter `w`, which is `[out, in / groups, *kernel]`, and adds the bias if there is one."""

    name, operands = "conv", ("x", "w", "bias?")
    groups: int = 1
    is_gradient: bool = False  # then a kernel may let an outlier's rounding error reach its neighbours

    def infer(self, x: TensorType, w: TensorType, bias: TensorType | None = None) -> TensorType:
        sizes = self.spatial(x)
        out, inner, *kernel = _filter_shape(x, w, self.groups)
        require(x.shape[1] == inner * self.groups, f"the filter {w} takes {inner * self.groups} channels, not {x}")
        require(bias in (None, x.dtype[out]), f"the bias {bias} does not fit {out} channels")
        return x.with_shape((x.shape[0], out, *self.positions(sizes, kernel)))

    def guards(self, x: TensorType, w: TensorType, *bias: TensorType) -> Iterator[Guard]:
        return self.window_guards(x.shape[2:], w.shape[2:])

    def expand(self, x: Value, *parameters: Value) -> Value | None:
        if not self.has_open_pads:
            return None
        op, padded = self.pad_apart(x)
        return op(padded, *parameters)

    def evaluate(self, x: Array, w: Array, bias: Array | None = None) -> Any:
        positions = self.positions(x.shape[2:], w.shape[2:])
        image, filters = _grouped(self.padded(x), 1, self.groups), _grouped(w, 0, self.groups)
        taps = self.taps(w.shape[2:], positions)
        y: Any = sum(np.einsum("ngc...,goc->ngo...", image[at], filters[tap], optimize=True) for tap, at in taps)
        return _with_bias(y.reshape(len(x), len(w), *static(positions)), bias)

    def gradient(self, y: Value, dy: Value, x: Value, w: Value, bias: Value | None = None) -> Gradients:
        kernel, window = static(w.shape[2:]), self.window
        dx = ConvTranspose(*window, self.unread(x.shape[2:], kernel), self.groups, is_gradient=True)(dy, w)
        return [dx, ConvWeightGrad(*window, kernel, self.groups)(x, dy), *_bias_gradient(dy, bias)]

    def splits(self, result: TensorType, *types: TensorType) -> Iterator[Split]:
        yield Split((0, None, None)[: len(types)], 0)
        if self.groups == 1:
            yield Split((None, 0, 0)[: len(types)], 1)
        if self.groups == 1 and len(types) == 2:
            yield Split((1, 1), None)

    def products(self, result: TensorType, x: TensorType, w: TensorType, *bias: TensorType) -> int:
        return int(result.size) * math.prod(static(w.shape[1:]))

    def kernel(self, *types: TensorType) -> Kernel:
        return Kernel("Conv", self.geometry() | ({"group": self.groups} if self.groups > 1 else {}))

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls((1, 1), (1, 1, 1, 1), (1, 1)), s.normal(2, 3, 4, 4), s.normal(3, 3, 3, 3), s.normal(3)
        yield cls((2, 3), (0, 2, 1, 0), (2, 1), 2), s.normal(2, 4, 7, 6), s.normal(6, 2, 2, 3)
        yield cls((2, 2), (0, 0, 1, 1), (1, 1), 3), s.normal(1, 3, 6, 6), s.normal(3, 1, 3, 3), s.normal(3)
        yield cls((2, 2), (0, 0, 0, 0), (1, 1)), s.normal(2, 2, 4, 4), s.normal(3, 2, 1, 1)
        yield cls((3,), (4, 1), (1,)), s.normal(2, 2, 7), s.normal(3, 2, 2), s.normal(3)
        yield cls((1, 2, 1), (1, 0, 0, 0, 1, 0), (1, 1, 2)), s.normal(1, 2, 3, 4, 4), s.normal(2, 2, 2, 2, 2)


@register
class ConvTranspose(Convolution):
    """Computes the transpose of `Conv` with respect to its input. The filter is `[in, out / groups, *kernel]`."""

    name, operands = "conv_transpose", ("x", "w", "bias?")
    output_padding: Shape
    groups: int = 1
    is_gradient: bool = False  # as for `Conv`

    def _uncropped(self, sizes: Shape, kernel: Shape) -> Shape:
        """Return the spatial sizes of the result before `pads` is cut off its ends."""
        parts = zip(sizes, self.strides, self.spans(kernel), self.output_padding, strict=True)
        return tuple((size - 1) * stride + span + extra for size, stride, span, extra in parts)

    def infer(self, x: TensorType, w: TensorType, bias: TensorType | None = None) -> TensorType:
        sizes = self.spatial(x)
        channels, inner, *kernel = _filter_shape(x, w, self.groups)
        require(x.shape[1] == channels, f"the filter {w} takes {channels} channels, not {x}")
        require(bias in (None, x.dtype[inner * self.groups]), f"the bias {bias} does not fit the filter {w}")
        is_negative = any(at_most(extra, -1) for extra in self.output_padding)
        require(len(self.output_padding) == len(sizes) and not is_negative, "invalid output padding")
        whole = self._uncropped(sizes, tuple(kernel))
        result = [size - before - after for size, before, after in zip(whole, self.before, self.after, strict=True)]
        return x.with_shape((x.shape[0], inner * self.groups, *result))

    def guards(self, x: TensorType, w: TensorType, *bias: TensorType) -> Iterator[Guard]:
        whole = self._uncropped(x.shape[2:], w.shape[2:])
        for size, before, after in zip(whole, self.before, self.after, strict=True):
            yield Guard(before + after + 1, "<=", size, f"the padding leaves nothing of an output of {list(whole)}")

    def evaluate(self, x: Array, w: Array, bias: Array | None = None) -> Any:
        whole = static(self._uncropped(x.shape[2:], w.shape[2:]))
        y = np.zeros((len(x), self.groups, w.shape[1], *whole), x.dtype)
        image, filters = _grouped(x, 1, self.groups), _grouped(w, 0, self.groups)
        for tap, at in self.taps(w.shape[2:], x.shape[2:]):
            y[at] += np.einsum("ngc...,gco->ngo...", image, filters[tap], optimize=True)
        crop: Any = (..., *(slice(b, n - a) for n, b, a in zip(whole, self.before, self.after, strict=True)))
        return _with_bias(y.reshape(len(x), self.groups * w.shape[1], *whole)[crop], bias)

    def gradient(self, y: Value, dy: Value, x: Value, w: Value, bias: Value | None = None) -> Gradients:
        # Output padding of a stride or more would give the convolution extra positions: cut it off.
        spare = [
            maximum(0, extra - stride + 1) for extra, stride in zip(self.output_padding, self.strides, strict=True)
        ]
        after = [pad - cut for pad, cut in zip(self.after, spare, strict=True)]
        image = pad_axes(dy, {axis: (0, minimum(pad, 0)) for axis, pad in enumerate(after, 2)})
        window = (self.strides, self.before + tuple(maximum(pad, 0) for pad in after), self.dilations)
        dw = ConvWeightGrad(*window, static(w.shape[2:]), self.groups)(image, x)
        return [Conv(*window, self.groups, is_gradient=True)(image, w), dw, *_bias_gradient(dy, bias)]

    def expand(self, x: Value, w: Value, *bias: Value) -> Value | None:
        """Emit the op as a form that ONNX has, and then pads or slices. Return None if ONNX's node can express it.

        In ONNX, pads and output padding are numbers, and the output padding is less than the stride.
        """
        if not self.is_open and all(
            extra < stride for extra, stride in zip(self.output_padding, self.strides, strict=True)
        ):
            return None
        return self.with_even_pads(x, w, *bias)

    def with_even_pads(self, x: Value, w: Value, *bias: Value) -> Value:
        """Emit the op with the same fixed pad at both ends of each axis, then a pad or a slice for the difference."""
        pairs = list(zip(self.output_padding, self.strides, strict=True))
        extra = tuple(_fixed_output_padding(wanted, stride) for wanted, stride in pairs)
        both: Shape = (0,) * len(pairs)
        if not self.has_open_pads and all(at_most(wanted, stride - 1) for wanted, stride in pairs):
            both = tuple(map(minimum, self.before, self.after))
        y = dataclasses.replace(self, pads=both + both, output_padding=extra)(x, w)
        for i, pad in enumerate(both):
            y = pad_axes(y, {2 + i: (pad - self.before[i], pad - self.after[i] + self.output_padding[i] - extra[i])})
        return y + bias[0].along(1, y.rank) if bias else y

    def splits(self, result: TensorType, *types: TensorType) -> Iterator[Split]:
        yield Split((0, None, None)[: len(types)], 0)

    def products(self, result: TensorType, x: TensorType, w: TensorType, *bias: TensorType) -> int:
        return int(x.size) * math.prod(static(w.shape[1:]))

    def kernel(self, *types: TensorType) -> Kernel:
        return Kernel("ConvTranspose", self.geometry() | {"group": self.groups, "output_padding": self.output_padding})

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls((2, 2), (1, 1, 1, 1), (1, 1), (1, 0)), s.normal(2, 3, 3, 3), s.normal(3, 3, 3, 3), s.normal(3)
        yield cls((2, 1), (0, 2, 1, 0), (1, 2), (0, 0), 2), s.normal(1, 4, 3, 4), s.normal(4, 3, 2, 3), s.normal(6)
        yield cls((1,), (1, 1), (3,), (2,)), s.normal(2, 2, 4), s.normal(2, 3, 2), s.normal(3)
        yield cls((2, 1, 1), (0,) * 6, (1, 1, 1), (0, 0, 0)), s.normal(1, 2, 2, 3, 2), s.normal(2, 1, 2, 2, 1)


@register
class ConvWeightGrad(Convolution):
    """Computes the gradient of a `Conv`'s filter. It is an op of its own so that lowering can choose how to do that."""

    name, operands = "conv_weight_grad", ("x", "dy")
    kernel_shape: Ints
    groups: int = 1

    def infer(self, x: TensorType, dy: TensorType) -> TensorType:
        require(x.rank == dy.rank > 2 and self.groups >= 1, f"{dy} is not the gradient of a convolution of {x}")
        w = x.dtype[dy.shape[1], x.shape[1] // self.groups, *self.kernel_shape]
        y = Conv(*self.window, self.groups).infer(x, w)
        require(y == dy, f"{dy} is not the gradient of {y}")
        return w

    def evaluate(self, x: Array, dy: Array) -> Array:
        image = _grouped(self.padded(x), 1, self.groups)
        rows = dy.reshape(len(dy), self.groups, dy.shape[1] // self.groups, math.prod(dy.shape[2:]))
        dw = np.zeros((dy.shape[1], image.shape[2], *self.kernel_shape), x.dtype)
        for tap, at in self.taps(self.kernel_shape, dy.shape[2:]):
            met = image[at].reshape(*image.shape[:3], rows.shape[3])
            dw[tap] = np.einsum("ngop,ngcp->goc", rows, met, optimize=True).reshape(dw.shape[:2])
        return dw

    def gradient(self, dw: Value, ddw: Value, x: Value, dy: Value) -> Gradients:
        back = ConvTranspose(*self.window, self.unread(x.shape[2:], self.kernel_shape), self.groups, is_gradient=True)
        return back(dy, ddw), Conv(*self.window, self.groups, is_gradient=True)(x, ddw)

    def products(self, result: TensorType, x: TensorType, dy: TensorType) -> int:
        return int(dy.size) * math.prod(static(result.shape[1:]))

    def expand(self, x: Value, dy: Value) -> Value:
        """Emit the gradient as a convolution with batch and channels swapped, in which `dy` is the filter."""
        batch, channels, *sizes = x.shape
        inner = channels // self.groups
        image = x.reshape(batch, self.groups, inner, *sizes).swap_axes(0, 2).reshape(inner, self.groups * batch, *sizes)
        dw = Conv(self.dilations, self.pads, self.strides, self.groups)(image, dy.swap_axes(0, 1))
        for axis, size in enumerate(self.kernel_shape, 2):
            dw = narrow(dw, axis, 0, size)
        return dw.swap_axes(0, 1)

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls((2, 1), (1, 0, 1, 1), (1, 2), (3, 2), 2), s.normal(2, 4, 6, 5), s.normal(2, 6, 3, 4)
