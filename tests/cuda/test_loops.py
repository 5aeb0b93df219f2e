"""The CUDA kernels of ops that are not fused: against the interpreter, in the trial, and through NVRTC."""

import io
import re
from functools import cache

import numpy as np
import pytest

import graphc as gc
from graphc.driver.api import compiler_for
from graphc.driver.compiling.proving import keys_of
from graphc.driver.compiling.stock_forms import graph_of_one
from graphc.driver.verification import relative_error
from graphc.ir.interpreter import interpret
from graphc.ops.indexing import Gather, Scatter
from graphc.ops.indexing_nd import GatherND, ScatterND
from graphc.passes.pipelines import Pipeline
from graphc.runtime.cuda import nvidia
from graphc.runtime.cuda.gpu import gpu_at, program_text
from graphc.runtime.cuda.verdicts import Verdicts
from graphc.runtime.devices import choose_device
from graphc.runtime.machine import Machine
from graphc.runtime.settings import Settings
from graphc.targets.cuda.target import GENERATING_CUDA, STOCK_CUDA
from graphc.trial.attempts import Attempts
from graphc.trial.kernels import judge_kernels
from tests.cuda.networks import network, training
from tests.helpers import assert_same, graph_of, normal
from tests.kernels.test_loops import large_cases
from tests.kernels.test_no_stock_kernels import examples_of
from tests.ops.test_every_op import PLAIN, tolerance_of
from tools.fuzz.guards import GuardedMachine

pytestmark = pytest.mark.peers
PLANNING = Pipeline(["reuse"], GENERATING_CUDA.with_eager_fallback())


@cache
def examples():
    """Of the ops' examples in every type, those that are all nests and bring a new kernel. Each has its plan."""
    lowering, cases, sources = Pipeline(["simplify", "fold-constants"], STOCK_CUDA), [], set()
    classes = (cls for cls in PLAIN if not cls.accumulates or cls.name == "scatter_add")
    for op, *arrays in (example for cls in classes if cls.name != "workspace" for example in examples_of(cls)):
        graph, feeds = graph_of(op, arrays)
        plan = PLANNING.plan(lowering.lower(graph))
        if list(plan.generated) == plan.kernels and (new := {x.source for x in plan.generated.values()} - sources):
            sources |= new
            cases.append((op, graph, feeds, plan))
    assert {"gather", "scatter_add", "scatter_nd", "pad", "concat", "mod", "cast"} <= {op.name for op, *_ in cases}
    return cases


def kernels_of(plans):
    return list({kernel.source: kernel for plan in plans for kernel in plan.generated.values()}.values())


def run(plan, feeds, device, at_end=True):
    machine = Machine(Settings(choose_device(device))) if device == "cuda" else GuardedMachine(1, at_end)
    return machine.run(plan, feeds)


def test_the_examples_of_ops_and_their_trial(cuda_device):
    gpu_at(0).load(kernels_of(plan for *_, plan in examples()))
    settings, subjects = Settings(choose_device(cuda_device)), {}
    for number, (op, graph, feeds, plan) in enumerate(examples()):
        actual, expected = run(plan, feeds, cuda_device, number % 2), interpret(graph, feeds)[0]
        for name, node in graph.outputs.items():
            assert relative_error(actual[name], expected[name]) <= tolerance_of(op, node.type.dtype), (op, node.type)
        subjects |= {key: graph_of_one(node, {}) for node, key in keys_of(plan, {}, settings).items()}
    verdicts = Verdicts(gpu_at(0))
    verdicts.clear()
    judge_kernels(subjects, settings, Attempts(verdicts, gpu_at(0), io.StringIO()))
    assert not [(subject.nodes, verdicts[key].fault) for key, subject in subjects.items() if verdicts[key].fault]


def test_threads_that_take_several_elements(cuda_device, monkeypatch):
    monkeypatch.setattr("graphc.targets.cuda.loops.MOST_BLOCKS", 7)
    graphs = [graph_of(op, arrays) for op, *arrays in large_cases()]
    plans = [PLANNING.plan(graph) for graph, _ in graphs]
    gpu_at(0).load(kernels_of(plans))
    for plan, (graph, feeds) in zip(plans, graphs, strict=True):
        assert list(plan.generated) == plan.kernels != []
        assert_same(run(plan, feeds, cuda_device), interpret(graph, feeds, np.float32)[0])


def test_a_bad_index_touches_no_other_memory(host_gpu):
    """These plans lack the checks that would fail the run."""
    x, indices = normal(3, 4), np.array([[3], [-4], [2**62]])
    cases = [(Gather(0), x, indices), (GatherND(), x, indices), (ScatterND(), x, indices, np.ones_like(x))]
    for op, *arrays in [*cases, (Scatter(0), x[:, :1].copy(), indices, np.ones((3, 1), "f"))]:
        graph, feeds = graph_of(op, arrays)
        expected = interpret(graph, feeds | {"x1": 0 * indices}, np.float32)[0]
        for at_end in False, True:
            assert_same(run(PLANNING.plan(graph), feeds, "cpu", at_end), expected)


def test_a_computed_index_that_is_out_of_range_fails_the_run(cuda_device):
    def net(b):
        x = gc.nn.tanh(b.input("x", gc.f32[3, 4]))
        return Gather(0)(x, gc.nn.cast(x[0] * 9, gc.i64))

    program = gc.compile(gc.load(net), cuda_device, target="cuda", kernels="generated")
    with pytest.raises(gc.GraphcError, match="out of the range -3 to 2"):
        program.run({"x": np.ones((3, 4), "f")})


def test_nvrtc_compiles_them_with_no_spills():
    kernels = kernels_of(plan for *_, plan in examples())
    _, log = nvidia.compile_cubin(program_text(kernels[::4]), 80, ["--ptxas-options=-v"])
    assert set(re.findall(r"(\d+) bytes spill stores", log)) == {"0"}


def test_a_step_of_a_language_model_has_no_stock_kernel():
    plan = compiler_for(network("llama"), "cuda", train=training("llama"), kernels="generated").plan()
    assert not [node for node in plan.kernels if node not in plan.generated]
