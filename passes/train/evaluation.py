"""Adapts an inference graph so that it evaluates a training step's live state."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np

from graphc.ir import Emitter, Graph, Input, Lazy, Node, TensorType, Value, Variable, i64
from graphc.ir.keys import AVERAGE, RANDOM, RESERVED
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite
from graphc.passes.train.optimizers import zero_state

EVALUATIONS = RESERVED + "evaluations"  # the input that counts the evaluations since the step last ran
EVALUATION_STRIDE = 1_000_000_007  # between their counters of random draws, of which a step's goes up by one


@register_pass()
def draw_anew(graph: Graph, log: PassLog) -> Graph:
    """Make random numbers depend on the input `EVALUATIONS`, which counts the evaluations since the last step.

    An evaluation writes no variable, so it cannot advance the counter of random draws.
    """
    emitter = Emitter()
    count = emitter.emit(Input(i64[()], EVALUATIONS, has_default=True)).node
    weights = {**graph.weights, EVALUATIONS: Lazy.of(np.array(0, np.int64))}

    def rule(r: Rewriter, node: Node) -> Value | None:
        is_counter = isinstance(node.op, Variable) and node.op.key == RANDOM
        return r.value(node) + r.value(count) * EVALUATION_STRIDE if is_counter else None

    return rewrite(dataclasses.replace(graph, nodes=(*emitter.nodes, *graph.nodes), weights=weights), rule)


@register_pass()
def read_averages(graph: Graph, log: PassLog, live: Mapping[str, TensorType] | None = None) -> Graph:
    """Make the graph read each parameter's moving average in place of the parameter.

    `live` holds the types of the step's variables by key, and so tells which averages exist. With None, every trainable
    parameter has an average.
    """
    types = {AVERAGE + key: x.type for key, x in graph.trainable.items()} if live is None else live

    def rule(r: Rewriter, node: Node) -> Value | None:
        if not isinstance(node.op, Variable) or (key := AVERAGE + node.op.key) not in types:
            return None
        log.applied["parameter"] += 1
        return zero_state(r, key, types[key].dtype, node.type.shape, node.op.key).astype(node.type.dtype)

    return rewrite(graph, rule)
