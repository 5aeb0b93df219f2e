"""Defines lazy tensors, which are read or computed each time they are wanted, so that a graph holds no weight data."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np

from graphc.ir.types import Array, TensorType, convert
from graphc.support.discovery import enter_once

PIECE_BYTES = 1 << 20


@dataclass(frozen=True)
class Lazy:
    """A lazy tensor has a type, and a function that reads or computes its data on each call.

    A large tensor can also be read in pieces along its first axis, so that copying it takes little memory.
    """

    type: TensorType
    load: Callable[[], Array]
    stream: Callable[[int], Iterator[Array]] | None = None  # given the rows of a piece; without it, `load` is cut up
    made_by: tuple[str, tuple[Any, ...]] | None = None  # a recipe's name, and its arguments

    def pieces(self, rows: int | None = None) -> Iterator[Array]:
        """Yield the data in order, in pieces of `rows` rows or else of about PIECE_BYTES. A scalar is one piece."""
        rows = rows or piece_rows(self.type)
        if not self.type.rank or self.type.shape[0] <= rows:
            yield self.load()
        elif self.stream:
            yield from self.stream(rows)
        else:
            whole = self.load()
            yield from (whole[start:stop] for start, stop in row_spans(self.type, rows))

    def byte_pieces(self) -> Iterator[memoryview]:
        """Yield the data's bytes piece by piece, in row-major order, as files and checksums take them."""
        for piece in self.pieces():
            yield np.ascontiguousarray(piece, self.type.dtype.numpy).reshape(-1).view(np.uint8).data

    def map(self, function: Callable[[Array], Array], type: TensorType) -> Lazy:
        """Return a lazy tensor of this type that applies `function` to the data. `function` must be elementwise."""
        return Lazy(type, lambda: function(self.load()), lambda rows: map(function, self.pieces(rows)))

    @staticmethod
    def of(array: Array) -> Lazy:
        type = TensorType.of(array)
        return Lazy(type, lambda: array).map(lambda x: convert(x, type.dtype), type)

    @staticmethod
    def by_rows(type: TensorType, read: Callable[[int, int], Array]) -> Lazy:
        """Return a lazy tensor whose rows from `start` up to `stop` come from `read(start, stop)`.

        `read` may give those elements in any shape. A scalar counts as one row.
        """

        def piece(start: int, stop: int) -> Array:
            shape = type.with_dim(0, stop - start).shape if type.rank else ()
            return convert(read(start, stop), type.dtype).reshape(tuple(map(int, shape)))

        return Lazy(
            type,
            lambda: piece(0, int(type.shape[0]) if type.rank else 1),
            lambda rows: (piece(*span) for span in row_spans(type, rows)),
        )


RECIPES: dict[str, Callable[..., Lazy]] = {}
Recipe = TypeVar("Recipe", bound=Callable[..., Lazy])


def recipe(function: Recipe) -> Recipe:
    """Register a function that derives a weight from other weights, and record each call in the result's `made_by`.

    The cache of programs then stores the call in place of the data. The registered function takes its arguments by
    position only.
    """

    @functools.wraps(function)
    def recorded(*arguments: Any) -> Lazy:
        return dataclasses.replace(function(*arguments), made_by=(function.__name__, arguments))

    enter_once(RECIPES, function.__name__, cast(Callable[..., Lazy], recorded))
    return cast(Recipe, recorded)


def piece_rows(type: TensorType) -> int:
    """Return how many rows of a tensor of this type fit in PIECE_BYTES, but at least 1."""
    return max(1, PIECE_BYTES // max(1, type.with_shape(type.shape[1:]).nbytes))


def row_spans(type: TensorType, rows: int) -> Iterator[tuple[int, int]]:
    """Return the start and the stop of each piece, when the first axis is cut into pieces of `rows` rows."""
    count = int(type.shape[0])
    return ((start, min(start + rows, count)) for start in range(0, count, rows))
