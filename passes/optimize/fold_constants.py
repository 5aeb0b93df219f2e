"""Computes at compile time the expressions whose operands are all constants."""

import hashlib
from collections.abc import Collection, Mapping

import numpy as np

from graphc.ir import Array, Graph, Lazy, Node, Value, Weight, ancestors
from graphc.ir.emitter import INLINE_ELEMENTS
from graphc.ir.interpreter import evaluate
from graphc.ir.lazy import recipe
from graphc.ir.piecewise import evaluate_in_pieces
from graphc.ops.shapes import Reshape
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite

FREE_BYTES = 64 << 10  # a result up to this size is folded, whatever it comes from
GROWTH = 2  # a larger one may take this many times the bytes of the constants it comes from, which allows for padding


@register_pass(optional=True)
def fold_constants(graph: Graph, log: PassLog) -> Graph:
    """Replace expressions over constants with their values, computed in float64 and rounded once.

    A result over `FREE_BYTES` is folded only if it takes at most `GROWTH` times the bytes of its sources, and no stored
    weight is widened or dequantized. A float result of a float weight stays a weight, however small. A large result is
    only a recipe until its data is wanted, so one tensor at a time is in memory.
    """
    graph = graph.pruned()
    known = Rewriter(graph)
    sources: dict[Node, frozenset[Node]] = {}
    for node in graph.nodes:
        known.note(node)
        if node.is_constant:
            sources[node] = frozenset([node])
        elif node in known.constants and all(x in sources for x in node.inputs):
            leaves = frozenset[Node]().union(*(sources[x] for x in node.inputs))
            if node.op.decompresses or _widens_weights(node, leaves):
                log.declined.append(f"{node.describe()}: {node.type} would widen a stored weight")
            elif node.type.nbytes <= max(FREE_BYTES, GROWTH * sum(leaf.type.nbytes for leaf in leaves)):
                sources[node] = leaves
            else:
                log.declined.append(f"{node.describe()}: {node.type} is too large to store")
    wanted = {x for node in graph.nodes if node not in sources for x in node.inputs}.union(graph.roots)

    def rule(r: Rewriter, rebuilt: Node) -> Value | None:
        node = r.original  # its operands are not yet rounded
        if node.is_constant or node not in sources or node not in wanted:
            return None
        is_large_view = isinstance(node.op, Reshape) and node.type.nbytes > FREE_BYTES and node.inputs[0].is_constant
        if is_large_view and node.inputs[0] in wanted:  # its data would be stored twice
            return None
        weights = _weights_under(node, graph.weights)
        data = _folded(node, weights)
        # What comes from a float weight stays a weight, so that a portable file can say which parameter it stands for.
        is_literal = not node.type.dtype.is_float or not any(weight.type.dtype.is_float for weight in weights.values())
        if is_literal and node.type.size <= INLINE_ELEMENTS:
            return r.constant(data.load(), node.type.dtype)
        return r.weight(key_of(node), data)

    return rewrite(graph, rule)


def value_of(node: Node, weights: Mapping[str, Lazy]) -> Lazy:
    """Return the value of an expression over constants, which is computed when it is wanted."""
    return weights[node.op.key] if isinstance(node.op, Weight) else _folded(node, _weights_under(node, weights))


def _weights_under(node: Node, weights: Mapping[str, Lazy]) -> dict[str, Lazy]:
    return {x.op.key: weights[x.op.key] for x in ancestors([node]) if isinstance(x.op, Weight)}


def _widens_weights(node: Node, leaves: Collection[Node]) -> bool:
    """Say whether the node has wider elements and more bytes than the largest weight that it is computed from.

    Such a node is not folded, so that weights which were stored in a narrow type stay so.
    """
    weights = [leaf.type for leaf in leaves if isinstance(leaf.op, Weight)]
    if not weights:
        return False
    largest = max(weights, key=lambda type: (type.nbytes, type.dtype.numpy.itemsize))
    return node.type.dtype.numpy.itemsize > largest.dtype.numpy.itemsize and node.type.nbytes > largest.nbytes


@recipe
def _folded(node: Node, weights: Mapping[str, Lazy]) -> Lazy:
    def rounded(value: Array) -> Array:
        with np.errstate(over="ignore"):
            return value.astype(node.type.dtype.numpy, order="C")

    exact = Lazy(
        node.type,
        lambda: evaluate([node], weights, round_steps=True)[0],
        lambda rows: evaluate_in_pieces(node, weights, rows),
    )
    return exact.map(rounded, node.type)


def key_of(node: Node) -> str:
    """Return the weight key of a constant expression, which is the same in every plan so that they share its data."""
    numbers = {x: number for number, x in enumerate(ancestors([node]))}
    digest = hashlib.sha256(repr([(x.op, [numbers[y] for y in x.inputs]) for x in numbers]).encode())
    stem = next((x.op.key.partition("@")[0] for x in numbers if isinstance(x.op, Weight)), "constant")
    return f"{stem}@{digest.hexdigest()[:12]}"
