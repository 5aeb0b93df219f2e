"""Random bits in each place of a generated kernel, and what dropout costs a step."""

import re

import numpy as np
import pytest

import graphc as gc
from graphc.driver.api import compiler_for
from graphc.ir import Emitter, Input, f32, i32, i64, product
from graphc.ir.dims import bind_dim
from graphc.ir.interpreter import interpret
from graphc.ops.convolution import Conv
from graphc.ops.matmul import Gemm
from graphc.ops.random import RandomBits
from graphc.ops.shapes import Iota
from graphc.passes.memory import split_batch
from graphc.passes.pipelines import Pipeline
from graphc.runtime.cuda import nvidia
from graphc.runtime.cuda.gpu import program_text
from graphc.targets import target_named
from tests.helpers import assert_same, plan_of
from tests.kernels.harness import WIDTHS, lowered, run_guarded, run_on_gpu

nn = gc.nn
COUNTER = np.array(-(2**61) - 12345)


def draw(counter, shape, bits, site):
    emitter = counter.emitter
    terms = [
        (emitter.emit(Iota(size)) * product(shape[axis + 1 :])).astype(i32).along(axis, len(shape))
        for axis, size in enumerate(shape)
    ]
    return RandomBits(bits)(counter, emitter.constant(site * 0x123456789ABCDEF, i64), *terms)


def every_place(rows, columns):
    """All results are whole numbers that a float32 holds, so each has one right value."""
    emitter = Emitter()
    counter, x = emitter.emit(Input(i64[()], "counter")), emitter.emit(Input(f32[rows, columns], "x"))
    w = emitter.emit(Input(f32[x.shape[1], 24], "w"))
    rows, columns = x.shape

    def small(site, *shape):
        return draw(counter, shape, 3, site).astype(f32)

    both, dropped, of_rows = (
        draw(counter, (3, rows, columns), 31, 1),
        x * small(2, *x.shape),
        draw(counter, (rows,), 31, 3),
    )
    outputs = {
        "words": both,
        "rounded": both.astype(f32),
        "vector": draw(counter, (columns,), 24, -4),
        "one": draw(counter, (1,), 31, 5),
        "of rows": of_rows,
        "rows": dropped - dropped.sum(1, keepdims=True),
        "after rows": dropped.sum(1) + (of_rows.astype(f32) < 2**30).astype(f32),
        "sums": (x * small(6, *x.shape)).sum(0),
        "product": Gemm()(x * small(7, *x.shape), w) * small(8, rows, 24),
        "other rows": Gemm()(x + 1, w).reshape(rows, 8, 3) * small(9, rows, 8, 3),
        "broadcast": x * small(10, rows, 1),
        "of other bits": RandomBits()(counter, counter, draw(counter, x.shape, 31, 11)),
    }
    return emitter.finish("random", {name: y.node for name, y in outputs.items()})


def check_every_place(run, target, rows, columns):
    graph, rng = every_place(rows, columns), np.random.default_rng(0)
    sizes = {name: size for name, size in {"N": 7, "C": 21}.items() if name in graph.dim_names}
    shapes = {name: [bind_dim(dim, sizes) for dim in graph.inputs[name].type.shape] for name in ("x", "w")}
    feeds = {"counter": COUNTER, **{name: np.float32(rng.integers(1, 5, shape)) for name, shape in shapes.items()}}
    fused = lowered(graph, target)
    assert not any(node.type.dtype is gc.u32 for node in fused.nodes)  # nothing was left to stock kernels
    expected = {name: y.astype(graph.outputs[name].type.dtype.numpy) for name, y in interpret(graph, feeds)[0].items()}
    assert_same(run(fused, feeds, sizes), expected)


SHAPES = pytest.mark.parametrize(("rows", "columns"), [(5, 37), (12, 64), ("N", "C")])


@SHAPES
@pytest.mark.parametrize("width", WIDTHS)
def test_c_gives_the_interpreters_bits(width, rows, columns):
    check_every_place(lambda graph, feeds, sizes: run_guarded(graph, feeds, width, sizes), "cpu", rows, columns)


@SHAPES
def test_cuda_gives_the_interpreters_bits(cuda_device, rows, columns):
    def on_the_host(graph, feeds, sizes):
        return run_guarded(graph, feeds, WIDTHS[0], sizes, "cuda")

    check_every_place(run_on_gpu if cuda_device == "cuda" else on_the_host, "cuda", rows, columns)


