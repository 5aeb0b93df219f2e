"""Evaluates graphs in NumPy. The tests use this as their oracle, and constant folding as its arithmetic."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from graphc.ir.graph import Graph, Node, ancestors
from graphc.ir.lazy import Lazy
from graphc.ir.op import SeveralResults
from graphc.ir.structure import Input, Result, Variable, Weight
from graphc.ir.types import Array, size_sources
from graphc.support.errors import GraphcError


def evaluate(
    roots: Collection[Node],
    weights: Mapping[str, Lazy],
    given: Mapping[str, Array] | None = None,
    precision: type[np.floating[Any]] = np.float64,
    round_steps: bool = False,
    observe: Callable[[Node, Array], None] = lambda node, value: None,
) -> list[Array]:
    """Compute the nodes `roots` in NumPy and return their values, with all floats held in `precision`.

    Inputs, variables and weights are taken by key from `given`, or else from `weights`. `observe` is called with each
    node and its value. With `round_steps`, floats are rounded to their own type around a comparison, floor or cast, so
    that extra precision cannot move the result across a step. Open sizes in the ops must be bound first.
    """
    given = given or {}
    nodes = ancestors(roots)
    uses = Counter([*(x for node in nodes for x in node.inputs), *roots])
    values: dict[Node, Array] = {}
    all_results: dict[Node, Sequence[Array]] = {}
    with np.errstate(all="ignore"):
        for node in nodes:
            op = node.op
            if isinstance(op, Input | Variable | Weight):
                result = given[op.key] if op.key in given else weights[op.key].load()
            elif isinstance(op, Result):
                result = all_results[node.inputs[0]][op.index]
            elif isinstance(op, SeveralResults):
                all_results[node] = op.evaluate_all(*(values[x] for x in node.inputs))
                result = all_results[node][0]
            else:
                operands: Iterable[Array] = [values[x] for x in node.inputs]
                if round_steps and op.stepwise:
                    operands = [_rounded(values[x], x, precision) for x in node.inputs]
                try:
                    result = op.evaluate(*operands)
                except IndexError as error:
                    raise GraphcError(f"{op.name}: {error}", node.origin.location) from None
            values[node] = np.asarray(result, precision if node.type.dtype.is_float else node.type.dtype.numpy)
            if round_steps and op.stepwise:
                values[node] = _rounded(values[node], node, precision)
            observe(node, values[node])
            for x in node.inputs:
                uses[x] -= 1
                if not uses[x]:
                    del values[x]
                    all_results.pop(x, None)
    return [values[node] for node in roots]


def _rounded(array: Array, node: Node, precision: type[np.floating[Any]]) -> Array:
    return array.astype(node.type.dtype.numpy).astype(precision) if node.type.dtype.is_float else array


def interpret(
    graph: Graph, given: Mapping[str, Array], precision: type[np.floating[Any]] = np.float64, round_steps: bool = False
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Run the graph once in NumPy. Return its outputs by name, and the new values of its written variables by key.

    `given` holds the feeds, and the values of any variables that should not start from their initial data. All floats
    are held in `precision`. With `round_steps`, they are rounded to their own type around a comparison, floor or cast.
    """
    sources = size_sources({key: node.type for key, node in graph.inputs.items()})
    if sources:
        graph = graph.bind(
            {name: given[key].shape[axis] // multiple for name, (key, axis, multiple) in sources.items()}
        )
    values = evaluate(graph.roots, graph.weights, given, precision, round_steps)
    split = len(graph.outputs)
    return dict(zip(graph.outputs, values[:split], strict=True)), dict(zip(graph.updates, values[split:], strict=True))
