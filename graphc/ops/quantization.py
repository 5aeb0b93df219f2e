"""Defines the ops that convert between floats and quantized tensors.

An integer `q` of a quantized tensor stands for `(q - zero_point) * scale`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from graphc.ir import (
    Array,
    DType,
    Examples,
    Graph,
    Node,
    Op,
    Samples,
    Shape,
    Split,
    TensorType,
    Value,
    Variable,
    Weight,
    ceil_div,
    f32,
    i8,
    register,
    u8,
)
from graphc.ir.types import broadcast_shapes
from graphc.ops.elementwise import Cast, Floor, Where
from graphc.ops.shapes import Concat, Reshape, Slice
from graphc.support.errors import require

BYTES = (i8, u8)
UNSIGNED_ZERO = 128  # added to a signed byte and to its zero point, it gives unsigned ones of the same value
TENSOR_OPSET, AXIS_OPSET, BLOCK_OPSET = 10, 13, 21  # the first opsets with a scale per tensor, axis and block


class StandardForm(NamedTuple):
    """Describes ONNX's `QuantizeLinear` or `DequantizeLinear` for one op."""

    attributes: dict[str, Any]
    shape: Shape  # of the scale and the zero point
    since: int  # the first opset that has it


def limits_of(dtype: DType) -> tuple[int, int]:
    """Return the least and the greatest integer of this type."""
    limits = np.iinfo(dtype.numpy)
    return int(limits.min), int(limits.max)


