"""Each of the CPU's fast forms against the interpreter, over odd sizes and channel counts.

A form runs on onnxruntime at this CPU's block size, and in the interpreter at the other one.
"""

from unittest import mock

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import graphc as gc
from graphc.driver.api import compiler_for
from graphc.ir import Emitter, Input, f32
from graphc.ir.interpreter import interpret
from graphc.ops.convolution import Conv, Convolution, ConvTranspose, ConvWeightGrad
from graphc.ops.pooling import MaxPool, MaxPoolGrad
from graphc.passes.cpu.costs import blocked_costs
from graphc.passes.cpu.geometry import Problem
from graphc.passes.cpu.tile_batch import tile_batch
from graphc.passes.pipelines import Pipeline
from graphc.passes.registry import PASSES
from graphc.passes.rewrite import rewrite
from graphc.runtime.devices import cpu_block
from graphc.targets import target_named
from tests.helpers import assert_close, graph_feeds, normal, run_plan

BLOCKS = [8, 16]


def pair(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def graph_of(build, **shapes):
    emitter = Emitter()
    y = build(*(emitter.emit(Input(f32[shape], name)) for name, shape in shapes.items()))
    return emitter.finish("test", {"y": y.node})


def tiles_of(size):
    smaller = PASSES["tile-batch"]._replace(function=lambda graph, log: tile_batch(graph, log, size))
    return mock.patch.dict(PASSES, {"tile-batch": smaller})


def check(graph, block, feeds=None, tolerance=1e-5, tile_bytes=1 << 30):
    """The names of the ops in the lowered graph, once its results have matched."""
    feeds, pipeline = feeds or graph_feeds(graph), Pipeline(["select-algorithms"], target_named("cpu", block))
    with tiles_of(tile_bytes):
        lowered = pipeline.lower(graph)
    outputs, updates = run_plan(pipeline.plan(lowered), feeds) if block == cpu_block() else interpret(lowered, feeds)
    expected_outputs, expected = interpret(graph, feeds)
    assert_close(outputs, expected_outputs, tolerance)
    if expected:  # a gradient that is 0 in exact arithmetic has no relative error, so all updates are compared as one
        assert_close(*(np.concatenate([each[key].ravel() for key in expected]) for each in (updates, expected)))
    return {node.op.name for node in lowered.nodes}


@st.composite
def convolutions(draw, kind, block, algorithm):
    """A graph of one op, with the algorithm set."""
    winograd, batch = algorithm == "winograd", draw(st.sampled_from([1, 2, 3, block + 1, 8 * block]))
    kernel, strides, sizes = draw(pair(1, 5)), draw(pair(1, 3)), draw(pair(1, 13))
    dilations = (1, 1) if winograd or draw(st.booleans()) else draw(pair(1, 3))
    channels, filters, groups = draw(st.integers(1, 2 * block + 3)), draw(st.integers(1, 2 * block + 3)), 1
    if algorithm == "direct":
        channels, filters, groups = draw(
            st.sampled_from([(channels, filters, 1)] * 3 + [(channels,) * 3, (2 * block, 4 * block, 2)])
        )
    conv = Conv(strides, draw(pair(0, 3)) + draw(pair(0, 3)), dilations, groups)
    x, w = (batch, channels, *sizes), (filters, channels // groups, *kernel)
    try:
        y = conv.infer(f32[x], f32[w]).shape
        window, bias = (conv.strides, conv.pads, conv.dilations), draw(st.booleans())
        if kind is Conv:
            graph = graph_of(conv, x=x, w=w, **{"b": (filters,)} if bias else {})
        elif kind is ConvTranspose:
            graph = graph_of(
                kind(*window, draw(st.just(conv.unread(sizes, kernel)) | pair(0, 3)), groups),
                dy=y,
                w=w,
                **{"b": (channels,)} if bias else {},
            )
        else:
            graph = graph_of(kind(*window, kernel, groups), x=x, dy=y)
    except gc.GraphcError:
        assume(False)
    options = [op for op in blocked_costs(Problem.of(graph.outputs["y"]), block, True) if op.algorithm == algorithm]
    assume(options)
    op = draw(st.sampled_from(options))
    return rewrite(graph, lambda r, node: op(*r.values(node)) if isinstance(node.op, Convolution) else None)


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize(
    ("kind", "algorithm"),
    [(kind, name) for kind in (Conv, ConvTranspose, ConvWeightGrad) for name in ("direct", "winograd")]
    + [(ConvWeightGrad, "gemm")],
)
@given(data=st.data())
def test_convolution(kind, algorithm, block, data):
    graph = data.draw(convolutions(kind, block, algorithm))
    ops = check(graph, block, tile_bytes=data.draw(st.sampled_from([1, 1 << 12, 1 << 30])), tolerance=2e-5)
    assert not {"conv", "conv_transpose"} & ops


def after_a_convolution(build, shape):
    """`build` on a blocked image that equals the input."""
    identity = np.eye(shape[1]).reshape(shape[1], shape[1], 1, 1)
    return lambda x, *rest: build(Conv((1, 1), (0, 0, 0, 0), (1, 1))(x, identity), *rest)


@pytest.mark.parametrize("block", BLOCKS)
@given(pair(1, 3), pair(1, 3), pair(3, 9), st.integers(1, 19), st.data())
def test_max_pool_gradient_goes_to_the_first_maximum(block, kernel, strides, sizes, channels, data):
    pads = tuple(data.draw(st.integers(0, size - 1)) for size in kernel * 2)
    window, shape = (strides, pads, (1, 1), kernel), (3, channels, *sizes)
    pooled = MaxPool(*window).infer(f32[shape]).shape
    graph = graph_of(after_a_convolution(MaxPoolGrad(*window), shape), x=shape, dy=pooled)
    ties = {"x": np.round(normal(*shape)) - 1, "dy": normal(*pooled)}
    assert "scatter_add" not in check(graph, block, ties, 1e-6, tile_bytes=1)


def test_max_pool_gradient_passes_over_masked_pixels():
    shape, window = (1, 8, 4, 4), ((2, 2), (0, 0, 0, 0), (1, 1), (2, 2))
    build = after_a_convolution(lambda x, mask, dy: MaxPoolGrad(*window)(x + mask, dy), shape)
    graph = graph_of(build, x=shape, mask=shape, dy=(1, 8, 2, 2))
    mask = np.where(normal(*shape, seed=3) < 0.5, -np.inf, 0).astype(np.float32)
    assert "scatter_add" not in check(graph, cpu_block() or 8, graph_feeds(graph) | {"mask": mask})


def network(widths, activation, stride, pool):
    def net(b):
        x = b.input("image", gc.f32["N", 3, 9, 11])
        x = gc.nn.batch_norm(gc.nn.conv2d(x, widths[0], 3, pad=1))
        x = activation(x)
        y = gc.nn.batch_norm(gc.nn.conv2d(x, widths[1], 3, stride=stride, pad=1))
        x = gc.nn.relu(y + gc.nn.conv2d(x, widths[1], 1, stride=stride))
        x = pool(x, 2)
        return gc.nn.linear(gc.nn.flatten(gc.nn.concat([x, x * x], 1)), 2)

    return net


def step_graph(source, batch, **train):
    compiler = compiler_for(gc.load(source, {"N": batch}), "portable", train=gc.Train(**train))
    return compiler.graph.bind({"N": batch})


ACTIVATIONS = [gc.nn.relu, gc.nn.tanh, gc.nn.prelu, lambda x: gc.nn.prelu(x, per_channel=True), gc.nn.leaky_relu]


@pytest.mark.parametrize("block", BLOCKS)
@settings(max_examples=settings().max_examples // 4)
@given(
    pair(2, 17),
    st.sampled_from(ACTIVATIONS),
    st.integers(1, 2),
    st.sampled_from([gc.nn.max_pool, gc.nn.avg_pool]),
    st.integers(2, 7),
    st.integers(0, 15),
)
def test_whole_steps_in_tiles(block, widths, activation, stride, pool, batch, tile):
    graph = step_graph(network(widths, activation, stride, pool), batch, optimizer=gc.SGD(0.01, momentum=0.9))
    assert "blocked_dots" in check(graph, block, tile_bytes=1 << tile)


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
    assert not cpu_block() or any(
        log.applied["winograd"] for log in step._executor.plans.logs
    )  # the gradients may use it
    assert_close(step.run({"x": x}), interpret(compiler_for(model, "portable", train=train).graph, {"x": x})[0])


def test_the_mean_of_a_large_flat_image_keeps_its_digits():
    shape = (1, 3, 512, 512)
    graph = graph_of(after_a_convolution(lambda x: x.mean([2, 3]), shape), x=shape)
    assert "blocked_means" in check(graph, cpu_block() or 8, {"x": np.full(shape, 0.7, np.float32)}, 2e-5)
