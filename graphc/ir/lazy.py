"""Tensors that are read or computed each time they are wanted, so that a graph holds no weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from graphc.ir.types import Array, TensorType, convert

PIECE_BYTES = 1 << 20


@dataclass(frozen=True)
class Lazy:
    """A large one can also be had in pieces along its first axis, so that copying it takes little memory."""

    type: TensorType
    load: Callable[[], Array]
    stream: Callable[[int], Iterator[Array]] | None = None  # given the rows of a piece; without it, `load` is cut up

    def pieces(self, rows: int | None = None) -> Iterator[Array]:
        """Consecutive runs of `rows` rows, by default of about PIECE_BYTES. A scalar is one piece."""
        rows = rows or piece_rows(self.type)
        if not self.type.rank or self.type.shape[0] <= rows:
            yield self.load()
        elif self.stream:
            yield from self.stream(rows)
        else:
            whole = self.load()
            yield from (whole[start:stop] for start, stop in row_spans(self.type, rows))

    def byte_pieces(self) -> Iterator[memoryview]:
        """In row-major order, as files and checksums take it."""
        for piece in self.pieces():
            yield np.ascontiguousarray(piece, self.type.dtype.numpy).reshape(-1).view(np.uint8).data

    def map(self, function: Callable[[Array], Array], type: TensorType) -> Lazy:
        """`function` must work element by element."""
        return Lazy(type, lambda: function(self.load()), lambda rows: map(function, self.pieces(rows)))

    def part(self, axis: int, start: int, stop: int) -> Lazy:
        """Some rows or columns of a matrix, which is never in memory whole."""

        def load() -> Array:
            kept, row = [], 0
            for piece in self.pieces():
                kept.append(np.array(piece[:, start:stop] if axis else piece[max(start - row, 0) : stop - row]))
                row += len(piece)
                if not axis and row >= stop:
                    break
            return np.concatenate(kept)

        return Lazy(self.type.with_dim(axis, stop - start), load)

    @staticmethod
    def of(array: Array) -> Lazy:
        type = TensorType.of(array)
        return Lazy(type, lambda: array).map(lambda x: convert(x, type.dtype), type)

    @staticmethod
    def by_rows(type: TensorType, read: Callable[[int, int], Array]) -> Lazy:
        """`read` gives the rows from a start up to a stop, in any shape. A scalar counts as one row."""

        def piece(start: int, stop: int) -> Array:
            shape = type.with_dim(0, stop - start).shape if type.rank else ()
            return convert(read(start, stop), type.dtype).reshape(tuple(map(int, shape)))

        return Lazy(
            type,
            lambda: piece(0, int(type.shape[0]) if type.rank else 1),
            lambda rows: (piece(*span) for span in row_spans(type, rows)),
        )


def piece_rows(type: TensorType) -> int:
    return max(1, PIECE_BYTES // max(1, type.with_shape(type.shape[1:]).nbytes))


def row_spans(type: TensorType, rows: int) -> Iterator[tuple[int, int]]:
    count = int(type.shape[0])
    return ((start, min(start + rows, count)) for start in range(0, count, rows))
