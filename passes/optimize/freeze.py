"""Turns variables into constants, and writes into plain values."""

import dataclasses
from collections.abc import Collection

from graphc.ir import Assign, Graph, Node, Value, Variable
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite


@register_pass()
def freeze(graph: Graph, log: PassLog, keep: Collection[str] = ()) -> Graph:
    """Make a constant of each variable that is never written, except those in `keep`."""
    stored: dict[int, str] = {}  # variables that start from one tensor are stored once

    def rule(r: Rewriter, node: Node) -> Value | None:
        match node.op:
            case Variable(key=key) if key not in graph.updates and key not in keep:
                return r.weight(stored.setdefault(id(graph.weights[key]), key), graph.weights[key])
        return None

    return rewrite(graph, rule)


@register_pass()
def drop_writes(graph: Graph, log: PassLog) -> Graph:
    """Drop all writes to variables, so that a run gives the same outputs but changes no state, as in `evaluate`."""

    def rule(r: Rewriter, node: Node) -> Value | None:
        return r.value(node.inputs[1]) if isinstance(node.op, Assign) else None

    return rewrite(dataclasses.replace(graph, updates={}), rule)
