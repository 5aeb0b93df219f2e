"""Each op's formula for the memory that its kernel takes, against onnxruntime's profiler."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from graphc.ir import Samples
from graphc.ops.activations import LogSoftmax, Softmax
from graphc.ops.cells import GRU, LSTM, RNN
from graphc.ops.convolution import Conv, ConvTranspose
from graphc.ops.elementwise import Where
from graphc.ops.indexing import ScatterAdd
from graphc.ops.pooling import MaxPoolIndices
from graphc.plan import Report
from graphc.runtime.host import release_free_memory
from graphc.runtime.machine import Machine
from graphc.runtime.settings import Settings
from graphc.targets import target_named
from tests.helpers import allocated_by_kernels, graph_of, plan_of

s = Samples()
SAME, HALVE = ((1, 1), (1, 1, 1, 1), (1, 1)), ((2, 2), (1, 1, 1, 1), (1, 1))


def recurrent(op, steps=64, batch=16, width=32, hidden=64):
    ways, rows = len(op.reversals), op.gates * hidden
    shapes = (steps, batch, width), (ways, rows, width), (ways, rows, hidden), (ways, 2 * rows)
    return op, *(s.normal(*shape) for shape in (*shapes, *[(ways, batch, hidden)] * op.states))


# The allocator hands out a whole free chunk if less than half would be left, so sizes are chosen to fill theirs.
CASES = [
    recurrent(LSTM()),
    recurrent(LSTM("bidirectional")),
    recurrent(GRU(), steps=85),
    recurrent(RNN("bidirectional")),
    (Conv(*SAME), s.normal(4, 64, 7, 7), s.normal(256, 64, 3, 3)),
    (Conv(*SAME), s.normal(1, 64, 7, 7), s.normal(256, 64, 3, 3)),
    (Conv(*SAME), s.normal(4, 32, 40, 40), s.normal(16, 32, 3, 3)),
    (Conv(*SAME), s.normal(1, 32, 40, 40), s.normal(16, 32, 3, 3)),
    (Conv(*SAME, 2), s.normal(2, 128, 7, 7), s.normal(256, 64, 3, 3)),
    (Conv((1, 1), (0, 0, 0, 0), (1, 1)), s.normal(2, 512, 7, 7), s.normal(256, 512, 1, 1)),
    (Conv((1,), (1, 1), (1,)), s.normal(2, 256, 100), s.normal(256, 256, 3)),
    (ConvTranspose(*HALVE, (1, 1)), s.normal(2, 16, 30, 30), s.normal(16, 32, 3, 3)),
    (ConvTranspose(*SAME, (0, 0), 2), s.normal(2, 16, 30, 30), s.normal(16, 16, 3, 3)),
    (Where(), s.flags(256, 512), s.normal(256, 512), s.normal(256, 512)),
    (Where(), s.flags(256, 1), s.normal(256, 256), s.normal()),
    (Softmax(0), s.normal(256, 512)),
    (Softmax(1), s.normal(300, 300)),
    (LogSoftmax(1), s.normal(32, 64, 64)),
    (MaxPoolIndices(*HALVE, (3, 3)), s.normal(4, 16, 64, 64)),
]
SLACK = 4096


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].name)
def test_formula(case):
    graph, feeds = graph_of(case[0], case[1:])
    plan = plan_of(graph)
    assert allocated_by_kernels(plan, feeds) == pytest.approx(Report.of(plan).scratch_bytes, rel=0.02, abs=SLACK)


@pytest.mark.peers  # it needs Linux
def test_scatter_copies_its_indices_where_the_profiler_cannot_see():
    def memory(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    count = 10_000_000
    graph, feeds = graph_of(ScatterAdd(0), [s.normal(10), s.integers(0, 10, count), s.normal(count)])
    plan, machine = plan_of(graph), Machine(Settings(threads=2))
    machine.run(plan, feeds)
    release_free_memory()
    before = memory("VmRSS")
    with ThreadPoolExecutor(1) as pool:
        running, most = pool.submit(machine.run, plan, feeds), 0
        while not running.done():
            most = max(most, memory("VmRSS") - before)
    assert most == pytest.approx(Report.of(plan).scratch_bytes, rel=0.2)


def test_every_formula_has_a_case():
    assert target_named("cpu").scratch.keys() == {
        ScatterAdd,
        *(type(case[0]) for case in CASES),
    }
