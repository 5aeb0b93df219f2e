"""Winograd's convolutions keep a NaN, an infinity or an outlier within the windows that hold it."""

from unittest import mock

import numpy as np
import pytest

from graphc.ir import f32
from graphc.ir.interpreter import interpret
from graphc.ir.printer import format_graph
from graphc.ops.convolution import Conv, ConvTranspose, ConvWeightGrad
from tests.helpers import normal
from tests.kernels.cases import Draw
from tests.kernels.harness import SEEDS, WIDTHS, graph_of, lowered, run_guarded


def drawn_case(draw, kind, **attributes):
    """Returns a graph of one convolution with a random window and random sizes."""
    kernel, strides = draw.choice([(3, 3), draw.pair(2, 5)]), draw.choice([(1, 1), draw.pair(1, 4)])
    window = strides, draw.pair(0, 3) + draw.pair(0, 3), (1, 1)
    x = draw.image(draw.choice([3, 20, 70]))
    w = (draw.choice([5, 16, 70]), x[1], *kernel)
    y = Conv(*window).infer(f32[x], f32[w]).shape
    Conv(*window).infer(f32[x].bind(draw.sizes), f32[w])  # the window must fit
    if kind is ConvTranspose:
        return graph_of(kind(*window, draw.pair(0, 2), **attributes), x=x, other=(w[1], w[0], *kernel))
    return (
        graph_of(kind(*window, kernel), x=x, other=y)
        if kind is ConvWeightGrad
        else graph_of(kind(*window), x=x, other=w)
    )


def in_winograds_form(draw, kind, **attributes):
    """Returns a graph, the same graph in kernels with tiles drawn at random, and ordinary feeds for them."""
    graph = draw.valid(lambda: drawn_case(draw, kind, **attributes))
    with mock.patch("graphc.passes.cpu.select_algorithms.winograd_cost", lambda _, tile: -draw.random() * sum(tile)):
        kernels = lowered(graph)
    assert "tile=[" in format_graph(kernels)
    inputs = graph.bind(draw.sizes).inputs
    return graph, kernels, {name: normal(*node.type.shape, seed=len(name)) for name, node in inputs.items()}


def spoil(draw, x, values):
    """Puts each value into one element, and the last into a rectangle of all channels too."""
    for value in values:
        x[tuple(map(draw.randrange, x.shape))] = value
    x[0, :, draw.randrange(x.shape[2]) :, draw.randrange(x.shape[3]) :] = values[-1]


def assert_each_is_close(graph, kernels, feeds, draw, seed):
    """The error of each result is measured against the terms of that result alone."""
    sizes = {name: size for name, size in draw.sizes.items() if name in graph.dim_names}
    found = run_guarded(kernels, feeds, WIDTHS[seed % 3], sizes)["y0"]
    expected = interpret(graph, feeds)[0]["y0"]
    terms = interpret(graph, {name: np.where(x == 0, 0, abs(x) + 1).astype(x.dtype) for name, x in feeds.items()})
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(found[~is_finite], expected[~is_finite])
    assert (abs(found - expected)[is_finite] <= 1e-4 * (1 + terms[0]["y0"][is_finite])).all()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", [Conv, ConvTranspose], ids=lambda kind: kind.name)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_bad_pixel_reaches_only_its_windows(kind, seed):
    draw = Draw(seed, ("bad pixel", kind.name))
    graph, kernels, feeds = in_winograds_form(draw, kind)
    x, w = feeds.values()
    is_masked = normal(*w.shape[2:], seed=seed) > 0.5
    for values in [np.nan, np.inf, -np.inf], [1e30, -9999], [1e5, 0], [-3e33]:
        spoil(draw, spoiled := x.copy(), values)
        assert_each_is_close(graph, kernels, {"x": spoiled, "other": w}, draw, seed)
    x[..., 2:-2:3, 2:-2:3] = 1e12  # which only the filter's zeros may keep from a result
    assert_each_is_close(graph, kernels, {"x": x, "other": w * ~is_masked}, draw, seed)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_value_that_is_not_finite_reaches_only_its_taps_of_the_filters_gradient(seed):
    draw = Draw(seed, "bad gradient")
    graph, kernels, feeds = in_winograds_form(draw, ConvWeightGrad)
    x, dy = feeds.values()
    x[0, 0, 0, 0], x[-1, 1, -1, -1], x[0, 2, -1, 0] = np.inf, np.nan, -np.inf
    dy[tuple(map(draw.randrange, dy.shape))] = np.inf
    assert_each_is_close(graph, kernels, feeds, draw, seed)


@pytest.mark.parametrize("seed", SEEDS[:3])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_value_that_is_not_finite_reaches_only_its_windows_of_the_images_gradient(seed):
    draw = Draw(seed, "bad image gradient")
    graph, kernels, feeds = in_winograds_form(draw, ConvTranspose, is_gradient=True)
    spoil(draw, feeds["x"], [np.nan, np.inf, 0])
    assert_each_is_close(graph, kernels, feeds, draw, seed)
