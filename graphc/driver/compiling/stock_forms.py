"""Spells out single generated CUDA kernels and library calls with onnxruntime's stock kernels."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Sequence

from graphc.ir import Emitter, Graph, Input, Node, Sizes, Value
from graphc.passes.pipelines import Pipeline
from graphc.passes.rewrite import Rewriter, rewrite
from graphc.plan import Plan, Report
from graphc.plan.verify import verify_plan
from graphc.targets.cuda.target import STOCK_CUDA

# The stock target's passes that choose forms. Its others add checks, which the graph around a node has already.
FORMS = ("widen", "expand", "split-long-sums", "exact-integers", "keep-nans", "guard-extremes", "merge-axes")


def graph_of_one(node: Node, bounds: Sizes) -> Graph:
    """Return a graph that holds just this node, with an input for each operand and an output for each result."""
    emitter = Emitter()
    operands = [emitter.emit(Input(x.type, str(index))) for index, x in enumerate(node.inputs)]
    emitter.origin = node.origin
    results = emitter.emit_all(node.op, *operands)
    graph = emitter.finish(node.op.name, {str(index): y.node for index, y in enumerate(results)})
    return dataclasses.replace(graph, bounds=bounds, given_dims=tuple(bounds))


def stock_form(graph: Graph) -> Graph:
    return Pipeline(target=STOCK_CUDA).apply(graph, *FORMS)


def with_stock_forms(plan: Plan, nodes: Container[Node], pipeline: Pipeline, budget: int | None) -> Plan:
    """Plan again, with stock kernels in the place of these nodes. The order stays unless the budget needs another."""

    def rule(r: Rewriter, node: Node) -> Sequence[Value] | None:
        if r.original not in nodes:
            return None
        stock = stock_form(graph_of_one(node, plan.graph.bounds))
        r.weights.update(stock.weights)
        values = dict(zip(stock.inputs.values(), r.values(node), strict=True))
        for each in stock.nodes:
            if each not in values:
                values[each] = r.emit(each.op, *(values[x] for x in each.inputs))
        return [values[y] for y in stock.roots]

    graph = pipeline.apply(rewrite(plan.graph, rule), "insert-copies")
    in_order = pipeline.pack(pipeline.place(graph))
    if budget is not None and Report.of(in_order).total_bytes > budget:
        return pipeline.plan(graph, bool(graph.updates), budget)
    verify_plan(in_order)
    in_order.check_limits()
    return in_order
