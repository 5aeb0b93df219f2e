"""Communication among ranks. The runtime runs these between segments, since ONNX has no such kernels.

A step's objective is the sum of all ranks' own, so each gradient is the op's true transpose. The gradient of a value
that several ranks hold is then a partial sum on each, until it reaches `shared`.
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
    """It acts among the `count` ranks that lie `stride` apart, and on the first axis."""

    has_effects = communicates = True
    stride: int
    count: int

    def index(self, rank: int) -> int:
        """The rank's place in its group."""
        return rank // self.stride % self.count

    def members(self, rank: int) -> range:
        first = rank - self.index(rank) * self.stride
        return range(first, first + self.count * self.stride, self.stride)

    def infer(self, x: TensorType) -> TensorType:
        require(min(self.stride, self.count) >= 1, "invalid group of ranks")
        return x

    def combine(self, parts: Sequence[Array], index: int) -> Any:
        """The result of the member `index`, from the operands of all."""
        raise NotImplementedError

    def evaluate(self, x: Array) -> Any:
        """As if every member held the same."""
        return self.combine([x] * self.count, 0)

    def sent_bytes(self, x: TensorType) -> int:
        """What one member sends on a ring."""
        return x.nbytes * (self.count - 1) // self.count

    def expand(self, x: Value) -> Value | None:
        return x if self.count == 1 else None

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(1, 2), s.normal(4, 3)


@register
class AllReduce(Collective):
    """The sum over the group. One that is `deferred` feeds only a parameter's update, so it may wait for a bucket."""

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
    """Its result is in flight, and only `all_reduce_wait` may read it."""

    name = "all_reduce_start"


@register
class AllReduceWait(Collective):
    name, in_place, differentiable = "all_reduce_wait", (0,), False

    def combine(self, parts: Sequence[Array], index: int) -> Any:
        return parts[index]

    def sent_bytes(self, x: TensorType) -> int:
        return 0


@register
class FromFirst(Collective):
    """The operand of the group's first member."""

    name, in_place, differentiable = "from_first", (0,), False

    def combine(self, parts: Sequence[Array], index: int) -> Any:
        return parts[0]


@register
class AllToAll(Collective):
    """Member i's j-th share of the first axis becomes member j's i-th."""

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
    """The members hold `rows` of the first axis, and this one is number `own`."""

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
    """This member's rows of the sum."""

    name = "reduce_scatter"

    def infer(self, x: TensorType) -> TensorType:
        self.check(x, sum(self.rows))
        return x.with_dim(0, self.own_rows)

    def combine(self, parts: Sequence[Array], index: int) -> Any:
        return np.split(np.sum(parts, 0), list(itertools.accumulate(self.rows)))[self.own]

    def gradient(self, y: Value, dy: Value, x: Value) -> Gradients:
        return [AllGather(self.stride, self.count, self.rows, self.own)(dy)]

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(1, 2, (3, 2), 1), s.normal(5, 3)


@register
class MeanOverRanks(Identity):
    """A mean over the batch that covers all ranks' rows, even where the model's other reductions stay local."""

    name = "mean_over_ranks"

    def expand(self, x: Value) -> Value:
        return x


@register
class Shared(Identity):
    """A value that each rank of a group holds. Its gradient is the sum of theirs."""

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
