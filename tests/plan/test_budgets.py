"""Recomputation, budgets and the largest batch."""

import functools
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import graphc as gc
from graphc.driver.api import compiler_for
from graphc.driver.compiling import capacity
from graphc.plan import Report
from graphc.runtime.cpu import Cpu
from graphc.runtime.host import available_bytes
from tests.helpers import EXAMPLES, assert_same, f32, poison, random_feeds

nn = gc.nn
TRAIN = gc.Train(optimizer=gc.SGD(0.05, momentum=0.9))


def deep(b):
    x = nn.conv2d(b.input("image", gc.f32["N", 3, 16, 16]), 16, 3, pad=1)
    for _ in range(4):
        x = x + nn.conv2d(nn.relu(nn.batch_norm(x)), 16, 1)
    return nn.linear(nn.dropout(nn.max_pool(x, 2), 0.1).mean([2, 3]), 2)


def smallest_budget(model, train, device="cpu", kernels="auto"):
    with pytest.raises(gc.GraphcError, match="over the budget") as caught:
        gc.compile(model, device, train=train, memory_budget=1, kernels=kernels)
    return int(re.search(r"smallest budget that works is (\d+) bytes", str(caught.value))[1])


@pytest.mark.parametrize("kernels", ["auto", "stock"])
def test_a_budget_changes_memory_and_no_bit_of_the_results(device, kernels):
    model, compile = gc.load(deep, {"N": 16}), functools.partial(gc.compile, train=TRAIN, kernels=kernels)
    least = smallest_budget(model, TRAIN, device, kernels)
    whole = compile(model, device, disable=["rematerialize"])
    steps = [compile(model, device, memory_budget=budget) for budget in (None, least)]
    assert least == steps[1].report.total_bytes < 0.8 * steps[0].report.total_bytes
    # Fused kernels store none of the cheap values in the first place.
    assert steps[0].report.total_bytes <= (0.8 if kernels == "stock" else 1) * whole.report.total_bytes
    for seed in range(3):
        feeds = random_feeds(whole.inputs, 16, seed=seed)
        expected = whole.run(feeds)
        for step in steps:
            poison(step._executor.machine)
            check(step.run(feeds), expected, device)
    for step in steps:
        check(step.state_dict(), whole.state_dict(), device)
    with pytest.raises(gc.GraphcError, match="over the budget"):
        compile(model, device, memory_budget=least - 1)


def check(actual, expected, device):
    """cuDNN adds in no fixed order."""
    if device == "cpu":
        assert_same(actual, expected)
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-3, atol=1e-4)


def test_a_budget_with_no_room_for_the_workspaces_of_cuda_takes_stock_kernels():
    model = gc.load(deep, {"N": 16})
    assert compiler_for(model, "cuda", train=TRAIN, memory_budget="64MiB").plan().generated
    with pytest.warns(UserWarning, match="no room for the workspaces"):
        plan = compiler_for(model, "cuda", train=TRAIN, memory_budget="8MiB").plan()
    assert not plan.generated and Report.of(plan).total_bytes <= 8 << 20
    with pytest.raises(gc.GraphcError, match="over the budget") as refusal:
        compiler_for(model, "cuda", train=TRAIN, memory_budget="8KiB").plan()
    assert int(re.search(r"works is (\d+) bytes", str(refusal.value))[1]) <= Report.of(plan).total_bytes


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("target", "kernels", "batch", "levels"),
    [("cpu", "auto", 16, 3), ("cuda", "stock", 16, 3), ("cuda", "auto", 4096, 2)],
)
def test_a_lower_budget_never_gives_a_higher_peak(target, kernels, batch, levels):
    compiler = compiler_for(gc.load(deep, {"N": batch}), target, train=TRAIN, kernels=kernels)
    most = Report.of(compiler.plan()).total_bytes
    totals = [
        Report.of(compiler.make_plan({"N": batch}, int(most * share))).total_bytes for share in np.linspace(1, 0.3, 8)
    ]
    assert totals == sorted(totals, reverse=True) and len(set(totals)) >= levels


