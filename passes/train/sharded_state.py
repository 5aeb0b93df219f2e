"""Lets each data-parallel rank keep the optimizer's state for only its shard of each parameter.

Every rank has the whole gradient. It updates its shard of the weights, and the ranks then gather the new weights.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from graphc.ir import Array, Origin, Value, ceil_div
from graphc.ops.collectives import GatherUpdates
from graphc.ops.shapes import join_flat

GATHERED_BYTES = 2 << 20  # smaller parameters share a message of up to this size


@dataclass(frozen=True)
class StateShard:
    """A shard is the run of each flattened tensor that one of `ranks` ranks updates and keeps the state for.

    All shards of a tensor are equally long. A shard that would pass the tensor's end is moved back to end with it, so
    shards may overlap, and none is empty or padded.
    """

    rank: int
    ranks: int

    def length(self, size: int) -> int:
        return int(ceil_div(size, self.ranks))

    def span(self, size: int) -> slice:
        """Return where this rank's shard lies in a flat tensor of this size."""
        start = min(self.rank * self.length(size), size - self.length(size))
        return slice(start, start + self.length(size))

    def of(self, whole: Value) -> Value:
        """Return this rank's shard of a whole tensor, as a vector."""
        span = self.span(int(whole.type.size))
        return whole.reshape(-1).slice(0, span.start, span.stop)

    def gather(self, length: int) -> GatherUpdates:
        """Return the collective that puts all ranks' vectors of this length end to end."""
        return GatherUpdates(1, self.ranks, (length,) * self.ranks, self.rank)

    def _without_overlap(self, size: int) -> list[slice]:
        """Return the slices that pick a tensor of this size out of all its shards, laid end to end."""
        length = self.length(size)
        rest, end = size % length, length * self.ranks
        return [slice(0, size - rest), slice(end - rest, end)] if rest else [slice(0, size)]

    def joined_array(self, shards: Array, size: int) -> Array:
        """Return the flat tensor of this size, from all its shards end to end."""
        first, *rest = (shards[run] for run in self._without_overlap(size))
        return np.concatenate([first, *rest]) if rest else first

    def gathered(self, shards: Mapping[str, Value], sizes: Mapping[str, int]) -> Iterator[tuple[str, Value]]:
        """Emit the messages that make this rank's shards whole, and yield each flat tensor with its key.

        `sizes` holds the number of elements of each whole tensor. The keys may come in another order than in `shards`.
        """
        for keys in self._messages(shards):
            shards[keys[0]].emitter.origin = Origin(scope="updated weights")
            own = join_flat(shards[key] for key in keys)
            everyones, end = self.gather(int(own.type.size))(own).reshape(self.ranks, -1), 0
            for key in keys:
                start, end = end, end + self.length(sizes[key])
                flat = everyones.slice(1, start, end).reshape(-1)
                yield key, join_flat(flat.slice(0, run.start, run.stop) for run in self._without_overlap(sizes[key]))

    def _messages(self, shards: Mapping[str, Value]) -> list[list[str]]:
        """Return the keys of each message. A large tensor goes alone, which saves joining and parting it."""
        large, small, room = [], list[list[str]](), 0
        for key, shard in shards.items():
            size = shard.type.nbytes * self.ranks
            if size > GATHERED_BYTES // 2:
                large.append([key])
                continue
            if size > room:
                small.append([])
                room = GATHERED_BYTES
            small[-1].append(key)
            room -= size
        return large + small
