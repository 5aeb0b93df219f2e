"""The description of a CPU, and schedules as attributes that templates read."""

import dataclasses
from unittest import mock

import numpy as np
import pytest

import graphc as gc
from graphc.driver.api import compiler_for
from graphc.ir.interpreter import interpret
from graphc.ir.parser import parse_graph
from graphc.ir.printer import format_graph
from graphc.ops.convolution import Conv, ConvWeightGrad
from graphc.ops.fused import Fused
from graphc.ops.matmul import Gemm
from graphc.passes.pipelines import Pipeline
from graphc.runtime.machine import Machine
from graphc.runtime.settings import Settings
from graphc.targets import target_named
from graphc.targets.cpu.cpus import cpu_named, installed_cpu, this_cpu
from graphc.targets.cpu.generate import _rendered, generate, scheduled
from graphc.targets.cpu.microkernels import microkernel_for
from graphc.targets.cpu.schedules import Schedule
from tests.helpers import EXAMPLES, assert_close, normal
from tests.kernels.harness import graph_of, lowered, run_guarded

SAME = (1, 1), (1, 1, 1, 1), (1, 1)
LAYERS = {
    "direct": lambda: graph_of(lambda x, w: Conv((2, 2), *SAME[1:])(x, w), x=(2, 3, 19, 21), w=(70, 3, 3, 3)),
    "window": lambda: graph_of(lambda x, w: Conv(*SAME, 40)(x, w), x=(2, 40, 9, 21), w=(40, 1, 3, 3)),
    "product": lambda: graph_of(lambda a, b: Gemm()(a, b) * 2, a=(70, 90), b=(90, 50)),
    "window_filter": lambda: graph_of(ConvWeightGrad(*SAME, (3, 3), 40), x=(2, 40, 9, 21), dy=(2, 40, 9, 21)),
}


def kernel_of(algorithm, cpu):
    ops = [scheduled(x.op, cpu) for x in lowered(LAYERS[algorithm]()).nodes if isinstance(x.op, Fused)]
    (op,) = [op for op in ops if op.algorithm == algorithm]
    return op


@pytest.mark.parametrize(
    ("name", "microkernel"),
    [("zen4", "avx512_f32"), ("x86_64_v3", "avx2_f32"), ("nehalem", "plain_f32"), ("neoverse_n1", "neon_f32")],
)
def test_a_named_cpu_has_its_microkernel(name, microkernel):
    assert microkernel_for(cpu_named(name)).name == kernel_of("product", cpu_named(name)).microkernel == microkernel


def test_names_tell_the_instructions_that_numpy_does_not():
    assert {"avx512_vnni", "amx_int8", "amx_bf16"} <= cpu_named("sapphirerapids").instructions
    assert cpu_named("zen3").instructions == {"avx2"}
    with pytest.raises(gc.GraphcError, match="unknown CPU 'zen44'"):
        cpu_named("zen44")


def test_the_detected_width_is_numpys(monkeypatch):
    simd = np.show_config(mode="dicts")["SIMD Extensions"]
    found = {*simd["baseline"], *simd.get("found", ())}
    width = 16 if found & {"X86_V4", "AVX512_SKX"} else 8 if found & {"X86_V3", "AVX2"} else 4
    assert installed_cpu().vector_floats == width
    monkeypatch.setenv("GRAPHC_VECTOR_WIDTH", "4")
    assert this_cpu().vector_floats == 4


def test_a_plan_for_another_cpu_is_not_run():
    other = "neoverse_n1" if installed_cpu().architecture == "x86_64" else "zen4"
    pipeline = Pipeline((), target_named("cpu", 1, other))
    with pytest.raises(gc.GraphcError, match="made for another CPU"):
        Machine(Settings()).load(pipeline.plan(pipeline.lower(LAYERS["product"]())))


@pytest.mark.parametrize("algorithm", LAYERS)
def test_templates_compute_with_the_smallest_blocks_that_they_say_they_take(algorithm, quick_compiler):
    op, graph, block = kernel_of(algorithm, this_cpu()), LAYERS[algorithm](), Schedule.block

    def smallest(self, name, choice, unit=1, most=None):
        return block(self, name, unit, unit)

    with (
        mock.patch.object(Schedule, "block", smallest),
        mock.patch("graphc.targets.cpu.generate._rendered", _rendered.__wrapped__),
    ):
        small = scheduled(op, this_cpu())
        feeds = {name: normal(*x.type.shape) for name, x in graph.inputs.items()}
        assert_close(run_guarded(lowered(graph), feeds, 16), interpret(graph, feeds)[0])
    assert generate(small, this_cpu()).source != generate(op, this_cpu()).source


def test_a_schedule_that_a_template_cannot_take_is_refused():
    op = kernel_of("direct", this_cpu())
    with pytest.raises(gc.GraphcError, match="'columns' must be a multiple of 16 up to 64, not 128"):
        generate(dataclasses.replace(op, blocks=(("columns", 128),)), this_cpu())
    with pytest.raises(gc.GraphcError, match="microkernel is neon_f32, not avx2_f32"):
        generate(kernel_of("direct", cpu_named("zen3")), cpu_named("m1"))


def test_a_plan_prints_its_schedules_and_a_tuned_file_holds_none(tmp_path):
    compiler = compiler_for(gc.load(EXAMPLES / "fashion.dsl", {"N": 2}), "cpu")
    graph = compiler.plan().graph
    ops = [node.op for node in parse_graph(format_graph(graph), "text").nodes if isinstance(node.op, Fused)]
    assert ops == [node.op for node in graph.nodes if isinstance(node.op, Fused)]
    assert all(op.algorithm for op in ops) and any(op.blocks and op.microkernel for op in ops)
    compiler.write_tuned(tmp_path / "tuned.onnx")
    assert b"microkernel" not in (tmp_path / "tuned.onnx").read_bytes()
