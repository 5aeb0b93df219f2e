"""Does what a program's ranks must do together. Every rank makes the same calls, and gets the whole results."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any
from weakref import WeakSet

import numpy as np

from graphc.driver.compiling.plans import Plans
from graphc.driver.ranks.agreement import agree
from graphc.driver.ranks.compiler import RankCompiler
from graphc.driver.running.communicator import Communicator, Feeds, Tensors
from graphc.driver.stored.checkpoints import Checkpoint
from graphc.ir import Array, Lazy, TensorType, bf16, static
from graphc.ir.keys import ACCUMULATED
from graphc.ops.collectives import AllGather, AllReduce, Collective, Shares
from graphc.passes.parallel.shardings import shares
from graphc.passes.train.optimizers import by_rate
from graphc.plan import Plan
from graphc.runtime.checks import RefusedDataError
from graphc.runtime.device import Slot
from graphc.runtime.world import World
from graphc.support.errors import GraphcError, require

_raised_together: WeakSet[BaseException] = WeakSet()


@contextmanager
def together(world: World) -> Iterator[None]:
    """Raise a `GraphcError` from any rank's block on all ranks, so that none waits for the rank that failed.

    No rank may skip a message in the block.
    """
    problem: GraphcError | None = None
    try:
        yield
    except GraphcError as error:
        problem = error
    problems, refusals = world.numbers(problem is not None, isinstance(problem, RefusedDataError)).T
    if problems.any():
        texts = world.exchange(problem and str(problem))
        rank = next(rank for rank, text in enumerate(texts) if text)
        message, *notes = str(texts[rank]).split("\n")
        kind = RefusedDataError if refusals[rank] else GraphcError
        problem = problem or kind(f"on rank {rank}: {message}", notes=[x.lstrip(" =") for x in notes])
        _raised_together.add(problem)
        raise problem


def _messages(plan: Plan) -> str:
    """Return a line for each collective of the plan, in order. The text must be the same on every rank."""

    def describe(op: Collective, type: TensorType) -> str:
        return (
            f"{op.name} among {op.count} ranks {op.stride} apart, of {op.rows if isinstance(op, Shares) else type.rank}"
        )

    return "\n".join(describe(node.op, node.type) for node in plan.kernels if isinstance(node.op, Collective))


def _sample(x: Array) -> list[Any]:
    """Return a few evenly spread elements, enough to notice ranks that pass batches of their own by mistake."""
    return list(x.flat[np.linspace(0, x.size - 1, min(x.size, 13)).astype(int)].tolist())


class AmongRanks(Communicator):
    """Implements the `Communicator` with MPI, for a program on several ranks."""

    def __init__(self, world: World, compiler: RankCompiler) -> None:
        self._world, self._compiler = world, compiler
        self.rank, self.ranks = compiler.rank

    @property
    def has_split_variables(self) -> bool:
        has_cuts = any(sharding.cuts for sharding in self._compiler.shardings.values())
        return self.defers_exchange or has_cuts or bool(self._compiler.sharded_states)

    @property
    def defers_exchange(self) -> bool:
        return self._compiler.defers_exchange

    def together(self) -> AbstractContextManager[None]:
        return together(self._world)

    def least(self, number: int) -> int:
        return int(self._world.numbers(number).min())

    def first(self, own: Any) -> Any:
        return self._world.exchange(own if self.rank == 0 else None)[0]

    def all_have(self, error: BaseException) -> bool:
        return error in _raised_together

    def agree(self, settings: Mapping[str, object]) -> None:
        agree(self._world, settings)

    def on_any_rank(self, flag: bool) -> bool:
        return bool(self._world.numbers(flag).any())

    def check_messages(self, plan: Plan) -> None:
        self.agree({"the messages of their plans": _messages(plan)})

    def begin_call(self, method: str, plans: Plans, feeds: Feeds, sharded: bool) -> tuple[Feeds, tuple[int, ...]]:
        """Check that all ranks make the same call, and return what `Communicator.begin_call` describes.

        The ranks compare the method, the learning rates, the feeds' shapes and a sample of their values.
        """
        assert isinstance(plans, RankCompiler)
        batched = [name for name in plans.batched if name in feeds and feeds[name].ndim]
        own_rows_only = batched if sharded else []
        shapes = {name: x.shape[1:] if name in own_rows_only else x.shape for name, x in sorted(feeds.items())}
        rates = [
            feeds[name].tolist() for name in by_rate(plans.train.optimizer if plans.train else None) if name in feeds
        ]
        call: dict[str, object] = {
            "the call": method,
            "sharded": bool(sharded),
            "the learning rate": next(iter(rates), None) if len(rates) < 2 else rates,
            "the feeds": shapes,
            "a sample of the feeds": [_sample(feeds[name]) for name in shapes if name not in own_rows_only],
        }
        own = len(feeds[batched[0]]) if batched else 0
        everyones = self._world.numbers(zlib.crc32(repr(call).encode()), own)
        if len(set(everyones[:, 0])) > 1:
            try:
                agree(self._world, call)
            except GraphcError as error:
                if "feeds" in error.message:
                    error.notes.append("pass each rank the whole batch, or its own rows with sharded=True")
                raise
        rows = tuple(everyones[:, 1].tolist())
        if sharded:
            feeds = self._whole_feeds(plans, feeds, batched, rows)
        is_unusual = sharded and plans.is_local and rows != shares(sum(rows), self.ranks)
        return feeds, rows if is_unusual else ()

    def _whole_feeds(
        self, compiler: RankCompiler, feeds: dict[str, Array], batched: list[str], rows: tuple[int, ...]
    ) -> dict[str, Array]:
        """Return the whole batch's feeds, given this rank's own rows.

        The other ranks' rows are gathered or, where each rank reads only its own, left as zeros that take no memory.
        `batched` names the feeds that have a batch axis, and `rows` holds each rank's number of rows.
        """
        with together(self._world):
            for name in batched:
                own = feeds[name]
                require(
                    len(own) == rows[self.rank],
                    f"'{name}' has {len(own)} rows, and '{batched[0]}' has {rows[self.rank]}",
                )
                require(
                    own.dtype.kind in "biuf" or own.dtype == bf16.numpy,
                    f"the input '{name}' holds {own.dtype}, not numbers",
                )
        enough = compiler.is_local and all(rows)
        if not enough:
            agree(self._world, {"the types of the feeds": [str(feeds[name].dtype) for name in batched]})
        whole, first = dict(feeds), sum(rows[: self.rank])
        for name in batched:
            own = np.ascontiguousarray(feeds[name])
            whole[name] = np.zeros((sum(rows), *own.shape[1:]), own.dtype)
            if enough:
                whole[name][first : first + len(own)] = own
            elif whole[name].size:
                sent, received = (x.reshape(len(x), whole[name][0].size).view(np.uint8) for x in (own, whole[name]))
                self._world.run(AllGather(1, self.ranks, rows, self.rank), sent, received)
        return whole

    def read_variable(self, key: str, slot: Slot) -> Lazy:
        """Return the whole of a variable. If the variable is split, all ranks must load the result together."""
        if self.defers_exchange and key.startswith(ACCUMULATED):
            return Lazy(slot.type, functools.partial(self._collected, key, slot))
        if type := self._compiler.sharded_states.get(key):
            return Lazy(type, functools.partial(self._from_shards, slot, type))
        sharding = self._compiler.sharding_of(key)
        if not sharding.cuts:
            return slot.contents()
        counts = sharding.counts(slot.type.rank)

        def load() -> Array:
            array = slot.read()
            for axis, cut in sharding.cuts:
                own = np.ascontiguousarray(np.moveaxis(array, axis, 0))
                whole = np.empty((len(own) * cut.count, *own.shape[1:]), own.dtype)
                gather = AllGather(cut.stride, cut.count, (len(own),) * cut.count, cut.index(self.rank))
                self._world.run(gather, *(x.reshape(len(x), -1).view(np.uint8) for x in (own, whole)))
                array = np.ascontiguousarray(np.moveaxis(whole, 0, axis))
            return array

        return Lazy(slot.type.with_shape(dim * count for dim, count in zip(slot.type.shape, counts, strict=True)), load)

    def _from_shards(self, slot: Slot, type: TensorType) -> Array:
        """Gather the whole of an optimizer's state, of which each rank's slot holds a shard."""
        shard, own = self._compiler.state_shard, slot.read()
        assert shard
        everyones = np.empty(len(own) * self.ranks, own.dtype)
        self._world.run(shard.gather(len(own)), own, everyones)
        return shard.joined_array(everyones, int(type.size)).reshape(static(type.shape))

    def _collected(self, key: str, slot: Slot) -> Array:
        """Return an accumulated gradient, summed over the ranks.

        The sum moves to rank 0 and the other ranks get zeros, as when a checkpoint is loaded, so that resuming gives
        the same bits.
        """
        total = slot.read()
        self._world.run(AllReduce(1, self.ranks), total.reshape(-1), total.reshape(-1))
        self.write_variable(key, slot, Lazy.of(total))
        return total

    def write_variable(self, key: str, slot: Slot, whole: Lazy) -> None:
        if (shard := self._compiler.state_shard) and key in self._compiler.sharded_states:
            slot.write(whole.load().reshape(-1)[shard.span(int(whole.type.size))])
            return
        own = whole.load()[self._compiler.sharding_of(key).box(whole.type, self.rank)]
        is_elsewhere = self.defers_exchange and key.startswith(ACCUMULATED) and self.rank > 0
        slot.write(np.zeros_like(own) if is_elsewhere else own)

    def write_checkpoint(self, tensors: Tensors, write: Callable[[Tensors], None]) -> None:
        """Call `write` on rank 0.

        The other ranks only help to gather split variables, and need not call if there are none. If there are, `write`
        must load the tensors in the order of their sorted keys.
        """
        if not self.has_split_variables:
            if self.rank == 0:
                write(tensors)
            return
        left = sorted(tensors)

        def load(key: str) -> Array:
            left.remove(key)
            return tensors[key].load()

        with self.together():
            try:
                if self.rank == 0:
                    write({key: Lazy(data.type, functools.partial(load, key)) for key, data in tensors.items()})
            finally:  # every rank takes part in every gather, whatever became of the file
                for key in left:
                    with suppress(GraphcError):
                        tensors[key].load()

    def read_checkpoint(self, types: Mapping[str, TensorType], read: Callable[[], Checkpoint]) -> Checkpoint:
        """Call `read` on rank 0, which alone needs the file.

        Each tensor is sent to the other ranks when all load it.
        """
        found = None
        with self.together():
            found = read() if self.rank == 0 else None
        steps, position, notes = self.first(found and (found.steps, found.position, found.notes))

        def load(key: str, type: TensorType) -> Array:
            array = np.array(found.tensors[key].load()) if found else np.empty(static(type.shape), type.dtype.numpy)
            return self._world.from_first(array)

        tensors = {key: Lazy(type, functools.partial(load, key, type)) for key, type in types.items()}
        return Checkpoint(tensors, steps, position, notes)
