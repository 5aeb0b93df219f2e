"""Element types, dimensions and tensor types."""

from __future__ import annotations

import enum
import math
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from types import FrameType
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from graphc import limits
from graphc.errors import GraphcError, UnknownSizeError

Array = NDArray[Any]
Ints = tuple[int, ...]


# While a builder function is traced, this tells its frames from graphc's own.
IS_MODEL_CODE: ContextVar[Callable[[FrameType], bool] | None] = ContextVar("is model code", default=None)


@dataclass(frozen=True, repr=False)
class Sym:
    """A size known by name: `factor` times the product of the named dimensions."""

    names: tuple[str, ...]
    factor: int = 1

    def __repr__(self) -> str:
        return "*".join(self.names if self.factor == 1 else (str(self.factor), *self.names))

    def __eq__(self, other: object) -> bool:
        return self._equals(other)

    def _equals(self, other: object) -> bool:
        """graphc compares sizes as written. In a model, `N == 3` asks about the real size."""
        if isinstance(other, Sym) and other.names == self.names:
            return other.factor == self.factor
        could_be = isinstance(other, Sym) or (isinstance(other, int | np.integer) and other > 0)
        if could_be and (is_model_code := IS_MODEL_CODE.get()) and is_model_code(sys._getframe(2)):
            raise UnknownSizeError("this comparison", self.names + getattr(other, "names", ()))
        return False

    def __ne__(self, other: object) -> bool:
        return not self._equals(other)

    def __hash__(self) -> int:
        return hash((self.names, self.factor))

    def __mul__(self, other: Dim) -> Dim:
        if isinstance(other, Sym):
            return Sym(tuple(sorted(self.names + other.names)), self.factor * other.factor)
        if isinstance(other, int | np.integer) and other >= 0:
            return Sym(self.names, self.factor * int(other)) if other else 0
        return self._needs_size(other)

    def __add__(self, other: Dim) -> Dim:
        if isinstance(other, Sym) and other.names == self.names:
            return Sym(self.names, self.factor + other.factor)
        return self if isinstance(other, int) and other == 0 else self._needs_size(other)

    def __floordiv__(self, other: Dim) -> Dim:
        quotient = divide(self, other) if isinstance(other, int | Sym) else None
        return self._needs_size(other) if quotient is None else quotient

    def _needs_size(self, other: object = None) -> Dim:
        if hasattr(other, "emitter"):  # a tensor can take the size at run time
            return NotImplemented  # type: ignore[no-any-return]
        raise UnknownSizeError("this arithmetic", self.names + (other.names if isinstance(other, Sym) else ()))

    def __index__(self) -> NoReturn:
        raise UnknownSizeError("this expression", self.names)

    __rmul__ = __mul__
    __radd__ = __add__
    __sub__ = __rsub__ = __truediv__ = __rtruediv__ = __rfloordiv__ = __neg__ = _needs_size
    __mod__ = __rmod__ = __pow__ = __rpow__ = __lt__ = __le__ = __gt__ = __ge__ = _needs_size


Dim = int | Sym
Shape = tuple[Dim, ...]


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def divide(a: Dim, b: Dim) -> Dim | None:
    """`a / b` where that is whole at every size, else None."""
    (a_names, a_factor), (b_names, b_factor) = (
        (Counter(d.names), d.factor) if isinstance(d, Sym) else (Counter[str](), d) for d in (a, b)
    )
    if b_factor <= 0 or a_factor % b_factor or b_names - a_names:
        return None
    names = tuple(sorted((a_names - b_names).elements()))
    return Sym(names, a_factor // b_factor) if names else a_factor // b_factor


def bind_dim(dim: Dim, sizes: Mapping[str, int]) -> Dim:
    if isinstance(dim, int):
        return dim
    return product([dim.factor, *(sizes[name] if name in sizes else Sym((name,)) for name in dim.names)])


def dim_names(shape: Iterable[Dim]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for dim in shape if isinstance(dim, Sym) for name in dim.names))


def static(shape: Iterable[Dim], what: str = "this operation") -> tuple[int, ...]:
    """The shape as plain numbers; `what` is blamed if it holds a named dimension."""
    dims = tuple(shape)
    if Sym in map(type, dims):
        raise UnknownSizeError(what, dim_names(dims))
    return tuple(map(int, dims))


def as_dim(dim: object) -> Dim:
    if isinstance(dim, Sym):
        return dim
    if isinstance(dim, str) and re.fullmatch(r"[^\W\d]\w*", dim):
        return Sym((dim,))
    if isinstance(dim, int | np.integer) and not isinstance(dim, bool) and dim >= 0:
        return int(dim)
    raise GraphcError(f"a dimension is a whole number from 0 or a name, not {dim!r}")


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

    def bind(self, sizes: Mapping[str, int]) -> TensorType:
        return self.with_shape(bind_dim(dim, sizes) for dim in self.shape)

    def within_limits(self) -> TensorType:
        limits.check(self.rank, limits.RANK, "axes in a tensor")
        # An empty tensor can still have an axis that no library takes.
        if math.prod(dim.factor if isinstance(dim, Sym) else dim or 1 for dim in self.shape) > limits.TENSOR_ELEMENTS:
            raise GraphcError(f"{self} has too many elements: the limit is {limits.TENSOR_ELEMENTS:,}")
        return self

    @staticmethod
    def of(array: Array) -> TensorType:
        return TensorType(DType.of(array), array.shape)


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
