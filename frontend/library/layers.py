"""Defines the layers that have weights. Their keys, layouts and default initializers are PyTorch's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from graphc.frontend.builder import Builder, builder_of
from graphc.frontend.first_values import Init
from graphc.frontend.library import init
from graphc.frontend.library.functions import as_indices, bessel
from graphc.frontend.library.registry import function
from graphc.frontend.library.windows import Padding, PerAxis, explicit_padding, per_axis, split_padding, window
from graphc.ir import DType, Shape, TensorType, Value, f32, f64, product, static
from graphc.ir.dims import at_most, maximum
from graphc.ir.keys import matches
from graphc.ir.types import Ints
from graphc.ops.activations import PRelu
from graphc.ops.convolution import Conv, ConvTranspose
from graphc.ops.elementwise import Cast, Sqrt, Where
from graphc.ops.gradient_marks import StopGradient
from graphc.ops.indexing import Gather
from graphc.ops.matmul import Gemm
from graphc.ops.normalization import BatchNorm, BatchNormTraining, LayerNorm, RmsNorm, batch_axes, moments
from graphc.ops.windows import spans
from graphc.support.errors import require


def _channels(x: Value, layer: str) -> int:
    require(x.rank >= 2, f"{layer} takes [N, C, ...], not {x.type}")
    return static([x.shape[1]], layer)[0]


def _like(x: Value, shape: Ints) -> TensorType:
    """Return the type of a layer's variable of this shape, which has the element type of the layer's input `x`."""
    return (x.dtype if x.dtype.is_float else f32)[shape]  # the op itself refuses an input that is not floats


def _weight(b: Builder, type: TensorType, shared: Value | None, initializer: Init) -> Value:
    """Declare the layer's param `weight`, or return the `shared` tensor if the caller gave one."""
    if shared is None:
        return b.param("weight", type, initializer)
    require(shared.type == type, f"this layer needs a weight of {type}, not {shared.type}")
    return shared


def _weight_and_bias(
    b: Builder,
    type: TensorType,
    outputs: int,
    weight: Value | None,
    bias: bool | Value,
    weight_init: Init | None,
    bias_init: Init | None,
) -> list[Value]:
    """Return a layer's weight, and then its bias if it has one. Each is declared unless the caller gave a tensor.

    `type` is the weight's, and `outputs` is the length of the bias. An initializer of None means PyTorch's default.
    """
    require(outputs >= 1, f"a layer needs at least one output channel, not {outputs}")
    bound = 1 / math.sqrt(max(1, math.prod(static(type.shape[1:]))))
    default = init.uniform(-bound, bound)
    w = _weight(b, type, weight, default if weight_init is None else weight_init)
    if isinstance(bias, Value):
        return [w, bias]
    return [w, b.param("bias", type.dtype[outputs], default if bias_init is None else bias_init)] if bias else [w]


def _scale_and_shift(
    b: Builder, type: TensorType, affine: bool, weight_init: Init, bias_init: Init
) -> tuple[Value, Value]:
    """Declare a norm's scale and shift. Without `affine`, return constant ones and zeros instead."""
    if affine:
        return b.param("weight", type, weight_init), b.param("bias", type, bias_init)
    return b.full(type, 1), b.full(type, 0)


@function()
def linear(
    x: Value,
    features: int,
    bias: bool | Value = True,
    weight: Value | None = None,
    weight_init: Init | None = None,
    bias_init: Init | None = None,
    name: str | None = None,
) -> Value:
    """Apply a linear map to the last axis. Pass a tensor as `weight` or `bias` to share it."""
    require(x.rank >= 1, f"linear takes a tensor with at least one axis, not {x.type}")
    b, (width,) = builder_of(x), static(x.shape[-1:], "linear")
    with b.layer(name, "linear"):
        parameters = _weight_and_bias(b, _like(x, (features, width)), features, weight, bias, weight_init, bias_init)
        y = Gemm(trans_b=True)(x.reshape(product(x.shape[:-1]), width), *parameters)
        return y.reshape(*x.shape[:-1], features)


