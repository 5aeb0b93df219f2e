"""Each template against the interpreter, over odd sizes, at each vector width, with sizes fixed and open."""

import functools
from unittest import mock

import numpy as np
import pytest

from graphc.ir import f32
from graphc.ir.printer import format_graph
from graphc.ops.activations import LogSoftmax, Relu, Sigmoid, Softmax, Tanh
from graphc.ops.convolution import Conv, ConvTranspose, ConvWeightGrad
from graphc.ops.elementwise import Where
from graphc.ops.matmul import Gemm
from graphc.ops.normalization import BatchNormTraining, LayerNorm
from graphc.ops.pooling import AvgPool, MaxPool, MaxPoolGrad
from graphc.ops.resizing import Resize, ResizeGrad
from graphc.ops.shapes import Concat
from tests.helpers import normal
from tests.kernels import harness
from tests.kernels.cases import Draw, seeds
from tests.kernels.harness import SEEDS, graph_of, lowered
from tests.kernels.harness import check as check_on_the_cpu


def around(op):
    """With a prologue on the first operand, and an epilogue that ends in sums."""

    def build(x, *rest):
        y = op(Relu()(x) - 0.25, *rest) * 0.5 + 1
        return [y, (y * y).sum([0, *range(2, y.rank)])]

    return build


