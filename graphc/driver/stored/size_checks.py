"""Makes a portable file fail at the sizes that its trace does not cover, since it cannot be traced again."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from graphc.frontend.traces import Traces
from graphc.ir import Emitter, Graph, Guard, Node, Origin, Sizes, Value, boolean, i64
from graphc.ir.dims import maximum, named
from graphc.ops.attention import Attention
from graphc.ops.indexing import Gather
from graphc.ops.shapes import Reshape
from graphc.passes.pipelines import Pipeline
from graphc.support.errors import GraphcError


def guards_to_check(traces: Traces, sizes: Sizes) -> list[Guard]:
    """Return the guards of the trace at `sizes` that a file must check.

    PyTorch often assumes a size to be over 1 where that changes nothing. Such a guard is left out if a trace at size 1
    computes the same.
    """
    trace = traces.at(sizes)
    guards = list(trace.input_guards)
    fixed = {name: size for name, size in sizes.items() if name not in trace.dim_names}
    relaxed: list[str] = []
    for name in trace.dim_names:
        if (over_one := Guard(2, "<=", named(name))) in guards:
            groups = (each for count in range(len(relaxed) + 1) for each in itertools.combinations(relaxed, count))
            if all(_holds_at_one(traces, trace, fixed, [*others, name]) for others in groups):
                relaxed.append(name)
                guards.remove(over_one)
    return _without_implied(guards, trace.dim_names)


def _without_implied(guards: Sequence[Guard], names: Sequence[str]) -> list[Guard]:
    """Keep each dimension's highest lower bound, and the guards that do not follow from these bounds."""
    least = {
        name: max(
            (x.left for x in guards if isinstance(x.left, int) and x == Guard(x.left, "<=", named(name))), default=1
        )
        for name in names
    }
    from_least: Any = {name: named(name) + (size - 1) for name, size in least.items()}  # a name stands for 1 or more
    bounds = [Guard(size, "<=", named(name)) for name, size in least.items() if size > 1]
    return [*bounds, *(guard for guard in guards if not guard.bind(from_least).always_holds)]


def _holds_at_one(traces: Traces, trace: Graph, fixed: Sizes, names: Sequence[str]) -> bool:
    """Say whether `trace` computes what a new trace does where these dimensions are 1, and the new trace has no more
    guards.

    `fixed` has the sizes that are numbers in `trace` already. If either trace refuses the sizes, the answer is no.
    """
    ones = dict.fromkeys(names, 1)
    over_one = [Guard(2, "<=", named(name)) for name in names]
    try:
        ours = dataclasses.replace(trace, guards=tuple(x for x in trace.guards if x not in over_one)).bind(ones)
        theirs = traces.again({**fixed, **ones})
    except GraphcError:
        return False
    numbers: dict[object, int] = {}
    return set(theirs.guards) <= set(ours.guards) and _formulas(ours, numbers) == _formulas(theirs, numbers)


def _formulas(graph: Graph, numbers: dict[object, int]) -> dict[str, int]:
    """Return a number for each output and update, which is the same in two graphs if they compute it alike.

    The two calls must share `numbers`, to which each adds the formulas that it meets.
    """
    graph = Pipeline().apply(graph, "dce", "simplify", "cse", "simplify")
    found: dict[Node, int] = {}
    for node in graph.nodes:
        op = node.op
        if isinstance(op, Attention) and node.inputs[1].type.shape[-2] == 1:  # one key is never in the future
            op = dataclasses.replace(op, causal=False)
        found[node] = numbers.setdefault((op, *(found[x] for x in node.inputs)), len(numbers))
    return {name: found[node] for name, node in (*graph.outputs.items(), *graph.updates.items())}


def with_size_checks(graph: Graph, guards: Sequence[Guard]) -> Graph:
    """Return the graph with each output multiplied by a 1 that cannot be computed unless the guards hold.

    ONNX has no assertion. Each check reshapes a vector to one element, which it has only where the guard holds. That
    also gives graphc the guard back when it reads the file. In case a runtime optimizes the reshape away, the check
    then reads at an index that is 0 only where the guard holds.
    """
    if not guards:
        return graph
    emitter = Emitter.extending(graph)
    one = emitter.constant(1, i64)
    for guard in guards:
        emitter.origin = Origin(scope=f"size check ({guard})")
        excess = maximum(guard.left - guard.right, guard.right - guard.left if guard.relation == "==" else 0)
        index = emitter.lift(excess)
        one = one + Gather(0)(Reshape((1,))(index.broadcast_to((excess + 1,))), index)
    emitter.origin = Origin()
    outputs = {}
    for name, node in graph.outputs.items():
        y, factor = Value(emitter, node), one.astype(node.type.dtype)
        outputs[name] = (y & factor if y.dtype is boolean else y * factor).node
    return dataclasses.replace(graph, nodes=tuple(emitter.nodes), outputs=outputs)
