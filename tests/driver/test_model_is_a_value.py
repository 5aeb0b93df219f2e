"""A loaded model is the same in every mode and at every size, whatever happens to its source afterwards."""

import os
import random
import time
import types

import numpy as np
import onnxruntime as ort
import pytest

import graphc as gc
from graphc import nn
from graphc.frontend.model import definition_of
from graphc.ir.interpreter import interpret
from tests.helpers import assert_close, run_stock

pytestmark = pytest.mark.usefixtures("quick_compiler")
X = np.arange(8, dtype="f4").reshape(2, 4)
GAIN = 2.0


def computed(model, training=False, x=X):
    sizes = dict(zip(map(str, model.inputs["x"].shape), x.shape, strict=True))
    return interpret(definition_of(model).weighted(definition_of(model).traces(training).at(sizes)), {"x": x})[0][
        "output"
    ]


def rows(b):
    return b.input("x", gc.f32["N", 4])


def scaled(x):
    return x * GAIN


class Shifted:
    by_class = 1.0

    def __init__(self, shift):
        self.shift = shift

    def __call__(self, b):
        return rows(b) + self.shift + (self.by_class if b.training else 0)


def test_closures_globals_options_and_objects_are_as_they_were_at_the_load(monkeypatch):
    models, table, config = [], np.ones(4, "f4"), types.SimpleNamespace(offsets=[1.0])

    def net(b, mask):
        return scaled(rows(b)) * power * table * mask + (config.offsets[0] if b.training else 0)

    for power in 1, 3:  # noqa: B007
        models.append(gc.load(net, options={"mask": (mask := np.float32([1, 0, 1, 0]))}))
    expected, by_object = X * 2 * mask, gc.load(shifted := Shifted(5.0))
    table[:], mask[:], config.offsets[0], shifted.shift = 9, 9, 9, 9
    monkeypatch.setitem(globals(), "GAIN", 9)
    assert_close([computed(model, training=True) for model in models], [expected + 1, expected * 3 + 1])
    assert_close(computed(by_object, training=True), X + 6)
    monkeypatch.setattr(Shifted, "by_class", 2.0)
    with pytest.raises(gc.GraphcError, match=r"Shifted\.by_class changed after the model was made"):
        computed(by_object, training=True)


def test_random_constants_are_drawn_once():
    rng, calls = np.random.default_rng(0), []

    def net(b):
        calls.append(None)
        x = b.input("x", gc.f32["N", "T"])
        own = gc.init.Initializer(lambda _, shape: np.random.default_rng().random(shape))
        gain = float(np.random.rand() + random.gauss(0, 1) + rng.random()) * len(calls)
        return sum(x[:, t] for t in range(x.shape[1])) * gain * b.param("w", gc.f32[1], own)

    model, other = (gc.load(net, dims={"T": 4}) for _ in range(2))
    states = np.random.get_state()[1:3], random.getstate(), rng.bit_generator.state, len(calls)
    expected = computed(model)
    np.testing.assert_array_equal(computed(model, training=True), expected)
    assert_close(computed(model, x=np.hstack([X, X])), expected * 2)
    np.testing.assert_equal(
        (np.random.get_state()[1:3], random.getstate(), rng.bit_generator.state, len(calls)), states
    )
    assert not np.allclose(computed(other) / other.state_dict()["w"], expected / model.state_dict()["w"])


OWN = np.random.default_rng(1)


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (lambda b: rows(b) * np.random.default_rng().random(4), "another graph than in its first trace"),
        (lambda b: rows(b) + np.arange(4.0) * (time.perf_counter_ns() % 2**20), "another graph"),
        (lambda b: rows(b) * b.input("gain", gc.f32[4], default=list(os.urandom(4))), "another graph"),
        (lambda b: rows(b) * (b.training and random.random() < 0.5), "other numbers from random.random"),
        (lambda b: rows(b) * float(OWN.random(1 + b.training)[-1]), "other numbers from 'OWN'"),
    ],
)
def test_a_function_that_would_give_another_model_is_refused(net, message):
    model = gc.load(net)
    with pytest.raises(gc.GraphcError, match=message):
        computed(model, training=True)


def deeper_when_long(b):
    x = b.input("x", gc.f32["N", "T"])
    y = nn.linear(x.sum(1, keepdims=True), 1, name="first")
    return nn.linear(y, 1, name="second") if x.shape[1] > 5 else y


