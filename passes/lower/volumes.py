"""Writes windows and resizings of volumes `[N, D, H, W, C]` with the ops for images, for `channels-last` on the CPU.

A convolution takes the planes of each window as channels. Pooling and resizing take the depth by itself. A signal or an
image is a volume too, with its first axis as the depth, where that axis's window is too long for the templates.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Literal, NamedTuple

from graphc.ir import Dim, Shape, Value, ceil_div, f32, static
from graphc.ir.types import Ints
from graphc.ops.convolution import Conv, ConvTranspose, ConvWeightGrad
from graphc.ops.indexing import Gather
from graphc.ops.pooling import AvgPool, MaxPool, MaxPoolGrad, Pool
from graphc.ops.shapes import Concat, Iota, narrow
from graphc.ops.windows import Windowed
from graphc.targets.cpu.axes import Axis
from graphc.targets.fusion.channels_last import (
    ConvLast,
    PoolLast,
    ResampleLast,
    UnpoolLast,
    WeightGradLast,
    fits_a_template,
)
from graphc.targets.fusion.planes import StackPlanes

MOST_SUMMED_TAPS = 32  # on the depth of a convolution with groups, where each is a kernel
FEWEST_RESAMPLED_CHANNELS = 8  # the template computes whole panels, so fewer are quicker with their channels first


class Window(NamedTuple):
    """A window holds the first four attributes of an op for images, each for two axes."""

    strides: Ints
    pads: Ints
    dilations: Ints
    kernel: Ints

    @staticmethod
    def of(op: Windowed, kernel: Ints, axes: Sequence[int | None]) -> Window:
        """Return the window of two of the op's axes. None stands for an axis that it leaves alone."""

        def picked(values: Shape, otherwise: int) -> Ints:
            return tuple(otherwise if axis is None else int(values[axis]) for axis in axes)

        pads = picked(op.before, 0) + picked(op.after, 0)
        return Window(picked(op.strides, 1), pads, picked(op.dilations, 1), picked(kernel, 1))

    @property
    def fits(self) -> bool:
        return fits_a_template(Windowed(*self[:3]), self.kernel)

    @property
    def changes_nothing(self) -> bool:
        return self.strides == self.kernel == (1, 1) and not any(self.pads)


def as_volume(x: Value) -> Value:
    """Add axes of one element behind the depth, to a signal or an image with its channels last."""
    return x.reshape(*x.shape[:2], *(1,) * (5 - x.rank), *x.shape[2:])


def _images(x: Value) -> Value:
    """Return a batch of volumes as a batch of images, one for each plane."""
    return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])


def _columns(x: Value) -> Value:
    """Return each volume as one image whose rows are its planes."""
    return x.reshape(*x.shape[:2], x.shape[2] * x.shape[3], x.shape[4])


def _split(op: Conv | ConvTranspose | ConvWeightGrad, kernel: Ints) -> tuple[Axis, Window] | None:
    """Return the window along the depth and that within a plane, or None if the templates cannot take them."""
    depth = Axis(kernel[0], op.strides[0], int(op.pads[0]), op.dilations[0])
    plane = Window.of(op, kernel, [None, None, *range(1, len(kernel))][-2:])
    kernels = max(depth.kernel, depth.stride if isinstance(op, ConvTranspose) else 0)
    return (depth, plane) if plane.fits and (op.groups == 1 or kernels <= MOST_SUMMED_TAPS) else None


def _stacks(x: Value, stack: StackPlanes, groups: int) -> list[Value]:
    """Return the images that a convolution reads: one with all taps, or with groups one for each tap."""
    if stack == StackPlanes(x.shape[1], 1, 0, 1, stack.apart):
        return [_images(x)]
    if groups == 1:
        return [stack(x)]
    firsts = (stack.first + tap * stack.apart for tap in range(stack.taps))
    return [_stacks(x, StackPlanes(stack.count, 1, first, stack.stride), 1)[0] for first in firsts]


def _summed(op: ConvLast, images: list[Value], filters: list[Value]) -> Value:
    return functools.reduce(operator.add, map(op, images, filters))


def convolved(op: Conv, x: Value, w: Value, depth: Dim) -> Value | None:
    """Return the convolution of the volumes `x`, or None if no template takes its window.

    The result has `depth` planes and its channels last, while the filter `w` is `[filters, channels, *kernel]`.
    """
    if not (split := _split(op, static(w.shape[2:]))):
        return None
    axis, plane = split
    images = _stacks(x, StackPlanes(depth, axis.kernel, -axis.pad, axis.stride, axis.dilation), op.groups)
    by_tap = w.reshape(*w.shape[:3], -1).swap_axes(1, 2).reshape(w.shape[0], len(images), -1, *plane.kernel)
    y = _summed(ConvLast(*plane, op.groups, (), op.is_gradient), images, [by_tap[:, i] for i in range(len(images))])
    return y.reshape(x.shape[0], depth, *y.shape[1:])


