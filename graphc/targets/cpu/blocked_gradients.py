"""A filter's gradient from blocked images, on the forward convolution kernel."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Iterator
from typing import Any

from graphc.errors import require
from graphc.ir import Array, Examples, Samples, Split, TensorType, Value, ceil_div, f32, register, static
from graphc.ir.types import Ints
from graphc.ops.convolution import ConvWeightGrad
from graphc.ops.shapes import pad_axes, permute_rows
from graphc.ops.windows import Windowed
from graphc.targets.cpu.blocked import Blocked, BlockedConv, BlockedPool, as_blocked, image_type, plain_type, unblock

UNPADDED = (0, 0, 0, 0)
MOST_PARTS = 8


def subsample(x: Value, strides: Ints) -> Value:
    return x if strides == (1, 1) else BlockedPool(strides, UNPADDED, (1, 1), (1, 1), "average")(x)


@register
class BlockedWeightGrad(Blocked, Windowed):
    """The gradient of a filter as `[I/a, O/b, kh, kw, a, b]`, where a is b for a blocked `x` and I for a plain one.

    If `depthwise`, it is `[1, O/b, kh, kw, 1, b]`.
    """

    name, operands, images = "blocked_weight_grad", ("x", "dy"), (0, 1)
    kernel_shape: Ints
    depthwise: bool = False

    def _plain(self, channels: int) -> ConvWeightGrad:
        groups = channels if self.depthwise else 1
        return ConvWeightGrad(self.strides, self.pads, self.dilations, self.kernel_shape, groups)

    def infer(self, x: TensorType, dy: TensorType) -> TensorType:
        image = x if x.rank == 4 else plain_type(x)
        out, inner, *kernel = static(self._plain(int(image.shape[1])).infer(image, plain_type(dy)).shape)
        block = int(dy.shape[4])
        lanes = 1 if self.depthwise else inner if x.rank == 4 else block
        fits = x.shape[4:] == (block,) or (x.rank == 4 and not self.depthwise)
        require(fits and (lanes == 1 or self.dilations[1] == 1), f"{self.name} cannot take {x} and {dy}")
        return f32[inner // lanes, out // block, *kernel, lanes, block]

    def evaluate(self, x: Array, dy: Array) -> Any:
        inner, out, kh, kw, lanes, block = static(self.infer(image_type(x), image_type(dy)).shape)
        image = x if x.ndim == 4 else unblock(x)
        dw = self._plain(image.shape[1]).evaluate(image, unblock(dy))
        return dw.reshape(out, block, inner, lanes, kh, kw).transpose(2, 0, 4, 5, 3, 1)

    def splits(self, result: TensorType, *types: TensorType) -> Iterator[Split]:
        yield Split((0, 0), None)

    def expand(self, x: Value, dy: Value) -> Value:
        """`dy` is the filter: a blocked image has the layout of a blocked filter with one input channel."""
        shape, strides = self.infer(x.type, dy.type).shape, self.strides
        if self.kernel_shape == (1, 1) and not any(self.pads) and x.type.layout == "blocked":
            x, strides = subsample(x, strides), (1, 1)
        else:  # exactly what the windows read: the kernel is slow on padding, and would use what is left over
            unread = self.unread(static(x.shape[2:4]), self.kernel_shape)
            x = pad_axes(x, {2 + i: (self.before[i], self.after[i] - unread[i]) for i in (0, 1)})
        if x.type.layout == "plain":  # one block of all its channels
            x = (x.transpose(0, 2, 3, 1) if x.shape[1] != 1 else x).reshape(x.shape[0], 1, *x.shape[2:], x.shape[1])
        return (self._depthwise if self.depthwise else self._dense)(x, dy, strides).reshape(shape)

    def _depthwise(self, x: Value, dy: Value, strides: Ints) -> Value:
        n, blocks, h, w, block = static(dy.shape)
        groups = n * blocks * block
        conv = BlockedConv(self.dilations, UNPADDED, strides, groups)
        each = conv(
            as_blocked(x.reshape(1, -1, *x.shape[2:])), dy.reshape(-1, 1, h, w, block), x.emitter.full(f32[groups], 0)
        )
        return each.reshape(n, -1).sum(0)

    def _dense(self, x: Value, dy: Value, strides: Ints) -> Value:
        """`x` is read as plain images `[I/b, N, H, W*b]`: `image[i, n, h, w*b + lane] = x[n, i, h, w, lane]`.

        A row of the result then runs over the taps and the lanes of that block.
        """
        n, blocks, h, w, block = static(dy.shape)
        conv = BlockedConv(self.dilations, UNPADDED, (strides[0], strides[1] * int(x.shape[4])))
        zeros = x.emitter.full(f32[blocks * block], 0)
        if x.shape[2:4] == (h, w) and self.kernel_shape == (1, 1) and strides == (1, 1):  # all pixels form one row
            image = permute_rows(x, 1, 0).reshape(x.shape[1], 1, 1, -1)
            return conv(image, permute_rows(dy, 1, 0).reshape(blocks, 1, 1, -1, block), zeros)
        if n > MOST_PARTS * (block - 1):  # one tall image, with rows of zeros in `dy` where windows span two samples
            rows = ceil_div(int(x.shape[2]), strides[0])
            x, dy = pad_axes(x, {2: (0, rows * strides[0] - int(x.shape[2]))}), pad_axes(dy, {2: (0, rows - h)})
            reach = self.spans(self.kernel_shape)[0] - strides[0]
            image = permute_rows(x, 1, 0).reshape(x.shape[1], 1, n * x.shape[2], -1).slice(2, 0, min(reach, 0) or None)
            conv = dataclasses.replace(conv, pads=(0, 0, max(reach, 0), 0))
            return conv(image, permute_rows(dy, 1, 0).reshape(blocks, 1, -1, w, block), zeros)
        size = ceil_div(n, ceil_div(n, block - 1))  # the kernel takes a plain image of fewer than b channels
        parts = []
        for start in range(0, n, size):
            image, filters = (permute_rows(v.slice(0, start, start + size), 1, 0) for v in (x, dy))
            parts.append(conv(image.reshape(*image.shape[:3], -1), filters, zeros))
        return functools.reduce(operator.add, parts)

    @classmethod
    def examples_for(cls, s: Samples, b: int) -> Examples:
        yield cls((1, 1), (1, 1, 1, 1), (1, 1), (3, 3)), s.normal(b + 1, 2, 3, 4, b), s.normal(b + 1, 3, 3, 4, b)
        yield cls((2, 2), UNPADDED, (1, 1), (1, 1)), s.normal(3, 2, 4, 5, b), s.normal(3, 1, 2, 3, b)
        yield cls((2, 3), (0, 2, 1, 0), (2, 1), (2, 3)), s.normal(2, 3, 6, 7), s.normal(2, 2, 3, 3, b)
        yield cls((2, 1), (1, 0, 1, 0), (1, 2), (3, 2), True), s.normal(2, 2, 6, 5, b), s.normal(2, 2, 3, 3, b)
