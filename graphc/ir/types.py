"""Defines element types and tensor types, with helpers for axes and broadcasting."""

from __future__ import annotations

import builtins
import enum
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from graphc import limits
from graphc.ir.dims import Dim, Shape, Sizes, as_dim, as_multiple, bind_dim, product, static, terms_of
from graphc.support.errors import GraphcError, require

Array = NDArray[Any]
Ints = tuple[int, ...]


class DType(enum.Enum):
    """A DType is an element type. Index it to make a tensor type: `f32["N", 4]`, or `f32[()]` for a scalar."""

    f16 = "float16"
    bf16 = "bfloat16"
    f32 = "float32"
    f64 = "float64"
    i8 = "int8"
    i16 = "int16"
    i32 = "int32"
    i64 = "int64"
    u8 = "uint8"
    u16 = "uint16"
    u32 = "uint32"
    u64 = "uint64"
    bool = "bool"

    __hash__ = object.__hash__  # an enum's own is Python code, and every type inference looks up its operands' types
    __iter__ = None  # else Python would loop through `__getitem__` for ever

    def __getitem__(self, shape: Any) -> TensorType:
        dims = shape if isinstance(shape, tuple | list) else (shape,)
        return TensorType(self, tuple(as_dim(dim) for dim in dims))

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16 if self.name == "bf16" else self.value)
        return dtype

    @cached_property
    def is_float(self) -> builtins.bool:
        return "float" in self.value

    @cached_property
    def is_integer(self) -> builtins.bool:
        return "int" in self.value

    @cached_property
    def accumulator(self) -> DType:
        """Return the type in which sums and products of this type are added up, to be rounded or wrapped once."""
        if self is DType.bool or self.numpy.itemsize >= 4:
            return self
        return DType.f32 if self.is_float else DType.i32

    def holds(self, number: object) -> builtins.bool:
        """Say whether `number` is a Python int or float that this float type holds exactly."""
        with np.errstate(over="ignore"):
            return isinstance(number, int | float) and float(np.array(float(number)).astype(self.numpy)) == number

    @staticmethod
    def of(array: Array) -> DType:
        """Return the array's own element type. Raise a GraphcError if the array does not hold real numbers or bools."""
        if array.dtype.name in _BY_NUMPY_NAME:
            return _BY_NUMPY_NAME[array.dtype.name]
        require(array.dtype.kind == "f", f"expected numbers, got an array of {array.dtype}")
        return DType.f64  # for a long double

    @staticmethod
    def default_for(array: Array) -> DType:
        """Return the element type that a model gets for this array where it names no type.

        That is f32 for any floats, and i64 for any integers but i32. Arrays of i32 and bool keep their type.
        """
        own = DType.of(array)
        if own.is_float:
            return DType.f32
        return own if own in (DType.i32, DType.bool) else DType.i64


_BY_NUMPY_NAME = {dtype.value: dtype for dtype in DType}
f16, bf16, f32, f64 = DType.f16, DType.bf16, DType.f32, DType.f64
i8, i16, i32, i64 = DType.i8, DType.i16, DType.i32, DType.i64
u8, u16, u32, u64 = DType.u8, DType.u16, DType.u32, DType.u64
boolean = DType.bool


@dataclass(frozen=True, repr=False)
class TensorType:
    """A tensor type is an element type and a shape, whose dimensions may be open."""

    dtype: DType
    shape: Shape

    def __repr__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    @cached_property
    def _text(self) -> str:
        """Return the type as text. It is cached, since even checks that pass format their messages."""
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def size(self) -> Dim:
        return product(self.shape)

    @cached_property
    def is_static(self) -> bool:
        return all(isinstance(dim, int) for dim in self.shape)

    @cached_property
    def nbytes(self) -> int:
        return math.prod(static(self.shape, "planning memory")) * self.dtype.numpy.itemsize

    def with_shape(self, shape: Iterable[Dim]) -> TensorType:
        return TensorType(self.dtype, tuple(shape))

    def with_dim(self, axis: int, dim: Dim) -> TensorType:
        """Return the type with `dim` as the size of `axis`, which must be counted from the front."""
        return self.with_shape((*self.shape[:axis], dim, *self.shape[axis + 1 :]))

    def bind(self, sizes: Sizes) -> TensorType:
        return TensorType(self.dtype, tuple(bind_dim(dim, sizes) for dim in self.shape))

    def within_limits(self) -> TensorType:
        """Return this type, or raise a GraphcError if it has more axes or elements than `graphc.limits` allows."""
        limits.check(self.rank, limits.RANK, "axes in a tensor")
        # An empty tensor can still have an axis that no library takes.
        coefficients = (max(1, *map(abs, terms_of(dim).values())) for dim in self.shape)
        if math.prod(coefficients) > limits.TENSOR_ELEMENTS:
            raise GraphcError(f"{self} has too many elements: the limit is {limits.TENSOR_ELEMENTS:,}")
        return self

    @staticmethod
    def of(array: Array) -> TensorType:
        return TensorType(DType.of(array), array.shape)