def test_statistics_move_once_when_batch_norm_is_recomputed():
    def net(b):
        y = nn.batch_norm(b.input("x", gc.f32[2 << 14, 1]), name="bn")
        return functools.reduce(lambda x, _: nn.sin(x), range(8), y) * y

    model, train = gc.load(net), gc.Train(lambda y: y.sum())
    step = gc.compile(
        model, "cpu", train=train, memory_budget=smallest_budget(model, train, kernels="stock"), kernels="stock"
    )
    factor = [
        node
        for node in step._executor.plans.plan().kernels
        if node.op.name == "add" and node.origin.scope == "bn" and node.type.size > 1
    ]
    assert len(factor) > 1
    step.run({"x": np.tile(f32([1], [3]), (1 << 14, 1))})
    state = step.state_dict()
    assert (state["bn.running_mean"].item(), state["bn.running_var"].item()) == pytest.approx((0.2, 1.0), rel=1e-4)


@pytest.mark.sweep
def test_recomputing_convolutions_keeps_the_results():
    model = gc.load(EXAMPLES / "bn_convnet.dsl", {"N": 40})
    plain = gc.compile(model, "cpu", train=TRAIN)
    lean = gc.compile(model, "cpu", train=TRAIN, memory_budget=int(plain.report.total_bytes * 0.85))
    feeds = random_feeds(plain.inputs, 40, 10)
    poison(lean._executor.machine)
    assert_same(lean.run(feeds), plain.run(feeds))
    assert_same(lean.state_dict(), plain.state_dict())


@pytest.mark.sweep
@pytest.mark.parametrize("train", [None, TRAIN])
def test_the_largest_batch_fits_and_the_next_does_not(train):
    def total(batch, budget=None):
        return Report.of(
            compiler_for(gc.load(deep, {"N": batch}), "cpu", memory_budget=budget, train=train).plan()
        ).total_bytes

    batch = gc.max_batch(gc.load(deep), "6MiB", train, target="cpu")
    assert total(batch) <= 6 << 20 < total(batch + 1)
    if train:
        more = gc.max_batch(gc.load(deep), "6MiB", train, recompute=True, target="cpu")
        assert more > batch and total(more, "6MiB") <= 6 << 20


def test_cuda_leaves_a_margin_and_models_that_cannot_fit_say_so():
    model = gc.load(EXAMPLES / "mlp.dsl")
    assert gc.max_batch(model, "1GiB", target="cuda") < 0.25 * gc.max_batch(model, "1GiB", target="cpu")
    with pytest.raises(gc.GraphcError, match=r"no batch fits in 1.00 KiB: N=1 needs"):
        gc.max_batch(model, "1KiB", target="cpu")
    with pytest.raises(gc.GraphcError, match="no named batch dimension"):
        gc.max_batch(gc.load(lambda b: b.input("x", gc.f32[4]) * 2), "1GiB")


