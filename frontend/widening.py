"""Lets a trace take weights of a wider type than it declares."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from graphc.ir import Graph, Lazy, Node, Variable
from graphc.ir.graph import make_node
from graphc.ops.elementwise import Cast


def with_wider_variables(graph: Graph, weights: Mapping[str, Lazy]) -> Graph:
    """Return the graph with these variables holding `weights` in the weights' own, wider types.

    A cast reads such a variable as it is. Any other op reads it rounded to the type that the trace declared.
    """
    if not weights:
        return graph
    nodes: list[Node] = []
    new: dict[Node, Node] = {}
    wide: dict[Node, Node] = {}
    for node in graph.nodes:
        if isinstance(node.op, Variable) and node.op.key in weights:
            wide[node] = make_node(dataclasses.replace(node.op, type=weights[node.op.key].type), [], node.origin)
            nodes += [wide[node], make_node(Cast(node.type.dtype), [wide[node]], node.origin)]
        else:
            inputs = (wide[x] if x in wide and isinstance(node.op, Cast) else new[x] for x in node.inputs)
            nodes.append(node.with_inputs(inputs))
        new[node] = nodes[-1]
    return dataclasses.replace(graph.mapped(nodes, new), weights={**graph.weights, **weights})
