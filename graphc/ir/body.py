"""Wraps a graph so that it can be an attribute of an op, such as the body of a scan or of a fused node."""

from __future__ import annotations

from graphc.ir.dims import Sizes
from graphc.ir.emitter import Value
from graphc.ir.graph import Graph
from graphc.ir.interpreter import evaluate
from graphc.ir.printer import format_graph
from graphc.ir.types import Array, TensorType
from graphc.ir.verify import verify
from graphc.support.errors import GraphcError, require


class Body:
    """A body is a graph that an op calls as a function, from the graph's inputs to its outputs, each in order.

    It holds no weights or variables. Two bodies are equal if their text forms are.
    """

    def __init__(self, graph: Graph) -> None:
        verify(graph)
        require(not graph.weights, "a body takes weights and variables as inputs")
        self.graph = graph
        self._text = format_graph(graph).rstrip()

    def __repr__(self) -> str:
        return self._text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Body) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    @property
    def is_open(self) -> bool:
        """Say whether the body has any named dimension."""
        return bool(self.graph.dim_names)

    def bind(self, sizes: Sizes) -> Body:
        return Body(self.graph.bind(sizes)) if self.is_open else self

    def result_types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        """Return the types of the body's outputs, after checking that the operands have the types of its inputs."""
        wanted = tuple(node.type for node in self.graph.inputs.values())
        if operands != wanted:
            raise GraphcError(f"the body takes {list(wanted)}, not {list(operands)}")
        return tuple(node.type for node in self.graph.outputs.values())

    def evaluate(self, *operands: Array) -> list[Array]:
        return evaluate(self.graph.roots, {}, dict(zip(self.graph.inputs, operands, strict=True)))

    def inline(self, *operands: Value) -> list[Value]:
        """Emit a copy of the body's nodes into the operands' graph, and return the values of the body's outputs."""
        values = dict(zip(self.graph.inputs.values(), operands, strict=True))
        for node in self.graph.nodes:
            if node not in values:
                values[node] = operands[0].emitter.emit(node.op, *(values[x] for x in node.inputs))
        return [values[node] for node in self.graph.roots]
