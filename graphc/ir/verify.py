"""Checks that a graph is well formed."""

from __future__ import annotations

from graphc.ir.dims import dim_names
from graphc.ir.graph import Graph, Node, result_type
from graphc.ir.structure import Assign, Input, Leaf, Result, Variable, Weight
from graphc.support.errors import GraphcError, require


def verify(graph: Graph) -> None:
    """Raise a GraphcError unless the graph is ordered, well typed and writes each variable in one chain.

    Its weights must also have data of the right type for each key, and its named dimensions must all have a source.
    """
    seen: set[Node] = set()
    keys: set[str] = set()
    latest = dict(graph.variables)
    names = set(graph.dim_names)
    for index, node in enumerate(graph.nodes):
        op = node.op
        try:
            require(node not in seen, "it is listed twice")
            require(seen.issuperset(node.inputs), "it comes before one of its operands")
            if (inferred := result_type(op, *node.input_types)) != node.type:
                raise GraphcError(f"its type is {inferred}, not {node.type}")
            names.update(op.found_dims())
            has_its_dims = node.type.is_static or names.issuperset(dim_names(node.type.shape))
            require(has_its_dims, "no input has its named dimensions")
            seen.add(node)
            if not isinstance(op, (Leaf, Result, Assign)):
                continue
            if isinstance(op, Input | Variable):
                require(op.key not in keys, f"'{op.key}' is declared twice")
                keys.add(op.key)
            if isinstance(op, Variable | Weight) or (isinstance(op, Input) and op.has_default):
                data = graph.weights.get(op.key)
                require(
                    data and data.type == node.type,
                    f"the weights have no {node.type} for '{op.key}'",
                )
            if isinstance(op, Result):
                results = node.inputs[0].types
                require(0 < op.index < len(results) and results[op.index] == op.type, "its operand has no such result")
            if isinstance(op, Assign):
                key = graph.versions.get(node, "")
                require(latest.get(key) is node.inputs[0], "it must write the latest version of a variable")
                latest[key] = node
        except GraphcError as error:
            raise GraphcError(f"invalid node %{index} ({op.name}): {error.message}", node.origin.location) from None
    require(all(names.issuperset(guard.names) for guard in graph.guards), "no input has the dimensions of a guard")
    require(not graph.bounds or names == graph.bounds.keys(), "the bounds must be those of all named dimensions")
    require(all(node in seen for node in graph.roots), "an output or an update is not in the graph")
    written = {key: node for key, node in latest.items() if isinstance(node.op, Assign)}
    require(written == dict(graph.updates), "the updates must name the last version of each written variable")
