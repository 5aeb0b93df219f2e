"""Several nodes as one."""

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
from graphc.ir.types import Ints
from graphc.ops.activations import Tanh
from graphc.ops.reductions import Reduction
from graphc.ops.shapes import Reshape
from graphc.support.errors import require

MOST_PIECES = 8  # that a kernel adds up one by one


@register
class Fused(SeveralResults):
    """The outputs of its body. Nodes are grouped after differentiation, so it has no gradient.

    With `pieces`, its kernel adds up each piece of the batch by itself before it adds them together. So its
    sums have the same bits whether one node takes all pieces, or each has its own.
    """

    name, operands, differentiable = "fused", ("first", "rest*"), False
    body: Body
    pieces: Ints = ()  # the samples in each piece of the batch
    own_pieces: Ints = ()  # likewise, for those that this node takes

    def infer_all(self, *types: TensorType) -> tuple[TensorType, ...]:
        is_valid = self.own_pieces == self.pieces or (len(self.own_pieces) == 1 and self.own_pieces[0] in self.pieces)
        is_even = all(count == self.pieces[0] for count in self.pieces[:-1]) and self.pieces[-1:] <= self.pieces[:1]
        require(
            is_valid and is_even and min(self.pieces, default=1) > 0 and len(self.pieces) <= MOST_PIECES,
            f"{list(self.own_pieces)} of {list(self.pieces)} are not pieces of a batch",
        )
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

    def first_result_alone(self) -> Fused:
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
    """The operands of which each element reaches only the same element of the results, or a reduction.

    A kernel loads such an element before it stores that element of any result.
    """
    graph = body.graph
    scattered: set[Node] = set()
    for node in reversed(graph.nodes):
        keeps_order = (node.op.elementwise or isinstance(node.op, Reshape)) and node not in scattered
        if not isinstance(node.op, Reduction):
            scattered |= {x for x in node.inputs if not keeps_order or x.type.size != node.type.size}
    return tuple(index for index, node in enumerate(graph.inputs.values()) if node not in scattered)
