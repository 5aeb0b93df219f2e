"""Messages between GPUs: a stand-in for NCCL on real ranks, and the real NCCL on one."""

import warnings

import numpy as np
import pytest

from graphc.ir import Lazy, TensorType
from graphc.ops.collectives import (
    AllGather,
    AllReduce,
    AllReduceStart,
    AllReduceWait,
    AllToAll,
    FromFirst,
    ReduceScatter,
)
from graphc.runtime.cpu import Cpu
from graphc.runtime.cuda.device import Cuda
from graphc.runtime.cuda.gpu import gpu_at
from graphc.runtime.cuda.stream import Stream
from graphc.runtime.memory import upload
from graphc.runtime.messages import Messages
from tests.parallel import nccl_stand_in
from tests.parallel.test_ranks import needs_mpi, run_ranks


@needs_mpi
@pytest.mark.parametrize(
    ("ranks", "scenario"),
    [(2, "nccl_matches_one_rank"), (4, "nccl_matches_one_rank"), (2, "nccl_falls_back"), (2, "on_the_cuda_provider")],
)
def test_over_a_stand_in(ranks, scenario, tmp_path):
    result = run_ranks(ranks, f"{scenario}={tmp_path}")
    assert result.returncode == 0, result.stderr[-4000:]


class Alone:
    """A world of one rank, with only what NCCL's start needs. It cannot send a plan's message."""

    rank, size = 0, 1

    def numbers(self, *own):
        return np.array([own], np.int64)

    def exchange(self, own):
        return [own]

    def run(self, op, x, y):
        y[...] = x


def check_one_rank(device, stream):
    """Among one rank, each collective is a copy. It must write all of its result, and nothing behind it."""
    messages = Messages(Alone(), stream)
    ops = [AllReduce(1, 1), AllReduceStart(1, 1), FromFirst(1, 1), AllToAll(1, 1)]
    ops += [AllGather(1, 1, (5,), 0), ReduceScatter(1, 1, (5,), 0)]
    for op in ops:
        for dtype in np.float32, np.float64, np.int32, np.int64:
            sent = np.arange(1, 19, dtype=dtype).reshape(6, 3)
            slots = upload(device, {"x": Lazy.of(sent), "y": Lazy.of(-sent)})
            x, y = (slot.block.slot(slot.offset, TensorType.of(sent[:5])) for slot in slots.values())
            with warnings.catch_warnings():
                warnings.simplefilter("error", UserWarning)  # it would say why NCCL has not started
                messages.run(op, x, y)
            if isinstance(op, AllReduceStart):
                messages.run(AllReduceWait(1, 1), y, y)
            stream.synchronize()
            np.testing.assert_array_equal(slots["y"].read(), np.concatenate([sent[:5], -sent[5:]]), f"{op}")


def test_one_rank_over_the_stand_in(monkeypatch, tmp_path):
    nccl = nccl_stand_in.install(monkeypatch, tmp_path, 0)
    try:
        check_one_rank(Cpu(), nccl_stand_in.stream_of_kernels(nccl))
    finally:
        gpu_at.cache_clear()
    assert set(nccl.calls) == {"all_reduce", "all_gather", "broadcast", "reduce", "send", "recv"}


@pytest.mark.gpu
def test_one_rank_over_the_real_nccl():
    check_one_rank(Cuda(), Stream(gpu_at(0)))
