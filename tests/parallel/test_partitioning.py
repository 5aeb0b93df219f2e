"""Each rank's lowered graph, run in lockstep in float64 without MPI, against the unsplit step."""

import itertools
import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import graphc as gc
from graphc.driver.api import compiler_for
from graphc.driver.compiling.options import Options
from graphc.driver.ranks.api import rank_compiler
from graphc.driver.ranks.compiler import Rank
from graphc.frontend.model import definition_of, with_dims
from graphc.ir.interpreter import interpret
from graphc.ops.collectives import AllReduceStart, AllReduceWait
from graphc.passes.parallel import search
from graphc.passes.parallel.costs import Network, StrategyCosts
from graphc.passes.parallel.strategies import Batch
from graphc.passes.pipelines import Pipeline
from graphc.targets import target_named
from graphc.targets.portable import PORTABLE
from tests.helpers import EXAMPLES, cli, in_lockstep, load_text, random_feeds
from tests.parallel.programs import random_network

pytestmark = pytest.mark.usefixtures("quick_compiler")

nn = gc.nn


def compiler(model, train, mode, ranks, rank=0, budget=None, target="cuda"):
    return rank_compiler(
        definition_of(model),
        train,
        Options(target_named(target, 8 * (target == "cpu")), memory_budget=budget),
        mode,
        Rank(rank, ranks),
    )


def check_against_one_process(model, train, mode, ranks, batch):
    compilers = [compiler(model, train, mode, ranks, rank) for rank in range(ranks)]
    plans = [each.plan({"N": batch}) for each in compilers]
    feeds = random_feeds(compilers[0].inputs, batch, 4)
    parts = [
        {name: x[each.shards[plan].boxes[name]] for name, x in feeds.items()}
        for each, plan in zip(compilers, plans, strict=True)
    ]
    outputs, updates = interpret(
        compiler_for(with_dims(model, {"N": batch}), "portable", train=train).graph.bind({"N": batch}),
        feeds,
    )
    for rank, (own_outputs, own_updates) in enumerate(in_lockstep([plan.graph for plan in plans], parts)):
        assert own_outputs.keys() == outputs.keys() and own_updates.keys() == updates.keys()
        own = {key: x[compilers[rank].sharding_of(key).box(gc.f32[x.shape], rank)] for key, x in updates.items()}
        for name, expected in (outputs | own).items():
            np.testing.assert_allclose((own_outputs | own_updates)[name], expected, rtol=1e-5, atol=1e-5, err_msg=name)
    return plans[0]


