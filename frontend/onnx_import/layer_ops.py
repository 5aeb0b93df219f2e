"""Converts ONNX's convolution, pooling, normalization and dropout nodes."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np

from graphc import limits
from graphc.frontend.library import functions, layers, windows
from graphc.frontend.library.dropout import keep_mask
from graphc.frontend.onnx_import.context import OnnxNode
from graphc.frontend.onnx_import.registry import converts
from graphc.ir import Shape, Value, boolean, f32, static
from graphc.ir.types import Ints, normalize_axis
from graphc.ops.convolution import Conv
from graphc.ops.elementwise import Sqrt
from graphc.ops.normalization import BatchNorm, LayerNorm, moments
from graphc.ops.pooling import MaxPool, MaxPoolIndices
from graphc.ops.quantization import BYTES, RoundToByte
from graphc.support.errors import NoNativeFormError, require

AutoPad = Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"]


def _padding(auto_pad: AutoPad, pads: Ints) -> Any:
    return {"SAME_UPPER": "same", "SAME_LOWER": "same_lower", "VALID": "valid"}.get(auto_pad, pads or 0)


def _filter(n: OnnxNode, kernel_shape: Ints) -> tuple[Shape, list[Value]]:
    """Return a convolution's kernel shape, and a list of its filter and then its bias if it has one."""
    parameters = [n.input(1, "weight"), *([n.input(2, "weight")] if n.has(2) else [])]
    kernel = parameters[0].shape[2:]
    require(kernel and kernel_shape in ((), kernel), f"its filter {parameters[0].type} is not of the kernel shape")
    return kernel, parameters


