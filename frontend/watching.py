"""The result of a named layer as an output."""

from __future__ import annotations

import dataclasses

from graphc.ir import Assign, Graph, Node, Result, ancestors
from graphc.ir.graph import make_node
from graphc.ir.keys import PRINT
from graphc.ops.gradient_marks import Watch
from graphc.support.errors import require, unknown


def scopes_of(node: Node) -> list[str]:
    """Its own, and those around that."""
    parts = node.origin.scope.split(".") if node.origin.scope else []
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]


def layer_results(graph: Graph) -> dict[str, Node]:
    """For each scope, its last value on the way to the outputs. Of a layer that runs twice, that is the second."""
    needed = ancestors(node for name, node in graph.outputs.items() if not name.startswith(PRINT))
    computed = (node for node in graph.nodes if node in needed and node.inputs and not isinstance(node.op, Assign))
    return {scope: node for node in computed for scope in scopes_of(node)}


def with_watches(graph: Graph, layers: tuple[str, ...]) -> Graph:
    if not layers:
        return graph
    results = layer_results(graph)
    for name in layers:
        if name not in results:
            raise unknown("layer", name, results)
        require(name not in graph.outputs and name not in graph.inputs, f"'{name}' is an input or an output already")
    watched, new, nodes = {results[name] for name in layers}, dict[Node, Node](), []
    for node in graph.nodes:
        nodes.append(node.with_inputs(_operand(node, x, new) for x in node.inputs))
        if node in watched:
            nodes.append(make_node(Watch(), [nodes[-1]], node.origin))
        new[node] = nodes[-1]
    return dataclasses.replace(graph, outputs={**graph.outputs, **{name: results[name] for name in layers}}).mapped(
        nodes, new
    )


def _operand(node: Node, x: Node, new: dict[Node, Node]) -> Node:
    """An op's further results come from the op itself."""
    return new[x].inputs[0] if isinstance(node.op, Result) and isinstance(new[x].op, Watch) else new[x]