def _grouped_channels(x: Value, kind: str, rank: int, channels: int, groups: int) -> int:
    """Return the number of a convolution's input channels, after checking its rank and that `groups` divides its
    channels.
    """
    require(x.rank == rank + 2, f"{kind} takes [N, C] and {rank} more {'axis' if rank == 1 else 'axes'}, not {x.type}")
    inputs = _channels(x, kind)
    divides = groups >= 1 and inputs % groups == channels % groups == 0
    require(divides, f"cannot split {inputs} input and {channels} output channels into {groups} groups")
    return inputs


def _define_convolutions(rank: int) -> None:
    """Add to the library the convolution and the transposed convolution over `rank` spatial axes."""

    @function(f"conv{rank}d")
    def conv(
        x: Value,
        channels: int,
        kernel: PerAxis,
        stride: PerAxis = 1,
        pad: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool | Value = True,
        weight: Value | None = None,
        weight_init: Init | None = None,
        bias_init: Init | None = None,
        name: str | None = None,
    ) -> Value:
        b, kind, sizes = builder_of(x), f"conv{rank}d", per_axis(kernel, rank, "kernel")
        shape = (channels, _grouped_channels(x, kind, rank, channels, groups) // groups, *sizes)
        with b.layer(name, kind):
            parameters = _weight_and_bias(b, _like(x, shape), channels, weight, bias, weight_init, bias_init)
            return Conv(*window(x, sizes, stride, pad, dilation), groups)(x, *parameters)

    @function(f"conv_transpose{rank}d")
    def conv_transpose(
        x: Value,
        channels: int,
        kernel: PerAxis,
        stride: PerAxis = 1,
        pad: Padding = 0,
        output_padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool | Value = True,
        weight: Value | None = None,
        weight_init: Init | None = None,
        bias_init: Init | None = None,
        name: str | None = None,
    ) -> Value:
        b, kind, sizes = builder_of(x), f"conv_transpose{rank}d", per_axis(kernel, rank, "kernel")
        shape = (_grouped_channels(x, kind, rank, channels, groups), channels // groups, *sizes)
        with b.layer(name, kind):
            parameters = _weight_and_bias(b, _like(x, shape), channels, weight, bias, weight_init, bias_init)
            return transposed(x, sizes, stride, pad, output_padding, dilation, groups)(x, *parameters)


for _rank in (1, 2, 3):
    _define_convolutions(_rank)


def transposed(
    x: Value,
    kernel: Shape,
    stride: PerAxis,
    pad: Padding,
    output_padding: PerAxis,
    dilation: PerAxis,
    groups: int,
    sizes: Shape | None = None,
) -> ConvTranspose:
    """Return the `ConvTranspose` op for these arguments, without applying it to the input `x`.

    With "same" or "same_lower" padding the result has the spatial `sizes`, by default the input's sizes times the
    stride. Other padding ignores `sizes`.
    """
    count = len(kernel)
    strides, dilations = per_axis(stride, count, "stride"), per_axis(dilation, count, "dilation")
    extra = per_axis(output_padding, count, "output_padding", least=0)
    if pad != "same" and pad != "same_lower":
        return ConvTranspose(strides, explicit_padding(pad, count), dilations, extra, groups)
    given = x.shape[2:]
    wanted = sizes or tuple(size * s for size, s in zip(given, strides, strict=True))
    parts = zip(given, strides, spans(kernel, dilations), extra, wanted, strict=True)
    totals = [(size - 1) * s + span + more - want for size, s, span, more, want in parts]
    longer = tuple(more + maximum(0, -total) for more, total in zip(extra, totals, strict=True))
    return ConvTranspose(
        strides, split_padding([maximum(0, t) for t in totals], pad == "same_lower"), dilations, longer, groups
    )


@function()
def batch_norm(
    x: Value,
    eps: float = 1e-5,
    momentum: float = 0.1,
    affine: bool = True,
    unbiased: bool = True,
    momentum_weighs: Literal["new", "old"] = "new",
    weight_init: Init = 1.0,
    bias_init: Init = 0.0,
    name: str | None = None,
) -> Value:
    """Normalize each channel of axis 1 over the batch. `unbiased` says which variance is stored, and
    `momentum_weighs="old"` reads `momentum` as ONNX does.
    """
    require(eps >= 0 and 0 <= momentum <= 1, "batch_norm needs eps >= 0 and a momentum from 0 to 1")
    b, shape = builder_of(x), (_channels(x, "batch_norm"),)
    with b.layer(name, "batch_norm"):
        scale, shift = _scale_and_shift(b, _like(x, shape), affine, weight_init, bias_init)
        mean, variance = b.state("running_mean", scale.type, 0.0), b.state("running_var", scale.type, 1.0)
        if not learns_statistics(b, scale, shift, mean, variance):
            return BatchNorm(eps)(x, scale, shift, mean, variance)
        rate = momentum if momentum_weighs == "new" else 1 - momentum
        y, *running = normalize_by_batch(x, scale, shift, (mean, variance), eps, rate, unbiased)
        for stored, new in zip((mean, variance), running, strict=True):
            b.assign(stored, new)
        return y


def learns_statistics(b: Builder, scale: Value, shift: Value, *stored: Value) -> bool:
    """Say whether a batch norm should use the batch's statistics, and move its `stored` mean and variance toward them.

    It should in training, unless those statistics or all its parameters are frozen.
    """
    return b.training and not has_frozen_statistics(b, scale, shift, *stored)


def has_frozen_statistics(b: Builder, scale: Value, shift: Value, *stored: Value) -> bool:
    """Say whether a batch norm keeps its `stored` mean and variance in training.

    It does if `b.frozen` matches one of their keys, or if all its parameters are frozen. A norm without parameters also
    does if `b.trainable` is empty, as when only adapters are trained. The statistics are not parameters, so leaving
    them out of `trainable` does not freeze them.
    """
    if any(matches(key, b.frozen) for key in _keys_of(b, stored)):
        return True
    if parameters := _keys_of(b, [scale, shift]):
        return all(map(b.is_frozen, parameters))
    return b.trainable is not None and not b.trainable  # only adapters are trained


def _keys_of(b: Builder, values: Sequence[Value]) -> list[str]:
    """Return the keys of the variables among `values`, looking through casts and `StopGradient`."""
    keys = []
    for value in values:
        node = value.node
        while isinstance(node.op, Cast | StopGradient):
            node = node.inputs[0]
        if node in b.keys:
            keys.append(b.keys[node])
    return keys


def normalize_by_batch(
    x: Value, scale: Value, shift: Value, stored: Sequence[Value], eps: float, rate: float, unbiased: bool
) -> list[Value]:
    """Return the normalized batch, and then the stored mean and variance, moved by `rate` toward the batch's.

    A batch with one value for each channel has no variance to learn from, so in training it leaves the stored
    statistics as they are.

    The caller assigns the new statistics to the variables. With `unbiased`, the stored variance moves toward the
    batch's variance times n / (n - 1).
    """
    b, axes = builder_of(x), batch_axes(x.rank)
    y, mean, variance = b.emit_all(BatchNormTraining(eps), x, scale, shift)
    variance_rate = (bessel(x, axes) * rate).astype(variance.dtype) if unbiased else rate
    moved = [stored[0] * (1 - rate) + mean * rate, stored[1] * (1 - rate) + variance * variance_rate]
    count = product(x.shape[axis] for axis in axes)
    if b.training and not at_most(2, count):
        has_variance = b.lift(count, f32) > 1
        moved = [Where()(has_variance, new, old) for new, old in zip(moved, stored, strict=True)]
    return [y, *moved]


@function()
def layer_norm(
    x: Value,
    axis: int = -1,
    eps: float = 1e-5,
    affine: bool = True,
    weight_init: Init = 1.0,
    bias_init: Init = 0.0,
    name: str | None = None,
) -> Value:
    """Normalize over the axes from `axis` on."""
    require(-x.rank <= axis < x.rank and eps >= 0, f"cannot normalize {x.type} from axis {axis} with eps {eps}")
    b = builder_of(x)
    with b.layer(name, "layer_norm"):
        return LayerNorm(eps)(
            x, *_scale_and_shift(b, _like(x, static(x.shape[axis:], "layer_norm")), affine, weight_init, bias_init)
        )


@function()
def rms_norm(
    x: Value,
    axis: int = -1,
    eps: float | None = None,
    affine: bool = True,
    weight: Value | None = None,
    weight_init: Init = 1.0,
    name: str | None = None,
) -> Value:
    """Divide by the root mean square over the axes from `axis` on. `eps` is by default float32's, or float64's."""
    eps = default_rms_eps(x) if eps is None else eps
    require(-x.rank <= axis < x.rank and eps >= 0, f"cannot normalize {x.type} from axis {axis} with eps {eps}")
    require(affine or weight is None, "rms_norm takes no weight where affine is false")
    b, type = builder_of(x), _like(x, static(x.shape[axis:], "rms_norm"))
    with b.layer(name, "rms_norm"):
        return RmsNorm(eps)(x, _weight(b, type, weight, weight_init) if affine else b.full(type, 1))


@function()
def instance_norm(x: Value, eps: float = 1e-5, affine: bool = False, name: str | None = None) -> Value:
    """Normalize each channel of each sample over its other axes."""
    require(eps >= 0, f"instance_norm needs eps >= 0, not {eps}")
    b = builder_of(x)
    with b.layer(name, "instance_norm"):
        return normalize_instances(
            x, *_scale_and_shift(b, _like(x, (_channels(x, "instance_norm"),)), affine, 1.0, 0.0), eps
        )


def normalize_instances(x: Value, scale: Value, shift: Value, eps: float) -> Value:
    """Normalize each channel of each sample over its spatial axes, and then apply the channel's scale and shift."""
    require(x.rank >= 3, f"instance norm takes [N, C] and more axes, not {x.type}")
    wide, scale, shift = (each.astype(each.dtype.accumulator) for each in (x, scale, shift))
    _, centred, variance = moments(wide, tuple(range(2, x.rank)))
    return (centred * (scale.along(1, x.rank) / Sqrt()(variance + eps)) + shift.along(1, x.rank)).astype(x.dtype)


@function()
def prelu(
    x: Value, per_channel: bool = False, weight: Value | None = None, weight_init: Init = 0.25, name: str | None = None
) -> Value:
    """Apply a ReLU with a learned slope below zero: one slope in all, or one for each channel of axis 1."""
    b = builder_of(x)
    many = per_channel or (weight is not None and weight.type.size != 1)
    with b.layer(name, "prelu"):
        slope = _weight(b, _like(x, (_channels(x, "prelu") if many else 1,)), weight, weight_init)
        return PRelu()(x, slope.along(1, x.rank) if many else slope.reshape(()))


@function()
def embedding(
    x: Value,
    count: int,
    features: int,
    weight: Value | None = None,
    weight_init: Init | None = None,
    name: str | None = None,
    dtype: DType = f32,
) -> Value:
    """Look up the integers `x` as rows of a `[count, features]` table. A negative index is an error."""
    b = builder_of(x)
    with b.layer(name, "embedding"):
        type = (dtype if weight is None else weight.dtype)[count, features]
        table = _weight(b, type, weight, init.normal() if weight_init is None else weight_init)
        return Gather(0, wraps=False)(table, as_indices(x))


def default_rms_eps(x: Value) -> float:
    return float(np.finfo(np.float64 if x.dtype is f64 else np.float32).eps)
