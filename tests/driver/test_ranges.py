"""Plans for ranges of sizes: right at every size that they admit, few, and in one arena."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import graphc as gc
from graphc.driver.api import compiler_for
from graphc.driver.compiling import ranges
from graphc.frontend.model import definition_of, with_dims
from graphc.ir.interpreter import interpret
from graphc.passes.pipelines import OPTIONAL, Pipeline
from graphc.plan import Place
from graphc.plan.verify import SizeRange, verify_plan
from tests.helpers import assert_close, assert_same, cli, load_text, normal, poison

pytestmark = pytest.mark.usefixtures("quick_compiler")

nn = gc.nn
WIDTH = 64  # a row is aligned on every device, so slices of rows can be views
# Each step maps [N, T, WIDTH] to the same shape.
STEPS = {
    "tanh": lambda b, x, y, v: nn.tanh(x),
    "add": lambda b, x, y, v: (x + y) * 0.5,
    "gelu": lambda b, x, y, v: nn.gelu(x) - y,
    "flat": lambda b, x, y, v: nn.cos(x.reshape(-1)).reshape(x.shape),
    "transpose": lambda b, x, y, v: x.swap_axes(0, 1).reshape(x.shape),
    "roll the batch": lambda b, x, y, v: nn.concat([nn.sigmoid(x[1:]), y[:1]]),
    "roll the length": lambda b, x, y, v: nn.concat([x[:, -2:], y[:, :-2]], 1),
    "halves": lambda b, x, y, v: nn.concat([x[:, x.shape[1] // 2 :], y[:, : x.shape[1] // 2]], 1),
    "flat view": lambda b, x, y, v: nn.pad(x.reshape(-1, WIDTH)[2:], [0, 0], [2, 0]).reshape(x.shape),
    "first row": lambda b, x, y, v: (x + y.reshape(-1)[:WIDTH]) * 0.5,
    "last row": lambda b, x, y, v: (x + y[-1, -1]) * 0.5,
    "pad to a multiple": lambda b, x, y, v: nn.sin(nn.pad(x, [0, 0], [-x.shape[1] % 4, 0]))[:, : x.shape[1]],
    "mean": lambda b, x, y, v: x - y.mean([0, 1]),
    "attention": lambda b, x, y, v: nn.softmax(x @ y.swap_axes(1, 2) / WIDTH) @ y,
    "positions": lambda b, x, y, v: x * nn.sin(nn.cast(nn.arange(x.shape[1]), gc.f32))[:, None] / x.shape[0],
    "linear": lambda b, x, y, v: nn.tanh(nn.linear(x, WIDTH)),
    "conv": lambda b, x, y, v: nn.conv2d(x.transpose(0, 2, 1)[..., None], WIDTH, (3, 1), pad=(1, 0))[..., 0].swap_axes(1, 2),
    "depend": lambda b, x, y, v: gc.depend(x, y),
    "update": lambda b, x, y, v: x + b.assign(v, nn.tanh(y.mean([0, 1]))),
}  # fmt: skip
picks = st.integers(0, 1000)
programs = st.lists(st.tuples(st.sampled_from(list(STEPS)), picks, picks), min_size=2, max_size=12)
sizes_in_one_range = st.lists(st.tuples(st.integers(2, 6), st.integers(3, 12)), min_size=3, max_size=3)


def model_of(program):
    def net(b):
        v = b.param("v", gc.f32[WIDTH], gc.init.normal())
        values = [b.input(name, gc.f32["N", "T", WIDTH]) for name in "xy"]
        for name, i, j in program:
            values.append(STEPS[name](b, values[-1 - i % len(values)], values[j % len(values)], v))
        return {"loss": (values[-1] * v).mean(), "last": values[-1], "middle": nn.sin(values[len(values) // 2])}

    return gc.load(net, {"N": 7, "T": 13})


def feeds_of(batch, length):
    return {name: normal(batch, length, WIDTH, seed=seed) for seed, name in enumerate("xy")}


@pytest.mark.sweep
@given(program=programs, sizes=sizes_in_one_range, trains=st.booleans(), target=st.sampled_from([None, "cuda"]))
def test_random_programs_at_random_sizes_in_one_range(program, sizes, trains, target, device):
    model, train = model_of(program), gc.Train("loss", gc.SGD(lr=1.0)) if trains else None
    reference = compiler_for(model, "portable", OPTIONAL, train=train).graph
    compiled = gc.compile(model, device, 1, train=train, target=target)
    for batch, length in [(6, 12), *sizes]:
        feeds = feeds_of(batch, length)
        state = {key: x for key, x in compiled.state_dict().items() if key in reference.variables}
        outputs, updates = interpret(reference, feeds | state)
        poison(compiled._executor.machine)
        results = compiled.run(feeds) | compiled.state_dict()
        for name, expected in (outputs | updates).items():
            np.testing.assert_allclose(results[name], expected, rtol=1e-4, atol=2e-5, err_msg=name)
    assert [plan.graph.bounds for plan in compiled._executor.machine.loaded] == [{"N": 6, "T": 12}]


ENCODER = [("linear", 0, 0), ("attention", 0, 2), ("gelu", 0, 1)]


def test_a_new_size_in_a_range_runs_no_pass_and_opens_no_session(monkeypatch):
    program = gc.compile(model_of(ENCODER), "cpu")
    report = program.report
    program.run(feeds_of(5, 100))
    monkeypatch.setattr(Pipeline, "_run", None)
    monkeypatch.setattr("onnxruntime.InferenceSession", None)
    for batch, length in (6, 128), (1, 1), (3, 77):
        assert program.run(feeds_of(batch, length))["last"].shape == (batch, length, WIDTH)
    assert program.report == report


def test_a_result_does_not_depend_on_earlier_sizes():
    fresh, used = (gc.compile(model_of(ENCODER), "cpu") for _ in range(2))
    used.run(feeds_of(8, 200))
    assert_same(used.run(feeds_of(3, 21)), fresh.run(feeds_of(3, 21)))


def test_the_plans_are_bounded_in_number_and_share_one_arena(monkeypatch):
    monkeypatch.setattr(ranges, "KEPT_RANGES", 3)
    program = gc.compile(model_of(ENCODER), "cpu")
    for batch in 1, 2, 4, 8, 16, 32:  # no range holds another
        program.run(feeds_of(batch, 64 // batch))
    machine = program._executor.machine
    assert [plan.graph.bounds["N"] for plan in machine.loaded] == [8, 16, 32]
    program.run(feeds_of(32, 64))
    (plan,) = machine.loaded
    assert machine.arena.size == plan.arena_bytes


def test_bounds_keep_the_rules_of_the_model():
    program = gc.compile(gc.load(lambda b: -b.input("x", gc.f32["T"]).reshape(-1, 5)), "cpu")
    assert program.run({"x": normal(35)})["output"].shape == (7, 5)
    assert [plan.graph.bounds for plan in program._executor.machine.loaded] == [{"T": 45}]


def test_a_value_that_grows_as_the_size_falls_is_not_admitted():
    def net(b):
        x = b.input("x", gc.f32["T"])
        return nn.arange(1 + 100 * (-x.shape[0] % 8)) * 2, nn.sin(x)

    program = gc.compile(gc.load(net), "cpu")
    for length in 16, 9, 13, 15:
        poison(program._executor.machine)
        outputs = program.run({"x": normal(length)})
        assert_close(outputs, {"output0": np.arange(1 + 100 * (-length % 8)) * 2, "output1": np.sin(normal(length))})


def test_a_size_that_empties_a_value_gives_what_numpy_gives():
    program = gc.compile(gc.load(lambda b: b.input("x", gc.f32["T", 2])[3:].sum(0)), "cpu")
    for length in 8, 3, 2, 4:
        assert_close(program.run({"x": normal(length, 2)})["output"], normal(length, 2)[3:].sum(0))


def test_a_range_never_takes_more_than_the_budget():
    model = model_of(ENCODER)
    needed = gc.compile(with_dims(model, {"N": 5, "T": 65}), "cpu").report.total_bytes
    program = gc.compile(model, "cpu", memory_budget=needed)
    program.run(feeds_of(5, 65))
    assert program._executor.machine.held_bytes() <= needed
    with pytest.raises(gc.GraphcError, match=r"at N=6 at T=96 needs .* over the budget"):
        program.run(feeds_of(6, 96))


def test_the_verifier_refuses_work_in_place_that_fits_only_at_the_bounds():
    def net(b):
        x, y = b.input("x", gc.f32["N", 1]), b.input("y", gc.f32["T"])
        return nn.sin(x) + y

    graph = dataclasses.replace(definition_of(gc.load(net)).inference.first, bounds={"N": 16, "T": 1})
    plan = Pipeline().plan(graph)
    total = plan.graph.outputs["output"]
    wrong = dataclasses.replace(plan, places={**plan.places, total: Place(plan.places[total.inputs[0]].buffer)})
    with pytest.raises(gc.GraphcError, match="overlaps one of its operands"):
        verify_plan(wrong)
    assert SizeRange(plan.graph).admits({"N": 9, "T": 1}) and not SizeRange(plan.graph).admits({"N": 1, "T": 2})


def test_the_command_line_takes_open_sizes_from_the_data(folder, capsys):
    text = "model m[N, H, W](image: f32[N, 1, H, W]) -> y { return image |> conv2d(4, 3) |> global_avg_pool() }"
    load_text(folder, text)
    np.save("x.npy", normal(10, 9, 14))
    np.save("label.npy", np.arange(10) % 4)
    trained = cli(capsys, "train", "net.dsl", "-i", "image=x.npy", "-i", "label=label.npy", "--batch-size", 4)
    planned = cli(capsys, "plan", "net.dsl", "--train", "--dim", "N=4", "--dim", "H=9", "--dim", "W=14").out
    assert trained.status == 0 and trained.out.split(", ")[1].split(" planned")[0] in planned.split("total")[1]
    assert "y: float32[10, 4]" in cli(capsys, "run", "net.dsl", "-i", "image=x.npy").out
    largest = cli(capsys, "plan", "net.dsl", "--max-batch", "--memory-budget", "1MiB", "--dim", "H=64", "--dim", "W=64")
    assert largest.status == 0 and "N=" in largest.out
