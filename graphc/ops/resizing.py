"""Defines the ops that resize the spatial axes of `[N, C, *spatial]` by interpolation."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from graphc import limits
from graphc.ir import (
    Array,
    Dim,
    Examples,
    Gradients,
    Guard,
    Kernel,
    Op,
    Samples,
    Shape,
    SizeInput,
    Split,
    TensorType,
    Value,
    f32,
    i64,
    product,
    register,
    static,
)
from graphc.ops.activations import Relu
from graphc.ops.elementwise import FLOATS, Floor, Minimum, check_dtype
from graphc.ops.indexing import Gather, scatter_rows
from graphc.ops.shapes import Iota
from graphc.support.errors import require

Transform = Literal["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def source_places(transform: Transform, length: int, count: int, scale: float) -> Array:
    """Return the input coordinate of each of the `count` results, for an axis of `length` elements.

    `scale` is the number of results for each input element, which "align_corners" ignores. The coordinates may lie
    outside the axis. They are computed in float32, so that ties fall where onnxruntime's do.
    """
    out, factor = np.arange(count, dtype=np.float32), np.float32(scale)
    if transform == "asymmetric":
        return out / factor
    if transform == "align_corners":
        return out * (length - 1) / max(count - 1, 1)
    return out if transform == "pytorch_half_pixel" and count == 1 else (out + 0.5) / factor - 0.5


def nearest(places: Array, rounding: Rounding) -> Array:
    """Round the coordinates to whole numbers, by one of ONNX's nearest modes."""
    shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(rounding, 0)
    return np.asarray((np.ceil if rounding in ("round_prefer_floor", "ceil") else np.floor)(places + shift))


def cubic(distances: Array, slope: float) -> Array:
    """Return Keys' cubic convolution kernel at these distances. `slope` is its slope at a distance of 1."""
    d = np.abs(distances)
    near, far = ((slope + 2) * d - (slope + 3)) * d * d + 1, slope * (((d - 5) * d + 8) * d - 4)
    return np.where(d <= 1, near, np.where(d < 2, far, 0))


