"""Spells out single generated CUDA kernels and library calls with onnxruntime's stock kernels."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Sequence

from graphc.ir import Assign, Emitter, Graph, Input, Node, Sizes, TensorType, Value
from graphc.ir.structure import Copy
from graphc.ops.fused import Fused
from graphc.ops.shapes import Concat, split_axis
from graphc.passes.pipelines import Pipeline
from graphc.passes.rewrite import Rewriter, rewrite
from graphc.plan import Plan, Report
from graphc.plan.verify import verify_plan
from graphc.targets.cuda.target import STOCK_CUDA
from graphc.targets.fusion.attention import AttendingLast

# The stock target's passes that choose forms. Its others add checks, which the graph around a node has already.
FORMS = ("widen", "expand", "split-long-sums", "exact-integers", "keep-nans", "guard-extremes", "merge-axes")
MOST_SCORES = 1 << 26


def graph_of_one(node: Node, bounds: Sizes) -> Graph:
    """Return a graph that holds just this node, with an input for each operand and an output for each result.

    Both are named by position, from "0". `bounds` holds the largest size of each open dimension.
    """
    emitter = Emitter()
    operands = [emitter.emit(Input(x.type, str(index))) for index, x in enumerate(node.inputs)]
    emitter.origin = node.origin
    results = emitter.emit_all(node.op, *operands)
    graph = emitter.finish(node.op.name, {str(index): y.node for index, y in enumerate(results)})
    return dataclasses.replace(graph, bounds=bounds, given_dims=tuple(bounds))


def stock_form(graph: Graph) -> Graph:
    """Return the graph with stock kernels for all generated ones and library calls."""

    def inlined(r: Rewriter, node: Node) -> Sequence[Value] | None:
        if isinstance(node.op, Assign):  # by itself it has no variable to write
            return [Copy()(r.value(node.inputs[1]))]
        return node.op.expand_all(*r.values(node)) if isinstance(node.op, Fused) else None

    def in_parts(r: Rewriter, node: Node) -> Sequence[Value] | None:
        return _attention_in_parts(node.op, r.values(node)) if isinstance(node.op, AttendingLast) else None

    return Pipeline(target=STOCK_CUDA).apply(rewrite(rewrite(graph, inlined), in_parts), *FORMS)


def _attention_in_parts(op: AttendingLast, operands: Sequence[Value]) -> Sequence[Value]:
    """Emit the attention, halved by samples or heads until a part has at most `MOST_SCORES` scores or cannot be halved,
    and return its results. Stock kernels store all the scores of a part.
    """
    (batch, queries, heads, _), (_, keys, key_heads, _) = operands[0].shape, operands[1].shape
    scores = batch * heads * queries * keys
    if not isinstance(scores, int) or scores <= MOST_SCORES or batch == heads == 1:
        return operands[0].emitter.emit_all(op, *operands)
    count, own_axis, axis_of_rest = (
        (int(batch), 0, 0) if batch != 1 else (int(key_heads if key_heads != 1 else heads), 2, 1)
    )

    def halves(x: Value, axis: int) -> Sequence[Value]:
        unit = int(x.shape[axis]) // count  # none, for what all of them share
        return split_axis(x, axis, [count // 2 * unit, (count - count // 2) * unit]) if unit else (x, x)

    def joined(first: Value, second: Value, whole: TensorType) -> Value:
        """Join the results of two halves. The gradients of a head of keys that both halves share are added up."""
        if whole.shape[own_axis] != 1:
            return Concat(own_axis)(first, second)
        return (first.astype(whole.dtype.accumulator) + second.astype(whole.dtype.accumulator)).astype(whole.dtype)

    split = (halves(x, own_axis if index < op.swapped else axis_of_rest) for index, x in enumerate(operands))
    parts = (_attention_in_parts(op, half) for half in zip(*split, strict=True))
    return list(map(joined, *parts, op.infer_all(*(x.type for x in operands))))


def with_stock_forms(plan: Plan, nodes: Container[Node], pipeline: Pipeline, budget: int | None) -> Plan:
    """Plan again, with stock kernels in the place of these nodes. The order stays unless the budget needs another.

    All ops that are not fused then keep their stock kernels too, so nothing is left to try.
    """
    pipeline = dataclasses.replace(pipeline, target=dataclasses.replace(pipeline.target, fallback=STOCK_CUDA.fallback))

    def rule(r: Rewriter, node: Node) -> Sequence[Value] | None:
        if r.original not in nodes or not plan.target.generated(r.original):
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
