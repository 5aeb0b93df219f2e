"""Defines the op that computes several nodes as one kernel."""

from __future__ import annotations

import dataclasses
from functools import lru_cache

from graphc.ir import (
    Array,
    Emitter,
    Examples,
    Guard,
    Input,
    Node,
    Samples,
    SeveralResults,
    Sym,
    TensorType,
    Value,
    f32,
    register,
)
from graphc.ir.body import Body
from graphc.ops.activations import Tanh
from graphc.ops.reductions import Reduction
from graphc.ops.shapes import Reshape


@register
class Fused(SeveralResults):
    """Computes the outputs of its body as one kernel. It is made after differentiation, so it has no gradient."""

    name, operands, differentiable = "fused", ("first", "rest*"), False
    body: Body
    # The fields below are the schedule. It changes no meaning, and `choose-schedules` fills it in for one machine.
    algorithm: str = ""  # the template
    microkernel: str = ""
    blocks: tuple[tuple[str, int], ...] = ()  # the size of each block, by the template's name for it

    def infer_all(self, *types: TensorType) -> tuple[TensorType, ...]:
        return self.body.result_types(*types)

    def guards(self, *types: TensorType) -> list[Guard]:
        nodes = self.body.graph.nodes
        sizes = dict.fromkeys(dim for node in nodes for dim in node.type.shape if isinstance(dim, Sym))
        not_empty = [Guard(1, "<=", size, "a generated kernel takes no empty value") for size in sizes]
        return [*(guard for node in nodes for guard in node.guards), *not_empty]

    def evaluate_all(self, *arrays: Array) -> list[Array]:
        return self.body.evaluate(*arrays)

    def expand_all(self, *values: Value) -> list[Value]:
        return self.body.inline(*values)

    def products(self, *types: TensorType) -> int:
        return _products(self.body)

    def overwrites(self, result: int) -> tuple[int, ...]:
        return _read_in_order(self.body)

    def without_schedule(self) -> Fused:
        return Fused(self.body) if self.algorithm or self.microkernel or self.blocks else self

    def first_result_alone(self) -> Fused:
        """Return the op with only its first result, and without the nodes of its body that only other results need."""
        if len(self.body.graph.outputs) == 1:
            return self
        return dataclasses.replace(self, body=_first_result_alone(self.body))

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        emitter = Emitter()
        x, scale = emitter.emit(Input(f32[3, 4], "x")), emitter.emit(Input(f32[4], "scale"))
        y = Tanh()(x * scale)
        yield cls(Body(emitter.finish("scaled", {"y": y.node, "sums": y.sum(0).node}))), s.normal(3, 4), s.normal(4)


@lru_cache(4096)
def _products(body: Body) -> int:
    return sum(node.op.products(node.type, *node.input_types) for node in body.graph.nodes)


@lru_cache(4096)
def _first_result_alone(body: Body) -> Body:
    name, node = next(iter(body.graph.outputs.items()))
    return Body(dataclasses.replace(body.graph, outputs={name: node}).pruned())


@lru_cache(4096)
def _read_in_order(body: Body) -> tuple[int, ...]:
    """Return the numbers of the operands that a fused kernel reads in order, and so may overwrite with a result.

    Each element of such an operand reaches only the same element of the results, or a reduction. A kernel loads the
    element before it stores that element of any result.
    """
    graph = body.graph
    scattered: set[Node] = set()
    for node in reversed(graph.nodes):
        keeps_order = (node.op.elementwise or isinstance(node.op, Reshape)) and node not in scattered
        if not isinstance(node.op, Reduction):
            scattered |= {x for x in node.inputs if not keeps_order or x.type.size != node.type.size}
    return tuple(index for index, node in enumerate(graph.inputs.values()) if node not in scattered)
