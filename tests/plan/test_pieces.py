"""Running a piece of the batch at a time: it needs less memory, and changes only how sums over the batch round."""

import functools
from collections import Counter
from unittest import mock

import numpy as np
import pytest

import graphc as gc
from graphc.driver.api import compiler_for
from graphc.ir import f32
from graphc.ir.interpreter import interpret
from graphc.ops.activations import Relu
from graphc.ops.convolution import Conv, ConvTranspose, ConvWeightGrad
from graphc.ops.normalization import BatchNormTraining
from graphc.ops.pooling import MaxPool
from graphc.ops.resizing import Resize
from graphc.ops.shapes import Concat
from graphc.passes.memory import split_batch
from graphc.passes.memory.rematerialize import _Walk, plain_order
from graphc.passes.memory.timeline import Timeline
from graphc.passes.pipelines import Pipeline
from graphc.plan import Report
from graphc.targets import target_named
from tests.helpers import EXAMPLES, assert_close, assert_same, normal, poison, random_feeds
from tests.kernels.cases import Draw
from tests.kernels.harness import SEEDS, WIDTHS, graph_of, lowered, run_guarded, run_on_gpu

SAME = (1, 1), (1, 1, 1, 1), (1, 1)
TRAIN = gc.Train(optimizer=gc.SGD(0.05, momentum=0.9))


def with_sums(y):
    """Moments, which the kernel that makes `y` takes, and a mean in a kernel of its own."""
    ones = y.emitter.constant(np.ones(y.shape[1]), f32)
    normalized, mean, variance = y.emitter.emit_all(BatchNormTraining(), y, ones, ones)[:3]
    return [normalized, mean, variance, (normalized * y).mean([0, 2, 3])]


def layer(form, x, filters):
    channels = x[1]
    groups = channels if "depthwise" in form else 1
    filters = channels if groups > 1 else filters
    w = (filters, channels // groups, 3, 3)
    if "gradient" in form:
        op = ConvWeightGrad(*SAME, (3, 3), groups)
        return graph_of(lambda x, dy, w: w - op(Relu()(x), dy * 2), x=x, dy=(x[0], filters, *x[2:]), w=w)
    if form == "transposed":
        op = ConvTranspose((2, 2), *SAME[1:], (1, 0))
        return graph_of(lambda x, w: with_sums(op(x, w)), x=x, w=(channels, filters, 3, 3))
    others = {
        "pool": lambda x, w: MaxPool(*SAME, (3, 3))(x),
        "resize": lambda x, w: Resize((x.shape[2] + 3, x.shape[3] + 5), "linear", "half_pixel")(x),
        "join": lambda x, w: Concat(1)(x, Conv(*SAME)(x, w)),
    }
    return graph_of(lambda x, w: with_sums(others.get(form, Conv(*SAME, groups))(x, w)), x=x, w=w)


FORMS = ["direct", "winograd", "depthwise", "transposed", "pool", "resize", "join"]
FORMS += ["direct gradient", "winograd gradient", "depthwise gradient"]


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 3])
@pytest.mark.parametrize("form", FORMS)
def test_each_template_runs_in_pieces(form, seed, monkeypatch, quick_compiler):
    monkeypatch.setattr(split_batch, "SMALLEST_PIECE", 1)
    draw = Draw(seed, form)
    x = draw.choice([2, 3, 11, 19]), draw.randint(8, 24), draw.randint(9, 30), draw.randint(9, 40)
    graph = layer(form, x, draw.randint(8, 24))
    cost = (lambda problem, tile: -draw.random()) if "winograd" in form else (lambda *_: np.inf)
    with mock.patch("graphc.passes.cpu.select_algorithms.winograd_cost", cost):
        whole = lowered(graph)
    split = Pipeline((), target_named("cpu", 1)).apply(whole, "split-batch")
    assert len(split.nodes) > len(whole.nodes)
    feeds = {name: normal(*node.type.shape, seed=i) for i, (name, node) in enumerate(graph.inputs.items())}
    assert_close(run_guarded(split, feeds, draw.choice(WIDTHS)), interpret(graph, feeds)[0], 2e-5)


@pytest.mark.parametrize("form", ["direct", "pool", "resize"])
def test_cudas_kernels_run_in_pieces(form, cuda_device, monkeypatch):
    monkeypatch.setattr(split_batch, "SMALLEST_PIECE", 1)
    graph = layer(form, (5, 12, 9, 14), 8)
    whole = lowered(graph, "cuda")
    split = Pipeline((), target_named("cuda", 1)).apply(whole, "split-batch")
    assert len(split.nodes) > len(whole.nodes) or form == "direct"  # whose convolution is cuDNN's
    feeds = {name: normal(*node.type.shape, seed=i) for i, (name, node) in enumerate(graph.inputs.items())}
    results = run_on_gpu(split, feeds, {}) if cuda_device == "cuda" else run_guarded(split, feeds, 16, target="cuda")
    assert_close(results, interpret(graph, feeds)[0], 2e-5)