@pytest.mark.sweep
@settings(max_examples=settings().max_examples // 2)
@given(st.integers(0, 10**6), st.sampled_from([2, 3, 4, 6]), st.sampled_from([12, 12, 12, 7, 2]))
def test_random_splits_give_the_unsplit_step(seed, ranks, batch):
    """The splits are valid at 12 rows. Other batches are the short last ones of an epoch."""
    train = gc.Train("loss", gc.SGD(0.1, momentum=0.9, clip_norm=0.5), gradients=["*"])
    check_against_one_process(gc.load(random_network(seed, ranks, 12), {"N": 12}), train, gc.SemiAuto(), ranks, batch)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("mode", [gc.Auto(1e12, 0), gc.DataParallel(sync_bn=True)], ids=["auto", "data"])
def test_other_modes_give_the_unsplit_step(seed, mode):
    model = gc.load(random_network(seed, 4, 12), {"N": 12})
    check_against_one_process(
        model, gc.Train("loss", gc.Adam(eps=1e-3)) if seed else None, mode, 4, [12, 9, 3][seed % 3]
    )


def test_random_splits_use_every_collective():
    plans = (
        compiler(gc.load(random_network(seed, 4, 12), {"N": 12}), gc.Train("loss"), gc.SemiAuto(), 4).plan()
        for seed in range(12)
    )
    assert {node.op.name for plan in plans for node in plan.kernels} >= {
        "all_reduce",
        "all_gather",
        "reduce_scatter",
        "all_to_all",
    }


def test_gradients_travel_while_the_backward_pass_goes_on():
    plan = compiler(
        gc.load(EXAMPLES / "bn_convnet.dsl", {"N": 8}), gc.Train(), gc.DataParallel(), 2, target="cpu"
    ).plan()
    starts, waits = (
        [i for i, node in enumerate(plan.kernels) if type(node.op) is kind] for kind in (AllReduceStart, AllReduceWait)
    )
    assert 2 <= len(starts) == len(waits) <= 5
    assert any(node.op.products(node.type, *node.input_types) for node in plan.kernels[starts[0] : waits[0]])
    assert (
        plan.address(plan.kernels[starts[0]])
        == plan.address(plan.kernels[starts[0]].inputs[0])
        == plan.address(plan.kernels[waits[0]])
    )


@pytest.mark.parametrize("joined", ["mean", "sum"])
@pytest.mark.parametrize("loss", [lambda y: (y * y).sum() / 6, lambda y: abs((y * y).sum()), lambda y: y.mean()])
def test_a_loss_of_the_users_own_gets_its_true_gradient_when_synchronized(loss, joined):
    model = gc.load(lambda b: nn.linear(b.input("x", gc.f32["N", 3]), 2))
    check_against_one_process(model, gc.Train(loss, gc.SGD(0.1)), gc.DataParallel(True, joined), 2, 6)


@pytest.mark.parametrize("train", [None, gc.Train(gc.MSE(), gc.SGD(0.1))])
def test_the_batch_is_the_axis_that_the_outputs_have(train):
    def net(b):
        keys, x = b.input("keys", gc.f32["K", 3]), b.input("x", gc.f32["N", 3])
        return nn.softmax(nn.linear(x, 3) @ keys.transpose()) @ keys

    assert compiler(gc.load(net), train, gc.DataParallel(), 2).batched == ["x", *["label"] * bool(train)]


def test_prediction_is_that_of_one_process_even_where_rows_mix():
    model = gc.load(lambda b: (x := b.input("x", gc.f32["N", 3])) - x.mean(0))
    check_against_one_process(model, None, gc.DataParallel(), 2, 5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("linear(x, 8, split=[2, 1])", "is not a split strategy"),
        ("linear(x, 8, split=[[0, 1]])", "counts from 1"),
        ("linear(x, 8, split=[[2]])", r"one count for each axis of f32\[N, 6\]"),
        ("relu(x, split=[[2, 1], [2, 1]])", "too many entries"),
        ("linear(x, 8, split=[[1, 4]])", r"4 parts do not divide axis 1 of f32\[N, 6\]"),
        ("relu(x, split=[[4, 1]])", r"4 parts do not divide axis 0 of f32\[6, 6\]"),
        ("relu(x, split=[[1, 3]])", "3 parts, which do not divide 4 ranks"),
        ("linear(x, 8, split=[[2, 2], [2, 2]])", "8 parts, which do not divide 4 ranks"),
        ("linear(x, 8, split=[[1, 2], [1, 1]])", "has 1 parts, and the axis that it meets has 2"),
        ("max(x, axes=[1], split=[[1, 2]])", "cannot be split on axis 1"),
    ],
)
def test_a_wrong_split_is_a_located_error(folder, call, message):
    with pytest.raises(gc.GraphcError, match=rf"{message}[^$]*net.dsl:2:10"):
        model = load_text(folder, f"model m[N](x: f32[N, 6]) -> y {{\n  return {call}\n}}", dims={"N": 6})
        compiler(model, None, gc.SemiAuto(), 4)


def chain(widths, residual):
    def net(b):
        x = b.input("x", gc.f32["N", widths[0]])
        y = nn.linear(x, widths[1], bias=False)
        return (y + nn.relu(y) if residual else nn.linear(y, widths[2], bias=False)).sum()

    return net


