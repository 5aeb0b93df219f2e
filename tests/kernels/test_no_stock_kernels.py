"""Every op has a generated kernel on the CPU, and so a network's plan has no stock one."""

import os

import pytest

import graphc as gc
from graphc.driver.api import compiler_for
from graphc.driver.verification import relative_error
from graphc.ir import Samples
from graphc.ir.interpreter import interpret
from graphc.ops.indexing import CheckIndices
from graphc.ops.random import RandomBits
from graphc.ops.scan import Scan
from graphc.passes.pipelines import Pipeline
from graphc.runtime.libraries import libraries
from graphc.targets import target_named
from graphc.targets.cuda.library_ops import Workspace
from tests.helpers import EXAMPLES, graph_of, stock_kernels
from tests.ops.test_every_op import PLAIN, examples_in_each_dtype, tolerance_of
from tools.benchmarks import engines, workloads
from tools.fuzz.guards import GuardedMachine

# The tests of ONNX import check the imported ones. Here is one of each other kind that examples/ lacks,
# or with GRAPHC_ALL_MODELS every one that has a file.
KINDS = ("mobilenet_v2", "unet", "gpt")
BENCHMARKED = {
    each.model: each
    for each in sorted(workloads.WORKLOADS, key=lambda each: bool(each.optimizer))
    if each.group not in ("generation", "bridge") and each.model not in ("bert", "piper", "minilm-int8")
    if each.model in KINDS or os.environ.get("GRAPHC_ALL_MODELS")
}


def examples_of(cls):
    yield from cls.examples(Samples())
    if cls.operands and not issubclass(cls, CheckIndices | RandomBits):
        yield from ((op, *arrays) for op, _, arrays in examples_in_each_dtype(cls))


@pytest.mark.sweep
def test_the_examples_of_every_op_in_every_element_type(quick_compiler):
    """A scan of no recurrent layer stays onnxruntime's. All cases are compiled together, which is much faster."""
    lowering = Pipeline(["simplify", "fold-constants"], target_named("cpu", 1))
    planning, cases = Pipeline(["reuse"], lowering.target.with_eager_fallback()), {}
    for op, *arrays in (example for cls in PLAIN if cls not in (Scan, Workspace) for example in examples_of(cls)):
        graph, feeds = graph_of(op, arrays)
        if (key := (op, *(x.type for x in graph.inputs.values()))) not in cases:
            cases[key] = graph, feeds, planning.plan(lowering.lower(graph))
    libraries().addresses(kernel.source for *_, plan in cases.values() for kernel in plan.generated.values())
    for number, ((op, *types), (graph, feeds, plan)) in enumerate(cases.items()):
        assert not stock_kernels(plan), (op, types)
        actual, expected = GuardedMachine(1, at_end=number % 2).run(plan, feeds), interpret(graph, feeds)[0]
        for name, node in graph.outputs.items():
            assert actual[name].dtype == node.type.dtype.numpy
            assert relative_error(actual[name], expected[name]) <= tolerance_of(op, node.type.dtype), (op, types)


@pytest.mark.parametrize("optimizer", ["", "adam"], ids=["inference", "training"])
@pytest.mark.parametrize(
    "name",
    [pytest.param(x.stem, marks=() if x.stem == "mlp" else pytest.mark.sweep) for x in sorted(EXAMPLES.glob("*.dsl"))],
)
def test_the_plans_of_the_examples(name, optimizer, monkeypatch):
    monkeypatch.setattr(Pipeline, "verify_each", False)
    train = engines.training(optimizer, -1 if name == "llama" else 1)
    assert not stock_kernels(compiler_for(gc.load(EXAMPLES / f"{name}.dsl"), "cpu", train=train).plan())


@pytest.mark.peers
@pytest.mark.parametrize("name", BENCHMARKED)
def test_the_plans_of_the_benchmarks(name, tmp_path, monkeypatch):
    monkeypatch.setattr(Pipeline, "verify_each", False)
    workload = BENCHMARKED[name]
    case = workloads.prepare(workload, tmp_path)
    model, class_axis = gc.load(case["source"], case["dims"]), -1 if case.get("is_transformer") else 1
    for optimizer in {"", workload.optimizer}:
        assert not stock_kernels(compiler_for(model, "cpu", train=engines.training(optimizer, class_axis)).plan())
