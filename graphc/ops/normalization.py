"""Defines batch, layer and RMS normalization."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphc.ir import (
    Array,
    Examples,
    Gradients,
    Kernel,
    Op,
    Samples,
    SeveralResults,
    Split,
    TensorType,
    Value,
    ceil_div,
    product,
    register,
)
from graphc.ops.activations import Relu
from graphc.ops.elementwise import FLOATS, Sqrt, check_dtype
from graphc.ops.shapes import narrow
from graphc.support.errors import require


def batch_axes(rank: int) -> tuple[int, ...]:
    """Return the axes that batch normalization reduces over: all but axis 1, the channels."""
    return (0, *range(2, rank))


def moments(x: Value, axes: tuple[int, ...]) -> tuple[Value, Value, Value]:
    """Emit and return the mean over `axes`, `x` minus that mean, and the biased variance. The axes are kept as 1.

    The variance takes a second pass over `x`, so that a large mean costs it no precision.
    """
    mean = x.mean(axes, keepdims=True)
    centred = x - mean
    return mean, centred, (centred * centred).mean(axes, keepdims=True)


class Statistics(NamedTuple):
    """Holds a batch's statistics for each channel, shaped to broadcast against the batch, and the centred batch."""

    centre: Value  # near the mean
    centred: Value  # the batch less `centre`
    offset: Value | None  # the mean less `centre`; None if they are the same
    variance: Value  # biased

    @property
    def mean(self) -> Value:
        return self.centre if self.offset is None else self.centre + self.offset

    def shifted(self, shift: Value, factor: Value) -> Value:
        """Return the `b` for which `centred * factor + b` equals `(x - mean) * factor + shift`."""
        return shift if self.offset is None else shift - self.offset * factor


def _statistics(x: Value) -> Statistics:
    """Emit the mean and the variance of each channel of the batch `x`.

    Images are centred on an estimate of the mean, so that centring need not wait for a sum over the whole batch. The
    offset that is left also corrects the rounding of a large mean.
    """
    axes = batch_axes(x.rank)
    if x.rank == 2:
        mean, centred, variance = moments(x, axes)
        return Statistics(mean, centred, None, variance)
    centre = ChannelCentre()(x)
    centred = x - centre
    offset = centred.mean(axes, keepdims=True)
    return Statistics(centre, centred, offset, Relu()((centred * centred).mean(axes, keepdims=True) - offset * offset))


@register
class ChannelCentre(Op):
    """Estimates each channel's mean from the first 1/32 of the batch.

    No gradient passes, since any value near the mean would serve. Whatever the data, the estimate is within sqrt(32)
    standard deviations of the mean, which bounds the cancellation in the variance.
    """

    name, share = "channel_centre", 32
    accumulates = True

    def infer(self, x: TensorType) -> TensorType:
        _check_channels(self.name, x, ())
        return x.with_shape(dim if axis == 1 else 1 for axis, dim in enumerate(x.shape))

    def evaluate(self, x: Array) -> Any:
        return x[: ceil_div(len(x), self.share)].mean(batch_axes(x.ndim), keepdims=True)

    def gradient(self, y: Value, dy: Value, x: Value) -> Gradients:
        return [None]

    def expand(self, x: Value) -> Value:
        return narrow(x, 0, 0, ceil_div(x.shape[0], self.share)).mean(batch_axes(x.rank), keepdims=True)

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(), s.normal(3, 2, 4)
        yield cls(), s.normal(40, 3, 2, 2)


def _check_channels(name: str, x: TensorType, vectors: tuple[TensorType, ...]) -> None:
    check_dtype(name, FLOATS, x)
    require(x.rank >= 2, f"{name} takes [N, C, ...], not {x}")
    for vector in vectors:
        require(vector == x.dtype[x.shape[1]], f"{name} of {x} takes one value a channel, not {vector}")


def _channels(x: Array, *vectors: Array) -> list[Array]:
    """Return the vectors, which hold one value for each channel, shaped to broadcast along axis 1 of `x`."""
    return [vector.reshape(-1, *(1,) * (x.ndim - 2)) for vector in vectors]


