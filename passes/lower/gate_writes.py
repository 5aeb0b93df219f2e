"""Makes a run that fails on its data leave every variable as it was."""

from __future__ import annotations

import functools
import operator

from graphc.ir import Assign, Copy, Depend, Emitter, Graph, Node, Origin, Value, ancestors, boolean, f32, i32
from graphc.ir.interpreter import evaluate
from graphc.ir.target import Target
from graphc.ops.checks import CheckDivisors, WriteGate
from graphc.ops.collectives import AllReduce
from graphc.ops.elementwise import Div, Fmod, Mod, Where
from graphc.ops.indexing import CheckIndices, GatherElements, Scatter, ScatterAdd, known_before_a_run
from graphc.ops.opaque import Opaque
from graphc.passes.lower.widen import widen
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite


@register_pass()
def check_divisors(graph: Graph, log: PassLog, target: Target) -> Graph:
    """Have each integer divisor checked against 0 like an index, unless it is a constant with no zero.

    The kernel gets 1 in place of a 0, for which the CPU's kernels would fail and CUDA's would give any number.
    """

    def rule(r: Rewriter, node: Node) -> Value | None:
        if not isinstance(node.op, Div | Mod | Fmod) or node.type.dtype.is_float:
            return None
        dividend, divisor = r.values(node)
        if divisor.node in r.constants and evaluate([divisor.node], r.weights)[0].all():
            return None
        log.applied["division"] += 1
        is_zero = divisor == 0
        return node.op(dividend, Depend()(Where()(is_zero, 1, divisor), CheckDivisors(0, 1)(is_zero.astype(i32))))

    checked = rewrite(graph, rule)
    return widen(checked, PassLog(), target) if log.applied else checked


@register_pass()
def gate_writes(graph: Graph, log: PassLog, target: Target, ranks: int = 1) -> Graph:
    """Make every write wait for the opaque nodes, which may fail, and keep the old value if a late check fails.

    A late check is a check of indices that the runtime makes only after the run. A write that an opaque node or a check
    reads moves behind them, and its readers get the new value directly. With several `ranks`, a check that fails on one
    rank keeps all of them from writing.
    """
    if not graph.updates or not graph.has(CheckIndices, Opaque):
        return graph
    graph, early = graph.pruned(), known_before_a_run(graph)
    fallible = [node for node in graph.nodes if isinstance(node.op, CheckIndices | Opaque)]
    if early.issuperset(fallible):
        return graph
    first = ancestors(fallible, graph.needs)
    emitter, new = Emitter(), dict[Node, Value]()
    emitter.weights, emitter.guards = dict(graph.weights), list(graph.guards)

    def copy(node: Node) -> None:
        new[node] = Value(emitter, node.with_inputs(new[x].node for x in node.inputs))
        emitter.nodes.append(new[node].node)

    for node in (node for node in graph.nodes if node in first or not node.inputs):
        if isinstance(node.op, Assign):
            new[node] = new[node.inputs[1]]
        else:
            copy(node)
    emitter.origin = Origin(scope="checks")
    gate = _gate(emitter, [new[node] for node in fallible if node not in early], ranks)
    stored = {key: new[node] for key, node in graph.variables.items()}  # the version that the storage holds
    for node in graph.nodes:
        if isinstance(node.op, Assign) and (node not in new or node is graph.updates[graph.versions[node]]):
            key, emitter.origin = graph.versions[node], node.origin
            stored[key] = Assign()(stored[key], _gated(gate, stored[key], new[node.inputs[1]]))
            new.setdefault(node, stored[key])
            log.applied["write"] += 1
        elif node not in new:
            copy(node)
    nodes = {node: value.node for node, value in new.items()} | {
        x: stored[key].node for key, x in graph.updates.items()
    }
    return widen(graph.mapped(emitter.nodes, nodes).pruned(), PassLog(), target)


def _gate(emitter: Emitter, fallible: list[Value], ranks: int) -> Value:
    """Emit the flag that is true if no check fails, and that exists only once all opaque nodes have run.

    `fallible` holds the checks and the opaque nodes. With several `ranks`, the flag is false on all if a check fails on
    one.
    """
    counts = [
        ((x < op.low) | (x >= op.high)).astype(f32).sum()
        for op, x in ((x.node.op, Value(emitter, x.node.inputs[0])) for x in fallible if x.node.inputs)
        if isinstance(op, CheckIndices)
    ]
    if counts:
        faults = functools.reduce(operator.add, counts)
        is_open = (AllReduce(1, ranks)(faults) if ranks > 1 else faults) == 0
    else:
        is_open = Copy()(emitter.constant(True, boolean))  # a constant has no address for a view of it
    opaque = [x for x in fallible if isinstance(x.node.op, Opaque)]
    return WriteGate()(Depend()(is_open, *opaque) if opaque else is_open)


def _gated(gate: Value, old: Value, new: Value) -> Value:
    """Return `new` if the gate is open, and else `old`. A scatter of a few rows, as to a cache, stays a scatter."""
    op = new.node.op
    if not isinstance(op, Scatter | ScatterAdd) or new.node.inputs[0] is not old.node:
        return Where()(gate, new, old)
    _, indices, updates = (Value(new.emitter, x) for x in new.node.inputs)
    unchanged = -0.0 if isinstance(op, ScatterAdd) else GatherElements(op.axis)(old, indices)
    return op(old, indices, Where()(gate, updates, unchanged))
