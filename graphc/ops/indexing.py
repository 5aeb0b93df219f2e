"""Defines the ops that read, write and add by index along one axis.

Negative indices count from the end, unless the op has `wraps=False`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from graphc.ir import (
    Array,
    Dim,
    DType,
    Examples,
    Gradients,
    Graph,
    Guard,
    Kernel,
    Node,
    Op,
    Samples,
    SeveralResults,
    Split,
    Sym,
    TensorType,
    Value,
    Variable,
    i32,
    i64,
    register,
)
from graphc.ir.dims import minimum
from graphc.ir.structure import Identity
from graphc.ir.types import Axes
from graphc.ops.elementwise import FLOATS, check_dtype
from graphc.support.errors import require


@dataclass(frozen=True)
class Indexed(Op):
    """This is the base class of ops whose second operand holds indices into `axis` of the first."""

    operands: ClassVar[tuple[str, ...]] = ("x", "indices")
    axis: int
    wraps: bool = True  # if not, an index that is negative is a mistake, as a class number would be

    def check(self, x: TensorType, indices: TensorType, same_rank: bool) -> None:
        """Check the indices' type and the axis. With `same_rank`, the indices must match `x` on every other axis."""
        require(indices.dtype in (i32, i64), f"indices must be i32 or i64, not {indices}")
        require(0 <= self.axis < x.rank, f"{x} has no axis {self.axis}")
        fits = indices.rank == x.rank and indices.with_dim(self.axis, 1).shape == x.with_dim(self.axis, 1).shape
        require(fits or not same_rank, f"indices {indices} must match {x} on every axis but {self.axis}")

    def guards(self, x: TensorType, indices: TensorType, *rest: TensorType) -> Iterator[Guard]:
        if isinstance(size := x.shape[self.axis], Sym):
            yield Guard(minimum(indices.size, 1), "<=", size, f"{x} has nothing to index on axis {self.axis}")

    def checked(self, indices: Array) -> Array:
        """Return the indices, but raise an IndexError for a negative index unless the op wraps.

        NumPy would count such an index from the end even where this op must not.
        """
        if not self.wraps and indices.size and indices.min() < 0:
            raise IndexError(f"index {indices.min()} is negative")
        return indices


def other_axes(axis: int, *types: TensorType) -> Iterator[Axes]:
    """Return the groups for `equal_axes` which say that the operands agree on every axis but `axis`.

    There is one group for each other axis, which pairs every operand's number with that axis.
    """
    others = (other for other in range(min(x.rank for x in types)) if other != axis)
    return ([(index, other) for index in range(len(types))] for other in others)


@register
class Gather(Indexed):
    """Takes the slices of `x` at `indices` along an axis, like NumPy's `take`."""

    name, moves = "gather", slice(1)

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        self.check(x, indices, same_rank=False)
        return x.with_shape(x.shape[: self.axis] + indices.shape + x.shape[self.axis + 1 :])

    def evaluate(self, x: Array, indices: Array) -> Any:
        return np.take(x, self.checked(indices), self.axis)

    def gradient(self, y: Value, dy: Value, x: Value, indices: Value) -> Gradients:
        return scatter_rows(x.type, self.axis, indices, dy), None

    def splits(self, result: TensorType, x: TensorType, indices: TensorType) -> Iterator[Split]:
        yield from (Split((axis, None), axis) for axis in range(self.axis))
        yield from (Split((None, axis), self.axis + axis) for axis in range(indices.rank))
        yield from (Split((axis, None), axis + indices.rank - 1) for axis in range(self.axis + 1, x.rank))

    def kernel(self, *types: TensorType) -> Kernel:
        return Kernel("Gather", {"axis": self.axis})

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(0), s.normal(4, 3), s.integers(-4, 4, 2, 5)
        yield cls(1), s.normal(2, 4, 3), s.integers(0, 4, 6).astype(np.int32)
        yield cls(1), s.normal(2, 4), s.integers(0, 4)


@register
class GatherElements(Indexed):
    """Takes one element of `x` for each index along an axis, like NumPy's `take_along_axis`."""

    name, moves = "gather_elements", slice(1)

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        self.check(x, indices, same_rank=True)
        return x.with_shape(indices.shape)

    def equal_axes(self, *types: TensorType) -> Iterator[Axes]:
        return other_axes(self.axis, *types)

    def evaluate(self, x: Array, indices: Array) -> Array:
        return np.take_along_axis(x, self.checked(indices), self.axis)

    def gradient(self, y: Value, dy: Value, x: Value, indices: Value) -> Gradients:
        return ScatterAdd(self.axis)(x.emitter.full(x.type, 0), indices, dy), None

    def splits(self, result: TensorType, x: TensorType, indices: TensorType) -> Iterator[Split]:
        return (Split((axis, axis), axis) for axis in range(x.rank) if axis != self.axis)

    def kernel(self, *types: TensorType) -> Kernel:
        return Kernel("GatherElements", {"axis": self.axis})

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(1), s.normal(3, 4), s.integers(-4, 4, 3, 6)
        yield cls(0), s.normal(3, 4, 2), s.integers(0, 3, 1, 4, 2)


