"""Writes tuned files, and makes the plan of one ready for this machine."""

from __future__ import annotations

from collections.abc import Mapping

from graphc.backend.tuned import BlockedFile, Tuned, read_if_tuned, write_tuned
from graphc.files import PathLike
from graphc.frontend.model import Model
from graphc.frontend.onnx_import.reader import read_onnx
from graphc.ir import Graph, Input, Lazy, Node, Value
from graphc.passes.pipelines import Pipeline
from graphc.passes.rewrite import Rewriter, rewrite
from graphc.plan import Plan, Report
from graphc.runtime.devices import target_for
from graphc.runtime.host import usable_cores
from graphc.targets import target_named


def save_tuned(tuned: Tuned, state: Mapping[str, Lazy], path: PathLike, folder: PathLike | None) -> None:
    graph = tuned.plan.graph
    pipeline = Pipeline(target=target_named(tuned.plan.target.name))
    stock = pipeline.apply(graph, "widen", "expand") if tuned.plan.generated else graph
    write_tuned(tuned, stock, state, path, folder)


def load_if_tuned(path: PathLike, threads: int | None = None) -> Tuned | None:
    """A plan that cannot run here as it is gets compiled again."""
    stored = read_if_tuned(path, threads or usable_cores())
    if stored is None or (isinstance(stored, Tuned) and not (stored.plan.generated and stored.plan.target.on_cpu)):
        return stored
    pipeline = Pipeline(target=target_for("cpu", "auto", threads))
    if isinstance(stored, BlockedFile):
        graph, arena = _imported(stored, path), stored.arena_bytes
        graph = pipeline.optimize(graph, keep=graph.variables)
    elif not pipeline.target.generators:  # no compiler works
        graph, arena = stored.plan.graph, stored.plan.arena_bytes
    else:
        return stored
    return Tuned(_plan_within(pipeline, pipeline.lower(graph), arena), stored.rebuild)


def with_stock_cuda_kernels(tuned: Tuned) -> Tuned:
    """These also run on the CPU provider."""
    pipeline = Pipeline(target=target_named("cuda"))
    return Tuned(_plan_within(pipeline, pipeline.lower(tuned.plan.graph), tuned.plan.arena_bytes), tuned.rebuild)


def _plan_within(pipeline: Pipeline, graph: Graph, arena_bytes: int) -> Plan:
    """The file may have been made for a budget, so the new plan recomputes as far as it must to fit the old arena."""
    plan = pipeline.plan(graph, trains=bool(graph.updates))
    if plan.arena_bytes <= arena_bytes:
        return plan
    return pipeline.plan(graph, bool(graph.updates), Report.of(plan).total_bytes - plan.arena_bytes + arena_bytes)


def _imported(stored: BlockedFile, path: PathLike) -> Graph:
    model = Model(read_onnx(path, block=stored.block), {}, 0, None, "")

    def with_ranges(r: Rewriter, node: Node) -> Value | None:
        if not isinstance(node.op, Input):
            return None
        r.nodes.pop()  # inputs are never pruned, so the old one has to go here
        return r.emit(stored.inputs.inputs[node.op.key].op)

    return rewrite(model._weighted(model._inference.first), with_ranges)
