from concurrent.futures import ThreadPoolExecutor, wait
from unittest.mock import Mock

import numpy as np
import pytest

import graphc as gc
from graphc.backend.segments import cut
from graphc.driver.api import compiler_for
from graphc.ir import Kernel
from graphc.ops.activations import Softplus
from graphc.runtime import devices
from graphc.runtime.machine import Machine
from graphc.runtime.profiler import kernel_events
from graphc.runtime.settings import Settings
from tests.helpers import (
    EXAMPLES,
    allocated_by_kernels,
    assert_close,
    assert_same,
    normal,
    random_feeds,
    trained_looking,
)

MIB = 1 << 20


def counter(b):
    calls = b.state("calls", gc.f32[1])
    y = gc.nn.linear(b.input("x", gc.f32["N", 40]), 50, name="fc")
    return {"y": gc.nn.tanh(y), "calls_now": b.assign(calls, calls + 1)}


def expected(program, x):
    weights = program.state_dict()
    return np.tanh(x.astype(float) @ weights["fc.weight"].T + weights["fc.bias"])


@pytest.mark.parametrize(("batch", "limit"), [(1, 5.5), (16, 85)])
def test_resnet50_arena(batch, limit):
    plan = compiler_for(gc.load(EXAMPLES / "resnet50.dsl", dims={"N": batch}), "cpu").plan()
    assert plan.arena_bytes <= limit * MIB


@pytest.mark.sweep
@pytest.mark.parametrize(("name", "train"), [("resnet50", None), ("resnet9", gc.Train())])
def test_kernels_run_in_planned_order_with_no_activation_outside_the_arena(name, train):
    plan = compiler_for(gc.load(EXAMPLES / f"{name}.dsl", dims={"N": 2}), "cpu", train=train).plan()
    feeds = random_feeds({name: node.type for name, node in plan.graph.inputs.items()})
    names = [
        event["name"].removesuffix("_kernel_time") for (event,) in kernel_events(plan, Settings(threads=2), feeds, 1)
    ]
    assert len(names) == len(plan.kernels) > 50
    assert names == [name for segment in cut(plan, for_cpu=True, packs=True, whole=True) for name, _ in segment.kernels]
    assert allocated_by_kernels(plan, feeds) <= 4096


def test_batch_sizes_share_state_weights_and_one_arena(device):
    program = gc.compile(gc.load(counter, dims={"N": 2}), device=device)
    for call, batch in enumerate([2, 1, 64, 2, 300, 64], 1):
        outputs = program.run({"x": normal(batch, 40)})
        assert_close(outputs["y"], expected(program, normal(batch, 40)))
        assert outputs["calls_now"] == call
    machine = program._executor.machine
    assert len(machine.loaded) == 2  # the first size, and one range
    assert machine.arena.size == max(plan.arena_bytes for plan in machine.loaded)
    assert len(machine._sessions) == (2 if device == "cpu" else 4)


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_threads_sharing_a_program_get_right_answers(device, cuda_graph):
    program = gc.compile(gc.load(counter), device=device, cuda_graph=cuda_graph)
    inputs = [normal(1 + index % 5, 40, seed=index) for index in range(100)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: program.run({"x": x}), inputs))
    for x, outputs in zip(inputs, results, strict=True):
        assert_close(outputs["y"], expected(program, x))
    assert sorted(outputs["calls_now"].item() for outputs in results) == list(range(1, 101))


def test_a_checkpoint_with_other_frozen_weights_loads_whole_or_not_at_all(folder, monkeypatch):
    def net(b):
        return gc.nn.linear(gc.nn.linear(b.input("x", gc.f32["N", 4]), 4, name="a"), 2)

    step, other = (gc.compile(gc.load(net, seed=seed), "cpu", train=gc.Train(freeze="a")) for seed in (0, 1))
    other.save_checkpoint("other")
    feeds, load = {"x": normal(3, 4)}, Machine.load
    before = step.evaluate(feeds)
    monkeypatch.setattr(Machine, "load", Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError):
        step.load_checkpoint("other")
    monkeypatch.setattr(Machine, "load", load)
    assert_same(step.evaluate(feeds), before)

    with ThreadPoolExecutor(1) as pool:
        calls = []

        def load_beside_a_call(machine, *plan):
            if not calls:  # another thread calls while the new program is half built
                calls.append(pool.submit(step.evaluate, feeds))
                wait(calls, 0.2)
            return load(machine, *plan)

        monkeypatch.setattr(Machine, "load", load_beside_a_call)
        step.load_checkpoint("other")
    assert_same(calls[0].result(), other.evaluate(feeds))
    assert_same(step.evaluate(feeds), other.evaluate(feeds))


def test_a_long_graph_runs_in_segments(device):
    def chain(b):
        x = b.input("x", gc.f32[4])
        for _ in range(1300):
            x = gc.nn.sin(x) + 0.5
        return x

    program, x = gc.compile(gc.load(chain), device, threads=1, kernels="stock"), normal(4)
    (loaded,) = program._executor.machine.loaded.values()
    assert len(loaded.sessions) == 3
    reference = x.astype(float)
    for _ in range(1300):
        reference = np.sin(reference) + 0.5
    assert_close(program.run({"x": x})["output"], reference)


def test_a_kernel_that_onnxruntime_would_inline_is_refused(monkeypatch):
    monkeypatch.setattr(Softplus, "kernel", lambda self, x: Kernel("Mish"))
    with pytest.raises(gc.GraphcError, match="would not run Mish"):
        gc.compile(gc.load(lambda b: gc.nn.softplus(b.input("x", gc.f32[2]))), device="cpu", kernels="stock")


def test_cuda_is_never_silently_the_cpu(monkeypatch):
    monkeypatch.setattr(devices, "cuda_problem", lambda index: "no NVIDIA driver was found")
    assert gc.compile(gc.load(counter)).device == "cpu"
    with pytest.raises(gc.GraphcError, match="cannot run on cuda:1: no NVIDIA driver"):
        gc.compile(gc.load(counter), device="cuda:1")
    with pytest.raises(gc.GraphcError, match="unknown device 'gpu'"):
        gc.compile(gc.load(counter), device="gpu")


@pytest.mark.gpu
def test_auto_takes_the_gpu_and_a_missing_one_is_named():
    assert gc.compile(gc.load(counter)).device == "cuda"
    with pytest.raises(gc.GraphcError, match="sees only"):
        gc.compile(gc.load(counter), device="cuda:99")


@pytest.mark.gpu
def test_tf32_is_off_unless_asked_for():
    model, feeds = trained_looking(EXAMPLES / "mlp.dsl"), {"image": normal(256, 784)}
    reference = gc.compile(model, device="cpu").run(feeds)
    assert_close(gc.compile(model, device="cuda").run(feeds), reference, 1e-5)
    assert_close(gc.compile(model, device="cuda", tf32=True).run(feeds), reference, 1e-2)


@pytest.mark.gpu
def test_graph_replay_trains_like_plain_runs():
    model, train = (
        gc.load(EXAMPLES / "mlp.dsl"),
        gc.Train(optimizer=gc.SGD(lr=[0.1, 0.05, 0.02, 0.01, 0.1], momentum=0.9)),
    )
    plain, replayed = (gc.compile(model, device="cuda", train=train, cuda_graph=flag) for flag in (False, True))
    for seed, batch in enumerate([8, 8, 32, 8, 8]):
        feeds = random_feeds(plain.inputs, batch, 10, seed)
        assert_same(replayed.run(feeds), plain.run(feeds))
    assert_same(replayed.state_dict(), plain.state_dict())
