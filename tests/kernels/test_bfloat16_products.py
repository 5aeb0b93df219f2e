"""Each template's products of bfloat16 against float64, on each kind of x86 CPU and under guard pages.

The operands are rounded by the graph itself, so only the order of the additions differs from the interpreter's.
"""

import dataclasses

import numpy as np
import pytest

from graphc.ir import Emitter, Input, Lazy, bf16, f32
from graphc.ir.interpreter import interpret
from graphc.ops.attention import Attention, AttentionGrad
from graphc.ops.convolution import Conv, ConvTranspose, ConvWeightGrad
from graphc.ops.matmul import Gemm, TransposedMatMul
from graphc.passes.pipelines import Pipeline
from graphc.targets import target_named
from tests.helpers import assert_close, normal
from tests.kernels.cases import Draw
from tests.kernels.harness import SEEDS, lowered, run_guarded
from tests.kernels.other_cpus import pretend_to_be

pytestmark = pytest.mark.usefixtures("quick_compiler")
MICROKERNELS = {"vnni": "avx512_bf16", "amx": "amx_bf16"}


@pytest.fixture(params=["vnni", *(pytest.param(name, marks=pytest.mark.sweep) for name in ("amx", "avx2", "sse"))])
def cpu(request, monkeypatch, quick_compiler):
    pretend_to_be(request.param, monkeypatch)
    monkeypatch.setattr("graphc.passes.cpu.select_algorithms.winograd_cost", lambda *_: np.inf)
    return request.param


class Operands:
    """Makes operands that hold bfloat16: stored so, rounded in a prologue, or constant."""

    def __init__(self, draw):
        self.draw, self.emitter, self.feeds = draw, Emitter(), {}

    def __call__(self, *shape, may_be_constant=False):
        name, way = f"x{len(self.emitter.nodes)}", self.draw.randint(0, 1 + may_be_constant)
        array = normal(*shape, seed=len(self.emitter.nodes)).astype((f32 if way == 1 else bf16).numpy)
        if way == 2:
            return self.emitter.weight(name, Lazy.of(array)).astype(f32)
        self.feeds[name] = array
        return self.emitter.emit(Input((f32 if way == 1 else bf16)[shape], name)).astype(bf16).astype(f32)

    def check(self, *results, tolerance=1e-5):
        """Return the microkernels, once the results have matched."""
        graph = self.emitter.finish("test", {f"y{i}": y.node for i, y in enumerate(results)})
        fused = lowered(graph)
        assert_close(run_guarded(fused, self.feeds, 16), interpret(graph, self.feeds)[0], tolerance)
        scheduled = Pipeline((), target_named("cpu", 1)).apply(fused, "choose-schedules")
        return {node.op.microkernel for node in scheduled.nodes if node.op.name == "fused"} - {""}


def assert_in_pairs(microkernels, cpu):
    assert microkernels == {MICROKERNELS[cpu]} if cpu in MICROKERNELS else "f32" in microkernels.pop()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", [Conv, ConvTranspose, ConvWeightGrad], ids=lambda kind: kind.name)
def test_convolution(kind, seed, cpu):
    operand = Operands(draw := Draw(seed, (kind.name, cpu)))
    groups, kernel = draw.choice([1, 1, 2]), draw.choice([(1, 1), (3, 3), draw.pair(1, 4)])
    channels, filters = (groups * draw.choice([2, 6, 32, 70]) for _ in range(2))
    window = draw.choice([(1, 1), draw.pair(1, 3)]), draw.pair(0, 2) * 2, draw.choice([(1, 1), draw.pair(1, 2)])
    conv, x, w = (
        Conv(*window, groups),
        (draw.randint(1, 3), channels, 9, draw.randint(7, 31)),
        (filters, channels // groups, *kernel),
    )
    y = conv.infer(f32[x], f32[w]).shape
    if kind is ConvWeightGrad:
        result = kind(*window, kernel, groups)(operand(*x), operand(*y))
    elif kind is ConvTranspose:
        result = kind(*window, conv.unread(x[2:], kernel), groups)(operand(*y), operand(*w, may_be_constant=True))
    else:
        result = conv(operand(*x), operand(*w, may_be_constant=True))
    assert_in_pairs(operand.check(result * 0.5), cpu)


@pytest.mark.parametrize("seed", range(2 * len(SEEDS)))
def test_matrix_product(seed, cpu):
    operand = Operands(draw := Draw(seed, cpu))
    rows, depth, columns = draw.choice([5, 33, 270]), draw.choice([3, 64, 301, 1100]), draw.choice([7, 64, 290])
    trans_a, trans_b, stacks = seed % 2 == 1, seed // 2 % 2 == 1, (2,) * (seed % 3 == 0)
    a = operand(*stacks, *(rows, depth)[:: -1 if trans_a else 1])
    b = operand(*stacks, *(depth, columns)[:: -1 if trans_b else 1], may_be_constant=True)
    assert_in_pairs(operand.check((TransposedMatMul if stacks else Gemm)(trans_a, trans_b)(a, b) + 1), cpu)


@pytest.mark.parametrize("rows", [1, 2, 50])
def test_floats_times_a_constant_matrix_of_bfloat16_are_not_rounded(rows, cpu):
    operand = Operands(Draw(0, ""))
    operand.feeds["x"], w = normal(rows, 600), Lazy.of(normal(200, 600).astype(bf16.numpy))
    y = Gemm(trans_b=True)(operand.emitter.emit(Input(f32[rows, 600], "x")), operand.emitter.weight("w", w).astype(f32))
    assert operand.check(y).pop().endswith("_f32_bf16")


@pytest.mark.parametrize("seed", SEEDS)
def test_attention_rounds_its_weights(seed, cpu):
    operand = Operands(draw := Draw(seed, cpu))
    queries, depth, value_depth = draw.choice([1, 17, 131]), draw.choice([7, 32, 40]), draw.choice([9, 64])
    op, keys = Attention(depth**-0.5, causal=seed % 2 == 0), queries if seed % 2 == 0 else draw.choice([5, 48, 75])
    q, k, v, dy = (
        operand(2, 4, queries, depth),
        operand(2, 2, keys, depth),
        operand(2, 2, keys, value_depth),
        operand(2, 4, queries, value_depth),
    )
    gradients = operand.emitter.emit_all(AttentionGrad(**dataclasses.asdict(op)), q, k, v, dy)
    tolerance = 2**-7 if cpu in MICROKERNELS else 1e-5  # two roundings to bfloat16
    assert_in_pairs(operand.check(op(q, k, v), *gradients, tolerance=tolerance), cpu)