@dataclass(frozen=True, kw_only=True)
class Scaling(Op):
    """This is the base class of `Quantize` and `Dequantize`, which take a tensor, a scale and maybe a zero point.

    The scale is one number, or has the tensor's rank and broadcasts to it. The zero point is one number, or has the
    scale's shape. With `block`, each run of that many elements along `axis` shares one scale. The last run may be
    shorter.
    """

    operands, differentiable = ("x", "scale", "zero_point?"), False
    axis: int = 0
    block: int = 0

    def check(self, x: TensorType, integers: DType, scale: TensorType, zero_point: TensorType | None) -> None:
        require(scale.dtype is f32, f"a scale must be f32, not {scale}")
        wanted = integers[scale.shape]
        require(zero_point in (None, integers[()], wanted), f"the zero point must be {wanted}, not {zero_point}")
        has_axis = self.block >= 0 and 0 <= self.axis < max(1, x.rank) and (scale.rank or not self.block)
        require(has_axis and scale.rank in (0, x.rank), f"the scale {scale} does not fit {x}")
        counts = x.with_dim(self.axis, ceil_div(x.shape[self.axis], self.block)).shape if self.block else x.shape
        fits = all(size in (1, count) for size, count in zip(scale.shape, counts, strict=False))
        require(fits, f"the scale {scale} does not fit {x}")

    def _for_each_element(self, parameter: Array, x: Array) -> Array:
        """Return a scale or a zero point in a shape that broadcasts to `x`, by repeating each block's value."""
        if not self.block or not parameter.ndim or parameter.shape[self.axis] == 1:
            return parameter
        return parameter.take(np.arange(x.shape[self.axis]) // self.block, self.axis)

    def _broadcasting(self, x: Value, *parameters: Value) -> list[Value]:
        """Return `x`, the scale and any zero point in shapes that broadcast together. `x` keeps its elements' order."""
        axis = self.axis
        if not self.block or parameters[0].shape[axis] == 1:
            return [x, *parameters]

        def with_axis_as(y: Value, *sizes: Any) -> Shape:
            return (*y.shape[:axis], *sizes, *y.shape[axis + 1 :])

        size, count = x.shape[axis], parameters[0].shape[axis]
        has_whole_blocks = count * self.block == size

        def spread(y: Value) -> Value:
            by_block = y.reshape(with_axis_as(y, count, 1))
            if has_whole_blocks:
                return by_block
            repeated = by_block.broadcast_to(with_axis_as(y, count, self.block))
            return repeated.reshape(with_axis_as(y, count * self.block)).slice(axis, 0, size)

        in_blocks = x.reshape(with_axis_as(x, count, self.block)) if has_whole_blocks else x
        return [in_blocks, *(spread(y) if y.rank else y for y in parameters)]

    def standard_form(self, x: TensorType, scale: TensorType, *zero_point: TensorType) -> StandardForm | None:
        """Describe the one ONNX node that computes this op for these types, or return None if there is no such node."""
        varying = [axis for axis, size in enumerate(scale.shape) if size != 1]
        shared = [axis for axis, size in enumerate(scale.shape) if size != x.shape[axis]]
        if any(y.shape != scale.shape for y in zero_point):
            return None
        if not varying:
            return StandardForm({}, (), TENSOR_OPSET)
        if len(varying) == 1 and not (self.block and self.axis in varying):
            return StandardForm({"axis": varying[0]}, (scale.size,), AXIS_OPSET)
        if len(shared) != 1 or not isinstance(size := x.shape[shared[0]], int):
            return None
        block = self.block if self.block and self.axis in shared and self.axis in varying else size
        return StandardForm({"axis": shared[0], "block_size": block}, scale.shape, BLOCK_OPSET)


@register
class Quantize(Scaling):
    """Divides floats by their scale, rounds them, adds the zero point, and clamps the result to its type."""

    name, stepwise = "quantize", True
    dtype: DType

    def infer(self, x: TensorType, scale: TensorType, zero_point: TensorType | None = None) -> TensorType:
        require(x.dtype is f32 and self.dtype in BYTES, f"{self.name} makes i8 or u8 of f32, not {self.dtype} of {x}")
        self.check(x, self.dtype, scale, zero_point)
        return self.dtype[x.shape]

    def evaluate(self, x: Array, scale: Array, zero_point: Array | None = None) -> Any:
        quotient = x.astype(np.float32) / self._for_each_element(scale, x).astype(np.float32)
        zero = np.zeros(()) if zero_point is None else self._for_each_element(zero_point, x)
        return RoundToByte(self.dtype).evaluate(quotient, zero)

    def standard_form(self, x: TensorType, scale: TensorType, *zero_point: TensorType) -> StandardForm | None:
        form = super().standard_form(x, scale, *zero_point)
        if form is None or zero_point or self.dtype is u8:
            return form
        return StandardForm(form.attributes | {"output_dtype": self.dtype}, form.shape, BLOCK_OPSET)

    def expand(self, x: Value, *parameters: Value) -> Value:
        y, scale, *zero_point = self._broadcasting(x, *parameters)
        return RoundToByte(self.dtype)(y / scale, zero_point[0].astype(f32) if zero_point else 0).reshape(x.shape)

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(u8), s.normal(2, 5) * 99, np.array(0.5, "f"), np.array(100, "u1")
        yield cls(i8), s.normal(2, 3, 4) * 99, s.positive(1, 3, 1), s.integers(-9, 9, 1, 3, 1).astype("i1")
        yield cls(i8, axis=1, block=2), s.normal(2, 6) * 99, s.positive(2, 3)
        yield cls(u8, axis=0, block=2), s.normal(5, 2) * 99, s.positive(3, 2), s.integers(0, 99, 3, 2).astype("u1")


@register
class Dequantize(Scaling):
    """Gives the floats that quantized integers stand for: `(q - zero_point) * scale`."""

    name, decompresses = "dequantize", True

    def infer(self, q: TensorType, scale: TensorType, zero_point: TensorType | None = None) -> TensorType:
        require(q.dtype in BYTES, f"{self.name} takes i8 or u8, not {q}")
        self.check(q, q.dtype, scale, zero_point)
        return f32[q.shape]

    def evaluate(self, q: Array, scale: Array, zero_point: Array | None = None) -> Any:
        centred = q if zero_point is None else q.astype(np.int16) - self._for_each_element(zero_point, q)
        return centred * self._for_each_element(scale, q)

    def expand(self, q: Value, *parameters: Value) -> Value:
        y, scale, *zero_point = self._broadcasting(q, *parameters)
        centred = y.astype(f32) - zero_point[0].astype(f32) if zero_point else y.astype(f32)
        return (centred * scale).reshape(q.shape)

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        signed, unsigned = s.integers(-128, 128, 2, 3, 6).astype("i1"), s.integers(0, 256, 5, 2).astype("u1")
        yield cls(), unsigned, np.array(0.5, "f"), np.array(100, "u1")
        yield cls(), signed, s.positive(1, 3, 1), s.integers(-9, 9, 1, 3, 1).astype("i1")
        yield cls(axis=2, block=2), signed, s.positive(2, 3, 3)
        yield cls(axis=2, block=2), signed, s.positive(2, 3, 1)
        yield cls(axis=0, block=2), unsigned, s.positive(3, 2), s.integers(0, 99, 3, 2).astype("u1")


@register
class RoundToByte(Op):
    """Rounds `x` to whole numbers, adds the whole number `zero_point`, and clamps the sum to i8 or u8.

    A half is rounded to the even neighbour, and a NaN gives the type's least integer.
    """

    name, operands, elementwise, stepwise, differentiable = "round_to_byte", ("x", "zero_point"), True, True, False
    formula = "round_to_byte({0}, {1}, {least}, {greatest})"
    dtype: DType

    @property
    def least(self) -> int:
        return limits_of(self.dtype)[0]

    @property
    def greatest(self) -> int:
        return limits_of(self.dtype)[1]

    def infer(self, x: TensorType, zero_point: TensorType) -> TensorType:
        require(x.dtype is zero_point.dtype is f32 and self.dtype in BYTES, f"{self.name} makes i8 or u8 of f32")
        return self.dtype[broadcast_shapes("add", x, zero_point)]

    def evaluate(self, x: Array, zero_point: Array) -> Any:
        return np.fmin(np.fmax(np.rint(x) + zero_point, self.least), self.greatest).astype(self.dtype.numpy)

    def expand(self, x: Value, zero_point: Value) -> Value:
        y = rounded(x) + zero_point
        y = Where()(y > self.least, y, self.least)
        return Where()(y < self.greatest, y, self.greatest).astype(self.dtype)

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(u8), s.normal(3, 5) * 99, np.array(101, "f")
        yield cls(i8), np.arange(-4, 4, 0.5, dtype="f"), np.array([[1], [126]], "f")


@register
class UnpackNibbles(Op):
    """Gives the two 4-bit integers of each byte, the low one first. They are signed if the bytes are."""

    name, differentiable, decompresses = "unpack_nibbles", False, True

    def infer(self, packed: TensorType) -> TensorType:
        require(packed.dtype in BYTES and packed.rank, f"{self.name} takes rows of i8 or u8, not {packed}")
        return packed.with_dim(packed.rank - 1, 2 * packed.shape[-1])

    def evaluate(self, packed: Array) -> Any:
        return np.stack([packed << 4 >> 4, packed >> 4], -1).reshape(*packed.shape[:-1], 2 * packed.shape[-1])

    def expand(self, packed: Value) -> Value:
        x = packed.reshape(*packed.shape, 1).astype(f32)
        high = Floor()(x / 16)
        low = x - high * 16
        low = Where()(low >= 8, low - 16, low) if packed.dtype is i8 else low
        return Cast(packed.dtype)(Concat(packed.rank)(low, high)).reshape(self.infer(packed.type).shape)

    def splits(self, result: TensorType, packed: TensorType) -> Iterator[Split]:
        return (Split((axis,), axis) for axis in range(result.rank - 1))

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(), s.integers(-128, 128, 2, 9).astype("i1")
        yield cls(), s.integers(0, 256, 20).astype("u1")


def pack_nibbles(integers: Array) -> Array:
    """Pack 4-bit integers two to a byte along the last axis, with the first of each pair in the low half.

    `integers` must be i8 or u8, which the result is too. The last axis must have an even length.
    """
    packed: Array = integers[..., ::2] & 15 | integers[..., 1::2] << 4
    return packed


def rounded(x: Value) -> Value:
    """Return the nearest whole numbers. A half goes to the even neighbour."""
    below = Floor()(x)
    is_up = (x - below > 0.5) | ((x - below == 0.5) & (Floor()(below / 2) * 2 != below))
    return below + is_up.astype(x.dtype)


def quantized_weights(graph: Graph) -> dict[str, Node]:
    """Return the `dequantize` node of each quantized matrix, filter or table, by the key of its integers."""
    found: dict[str, Node] = {}
    for node in graph.nodes:
        if isinstance(node.op, Dequantize) and node.type.rank >= 2:
            source = node.inputs[0]
            while isinstance(source.op, UnpackNibbles | Reshape | Slice):
                source = source.inputs[0]
            found |= {source.op.key: node} if isinstance(source.op, Variable | Weight) else {}
    return found