@pytest.mark.peers
def test_nvrtc_compiles_them_with_no_spills():
    plans = [plan_of(every_place(*shape), "cuda", generated=True) for shape in [(5, 37), (12, 64)]]
    kernels = {kernel.source: kernel for plan in plans for kernel in plan.generated.values() if kernel.launches}
    _, log = nvidia.compile_cubin(program_text(kernels.values()), 90, ["--ptxas-options=-v"])
    assert set(re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", log)) == {("0", "0")}


def transformer(b, p, layers=4):
    ids = b.input("ids", gc.i64[4, 32])
    x, batch = nn.dropout(nn.embedding(ids, 100, 48), p), ids.shape[0]
    for _ in range(layers):
        q, k, v = (
            y.reshape(batch, 32, 3, 16).swap_axes(1, 2) for y in nn.split(nn.linear(nn.layer_norm(x), 144), 3, -1)
        )
        y = nn.attention(q, k, v, causal=True, dropout=p).swap_axes(1, 2).reshape(x.shape)
        x = x + nn.dropout(nn.linear(y, 48), p)
        x = x + nn.dropout(nn.linear(nn.dropout(nn.gelu(nn.linear(nn.layer_norm(x), 192)), p), 48), p)
    return nn.linear(nn.layer_norm(x), 100)


def step_plan(build, target, axis=-1):
    train = gc.Train(gc.CrossEntropy(axis=axis), gc.AdamW(1e-3))
    compiler = compiler_for(gc.load(build), target, train=train, kernels="generated")
    return compiler.make_plan(compiler.first_sizes, None)


def launched(plan):
    return [node for node in plan.kernels if node.op.name != "workspace"]


def draws_in(node):
    return [x for x in node.op.body.graph.nodes if isinstance(x.op, RandomBits)] if node.op.name == "fused" else []


def assert_no_mask_is_stored(plan, sites):
    """Each site is drawn by a kernel of each pass, and no kernel returns what only its draws determine."""
    assert sum(len(draws_in(node)) for node in plan.kernels) >= 2 * sites
    for node in plan.kernels:
        masks = {x for x in draws_in(node) if x.op.bits == 24}  # the others are attention's seeds, one for a row
        for x in node.op.body.graph.nodes if masks else ():
            if not masks.isdisjoint(x.inputs) and all(y in masks or y.is_constant for y in x.inputs):
                masks.add(x)
        assert not masks or masks.isdisjoint(node.op.body.graph.roots)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_dropout_adds_few_kernels_to_a_transformers_step(target):
    plain, dropping = (step_plan(lambda b, p=p: transformer(b, p), target) for p in (0, 0.1))
    assert len(launched(dropping)) <= 1.15 * len(launched(plain))
    assert_no_mask_is_stored(dropping, 13)
    shallower = step_plan(lambda b: transformer(b, 0.1, layers=3), target)
    assert (
        len({len({x.source for x in plan.generated.values()}) for plan in (shallower, dropping)}) == 1
    )  # layers share


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_the_mask_of_an_image_is_drawn_with_its_channels_last(target):
    def net(b):
        x = nn.dropout(nn.relu(nn.conv2d(b.input("x", gc.f32[4, 3, 10, 10]), 16, 3)), 0.25)
        return nn.conv2d(x, 16, 3).mean([2, 3])

    plan = step_plan(net, target, axis=1)
    assert {x.type.shape for node in plan.kernels for x in draws_in(node)} == {(4, 8, 8, 16)}
    assert_no_mask_is_stored(plan, 1)


@pytest.mark.parametrize("batch", [3, 19])
def test_pieces_of_the_batch_draw_their_own_part_of_the_mask(batch, monkeypatch):
    monkeypatch.setattr(split_batch, "SMALLEST_PIECE", 1)
    emitter = Emitter()
    counter, x = emitter.emit(Input(i64[()], "counter")), emitter.emit(Input(f32[batch, 16, 9, 10], "x"))
    y = Conv((1, 1), (0,) * 4, (1, 1))(x, np.ones((19, 16, 1, 1), np.float32))
    graph = emitter.finish("pieces", {"y": (y * draw(counter, y.shape, 3, 1).astype(f32)).node})
    split = Pipeline((), target_named("cpu", 1)).apply(lowered(graph), "split-batch")
    parts = [x.type.shape[0] for node in split.nodes for x in draws_in(node)]
    assert len(parts) > 1 and sum(parts) == batch
    feeds = {"counter": COUNTER, "x": np.ones(x.shape, np.float32)}
    assert_same(run_guarded(split, feeds, WIDTHS[0]), {"y": np.float32(interpret(graph, feeds)[0]["y"])})
