"""The kernels of ops that are not fused, against the interpreter, with every buffer against a page that may not be touched."""

import dataclasses
from typing import get_args

import numpy as np
import pytest

import graphc as gc
from graphc.ir import Samples, SeveralResults
from graphc.ops.activations import Softmax, Tanh
from graphc.ops.elementwise import Abs, Add, Cast, Cos, Div, Exp, Fmod, Log, Mod, Mul, Neg, Pow, Sin, Sub
from graphc.ops.indexing import Gather, GatherElements, ScatterAdd
from graphc.ops.indexing_nd import GatherND, ScatterND
from graphc.ops.matmul import Gemm, MatMul, TransposedMatMul
from graphc.ops.normalization import LayerNorm
from graphc.ops.ordering import CumSum, TopK
from graphc.ops.reductions import ArgMax, ReduceMax, ReduceMin, ReduceSum
from graphc.ops.resizing import Resize, Rounding, Transform
from graphc.ops.shapes import Broadcast, Concat, Iota, Pad, Slice, Transpose
from graphc.passes.pipelines import Pipeline
from graphc.runtime.libraries import libraries
from graphc.targets import target_named
from graphc.targets.fusion.loop_nests import nests_of
from tests.helpers import EXAMPLES, assert_all_generated, assert_close, assert_same, graph_of, normal
from tests.kernels.hard_numbers import assert_within_steps, hard_angles, hard_powers
from tests.kernels.harness import WIDTHS
from tests.ops.test_every_op import PLAIN
from tools.fuzz.guards import GuardedMachine


def plan_of(graph):
    """The graph's nodes as they are, each with its generated kernel."""
    return Pipeline(["reuse", "in-place"], target_named("cpu", 3).with_eager_fallback()).plan(graph)


def results_of(cases, monkeypatch):
    """All cases are compiled together, which is much faster."""
    monkeypatch.setattr("graphc.runtime.calls.LEAST_SHARED_NANOSECONDS", 0)
    graphs = [graph_of(op, list(map(np.array, arrays))) for op, *arrays in cases]
    plans = [plan_of(graph) for graph, _ in graphs]
    libraries().addresses(kernel.source for plan in plans for kernel in plan.generated.values())
    for number, (plan, (_, feeds), (op, *_)) in enumerate(zip(plans, graphs, cases, strict=True)):
        assert list(plan.generated) == plan.kernels, op
        yield GuardedMachine(3, at_end=number % 2).run(plan, feeds)


def check(cases, monkeypatch, tolerance=0):
    for actual, (op, *arrays) in zip(results_of(cases, monkeypatch), cases, strict=True):
        with np.errstate(all="ignore"):
            ys = op.evaluate_all(*arrays) if isinstance(op, SeveralResults) else [op.evaluate(*arrays)]
            expected = {name: np.asarray(y).astype(actual[name].dtype) for name, y in zip(actual, ys, strict=True)}
        assert_close(actual, expected, tolerance) if tolerance else assert_same(actual, expected)


def has_nests(op, arrays):
    return nests_of(graph_of(op, arrays)[0].outputs["y"]) is not None


def test_the_examples_of_ops(monkeypatch):
    cases = [(op, *arrays) for cls in PLAIN for op, *arrays in cls.examples(Samples()) if has_nests(op, arrays)]
    names = {op.name for op, *_ in cases}
    assert {"gather", "scatter_add", "gather_nd", "pad", "where", "mod", "cast", "concat"} <= names
    check(cases, monkeypatch)


def large_cases():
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
    return [(op, *map(np.ascontiguousarray, arrays)) for op, *arrays in cases]


def test_tasks_that_start_and_end_inside_rows(monkeypatch):
    check(large_cases(), monkeypatch)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integers_at_the_ends_of_their_range(dtype, monkeypatch):
    ends = np.iinfo(dtype)
    a = np.array([ends.min, ends.min + 1, -7, -1, 1, 2, 7, ends.max], dtype)
    check([(Neg(), a), (Abs(), a), *((op(), a[:, None], a) for op in (Add, Sub, Mul, Div, Mod))], monkeypatch)


