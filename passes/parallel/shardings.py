"""Describes how a value lies on the ranks, and finds the moves that take it from one sharding to another."""

from __future__ import annotations

import math
from functools import cache
from typing import Literal, NamedTuple

from graphc.ir import TensorType, Value, static
from graphc.ops.collectives import AllGather, AllReduce, AllToAll, ReduceScatter

Box = tuple[slice, ...]


class Cut(NamedTuple):
    """A cut divides an axis into `count` parts, and gives part i to the ranks with `rank // stride % count == i`.

    The axis is dealt out in `units` equal pieces, which are more than `count` for a batch that does not divide.
    """

    stride: int
    count: int  # type: ignore[assignment]
    units: int

    def index(self, rank: int) -> int:  # type: ignore[override]
        return rank // self.stride % self.count

    def sizes(self, dim: int) -> tuple[int, ...]:
        return tuple(dim // self.units * share for share in shares(self.units, self.count))

    def span(self, dim: int, rank: int) -> slice:
        sizes, index = self.sizes(dim), self.index(rank)
        return slice(sum(sizes[:index]), sum(sizes[: index + 1]))

    def refines(self, other: Cut) -> bool:
        """Say whether each rank's part under this cut lies inside its part under `other`."""
        even = self.units == self.count and other.units == other.count
        return even and self.count % other.count == 0 and self.stride * self.count == other.stride * other.count


def shares(total: int, count: int) -> tuple[int, ...]:
    """Divide `total` into `count` whole shares that are as even as can be, the larger first."""
    return tuple(total // count + (index < total % count) for index in range(count))


class Sharding(NamedTuple):
    """A sharding says which axes of a value are cut among the ranks, and whether ranks hold partial sums.

    Ranks that no cut tells apart hold the same data: with no cuts, the value is replicated.
    """

    cuts: tuple[tuple[int, Cut], ...] = ()  # by axis, in order
    partial: tuple[Cut, ...] = ()  # the value is the sum over these groups

    @property
    def parts(self) -> int:
        return math.prod(cut.count for _, cut in self.cuts)

    def box(self, type: TensorType, rank: int) -> Box:
        """Return the slice of each axis that this rank holds."""
        cuts = dict(self.cuts)
        return tuple(
            cuts[axis].span(dim, rank) if axis in cuts else slice(0, dim) for axis, dim in enumerate(static(type.shape))
        )

    def local(self, type: TensorType, rank: int) -> TensorType:
        """Return the type of this rank's part."""
        return type.with_shape(span.stop - span.start for span in self.box(type, rank))

    def copies(self, ranks: int) -> list[tuple[int, int]]:
        """Return the stride and the count of each group of ranks that hold the same part."""
        groups, stride = [], 1
        for cut in sorted(cut for _, cut in self.cuts):
            groups.append((stride, cut.stride // stride))
            stride = cut.stride * cut.count
        return [group for group in (*groups, (stride, ranks // stride)) if group[1] > 1]

    def counts(self, axes: int) -> tuple[int, ...]:
        """Return the number of parts on each axis of a tensor with this many axes."""
        cuts = dict(self.cuts)
        return tuple(cuts[axis].count if axis in cuts else 1 for axis in range(axes))


class Move(NamedTuple):
    """A move is one collective or one local slice on the way from a sharding to another."""

    kind: Literal["all_reduce", "reduce_scatter", "all_gather", "all_to_all", "slice"]
    cut: Cut
    source: int | None  # the axis that was cut
    target: int | None  # the axis that is cut afterwards
    result: Sharding


@cache
def moves(have: Sharding, want: Sharding) -> tuple[Move, ...]:
    """Return the moves that take a value from the sharding `have` to `want`, which must not be partial."""
    cuts, wanted, partial, steps = dict(have.cuts), dict(want.cuts), list(have.partial), []

    def add(
        kind: Literal["all_reduce", "reduce_scatter", "all_gather", "all_to_all", "slice"],
        cut: Cut,
        source: int | None,
        target: int | None,
    ) -> None:
        if source is not None:
            del cuts[source]
        if target is not None:
            cuts[target] = cut
        steps.append(Move(kind, cut, source, target, Sharding(tuple(sorted(cuts.items())), tuple(partial))))

    while partial:
        cut = partial.pop()
        axis = next((axis for axis, other in wanted.items() if other[:2] == cut[:2] and axis not in cuts), None)
        if axis is None:
            add("all_reduce", cut, None, None)
        else:
            add("reduce_scatter", wanted[axis], None, axis)
    for axis, cut in list(cuts.items()):
        if axis not in wanted or not (wanted[axis] == cut or wanted[axis].refines(cut)):
            other = next((each for each in wanted if wanted[each] == cut and each not in cuts), None)
            if other is not None and cut.units == cut.count:
                add("all_to_all", cut, axis, other)
            else:
                add("all_gather", cut, axis, None)
    for axis, cut in wanted.items():
        if cuts.get(axis) != cut:
            add("slice", cut, None, axis)
    return tuple(steps)


def _to_front(x: Value, axis: int) -> Value:
    return x.transpose(axis, *range(axis), *range(axis + 1, x.rank))


def _from_front(x: Value, axis: int) -> Value:
    return x.transpose(*range(1, axis + 1), 0, *range(axis + 1, x.rank))


def emit_move(x: Value, whole: TensorType, have: Sharding, move: Move, rank: int) -> Value:
    """Emit one move of this rank's part `x`, in the sharding `have`, of a tensor of the type `whole`."""
    kind, cut, source, target, result = move
    axis = source if source is not None else target
    if axis is None:
        return AllReduce(cut.stride, cut.count)(x)
    if kind == "slice":
        old, new = have.box(whole, rank)[axis], result.box(whole, rank)[axis]
        return x.slice(axis, new.start - old.start, new.stop - old.start)
    if kind == "all_to_all":
        assert target is not None
        parts = _to_front(x.reshape(*x.shape[:target], cut.count, -1, *x.shape[target + 1 :]), target)
        return _from_front(AllToAll(cut.stride, cut.count)(parts), axis).reshape(result.local(whole, rank).shape)
    op = AllGather if kind == "all_gather" else ReduceScatter
    return _from_front(
        op(cut.stride, cut.count, cut.sizes(int(whole.shape[axis])), cut.index(rank))(_to_front(x, axis)), axis
    )


def convert(x: Value, whole: TensorType, have: Sharding, want: Sharding, rank: int) -> Value:
    """Emit the moves that take this rank's part `x` of a tensor from the sharding `have` to `want`."""
    for move in moves(have, want):
        x, have = emit_move(x, whole, have, move, rank), move.result
    return x
