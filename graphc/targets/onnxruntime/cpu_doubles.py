"""Rewrites the ops that have no float64 kernel in onnxruntime's CPU provider with ops that have one."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from graphc.ir import Op, Value, f64, i64, product, static
from graphc.ir.target import Emitted, Lowerings
from graphc.ir.types import Ints
from graphc.ops.activations import Clip, Elu, Gelu, HardSigmoid, LeakyRelu, LogSoftmax, PRelu, Relu, Softplus
from graphc.ops.convolution import Conv, ConvTranspose, ConvWeightGrad
from graphc.ops.elementwise import Ceil, Erf, Exp, Floor, Log, Where
from graphc.ops.indexing import Gather
from graphc.ops.pooling import AvgPool
from graphc.ops.recurrent import Recurrent
from graphc.ops.resizing import Resize, multiply_along
from graphc.ops.shapes import Concat, Slice, add_padding, pad_axes
from graphc.ops.windows import Windowed

ERF_REACH = 6.0  # past this, erf is 1 to float64's precision
ERF_DEGREE = 40


def _erf(op: Erf, x: Value) -> Value:
    """Compute erf in float64 from a Chebyshev series, which Clenshaw's recurrence sums.

    The series is that of erf(x) / x, which is a smooth function of x * x.
    """
    quotient = np.vectorize(lambda u: math.erf(root := ERF_REACH * math.sqrt((u + 1) / 2)) / root)
    first, *coefficients = map(float, np.polynomial.chebyshev.chebinterpolate(quotient, ERF_DEGREE))
    x = Clip(-ERF_REACH, ERF_REACH)(x)
    u = x * x * (2 / ERF_REACH**2) - 1
    twice, newer, older = u + u, x.emitter.lift(0, f64), x.emitter.lift(0, f64)
    for coefficient in reversed(coefficients):
        newer, older = twice * newer - older + coefficient, newer
    return Where()(abs(x) == ERF_REACH, x / ERF_REACH, Clip(-1.0, 1.0)(x * (u * newer - older + first)))


def _window_elements(op: Windowed, x: Value, kernel: Ints) -> Iterator[Value]:
    """Yield, for each tap of the window, the slice of the padded input that this tap reads at all positions.

    `kernel` is the window's shape. The taps come in row-major order, and each slice is `[N, C, *positions]`.
    """
    positions, padded = op.positions(x.shape[2:], kernel), op.pad_apart(x)[1]
    for tap in itertools.product(*map(range, kernel)):
        met = padded
        for i, offset in enumerate(tap):
            met = Slice(2 + i, offset * op.dilations[i], positions[i], op.strides[i])(met)
        yield met


def _avg_pool(op: AvgPool, x: Value) -> Value:
    return functools.reduce(operator.add, _window_elements(op, x, op.kernel_shape)) / op.divisors(x)


def _conv(op: Conv, x: Value, w: Value, *bias: Value) -> Value:
    """Compute a convolution as a sum of matrix products, one for each tap of the filter."""
    result, kernel = op.infer(x.type, w.type).shape, static(w.shape[2:])
    filters = w.reshape(op.groups, w.shape[0] // op.groups, w.shape[1], math.prod(kernel))
    terms = (
        filters[..., tap] @ met.reshape(x.shape[0], op.groups, w.shape[1], product(result[2:]))
        for tap, met in enumerate(_window_elements(op, x, kernel))
    )
    y = functools.reduce(operator.add, terms).reshape(result)
    return y + bias[0].along(1, y.rank) if bias else y


def _conv_weight_grad(op: ConvWeightGrad, x: Value, dy: Value) -> Value:
    """Compute a filter's gradient with one matrix product for each tap.

    The op's standard form is a convolution with `dy` as its filter, which would take a product for each pixel.
    """
    batch, positions = x.shape[0], product(dy.shape[2:])
    rows = dy.reshape(batch, op.groups, dy.shape[1] // op.groups, positions)
    first, *rest = (
        (rows @ met.reshape(batch, op.groups, x.shape[1] // op.groups, positions).swap_axes(2, 3)).sum(0)[..., None]
        for met in _window_elements(op, x, op.kernel_shape)
    )
    return Concat(3)(first, *rest).reshape(op.infer(x.type, dy.type).shape)


def _conv_transpose(op: ConvTranspose, x: Value, w: Value, *bias: Value) -> Value:
    """Compute a transposed convolution by putting zeros between the input's elements and mirroring the filter."""
    channels, inner, *kernel = w.shape
    w = w.reshape(op.groups, channels // op.groups, inner, *kernel).swap_axes(1, 2)
    w = w.reshape(op.groups * inner, channels // op.groups, *kernel)
    for i, span in enumerate(op.spans(kernel)):
        axis, stride = 2 + i, op.strides[i]
        spread = add_padding(x.reshape(*x.shape[: axis + 1], 1, *x.shape[axis + 1 :]), {axis + 1: (0, stride - 1)})
        x = spread.reshape(x.type.with_dim(axis, x.shape[axis] * stride).shape)
        x = pad_axes(x, {axis: (span - 1 - op.before[i], span - stride - op.after[i] + op.output_padding[i])})
        w = w.slice(axis, None, None, -1)
    return Conv((1,) * len(kernel), (0,) * len(op.pads), op.dilations, op.groups)(x, w, *bias)


def _resize(op: Resize, x: Value) -> Value:
    """Resize one axis at a time: with gathers, or in cubic mode with a product by the matrix of weights."""
    for axis in range(2, x.rank):
        if op.mode == "cubic":
            x = multiply_along(x, axis, op.weights(x, axis).transpose())
            continue
        places = op.places(x, axis)
        below, above = (Gather(axis)(x, rounding(places).astype(i64)) for rounding in (Floor(), Ceil()))
        share = (places - Floor()(places)).along(axis, x.rank)
        x = below if op.mode == "nearest" else below * (1 - share) + above * share
    return x


def _softplus(op: Softplus, x: Value) -> Value:
    """Compute softplus as `relu(x) + log(1 + exp(-|x|))`.

    A last term corrects for the rounding of `1 + exp(-|x|)`, which would lose all digits of a tiny result.
    """
    small = Exp()(-abs(x))
    total = small + 1
    return Relu()(x) + Log()(total) + (small - (total - 1)) / total


def _log_softmax(op: LogSoftmax, x: Value) -> Value:
    """Expand a log-softmax, since onnxruntime's float64 kernel gives finite numbers for a row with a NaN."""
    shifted = x - x.reduce("reduce_max", op.axis, keepdims=True)
    return shifted - Log()(Exp()(shifted).sum(op.axis, keepdims=True))


FORMS: Mapping[type[Op], Callable[..., Emitted]] = {
    Elu: lambda op, x: Where()(x > 0, x, (Exp()(x) - 1) * op.alpha),
    HardSigmoid: lambda op, x: Clip(0.0, 1.0)(x * op.alpha + op.beta),
    LeakyRelu: lambda op, x: Where()(x > 0, x, x * op.negative_slope),
    PRelu: lambda op, x, slope: Where()(x > 0, x, x * slope),
    Gelu: Gelu.expand,
    Softplus: _softplus,
    LogSoftmax: _log_softmax,
    Erf: _erf,
    AvgPool: _avg_pool,
    Conv: _conv,
    ConvTranspose: _conv_transpose,
    ConvWeightGrad: _conv_weight_grad,
    Resize: _resize,
    Recurrent: Recurrent.as_scans,
}


def with_doubles(lowerings: Lowerings) -> Lowerings:
    """Return the lowerings, extended so that an op in `FORMS` takes that form when its first operand is float64."""

    def lower(kind: type[Op], op: Op, *operands: Value) -> Emitted:
        if operands[0].dtype is f64:
            return FORMS[kind](op, *operands)
        return lowerings[kind](op, *operands) if kind in lowerings else None

    return {**lowerings, **{kind: functools.partial(lower, kind) for kind in FORMS}}