@converts("Conv")
def conv(
    n: OnnxNode,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    x = n.input()
    kernel, parameters = _filter(n, kernel_shape)
    return convolution_of(x, kernel, auto_pad, dilations, group, pads, strides)(x, *parameters)


def convolution_of(
    x: Value,
    kernel: Shape,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Conv:
    """Return the `Conv` op that ONNX's convolution attributes describe for the input `x`."""
    return Conv(*windows.window(x, kernel, strides or 1, _padding(auto_pad, pads), dilations or 1), group)


@converts("ConvTranspose")
def conv_transpose(
    n: OnnxNode,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    x = n.input()
    kernel, parameters = _filter(n, kernel_shape)
    pad: Any = "same_lower" if output_shape and auto_pad != "SAME_UPPER" else _padding(auto_pad, pads)
    op = layers.transposed(
        x, kernel, strides or 1, pad, output_padding or 0, dilations or 1, group, output_shape[-len(kernel) :]
    )
    return op(x, *parameters)


@converts("MaxPool", "AveragePool", outputs=2, whole=True)
def pool(
    n: OnnxNode,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
) -> Value | list[Value]:
    arguments = (n.input(), kernel_shape, strides or 1, _padding(auto_pad, pads), dilations or 1, bool(ceil_mode))
    if n.op_type == "MaxPool" and n.input().dtype in BYTES and not any(n.proto.output[1:]):
        return RoundToByte(n.input().dtype)(windows.max_pool(n.input().astype(f32), *arguments[1:]), 0)
    if n.op_type == "MaxPool":
        y = windows.max_pool(*arguments)
        return [y, _winners(n.input(), y, storage_order)] if any(n.proto.output[1:]) else y
    y = windows.avg_pool(*arguments, bool(count_include_pad))
    if count_include_pad and max(dilations, default=1) > 1:
        # ONNX's own tests count what overhangs the input in the divisor, and onnxruntime does not.
        overhangs = y.shape != windows.avg_pool(*arguments[:-1]).shape
        require(not overhangs, "runtimes disagree on dilations with ceil_mode and count_include_pad")
    return y


def _winners(x: Value, y: Value, storage_order: int) -> Value:
    """Return the index in `x` of each maximum in the max pool's result `y`, column-major if `storage_order` is set."""
    op = y.node.op
    require(y.node.inputs == (x.node,), "indices are not supported with padding as large as the kernel")
    assert isinstance(op, MaxPool)
    indices = MaxPoolIndices(op.strides, op.pads, op.dilations, op.kernel_shape)(x)
    if not storage_order:
        return indices
    sizes = static(x.shape[2:])
    limits.check_table(math.prod(sizes))
    column_major = np.arange(np.prod(sizes)).reshape(sizes[::-1]).T.ravel()
    inside = indices % len(column_major)
    return indices - inside + functions.gather(x.emitter.constant(column_major), inside)


@converts("GlobalAveragePool", "GlobalMaxPool", whole=True)
def global_pool(n: OnnxNode) -> Value:
    return (functions.global_max_pool if n.op_type == "GlobalMaxPool" else functions.global_avg_pool)(n.input(), True)


@converts("BatchNormalization", outputs=3)
def batch_norm(
    n: OnnxNode, *, epsilon: float = 1e-5, momentum: float = 0.9, spatial: int = 1, training_mode: int = 0
) -> list[Value]:
    """Convert a batch norm, and return its result and its running mean and variance.

    When graphc trains, it updates statistics that are variables and not frozen, whichever mode the file was exported
    in.
    """
    if not spatial or n.input().rank == 1:
        raise NoNativeFormError("graphc's own op takes one statistic for each channel of [N, C, ...]")
    x, scale, shift = n.input(), n.input(1, "weight"), n.input(2, "weight")
    stored = [n.input(3, "statistic"), n.input(4, "statistic")]
    by_batch = bool(training_mode) or any(n.proto.output[1:])
    variables = all(value.node in n.b.keys for value in stored)
    if n.b.training and variables:
        by_batch = layers.learns_statistics(n.b, scale, shift, *stored)
    # The statistics may have a wider type than the batch.
    own, wide = x.dtype, max((each.dtype for each in (x, scale, *stored)), key=lambda dtype: dtype.numpy.itemsize)
    x, scale, shift = (each.astype(wide) for each in (x, scale, shift))
    if not by_batch:
        return [BatchNorm(epsilon)(x, scale, shift, *(each.astype(wide) for each in stored)).astype(own), *stored]
    # PyTorch writes its momentum in ONNX's way, but has no way to say that it stores the unbiased variance.
    unbiased = n.b.training and n.scope.roles.from_pytorch
    current = [Value(n.b, n.b.latest[n.b.keys[value.node]]) for value in stored] if variables else stored
    current = [each.astype(wide) for each in current]
    y, *running = layers.normalize_by_batch(x, scale, shift, current, epsilon, 1 - momentum, unbiased)
    y, running = y.astype(own), [each.astype(stored[0].dtype) for each in running]
    if n.b.training and variables:
        for variable, new in zip(stored, running, strict=True):
            n.b.assign(variable, new)
    return [y, *running]


@converts("InstanceNormalization", whole=True)
def instance_norm(n: OnnxNode, *, epsilon: float = 1e-5) -> Value:
    return layers.normalize_instances(n.input(), n.input(1, "weight"), n.input(2, "weight"), epsilon)


@converts("LayerNormalization", outputs=3)
def layer_norm(n: OnnxNode, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> list[Value]:
    x, scale = n.input(), n.input(1, "weight")
    axis = normalize_axis(axis, x.rank)
    shape = x.shape[axis:]
    shift = n.input(2, "weight") if n.has(2) else n.b.full(x.dtype[shape], 0)
    if max(scale.rank, shift.rank) > len(shape):
        y = LayerNorm(epsilon)(x, n.b.full(x.dtype[shape], 1), n.b.full(x.dtype[shape], 0)) * scale + shift
    else:
        y = LayerNorm(epsilon)(x, scale.broadcast_to(shape), shift.broadcast_to(shape))
    mean, _, variance = moments(x.astype(f32), tuple(range(axis, x.rank)))
    return [y, mean, 1 / Sqrt()(variance + epsilon)]


@converts("LRN", whole=True)
def lrn(n: OnnxNode, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    return functions.lrn(n.input(), size, alpha, beta, bias)


@converts("Dropout", fixed=(2,), outputs=2)
def dropout(n: OnnxNode, *, ratio: float = 0.5, seed: int = 0) -> list[Value]:
    """Convert a dropout, and return its result and its mask.

    It drops elements when graphc trains, whichever mode the file was exported in. In inference it drops nothing, and
    its mask is all true. But if a file that is not PyTorch's asks there for a random mask as an output, this raises
    `NoNativeFormError`.
    """
    x = n.input()
    p = n.number(1, ratio) if n.b.training or n.number(2, False) else 0
    require(0 <= p < 1, f"its ratio is {p}")
    if p and n.b.training:
        mask = keep_mask(x, p)
        y = x * mask.astype(x.dtype) * (1 / (1 - p))
    else:
        if p and any(n.proto.output[1:]) and not n.scope.roles.from_pytorch:
            raise NoNativeFormError("graphc draws a random mask only in training")
        y, mask = x, n.b.full(boolean[x.shape], 1)
    return [y, mask if n.opset >= 10 else mask.astype(x.dtype)]
