"""cuDNN's attention: its numbers over the stand-in or on a GPU, and its plans from the real library."""

import ctypes
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import graphc as gc
from graphc.driver.api import compiler_for
from graphc.runtime.cuda.cudnn_operations import Problem
from graphc.targets.cuda.attention_ops import CudnnAttending, CudnnAttention, CudnnAttentionGrad, CudnnAttentionTraining
from tests.cuda.described_gpus import planner_for
from tests.helpers import normal, poison


def attending(dtype=gc.f32, depth=16, mask=None, **arguments):
    def model(b):
        q, k, v = (b.input(name, gc.f32["N", heads, "T", depth]) for name, heads in [("q", 4), ("k", 2), ("v", 2)])
        y = gc.nn.attention(*(x.astype(dtype) for x in (q, k, v)), mask and mask(b), **arguments).astype(gc.f32)
        return {"y": y, "total": (y * y).sum()}

    return gc.load(model, {"N": 2, "T": 5})


def called(plan):
    return [node.op.name for node in plan.kernels if isinstance(node.op, CudnnAttending)]


@pytest.mark.parametrize(
    ("dtype", "precision", "causal", "gradients"),
    [(gc.f32, "bf16", True, "qkv"), (gc.f32, "f16", False, "v"), (gc.f16, "f32", True, "qk")],
)
def test_it_follows_float64_at_any_size(dtype, precision, causal, gradients, cuda_device):
    train = gc.Train("total", None, gradients=list(gradients))
    options = {"target": "cuda", "kernels": "generated", "precision": precision}
    step = gc.compile(attending(dtype, causal=causal), cuda_device, train=train, **options)
    inference = gc.compile(attending(dtype, causal=causal), cuda_device, **options)
    exact = gc.compile(attending(gc.f64, causal=causal), "cpu", train=train, kernels="stock")
    assert called(step._executor.plans.plan()) == ["cudnn_attention_training", "cudnn_attention_grad"]
    poison(step._executor.machine)
    for batch, length in (2, 5), (3, 7), (1, 1):
        feeds = {
            name: normal(batch, heads, length, 16, seed=ord(name)) for name, heads in [("q", 4), ("k", 2), ("v", 2)]
        }
        expected, tolerance = exact.run(feeds), 3e-2 if precision == "bf16" else 4e-3
        for name, result in (*step.run(feeds).items(), *inference.run(feeds).items()):
            assert np.abs(result - expected[name]).max() <= tolerance * max(1, np.abs(expected[name]).max()), name


@pytest.mark.parametrize(
    ("arguments", "precision", "reason"),
    [
        ({"mask": lambda b: b.input("mask", gc.boolean["T", "T"])}, "bf16", "it has a mask"),
        ({"dropout": 0.1}, "bf16", "its dropout"),
        ({"depth": 12}, "f16", "its heads"),
        ({"depth": 136}, "f16", "its heads"),
        ({}, "f32", ""),
    ],
)
def test_the_generated_kernel_takes_the_rest(arguments, precision, reason):
    train = gc.Train("total", None, gradients=["q"])
    compiler = compiler_for(attending(**arguments), "cuda", train=train, kernels="generated", precision=precision)
    assert not called(compiler.plan())
    (declined,) = (log.declined for log in compiler.logs if log.name == "call-attention")
    assert len(declined) == 2 * bool(reason) and all(reason in line for line in declined)


def test_a_deterministic_step_does_without_it(cuda_device):
    options = {"target": "cuda", "kernels": "generated", "precision": "bf16", "deterministic": True}
    step = gc.compile(attending(), cuda_device, train=gc.Train("total", None, gradients=["q"]), **options)
    assert not called(step._executor.plans.plan())


def plan_with_the_real_cudnn(capability):
    """Each plan compiles its kernels, which takes about a second."""
    draw, planner = random.Random(capability), planner_for(capability)
    sizes = [(8, 12, 12, 1024, 1024, 64, 64), (1, 9, 3, 1, 1, 8, 8), (64, 32, 4, 130, 2049, 128, 72)]
    for _ in range(20 if os.environ.get("GRAPHC_ALL_MODELS") else 0):
        heads, depths = draw.randint(1, 4), draw.choices(range(8, 129, 8), k=2)
        sizes.append(
            (draw.randint(1, 99), heads * draw.randint(1, 3), heads, *draw.choices([1, 2, 77, 4097], k=2), *depths)
        )
    for index, (batch, heads, key_heads, queries, keys, depth, value_depth) in enumerate(sizes):
        dtype, causal = [gc.bf16, gc.f16][index % 2], index % 3 != 2
        q, k, v = (
            dtype[batch, queries, heads, depth],
            dtype[batch, keys, key_heads, depth],
            dtype[batch, keys, key_heads, value_depth],
        )
        y, statistics = CudnnAttentionTraining(0.5, causal).infer_all(q, k, v)
        backward = CudnnAttentionGrad(0.5, causal)
        for op, operands, results in (
            (CudnnAttentionTraining(0.5, causal), (q, k, v), (y, statistics)) if index % 2 == 0 else (CudnnAttention(0.5, causal), (q, k, v), (y,)),
            (backward, (q, k, v, y, statistics, y), (backward.infer(q, k, v, y, statistics, y),)),
        ):  # fmt: skip
            planner.plan(Problem(op, (*operands, *results), op.workspace_bytes(results[0], *operands)))
    with pytest.raises(gc.GraphcError):
        planner.plan(Problem(CudnnAttention(0.5), (q, k, v, y.with_dim(1, queries + 1)), 1 << 30))


@pytest.mark.peers
@pytest.mark.parametrize("capability", [80, 90])
def test_the_real_cudnn_plans_it_within_its_workspace(capability, tmp_path):
    driver = tmp_path / "libcuda.so.1"
    source = Path(__file__).with_name("driver_stand_in.c")
    subprocess.run(["gcc", "-shared", "-fPIC", f"-Wl,-soname,{driver.name}", source, "-o", driver], check=True)
    subprocess.run([sys.executable, "-m", "tests.cuda.test_attention", driver, str(capability)], check=True)


if __name__ == "__main__":  # a process of its own, so that no other test sees this driver
    ctypes.CDLL(sys.argv[1])
    plan_with_the_real_cudnn(int(sys.argv[2]))