@register
class Resize(Op):
    """Resizes the spatial axes to `sizes`, as ONNX's Resize does.

    If `scales` is given, the coordinates follow the scales, and not the ratio of the sizes.
    """

    name = "resize"
    sizes: Shape
    mode: Literal["nearest", "linear", "cubic"] = "linear"
    transform: Transform = "half_pixel"
    rounding: Rounding = "round_prefer_floor"
    scales: tuple[float, ...] = ()
    cubic_slope: float = -0.75

    def infer(self, x: TensorType) -> TensorType:
        check_dtype(self.name, FLOATS, x)
        fits = 1 <= len(self.sizes) == x.rank - 2 <= 3 and len(self.scales) in (0, len(self.sizes))
        fits = fits and (self.mode != "cubic" or x.rank <= 4)
        require(fits and all(scale > 0 for scale in self.scales), f"cannot resize {x} to {list(self.sizes)}")
        return x.with_shape(x.shape[:2] + self.sizes)

    def guards(self, x: TensorType) -> Iterator[Guard]:
        for size in x.shape[2:] + self.sizes:
            yield Guard(1, "<=", size, f"cannot resize {x} to {list(self.sizes)}")

    def evaluate(self, x: Array) -> Any:
        for axis, count in enumerate(static(self.sizes), 2):
            length = x.shape[axis]
            places = source_places(
                self.transform, length, count, self.scales[axis - 2] if self.scales else count / length
            )
            if self.mode == "cubic":
                taps = np.floor(places)[:, None] + np.arange(-1, 3)
                weights = cubic(taps - places[:, None].astype(float), self.cubic_slope)
                rows = np.take(np.moveaxis(x, axis, -1), np.clip(taps, 0, length - 1).astype(int), -1)
                x = np.moveaxis((rows * weights).sum(-1), -1, axis)
                continue
            places = np.clip(nearest(places, self.rounding) if self.mode == "nearest" else places, 0, length - 1)
            below, above = (np.take(x, at.astype(int), axis) for at in (np.floor(places), np.ceil(places)))
            share = (places % 1).reshape(-1, *(1,) * (x.ndim - 1 - axis))
            x = below if self.mode == "nearest" else below * (1 - share) + above * share
        return x

    def places(self, x: Value, axis: int) -> Value:
        """Emit the input coordinate that each result on this axis is taken from.

        `axis` is an axis of `x`, so the first spatial one is 2. The coordinates are computed by resizing 0, 1, 2, ...,
        so that ties and edges are treated as the op itself treats them.
        """
        length, count = x.shape[axis], self.sizes[axis - 2]
        steps = x.emitter.emit(Iota(length)).astype(f32).reshape(1, 1, length)
        along = dataclasses.replace(self, sizes=(count,), scales=self.scales[axis - 2 : axis - 1])
        return along(steps).reshape(count).astype(x.dtype)

    def weights(self, x: Value, axis: int) -> Value:
        """Emit the interpolation weights `[results, inputs]` of one axis, by resizing the identity matrix.

        `axis` is an axis of `x`, so the first spatial one is 2.
        """
        length = x.shape[axis]
        steps = x.emitter.emit(Iota(length))
        identity = (steps[:, None] == steps).astype(f32).reshape(1, length, length)
        along = dataclasses.replace(
            self, sizes=self.sizes[axis - 2 : axis - 1], scales=self.scales[axis - 2 : axis - 1]
        )
        return along(identity)[0].transpose().astype(x.dtype)

    def gradient(self, y: Value, dy: Value, x: Value) -> Gradients:
        if x.rank > 3 and self.mode != "cubic":
            return [ResizeGrad(x.shape[2:])(dy, *(self.places(x, axis) for axis in range(2, x.rank)))]
        for axis in range(2, x.rank):
            length, count = x.shape[axis], self.sizes[axis - 2]
            if length == count and self.scales[axis - 2 : axis - 1] in ((), (1,)):
                continue
            if self.mode == "cubic":
                dy = multiply_along(dy, axis, self.weights(x, axis))
            else:
                dy = _scatter_back(dy, self.places(x, axis), length)
        return [dy]

    def splits(self, result: TensorType, x: TensorType) -> Iterator[Split]:
        return (Split((axis,), axis) for axis in (0, 1))

    def kernel(self, x: TensorType) -> Kernel:
        attributes: dict[str, Any] = {
            "mode": self.mode,
            "coordinate_transformation_mode": self.transform,
            "nearest_mode": self.rounding,
        }
        if self.mode == "cubic":
            attributes["cubic_coeff_a"] = self.cubic_slope
        if self.scales:
            return Kernel("Resize", attributes, [0, None, np.array([1, 1, *self.scales], np.float32)])
        return Kernel("Resize", attributes, [0, None, None, SizeInput(x.shape[:2] + self.sizes)])

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls((6, 8)), s.normal(2, 2, 3, 4)
        yield cls((7, 3), transform="align_corners"), s.normal(2, 2, 3, 4)
        yield cls((1, 4), transform="pytorch_half_pixel"), s.normal(1, 2, 3, 4)
        yield cls((4, 7), "nearest", "asymmetric", "floor", (1.5, 1.5)), s.normal(2, 1, 3, 5)
        yield cls((2, 5, 3), "nearest"), s.normal(1, 2, 4, 2, 3)
        yield cls((5, 6), "cubic"), s.normal(1, 2, 4, 3)
        yield cls((7,), scales=(1.5,)), s.normal(2, 3, 5)


@register
class ResizeGrad(Op):
    """Computes the transpose of linear interpolation, which is the gradient of a resized image or volume of `sizes`.

    `places` holds a vector for each spatial axis: the input coordinate that each element of `dy` was taken from.
    """

    name, operands = "resize_grad", ("dy", "places*")
    accumulates = True
    sizes: Shape

    def infer(self, dy: TensorType, *places: TensorType) -> TensorType:
        check_dtype(self.name, FLOATS, dy, *places)
        fits = [at.shape for at in places] == [(size,) for size in dy.shape[2:]]
        require(fits and 2 <= len(self.sizes) == len(places) <= 3, f"{list(places)} are not the places of {dy}")
        return dy.with_shape(dy.shape[:2] + self.sizes)

    def evaluate(self, dy: Array, *places: Array) -> Any:
        for at, size in zip(places, static(self.sizes), strict=True):
            dy = np.moveaxis(dy, 2, -1) @ np.maximum(0, 1 - abs(at[:, None] - np.arange(size)))
        return dy

    def gradient(self, dx: Value, ddx: Value, dy: Value, *places: Value) -> Gradients:
        """Emit the gradient of `dy`. The places follow from sizes alone, so they get no gradient."""
        for axis, (at, size) in enumerate(zip(places, self.sizes, strict=True), 2):
            ddx = multiply_along(ddx, axis, linear_weights(at, size).transpose())
        return [ddx, *(None for _ in places)]

    def expand(self, dy: Value, *places: Value) -> Value:
        """Emit a matrix product for each axis, which on an image's short axes is far quicker than scattering."""
        for axis, (at, size) in enumerate(zip(places, self.sizes, strict=True), 2):
            dy = multiply_along(dy, axis, linear_weights(at, size))
        return dy

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls((2, 3)), s.normal(2, 3, 3, 4), np.linspace(0, 1, 3, dtype="f"), np.linspace(0, 2, 4, dtype="f")


