"""Random programs with views, state and depend edges, against the interpreter, in an arena full of NaN."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import graphc as gc
from graphc.backend import segments
from graphc.frontend.model import definition_of
from graphc.ir.interpreter import interpret
from tests.helpers import SWITCHES, assert_close, assert_same, normal, poison, run_stock

pytestmark = pytest.mark.usefixtures("quick_compiler")

nn = gc.nn
SHAPE = (8, 64)  # a row is aligned on every device, so row slices are views
STEPS = {
    "tanh": lambda b, x, y, v: nn.tanh(x),
    "add": lambda b, x, y, v: (x + y) * 0.5,
    "sub": lambda b, x, y, v: nn.sin(x - y),
    "mul": lambda b, x, y, v: nn.tanh(x) * y,
    "gelu": lambda b, x, y, v: nn.gelu(x),
    "reshape": lambda b, x, y, v: nn.cos(x.reshape(-1)).reshape(SHAPE),
    "transpose": lambda b, x, y, v: x.transpose().reshape(SHAPE),
    "rows": lambda b, x, y, v: nn.concat([nn.sigmoid(x[4:]), y[:4]]),
    "row": lambda b, x, y, v: (x + y[3:4]) * 0.5,
    "unaligned": lambda b, x, y, v: nn.concat([x.reshape(-1)[1:], y.reshape(-1)[:1]]).reshape(SHAPE),
    "reduce": lambda b, x, y, v: x - y.mean(0, keepdims=True),
    "matmul": lambda b, x, y, v: nn.softmax(x @ y.transpose() / 64) @ y,
    "constant": lambda b, x, y, v: nn.full(SHAPE, 0.5),
    "depend": lambda b, x, y, v: gc.depend(x, y),
    "assign": lambda b, x, y, v: b.assign(v, x),
    "update": lambda b, x, y, v: b.assign(v, nn.tanh(x + y)),
    "assign a view": lambda b, x, y, v: b.assign(v, gc.depend(x, y)),
}
picks = st.integers(0, 1000)
programs = st.lists(st.tuples(st.sampled_from(list(STEPS)), picks, picks, picks), min_size=3, max_size=30)


def function_of(program, outputs, train=False):
    def net(b):
        declare = b.param if train else b.state
        variables = [declare(f"v{i}", gc.f32[SHAPE], gc.init.normal()) for i in range(3)]
        values = [b.input("x", gc.f32[SHAPE]), b.input("y", gc.f32[SHAPE]), *variables]
        for name, i, j, k in program:
            values.append(STEPS[name](b, values[-1 - i % len(values)], values[j % len(values)], variables[k % 3]))
        results = {f"out{n}": values[-1 - pick % len(values)] for n, pick in enumerate([0, *outputs])}
        return results | ({"loss": (sum(results.values()) * variables[0]).mean()} if train else {})

    return net


def check_all_switches(model, expected_graph, device, **options):
    programs = [gc.compile(model, device, 1, inplace, reuse, **options) for inplace, reuse in SWITCHES]
    for run in range(2):
        feeds = {"x": normal(*SHAPE, seed=run), "y": normal(*SHAPE, seed=9 + run)}
        state = programs[0].state_dict()
        outputs, updates = interpret(expected_graph, feeds | state)
        results = []
        for program in programs:
            poison(program._executor.machine)
            results.append(program.run(feeds) | program.state_dict())
        assert list(results[0]) == list(outputs | state)
        for name, array in (outputs | state | updates).items():
            np.testing.assert_allclose(results[0][name], array, rtol=1e-4, atol=2e-5, err_msg=name)
        for other in results[1:]:
            assert_same(other, results[0])


@pytest.mark.sweep
@given(program=programs, outputs=st.lists(picks, max_size=3), cut=st.sampled_from([3, 1000]))
def test_programs_mean_what_they_say(program, outputs, cut, device):
    model, before = gc.load(function_of(program, outputs)), segments.SEGMENT_KERNELS
    segments.SEGMENT_KERNELS = cut
    try:
        check_all_switches(model, definition_of(model).inference.first, device)
    finally:
        segments.SEGMENT_KERNELS = before


@pytest.mark.sweep
@given(program=programs)
def test_training_steps_match_the_unoptimized_step(program, device):
    from graphc.driver.api import compiler_for
    from graphc.passes.pipelines import OPTIONAL

    model, train = gc.load(function_of(program, [], train=True)), gc.Train("loss", gc.SGD(lr=5.0))
    check_all_switches(model, compiler_for(model, "portable", OPTIONAL, train=train).graph, device, train=train)


@pytest.mark.sweep
@given(program=programs, outputs=st.lists(picks, max_size=3))
def test_files_mean_what_their_programs_do(program, outputs, tmp_path_factory):
    model, folder = gc.load(function_of(program, outputs)), tmp_path_factory.mktemp("files")
    feeds = {"x": normal(*SHAPE), "y": normal(*SHAPE, seed=1)}
    original = gc.compile(model, "cpu", 1)
    gc.export(model, folder / "portable.onnx")
    original.save(folder / "tuned.onnx")
    portable, tuned = (gc.open(folder / name, "cpu", 1) for name in ("portable.onnx", "tuned.onnx"))
    stock = run_stock(folder / "portable.onnx", feeds)
    for run in range(2):
        expected = original.run(feeds)
        assert_same(tuned.run(feeds), expected)
        for outputs in [portable.run(feeds), stock][: 2 - run]:
            for name, array in expected.items():
                np.testing.assert_allclose(outputs[name], array, rtol=1e-4, atol=2e-5)


layers = st.fixed_dictionaries(
    {
        "transposed": st.booleans(),
        "groups": st.sampled_from([1, 1, 2, 3]),
        "width": st.sampled_from([1, 3, 4, 8, 11, 16]),
        "depthwise": st.booleans(),
        "kernel": st.tuples(st.integers(1, 3), st.integers(1, 3)),
        "stride": st.tuples(st.integers(1, 2), st.integers(1, 2)),
        "dilation": st.tuples(st.integers(1, 2), st.integers(1, 2)),
        "pad": st.sampled_from([0, 1, "same", (0, 1, 2, 0)]),
        "bias": st.booleans(),
        "before": st.sampled_from(["", "bn", "scale"]),
        "after": st.lists(
            st.sampled_from(["bn", "relu", "residual", "max", "avg", "concat", "silu", "gate"]), max_size=3
        ),
    }
)
BETWEEN = {
    "": lambda x: x,
    "scale": lambda x: x / 3,
    "bn": lambda x: nn.batch_norm(x, eps=0.01, weight_init=gc.init.normal(), bias_init=gc.init.normal()),
    "relu": nn.relu6,
    "silu": nn.silu,
    "residual": lambda x: nn.conv2d(x, x.shape[1], 1) + x,
    "max": lambda x: nn.max_pool(x, 3, 1, pad=1),
    "avg": lambda x: nn.avg_pool(x, 2, 1, pad="same", count_include_pad=False),
    "concat": lambda x: nn.concat([x, -x], 1),
    "gate": lambda x: x * nn.sigmoid(nn.global_avg_pool(x, keepdims=True)),
}


@pytest.mark.sweep
@given(stack=st.lists(layers, min_size=1, max_size=2), channels=st.sampled_from([1, 3, 6, 12, 16, 32]))
def test_folding_and_layouts_keep_convolutions_right(stack, channels, device):
    def net(b):
        x = b.input("x", gc.f32["N", channels, 13, 13])
        for layer in stack:
            groups = x.shape[1] if layer["depthwise"] else np.gcd(layer["groups"], x.shape[1])
            width = groups * (1 if layer["depthwise"] else layer["width"])
            function = nn.conv_transpose2d if layer["transposed"] else nn.conv2d
            window = {name: layer[name] for name in ("kernel", "stride", "dilation", "pad", "bias")}
            x = function(BETWEEN[layer["before"]](x), width, groups=groups, **window)
            for name in layer["after"]:
                x = BETWEEN[name](x)
        return x

    model, feeds = gc.load(net), {"x": normal(2, channels, 13, 13)}
    expected, _ = interpret(definition_of(model).inference.first.bind({"N": 2}), feeds)
    assert_close(gc.compile(model, device).run(feeds), expected, 2e-5)
