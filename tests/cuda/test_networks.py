"""Whole networks with generated CUDA kernels, against the interpreter."""

import numpy as np
import pytest

import graphc as gc
from graphc.driver.api import compiler_for
from graphc.ir.interpreter import interpret
from graphc.passes.pipelines import OPTIONAL
from graphc.plan import Report
from tests.cuda.networks import ALL, EMBEDDING, NAMES, cuda_plan, feeds_for, network, precisions_for, training
from tests.helpers import assert_close, assert_same, poison

pytestmark = pytest.mark.peers
LARGE = [] if ALL else ["resnet50", "resnet9", "mobilenet_v2", "wide_mlp"]
cases = pytest.mark.parametrize(
    ("name", "precision"), [(name, each) for name in NAMES if name not in LARGE for each in precisions_for(name)]
)


def compiled(name, device, **options):
    program = gc.compile(
        network(name), device, target="cuda", kernels="generated", deterministic=name not in EMBEDDING, **options
    )
    poison(program._executor.machine)
    return program


def reference(name, precision, train=None):
    """The graph with no optional pass. Its float32 run shows what rounding does to each result."""
    compiler = compiler_for(network(name), "portable", OPTIONAL, train=train, precision=precision)
    graph = compiler.graph.bind(compiler.first_sizes)
    feeds = feeds_for(compiler, network(name))
    exact = interpret(graph, feeds)
    rounded = (
        graph
        if precision == "f32"
        else compiler.options.pipeline().apply(graph, "mixed-precision", dtype=getattr(gc, precision))
    )
    return feeds, exact, interpret(rounded, feeds, np.float32, round_steps=True)


@cases
def test_inference(name, precision, cuda_device):
    feeds, (expected, _), _ = reference(name, precision)
    assert_close(
        compiled(name, cuda_device, precision=precision).run(feeds),
        expected,
        {"f32": 1e-5, "bf16": 4e-2, "f16": 5e-3}[precision],
    )


@cases
def test_a_step_and_its_recomputing_twin(name, precision, cuda_device, monkeypatch):
    monkeypatch.setattr("graphc.passes.train.loss_scaling.FIRST_SCALE", 64.0)  # so that the first step is not skipped
    train, before = training(name, rate=1.0), network(name).state_dict()
    feeds, (outputs, updates), (rounded_outputs, rounded) = reference(name, precision, train)
    step = compiled(name, cuda_device, train=train, precision=precision)
    results = step.run(feeds)
    after = step.state_dict()
    assert not step.skipped_steps
    for key in outputs:
        error, size, rounding = (np.linalg.norm(x - outputs[key]) for x in (results[key], 0, rounded_outputs[key]))
        assert error <= max(1e-4 * size, 4 * rounding), key
    for key in updates.keys() & after.keys():
        error, moved, rounding = (np.linalg.norm(x - updates[key]) for x in (after[key], before[key], rounded[key]))
        assert error <= max(1e-2 * moved, 4 * rounding), key
    least = Report.of(cuda_plan(name, precision, trains=True, recomputes=True)).total_bytes
    lean = compiled(name, cuda_device, train=train, precision=precision, memory_budget=least)
    (assert_close if name in EMBEDDING and cuda_device == "cuda" else assert_same)(
        lean.run(feeds) | lean.state_dict(), results | after
    )
