"""Generated kernels keep their digits, their NaNs and their infinities."""

import numpy as np
import pytest

import graphc as gc
from graphc.driver.api import compiler_for
from graphc.ir import OPS, f32
from graphc.ir.interpreter import interpret
from tests.helpers import assert_close, assert_same, normal
from tests.kernels.hard_numbers import assert_within_steps, hard_angles, hard_powers
from tests.kernels.harness import WIDTHS, at_width, graph_of, lowered, run_guarded

KERNELS = pytest.mark.parametrize("kernels", ["generated", "stock"])


@pytest.mark.parametrize("shape", [(64, 8, 28, 28), (2, 5, 112, 112), (33, 3, 7)])
@pytest.mark.parametrize("sorted_batch", [False, True])
def test_batch_norm_with_a_mean_of_1000_spreads(shape, sorted_batch, device):
    """Float32 resolves such a value to 6e-5 of the spread, so no step may lose more than that."""

    def net(b):
        x = b.input("x", gc.f32[shape])
        image = (
            gc.nn.conv2d(x, shape[1], 1, bias=False, weight=b.constant(np.eye(shape[1]).reshape(shape[1], -1, 1, 1)))
            if x.rank == 4
            else x
        )
        y = gc.nn.batch_norm(image, momentum=1.0, name="bn")
        return {"y": y, "loss": (y * b.input("dy", gc.f32[shape])).sum()}

    x, dy = normal(*shape) + np.float32(1000), normal(*shape, seed=1)
    x[: len(x) // 32] += 20 * sorted_batch  # the samples that the centre is taken from are unlike the rest
    step = gc.compile(
        gc.load(net), device, disable=["select-algorithms"], train=gc.Train("loss", None, gradients=["x"])
    )
    results = step.run({"x": x, "dy": dy})
    axes, exact = (0, *range(2, len(shape))), x.astype(float)
    spread = np.sqrt(exact.var(axes, keepdims=True) + 1e-5)
    y = (exact - exact.mean(axes, keepdims=True)) / spread
    assert_close(results["y"], y, 6e-5)
    assert_close(
        results["x.grad"], (dy - dy.mean(axes, keepdims=True) - y * (dy * y).mean(axes, keepdims=True)) / spread, 6e-5
    )
    assert_close(step.state_dict()["bn.running_var"], exact.var(axes, ddof=1), 6e-5)


def test_an_empty_background_keeps_a_relus_gradient_shut():
    def net(b):
        x = gc.nn.conv2d(b.input("x", gc.f32[16, 64, 16, 16]), 64, 3, pad=1, bias_init=0.0, name="conv")
        return gc.nn.relu(x).sum()

    x = np.zeros((16, 64, 16, 16), np.float32)
    x[:, :, 5:7, 5:7] = normal(16, 64, 2, 2)
    model, train = gc.load(net), gc.Train("output", None, gradients=["x", "conv.bias"])
    step = gc.compile(model, "cpu", train=train)
    assert "tile=[" in step._executor.plans.plan().format()
    assert_close(step.run({"x": x}), interpret(compiler_for(model, "portable", train=train).graph, {"x": x})[0])


def run(build, kernels="generated", **feeds):
    def net(b):
        return build(*(b.input(name, gc.f32[x.shape]) for name, x in feeds.items()))

    return gc.compile(gc.load(net), "cpu", kernels=kernels).run(feeds)["output"]


@pytest.mark.parametrize("width", ["16", "4"])
@pytest.mark.parametrize("axes", [(2, 3), (0, 2, 3), (0, 1, 2), (0, 1, 2, 3), (1, 2)])
def test_the_mean_of_a_large_flat_image_keeps_its_digits(axes, width):
    with at_width(width):
        y = run(lambda x: x.mean(axes), x=np.full((2, 300, 512, 3), 0.7, np.float32))
    assert_close(y, np.full(y.shape, 0.7), 2e-6)


def ulps(actual, exact):
    rounded = exact.astype(np.float32)
    with np.errstate(invalid="ignore"):
        errors = abs(actual - exact) / np.spacing(abs(rounded))
    return np.where((actual == rounded) | (np.isnan(actual) & np.isnan(exact)), 0, errors)


@pytest.mark.parametrize("width", WIDTHS)
def test_functions_are_within_a_few_float32_steps(width):
    names = ["exp", "log", "tanh", "sigmoid", "softplus", "erf", "elu", "sign", "relu", "hard_sigmoid"]
    sizes = np.concatenate([np.geomspace(1e-30, 87, 3000), np.linspace(0, 6, 3000), [np.inf, np.nan]])
    x = np.concatenate([sizes, -sizes, [1e-42, 89, 3e38]]).astype(np.float32)
    graph = graph_of(lambda x: [OPS[name]()(x) for name in names], x=x.shape)
    actual, (exact, _) = run_guarded(lowered(graph), {"x": x}, width), interpret(graph, {"x": x})
    for name, output in zip(names, graph.outputs, strict=True):
        is_normal = (abs(x) > 1e-38) | (name == "log") | np.isnan(x)
        with np.errstate(over="ignore"):
            errors = ulps(actual[output], exact[output])[is_normal & ((x > -2) | (name != "hard_sigmoid"))]
        assert errors.max() <= 4, name


@pytest.mark.parametrize("width", WIDTHS)
def test_sines_and_whole_numbers_over_the_whole_range(width):
    x, names = hard_angles(np.float32), {"sin": 2, "cos": 2, "floor": 0, "ceil": 0}
    graph = lowered(graph_of(lambda x: [OPS[name]()(x) for name in names], x=x.shape))
    assert {node.op.name for node in graph.nodes} <= {"input", "fused", "result"}
    for (name, steps), y in zip(names.items(), run_guarded(graph, {"x": x}, width).values(), strict=True):
        assert_within_steps(y, getattr(np, name), [x], steps)


@pytest.mark.parametrize("width", WIDTHS)
def test_powers_over_the_whole_range(width):
    a, b = hard_powers(np.float32)
    (y,) = run_guarded(lowered(graph_of(pow, a=a.shape, b=b.shape)), {"a": a, "b": b}, width).values()
    assert_within_steps(y, np.power, [a, b], 0.51)


@KERNELS
def test_sigmoid_and_its_kin_far_below_zero(kernels):
    x = np.linspace(-80, 0, 801, dtype=np.float32)
    exact = 1 / (1 + np.exp(-x.astype(float)))
    assert ulps(run(gc.nn.sigmoid, kernels, x=x), exact).max() <= 4
    assert ulps(run(gc.nn.silu, kernels, x=x), x * exact).max() <= 5
    model = gc.load(lambda b: gc.nn.softplus(b.input("x", f32[801])).sum())
    step = gc.compile(model, "cpu", train=gc.Train("output", None, gradients=["x"]), kernels=kernels)
    assert ulps(step.run({"x": x})["x.grad"], exact).max() <= 4


@KERNELS
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
def test_every_maximum_and_minimum_keeps_a_nan(kernels, dtype):
    def net(b):
        x = b.input("x", gc.ir.TensorType.of(np.zeros((2, 3, 4, 18), dtype)))
        ys = {
            f"{name}{axes}": x.reduce(name, axes, False)
            for name in ("reduce_max", "reduce_min")
            for axes in (0, 1, 3, (2, 3), (0, 2), None)
        }
        pairs = {
            "maximum": gc.nn.maximum(x, 0.5),
            "minimum": gc.nn.minimum(0.5, x),
            "relu": gc.nn.relu(x),
            "clip": gc.nn.clip(x, -1.0, 1.0),
        }
        return (
            ys
            | pairs
            | {"pool": gc.nn.max_pool(x, 2), "pool1d": gc.nn.max_pool(x[0], 3), "pool3d": gc.nn.max_pool(x[None], 2)}
        )

    model = gc.load(net)
    program, graph = gc.compile(model, "cpu", kernels=kernels), compiler_for(model, "portable").graph
    for at in (0, 0, 0, 0), (0, 1, 1, 1), (1, 2, 3, 17), (1, 0, 2, 8):
        x = normal(2, 3, 4, 18).astype(dtype)
        x[at] = np.nan
        actual = program.run({"x": x})
        for name, expected in interpret(graph, {"x": x})[0].items():
            np.testing.assert_array_equal(actual[name], expected, name)


@pytest.mark.parametrize("channels", [3, 17])
def test_an_infinity_in_the_last_channel_stays_one(channels):
    x = np.ones((1, channels, 5, 5), np.float32)
    x[0, -1, 2, 2] = np.inf
    w = np.ones((channels, channels, 1, 1), np.float32)
    y = run(
        lambda x, w: gc.nn.conv2d(
            gc.nn.conv2d(x, channels, 1, bias=False, weight=w) * 2, channels, 1, bias=False, weight=w
        ),
        x=x,
        w=w,
    )
    np.testing.assert_array_equal(y, np.broadcast_to(np.where(np.isinf(x[0, -1]), np.inf, 2 * channels**2), y.shape))


@pytest.mark.parametrize("width", WIDTHS)
def test_gelu_is_within_a_few_float32_steps_of_its_operand(width):
    sizes = np.concatenate([np.geomspace(1e-30, 3e38, 3000), np.linspace(0, 7, 6000)])
    x = np.concatenate([sizes, -sizes, [np.inf, np.nan]]).astype(np.float32)
    graph = graph_of(lambda x: [OPS["gelu"]()(x)], x=x.shape)
    (actual,), (exact,) = run_guarded(lowered(graph), {"x": x}, width).values(), interpret(graph, {"x": x})[0].values()
    assert (abs(actual[:-2] - exact[:-2]) <= 3 * np.spacing(abs(x[:-2]))).all() and (actual[x < -6] == 0).all()
    assert actual[-2] == np.inf and np.isnan(actual[-1])


@pytest.mark.parametrize("kernels", ["stock", "generated"])
def test_a_running_sum_keeps_its_small_terms(kernels):
    x = np.concatenate([[3e7], np.full(5000, 0.3), [-3e7]]).astype(np.float32)
    model = gc.load(lambda b: gc.nn.cumsum(b.input("x", gc.f32[x.shape])))
    sums = gc.compile(model, "cpu", kernels=kernels).run({"x": x})["output"]
    np.testing.assert_allclose(sums, np.cumsum(x, dtype=float), 1e-6)


def test_the_batch_norm_of_a_small_volume_has_the_same_bits_on_any_threads(quick_compiler):
    x = normal(3, 4, 5, 7, 3) + 2
    model = gc.load(lambda b: gc.nn.batch_norm(b.input("x", gc.f32[x.shape])))
    steps = (gc.compile(model, "cpu", threads=threads, train=gc.Train(gc.MSE())) for threads in (1, 5))
    assert_same(*(step.run({"x": x, "label": x}) for step in steps))
