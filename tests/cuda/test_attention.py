"""Attention on tensor cores, on the host shim or a GPU, against the interpreter in float64."""

import math
import re

import numpy as np
import pytest

import graphc as gc
from graphc.driver.api import compiler_for
from graphc.driver.compiling.stock_forms import with_stock_forms
from graphc.ir import Emitter, Input, TensorType
from graphc.ir.interpreter import interpret
from graphc.ops.attention import Attention, AttentionGrad
from graphc.passes.pipelines import Pipeline
from graphc.runtime.cuda import nvidia
from graphc.runtime.cuda.gpu import program_text
from tests.helpers import assert_close, assert_same, normal, plan_of, poison, run_plan
from tests.kernels.harness import lowered, run_guarded, run_on_gpu
from tests.kernels.test_attention import LOWEST, padded

TOLERANCES = {gc.f32: 5e-6, gc.f16: 3e-3, gc.bf16: 2e-2}
# The type, the widths of keys and values, the lengths, the mask's type and rows, the wanted gradients and attributes.
CASES = [
    (gc.bf16, 64, 64, 130, 130, None, "qkv", {"causal": True}),
    (gc.f16, 24, 40, 9, 150, (bool, 1), "qkv", {"dropout": 0.3}),
    (gc.f32, 8, 16, 140, 70, (float, 140), "qk", {"causal": True, "dropout": 0.1}),
    (gc.f32, 64, 64, 33, 33, (bool, 33), "qkv", {"fill": LOWEST, "guarded": False}),
    (gc.bf16, 128, 72, 1, 40, None, "qkv", {}),
    (gc.f16, 256, 8, 20, 1, None, "v", {}),
    (gc.f32, 128, 128, 17, 17, None, "kv", {"causal": True}),
]


def case_of(dtype, depth, value_depth, queries, keys, mask, wanted, attributes, heads=2):
    """The keys and the values are parts of one tensor, and two heads of queries share each of their heads."""
    feeds = {
        "q": normal(2, heads, queries, depth, seed=1),
        "kv": normal(2, keys, heads // 2, depth + value_depth, seed=2),
        "dy": normal(2, heads, queries, value_depth, seed=3),
    }
    feeds = {name: x.astype(dtype.numpy) for name, x in feeds.items()}
    rng = np.random.default_rng(0)
    if mask:
        counts = padded(rng, (2, 1, mask[1], keys))
        feeds["mask"] = counts > 0 if mask[0] is bool else np.where(counts > 0, counts, -math.inf).astype(dtype.numpy)
    if "dropout" in attributes:
        feeds["seeds"] = rng.integers(0, 2**31, (2, heads, queries), np.int32)
    emitter, attributes = Emitter(), attributes | {"scale": depth**-0.5}
    q, kv, dy, *rest = (emitter.emit(Input(TensorType.of(x), name)) for name, x in feeds.items())
    k, v = (x.transpose(0, 2, 1, 3) for x in (kv[..., :depth], kv[..., depth:]))
    results = dict(zip("qkv", emitter.emit_all(AttentionGrad(**attributes), q, k, v, dy, *rest), strict=True))
    results["y"] = Attention(**attributes)(q, k, v, *rest)
    return emitter.finish("test", {name: results[name].node for name in wanted + "y"}), feeds


def attentions_of(graph):
    bodies = (node.op.body.graph for node in graph.nodes if node.op.name == "fused")
    return [inner.op.name for body in bodies for inner in body.nodes if "attention" in inner.op.name]


def check(case, device, **sizes):
    graph, feeds = case_of(*case, **sizes)
    fused = lowered(graph, "cuda")
    assert attentions_of(fused) == ["flash_attention", "flash_attention_grad"]
    results = run_on_gpu(fused, feeds, {}) if device == "cuda" else run_guarded(fused, feeds, 16, target="cuda")
    assert_close(results, interpret(graph, feeds)[0], TOLERANCES[case[0]])


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case[:5])))
def test_it_follows_float64(case, cuda_device):
    check(case, cuda_device)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_long_rows_keep_the_precision_of_their_type(dtype):
    check((dtype, 64, 64, 700, 2100, (bool, 1), "qkv", {"dropout": 0.1}), "cuda", heads=4)