@pytest.mark.parametrize("width", WIDTHS[1:])
def test_the_functions_of_doubles_over_their_whole_range(width, monkeypatch):
    monkeypatch.setenv("GRAPHC_VECTOR_WIDTH", str(width))
    x, pairs = hard_angles(np.float64), hard_powers(np.float64)
    cases = [*((op(), x) for op in (Exp, Log, Tanh, Sin, Cos)), (Pow(), *pairs), (Fmod(), *pairs), (Fmod(), x, x[::-1])]
    for results, (op, *arrays) in zip(results_of(cases, monkeypatch), cases, strict=True):
        assert_within_steps(results["y"], type(op).function, arrays, 0 if op == Fmod() else 4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_cube_is_two_products(dtype):
    def net(b):
        return {"y": b.input("x", gc.ir.TensorType.of(x)) ** 3, "fused": gc.nn.tanh(b.input("other", gc.f32[1]))}

    x = normal(1000).astype(dtype) / 3
    assert_same({"y": gc.compile(gc.load(net), "cpu").run({"x": x, "other": normal(1)})["y"]}, {"y": x * x * x})


def test_casts_of_every_16_bit_float_and_of_the_floats_between(monkeypatch):
    cases = []
    for dtype in gc.f16, gc.bf16:
        every = np.arange(1 << 16, dtype=np.uint16).view(dtype.numpy)
        with np.errstate(all="ignore"):
            ties = (every[1:].astype(np.float32) / 2 + every[:-1].astype(np.float32) / 2).view(np.uint32)
        floats = np.concatenate([ties - 1, ties, ties + 1, np.array([65519.996, 65520, 3.4e38], "f").view(np.uint32)])
        cases += [(Cast(gc.f32), every), (Cast(gc.boolean), every), (Cast(dtype), floats.view(np.float32))]
    check(cases, monkeypatch)


def whole_numbers(dtype, *shape):
    """Their sums are exact in any order. Those of integers wrap around."""
    high = 50 if np.dtype(dtype).kind == "f" else np.iinfo(dtype).max
    return np.random.default_rng(sum(shape)).integers(-high, high, shape).astype(dtype)


SOME_TYPES = [np.float64, *(pytest.param(each, marks=pytest.mark.sweep) for each in (np.float32, np.int32, np.int64))]


@pytest.mark.parametrize("dtype", SOME_TYPES)
def test_reductions_running_sums_and_sorts_in_several_tasks(dtype, monkeypatch):
    x = whole_numbers(dtype, 3, 5, 37, 2, 131)
    cases = [(ReduceSum(axes), x) for axes in [(4,), (2,), (0, 2), (0, 2, 4), (0, 1, 2, 3, 4)]]
    cases += [(CumSum(2, True, True), x), (CumSum(4), x)]
    if x.dtype.kind == "f":
        x = np.where(x > 48, np.nan, np.where(x < -48, np.copysign(np.inf, x[::-1]), np.where(x == 1, -0.0, x)))
    cases += [(op, x) for op in (ReduceMax((4,)), ReduceMin((1, 3)), ArgMax(2), ArgMax(4))]
    cases += [
        (TopK(axis, count, count % 2 == 1), x) for axis, count in [(4, 1), (4, 9), (4, 65), (4, 131), (2, 4), (2, 36)]
    ]
    cases += [(TopK(0, count), np.sort(x.ravel())) for count in (3, 5000, x.size)]
    check(cases, monkeypatch)


def test_a_top_k_whose_indices_nothing_reads():
    graph, feeds = graph_of(TopK(1, 3), [x := normal(4, 50)])
    plan = plan_of(dataclasses.replace(graph, outputs={"y": graph.outputs["y"]}).pruned())
    assert_same(GuardedMachine(1, at_end=True).run(plan, feeds), {"y": -np.sort(-x)[:, :3]})


@pytest.mark.parametrize("dtype", [each for each in SOME_TYPES if each is not SOME_TYPES[1]])
def test_products_of_several_blocks(dtype, monkeypatch):
    a, b = whole_numbers(dtype, 2, 1, 103, 261), whole_numbers(dtype, 3, 261, 277)
    cases = [(MatMul(), a, b), (MatMul(), a[:, :, :1], b), (MatMul(), a[..., :0], b[:, :0]), (MatMul(), a, b[0])]
    cases += [(MatMul(), a, b[..., :1]), (MatMul(), a, b[0, :, :1])]
    if a.dtype.kind == "f":
        cases += [(TransposedMatMul(True, True), b, a), (Gemm(False, True), a[0, 0], a[1, 0], b[0, 0, :103])]
    check(cases, monkeypatch)


@pytest.mark.sweep
def test_every_way_to_resize(monkeypatch):
    x, cases = normal(2, 3, 9, 14, 37), []
    for transform in get_args(Transform):
        cases += [(Resize((18, 7, 74), "nearest", transform, rounding), x) for rounding in get_args(Rounding)]
        cases += [(Resize((1, 31, 50), "linear", transform), x), (Resize((20, 9), "cubic", transform), x[0])]
        cases += [(Resize((55,), "linear", transform, scales=(1.5,)), x[0, 0])]
    check(cases, monkeypatch, 2e-6)


def test_the_softmax_and_the_layer_norm_of_doubles(monkeypatch):
    x = normal(40, 9, 133).astype(float) + 1000
    x[0, 0, 0], x[1, 1, 1] = -np.inf, np.nan
    check([(Softmax(1), x), (Softmax(2), x), (LayerNorm(), x[2:], x[2] - 1000, x[3] - 1000)], monkeypatch, 1e-11)


@pytest.mark.sweep
def test_a_program_with_open_sizes_that_become_one(quick_compiler):
    def net(b):
        x, image = b.input("x", gc.f64["N", "T", "C"]), b.input("image", gc.f32["N", 2, "T", "C"])
        _, length, channels = x.node.type.shape
        values, indices = x.emitter.emit_all(TopK(1, length // 2 + 1), x)
        resized = Resize((2 * length, channels + 1), "cubic")(gc.nn.tanh(image))
        products = x @ x.transpose(0, 2, 1)
        return values, indices, resized, products, x.mean((0, 2)), CumSum(1)(x), ArgMax(1)(x), Softmax(1)(x)

    generated, stock = (gc.compile(gc.load(net), "cpu", kernels=kernels) for kernels in ("generated", "stock"))
    for n, t, c in (3, 6, 4), (3, 5, 4), (2, 190, 150), (2, 129, 131), (1, 1, 1), (2, 7, 1):
        feeds = {"x": normal(n, t, c).astype(float), "image": normal(n, 2, t, c)}
        assert_close(generated.run(feeds), stock.run(feeds))
    assert_all_generated(generated)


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
