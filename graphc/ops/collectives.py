"""Defines the ops that communicate among ranks. The runtime runs them between segments, as ONNX has no such kernels.

A step's objective is the sum of all ranks' objectives, so each op's gradient is its true transpose. The gradient of a
value that several ranks hold is then a partial sum on each, until it reaches a `shared` node.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphc.ir import Array, Examples, Gradients, Op, Samples, TensorType, Value, register
from graphc.ir.structure import Identity
from graphc.support.errors import require


@dataclass(frozen=True)
class Collective(Op):
    """A collective op communicates within a group of `count` ranks that lie `stride` apart.

    A collective that cuts or joins tensors does so along their first axis.
    """

    has_effects = communicates = True
    stride: int
    count: int

    def index(self, rank: int) -> int:
        """Return the rank's place in its group, from 0."""
        return rank // self.stride % self.count

    def members(self, rank: int) -> range:
        """Return the ranks of the group that this rank belongs to."""
        first = rank - self.index(rank) * self.stride
        return range(first, first + self.count * self.stride, self.stride)

    def infer(self, x: TensorType) -> TensorType:
        require(min(self.stride, self.count) >= 1, "invalid group of ranks")
        return x

    def combine(self, parts: Sequence[Array], index: int) -> Any:
        """Compute in NumPy the result that member number `index` gets, given the operand of each member in `parts`."""
        raise NotImplementedError

    def evaluate(self, x: Array) -> Any:
        """Compute the result as if every member of the group held the same operand."""
        return self.combine([x] * self.count, 0)

    def sent_bytes(self, x: TensorType) -> int:
        """Return the bytes that one member sends for an operand of this type, if the group communicates in a ring."""
        return x.nbytes * (self.count - 1) // self.count

    def expand(self, x: Value) -> Value | None:
        return x if self.count == 1 else None

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(1, 2), s.normal(4, 3)


@register
class AllReduce(Collective):
    """Gives every member the sum of the group's operands.

    A `deferred` sum feeds only a parameter's update, so it may wait to be sent in a bucket with other gradients.
    """

    name, in_place = "all_reduce", (0,)
    deferred: bool = False

    def combine(self, parts: Sequence[Array], index: int) -> Any:
        return np.sum(parts, 0)

    def gradient(self, y: Value, dy: Value, x: Value) -> Gradients:
        return [AllReduce(self.stride, self.count)(dy)]

    def sent_bytes(self, x: TensorType) -> int:
        return 2 * super().sent_bytes(x)


@register
class AllReduceStart(AllReduce):
    """Starts an all-reduce without waiting for it. Its result is in flight, and only `all_reduce_wait` may read it."""

    name = "all_reduce_start"


@register
class AllReduceWait(Collective):
    """Waits until the `all_reduce_start` that is its operand has finished, and gives the sum."""

    name, in_place, differentiable = "all_reduce_wait", (0,), False

    def combine(self, parts: Sequence[Array], index: int) -> Any:
        return parts[index]

    def sent_bytes(self, x: TensorType) -> int:
        return 0


@register
class FromFirst(Collective):
    """Gives every member the operand of the group's first member, like MPI's broadcast."""

    name, in_place, differentiable = "from_first", (0,), False

    def combine(self, parts: Sequence[Array], index: int) -> Any:
        return parts[0]


@register
class AllToAll(Collective):
    """Exchanges equal shares of the first axis: member i's j-th share becomes member j's i-th."""

    name = "all_to_all"

    def infer(self, x: TensorType) -> TensorType:
        require(
            super().infer(x).rank and int(x.shape[0]) % self.count == 0, f"cannot share {x} among {self.count} ranks"
        )
        return x

    def combine(self, parts: Sequence[Array], index: int) -> Any:
        return np.concatenate([np.split(part, self.count)[index] for part in parts])

    def gradient(self, y: Value, dy: Value, x: Value) -> Gradients:
        return [self(dy)]


@dataclass(frozen=True)
class Shares(Collective):
    """This is the base class of collectives in which each member holds a share of a tensor's first axis.

    Member i holds `rows[i]` rows, and this rank is member number `own`.
    """

    rows: tuple[int, ...]
    own: int

    def check(self, x: TensorType, rows: int) -> None:
        valid = super().infer(x).rank and len(self.rows) == self.count and min(self.rows) >= 0
        require(valid and x.shape[0] == rows, f"{x} does not fit shares of {list(self.rows)} rows")

    @property
    def own_rows(self) -> int:
        require(0 <= self.own < len(self.rows), "invalid group of ranks")
        return self.rows[self.own]


@register
class AllGather(Shares):
    """Gives every member the rows of all members, joined along the first axis."""

    name = "all_gather"

    def infer(self, x: TensorType) -> TensorType:
        self.check(x, self.own_rows)
        return x.with_dim(0, sum(self.rows))

    def combine(self, parts: Sequence[Array], index: int) -> Any:
        return np.concatenate(parts)

    def evaluate(self, x: Array) -> Any:
        return np.resize(x, (sum(self.rows), *x.shape[1:]))

    def gradient(self, y: Value, dy: Value, x: Value) -> Gradients:
        return [ReduceScatter(self.stride, self.count, self.rows, self.own)(dy)]

    def sent_bytes(self, x: TensorType) -> int:
        return x.nbytes * (self.count - 1)

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(1, 2, (2, 2), 0), s.normal(2, 3)


@register
class GatherUpdates(AllGather):
    """Gathers the new weights of ranks that each updated a shard. Only a run that updates reads its result."""

    name = "gather_updates"


@register
class ReduceScatter(Shares):
    """Sums the group's operands, and gives each member its own rows of the sum."""

    name = "reduce_scatter"

    def infer(self, x: TensorType) -> TensorType:
        self.check(x, sum(self.rows))
        return x.with_dim(0, self.own_rows)

    def combine(self, parts: Sequence[Array], index: int) -> Any:
        """Compute the rows of the sum that member number `own` gets, whatever `index` is."""
        return np.split(np.sum(parts, 0), list(itertools.accumulate(self.rows)))[self.own]

    def gradient(self, y: Value, dy: Value, x: Value) -> Gradients:
        return [AllGather(self.stride, self.count, self.rows, self.own)(dy)]

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(1, 2, (3, 2), 1), s.normal(5, 3)


@register
class MeanOverRanks(Identity):
    """Marks a mean over the batch that must cover all ranks' rows, even where other reductions stay local."""

    name = "mean_over_ranks"

    def expand(self, x: Value) -> Value:
        return x


@register
class Shared(Identity):
    """Marks a value that each rank of a group holds. Its gradient is the sum of those ranks' gradients."""

    name = "shared"
    stride: int
    count: int

    def gradient(self, y: Value, dy: Value, x: Value, *rest: Value) -> Gradients:
        return [AllReduce(self.stride, self.count, deferred=True)(dy) if x.dtype.is_float else None]

    def expand(self, x: Value) -> Value:
        return x

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(1, 1), s.normal(2, 3)
