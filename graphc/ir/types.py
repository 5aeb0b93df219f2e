"""Element types and tensor types."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from graphc import limits
from graphc.errors import GraphcError
from graphc.ir.dims import Dim, Shape, Sizes, as_dim, as_multiple, bind_dim, product, static, terms_of

Array = NDArray[Any]
Ints = tuple[int, ...]


class DType(enum.Enum):
    """An element type. Index it to make a tensor type: `f32["N", 4]`, or `f32[()]` for a scalar."""

    f32 = "float32"
    i32 = "int32"
    i64 = "int64"
    bool = "bool"

    __iter__ = None  # else Python would loop through `__getitem__` for ever

    def __getitem__(self, shape: Any) -> TensorType:
        dims = shape if isinstance(shape, tuple | list) else (shape,)
        return TensorType(self, tuple(as_dim(dim) for dim in dims))

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = np.dtype(self.value)
        return dtype

    @staticmethod
    def of(array: Array) -> DType:
        """The type that holds the array's values: floats of any width are f32."""
        if array.dtype.kind in "iu":
            return DType.i32 if array.dtype.kind == "i" and array.dtype.itemsize == 4 else DType.i64
        if array.dtype.kind == "b":
            return DType.bool
        if array.dtype.kind == "f" or array.dtype.name == "bfloat16":
            return DType.f32
        raise GraphcError(f"expected numbers, got an array of {array.dtype}")


f32, i32, i64, boolean = DType.f32, DType.i32, DType.i64, DType.bool


@dataclass(frozen=True, repr=False)
class TensorType:
    dtype: DType
    shape: Shape

    def __repr__(self) -> str:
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
        return self.with_shape((*self.shape[:axis], dim, *self.shape[axis + 1 :]))

    def bind(self, sizes: Sizes) -> TensorType:
        return self.with_shape(bind_dim(dim, sizes) for dim in self.shape)

    def within_limits(self) -> TensorType:
        limits.check(self.rank, limits.RANK, "axes in a tensor")
        # An empty tensor can still have an axis that no library takes.
        coefficients = (max(1, *map(abs, terms_of(dim).values())) for dim in self.shape)
        if math.prod(coefficients) > limits.TENSOR_ELEMENTS:
            raise GraphcError(f"{self} has too many elements: the limit is {limits.TENSOR_ELEMENTS:,}")
        return self

    @staticmethod
    def of(array: Array) -> TensorType:
        return TensorType(DType.of(array), array.shape)


class SizeSource(NamedTuple):
    """An axis of an input, whose length is `multiple` times a named dimension."""

    input: str
    axis: int
    multiple: int


def size_sources(inputs: Mapping[str, TensorType]) -> dict[str, SizeSource]:
    """For each named dimension, the first axis that tells its size."""
    sources: dict[str, SizeSource] = {}
    for key, type in inputs.items():
        for axis, dim in enumerate(type.shape):
            if found := as_multiple(dim):
                sources.setdefault(found[0], SizeSource(key, axis, found[1]))
    return sources


def broadcast_shapes(verb: str, *types: TensorType) -> Shape:
    """NumPy's broadcasting, with an error that names the axis."""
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
    """For each axis of a broadcast but the last `skip`, the operands' axes that are not stretched along it."""
    return [
        [(index, x.rank - back) for index, x in enumerate(types) if back <= x.rank and x.shape[-back] != 1]
        for back in range(skip + 1, max(x.rank for x in types) + 1)
    ]


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise GraphcError(f"axis {axis} is out of range for a tensor of rank {rank}")
    return int(axis) % rank


def normalize_axes(axes: int | Iterable[int] | None, rank: int) -> tuple[int, ...]:
    """Sorted axes counted from the front; None means all."""
    given = range(rank) if axes is None else list(axes) if isinstance(axes, Iterable) else [axes]
    result = sorted(normalize_axis(axis, rank) for axis in given)
    if len(set(result)) != len(result):
        raise GraphcError(f"axes {list(given)} name one axis twice")
    return tuple(result)


def convert(array: Array, dtype: DType) -> Array:
    """The array in `dtype`, refusing a conversion that would change values by more than rounding."""
    if array.dtype == dtype.numpy:
        return array
    source = DType.of(array)
    if dtype is not f32 and source is f32:
        raise GraphcError(f"expected {dtype.value}, got {array.dtype}")
    with np.errstate(over="ignore"):
        result = array.astype(dtype.numpy)
    if np.any(np.isinf(result) & np.isfinite(array)) if dtype is f32 else np.any(result != array):
        raise GraphcError(f"its {array.dtype} values do not fit {dtype.value}")
    return result