def linear_weights(places: Value, length: Dim) -> Value:
    """Emit the matrix `[places, length]` of each element's weight in a linear interpolation at each place."""
    return Relu()(1 - abs(places.reshape(*places.shape, 1) - places.emitter.emit(Iota(length)).astype(places.dtype)))


def multiply_along(x: Value, axis: int, matrix: Value) -> Value:
    """Emit the product of each vector of `x` along `axis` with the matrix, which is `[old size, new size]`."""
    if axis == x.rank - 1:
        return x @ matrix
    rows = x.reshape(*x.shape[: axis + 1], product(x.shape[axis + 1 :]))
    return (matrix.transpose() @ rows).reshape(x.type.with_dim(axis, matrix.shape[1]).shape)


def _scatter_back(dy: Value, places: Value, length: Dim) -> Value:
    """Emit the gradient of a 1-D linear interpolation, by adding each `dy` to the two neighbours of its place.

    `dy` is `[N, C, count]`, and `places` holds its `count` coordinates in an input of `length` elements. A signal can
    be so long that a matrix of weights would not fit in memory.
    """
    below, result = Floor()(places), dy.type.with_dim(2, length)
    share, first = places - below, below.astype(i64)
    second = Minimum()(first + 1, length - 1)
    return scatter_rows(result, 2, first, dy * (1 - share)) + scatter_rows(result, 2, second, dy * share)


@register
class ResizeAxis(Op):
    """Resizes one axis to `count` elements by PyTorch's rule for the nearest neighbour.

    PyTorch multiplies where ONNX divides, so in float32 their ties differ.
    """

    name, moves = "resize_axis", slice(1)
    axis: int
    count: Dim
    scale: float = 0.0  # if not given, the ratio of the sizes

    def infer(self, x: TensorType) -> TensorType:
        require(0 <= self.axis < x.rank and self.scale >= 0, f"cannot resize axis {self.axis} of {x}")
        return x.with_dim(self.axis, self.count)

    def guards(self, x: TensorType) -> Iterator[Guard]:
        for size in x.shape[self.axis], self.count:
            yield Guard(1, "<=", size, f"cannot resize axis {self.axis} of {x} to {self.count}")

    def _table(self, length: int) -> Any:
        """Compute in NumPy the input index of each result, for an axis of `length` elements."""
        limits.check_table(int(self.count))
        step = np.float32(1 / self.scale if self.scale else length / int(self.count))
        return np.minimum((np.arange(int(self.count), dtype=np.float32) * step).astype(np.int64), length - 1)

    def _indices(self, x: Value) -> Value:
        """Emit the input index of each result: a constant table, or arithmetic if a size is open."""
        length, emitter = x.shape[self.axis], x.emitter
        if isinstance(length, int) and isinstance(self.count, int):
            return emitter.constant(self._table(length))
        step = 1 / self.scale if self.scale else emitter.lift(length, f32) / self.count
        return Minimum()((emitter.emit(Iota(self.count)).astype(f32) * step).astype(i64), length - 1)

    def evaluate(self, x: Array) -> Any:
        return np.take(x, self._table(x.shape[self.axis]), self.axis)

    def gradient(self, y: Value, dy: Value, x: Value) -> Gradients:
        indices = dataclasses.replace(self, axis=0)(x.emitter.emit(Iota(x.shape[self.axis])))
        return [scatter_rows(x.type, self.axis, indices, dy)]

    def splits(self, result: TensorType, x: TensorType) -> Iterator[Split]:
        return (Split((axis,), axis) for axis in range(x.rank) if axis != self.axis)

    def expand(self, x: Value) -> Value:
        return Gather(self.axis)(x, self._indices(x))

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(2, 7), s.normal(2, 2, 3)
        yield cls(1, 2, 0.5), s.normal(2, 5, 2)
