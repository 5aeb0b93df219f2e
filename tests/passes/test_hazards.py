"""Small graphs that other compilers got wrong, with their right answers."""

import numpy as np
import pytest

import graphc as gc
from graphc.driver.api import compiler_for
from tests.helpers import SWITCHES, assert_same, f32, normal, op_types, run_stock

pytestmark = pytest.mark.usefixtures("quick_compiler")

nn = gc.nn


def bn_weights(scale, shift, mean, var, name="bn"):
    keys = ("weight", "bias", "running_mean", "running_var")
    return {
        f"{name}.{key}": np.atleast_1d(np.float32(v)) for key, v in zip(keys, (scale, shift, mean, var), strict=True)
    }


def conv(x, w, **arguments):
    return nn.conv2d(x, 1, 1, weight_init=w, **{"bias": False, "name": "conv"} | arguments)


@pytest.fixture
def check(folder, device):
    """Check a model's outputs on the device and in its portable file; return the portable file's op types."""

    def run(net, feeds, expected, weights=None):
        model = gc.load(net)
        model = gc.load(net, weights=model.state_dict() | (weights or {}))
        gc.export(model, "net.onnx")
        for outputs in gc.compile(model, device=device).run(feeds), run_stock("net.onnx", feeds, optimize=False):
            assert list(outputs) == list(expected)
            for name, values in expected.items():
                np.testing.assert_allclose(outputs[name].ravel(), np.ravel(values), rtol=2e-5)
        return op_types("net.onnx")

    return run


ONE = {"x": np.ones((1, 1, 1, 1), np.float32)}


def pixel(b):
    return b.input("x", gc.f32[1, 1, 1, 1])


def test_a_shared_weight_is_folded_for_one_user_only(check):
    def net(b):
        x, w = pixel(b), b.param("w", gc.f32[1, 1, 1, 1], 2.0)
        first, second = (nn.conv2d(x * k, 1, 1, weight=w, bias=False) for k in (1.0, -1.0))
        return {"a": nn.batch_norm(first, eps=0, name="bn"), "b": -second}

    check(net, ONE, {"a": 7, "b": 2}, bn_weights(3, 1, 0, 1))


@pytest.mark.parametrize("other", [nn.relu, lambda t: t])
def test_a_convolution_with_another_use_keeps_its_value(check, other):
    def net(b):
        t = conv(pixel(b), 2.0)
        return {"y": nn.batch_norm(t, eps=0, name="bn"), "t": other(t)}

    check(net, ONE, {"y": 7, "t": 2}, bn_weights(3, 1, 0, 1))


@pytest.mark.parametrize("groups", [1, 3])
def test_bias_and_odd_scales(check, groups):
    def net(b):
        x = b.input("x", gc.f32[1, groups, 1, 1])
        return {"y": nn.batch_norm(nn.conv2d(x, 3, 1, groups=groups, weight_init=2, bias_init=5), eps=0, name="bn")}

    weights = bn_weights([3, 0, -3], [1] * 3, [4] * 3, [1] * 3)
    assert check(net, {"x": np.ones((1, groups, 1, 1), np.float32)}, {"y": [10, 1, -8]}, weights) == ["Conv"]


def test_eps_counts(check):
    def net(b):
        return {"y": nn.batch_norm(conv(pixel(b), 1.0), eps=1e-3, name="bn")}

    assert check(net, ONE, {"y": 31.623}, bn_weights(1, 0, 0, 0)) == ["Conv"]


def test_grouped_transposed_convolution(check):
    def net(b):
        w = np.arange(1, 9).reshape(4, 2, 1, 1)
        y = nn.conv_transpose2d(b.input("x", gc.f32[1, 4, 1, 1]), 4, 1, groups=2, bias=False, weight_init=w)
        return {"y": nn.batch_norm(y, eps=0, name="bn")}

    feeds, weights = {"x": f32(1, 2, 3, 4).reshape(1, 4, 1, 1)}, bn_weights([1, 2, 3, 4], [0] * 4, [0] * 4, [1] * 4)
    assert check(net, feeds, {"y": [7, 20, 129, 200]}, weights) == ["ConvTranspose"]


def test_a_fold_that_would_overflow_is_declined(check):
    def net(b):
        return {"y": nn.batch_norm(conv(pixel(b), 1e30), weight_init=1e30, name="bn")}

    assert "BatchNormalization" in check(net, {"x": ONE["x"] * 1e-30}, {"y": 1e30})
    (reason,) = (reason for log in compiler_for(gc.load(net), "portable").logs for reason in log.declined)
    assert "overflow" in reason and "bn" in reason


