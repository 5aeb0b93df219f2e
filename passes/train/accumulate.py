"""Adds up the gradients of several runs for one update."""

from __future__ import annotations

import dataclasses

from graphc.ir import Emitter, Graph, Node, Origin, Value, f32
from graphc.ir.emitter import Operand
from graphc.ir.keys import ACCUMULATED, PENDING, RESERVED
from graphc.ops.collectives import AllReduce
from graphc.ops.elementwise import Where
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog
from graphc.passes.train.autodiff import GRAD
from graphc.passes.train.optimizers import zero_state

UPDATES = RESERVED + "updates"  # the output by which it tells `apply-updates` whether this run is the last of its group


@register_pass()
def accumulate_gradients(graph: Graph, log: PassLog, count: int = 2, before_exchange: bool = False) -> Graph:
    """Each gradient becomes the sum so far, over `count`.

    With `before_exchange`, each rank sums its own, so only the last run of a group needs its messages.
    """
    emitter, outputs = Emitter.extending(graph), dict(graph.outputs)
    emitter.origin = Origin(scope="accumulation")
    pending = zero_state(emitter, PENDING, f32)
    is_last = pending >= count - 1
    emitter.assign(pending, Where()(is_last, 0, pending + 1))
    shared = len(emitter.nodes)
    for key, node in parameter_gradients(graph).items():
        emitter.origin = graph.variables[key].origin
        own = Value(emitter, node.inputs[0] if before_exchange else node).astype(node.type.dtype.accumulator)
        earlier = zero_state(emitter, ACCUMULATED + key, own.dtype, own.shape, key)
        total = earlier + own
        emitter.assign(earlier, Where()(is_last, 0, total))
        outputs[key + GRAD] = ((node.op(total) if before_exchange else total) * (1 / count)).node
        log.applied["parameter"] += 1
    step = emitter.finish(graph.name, outputs | {UPDATES: is_last.node}, graph.metadata)
    counting = step.nodes[len(graph.nodes) : shared]
    step = dataclasses.replace(step, nodes=(*counting, *graph.nodes, *step.nodes[shared:]))
    return as_soon_as_possible(step, shared).pruned()


def parameter_gradients(graph: Graph) -> dict[str, Node]:
    return {key: graph.outputs[key + GRAD] for key in graph.variables if key + GRAD in graph.outputs}


def only_sums_over_ranks(graph: Graph, ranks: int) -> bool:
    """Whether each parameter's gradient is one sum over all ranks, and no other message waits for a bucket."""
    gradients = set(parameter_gradients(graph).values())
    deferred = {node for node in graph.nodes if isinstance(node.op, AllReduce) and node.op.deferred}
    return gradients == deferred and all(node.op == AllReduce(1, ranks, deferred=True) for node in deferred)


class Gated(Emitter):
    """Where it has a gate, its writes take effect only in a run that updates."""

    gate: Node | None = None

    def assign(self, variable: Value, new: Operand) -> Value:
        if self.gate:
            new = Where()(Value(self, self.gate), new, Value(self, self.latest[self.keys[variable.node]]))
        return super().assign(variable, new)


def as_soon_as_possible(graph: Graph, old: int) -> Graph:
    """Move each update, of the nodes after the `old` ones, to just behind its gradient, which it then frees."""
    times = {node: step for step, node in enumerate(graph.nodes[:old])}
    new = graph.nodes[old:]
    for node in new:
        times[node] = max((times[x] for x in node.inputs), default=-1)
    # What needs no gradient, such as the decay of a velocity, waits for its first user instead.
    needed: dict[Node, int] = {}
    for node in reversed(new):
        times[node] = max(times[node], needed.get(node, -1))
        for x in node.inputs:
            needed[x] = min(needed.get(x, old), times[node])
    return dataclasses.replace(graph, nodes=tuple(sorted(graph.nodes, key=times.__getitem__)))
