"""Converts convolution, pooling, normalization, attention and the other layers, without decomposing them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from graphc.frontend.library import functions, layers, recurrent, sampling, windows
from graphc.frontend.library.dropout import dropped
from graphc.frontend.library.layers import default_rms_eps
from graphc.frontend.library.resize import resize, resize_nearest
from graphc.frontend.library.transformers import attend
from graphc.ir import Dim, Shape, Value, ceil_div, f64, i64, product, static
from graphc.ir.dims import at_most
from graphc.ops.cells import GRU, LSTM, RNN
from graphc.ops.convolution import Conv
from graphc.ops.elementwise import Where
from graphc.ops.indexing import Gather
from graphc.ops.normalization import BatchNorm, LayerNorm, RmsNorm
from graphc.ops.pooling import MaxPool, MaxPoolIndices
from graphc.ops.recurrent import Direction, Recurrent
from graphc.support.errors import require
from graphc.torch.ops.tensors import trimmed
from graphc.torch.table import CallSite, converts

IntList = Sequence[int]


def _each(numbers: IntList | str) -> Any:
    """Unwrap a list of one number, which is how PyTorch gives one number for all axes. Leave any other as it is."""
    return numbers[0] if len(numbers) == 1 else numbers


def _batched(x: Value, axes: int) -> Value:
    """Add a batch axis if `x` is a single sample for a layer over this many spatial axes."""
    return x[None] if x.rank == axes + 1 else x


def _like(y: Value, x: Value) -> Value:
    """Undo `_batched`: drop the batch axis of the result `y` if the input `x` had none."""
    return y.reshape(y.shape[y.rank - x.rank :])


def _present(*values: Value | None) -> list[Value]:
    return [x for x in values if x is not None]


@converts("conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding")
def conv(
    c: CallSite,
    x: Value,
    w: Value,
    bias: Value | None,
    stride: IntList,
    pad: IntList | str,
    dilation: IntList,
    groups: int,
) -> Value:
    images = _batched(x, w.rank - 2)
    window = windows.window(images, w.shape[2:], _each(stride), _each(pad), _each(dilation))
    return _like(Conv(*window, groups)(images, *_present(w, bias)), x)


@converts("conv_transpose1d conv_transpose2d.input conv_transpose3d.input")
def conv_transpose(
    c: CallSite,
    x: Value,
    w: Value,
    bias: Value | None,
    stride: IntList,
    pad: IntList,
    extra: IntList,
    groups: int,
    dilation: IntList,
) -> Value:
    images = _batched(x, w.rank - 2)
    op = layers.transposed(images, w.shape[2:], _each(stride), _each(pad), _each(extra), _each(dilation), groups)
    return _like(op(images, *_present(w, bias)), x)


@converts("convolution")
def convolution(
    c: CallSite, x: Value, w: Value, bias: Value | None, stride: IntList, pad: IntList, dilation: IntList,
    transposed: bool, extra: IntList, groups: int,
) -> Value:  # fmt: skip
    if transposed:
        return conv_transpose(c, x, w, bias, stride, pad, extra, groups, dilation)
    return conv(c, x, w, bias, stride, pad, dilation, groups)


def _adaptive_mean(x: Value, axis: int, count: Dim) -> Value:
    """Average an axis down to `count` elements, over windows that may differ in length.

    The windows are gathered, since a product with a matrix of their weights would spread a NaN over all of them.
    """
    length, count = static([x.shape[axis], count], "adaptive pooling")
    starts, ends = np.arange(count) * length // count, ceil_div(np.arange(1, count + 1) * length, count)
    places = starts[:, None] + np.arange(max(ends - starts))
    elements = Gather(x.rank - 1)(x.swap_axes(axis, -1), x.emitter.constant(np.minimum(places, length - 1)))
    inside = Where()(x.emitter.constant(places < ends[:, None]), elements.astype(x.dtype.accumulator), 0)
    return (inside.sum(-1) / x.emitter.constant(ends - starts, inside.dtype)).swap_axes(axis, -1)


def _adaptive_max(x: Value, places: Value, axis: int, count: Dim) -> tuple[Value, Value]:
    """Return the maxima of `count` windows along an axis, and the element of `places` at each maximum.

    The windows cover the axis evenly, as in adaptive pooling. `places` has the shape of `x`, and holds each element's
    index in the unpooled image. Of equal maxima, the first counts.
    """
    spans: list[tuple[Dim, Dim]] = [(0, x.shape[axis])]
    if count != 1:
        length, count = static([x.shape[axis], count], "adaptive pooling")
        spans = [(out * length // count, ceil_div((out + 1) * length, count)) for out in range(count)]
    winners = functions.concat(
        [functions.argmax(x.slice(axis, *span), axis, keepdims=True) + span[0] for span in spans], axis
    )
    return functions.gather_elements(x, winners, axis), functions.gather_elements(places, winners, axis)


def _enter_pooling(axes: int) -> None:
    """Enter the converters of max, average and adaptive pooling over this many axes."""

    @converts(f"max_pool{axes}d")
    def max_pool(
        c: CallSite, x: Value, kernel: IntList, stride: IntList, pad: IntList, dilation: IntList, ceil_mode: bool
    ) -> Value:
        arguments = (_each(each) for each in (kernel, stride or kernel, pad, dilation))
        return _like(windows.max_pool(_batched(x, axes), *arguments, ceil_mode=ceil_mode), x)  # type: ignore[misc]

    @converts(f"max_pool{axes}d_with_indices")
    def with_indices(
        c: CallSite, x: Value, kernel: IntList, stride: IntList, pad: IntList, dilation: IntList, ceil_mode: bool
    ) -> Any:
        images = _batched(x, axes)
        y = max_pool(c, images, kernel, stride, pad, dilation, ceil_mode)
        op = y.node.op
        assert isinstance(op, MaxPool)
        require(y.node.inputs == (images.node,), "its padding is as large as its kernel")
        pixels = product(images.shape[2:])
        places = MaxPoolIndices(op.strides, op.pads, op.dilations, op.kernel_shape)(images) % pixels
        if images.dtype.is_float:  # PyTorch gives the place of a window's last NaN
            numbers = functions.arange(pixels).astype(f64).reshape(images.shape[2:])
            last_nans = op(Where()(images != images, numbers, -1)).astype(i64)
            places = Where()(last_nans >= 0, last_nans, places)
        return _like(y, x), _like(places, x)

    def avg_pool(
        c: CallSite, x: Value, kernel: IntList, stride: IntList, pad: IntList, ceil_mode: bool, counts_pads: bool
    ) -> Value:
        divisor = c.fakes[6] if len(c.fakes) > 6 else None
        window = [_each(each) for each in (kernel, stride or kernel, pad)]
        if divisor is None:
            return _like(windows.avg_pool(_batched(x, axes), *window, 1, ceil_mode, counts_pads), x)  # type: ignore[call-arg]
        spare = (
            np.broadcast_to(stride or kernel, axes) * ceil_mode
        ).tolist()  # so that every window has the same number of elements
        padded = functions.pad(_batched(x, axes), [0] * axes, spare)
        sums = _like(windows.avg_pool(padded, *window, 1, False, True), x) * float(np.broadcast_to(kernel, axes).prod())  # type: ignore[call-arg]
        return trimmed(sums, c.shape) / float(divisor)

    converts(f"avg_pool{axes}d")(avg_pool)

    @converts(f"adaptive_avg_pool{axes}d _adaptive_avg_pool{axes}d")
    def adaptive_avg_pool(c: CallSite, x: Value, sizes: Shape) -> Value:
        if set(sizes) == {1}:
            return x.mean(range(-axes, 0), keepdims=True)
        lengths = static(x.shape[-axes:], "adaptive pooling")
        if all(length % size == 0 for length, size in zip(lengths, sizes, strict=True)):
            kernel = [int(length // size) for length, size in zip(lengths, sizes, strict=True)]
            return x if max(kernel) == 1 else avg_pool(c, x, kernel, kernel, [0], False, False)
        return functools.reduce(lambda y, axis: _adaptive_mean(y, axis, sizes[axis]), range(-axes, 0), x)

    @converts(f"adaptive_max_pool{axes}d")
    def adaptive_max_pool(c: CallSite, x: Value, sizes: Shape) -> tuple[Value, Value]:
        places = functions.arange(product(x.shape[-axes:])).reshape(x.shape[-axes:]).broadcast_to(x.shape)
        for back in range(1, axes + 1):
            x, places = _adaptive_max(x, places, x.rank - back, sizes[-back])
        return x, places


for _axes in 1, 2, 3:
    _enter_pooling(_axes)


def _resized(x: Value, size: Shape | None, scales: Sequence[float] | None, mode: Any, corners: bool = False) -> Value:
    """Resize the spatial axes to `size` or by `scales`. Scales that differ are applied one axis at a time."""
    if scales is None or len(set(scales)) == 1:
        return resize(x, size, float(scales[0]) if scales else None, mode, corners)
    for axis, scale in enumerate(scales, 2):  # one at a time, as the last axis of a signal
        turned = x.swap_axes(axis, -1)
        y = resize(turned.reshape(turned.shape[0], -1, turned.shape[-1]), None, float(scale), mode, corners)
        x = y.reshape(*turned.shape[:-1], y.shape[-1]).swap_axes(axis, -1)
    return x


@converts("upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec")
def nearest(c: CallSite, x: Value, size: Shape | None, scales: Sequence[float] | None) -> Value:
    if scales is None:
        return resize(x, size)
    if c.result.is_cuda:  # where the CPU's kernels ignore a scale, CUDA's may not
        lengths = zip(x.shape[2:], c.shape[2:], scales, strict=True)
        is_alike = all(scale in (1, 2) or new not in (old, 2 * old) for old, new, scale in lengths)
        require(is_alike, "graphc resizes by this scale as PyTorch does on the CPU")
    is_channels_last = x.rank > 3 and c.fakes[0].movedim(1, -1).is_contiguous() and at_most(4, x.shape[1])
    return resize_nearest(x, [float(scale) for scale in scales], is_channels_last)


converts("upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec")(
    lambda c, x, size, corners, scales: _resized(x, size, scales, "linear", corners)
)
converts("upsample_bicubic2d.vec")(lambda c, x, size, corners, scales: _resized(x, size, scales, "cubic", corners))


@converts("grid_sampler grid_sampler_2d grid_sampler_3d")
def grid_sample(c: CallSite, x: Value, grid: Value, mode: int, padding: int, corners: bool) -> Value:
    names: Any = ("linear", "nearest", "cubic")[mode], ("zeros", "border", "reflection")[padding]
    return sampling.grid_sample(x, grid, names[0], names[1], corners)


def _norm_operands(
    c: CallSite, x: Value, shape: Shape, scale: Value | None, shift: Value | None, mean: Value | None = None
) -> tuple[Value, Value, Value]:
    """Return a norm's input, scale and shift in one type, with ones and zeros of `shape` for absent weights.

    The type is the widest of the result's, the weights' and `mean`'s, since under autocast the weights are wider than
    the input.
    """
    dtype = max([c.dtype, *(each.dtype for each in _present(scale, shift, mean))], key=lambda each: each.numpy.itemsize)
    scale = c.b.full(dtype[shape], 1) if scale is None else scale
    shift = c.b.full(dtype[shape], 0) if shift is None else shift
    return x.astype(dtype), scale.astype(dtype), shift.astype(dtype)


@converts("batch_norm")
def batch_norm(
    c: CallSite, x: Value, scale: Value | None, shift: Value | None, mean: Value | None, variance: Value | None,
    by_batch: bool, momentum: float, eps: float,
) -> Value:  # fmt: skip
    x, scale, shift = _norm_operands(c, x, x.shape[1:2], scale, shift, mean)
    if mean is None or variance is None:
        return layers.normalize_by_batch(x, scale, shift, [shift, scale], eps, 0, False)[0]
    if not by_batch or layers.has_frozen_statistics(c.b, scale, shift, mean, variance):
        return BatchNorm(eps)(x, scale, shift, mean, variance)
    y, c.writes[3], c.writes[4] = layers.normalize_by_batch(x, scale, shift, [mean, variance], eps, momentum, True)
    return y


@converts("instance_norm")
def instance_norm(
    c: CallSite, x: Value, scale: Value | None, shift: Value | None, mean: Value | None, variance: Value | None,
    by_input: bool, momentum: float, eps: float,
) -> Value:  # fmt: skip
    x, scale, shift = _norm_operands(c, x, x.shape[1:2], scale, shift, mean)
    if mean is not None and variance is not None:
        if not by_input:
            return BatchNorm(eps)(x, scale, shift, mean, variance)
        axes = tuple(range(2, x.rank))
        c.writes[3] = mean * (1 - momentum) + x.mean((0, *axes)) * momentum
        c.writes[4] = variance * (1 - momentum) + functions.variance(x, axes, unbiased=True).mean(0) * momentum
    return layers.normalize_instances(x, scale, shift, eps)


@converts("group_norm")
def group_norm(c: CallSite, x: Value, groups: int, scale: Value | None, shift: Value | None, eps: float) -> Value:
    grouped = c.wide(x).reshape(x.shape[0], groups, -1)
    ones, zeros = (c.b.full(grouped.dtype[groups], number) for number in (1, 0))
    y = layers.normalize_instances(grouped, ones, zeros, eps).reshape(x.shape)
    y = y if scale is None else y * scale.astype(y.dtype).along(1, x.rank)
    return y if shift is None else y + shift.astype(y.dtype).along(1, x.rank)


@converts("layer_norm")
def layer_norm(c: CallSite, x: Value, shape: Shape, scale: Value | None, shift: Value | None, eps: float) -> Value:
    return LayerNorm(eps)(*_norm_operands(c, x, tuple(shape), scale, shift))


@converts("rms_norm")
def rms_norm(c: CallSite, x: Value, shape: Shape, scale: Value | None, eps: float | None) -> Value:
    eps = default_rms_eps(x) if eps is None else eps
    return RmsNorm(eps)(*_norm_operands(c, x, tuple(shape), scale, None)[:2])


@converts("scaled_dot_product_attention")
def attention(
    c: CallSite, q: Value, k: Value, v: Value, mask: Value | None, dropout: float, causal: bool, scale: float | None
) -> Value:
    def with_four_axes(x: Value, heads: Dim | None = None) -> Value:
        x = x.reshape((1,) * (max(4, len(c.shape)) - x.rank) + x.shape)
        outer = c.shape[:-3] or (1,)
        return x.broadcast_to((*outer, heads or x.shape[-3], *x.shape[-2:])).reshape(product(outer), -1, *x.shape[-2:])

    if mask is not None and len(c.shape) > 4:
        mask = with_four_axes(mask)
    q = with_four_axes(q, c.shape[-3] if len(c.shape) > 2 else 1)
    return attend(q, with_four_axes(k), with_four_axes(v), mask, causal, scale, dropout).reshape(c.shape)


@converts("dropout")
def dropout(c: CallSite, x: Value, p: float, drops: bool) -> Value:
    return dropped(x, p) if drops else x


@converts("feature_dropout")
def channel_dropout(c: CallSite, x: Value, p: float, drops: bool) -> Value:
    return x * dropped(c.b.full(x.dtype[x.shape[:2] + (1,) * (x.rank - 2)], 1), p) if drops else x


@converts("graphc::recurrent")
def recurrent_layers(
    c: CallSite, kind: Literal["lstm", "gru", "rnn_tanh", "rnn_relu"], x: Value, states: Sequence[Value],
    weights: Sequence[Value], has_biases: bool, count: int, p: float, drops: bool, bidirectional: bool,
    lengths: Value | None,
) -> tuple[Value, ...]:  # fmt: skip
    """Run `count` recurrent layers on `[T, N, features]`, and return the output followed by the last states.

    `states` holds the first hidden state, and an LSTM's first cell state, each as `[count * directions, N, hidden]`. In
    `weights`, each direction of each layer has two matrices, and then two biases if `has_biases`. `p` is the rate of
    dropout between the layers if `drops`. Without `lengths`, each sequence has all `T` steps.
    """
    direction: Direction = "bidirectional" if bidirectional else "forward"
    ops = {
        "lstm": LSTM(direction),
        "gru": GRU(direction),
        "rnn_tanh": RNN(direction),
        "rnn_relu": RNN(direction, "Relu"),
    }
    op: Recurrent = ops[kind]
    ways, kinds = len(op.reversals), 4 if has_biases else 2
    require(len(weights) == count * ways * kinds, "graphc has no proj_size")

    def parameters(layer: int) -> list[Value]:
        own = weights[layer * ways * kinds : (layer + 1) * ways * kinds]
        w, r, *biases = (recurrent.in_onnx_order(op, own[each::kinds]) for each in range(kinds))
        return [w, r, functions.concat(biases, 1) if biases else c.b.full(x.dtype[ways, 2 * r.shape[1]], 0)]

    ends = [] if lengths is None else [recurrent.checked_lengths(lengths, x.shape[0])]
    return recurrent.stacked(op, x, count, parameters, states, ends, p if drops else 0)
