"""What is done with input that was accepted: a reader's mistake often shows only later."""

from pathlib import Path

import graphc as gc
from graphc.driver.api import compiler_for
from graphc.driver.verification import random_feeds
from graphc.frontend.model import definition_of
from graphc.ops.opaque import Island

ROOT = Path(__file__).parents[2]
SMALL = 16 << 20  # a valid model may be large, and then is slow by right
FEW_NODES = 400


def run_if_small(program):
    plans, graph = program._executor.plans, program._executor.graph
    if plans.stages() or any(isinstance(node.op, Island) for node in graph.nodes):
        return  # nothing bounds its memory or its loops
    work = sum(node.op.products(node.type, *node.input_types) for node in plans.plan().kernels)
    if program.report.total_bytes < SMALL and work < 10**9:
        program.run(random_feeds(graph))


def exercise(rng, model):
    graph = definition_of(model).inference.first
    if len(graph.nodes) > FEW_NODES:
        return
    train = gc.Train(lambda outputs: sum(y.astype(gc.f32).sum() for y in outputs.values()), gradients=["*"])
    train, target = train if rng.random() < 0.3 else None, rng.choice(["cpu", "cpu", "cuda", "portable"])
    if compiler_for(model, target, train=train).report().total_bytes < SMALL:
        if target == "portable":
            gc.export(model, "exported.onnx", train)
        else:
            run_if_small(gc.compile(model, "cpu", 1, train=train, target=target))