def test_a_fold_rounds_once():
    w, scale, var = normal(64), normal(64, seed=1), np.abs(normal(64, seed=2))

    def net(b):
        y = nn.linear(b.input("x", gc.f32[1, 1]), 64, bias=False, name="fc")
        return {"y": nn.batch_norm(y, eps=0.25, name="bn")}

    model = gc.load(net, weights={"fc.weight": w[:, None]} | bn_weights(scale, 0 * w, 0 * w, var))
    exact = w.astype(float) * (scale / np.sqrt(var.astype(float) + 0.25))
    np.testing.assert_array_equal(
        gc.compile(model, device="cpu").run({"x": f32([1])})["y"][0], exact.astype(np.float32)
    )


def test_a_huge_fill_is_not_stored(folder):
    def net(b):
        x, fill = b.input("x", gc.f32[()]), nn.full([32768, 32768], 2.0)
        return {"y": x + fill, "z": fill * fill}

    gc.export(gc.load(net), "net.onnx")
    assert (folder / "net.onnx").stat().st_size < 2000


def test_the_interface_survives(check):
    def net(b):
        b.input("unused", gc.i64[1])
        x = b.input("x", gc.f32[2])
        y = x + 1
        return {"second": y, "first": y, "same": x, "fixed": nn.tensor([4.0])}

    feeds = {"unused": np.array([0]), "x": f32(1, 2)}
    check(net, feeds, {"second": [2, 3], "first": [2, 3], "same": [1, 2], "fixed": [4]})
    assert gc.load("net.onnx").inputs == gc.load(net).inputs


def test_equal_looking_values_are_not_merged(device):
    def net(b):
        x, s, t = b.input("x", gc.f32[1]), b.state("s", gc.f32[1]), b.state("t", gc.f32[1])
        b.assign(s, s + 1)
        b.assign(t, t + 2)
        return {"up": 1 / (x * 0.0), "down": 1 / (x * -0.0), "one": nn.tensor(1), "true": nn.tensor(True)}

    program = gc.compile(gc.load(net), device=device)
    expected = {"up": f32(np.inf), "down": f32(-np.inf), "one": np.array(1), "true": np.array(True)}
    assert_same(program.run({"x": f32(1)}), expected)
    assert_same(program.state_dict(), {"s": f32(1), "t": f32(2)})


@pytest.fixture(params=SWITCHES, ids=str)
def build(request, device):
    inplace, reuse = request.param
    return lambda net, **more: gc.compile(gc.load(net), device=device, inplace=inplace, reuse=reuse, **more)


def test_returned_values_and_feeds_stay_intact(build):
    def net(b):
        a, c = abs(b.input("p", gc.f32[2])), abs(b.input("q", gc.f32[2]))
        return {"a": a, "b": c, "c": (a - c) ** 2}

    feeds = {"p": f32(-1, 2), "q": f32(-4, -3)}
    assert_same(build(net).run(feeds), {"a": f32(1, 2), "b": f32(4, 3), "c": f32(9, 1)})
    assert_same(feeds, {"p": f32(-1, 2), "q": f32(-4, -3)})


def test_sums_of_one_value(build):
    def net(b):
        x = b.input("x", gc.f32[1])
        t = nn.relu(x * 2)
        return {"sum": sum((k * x for k in range(2, 6)), x), "thrice": t + t + t}

    assert_same(build(net).run({"x": f32(1)}), {"sum": f32(15), "thrice": f32(6)})


def test_a_result_outlives_the_state_it_came_from(build):
    def net(b):
        s = b.state("s", gc.f32[4], init=[1, 2, 3, 4])
        y = nn.concat([s[:1], b.input("x", gc.f32[2]), s[3:]])
        b.assign(s, 0)
        return {"y": y, "s_before": s}

    program = build(net)
    first, second = (program.run({"x": f32(8, 9)}) for _ in range(2))
    assert_same(first, {"y": f32(1, 8, 9, 4), "s_before": f32(1, 2, 3, 4)})
    assert_same(second, {"y": f32(0, 8, 9, 0), "s_before": f32(0, 0, 0, 0)})


@pytest.mark.parametrize("shape", [(1,), (1, 1)])
def test_a_write_copies(build, shape):
    def net(b):
        first, second = b.state("a", gc.f32[shape], 0.0), b.state("b", gc.f32[1], 1.0)
        b.assign(first, second.reshape(shape))
        return b.assign(second, second + 1)

    program = build(net)
    program.run({})
    assert [array.item() for array in program.state_dict().values()] == [1, 2]


def test_a_swap(build):
    def net(b):
        first, second = b.state("a", gc.f32[1], 1.0), b.state("b", gc.f32[1], 2.0)
        b.assign(first, second)
        return b.assign(second, first)

    program = build(net)
    program.run({})
    assert_same(program.state_dict(), {"a": f32(2), "b": f32(1)})


def test_ceil_mode_drops_a_window_that_starts_in_the_padding(check):
    def net(b):
        return {"y": nn.avg_pool(b.input("x", gc.f32[1, 1, 9]), 4, 4, pad=2, ceil_mode=True, count_include_pad=False)}

    check(net, {"x": np.ones((1, 1, 9), np.float32)}, {"y": [1, 1, 1]})