def smallest_plan(name, batch, train=TRAIN, threads=2, disable=()):
    model = gc.load(EXAMPLES / f"{name}.dsl", {"N": batch})
    return compiler_for(model, "cpu", disable, train=train, threads=threads).make_plan({"N": batch}, budget=0)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "batch", "mib"),
    [("bn_convnet", 16, 30), ("bn_convnet", 1000, 412), ("fashion", 1000, 114), ("resnet9", 16, 167)],
)
def test_the_smallest_budgets_of_the_first_release_are_met(name, batch, mib):
    assert Report.of(smallest_plan(name, batch, gc.Train(optimizer=gc.SGD()), threads=64)).total_bytes <= mib << 20


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("train", "disable"), [(None, ["select-algorithms"]), (TRAIN, [])], ids=["inference", "training"]
)
def test_a_budget_below_the_whole_batch_is_kept_and_changes_only_how_sums_round(
    train, disable, tmp_path, quick_compiler
):
    model, batch = gc.load(EXAMPLES / "fashion.dsl", {"N": 67}), 67
    least = Report.of(smallest_plan("fashion", batch, train, disable=disable)).total_bytes
    assert (
        least < 0.7 * Report.of(smallest_plan("fashion", batch, train, disable=[*disable, "split-batch"])).total_bytes
    )
    plain, lean = (gc.compile(model, "cpu", 2, train=train, disable=disable, memory_budget=x) for x in (None, least))
    assert lean.report.total_bytes == least
    feeds = random_feeds(plain.inputs, batch, 10)
    poison(lean._executor.machine)
    compare = functools.partial(assert_close, tolerance=1e-5) if train else assert_same
    compare(lean.run(feeds), plain.run(feeds))
    if train:
        exact = interpret(compiler_for(model, "cpu", train=train).graph, feeds)[1]
        for step in lean, plain:
            assert_close(weights := step.state_dict(), {key: exact[key] for key in weights}, 1e-5)
    else:
        lean.save(tmp_path / "tuned.onnx")
        again = gc.open(tmp_path / "tuned.onnx", threads=8)
        assert again.report.total_bytes <= least
        assert_same(again.run(feeds), plain.run(feeds))


def test_inference_gives_up_winograds_filters_for_a_budget_and_says_so(quick_compiler):
    model = gc.load(lambda b: gc.nn.conv2d(b.input("x", gc.f32["N", 96, 12, 12]), 96, 3, pad=1), {"N": 2})
    plain = gc.compile(model, "cpu", 2)
    budget = plain.report.state_bytes  # the filters alone
    with pytest.warns(
        UserWarning, match="no room for the filters of Winograd's convolutions; direct ones .* round differently"
    ):
        lean = gc.compile(model, "cpu", 2, memory_budget=budget)
    assert lean.report.total_bytes <= budget
    for batch in 2, 1:
        feeds = {"x": normal(batch, 96, 12, 12)}
        assert_close(lean.run(feeds), plain.run(feeds), 2e-5)
        assert lean._executor.machine.held_bytes() <= budget


def test_a_shorter_last_batch_fits_the_smallest_budget():
    def net(b):
        x = b.input("x", gc.f32["N", 3, 64, 64])
        for _ in range(2):
            x = gc.nn.relu(gc.nn.batch_norm(gc.nn.conv2d(x, 32, 3, pad=1)))
        return gc.nn.linear(gc.nn.max_pool(x, 2).mean([2, 3]), 10)

    compiler = compiler_for(gc.load(net, {"N": 16}), "cpu", train=TRAIN)
    totals = [Report.of(compiler.make_plan({"N": batch}, budget=0)).total_bytes for batch in (5, 7, 11, 13, 16)]
    assert max(totals) == totals[-1]


def test_kernels_keep_as_many_threads_as_the_budget_has_room_for():
    compiler = compiler_for(gc.load(EXAMPLES / "mlp.dsl", {"N": 512}), "cpu", train=TRAIN, threads=16)
    least = Report.of(compiler.make_plan({"N": 512}, budget=0))
    more = Report.of(compiler.make_plan({"N": 512}, least.total_bytes + 3 * least.scratch_bytes))
    assert 3 * least.scratch_bytes < more.scratch_bytes <= 4 * least.scratch_bytes
    assert more.scratch_bytes < Report.of(compiler.plan()).scratch_bytes


def test_no_order_repeats_a_node_that_must_run_once():
    """Pieces share many values, so here a value is often rebuilt sooner than the one that was to need it."""
    compiler = compiler_for(gc.load(EXAMPLES / "resnet9.dsl", {"N": 2}), "cpu", train=gc.Train(optimizer=gc.SGD()))
    pipeline = compiler.options.pipeline()
    graph = pipeline.apply(pipeline.lower(compiler.graph_at({"N": 2})), "insert-copies")
    graph = pipeline.apply(pipeline.apply(graph, "schedule", recomputes=True), "split-batch")
    timeline = Timeline(pipeline.apply(graph, "schedule", keeps_order=True), pipeline.target)
    orders = [_Walk(timeline, share * plain_order(timeline).peak, False).run() for share in np.linspace(0.2, 0.8, 25)]
    repeated = {step for order in orders if order for step, count in Counter(order.steps).items() if count > 1}
    assert repeated and all(timeline.repeatable[step] for step in repeated)
