"""onnxruntime's blocked kernels, as tuned files of format 1 hold them, read as graphc's own ops.

Such a kernel declares an image as `[N, C, H, W]`, but its elements lie as `[N, C/b, H, W, b]`.
"""

from __future__ import annotations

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


def _plain(n: OnnxNode, index: int = 0) -> Value:
    x, block = n.input(index), n.scope.block
    return x.reshape(x.shape[0], -1, *x.shape[2:], block).transpose(0, 1, 4, 2, 3).reshape(x.shape)


def _blocked(n: OnnxNode, x: Value) -> Value:
    return x.reshape(x.shape[0], -1, n.scope.block, *x.shape[2:]).transpose(0, 1, 3, 4, 2).reshape(x.shape)


def _reorder_input(n: OnnxNode, *, channels_last: int = 0) -> Value:
    x = n.input(0).transpose(0, 3, 1, 2) if channels_last else n.input(0)
    return _blocked(n, pad_axes(x, {1: (0, -int(x.shape[1]) % n.scope.block)}))


def _reorder_output(n: OnnxNode, *, channels: int, channels_last: int = 0) -> Value:
    y = _plain(n)[:, :channels]
    return y.transpose(0, 2, 3, 1) if channels_last else y


def _conv(
    n: OnnxNode,
    *,
    group: int = 1,
    strides: Ints = ONES,
    pads: Ints = NO_PADS,
    dilations: Ints = ONES,
    activation: str = "",
    activation_params: tuple[float, ...] = (),
) -> Value:
    w, block = n.input(1), n.scope.block
    _, channels, height, width = static(w.shape)
    inner = block if channels >= block else 1  # with fewer channels, only the filters are in blocks
    w = w.reshape(-1, channels // inner, height, width, inner, block).transpose(0, 5, 1, 4, 2, 3).reshape(w.shape)
    x = n.input(0) if channels < block and group == 1 else _plain(n)
    y = Conv(strides, pads, dilations, group)(x, w, *([n.input(2)] if n.has(2) else []))
    y = y + _plain(n, 3) if n.has(3) else y
    return _blocked(n, ACTIVATIONS[activation](*activation_params)(y) if activation else y)


def _max_pool(n: OnnxNode, *, kernel_shape: Ints, strides: Ints = ONES, pads: Ints = NO_PADS) -> Value:
    return _blocked(n, MaxPool(strides, pads, ONES, kernel_shape)(_plain(n)))


def _average_pool(
    n: OnnxNode, *, kernel_shape: Ints, count_include_pad: int, strides: Ints = ONES, pads: Ints = NO_PADS
) -> Value:
    return _blocked(n, AvgPool(strides, pads, ONES, kernel_shape, bool(count_include_pad))(_plain(n)))


def _global_average_pool(n: OnnxNode) -> Value:
    return _plain(n).mean((2, 3), keepdims=True)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "ReorderInput": _reorder_input,
    "ReorderOutput": _reorder_output,
    "Conv": _conv,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "GlobalAveragePool": _global_average_pool,
}
BLOCKED_CONVERTERS = {name: Converter(function, (), 1, False) for name, function in _FUNCTIONS.items()}
