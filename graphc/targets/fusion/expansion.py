"""Defines the base of a target's private ops, each of which stands for a few ordinary ops."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from graphc.ir import Array, Emitter, Graph, Guard, Input, Op, SeveralResults, TensorType, f32
from graphc.ir.interpreter import evaluate
from graphc.ops.windows import Windowed


class DefinedByExpansion(Op):
    """This is the base of ops that take their type, guards and value from the ordinary ops that they expand to."""

    differentiable, accumulates = False, True

    def infer(self, *types: TensorType) -> TensorType:
        return self.expanded_types(*types)[0]

    def expanded_types(self, *types: TensorType) -> tuple[TensorType, ...]:
        return tuple(y.type for y in _expansion(self, *types).roots)

    def guards(self, *types: TensorType) -> list[Guard]:
        return [guard for node in _expansion(self, *types).nodes for guard in node.guards]

    def evaluate(self, *arrays: Array) -> Any:
        return self.evaluate_expansion(*arrays)[0]

    def evaluate_expansion(self, *arrays: Array) -> list[Array]:
        graph = _expansion(self, *(f32[x.shape] if x.dtype.kind not in "biu" else TensorType.of(x) for x in arrays))
        given = dict(zip(graph.inputs, arrays, strict=True))
        return evaluate(
            graph.roots, graph.weights, given, next((x.dtype.type for x in arrays if x.dtype.kind == "f"), np.float64)
        )

    def products(self, result: TensorType, *types: TensorType) -> int:
        nodes = _expansion(self, *types).nodes
        return sum(node.op.products(node.type, *node.input_types) for node in nodes if isinstance(node.op, Windowed))


@lru_cache(1024)
def _expansion(op: DefinedByExpansion, *types: TensorType) -> Graph:
    """Return the graph that the op expands to for operands of these types."""
    emitter = Emitter()
    operands = [emitter.emit(Input(type, str(index))) for index, type in enumerate(types)]
    results = op.expand_all(*operands) if isinstance(op, SeveralResults) else [op.expand(*operands)]
    return emitter.finish(op.name, {str(index): y.node for index, y in enumerate(results or ()) if y is not None})