@register
class BatchNorm(Op):
    """Normalizes each channel (axis 1) by a stored mean and variance, and then scales and shifts it."""

    name, operands = "batch_norm", ("x", "scale", "shift", "mean", "variance")
    eps: float = 1e-5

    def infer(self, x: TensorType, *vectors: TensorType) -> TensorType:
        _check_channels(self.name, x, vectors)
        return x

    def evaluate(self, x: Array, *vectors: Array) -> Any:
        scale, shift, mean, variance = _channels(x, *vectors)
        return (x - mean) / np.sqrt(variance + self.eps) * scale + shift

    def splits(self, result: TensorType, *types: TensorType) -> Iterator[Split]:
        return (Split((axis, *[0 if axis == 1 else None] * 4), axis) for axis in range(result.rank))

    def affine(self, scale: Value, shift: Value, mean: Value, variance: Value) -> tuple[Value, Value]:
        """Emit and return the vectors `a` and `b` for which the op's result is `x * a + b` in each channel."""
        factor = scale / Sqrt()(variance + self.eps)
        return factor, shift - mean * factor

    def gradient(self, y: Value, dy: Value, x: Value, scale: Value, shift: Value, mean: Value, var: Value) -> Gradients:
        axes, spread = batch_axes(x.rank), Sqrt()(var + self.eps)
        factor, dshift = scale / spread, dy.sum(axes)
        dscale = (dy * (x - mean.along(1, x.rank))).sum(axes) / spread
        return dy * factor.along(1, x.rank), dscale, dshift, -(dshift * factor), dscale * factor / spread * -0.5

    def kernel(self, *types: TensorType) -> Kernel:
        return Kernel("BatchNormalization", {"epsilon": self.eps})

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        for eps, shape in (1e-5, (3, 3)), (0.1, (2, 3, 3, 3)), (1e-3, (2, 3, 4)), (0.0, (2, 3, 4)):
            yield cls(eps), s.normal(*shape), s.normal(3), s.normal(3), s.normal(3), s.positive(3)


@register
class BatchNormTraining(SeveralResults):
    """Normalizes each channel (axis 1) by the batch's own statistics, and gives `y`, the mean and the biased variance.

    It always expands into reductions. It is one op so that its gradient can read the batch less often than the
    gradients of those reductions would.
    """

    name, operands = "batch_norm_training", ("x", "scale", "shift")
    accumulates = True
    eps: float = 1e-5

    def infer_all(self, x: TensorType, scale: TensorType, shift: TensorType) -> tuple[TensorType, ...]:
        _check_channels(self.name, x, (scale, shift))
        return x, scale, scale

    def evaluate_all(self, x: Array, scale: Array, shift: Array) -> Sequence[Any]:
        mean, variance = x.mean(batch_axes(x.ndim)), x.var(batch_axes(x.ndim))
        return BatchNorm(self.eps).evaluate(x, scale, shift, mean, variance), mean, variance

    def splits(self, result: TensorType, *types: TensorType) -> Iterator[Split]:
        yield Split((1, 0, 0), 1)

    def expand_all(self, x: Value, scale: Value, shift: Value) -> Sequence[Value]:
        batch = _statistics(x)
        factor = scale.along(1, x.rank) / Sqrt()(batch.variance + self.eps)
        y = batch.centred * factor + batch.shifted(shift.along(1, x.rank), factor)
        return y, batch.mean.reshape(scale.shape), batch.variance.reshape(scale.shape)

    def gradient_of_all(self, dys: Gradients, x: Value, scale: Value, shift: Value) -> Gradients:
        """Emit the gradients of `x`, the scale and the shift.

        `dx` is `dy * factor + (x - mean) * slope + level`, with one factor, slope and level for each channel.
        """
        dy, dmean, dvariance = dys
        dy = x.emitter.full(x.type, 0) if dy is None else dy
        axes, batch = batch_axes(x.rank), _statistics(x)
        count = product(x.shape[axis] for axis in axes)
        spread = Sqrt()(batch.variance + self.eps)
        factor = scale.along(1, x.rank) / spread
        dshift = dy.sum(axes, keepdims=True)
        dscale = batch.shifted((dy * batch.centred).sum(axes, keepdims=True), dshift) / spread
        share = factor / -count
        slope, level = dscale / spread * share, dshift * share
        if dmean is not None:
            level += dmean.along(1, x.rank) / count
        if dvariance is not None:
            slope += dvariance.along(1, x.rank) * 2 / count
        dx = dy * factor + (batch.centred * slope + batch.shifted(level, slope))
        return dx, dscale.reshape(scale.shape), dshift.reshape(shift.shape)

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(), s.normal(5, 3), s.normal(3), s.normal(3)
        yield cls(0.1), s.normal(3, 3, 3, 3), s.normal(3), s.normal(3)