@given(st.integers(1, 10**4), st.integers(0, 10**6), st.integers(1, 64), st.integers(0, 10**9))
def test_the_search_ends_at_the_edge(slope, fixed, stair, room):
    def total(size):
        return fixed + slope * stair * -(-size // stair)

    size = capacity._search(total, (1, total(1)), total(1) + room, 0)
    assert total(size) <= total(1) + room < total(size + 1)


@pytest.mark.parametrize(
    ("source", "batch", "words"),
    [
        ("bn_convnet", 4096, r"activations take .* for \S+ \(\S+bn_convnet.dsl:\d+\)(.|\n)*a memory budget"),
        ("wide_mlp", 1, r"weights and state take .* for \S+weight(.|\n)*freeze layers"),
    ],
)
def test_a_plan_that_is_too_large_says_what_takes_most_and_what_to_try(monkeypatch, source, batch, words):
    monkeypatch.setattr(Cpu, "free_bytes", lambda device: 1 << 20)
    with pytest.raises(gc.GraphcError, match=words):
        gc.compile(gc.load(EXAMPLES / f"{source}.dsl", {"N": batch}), "cpu", train=gc.Train(), kernels="stock")


def test_a_plan_larger_than_the_machine_is_refused_with_a_batch_that_fits(monkeypatch):
    monkeypatch.setattr(Cpu, "free_bytes", lambda device: 20 << 20)
    with pytest.raises(gc.GraphcError, match=r"only 20.00 MiB is available") as caught:
        gc.compile(gc.load(EXAMPLES / "mlp.dsl", {"N": 10**9}), "cpu")
    batch = int(re.search(r"N=(\d+) would fit", str(caught.value))[1])
    program = gc.compile(gc.load(EXAMPLES / "mlp.dsl", {"N": batch}), "cpu")
    assert 10 << 20 < program.report.total_bytes <= 20 << 20
    with pytest.raises(gc.GraphcError, match="is available"):
        program.run({"image": np.broadcast_to(np.float32(0), (10**7, 784))})


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 3072),
        (
            {
                "proc/self/cgroup": "0::/a/b",
                "sys/fs/cgroup/a/b/memory.max": "max",
                "sys/fs/cgroup/a/memory.max": "900",
                "sys/fs/cgroup/a/memory.current": "500",
                "sys/fs/cgroup/a/memory.stat": "anon 400\ninactive_file 70\nactive_file 30",
            },
            500,
        ),
        (
            {
                "proc/self/cgroup": "4:memory:/docker/x",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "900",
                "sys/fs/cgroup/memory/memory.usage_in_bytes": "200",
            },
            700,
        ),
        ({"proc/self/limits": "Max address space   2000   unlimited", "proc/self/status": "VmSize:\t1 kB"}, 976),
    ],
)
def test_available_memory_heeds_limits(tmp_path, files, expected):
    assert available_bytes(tmp_path) is None
    for name, text in {"proc/meminfo": "MemTotal: 9 kB\nMemAvailable: 2 kB\nSwapFree: 1 kB", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_bytes(tmp_path) == expected


@pytest.mark.sweep
@pytest.mark.parametrize("train", [None, TRAIN], ids=["inference", "training"])
@pytest.mark.parametrize(
    ("name", "batch"),
    [("mlp", 32), ("bn_prelu", 32), ("fashion", 64), ("bn_convnet", 32), ("resnet9", 2), ("resnet50", 1)],
)
def test_arenas_are_close_to_the_live_peak(name, batch, train):
    report = Report.of(compiler_for(gc.load(EXAMPLES / f"{name}.dsl", {"N": batch}), "cpu", train=train).plan())
    assert report.arena_bytes <= 1.02 * report.live_peak_bytes


def test_a_model_that_takes_only_even_batches_gets_an_even_answer():
    model = gc.load(lambda b: nn.linear(b.input("x", gc.f32["N", 64]).reshape(-1, 128), 4), {"N": 2})
    batch = gc.max_batch(model, 1_000_100, target="cpu", kernels="stock")  # which take no scratch
    assert batch % 2 == 0 and batch == pytest.approx(1_000_100 / (4 * 64 + 4 * 2), rel=0.01)


@pytest.mark.sweep
def test_a_large_step_with_no_budget_recomputes_what_frees_far_more_than_it_costs(monkeypatch):
    def arenas():
        model = gc.load(EXAMPLES / "resnet9.dsl", {"N": 2})
        return [compiler_for(model, "cpu", train=gc.Train()).plan({"N": n}).arena_bytes for n in (2, 16)]

    small, large = arenas()
    monkeypatch.setattr("graphc.passes.memory.rematerialize.USUAL_EXTRA", 0)
    small_without, large_without = arenas()
    assert small == small_without and large < 0.85 * large_without
