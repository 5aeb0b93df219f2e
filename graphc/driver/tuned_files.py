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
from graphc.runtime.devices import target_for
from graphc.runtime.host import usable_cores
from graphc.targets import target_named


def save_tuned(tuned: Tuned, state: Mapping[str, Lazy], path: PathLike, folder: PathLike | None) -> None:
    graph = tuned.plan.graph
    stock = Pipeline(target=target_named("cpu")).apply(graph, "expand") if tuned.plan.generated else graph
    write_tuned(tuned, stock, state, path, folder)


def load_if_tuned(path: PathLike, threads: int | None = None) -> Tuned | None:
    """A plan that cannot run here as it is gets compiled again."""
    stored = read_if_tuned(path, threads or usable_cores())
    if stored is None or (isinstance(stored, Tuned) and not stored.plan.generated):
        return stored
    pipeline = Pipeline(target=target_for("cpu", "auto", threads))
    if isinstance(stored, BlockedFile):
        graph = _imported(stored, path)
        graph = pipeline.optimize(graph, keep=graph.variables)
    elif not pipeline.target.generators:  # no compiler works
        graph = stored.plan.graph
    else:
        return stored
    return Tuned(pipeline.plan(pipeline.lower(graph), trains=bool(graph.updates)), stored.rebuild)


def _imported(stored: BlockedFile, path: PathLike) -> Graph:
    model = Model(read_onnx(path, block=stored.block), {}, 0, None, "")

    def with_ranges(r: Rewriter, node: Node) -> Value | None:
        if not isinstance(node.op, Input):
            return None
        r.nodes.pop()  # inputs are never pruned, so the old one has to go here
        return r.emit(stored.inputs.inputs[node.op.key].op)

    return rewrite(model._weighted(model._inference.first), with_ranges)
