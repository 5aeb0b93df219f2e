"""Runs generated kernels with every buffer against a page that may not be touched."""

import contextlib
import dataclasses
import os
from unittest import mock

from hypothesis import settings

from graphc.ir import Emitter, Input, f32
from graphc.ir.dims import bind_dim
from graphc.ir.interpreter import interpret
from graphc.passes.pipelines import Pipeline
from graphc.runtime import c_compiler, libraries
from graphc.runtime.devices import choose_device
from graphc.runtime.machine import Machine
from graphc.runtime.settings import Settings
from graphc.targets import target_named
from graphc.targets.cpu import cpus
from graphc.targets.cuda.library_ops import LibraryOp
from tests.helpers import assert_close, assert_same, normal
from tools.fuzz.guards import GuardedMachine

WIDTHS = [16, 8, 4]
SEEDS = range(settings().max_examples // 40 * 6)


def graph_of(build, **shapes):
    emitter = Emitter()
    ys = build(*(emitter.emit(Input(f32[shape], name)) for name, shape in shapes.items()))
    return emitter.finish("test", {f"y{i}": y.node for i, y in enumerate(ys if isinstance(ys, list) else [ys])})


def lowered(graph, target="cpu"):
    return Pipeline((), target_named(target, 1)).lower(graph)


@contextlib.contextmanager
def at_width(width, has_avx512=None):
    """Generate kernels for vectors of this width. With only AVX2, the compiler splits those of 16 floats in two."""
    real = cpus.installed_cpu()
    has_avx512 = "avx512" in real.instructions if has_avx512 is None else has_avx512
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, GRAPHC_VECTOR_WIDTH=str(width)))
        is_itself = libraries.installed_cpu is cpus.installed_cpu  # unless a test pretends to have another CPU
        if int(width) == 16 and not has_avx512 and "avx2" in real.instructions and is_itself:
            wider = dataclasses.replace(real, instructions=frozenset({"avx2", "avx512"}))
            for module in cpus, libraries:
                stack.enter_context(mock.patch.object(module, "installed_cpu", lambda: wider))
            stack.enter_context(mock.patch.dict(c_compiler.X86_FLAGS, {16: c_compiler.X86_FLAGS[8]}))
        assert cpus.this_cpu().vector_floats == int(width) or "avx2" not in real.instructions or not is_itself
        yield


def run_guarded(graph, feeds, width, sizes=None, target="cpu"):
    """One thread with a guard after each buffer must give the bits of three with a guard before each."""
    results, graph = [], dataclasses.replace(graph, bounds=sizes or {})
    with (
        at_width(width),
        mock.patch("graphc.runtime.calls.LEAST_SHARED_NANOSECONDS", 0),
    ):
        for threads, disabled in (1, ["reuse", "in-place"]), (3, ["reuse"]):
            plan = Pipeline(disabled, target_named(target, threads)).plan(graph)
            machine = GuardedMachine(threads, threads == 1, alignment=16 if target == "cuda" else 1)
            results.append(machine.run(plan, feeds, sizes or {}))
    assert_same(*results)
    return results[0]


def run_on_gpu(graph, feeds, sizes):
    plan = Pipeline((), target_named("cuda", 1)).plan(dataclasses.replace(graph, bounds=sizes))
    return Machine(Settings(choose_device("cuda"))).run(plan, feeds, sizes)


def check(graph, seed, sizes=None, feeds=None, tolerance=1e-5, target="cpu", device="cpu"):
    """The names of the ops that are generated or left to a library, once the results have matched the interpreter's."""
    sizes = {name: size for name, size in (sizes or {}).items() if name in graph.dim_names}
    shapes = {name: [bind_dim(dim, sizes) for dim in node.type.shape] for name, node in graph.inputs.items()}
    feeds = {name: normal(*shape, seed=seed + i) for i, (name, shape) in enumerate(shapes.items())} | (feeds or {})
    fused, width = lowered(graph, target), WIDTHS[seed % 3 if target == "cpu" else 0]
    results = run_on_gpu(fused, feeds, sizes) if device == "cuda" else run_guarded(fused, feeds, width, sizes, target)
    assert_close(results, interpret(graph, feeds)[0], tolerance)
    bodies = (node.op.body.graph for node in fused.nodes if node.op.name == "fused")
    called = {node.op.name for node in fused.nodes if isinstance(node.op, LibraryOp)}
    return called | {inner.op.name for body in bodies for inner in body.nodes}