def convolution(draw, kind, form):
    kernel, strides = (
        draw.choice([(1, 1), (3, 3), draw.pair(1, 5), draw.pair(1, 5)]),
        draw.choice([(1, 1), draw.pair(1, 3)]),
    )
    dilations = draw.pair(1, 3) if form != "winograd" and draw.random() < 0.4 else (1, 1)
    channels, filters, groups = draw.channels(), draw.channels(), 1
    if form == "grouped":
        groups = draw.randint(2, 4)
        channels, filters = groups * draw.randint(1, 35), groups * draw.randint(2, 70)
    if form == "depthwise":
        channels = filters = groups = draw.choice([channels + 1, 530])
    if form == "winograd" and kernel == (1, 1):
        kernel = (3, 3)
    window = strides, draw.choice([(0,) * 4, draw.pair(0, 3) + draw.pair(0, 3)]), dilations
    conv, x, w = Conv(*window, groups), draw.image(channels), (filters, channels // groups, *kernel)
    y = conv.infer(f32[x], f32[w]).shape
    conv.infer(f32[x].bind(draw.sizes), f32[w])  # the window must fit
    if kind is Conv:
        if draw.random() < 0.3:  # packed at compile time
            return graph_of(around(lambda x: conv(x, normal(*w))), x=x)
        return graph_of(around(conv), x=x, w=w, b=(filters,))
    if kind is ConvTranspose:
        padding = draw.choice([conv.unread(x[2:], kernel), draw.pair(0, 3)])
        return graph_of(around(kind(*window, padding, groups)), dy=(*x[:1], filters, *x[2:]), w=w)
    return graph_of(lambda x, dy, w: w - kind(*window, kernel, groups)(Tanh()(x), dy * 2), x=x, dy=y, w=w)


@seeds
@pytest.mark.parametrize("form", ["direct", "winograd", "grouped", "depthwise"])
@pytest.mark.parametrize("kind", [Conv, ConvTranspose, ConvWeightGrad], ids=lambda kind: kind.name)
def test_convolution(kind, form, seed, check):
    draw = Draw(seed, (kind.name, form))
    graph = draw.valid(lambda: convolution(draw, kind, form))
    any_tile = (lambda problem, tile: -draw.random() * sum(tile)) if form == "winograd" else (lambda *_: np.inf)
    with mock.patch("graphc.passes.cpu.select_algorithms.winograd_cost", any_tile):
        ops = check(graph, seed, draw.sizes, tolerance=2e-5)
    assert {"packed_conv", "weight_grad_last", "cudnn_forward", "cudnn_backward_data", "cudnn_backward_filter"} & ops


@pytest.mark.parametrize("seed", SEEDS)
def test_a_window_of_zeros_gives_exactly_zero_in_winograds_form(seed):
    draw = Draw(seed, "zeros")
    conv, x = Conv(draw.pair(1, 2), draw.pair(0, 2) * 2, (1, 1)), (2, draw.randint(1, 20), draw.dim("H", 19), 23)
    graph = graph_of(lambda x, w: conv(x, w) == 0, x=x, w=(19, x[1], *draw.pair(2, 4)))
    sparse = normal(2, x[1], 19, 23) * (normal(2, 1, 19, 23, seed=1) > 1.5)
    with mock.patch("graphc.passes.cpu.select_algorithms.winograd_cost", lambda problem, tile: -sum(tile)):
        assert "tile=[" in format_graph(lowered(graph))
        harness.check(graph, seed, draw.sizes, {"x": sparse})


@seeds
@pytest.mark.parametrize("kind", [MaxPool, AvgPool, MaxPoolGrad], ids=lambda kind: kind.name)
def test_pooling(kind, seed, check):
    draw = Draw(seed, kind.name)

    def make():
        kernel, x = draw.pair(1, 4), draw.image(draw.channels())
        dilations = (1, 1) if kind is AvgPool else draw.choice([(1, 1), draw.pair(1, 2)])
        pads = tuple(draw.randrange(size) for size in kernel * 2) if dilations == (1, 1) else (0,) * 4
        window = draw.pair(1, 5), pads, dilations, kernel
        if kind is MaxPoolGrad:  # with ties, which go to the first maximum
            return graph_of(
                lambda x, dy: kind(*window)(Relu()(x), dy * 2) + 1, x=x, dy=MaxPool(*window).infer(f32[x]).shape
            )
        return graph_of(around(kind(*window, *[draw.random() < 0.5] * (kind is AvgPool))), x=x)

    assert "pool_last" in check(draw.valid(make), seed, draw.sizes)


@seeds
def test_resizing(seed, check):
    draw = Draw(seed, "resize")
    x, sizes = draw.image(draw.channels()), (draw.dim("A", draw.randint(1, 30)), draw.dim("B", draw.randint(1, 50)))
    op = Resize(sizes, "linear" if seed % 4 else "nearest", draw.choice(["half_pixel", "align_corners", "asymmetric"]))

    def build(x, dy):
        return [*around(op)(x), ResizeGrad(x.shape[2:])(dy * 2, op.places(x, 2), op.places(x, 3)) + x]

    assert "resample_last" in check(graph_of(build, x=x, dy=x[:2] + sizes), seed, draw.sizes)


@seeds
@pytest.mark.parametrize("trans_a", [False, True])
@pytest.mark.parametrize("trans_b", [False, True])
def test_product(trans_a, trans_b, seed, check):
    draw = Draw(seed, (trans_a, trans_b))
    rows, depth = (
        draw.dim("M", draw.choice([1, draw.channels(), 600])),
        draw.dim("K", draw.choice([draw.channels(), 2500])),
    )
    columns = draw.channels()
    a, b = (depth, rows) if trans_a else (rows, depth), (columns, depth) if trans_b else (depth, columns)
    graph = graph_of(around(lambda a, b, bias: Gemm(trans_a, trans_b)(a, b * 2, bias)), a=a, b=b, bias=(columns,))
    assert {"gemm", "cublas_product"} & check(graph, seed, draw.sizes)


def test_a_product_whose_depth_is_cut_between_panels():
    check_on_the_cpu(graph_of(lambda a, b: Gemm()(a, b), a=(3, 2064), b=(2064, 16)), 0)


@seeds
@pytest.mark.parametrize("trans_a", [False, True])
@pytest.mark.parametrize("trans_b", [False, True])
def test_stacked_product(trans_a, trans_b, seed, check):
    draw = Draw(seed, ("stacks", trans_a, trans_b))
    rows, depth, columns = (draw.dim(name, draw.choice([1, draw.channels(), 2 * draw.channels()])) for name in "MKC")
    stacks = [draw.dim(f"S{axis}", draw.randint(2, 3)) for axis in range(draw.randint(1, 2))]
    of_a = [draw.choice([size, size, 1]) for size in stacks][draw.randint(0, 1) :]
    of_b = [size if seed % 2 or number == 0 else 1 for number, size in enumerate(stacks)]
    a, b = (depth, rows) if trans_a else (rows, depth), (columns, depth) if trans_b else (depth, columns)

    def build(a, b):
        return (a.swap_axes(-1, -2) if trans_a else a) @ (b.swap_axes(-1, -2) if trans_b else b * 2)

    graph = graph_of(around(build), a=(*of_a, *a), b=(*of_b, *b))
    assert {"stacked_product", "cublas_product"} & check(graph, seed, draw.sizes)


@pytest.mark.parametrize("rows", [1, 2, 3])
@pytest.mark.parametrize("trans_b", [False, True])
def test_few_rows_times_a_constant_that_is_packed_in_several_passes(rows, trans_b, monkeypatch):
    monkeypatch.setattr("graphc.passes.cpu.pack_matrices.PACKED_BYTES", 1 << 15)
    monkeypatch.setattr("graphc.ir.lazy.PIECE_BYTES", 1 << 14)
    w = normal(*((221, 300) if trans_b else (300, 221)))
    graph = graph_of(lambda x: Gemm(trans_b=trans_b)(x, w), x=(rows, 300))
    assert "packed_conv" in check_on_the_cpu(graph, rows)


@seeds
def test_a_depthwise_convolution_computes_the_1x1_convolution_before_it(seed, check, monkeypatch):
    monkeypatch.setattr("graphc.targets.cpu.filters.LARGE_IMAGE", 0)
    draw = Draw(seed, "inverted")
    thin, wide, kernel, stride = draw.randint(1, 32), draw.randint(2, 70), draw.choice([3, 5]), draw.randint(1, 2)
    x = draw.dim("N", 2), thin, draw.dim("H", draw.randint(3, 60)), draw.dim("W", draw.randint(24, 40))
    gate = draw.choice([lambda y: y, lambda y: Relu()(y + 1), lambda y: y * Sigmoid()(y)])

    def build(x, w, v):
        y = gate(Conv((1, 1), (0,) * 4, (1, 1))(Conv((1, 1), (1,) * 4, (1, 1), thin)(x, normal(thin, 1, 3, 3)), w))
        y = Conv((stride, stride), (kernel // 2,) * 4, (1, 1), wide)(y, v)
        return [y + 1, y.mean([0, 2, 3])][: 1 + seed % 2]

    graph = graph_of(build, x=x, w=(wide, thin, 1, 1), v=(wide, 1, kernel, kernel))
    check(graph, seed, draw.sizes)
    bodies = [node.op.body.graph.nodes for node in lowered(graph).nodes if node.op.name == "fused"]
    assert max(sum(x.op.name == "packed_conv" for x in body) for body in bodies) == 2


@seeds
def test_a_shuffle_of_channels_keeps_them_last(seed, check):
    draw = Draw(seed, "shuffle")
    parts = draw.sample([draw.randint(2, 8), draw.randint(2, 40)], 2)
    x = draw.dim("N", 2), parts[0] * parts[1], draw.dim("H", draw.randint(2, 30)), draw.randint(2, 9)

    def build(x):
        y = MaxPool((1, 1), (1,) * 4, (1, 1), (3, 3))(x)
        y = y.reshape(x.shape[0], *parts, *x.shape[2:]).swap_axes(1, 2).reshape(x.shape)
        return MaxPool((1, 1), (1,) * 4, (1, 1), (3, 3))(y * 2 if seed % 2 else y)

    graph = graph_of(build, x=x)
    check(graph, seed, draw.sizes)
    bodies = [node.op.body.graph.nodes for node in lowered(graph).nodes if node.op.name == "fused"]
    assert sum(x.op.name == "transpose" for body in bodies for x in body) == 3  # in, the shuffle, and out


def any_shape(draw):
    sizes = [draw.choice([1, 2, 3, 5, 16, 19]) for _ in range(draw.randint(1, 3))]
    sizes.insert(draw.randint(0, len(sizes)), draw.choice([draw.channels(), 2100]))
    return tuple(draw.dim(f"D{axis}", size) if draw.random() < 0.6 else size for axis, size in enumerate(sizes))


@seeds
@pytest.mark.parametrize("name", ["reduce_sum", "reduce_mean", "reduce_max", "reduce_min"])
def test_reductions(name, seed, check):
    draw = Draw(seed, name)
    shape = any_shape(draw)
    choices = [draw.sample(range(len(shape)), draw.randint(1, len(shape))) for _ in range(2)] + [[0], [-1], [1]]
    graph = graph_of(
        lambda x: [(x + i).reduce(name, axes, i % 2 == 0) * 3 for i, axes in enumerate(choices, 1)], x=shape
    )
    assert name in check(graph, seed, draw.sizes)


@seeds
def test_softmax_and_norms(seed, check):
    draw = Draw(seed, "rows")
    shape = (draw.dim("N", draw.randint(2, 40)), draw.channels() + 1, draw.dim("T", draw.choice([2, 10, 37, 2100])))

    def build(x, scale, per_channel):
        normalized = x.emitter.emit_all(
            BatchNormTraining(),
            Conv((1,), (0, 0), (1,), shape[1])(x, np.ones((shape[1], 1, 1))),
            per_channel,
            per_channel,
        )
        return [
            Softmax(2)(x * 3),
            LogSoftmax(2)(x + scale),
            Softmax(1)(x),
            LayerNorm()(x + 1, scale, scale),
            *normalized,
        ]

    assert {"reduce_max", "exp", "channel_moments"} <= check(
        graph_of(build, x=shape, scale=shape[2:], c=shape[1:2]), seed, draw.sizes, tolerance=2e-5
    )


@seeds
@pytest.mark.parametrize("round", range(3))
def test_elementwise_ops_through_views(round, seed, check):
    draw = Draw(seed, round)
    shape = any_shape(draw)

    def step(values):
        x, axis = draw.choice(values[-3:]), draw.randrange(len(shape))
        other = draw.choice([y for y in values if y.shape == x.shape])
        return draw.choice(
            [
                lambda: Tanh()(x) + other,
                lambda: Where()(x < other * 0.5, x, 2.0),
                lambda: x * other.slice(axis, 0, 1),
                lambda: x - other.mean(axis, keepdims=True),
                lambda: x.transpose(draw.sample(range(x.rank), x.rank)) * 2,
                lambda: x.transpose(*range(axis), x.rank - 1, *range(axis, x.rank - 1)) + 1,
                lambda: x.slice(axis, None, None, draw.choice([2, -1])) + 1,
                lambda: (x.reshape(-1) * 3).reshape(x.shape[::-1]),
                lambda: Concat(draw.choice([axis, x.rank - 1]))(x * 2, other, x) - 1 if x.shape == shape else -x,
            ]
        )()

    def build(*values):
        values = list(values)
        for _ in range(10):
            values.append(step(values))
        return [values[-1], values[-4], values[-1] > 0.123]

    assert check(graph_of(build, a=shape, b=shape), seed, draw.sizes)


@seeds
def test_a_concatenation_is_read_in_place(seed, check):
    draw = Draw(seed, "concat")
    a = draw.image(draw.channels())
    b, conv = (a[0], draw.channels(), *a[2:]), Conv((1, 1), (1, 1, 1, 1), (1, 1))

    def build(a, b, w):
        pooled = MaxPool((1, 1), (0,) * 4, (1, 1), (1, 1))(a)
        return conv(Concat(1)(Relu()(pooled), b * 2), w)

    assert "concat" in check(graph_of(build, a=a, b=b, w=(9, a[1] + b[1], 3, 3)), seed, draw.sizes)


def test_a_cpu_with_only_avx2_checks_vectors_of_16_floats(monkeypatch):
    monkeypatch.setattr(harness, "at_width", functools.partial(harness.at_width, has_avx512=False))
    graph = graph_of(around(lambda x, w: Softmax(1)(x @ w)), x=(7, 45), w=(45, 37))
    assert "gemm" in check_on_the_cpu(graph, harness.WIDTHS.index(16))
