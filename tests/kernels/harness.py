"""Runs generated kernels with every buffer against a page that may not be touched."""

import ctypes
import dataclasses
import mmap
import os
from unittest import mock

import numpy as np
from hypothesis import settings

from graphc.ir import Emitter, Input, Weight, f32
from graphc.ir.dims import bind_dim
from graphc.ir.interpreter import interpret
from graphc.passes.pipelines import Pipeline
from graphc.runtime.devices import choose_device
from graphc.runtime.machine import Machine
from graphc.runtime.memory import Block
from graphc.runtime.sessions import Device, Settings
from graphc.targets import target_named
from graphc.targets.cuda.library_ops import LibraryOp
from tests.helpers import assert_close, assert_same, normal

WIDTHS = [16, 8, 4]  # a CPU without the first takes the next
SEEDS = range(settings().max_examples // 40 * 6)
LIBC = ctypes.CDLL(None)


class Guarded:
    """In place of a `Block`. It starts as NaNs, and one of its ends touches a forbidden page."""

    def __init__(self, size, at_end, alignment=1):
        size += -size % alignment
        pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        whole = np.frombuffer(mmap.mmap(-1, pages + 2 * mmap.PAGESIZE), np.uint8)
        whole[:] = 255
        for start in 0, mmap.PAGESIZE + pages:
            assert not LIBC.mprotect(ctypes.c_void_p(whole.ctypes.data + start), mmap.PAGESIZE, 0)
        start = mmap.PAGESIZE + (pages - size if at_end else 0)
        self.device, self.size, self.owner, self.address = Device(), size, whole[start:], whole.ctypes.data + start

    binder = Block.binder


class GuardedMachine(Machine):
    def __init__(self, threads, at_end, alignment=1):
        super().__init__(Settings(threads=threads))
        self.guarded = lambda size: Guarded(size, at_end, alignment)

    def _make_scratch(self, size):
        self._scratch = self._scratch if isinstance(self._scratch, Guarded) else self.guarded(size)

    def _addresses(self, plan):
        addresses = super()._addresses(plan)
        blocks = [self.guarded(buffer.size) for buffer in plan.buffers]
        for node, (block, offset) in addresses.items():
            if isinstance(node.op, Weight):
                addresses[node] = self.guarded(node.type.nbytes), 0
                addresses[node][0].owner[: node.type.nbytes] = block.owner[offset : offset + node.type.nbytes]
            elif plan.address(node)[0] is None:
                addresses[node] = blocks[plan.places[node].buffer], plan.places[node].offset
        return addresses


def graph_of(build, **shapes):
    emitter = Emitter()
    ys = build(*(emitter.emit(Input(f32[shape], name)) for name, shape in shapes.items()))
    return emitter.finish("test", {f"y{i}": y.node for i, y in enumerate(ys if isinstance(ys, list) else [ys])})


def lowered(graph, target="cpu"):
    return Pipeline((), target_named(target, 1)).lower(graph)


def run_guarded(graph, feeds, width, sizes=None, target="cpu"):
    """One thread with a guard after each buffer must give the bits of three with a guard before each."""
    results, graph = [], dataclasses.replace(graph, bounds=sizes or {})
    with (
        mock.patch.dict(os.environ, GRAPHC_VECTOR_WIDTH=str(width)),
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
