"""This module starts NCCL through MPI, and checks it against MPI's results. Either all ranks then use it, or
none does.
"""

from __future__ import annotations

import ctypes
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import TypeVar

import numpy as np

from graphc.ir import Array, Lazy, TensorType, static
from graphc.ops.collectives import AllGather, AllReduce, AllToAll, Collective, FromFirst, ReduceScatter
from graphc.runtime.cuda import nccl, nvidia
from graphc.runtime.cuda.gpu import Gpu
from graphc.runtime.cuda.nccl import Nccl
from graphc.runtime.cuda.stream import Stream
from graphc.runtime.device import Device
from graphc.runtime.memory import upload
from graphc.runtime.world import World
from graphc.support.errors import GraphcError, require

SWITCH = "GRAPHC_NCCL"  # set to 0, it leaves all messages to MPI
SECONDS = 120.0  # for each step of the start
LARGE = 1 << 20  # elements; NCCL sends large messages by another protocol
Result = TypeVar("Result")


@dataclass
class _Started:
    """Holds the NCCL communicators among one set of GPUs, by the stride and the count of their groups."""

    groups: dict[tuple[int, int], Nccl] = field(default_factory=dict)
    has_failed: bool = False  # then no further one is tried


@cache
def _started_among(world: World, gpus: tuple[str, ...]) -> _Started:
    return _Started()


def nccl_for(world: World, gpu: Gpu | None, device: Device, op: Collective) -> Nccl | None:
    """Return the checked NCCL communicator for this op's group, or None if the group must use MPI.

    Every rank must make this call. The answer is None if a rank has no GPU or has turned NCCL off, and, with a warning,
    if two ranks share a GPU or NCCL fails to start.
    """
    gpus = tuple(world.exchange(_identity(gpu) if gpu and os.environ.get(SWITCH) != "0" else None))
    if not gpu or not all(gpus):
        return None
    started, group = _started_among(world, gpus), (op.stride, op.count)
    if group not in started.groups and not started.has_failed:
        try:
            for rank, own in enumerate(gpus):
                require(gpus.index(own) == rank, f"ranks {gpus.index(own)} and {rank} share a GPU")
            started.groups[group] = _start(world, gpu, device, op)
        except GraphcError as error:
            started.has_failed = True
            if world.rank == 0:
                warnings.warn(f"the ranks use MPI, which is slower than NCCL: {error.message}", stacklevel=1)
    return started.groups.get(group)


def _identity(gpu: Gpu) -> str:
    """Return the GPU's UUID, which unlike its index is the same in every process."""
    gpu.make_current()
    uuid = ctypes.create_string_buffer(16)
    nvidia.call(gpu.driver, "cuDeviceGetUuid_v2", uuid, nvidia.created(gpu.driver, "cuCtxGetDevice"))
    return uuid.raw.hex()


def _start(world: World, gpu: Gpu, device: Device, op: Collective) -> Nccl:
    """Connect the op's group through NCCL, check sample messages against MPI's results, and return the communicator."""
    index, made = op.index(world.rank), list[Nccl]()

    def new_id() -> str:
        nvidia.library("nccl")  # every rank must have it before any waits for the others
        return "" if index else nccl.new_id().hex()

    name = bytes.fromhex(world.exchange(_on_all(world, gpu, "loading", new_id))[op.members(world.rank)[0]])
    try:
        _on_all(world, gpu, "connecting", lambda: made.append(Nccl(name, op.count, index)))
        cases = [(each, x, _by_mpi(world, each, x)) for each, x in _samples(op, world.rank)]
        _on_all(world, gpu, "its first messages", lambda: _check(made[0], Stream(gpu), device, cases))
    except GraphcError:
        if made:  # this may hang too
            threading.Thread(target=made[0].abort, daemon=True).start()
        raise
    return made[0]


def _on_all(world: World, gpu: Gpu, what: str, work: Callable[[], Result]) -> Result:
    """Call `work` on every rank, and return this rank's result once all ranks have theirs.

    The work runs on a thread that can be left behind. If it fails on any rank, or takes more than `SECONDS`, all raise
    the same error. `what` names the work in the error for a timeout.
    """
    results: list[Result] = []
    problems: list[str] = []

    def attempt() -> None:
        try:
            gpu.make_current()
            results.append(work())
        except Exception as error:
            problems.append(nvidia.first_line(error) or type(error).__name__)

    thread, deadline = threading.Thread(target=attempt, daemon=True), time.monotonic() + SECONDS
    thread.start()
    while True:
        thread.join(0.02)
        if not results and time.monotonic() > deadline:
            problems.append(f"NCCL has not finished {what} after {SECONDS:g} seconds")
        done, failed = world.numbers(bool(results), bool(problems)).T
        if failed.any():
            rank = int(failed.argmax())
            raise GraphcError(f"on rank {rank}, {world.exchange(problems[:1])[rank][0]}")
        if done.all():
            return results[0]


def _samples(group: Collective, rank: int) -> Iterator[tuple[Collective, Array]]:
    """Yield each kind of message with this rank's operand. Sums of such small whole numbers are exact in any order.

    `group` is any collective of the group that is to send them.
    """
    stride, count, index = group.stride, group.count, group.index(rank)
    uneven, random = tuple(1 + member % 2 for member in range(count)), np.random.default_rng(rank)

    def numbers(*shape: int) -> Array:
        return random.integers(-99, 100, shape).astype(np.float32)

    yield AllReduce(stride, count), numbers(LARGE)
    for dtype in nccl.SUMMED:
        yield AllReduce(stride, count), numbers(7).astype(dtype.numpy)
    yield FromFirst(stride, count), numbers(7)
    yield AllToAll(stride, count), numbers(count, 7)
    yield AllGather(stride, count, (2,) * count, index), numbers(2, 7)
    yield AllGather(stride, count, uneven, index), numbers(uneven[index], 7)
    yield ReduceScatter(stride, count, uneven, index), numbers(sum(uneven), 7)


def _by_mpi(world: World, op: Collective, x: Array) -> Array:
    world.run(op, x, y := np.empty(static(op.infer(TensorType.of(x)).shape), x.dtype))
    return y


def _check(communicator: Nccl, stream: Stream, device: Device, cases: list[tuple[Collective, Array, Array]]) -> None:
    """Run each case of an op, its operand and MPI's result through NCCL, and raise an error if a result differs.

    All messages are sent before any is judged, so that no other rank is left waiting.
    """
    operands = upload(device, {str(i): Lazy.of(x) for i, (_, x, _) in enumerate(cases)})
    results = upload(device, {str(i): Lazy.of(expected + 1) for i, (_, _, expected) in enumerate(cases)})
    for (op, _, _), x, y in zip(cases, operands.values(), results.values(), strict=True):
        communicator.run(op, x, y, stream)
    stream.synchronize()
    for (op, _, expected), y in zip(cases, results.values(), strict=True):
        require(np.array_equal(y.read(), expected), f"NCCL's {op.name} of {y.type} differs from MPI's")
