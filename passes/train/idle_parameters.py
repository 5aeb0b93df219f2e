"""Lets a step train a model whose weights depend on the size of its input, as one with a layer for long inputs does."""

from __future__ import annotations

import json

from graphc.ir import Emitter, Graph, Value, ancestors
from graphc.ops.elementwise import Where
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog
from graphc.passes.train.autodiff import float_reads, loss_output

IDLE = "graphc.idle"  # in a graph's metadata: the parameters that its loss does not depend on, as a JSON list


@register_pass()
def keep_idle_parameters(graph: Graph, log: PassLog, loss: str = "loss") -> Graph:
    """Give each parameter that the loss does not depend on a gradient of zeros, and list it as idle.

    The pass runs where different sizes train different parameters, and `apply-updates` leaves the idle parameters
    alone. The steps for all sizes then hold the same state, and a later run of a group can apply an earlier run's
    gradient.
    """
    result = loss_output(graph, loss)
    trained = {graph.versions.get(node) for node in ancestors([result], float_reads)}
    idle = [key for key in graph.trainable if key not in trained]
    emitter = Emitter.extending(graph)
    emitter.origin, total = result.origin, Value(emitter, result)
    for key in idle:
        first = Value(emitter, graph.variables[key]).reshape(-1)[:1].sum()  # the loss reads it, but never chooses it
        total = total + Where()(emitter.constant(False), first, 0).astype(total.dtype)
        log.applied["parameter"] += 1
    return emitter.finish(graph.name, {**graph.outputs, loss: total.node}, {**graph.metadata, IDLE: json.dumps(idle)})


def idle_keys(graph: Graph) -> set[str] | None:
    """Return the keys that `keep-idle-parameters` listed, or None if it has not run."""
    return set(json.loads(graph.metadata[IDLE])) if IDLE in graph.metadata else None
