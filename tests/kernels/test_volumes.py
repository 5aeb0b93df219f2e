"""Windows and resizing of three axes, and very long windows, against the interpreter, with no stock kernel for them."""

import dataclasses
from unittest import mock

import numpy as np
import pytest

from graphc.ir import f32, f64
from graphc.ops.activations import Relu, Tanh
from graphc.ops.convolution import Conv, ConvTranspose, ConvWeightGrad
from graphc.ops.pooling import AvgPool, MaxPool, MaxPoolGrad, MaxPoolIndices
from graphc.ops.resizing import Resize, ResizeGrad
from graphc.ops.shapes import Concat
from graphc.ops.windows import Windowed
from graphc.passes.pipelines import Pipeline
from graphc.targets import target_named
from tests.helpers import normal
from tests.kernels import harness
from tests.kernels.cases import Draw
from tests.kernels.harness import SEEDS, graph_of, lowered

sweep = pytest.mark.sweep
seeds = pytest.mark.parametrize("seed", [pytest.param(seed, marks=sweep) for seed in SEEDS[: len(SEEDS) // 3]])


def check(graph, seed, draw, feeds=None):
    kernels = lowered(graph)
    bounds = {name: draw.sizes[name] for name in graph.dim_names}
    plan = Pipeline((), target_named("cpu", 1)).plan(dataclasses.replace(kernels, bounds=bounds))
    stock = [node.op for node in plan.kernels if node not in plan.generated]
    assert not [op for op in stock if isinstance(op, Windowed | Resize)]
    with mock.patch.object(harness, "lowered", lambda *_: kernels):
        return harness.check(graph, seed, draw.sizes, feeds, tolerance=2e-5)


def triple(draw, low, high):
    return tuple(draw.randint(low, high) for _ in range(3))


def volume(draw, channels):
    sizes = zip("NDHW", (draw.randint(1, 3), *triple(draw, 1, 9)), strict=True)
    batch, *rest = (draw.dim(name, size) for name, size in sizes)
    return batch, channels, *rest


def with_gradients(draw, conv, x, w):
    """A convolution and both its gradients, each with a prologue and an epilogue."""
    y = conv.infer(f32[x], f32[w])
    conv.infer(f32[x].bind(draw.sizes), f32[w])  # the window must fit
    back = ConvTranspose(*conv.window, conv.unread(x[2:], w[2:]), conv.groups)

    def build(x, w, bias, dy):
        x = Relu()(x) - 0.25
        dw = ConvWeightGrad(*conv.window, w.shape[2:], conv.groups)(x, dy * 2)
        return [Relu()(conv(x, w, bias)), back(dy * 2, w) + x, w - dw]

    return graph_of(build, x=x, w=w, bias=w[:1], dy=y.shape)


@seeds
@pytest.mark.parametrize("form", ["direct", "winograd", "grouped", "depthwise"])
def test_convolution_of_volumes(form, seed):
    draw = Draw(seed, f"volumes {form}")

    def make():
        groups = {"grouped": 2, "depthwise": draw.randint(2, 20)}.get(form, 1)
        channels, filters = (1 if form == "depthwise" else draw.choice([1, 3, 16, 21, 48]) for _ in range(2))
        kernel = (draw.randint(1, 3), *draw.pair(2, 3)) if form == "winograd" else triple(draw, 1, 3)
        dilations = (draw.randint(1, 2), *((1, 1) if form == "winograd" else draw.pair(1, 2)))
        conv = Conv(triple(draw, 1, 3), triple(draw, 0, 2) + triple(draw, 0, 2), dilations, groups)
        return with_gradients(draw, conv, volume(draw, groups * channels), (groups * filters, channels, *kernel))

    any_tile = (lambda problem, tile: -draw.random() * sum(tile)) if form == "winograd" else (lambda *_: np.inf)
    with mock.patch("graphc.passes.cpu.select_algorithms.winograd_cost", any_tile):
        check(draw.valid(make), seed, draw)


def test_a_convolution_reads_joined_volumes_in_place():
    draw, conv = Draw(1, "joined"), Conv((2, 1, 1), (1,) * 6, (1, 1, 1))
    shapes = {"a": (2, 3, draw.dim("D", 5), 4, 7), "b": (2, 16, draw.dim("D", 5), 4, 7)}
    first = Conv((1, 1, 1), (0,) * 6, (1, 1, 1))
    graph = graph_of(lambda a, b: conv(Concat(1)(first(a, normal(3, 3, 1, 1, 1)), b), normal(5, 19, 3, 3, 3)), **shapes)
    bodies = [{x.op.name for x in node.op.body.graph.nodes} for node in lowered(graph).nodes if node.op.name == "fused"]
    assert any({"concat", "stack_planes", "packed_conv"} <= body for body in bodies)
    check(graph, 1, draw)


@pytest.mark.parametrize(
    ("seed", "conv", "x", "w"),
    [
        (0, Conv((160,), (200, 200), (1,)), (2, 1, 1000), (18, 1, 400)),  # a spectrogram
        pytest.param(1, Conv((1,), (1100, 0), (1100,)), (2, 5, 1300), (4, 5, 2), marks=sweep),
        pytest.param(2, Conv((70, 1), (3, 1, 0, 1), (1, 1)), (1, 3, 200, 5), (4, 3, 2, 3), marks=sweep),
    ],
)
def test_windows_that_are_too_long_for_an_image(seed, conv, x, w):
    draw = Draw(seed, "long")
    check(with_gradients(draw, conv, (*x[:2], draw.dim("L", x[2]), *x[3:]), w), seed, draw)


@sweep
def test_padding_that_depends_on_the_size():
    draw = Draw(1, "same")
    x = (2, 3, draw.dim("H", 7), 6)
    conv = Conv((2, 2), (x[2] % 2, 0, 1, 1), (1, 1))
    check(with_gradients(draw, conv, x, (4, 3, 3, 3)), 1, draw)


@seeds
def test_pooling_of_volumes(seed):
    draw = Draw(seed, "pooling of volumes")

    def make():
        kernel, x = triple(draw, 1, 3), volume(draw, draw.channels())
        window = triple(draw, 1, 3), tuple(draw.randrange(size) for size in kernel * 2), (1, 1, 1), kernel

        def build(x, dy):
            x = Relu()(x)  # with ties, which go to the first maximum
            return [MaxPool(*window)(x), AvgPool(*window, seed % 2 == 0)(x), MaxPoolGrad(*window)(x, dy)]

        return graph_of(build, x=x, dy=MaxPool(*window).infer(f32[x]).shape)

    check(draw.valid(make), seed, draw)


@seeds
def test_resizing_of_volumes(seed):
    draw = Draw(seed, "resizing of volumes")
    x, sizes = volume(draw, draw.randint(8, 70)), tuple(draw.dim(name, draw.randint(1, 14)) for name in "ABC")
    op = Resize(sizes, draw.choice(["nearest", "linear"]), draw.choice(["half_pixel", "align_corners", "asymmetric"]))

    def build(x, dy):
        return [op(Relu()(x)) + 1, ResizeGrad(x.shape[2:])(dy, *(op.places(x, axis) for axis in (2, 3, 4)))]

    assert "resample_last" in check(graph_of(build, x=x, dy=x[:2] + sizes), seed, draw)


@sweep
@pytest.mark.parametrize("dtype", [f32, f64], ids=str)
def test_pooling_that_no_template_takes(dtype):
    """The channels are open. The values have ties, NaNs and windows of nothing but -inf."""
    draw = Draw(1, "plain pooling")
    x, window = (2, draw.dim("C", 3), 4, 7, 9), ((1, 2, 3), (0, 0, 0, 1, 1, 2), (2, 1, 1), (2, 2, 3))
    feed = normal(2, 3, 4, 7, 9).round()
    feed[0, 0, 2, 3, 4], feed[0, 0, 2, 3, 5], feed[1, 1] = np.nan, np.nan, -np.inf
    means = [AvgPool((2, 1, 2), (1, 0, 2) * 2, (1, 1, 1), (2, 3, 3), counts) for counts in (False, True)]
    ops = [MaxPool(*window), MaxPoolIndices(*window), *means]
    check(graph_of(lambda x: [Tanh()(x * 2), *(op(x.astype(dtype)) for op in ops)], x=x), 1, draw, {"x": feed})


@sweep
@pytest.mark.parametrize("strides", [(1, 1, 1), (2, 1, 3)], ids=str)
def test_convolution_with_a_filter_of_open_size(strides):
    draw = Draw(1, "open filter")
    window, kernel = (strides, (1, 0, 2, 0, 1, 1), (1, 2, 2)), (2, 3, draw.dim("K", 4))

    def build(x, w, bias):
        y = Conv(*window, 2)(Tanh()(x * 2), w, bias)
        return [
            y,
            ConvTranspose(*window, (strides[0] - 1, 0, 0), 2)(y, w),
            ConvTranspose(*window, (0, 0, 0), 2)(y, w, bias[:4]),
        ]

    check(graph_of(build, x=(2, 4, 3, 6, 37), w=(6, 2, *kernel), bias=(6,)), 1, draw)