@pytest.mark.peers
@pytest.mark.parametrize("capability", [80, 90])
def test_the_usual_heads_compile_with_no_spills(capability):
    cases = [
        (gc.bf16, 64, 64, 512, 512, (bool, 1), "qkv", {"dropout": 0.1}),
        (gc.f16, 128, 128, 512, 512, None, "qkv", {}),
    ]
    kernels = [x for case in cases for x in plan_of(case_of(*case)[0], "cuda", generated=True).generated.values()]
    _, log = nvidia.compile_cubin(
        program_text({x.source: x for x in kernels}.values()), capability, ["--ptxas-options=-v"]
    )
    assert set(re.findall(r"(\d+) bytes spill stores", log)) == {"0"}


def test_the_stock_form_takes_a_few_heads_at_a_time(monkeypatch):
    graph, feeds = case_of(gc.f32, 8, 8, 200, 300, (bool, 1), "qkv", {"dropout": 0.2, "causal": True}, heads=6)
    plan = plan_of(graph, "cuda", generated=True)
    whole = with_stock_forms(plan, plan.generated, Pipeline(target=plan.target), None)
    monkeypatch.setattr("graphc.driver.compiling.stock_forms.MOST_SCORES", 1)
    in_parts = with_stock_forms(plan, plan.generated, Pipeline(target=plan.target), None)
    assert not in_parts.generated and in_parts.arena_bytes < whole.arena_bytes / 5
    assert_close(run_plan(in_parts, feeds)[0], interpret(graph, feeds)[0])


def attending(dtype=gc.f32, depth=16, **arguments):
    def model(b):
        q, k, v = (b.input(name, gc.f32["N", heads, "T", depth]) for name, heads in [("q", 4), ("k", 2), ("v", 2)])
        y = gc.nn.attention(*(x.astype(dtype) for x in (q, k, v)), **arguments).astype(gc.f32)
        return {"y": y, "total": (y * y).sum()}

    return gc.load(model, {"N": 2, "T": 5})


@pytest.mark.parametrize(
    ("dtype", "precision", "causal", "gradients"),
    [(gc.f32, "bf16", True, "qkv"), (gc.f32, "f16", False, "v"), (gc.f16, "f32", True, "qk")],
)
def test_a_step_follows_float64_at_any_size(dtype, precision, causal, gradients, cuda_device):
    train = gc.Train("total", None, gradients=list(gradients))
    options = {"target": "cuda", "kernels": "generated", "precision": precision, "deterministic": True}
    step = gc.compile(attending(dtype, causal=causal), cuda_device, train=train, **options)
    inference = gc.compile(attending(dtype, causal=causal), cuda_device, **options)
    exact = gc.compile(attending(gc.f64, causal=causal), "cpu", train=train, kernels="stock")
    assert attentions_of(step._executor.plans.plan().graph) == ["flash_attention", "flash_attention_grad"]
    poison(step._executor.machine)
    for batch, length in (2, 5), (3, 7), (1, 1):
        feeds = {
            name: normal(batch, heads, length, 16, seed=ord(name)) for name, heads in [("q", 4), ("k", 2), ("v", 2)]
        }
        expected, tolerance = exact.run(feeds), 3e-2 if precision == "bf16" else 4e-3
        for name, result in (*step.run(feeds).items(), *inference.run(feeds).items()):
            assert np.abs(result - expected[name]).max() <= tolerance * max(1, np.abs(expected[name]).max()), name
        assert_same(step.run(feeds), step.run(feeds))


@pytest.mark.parametrize(("depth", "precision"), [(12, "f16"), (264, "bf16"), (136, "f32")])
def test_the_general_kernel_takes_other_heads(depth, precision):
    train = gc.Train("total", None, gradients=["q"])
    compiler = compiler_for(attending(depth=depth), "cuda", train=train, precision=precision)
    assert attentions_of(compiler.plan().graph) == ["attention_last", "attention_grad_last"]
    (declined,) = (log.declined for log in compiler.logs if log.name == "call-attention")
    assert len(declined) == 2 and all("its heads" in line for line in declined)