class Scattering(Indexed):
    """This is the base class of ops that write or add each update to `x`, at its index along the axis."""

    operands, in_place = ("x", "indices", "updates"), (0,)
    dtypes: ClassVar[tuple[DType, ...]]

    def infer(self, x: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        self.check(x, indices, same_rank=True)
        check_dtype(self.name, self.dtypes, x, updates)
        require(updates.shape == indices.shape, f"updates {updates} do not match indices {indices}")
        return x

    def equal_axes(self, *types: TensorType) -> Iterator[Axes]:
        return other_axes(self.axis, *types)

    def places(self, indices: Array) -> tuple[Any, ...]:
        """Return the NumPy index that selects the element of `x` for each update."""
        places: list[Any] = list(np.indices(indices.shape, sparse=True))
        places[self.axis] = self.checked(indices)
        return tuple(places)


@register
class ScatterAdd(Scattering):
    """Gives `x` with each update added at its index along the axis."""

    name, dtypes, accumulates = "scatter_add", FLOATS, True

    def evaluate(self, x: Array, indices: Array, updates: Array) -> Array:
        result = x.copy()
        np.add.at(result, self.places(indices), updates)
        return result

    def gradient(self, y: Value, dy: Value, x: Value, indices: Value, updates: Value) -> Gradients:
        return dy, None, GatherElements(self.axis)(dy, indices)

    def kernel(self, *types: TensorType) -> Kernel:
        return Kernel("ScatterElements", {"axis": self.axis, "reduction": "add"})

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(1), s.normal(3, 4), s.integers(-4, 4, 3, 6), s.normal(3, 6)
        yield cls(0), s.normal(5), s.integers(0, 5, 9), s.normal(9)


@register
class Scatter(Scattering):
    """Gives `x` with each update written at its index along the axis, like NumPy's `put_along_axis`.

    If several updates have the same index, any of them may be the one that stays.
    """

    name, dtypes = "scatter", tuple(DType)

    def evaluate(self, x: Array, indices: Array, updates: Array) -> Array:
        result = x.copy()
        result[self.places(indices)] = updates
        return result

    def gradient(self, y: Value, dy: Value, x: Value, indices: Value, updates: Value) -> Gradients:
        return self(dy, indices, dy.emitter.full(updates.type, 0)), None, GatherElements(self.axis)(dy, indices)

    def kernel(self, *types: TensorType) -> Kernel:
        return Kernel("ScatterElements", {"axis": self.axis})

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(1), s.normal(3, 4), np.array([[0, 2], [-1, 1], [3, 0]]), s.normal(3, 2)


def scatter_rows(result: TensorType, axis: int, indices: Value, rows: Value) -> Value:
    """Emit the transpose of `Gather`: zeros of type `result`, with each row added at its index along `axis`.

    `rows` holds as many elements as that gather would give, in the same order. Rows with equal indices are summed.
    """
    shape = result.with_dim(axis, indices.type.size).shape
    places = indices.along(axis, result.rank).broadcast_to(shape)
    return ScatterAdd(axis)(rows.emitter.full(result, 0), places, rows.reshape(shape))


@register
class CheckIndices(Identity):
    """Gives its operand, and fails the run unless every element is at least `low` and below `high`.

    It runs no kernel: the runtime looks at the value.
    """

    name, has_effects, differentiable = "check_indices", True, False
    low: Dim
    high: Dim

    def view(self, x: TensorType) -> int:
        return 0

    def complaint(self, source: str, fault: str) -> str:
        """Return the error message. `source` says where the operand comes from, and `fault` which element is wrong.

        `source` is empty or starts with a space.
        """
        return f"an index{source} is {fault}"

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(-2, 5), s.integers(-2, 5, 4, 3)


def out_of_range(indices: Array, low: int, high: int, ignored: int | None = None) -> str | None:
    """Describe the first index that is neither in `[low, high)` nor `ignored`, or return None if there is none."""
    # For a batch of labels, `min` and `max` take several times as long.
    if not indices.size or (indices.item(indices.argmin()) >= low and indices.item(indices.argmax()) < high):
        return None
    wrong = (indices < low) | (indices >= high)
    if ignored is not None:
        wrong &= indices != ignored
    if not wrong.any():
        return None
    at = np.unravel_index(wrong.argmax(), wrong.shape)
    return f"{indices[at]} at {list(map(int, at))}, out of the range {low} to {high - 1}"


def known_before_a_run(graph: Graph) -> set[Node]:
    """Return the nodes that NumPy can compute exactly before a run, with no float arithmetic.

    They come from feeds, constants and counters, such as the position in a cache. A counter is a variable of one
    element that is no float.
    """
    found: set[Node] = set()
    for node in graph.nodes:
        computes_floats = node.type.dtype.is_float and node.inputs and not node.inputs[node.op.moves]
        is_large_state = isinstance(node.op, Variable) and (node.type.dtype.is_float or node.type.size != 1)
        needs_the_run = isinstance(node.op, SeveralResults) or node.op.communicates or computes_floats
        if not needs_the_run and not is_large_state and found.issuperset(node.inputs):
            found.add(node)
    return found
