"""Joins the gradients of several runs into that of one large batch, for one update."""

from __future__ import annotations

import dataclasses

import numpy as np

from graphc.ir import Emitter, Graph, Input, Lazy, Node, Origin, Value, boolean, f32
from graphc.ir.emitter import Operand
from graphc.ir.keys import ACCUMULATED, PENDING, RESERVED
from graphc.ops.activations import Clip
from graphc.ops.collectives import AllReduce
from graphc.ops.elementwise import Where
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog
from graphc.passes.train.autodiff import GRAD
from graphc.passes.train.idle_parameters import idle_keys
from graphc.passes.train.optimizers import zero_state

DIVISOR = RESERVED + "divisor"  # the output that holds the divisor of a loss that is a mean
ENDS_GROUP = RESERVED + "ends_group"  # the input by which a run becomes the last of its group, however short that is
# The outputs that tell `apply-updates` whether this run is the last of its group, and, before a parameter's key,
# whether it is and some run of the group has trained that parameter.
UPDATES, UPDATES_OF = RESERVED + "updates", RESERVED + "updates."
# The variables: the sum of the group's divisors so far, the runs that all short groups together lacked, and, before a
# parameter's key, the group's runs that have trained it.
DIVISORS, LACKING_RUNS, TRAINING_RUNS = RESERVED + "divisors", RESERVED + "lacking_runs", RESERVED + "training_runs."


@register_pass()
def accumulate_gradients(graph: Graph, log: PassLog, count: int = 2, before_exchange: bool = False) -> Graph:
    """Replace each parameter's gradient with that of the group's runs so far, taken as one batch.

    A group is `count` runs, or fewer if the input `ENDS_GROUP` ends it. The new output `UPDATES` lets the optimizer's
    writes take effect only in its last run. The gradients are summed, unless the graph gives its loss's `DIVISOR`: then
    they are averaged, each weighted by its run's divisor. With `before_exchange`, each rank accumulates its own
    gradients, so only the last run of a group needs its messages.
    """
    emitter, outputs, idle = Emitter.extending(graph), dict(graph.outputs), idle_keys(graph)
    emitter.origin = Origin(scope="accumulation")
    pending, lacking = zero_state(emitter, PENDING, f32), zero_state(emitter, LACKING_RUNS, f32)
    emitter.weights[ENDS_GROUP] = Lazy.of(np.array(False))
    is_last = (pending >= count - 1) | emitter.emit(Input(boolean[()], ENDS_GROUP, has_default=True))
    emitter.assign(pending, Where()(is_last, 0, pending + 1))
    emitter.assign(lacking, Where()(is_last, lacking + Clip(min=0.0)(count - 1 - pending), lacking))
    shared = len(emitter.nodes)
    shares = _shares(Value(emitter, outputs.pop(DIVISOR)), pending, is_last) if DIVISOR in outputs else None
    for key, node in parameter_gradients(graph).items():
        emitter.origin = graph.variables[key].origin
        own = Value(emitter, node.inputs[0] if before_exchange else node).astype(node.type.dtype.accumulator)
        earlier = zero_state(emitter, ACCUMULATED + key, own.dtype, own.shape, key)
        total = earlier * shares[0].astype(own.dtype) + own * shares[1].astype(own.dtype) if shares else earlier + own
        emitter.assign(earlier, Where()(is_last, 0, total))
        outputs[key + GRAD] = (node.op(total) if before_exchange else total).node
        if idle is not None:
            runs = zero_state(emitter, TRAINING_RUNS + key, f32)
            with_this = runs + (key not in idle)
            emitter.assign(runs, Where()(is_last, 0, with_this))
            outputs[UPDATES_OF + key] = (is_last & (with_this > 0)).node
        log.applied["parameter"] += 1
    step = emitter.finish(graph.name, outputs | {UPDATES: is_last.node}, graph.metadata)
    counting = step.nodes[len(graph.nodes) : shared]
    step = dataclasses.replace(step, nodes=(*counting, *graph.nodes, *step.nodes[shared:]))
    return as_soon_as_possible(step, shared).pruned()


def _shares(divisor: Value, pending: Value, is_last: Value) -> tuple[Value, Value]:
    """Return the weights of the group's earlier runs and of this run in their mean, and keep the sum of the divisors.

    `divisor` is this run's, `pending` counts the group's earlier runs, and `is_last` resets the stored sum to 0. While
    all divisors are 0, the runs weigh alike. A stored sum of -n stands for n runs whose divisors are not known. Each
    then counts like this run.
    """
    stored = zero_state(divisor.emitter, DIVISORS, f32)
    earlier = Where()(stored < 0, -stored * divisor, stored)
    divisor.emitter.assign(stored, Where()(is_last, 0, earlier + divisor))
    counts = earlier + divisor > 0
    earlier, own = Where()(counts, earlier, pending), Where()(counts, divisor, 1)
    return earlier / (earlier + own), own / (earlier + own)


def parameter_gradients(graph: Graph) -> dict[str, Node]:
    return {key: graph.outputs[key + GRAD] for key in graph.variables if key + GRAD in graph.outputs}


def only_sums_over_ranks(graph: Graph, ranks: int) -> bool:
    """Say whether each parameter's gradient is one sum over all ranks, and no other message waits for a bucket."""
    gradients = set(parameter_gradients(graph).values())
    deferred = {node for node in graph.nodes if isinstance(node.op, AllReduce) and node.op.deferred}
    return gradients == deferred and all(node.op == AllReduce(1, ranks, deferred=True) for node in deferred)


class Gated(Emitter):
    """This emitter's writes keep the variable's old value if it has a `gate` and that flag is false at run time."""

    gate: Node | None = None

    def assign(self, variable: Value, new: Operand) -> Value:
        if self.gate:
            new = Where()(Value(self, self.gate), new, Value(self, self.latest[self.keys[variable.node]]))
        return super().assign(variable, new)


def as_soon_as_possible(graph: Graph, old: int) -> Graph:
    """Return the graph reordered so that each update runs just behind its gradient, whose memory it then frees.

    The first `old` nodes keep their order, and all later nodes count as updates.
    """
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
