"""Writes tuned files, and makes a tuned file's plan ready for this machine.

The stored plan is only a cache. If one of its ops is gone, or its kernels cannot be generated here, the file is
compiled again. It then recomputes what it must to fit the stored arena, or comes as near as it can.
"""

from __future__ import annotations

from collections.abc import Mapping

from graphc.backend.tuned import Tuned, read_if_tuned, write_tuned
from graphc.ir import Graph, Lazy
from graphc.ir.target import Target
from graphc.migrations.tuned_files import graph_to_plan_again, with_present_attributes
from graphc.passes.pipelines import Pipeline
from graphc.plan import Plan, Report
from graphc.runtime.devices import target_for
from graphc.runtime.host import usable_cores
from graphc.support.files import PathLike
from graphc.targets import target_named


def save_tuned(tuned: Tuned, state: Mapping[str, Lazy], path: PathLike, folder: PathLike | None) -> None:
    """Write a tuned file whose ONNX graph has stock kernels in the place of the plan's generated kernels.

    `state` has values to store in the place of the graph's own, by key. Source files are named relative to `folder`.
    """
    graph = tuned.plan.graph
    pipeline = Pipeline(target=target_named(tuned.plan.target.name))
    stock = pipeline.apply(graph, "widen", "expand", "lower-scans") if tuned.plan.generated else graph
    write_tuned(tuned, stock, state, path, folder)


def load_if_tuned(path: PathLike, threads: int | None = None) -> Tuned | None:
    """Return a tuned file's plan, or None for any other file. A plan that cannot run here is compiled again."""
    if (stored := read_if_tuned(path)) is None:
        return None
    if outdated := graph_to_plan_again(stored):
        (graph, arena), pipeline = outdated, Pipeline(target=target_for(stored.document["target"], "auto", threads))
        graph = pipeline.lower(pipeline.optimize(graph, keep=graph.variables))
        return Tuned(_plan_within(pipeline, graph, arena), stored.document["rebuild"])
    with stored.blamed():
        stored = with_present_attributes(stored)
    tuned = stored.verified(threads or usable_cores())
    if not (tuned.plan.generated and tuned.plan.target.on_cpu):
        return tuned
    target = target_for("cpu", "auto", threads)
    return tuned if target.generators else _planned_again(tuned, target)  # stock kernels, where no compiler works


def with_stock_cuda_kernels(tuned: Tuned) -> Tuned:
    """Return the plan made again with onnxruntime's stock CUDA kernels, which also run on its CPU provider."""
    return _planned_again(tuned, target_named("cuda"))


def _planned_again(tuned: Tuned, target: Target) -> Tuned:
    pipeline = Pipeline(target=target)
    return Tuned(_plan_within(pipeline, pipeline.lower(tuned.plan.graph), tuned.plan.arena_bytes), tuned.rebuild)


def _plan_within(pipeline: Pipeline, graph: Graph, arena_bytes: int) -> Plan:
    """Plan a lowered graph, recomputing as far as it must to fit `arena_bytes`, since the file may have been made for a
    budget.
    """
    plan = pipeline.plan(graph, trains=bool(graph.updates))
    if plan.arena_bytes <= arena_bytes:
        return plan
    return pipeline.plan(graph, bool(graph.updates), Report.of(plan).total_bytes - plan.arena_bytes + arena_bytes)