@register
class LayerNorm(Op):
    """Normalizes `x` over the trailing axes that `scale` spans, and then scales and shifts it."""

    name, operands = "layer_norm", ("x", "scale", "shift")
    accumulates = True
    eps: float = 1e-5

    def infer(self, x: TensorType, scale: TensorType, shift: TensorType) -> TensorType:
        check_dtype(self.name, FLOATS, x, scale, shift)
        fits = scale.rank and scale == shift and x.shape[-scale.rank :] == scale.shape
        require(fits, f"the scale {scale} and shift {shift} must match the last axes of {x}")
        return x

    def evaluate(self, x: Array, scale: Array, shift: Array) -> Any:
        axes = tuple(range(-scale.ndim, 0))
        return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + self.eps) * scale + shift

    def gradient(self, y: Value, dy: Value, x: Value, scale: Value, shift: Value) -> Gradients:
        axes = tuple(range(x.rank - scale.rank, x.rank))
        _, centred, variance = moments(x, axes)
        spread = Sqrt()(variance + self.eps)
        unit, scaled = centred / spread, dy * scale
        dx = (scaled - scaled.mean(axes, keepdims=True) - unit * (scaled * unit).mean(axes, keepdims=True)) / spread
        return dx, (dy * unit).sum_to(scale.shape), dy.sum_to(shift.shape)

    def splits(self, result: TensorType, x: TensorType, scale: TensorType, shift: TensorType) -> Iterator[Split]:
        return (Split((axis, None, None), axis) for axis in range(x.rank - scale.rank))

    def kernel(self, x: TensorType, scale: TensorType, shift: TensorType) -> Kernel:
        return Kernel("LayerNormalization", {"axis": -scale.rank, "epsilon": self.eps})

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(), s.normal(2, 3, 5), s.normal(5), s.normal(5)
        yield cls(0.1), s.normal(3, 3, 3), s.normal(3, 3), s.normal(3, 3)


@register
class RmsNorm(Op):
    """Divides `x` by its root mean square over the trailing axes that `scale` spans, and then scales it."""

    name, operands = "rms_norm", ("x", "scale")
    accumulates = True
    eps: float = 1e-6

    def infer(self, x: TensorType, scale: TensorType) -> TensorType:
        check_dtype(self.name, FLOATS, x, scale)
        fits = scale.rank and x.shape[-scale.rank :] == scale.shape
        require(fits, f"the scale {scale} must match the last axes of {x}")
        return x

    def evaluate(self, x: Array, scale: Array) -> Any:
        return x / np.sqrt((x * x).mean(tuple(range(-scale.ndim, 0)), keepdims=True) + self.eps) * scale

    def _factor(self, x: Value, scale: Value) -> Value:
        return 1 / Sqrt()((x * x).mean(range(-scale.rank, 0), keepdims=True) + self.eps)

    def expand(self, x: Value, scale: Value) -> Value:
        return x * self._factor(x, scale) * scale

    def gradient(self, y: Value, dy: Value, x: Value, scale: Value) -> Gradients:
        factor = self._factor(x, scale)
        unit, scaled = x * factor, dy * scale
        dx = (scaled - unit * (scaled * unit).mean(range(-scale.rank, 0), keepdims=True)) * factor
        return dx, (dy * unit).sum_to(scale.shape)

    def splits(self, result: TensorType, x: TensorType, scale: TensorType) -> Iterator[Split]:
        return (Split((axis, None), axis) for axis in range(x.rank - scale.rank))

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(), s.normal(2, 3, 5), s.normal(5)
        yield cls(0.1), s.normal(4, 3, 3), s.normal(3, 3)
