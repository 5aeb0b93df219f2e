"""Finds the roots that are norms. A root's slope at 0 is infinite, but a norm is least there, so 0 is its gradient."""

from __future__ import annotations

import enum
from collections.abc import Collection

from graphc.ir import Constant, Graph, Node
from graphc.ops.activations import Clip, Relu, Sigmoid, Softmax, Softplus
from graphc.ops.elementwise import Abs, Add, Div, Exp, Maximum, Minimum, Mul, Pow, Sqrt, Sub
from graphc.ops.matmul import Gemm, MatMul
from graphc.ops.pooling import AvgPool, MaxPool
from graphc.ops.reductions import ReduceMean, Reduction
from graphc.ops.shapes import Broadcast, Pad, Reshape, Transpose


class Least(enum.IntEnum):
    """This says what is known of a value's least element from how it is computed: nothing, >= 0, or > 0."""

    ANY = 0
    ZERO = 1
    POSITIVE = 2


def norms(graph: Graph, varying: Collection[Node]) -> set[Node]:
    """Return the square roots and fractional powers among `varying` whose operand can be 0 but not less.

    `varying` holds the nodes that have gradients.
    """
    roots = [node for node in varying if isinstance(node.op, Sqrt) or _may_be_a_root(node)]
    if not roots:
        return set()
    signs = _Signs(varying)
    for node in graph.nodes:
        signs.add(node)
    return {node for node in roots if signs.least[node.inputs[0]] is Least.ZERO}


def _may_be_a_root(node: Node) -> bool:
    """Say whether the node is a power whose exponent may lie between 0 and 1."""
    if not isinstance(node.op, Pow):
        return False
    exponent = node.inputs[1].op
    return not isinstance(exponent, Constant) or bool(((exponent.evaluate() > 0) & (exponent.evaluate() < 1)).any())


class _Signs:
    """This analysis is given a graph's nodes in order, and finds which of them cannot be negative."""

    def __init__(self, varying: Collection[Node]) -> None:
        self.varying = varying
        self.least: dict[Node, Least] = {}
        self.first: dict[Node, Node] = {}  # the first node that computes the same value, in any shape
        self.factors: dict[Node, frozenset[Node]] = {}
        self._seen: dict[object, Node] = {}

    def add(self, node: Node) -> None:
        if isinstance(node.op, Reshape | Transpose | Broadcast):
            self.first[node] = self.first[node.inputs[0]]
            self.factors[node] = self.factors[node.inputs[0]]
        else:
            key = (node.op, node.type, *(self.first[x] for x in node.inputs))
            self.first[node] = self._seen.setdefault(key, node)
            factors = [self.factors[x] for x in node.inputs] if _is_product(node) else [{self.first[node]}]
            self.factors[node] = frozenset().union(*factors)
        self.least[node] = self._least(node)

    def _least(self, node: Node) -> Least:
        """Return what is known of the node's least element, from its op and its operands."""
        operands = [self.least[x] for x in node.inputs]
        match node.op:
            case Constant() as constant:
                return _least_of(constant.evaluate().min(initial=1))
            case Abs() | Relu() | Sqrt() | Exp() | Sigmoid() | Softmax() | Softplus():
                return Least.ZERO  # the last four by underflow
            case Clip(low, high):
                return min(max(operands[0], _least_of(low)), _least_of(high))
            case Pow():
                return Least.ZERO if operands[0] or _is_even(node.inputs[1]) else Least.ANY
            case Add():
                return max(operands) if min(operands) else Least.ANY
            case Sub() if self._is_variance(*node.inputs):
                return Least.ZERO
            case Maximum():
                return max(operands)
            case Minimum() | Reduction() | MaxPool():
                return min(operands)
            case AvgPool():
                return min(operands[0], Least.ZERO)
            case Pad(value=value):
                return min(operands[0], _least_of(value))
        if _is_product(node) or isinstance(node.op, Div):
            a, b = node.inputs
            is_square = _is_product(node) and any(x in self.varying for x in self.factors[a] & self.factors[b])
            if is_square or (self._is_weight(a) and self._is_weight(b) and any(operands)):
                return Least.ZERO
        return min(operands[node.op.moves], default=Least.ANY)

    def _is_weight(self, node: Node) -> bool:
        """Say whether the node may scale a sum of squares, which needs it not to be negative.

        A mask or a count has no gradient, and is taken not to be negative.
        """
        return bool(self.least[node]) or (node not in self.varying and not isinstance(node.op, Constant))

    def _is_variance(self, a: Node, b: Node) -> bool:
        """Say whether `a - b` is `mean(x * x) - mean(x) * mean(x)`."""
        mean = self._squared(b)
        if mean is None or not isinstance(a.op, ReduceMean) or a.op != mean.op:
            return False
        return self._squared(a.inputs[0]) is self.first[mean.inputs[0]]

    def _squared(self, node: Node) -> Node | None:
        """Return the value that the node squares or raises to an even power, or None if it does neither."""
        match node:
            case Node(Mul(), (a, b)) if self.first[a] is self.first[b]:
                return self.first[a]
            case Node(Pow(), (a, exponent)) if _is_even(exponent):
                return self.first[a]
        return None


def _is_product(node: Node) -> bool:
    return isinstance(node.op, Mul | MatMul | Gemm) and len(node.inputs) == 2


def _is_even(node: Node) -> bool:
    return isinstance(node.op, Constant) and bool((node.op.evaluate() % 2 == 0).all())


def _least_of(number: float) -> Least:
    if number > 0:
        return Least.POSITIVE
    return Least.ZERO if number == 0 else Least.ANY
