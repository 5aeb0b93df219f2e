"""Data-parallel ranks that each keep a shard of the optimizer's state."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

import graphc as gc
from graphc.cli.planning import compiler_of
from graphc.ops.collectives import AllReduceWait, GatherUpdates
from graphc.passes.train.sharded_state import StateShard
from tests.helpers import EXAMPLES, assert_close, cli, in_lockstep, normal
from tests.parallel import programs
from tests.parallel.test_partitioning import compiler
from tests.parallel.test_ranks import needs_mpi, run_ranks

SHARDED = gc.DataParallel(shard_optimizer=True)


@pytest.mark.parametrize("ranks", [2, 3, 4, 7])
def test_the_shards_of_any_size_make_up_the_tensor(ranks):
    for size in range(1, 60):
        shards = [np.arange(size)[StateShard(rank, ranks).span(size)] for rank in range(ranks)]
        assert {len(shard) for shard in shards} == {-(-size // ranks)}
        assert StateShard(0, ranks).joined_array(np.concatenate(shards), size).tolist() == list(range(size))


def test_each_rank_takes_adams_step_by_the_book():
    """The loss is linear, so each gradient is known. `large` is gathered alone, and the others together."""
    shapes = {"large": (601, 502), "a": (5, 2), "b": (7,), "c": (2,), "d": ()}
    slopes = {key: normal(*shape, seed=1) for key, shape in shapes.items()}

    def net(b):
        x = b.input("x", gc.f32["N"])
        return x.mean() * sum((b.param(key, gc.f32[g.shape], 0.5) * g).sum() for key, g in slopes.items())

    model, train = gc.load(net, {"N": 3}), gc.Train("output", gc.Adam(0.1, eps=1.0))
    plans = [compiler(model, train, SHARDED, 3, rank).plan() for rank in range(3)]
    assert sum(isinstance(node.op, GatherUpdates) for node in plans[0].kernels) == 2
    results = in_lockstep([plan.graph for plan in plans], [{"x": np.array([x])} for x in (1.0, 2.0, 6.0)])
    for rank, (_, updates) in enumerate(results):
        for key, slope in slopes.items():
            g = 3 * slope
            assert_close(updates[key], 0.5 - 0.1 * g / (abs(g) + 1))
            assert_close(updates[f"graphc.exp_avg.{key}"], 0.1 * g.reshape(-1)[StateShard(rank, 3).span(g.size)])


def test_the_weights_are_gathered_after_the_backward_pass_and_only_where_there_is_state():
    model = gc.load(EXAMPLES / "wide_mlp.dsl", {"N": 8})
    adam, plain = (compiler(model, gc.Train(optimizer=each), SHARDED, 2).plan() for each in (gc.Adam(), gc.SGD()))
    kinds = [type(node.op) for node in adam.kernels]
    assert AllReduceWait in kinds and AllReduceWait not in kinds[kinds.index(GatherUpdates) :]
    assert not plain.graph.has(GatherUpdates)


def test_plan_shows_the_smaller_memory_and_the_further_messages(capsys):
    words = ["plan", EXAMPLES / "mlp.dsl", "--train", "--optimizer", "adam", "--ranks", "4", "--json", "--parallel"]
    data, sharded = (json.loads(cli(capsys, *words, mode).out) for mode in ("data", "shard-optimizer"))
    weights = sum(x.nbytes for key, x in gc.load(EXAMPLES / "mlp.dsl").state_dict().items() if "running" not in key)
    assert data["state_bytes"] - sharded["state_bytes"] == pytest.approx(2 * weights * 3 / 4, rel=1e-4)
    assert sharded["sent_bytes"] - data["sent_bytes"] == pytest.approx(weights * 3 / 4, rel=1e-4)
    assert sharded["total_bytes"] < data["total_bytes"]


def test_a_plan_for_ranks_knows_a_tied_weight_by_each_name():
    def net(b):
        b.ties["head.weight"] = "body.weight"
        return gc.nn.linear(b.input("x", gc.f32["N", 3]), 3, name="body")

    train = gc.Train(freeze=["head.weight"])
    graph = compiler_of(gc.load(net, {"N": 2}), 2, target="cuda", train=train, parallel=gc.DataParallel()).plan().graph
    assert list(graph.updates) == ["body.bias"]


@needs_mpi
@pytest.mark.parametrize(
    ("ranks", "scenarios"), [(4, "a_share_of_adams_state sharded_state={}"), (2, "sharded_idle_parameters={}")]
)
def test_on_real_ranks(ranks, scenarios, tmp_path):
    result = run_ranks(ranks, *(word.format(tmp_path) for word in scenarios.split()))
    assert result.returncode == 0, result.stderr[-4000:]


@needs_mpi
def test_a_run_resumes_on_any_number_of_ranks_sharded_or_not(tmp_path):
    legs = [(4, ["sharded", "plain", "sharded"]), (3, ["sharded"]), (1, ["sharded"]), (2, ["sharded", "plain"])]
    epochs = 0
    for ranks, modes in legs:
        result = run_ranks(ranks, *(f"relay={tmp_path}={mode}={n}" for n, mode in enumerate(modes, epochs + 1)))
        assert result.returncode == 0, result.stderr[-4000:]
        epochs += len(modes)
    programs.relay_fit(programs.relay_step(None), tmp_path / "alone.safetensors", epochs)
    assert_close(*(dict(sorted(load_file(tmp_path / f"{name}.safetensors").items())) for name in ("relay", "alone")))