@dataclass(frozen=True, repr=False)
class ForeignType(TensorType):
    """Stands for an ONNX type that graphc lacks: strings, a sequence, a map, 8-bit floats, or a tensor of unknown rank.

    Only opaque nodes read such a value. To everything else it is an empty tensor, which takes no room in a plan.
    """

    dtype: DType = u8
    shape: Shape = (0,)
    text: str = ""  # in ONNX's syntax, such as `seq(float[?])`; empty if nothing is known

    def __repr__(self) -> str:
        return f'foreign("{self.text}")'

    def bind(self, sizes: Sizes) -> TensorType:
        return self


class SizeSource(NamedTuple):
    """Names an input's axis that tells a named dimension's size: the axis is `multiple` times that long."""

    input: str
    axis: int
    multiple: int


def size_sources(inputs: Mapping[str, TensorType]) -> dict[str, SizeSource]:
    """Map each named dimension to the first axis of an input that tells its size.

    An axis does so if its size is the name, or a positive multiple of it. A name with no such axis is left out.
    """
    sources: dict[str, SizeSource] = {}
    for key, type in inputs.items():
        for axis, dim in enumerate(type.shape):
            if found := as_multiple(dim):
                sources.setdefault(found[0], SizeSource(key, axis, found[1]))
    return sources


def broadcast_shapes(verb: str, *types: TensorType) -> Shape:
    """Return the shape that the types broadcast to, by NumPy's rules.

    If they do not broadcast, raise a GraphcError that starts with "cannot <verb>" and names the axis. Open sizes must
    be equal as written, and are never taken to be 1.
    """
    rank = max(t.rank for t in types)
    result: list[Dim] = [1] * rank
    for t in types:
        for axis, dim in enumerate(t.shape, rank - t.rank):
            if result[axis] == 1:
                result[axis] = dim
            elif dim not in (1, result[axis]):
                operands = " and ".join(map(str, types))
                raise GraphcError(f"cannot {verb} {operands}: axis {axis} is {result[axis]} and {dim}")
    return tuple(result)


Axes = list[tuple[int, int]]  # operand numbers, each with one of that operand's axes


def meeting_axes(*types: TensorType, skip: int = 0) -> list[Axes]:
    """Return the groups of operand axes that line up in a broadcast, from the last axis to the first.

    The last `skip` axes have no group, and an axis of size 1 is in none, since it is stretched.
    """
    return [
        [(index, x.rank - back) for index, x in enumerate(types) if back <= x.rank and x.shape[-back] != 1]
        for back in range(skip + 1, max(x.rank for x in types) + 1)
    ]


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise GraphcError(f"axis {axis} is out of range for a tensor of rank {rank}")
    return int(axis) % rank


def normalize_axes(axes: int | Iterable[int] | None, rank: int) -> tuple[int, ...]:
    """Return the axes sorted and counted from the front. None means all axes, and a repeated axis is an error."""
    given = range(rank) if axes is None else list(axes) if isinstance(axes, Iterable) else [axes]
    result = sorted(normalize_axis(axis, rank) for axis in given)
    if len(set(result)) != len(result):
        raise GraphcError(f"axes {list(given)} name one axis twice")
    return tuple(result)


def convert(array: Array, dtype: DType) -> Array:
    """Return the array in `dtype`. Raise a GraphcError if that would change a value by more than rounding.

    Floats are never converted to integers or bools, even if they are whole. An array of that type is not copied.
    """
    if array.dtype == dtype.numpy:
        return array
    if DType.of(array).is_float and not dtype.is_float:
        raise GraphcError(f"expected {dtype.value}, got {array.dtype}")
    with np.errstate(over="ignore"):
        result = array.astype(dtype.numpy)
    if np.any(np.isinf(result) & np.isfinite(array)) if dtype.is_float else np.any(result != array):
        raise GraphcError(f"its {array.dtype} values do not fit {dtype.value}")
    return result
