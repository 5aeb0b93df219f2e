"""Graphs as attributes of ops."""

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
    """A function from its graph's inputs to its outputs, each in order. Bodies with the same text are equal."""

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
        return bool(self.graph.dim_names)

    def bind(self, sizes: Sizes) -> Body:
        return Body(self.graph.bind(sizes)) if self.is_open else self

    def result_types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        wanted = tuple(node.type for node in self.graph.inputs.values())
        if operands != wanted:
            raise GraphcError(f"the body takes {list(wanted)}, not {list(operands)}")
        return tuple(node.type for node in self.graph.outputs.values())

    def evaluate(self, *operands: Array) -> list[Array]:
        return evaluate(self.graph.roots, {}, dict(zip(self.graph.inputs, operands, strict=True)))

    def inline(self, *operands: Value) -> list[Value]:
        """Emit the body's nodes on these operands."""
        values = dict(zip(self.graph.inputs.values(), operands, strict=True))
        for node in self.graph.nodes:
            if node not in values:
                values[node] = operands[0].emitter.emit(node.op, *(values[x] for x in node.inputs))
        return [values[node] for node in self.graph.roots]
