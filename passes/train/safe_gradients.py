"""Keeps 0 * inf out of gradients, by masking them with a `where`.

A mask takes time, so it goes only where such a product can arise: at norms, before a `where` of the model, and at a
clamp that a root, a power, a logarithm or a division follows.
"""

from __future__ import annotations

import math
from collections.abc import Collection

from graphc.ir import Gradients, Graph, Node, Value
from graphc.ops.activations import LogSoftmax, Softmax
from graphc.ops.elementwise import Add, Cast, Div, Mul, Neg, Sub, Where
from graphc.ops.indexing import Indexed
from graphc.ops.reductions import Summing
from graphc.passes.train.norms import norms


class SafeGradients:
    """This emits the masked gradients of the nodes on a path, which must be asked for from the last to the first."""

    def __init__(self, graph: Graph, path: Collection[Node], is_differentiated_again: bool = False) -> None:
        """Find the norms on the path.

        A mask has no slope. So in a gradient that `is_differentiated_again`, it covers only what is not finite.
        """
        self._masks_finite_values = not is_differentiated_again
        self.norms = norms(graph, path)
        self.unbounded: set[Node] = set()  # their gradients may be infinite, since a pole follows them
        # Whether every use so far leads to a `where`, which may discard a NaN or an infinity in the node.
        self.discardable: dict[Node, bool] = {}

    def of(self, node: Node, y: Value, dy: Value, operands: list[Value]) -> Gradients:
        """Emit the gradient of each operand of the node, given its result `y` and that result's gradient `dy`.

        A gradient is None for an operand that has none. It calls `pass_on` for the node, so the caller need not.
        """
        op = node.op
        self.pass_on(node)
        unused = _unused(node, dy) if self.discardable.get(node) else None
        clamps_before_pole = op.clamps and node in self.unbounded
        if unused is None and not clamps_before_pole and node not in self.norms:
            return op.gradient(y, dy, *operands)

        # The masks come before the sums that undo a broadcast.
        whole = [x.broadcast_to(y.shape) for x in operands]
        flat: list[list[Value]] = [[] if unused is None else [unused] for _ in operands]  # where each gradient is 0
        if node in self.norms:
            flat[0].append(whole[0] == 0)
        if clamps_before_pole:  # as in log(relu(x))
            for conditions, slope in zip(flat, op.gradient(y, y.emitter.full(y.type, 1), *whole), strict=True):
                conditions.extend([] if slope is None else [slope == 0])
        gradients: list[Value | None] = []
        for x, dx, conditions in zip(operands, op.gradient(y, dy, *whole), flat, strict=True):
            if dx is None:
                gradients.append(None)
                continue
            for condition in conditions:
                dx = Where()(condition if self._masks_finite_values else condition & ~(abs(dx) < math.inf), 0, dx)
            gradients.append(dx.sum_to(x.shape))
        return gradients

    def pass_on(self, node: Node) -> None:
        """Record for each of the node's operands whether a pole follows it, and whether a `where` may discard it.

        A pole is a point of infinite slope, as 0 is for a root, a logarithm or a divisor.
        """
        op = node.op
        moves = bool(node.inputs[op.moves])
        if isinstance(op, Div):
            self.unbounded.add(node.inputs[1])
        if op.has_pole:
            self.unbounded.add(node.inputs[0])
        elif node in self.unbounded and (moves or op.elementwise or isinstance(op, Summing)):
            self.unbounded.update(node.inputs)
        # A gather ends the search, or every cross-entropy would pay for a mask on all of its logits.
        keeps_zeros = op.elementwise or isinstance(op, Summing | Softmax | LogSoftmax) or moves
        inherited = self.discardable.get(node, False) and keeps_zeros and not isinstance(op, Indexed)
        for x in node.inputs:
            self.discardable[x] = self.discardable.get(x, True) and (inherited or isinstance(op, Where))


def _unused(node: Node, dy: Value) -> Value | None:
    """Return flags for where the operands get nothing from `dy`, or None if the op's gradient needs no mask there."""
    match node.op:
        case Softmax(axis) | LogSoftmax(axis):
            return abs(dy).sum(axis, keepdims=True) == 0
        case Add() | Sub() | Neg() | Cast() | Where():
            return None
        case Mul() | Div() if node.inputs[1].is_constant:
            return None
        case Mul() if node.inputs[0].is_constant:
            return None
    return dy == 0 if node.op.elementwise else None