def test_a_maximum_keeps_infinities(check):
    def net(b):
        x = b.input("x", gc.f32[2, 2])
        return {"max": nn.max(x, 1), "min": nn.min(-x, 1)}

    check(net, {"x": f32([-np.inf, -np.inf], [-np.inf, 1])}, {"max": [-np.inf, 1], "min": [np.inf, -1]})


# Training


def test_training_mode_batch_norm_is_never_folded(build):
    def net(b):
        return {"y": nn.batch_norm(nn.linear(b.input("x", gc.f32[2, 1]), 1, weight_init=1, bias=False))}

    step = build(net, train=gc.Train(lambda y: y.sum()))
    np.testing.assert_allclose(step.run({"x": f32([1], [3])})["y"].ravel(), [-1, 1], atol=1e-4)


def test_an_update_waits_for_the_gradients_that_read_the_old_weight(build):
    def net(b):
        return {"loss": b.param("w2", gc.f32[()], 3.0) * (b.param("w1", gc.f32[()], 2.0) * b.input("x", gc.f32[()]))}

    step = build(net, train=gc.Train("loss", gc.SGD(lr=0.1)))
    step.run({"x": 1.0})
    assert {key: pytest.approx(w.item()) for key, w in step.state_dict().items()} == {"w1": 1.7, "w2": 2.8}


def test_evaluation_changes_no_state(build):
    def net(b):
        calls = b.state("calls", gc.f32[1])
        h = nn.dropout(nn.batch_norm(nn.linear(b.input("x", gc.f32["N", 4]), 8)))
        return nn.linear(h, 3) + b.assign(calls, calls + 1)

    a, other, c = ({"x": normal(n, 4, seed=n), "label": np.arange(n) % 3} for n in (4, 9, 5))
    plain, interrupted = (build(net, train=gc.Train(optimizer=gc.Adam())) for _ in range(2))
    for step in plain, interrupted:
        step.run(a)
        if step is interrupted:
            step.evaluate(other)
            step.evaluate({"x": other["x"]})
        step.run(c)
    assert_same(interrupted.state_dict(), plain.state_dict())


@pytest.mark.parametrize(("unbiased", "variance"), [(True, 1.1), (False, 1.0)])
@pytest.mark.parametrize("momentum", [{}, {"momentum": 0.9, "momentum_weighs": "old"}])
def test_running_statistics_move_once_a_step(build, unbiased, variance, momentum):
    def net(b):
        return nn.batch_norm(b.input("x", gc.f32[2, 1]), unbiased=unbiased, name="bn", **momentum)

    step = build(net, train=gc.Train(lambda y: (y**3).sum()))
    step.run({"x": f32([1], [3])})
    state = step.state_dict()
    assert (state["bn.running_mean"].item(), state["bn.running_var"].item()) == pytest.approx((0.2, variance))


def two_dropouts(b):
    x = b.input("x", gc.f32[256]) * b.param("w", gc.f32[()], 1.0)
    return {"difference": nn.dropout(x) - nn.dropout(x), "large": nn.dropout(x), "small": nn.dropout(x[:100])}


def test_dropout_masks_differ_by_site_and_step_but_not_by_plan_or_device(build):
    train, feeds = gc.Train(lambda large: large.sum(), gc.SGD(lr=0)), {"x": np.ones(256, np.float32)}
    step = build(two_dropouts, train=train)
    reference = gc.compile(
        gc.load(two_dropouts), device="cpu", train=train, disable=["cse", "simplify"], memory_budget="1MiB"
    )
    first, second = step.run(feeds), step.run(feeds)
    assert_same(first, reference.run(feeds))
    assert_same(second, reference.run(feeds))
    assert first["difference"].any()
    assert (first["large"] != second["large"]).any() and (first["large"][:100] != first["small"]).any()


def test_max_pool_has_one_winner_a_window_and_overlaps_add_up(build):
    def net(b):
        return nn.max_pool(b.input("x", gc.f32[1, 1, 5]), 2, stride=1)

    step = build(net, train=gc.Train(lambda y: y.sum(), None, gradients=["x"]))
    np.testing.assert_array_equal(step.run({"x": f32([[1, 5, 2, 2, 2]])})["x.grad"].ravel(), [0, 2, 1, 1, 0])


def test_a_shift_is_not_moved_behind_a_large_scale(check):
    def net(b):
        x = b.input("x", gc.f32[1, 2])
        return {"y": ((x - [1, 0]) / [1e-8, 1]) @ f32([0.7], [1]), "z": (x[:, :1] * 200 - 200) / 1e-5 + 0.3}

    check(net, {"x": f32([1, 0.5])}, {"y": 0.5, "z": 0.3})


def test_spare_channels_make_no_nan_of_an_infinite_input(check):
    def net(b):
        return {"y": conv(nn.sigmoid(nn.conv2d(pixel(b), 17, 1, weight_init=1)), 1.0)}

    check(net, {"x": ONE["x"] * np.inf}, {"y": 17})
