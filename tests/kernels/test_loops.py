"""The kernels of loop nests against the interpreter, with every buffer against a page that may not be touched."""

import dataclasses

import numpy as np
import pytest

import graphc as gc
from graphc.ir import Op, Samples
from graphc.ops.elementwise import Abs, Add, Div, Mod, Mul, Neg, Sub
from graphc.ops.indexing import Gather, GatherElements, ScatterAdd
from graphc.ops.indexing_nd import GatherND, ScatterND
from graphc.ops.random import RandomBits
from graphc.ops.shapes import Broadcast, Concat, Iota, Pad, Slice, Transpose
from graphc.passes.pipelines import Pipeline
from graphc.runtime.libraries import libraries
from graphc.targets import target_named
from graphc.targets.fusion.loop_nests import nests_of
from tests.helpers import EXAMPLES, assert_same, graph_of, normal
from tests.ops.test_every_op import PLAIN, examples_in_each_dtype
from tools.fuzz.guards import GuardedMachine


def plan_of(graph, threads=3):
    """The graph's nodes as they are, each with the kernel of its nests."""
    target = target_named("cpu", threads)
    target = dataclasses.replace(target, generators={Op: target.fallback})
    return Pipeline(["reuse", "in-place"], target).plan(graph)


def check(cases, monkeypatch):
    """All cases are compiled together, which is much faster."""
    monkeypatch.setattr("graphc.runtime.calls.LEAST_SHARED_NANOSECONDS", 0)
    graphs = [graph_of(op, arrays) for op, *arrays in cases]
    plans = [plan_of(graph) for graph, _ in graphs]
    libraries().addresses(kernel.source for plan in plans for kernel in plan.generated.values())
    for number, (plan, (graph, feeds), (op, *arrays)) in enumerate(zip(plans, graphs, cases, strict=True)):
        assert list(plan.generated) == plan.kernels, op
        with np.errstate(all="ignore"):
            expected = {"y": np.asarray(op.evaluate(*arrays)).astype(graph.outputs["y"].type.dtype.numpy)}
        assert_same(GuardedMachine(3, at_end=number % 2).run(plan, feeds), expected)


def has_nests(op, arrays):
    return nests_of(graph_of(op, arrays)[0].outputs["y"]) is not None


@pytest.mark.parametrize("each_dtype", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_the_examples_of_ops(each_dtype, monkeypatch):
    cases = [example for cls in PLAIN for example in cls.examples(Samples())]
    if each_dtype:
        classes = (cls for cls in PLAIN if cls.operands and cls is not RandomBits)
        cases = [(op, *arrays) for cls in classes for op, _, arrays in examples_in_each_dtype(cls)]
    cases = [(op, *arrays) for op, *arrays in cases if has_nests(op, arrays)]
    assert {"gather", "scatter_add", "gather_nd", "pad", "where", "mod", "cast", "concat"} <= {
        op.name for op, *_ in cases
    }
    check(cases, monkeypatch)


def test_tasks_that_start_and_end_inside_rows(monkeypatch):
    rng, x = np.random.default_rng(0), normal(7, 131, 113)
    indices = rng.integers(-131, 131, (7, 150, 113))
    cases = [
        (Add(), x, normal(131, 1)),
        (Transpose((2, 0, 1)), x),
        (Slice(1, 130, 66, -2), normal(11, 131, 113)),
        (Broadcast((3, 7, 131, 113)), x[:, :1]),
        (Concat(1), x, x[:, :1], x[:, :40]),
        (Pad((1, 0, 2), (0, 3, 1), -0.0), x),
        (Gather(1), x, indices[0, :, :2]),
        (Gather(2), x, indices[0, 0] % 113),
        (GatherElements(1), x, indices),
        (ScatterAdd(1), x.round(), indices, normal(7, 150, 113).round()),
        (GatherND(1), x, indices[..., :1]),
        (Iota(100_003),),
    ]
    check([(op, *map(np.ascontiguousarray, arrays)) for op, *arrays in cases], monkeypatch)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integers_at_the_ends_of_their_range(dtype, monkeypatch):
    ends = np.iinfo(dtype)
    a = np.array([ends.min, ends.min + 1, -7, -1, 1, 2, 7, ends.max], dtype)
    check([(Neg(), a), (Abs(), a), *((op(), a[:, None], a) for op in (Add, Sub, Mul, Div, Mod))], monkeypatch)


def test_one_kernel_serves_all_sizes():
    graph, _ = graph_of(Gather(0), [normal(5, 3), np.array([4, 0, -1])])
    other, _ = graph_of(Gather(0), [np.zeros((70, 9), np.int32), np.zeros((4, 2), np.int64)])
    sources = {kernel.source for each in (graph, other) for kernel in plan_of(each).generated.values()}
    assert len(sources) == 1


@pytest.mark.parametrize("index", [3, -4, 2**62])
@pytest.mark.parametrize("op", [GatherND(), ScatterND()], ids=["gather", "scatter"])
def test_an_index_out_of_range_fails_the_run(op, index):
    graph, feeds = graph_of(op, [normal(3, 4), np.array([[1], [index]]), normal(2, 4)][: len(op.operands)])
    with pytest.raises(gc.GraphcError, match="an index is out of range"):
        GuardedMachine(1, at_end=True).run(plan_of(graph), feeds)


def test_a_step_of_a_convolutional_network_is_one_table_of_calls():
    step = gc.compile(gc.load(EXAMPLES / "fashion.dsl", {"N": 4}), "cpu", train=gc.Train())
    ((plan, loaded),) = step._executor.machine.loaded.items()
    assert list(plan.generated) == plan.kernels and [len(segment.kernels) for segment in loaded.segments] == [1]
