"""Adds the results of named layers to a graph's outputs."""

from __future__ import annotations

import dataclasses

from graphc.ir import Assign, Graph, Node, Result, ancestors
from graphc.ir.graph import make_node
from graphc.ir.keys import PRINT
from graphc.ops.gradient_marks import Watch
from graphc.support.errors import require, unknown


def scopes_of(node: Node) -> list[str]:
    """Return the full names of the scopes that enclose a node, from the outermost to the node's own."""
    parts = node.origin.scope.split(".") if node.origin.scope else []
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]


def layer_results(graph: Graph) -> dict[str, Node]:
    """Return each scope's result, which is its last node that the outputs need.

    If a layer runs twice, its result comes from the second call.
    """
    needed = ancestors(node for name, node in graph.outputs.items() if not name.startswith(PRINT))
    computed = (node for node in graph.nodes if node in needed and node.inputs and not isinstance(node.op, Assign))
    return {scope: node for node in computed for scope in scopes_of(node)}


def with_watches(graph: Graph, layers: tuple[str, ...]) -> Graph:
    """Return the graph with the result of each of these layers marked by a `Watch` and added as an output.

    The output has the layer's name. An unknown layer is an error, and so is one with the name of an input or an output.
    """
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
    """Return the node that replaces the operand `x` of `node`.

    A `Result` must read the op that has several results, so it skips a `Watch` on that op.
    """
    return new[x].inputs[0] if isinstance(node.op, Result) and isinstance(new[x].op, Watch) else new[x]