def filter_gradient(op: ConvWeightGrad, x: Value, dy: Value) -> Value | None:
    """Return the gradient of a convolution's filter from the volumes `x` and `dy`, or None if no template fits."""
    if not (split := _split(op, op.kernel_shape)):
        return None
    (axis, plane), filters = split, dy.shape[4]
    images = _stacks(x, StackPlanes(dy.shape[1], axis.kernel, -axis.pad, axis.stride, axis.dilation), op.groups)
    parts = [WeightGradLast(*plane, op.groups)(image, _images(dy)) for image in images]
    by_tap = (Concat(1)(*parts) if parts[1:] else parts[0]).reshape(filters, axis.kernel, x.shape[4] // op.groups, -1)
    return by_tap.swap_axes(1, 2).reshape(filters, -1, *op.kernel_shape)


def transposed(op: ConvTranspose, x: Value, w: Value, shape: Shape) -> Value | None:
    """Return the transposed convolution of the volumes `x`, in this shape, or None if no template takes its window.

    `shape` is `[N, D, H, W, C]`, while the filter `w` has the op's own layout. Each phase of the depth is a convolution
    of images, and neighbouring phases that read the same planes share one.
    """
    if not (split := _split(op, static(w.shape[2:]))):
        return None
    (axis, plane), (batch, depth, height, width, filters) = split, shape
    conv = ConvLast(*plane, op.groups, (0, 0, *op.output_padding[1:])[-2:], op.is_gradient)
    count, parts = ceil_div(depth, axis.stride), []
    runs = itertools.groupby(axis.phases(transposed=True), lambda phase: (len(phase.taps), phase.first, phase.apart))
    for (taps, first, apart), run in runs:
        alike = [phase.taps for phase in run]
        for phases in [alike] if op.groups == 1 else [[each] for each in alike]:
            if not taps:
                parts.append(x.emitter.full(f32[batch, count, len(phases), height, width, filters], 0))
                continue
            images = _stacks(x, StackPlanes(count, taps, first, 1, apart), op.groups)
            chosen = Gather(2)(w.reshape(*w.shape[:3], -1), w.emitter.constant(phases))
            by_tap = chosen.transpose(3, 0, 2, 1, 4).reshape(len(images), -1, len(phases) * w.shape[1], *plane.kernel)
            y = _summed(conv, images, [by_tap[i] for i in range(len(images))])
            parts.append(y.reshape(batch, count, height, width, len(phases), filters).transpose(0, 1, 4, 2, 3, 5))
    joined = Concat(2)(*parts) if parts[1:] else parts[0]
    return narrow(joined.reshape(batch, count * axis.stride, height, width, filters), 1, 0, depth)


def pooled(op: Pool, x: Value, dy: Value | None = None) -> Value | None:
    """Return each window's maximum or its sum, or with `dy` the gradient of the maximum. None if no template fits.

    The planes are pooled before the depth, so a tie goes to the first element of the window, as in one pass.
    """
    plane, depth = (Window.of(op, op.kernel_shape, axes) for axes in ((1, 2), (0, None)))
    if not plane.fits or not depth.fits or not isinstance(op, MaxPool | AvgPool | MaxPoolGrad):
        return None
    mode: Literal["sum", "max"] = "sum" if isinstance(op, AvgPool) else "max"
    images = _images(x) if plane.changes_nothing else PoolLast(*plane, mode)(_images(x))
    columns = _columns(images.reshape(*x.shape[:2], *images.shape[1:]))
    if dy is None:
        y = columns if depth.changes_nothing else PoolLast(*depth, mode)(columns)
        return y.reshape(*y.shape[:2], *images.shape[1:])
    unread, dy = op.unread(x.shape[1:4], op.kernel_shape), _columns(dy)
    if not depth.changes_nothing:
        dy = UnpoolLast(*depth, (unread[0], 0))(dy, PoolLast(*depth, "winner")(columns))
    if not plane.changes_nothing:
        dy = UnpoolLast(*plane, unread[1:])(dy.reshape(images.shape), PoolLast(*plane, "winner")(_images(x)))
    return dy.reshape(x.shape)


def resampled(x: Value, places: Sequence[Value], sizes: Shape = ()) -> Value:
    """Return the volumes `x` interpolated linearly at `places`: a vector of coordinates for each of D, H and W.

    With `sizes`, apply the transpose of that interpolation, which gives its gradient for volumes of those sizes.
    """

    def along_depth(x: Value) -> Value:
        image = _columns(x)
        unmoved = x.emitter.emit(Iota(image.shape[2])).astype(f32)
        y = ResampleLast((sizes[0], image.shape[2]) if sizes else ())(image, places[0], unmoved)
        return y.reshape(*y.shape[:2], *x.shape[2:])

    def within_planes(x: Value) -> Value:
        y = ResampleLast(sizes[1:])(_images(x), *places[1:])
        return y.reshape(*x.shape[:2], *y.shape[1:])

    # Most resizings enlarge, and the value in between is then the smaller in this order.
    return along_depth(within_planes(x)) if sizes else within_planes(along_depth(x))
