"""Reads onnxruntime's blocked kernels, which the CPU's tuned files of format 1 hold, as graphc's own ops.

Such a kernel declares an image as `[N, C, H, W]`, but its elements lie as `[N, C/b, H, W, b]`. The file's `block` is b.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from graphc.frontend.onnx_import.context import OnnxNode
from graphc.frontend.onnx_import.registry import Converter
from graphc.ir import Op, Value, static
from graphc.ir.types import Ints
from graphc.ops.activations import Clip, HardSigmoid, LeakyRelu, Relu, Sigmoid, Tanh
from graphc.ops.convolution import Conv
from graphc.ops.pooling import AvgPool, MaxPool
from graphc.ops.shapes import pad_axes

BLOCKED_DOMAIN = "com.microsoft.nchwc"
ACTIVATIONS: dict[str, Callable[..., Op]] = {x.__name__: x for x in (Relu, Tanh, Sigmoid, LeakyRelu, Clip, HardSigmoid)}
ONES, NO_PADS = (1, 1), (0, 0, 0, 0)


def _plain(block: int, n: OnnxNode, index: int = 0) -> Value:
    """Return the node's input `index`, an image in blocks of channels, with its elements in plain NCHW order."""
    x = n.input(index)
    return x.reshape(x.shape[0], -1, *x.shape[2:], block).transpose(0, 1, 4, 2, 3).reshape(x.shape)


def _blocked(block: int, x: Value) -> Value:
    """Return a plain NCHW image with its elements in blocks of channels, and its shape unchanged."""
    return x.reshape(x.shape[0], -1, block, *x.shape[2:]).transpose(0, 1, 3, 4, 2).reshape(x.shape)


def _reorder_input(block: int, n: OnnxNode, *, channels_last: int = 0) -> Value:
    x = n.input(0).transpose(0, 3, 1, 2) if channels_last else n.input(0)
    return _blocked(block, pad_axes(x, {1: (0, -int(x.shape[1]) % block)}))


def _reorder_output(block: int, n: OnnxNode, *, channels: int, channels_last: int = 0) -> Value:
    y = _plain(block, n)[:, :channels]
    return y.transpose(0, 2, 3, 1) if channels_last else y


def _conv(
    block: int,
    n: OnnxNode,
    *,
    group: int = 1,
    strides: Ints = ONES,
    pads: Ints = NO_PADS,
    dilations: Ints = ONES,
    activation: str = "",
    activation_params: tuple[float, ...] = (),
) -> Value:
    """Convert a blocked convolution, with its optional bias, added image and activation."""
    w = n.input(1)
    _, channels, height, width = static(w.shape)
    inner = block if channels >= block else 1  # with fewer channels, only the filters are in blocks
    w = w.reshape(-1, channels // inner, height, width, inner, block).transpose(0, 5, 1, 4, 2, 3).reshape(w.shape)
    x = n.input(0) if channels < block and group == 1 else _plain(block, n)
    y = Conv(strides, pads, dilations, group)(x, w, *([n.input(2)] if n.has(2) else []))
    y = y + _plain(block, n, 3) if n.has(3) else y
    return _blocked(block, ACTIVATIONS[activation](*activation_params)(y) if activation else y)


def _max_pool(block: int, n: OnnxNode, *, kernel_shape: Ints, strides: Ints = ONES, pads: Ints = NO_PADS) -> Value:
    return _blocked(block, MaxPool(strides, pads, ONES, kernel_shape)(_plain(block, n)))


def _average_pool(
    block: int, n: OnnxNode, *, kernel_shape: Ints, count_include_pad: int, strides: Ints = ONES, pads: Ints = NO_PADS
) -> Value:
    return _blocked(block, AvgPool(strides, pads, ONES, kernel_shape, bool(count_include_pad))(_plain(block, n)))


def _global_average_pool(block: int, n: OnnxNode) -> Value:
    return _plain(block, n).mean((2, 3), keepdims=True)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "ReorderInput": _reorder_input,
    "ReorderOutput": _reorder_output,
    "Conv": _conv,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "GlobalAveragePool": _global_average_pool,
}


def blocked_converters(block: int) -> dict[tuple[str, str], Converter]:
    """Return the converters, by domain and op type, for a file with this many channels in a block."""
    return {
        (BLOCKED_DOMAIN, name): Converter(functools.wraps(function)(functools.partial(function, block)), (), 1, False)
        for name, function in _FUNCTIONS.items()
    }