def test_all_sizes_have_the_same_variables():
    long = np.ones((1, 6), "f4")
    with pytest.raises(gc.GraphcError, match=r"declares second\.weight, second\.bias at T=6, but not at T=4"):
        computed(gc.load(deeper_when_long, dims={"T": 4}), x=long)
    model = gc.load(deeper_when_long, dims={"T": 6})
    assert definition_of(model).inference.at({"N": 2, "T": 4}).variables.keys() == model.state_dict().keys()

    def shifted(b):
        x = b.input("x", gc.f32["N", "T"])
        y = x.sum(1, keepdims=True)
        y = nn.linear(y, 1) if x.shape[1] > 5 else y
        return nn.linear(y, 1)

    with pytest.raises(gc.GraphcError, match="'linear_0' is this layer at T=4, and another at T=6"):
        computed(gc.load(shifted, dims={"T": 6}))


@pytest.mark.parametrize("first", [2, 6])
def test_a_state_that_only_some_sizes_write_is_read_at_all(first):
    def net(b):
        x, count = b.input("x", gc.f32["T"]), b.state("count", gc.f32[1])
        return x + (b.assign(count, count + 1) if x.shape[0] > 5 else count)

    program = gc.compile(gc.load(net, dims={"T": first}), "cpu", kernels="stock")
    assert [program.run({"x": np.zeros(n)})["output"][0] for n in (2, 3, 6, 2, 3, 7, 3)] == [0, 0, 1, 1, 1, 2, 2]


def test_files_that_change_later_do_not_reach_the_model(folder):
    (folder / "net.dsl").write_text("model net(x: f32[2, 4]) -> output { return linear(x, 3) as fc }")
    np.savez("weights.npz", **{"fc.weight": np.ones((3, 4), "f4"), "fc.bias": np.zeros(3, "f4")})
    gc.export(model := gc.load("net.dsl", weights="weights.npz"), "net.onnx")
    imported = gc.load("net.onnx")
    for name in "net.dsl", "weights.npz", "net.onnx":
        (folder / name).write_bytes(b"gone")
    for each in model, imported:
        assert_close(computed(each, training=True), X @ np.ones((4, 3)))


def test_a_portable_file_fails_at_sizes_that_break_its_guards(folder):
    gc.export(gc.load(lambda b: nn.max_pool(b.input("x", gc.f32["N", 1, "H", "W"]), 3)), "net.onnx")
    assert run_stock("net.onnx", {"x": np.ones((1, 1, 3, 7), "f4")})["output"].shape == (1, 1, 1, 2)
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.Fail, match=r"size check \(3 <= H\)"):
        run_stock("net.onnx", {"x": np.ones((1, 1, 2, 7), "f4")})


def test_a_loss_function_is_as_it_was_when_the_step_was_compiled():
    model, weights = gc.load(lambda b: nn.linear(rows(b), 4)), np.ones(4, "f4")

    def step(loss):
        return gc.compile(model, "cpu", kernels="stock", train=gc.Train(loss, gc.SGD(0.0)))

    def loss(output):
        return ((output * weights - np.random.rand(4)) ** 2).mean()

    first = step(loss)
    weights *= 3
    trained = first.run({"x": X})["loss"]
    assert_close(first.evaluate({"x": X})["loss"], trained)
    with pytest.raises(gc.GraphcError, match="the loss function now gives another graph"):
        step(lambda output: (output * np.random.default_rng().random(4)).mean()).evaluate({"x": X})


def test_a_model_inside_another_keeps_its_own_draws():
    inner = gc.load(lambda b: rows(b) * np.random.rand(4))
    outer = gc.load(lambda b: inner.apply(rows(b))["output"] + np.random.rand(4))
    np.testing.assert_array_equal(computed(outer, training=True), computed(outer))


def test_plans_with_large_tables_of_their_own_are_few(monkeypatch):
    def net(b):
        x = b.input("x", gc.f32["T"])
        return x + gc.nn.tensor(np.arange(int(x.shape[0]) * 64.0).reshape(-1, 64)).sum(1)

    monkeypatch.setattr("graphc.driver.compiling.plan_cache.BYTES_A_PLAN", 128)
    program = gc.compile(gc.load(net, {"T": 1}), "cpu", kernels="stock")
    for length in range(10, 16):
        assert program.run({"x": np.zeros(length)})["output"][-1] == np.arange(64 * length)[-64:].sum()
    plans = program._executor.plans._plans
    assert [bool(plans.exact(((length,), ()))) for length in range(10, 16)] == [False] * 4 + [True] * 2
