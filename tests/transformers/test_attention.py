"""Attention as users meet it, against NumPy."""

import numpy as np
import pytest

import graphc as gc
from graphc.driver.api import compiler_for
from graphc.ops.attention import Attention
from tests.helpers import assert_close, normal

pytestmark = pytest.mark.usefixtures("quick_compiler")


def attending(shapes, **arguments):
    def model(b):
        inputs = {name: b.input(name, type) for name, type in shapes.items()}
        y = gc.nn.attention(**inputs, **arguments)
        return {"y": y, "total": (y * y).sum()}

    return gc.load(model)


@pytest.mark.parametrize("kernels", ["auto", "stock"])
@pytest.mark.parametrize("dtype", [gc.boolean, gc.f32], ids=str)
def test_a_fully_masked_row_gives_zeros_and_finite_gradients(kernels, dtype, device):
    shapes = {"q": gc.f32[2, 4, 3, 8], "k": gc.f32[2, 2, 5, 8], "v": gc.f32[2, 2, 5, 6], "mask": dtype[3, 5]}
    feeds = {name: normal(*shapes[name].shape, seed=i) for i, name in enumerate("qkv")}
    flags = np.array([[1, 0, 1, 1, 0], [0] * 5, [1] * 5], bool)
    feeds["mask"] = flags if dtype is gc.boolean else np.where(flags, 0, -np.inf)
    train = gc.Train("total", None, gradients=["q", "k", "v"])
    results = gc.compile(attending(shapes), device, train=train, kernels=kernels).run(feeds)
    powers = np.exp(feeds["q"].astype(float) @ feeds["k"].repeat(2, 1).mT / 8**0.5) * flags
    assert_close(results["y"], powers / np.maximum(powers.sum(3, keepdims=True), 1e-300) @ feeds["v"].repeat(2, 1))
    assert not results["y"][:, :, 1].any() and not results["q.grad"][:, :, 1].any()
    assert all(np.isfinite(results[f"{name}.grad"]).all() and results[f"{name}.grad"].any() for name in "qkv")


def test_dropout_is_the_same_in_all_kernels_and_new_in_each_step(device):
    """With equal scores and values of one key each, the result is the mask."""
    shapes = dict.fromkeys("qkv", gc.f32[2, 2, 64, 64])
    feeds = {"q": np.zeros((2, 2, 64, 64)), "k": normal(2, 2, 64, 64), "v": np.broadcast_to(np.eye(64), (2, 2, 64, 64))}
    model, train = attending(shapes, dropout=0.25), gc.Train("total", None, gradients=["v"])
    steps = [gc.compile(model, device, train=train, kernels=kernels) for kernels in ("auto", "stock")]
    first, stock, second = (step.run(feeds) for step in (*steps, steps[0]))
    assert_close(*({name: each[name] for name in ("y", "v.grad")} for each in (first, stock)))
    assert_close(np.unique(first["y"]), np.array([0, 1 / 48]))
    assert (
        abs((first["y"] == 0).mean() - 0.25) < 0.015
        and abs(((first["y"] == 0) & (second["y"] == 0)).mean() - 1 / 16) < 0.01
    )
    assert_close(gc.compile(model, device).run(feeds)["y"], np.full((2, 2, 64, 64), 1 / 64))


def test_dropout_treats_neighbours_independently():
    """Even where the seeds are neighbours too."""
    q, k = np.zeros((1, 1, 1024, 1)), np.zeros((1, 1, 1024, 1))
    kept = Attention(1.0, dropout=0.5)._evaluate_weights(q, k, np.arange(1024, dtype=np.int32)[None, None])[1][0, 0] - 1
    for shift in (0, 1), (0, 2), (0, 3), (0, 16), (1, 0), (2, 0), (1, 1):
        assert abs((kept * np.roll(kept, shift, (0, 1))).mean()) < 4 / 1024
    assert max(abs(kept.mean(axis)).max() for axis in (0, 1)) < 4.5 / 32


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_memory_grows_with_the_length_and_not_with_its_square(target):
    def planned(length):
        model = attending(dict.fromkeys("qkv", gc.f32[1, 4, length, 32]), causal=True)
        train = gc.Train("total", None, gradients=["q", "k", "v"])
        return compiler_for(model, target, train=train, kernels="generated", threads=2).report().total_bytes

    assert planned(4096) <= 8.1 * planned(512)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": gc.f32[2, 5, 8]}, r"takes \[N, heads, T, D\]"),
        ({"k": gc.f32[2, 3, 5, 8], "v": gc.f32[2, 3, 5, 8]}, "must be a multiple"),
        ({"v": gc.f32[2, 4, 6, 8]}, "first three axes"),
        ({"mask": gc.i64[5, 5]}, "must be bool or f32"),
        ({"mask": gc.boolean[2, 5]}, "does not broadcast"),
    ],
)
def test_operands_that_do_not_fit(change, message):
    with pytest.raises(gc.GraphcError, match=message):
        attending(dict.fromkeys("qkv", gc.f32[2, 4, 5, 8]) | change)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_turns_each_pair_by_its_angle(interleaved, device):
    def model(b):
        x, positions = b.input("x", gc.f32[2, 3, "T", 8]), b.input("positions", gc.i64[2, "T"])
        return [gc.nn.rotary(x, each, 100.0, interleaved) for each in (positions, positions[0], positions[0, 0])]

    x, positions = normal(2, 3, 4, 8), np.array([[5, 6, 7, 8], [0, 9, 2, 2]])
    results = gc.compile(gc.load(model), device).run({"x": x, "positions": positions})

    def as_complex(y):
        return y[..., ::2] + 1j * y[..., 1::2] if interleaved else y[..., :4] + 1j * y[..., 4:]

    for y, places in zip(results.values(), (positions, positions[:1], positions[:1]), strict=True):
        expected = as_complex(x) * np.exp(1j * places[:, None, :, None] * 100.0 ** (-np.arange(4) / 4))
        np.testing.assert_allclose(as_complex(y), expected, atol=1e-5)