@settings(max_examples=settings().max_examples // 4)
@given(
    st.tuples(*[st.sampled_from([2, 64, 4096])] * 3),
    st.booleans(),
    st.sampled_from([2, 512]),
    st.sampled_from([1e8, 1e11]),
    st.booleans(),
)
def test_the_search_equals_brute_force(widths, residual, batch, bandwidth, trains):
    model = gc.load(chain(widths, residual))
    graph = Pipeline().before_training(definition_of(model).inference.first.bind({"N": batch}))
    costs, choices = (
        StrategyCosts(graph, PORTABLE, 2, Network(bandwidth, 1e-6), trains),
        search.options(graph, Batch(batch, ["x"]), 2, {}),
    )
    assert math.prod(map(len, choices.values())) > 500
    least = min(costs.total(dict(zip(choices, picks, strict=True))) for picks in itertools.product(*choices.values()))
    assert costs.total(search.Search(costs, choices).best()) == pytest.approx(least, rel=1e-9)


@pytest.mark.parametrize("table", [search.LARGEST_TABLE, 100])
@pytest.mark.parametrize(("name", "batch"), [("mlp", 32), ("bn_prelu", 32), ("resnet9", 8)])
def test_the_search_is_never_costlier_than_data_parallelism(name, batch, table, monkeypatch):
    monkeypatch.setattr(search, "LARGEST_TABLE", table)
    found = compiler(gc.load(EXAMPLES / f"{name}.dsl", {"N": batch}), gc.Train(), gc.Auto(), 8)
    shards = found.shards[found.plan()]
    costs = found.costs(shards.whole, Network(gc.Auto().bandwidth, gc.Auto().latency))
    data = {node: each[0] for node, each in search.options(shards.whole, Batch(batch, found.batched), 8, {}).items()}
    assert costs.total(shards.strategies) <= costs.total(data) * (1 + 1e-9)


def test_a_budget_splits_the_weights_and_an_impossible_one_names_the_smallest():
    model, train = gc.load(chain((1024, 1024, 1024), False), {"N": 512}), gc.Train("output", gc.Adam())
    slow_start = gc.Auto(latency=1)  # so the fastest plan sends only gradients
    assert gc.Report.of(compiler(model, train, slow_start, 4).plan()).state_bytes > 11 << 20
    with pytest.raises(gc.GraphcError, match=r"smallest budget that works is (\d+)") as caught:
        compiler(model, train, slow_start, 4, budget="1MiB").plan()
    least = int(str(caught.value).split("works is ")[1].split()[0])
    report = gc.Report.of(compiler(model, train, slow_start, 4, budget=least).plan())
    assert report.total_bytes == least and report.state_bytes < 7 << 20


def test_plan_forecasts_a_run_without_starting_ranks(capsys):
    words = ["plan", EXAMPLES / "mlp.dsl", "--dim", "N=128", "--train", "--ranks", "64"]
    data, auto = (
        json.loads(cli(capsys, *words, "--parallel", mode, "--bandwidth", "1GB", "--json").out)
        for mode in ("data", "auto")
    )
    parameters = 4 * sum(
        x.size for key, x in gc.load(EXAMPLES / "mlp.dsl").state_dict().items() if "running" not in key
    )
    assert data["sent_bytes"] == pytest.approx(2 * parameters * 63 / 64, rel=0.02)
    assert data["layers"][0] == {"layer": "fc1", "op": "gemm", "split": [[64, 1], [1, 1], [1]], "sent_bytes": 0}
    assert auto["sent_bytes"] < data["sent_bytes"] and auto["predicted_seconds"] < data["predicted_seconds"]
    text = cli(capsys, *words, "--parallel", "auto").out
    assert all(part in text for part in ("2 GB/s", "fc1", "predicted time", "for each rank"))
