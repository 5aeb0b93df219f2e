"""Finds the op at which a NaN or an infinity began, by running a step again in NumPy."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from graphc.ir import Array, Constant, Graph, Input, Node, Variable, Weight, f64
from graphc.ir.interpreter import evaluate


class Cause(NamedTuple):
    """Names the node at which a NaN or an infinity began."""

    node: Node
    has_nan: bool

    def __str__(self) -> str:
        op, what = self.node.op, "a NaN" if self.has_nan else "an infinity"
        if isinstance(op, Input | Variable | Weight):
            return f"{'the input ' if isinstance(op, Input) else ''}'{op.key}' holds {what}"
        return f"{self.node.describe()} was the first to give {what}"


def first_non_finite(graph: Graph, root: Node, given: Mapping[str, Array]) -> Cause | None:
    """Evaluate `root` in NumPy, and return the cause of its NaN or infinity, or None if it is finite.

    Only a value that reaches `root` counts. An infinity in a constant or a mask is taken as meant, until it makes a
    NaN. `given` has the values of the inputs and the variables, by key.
    """
    causes: dict[Node, Cause] = {}
    meant: set[Node] = set()

    def observe(node: Node, value: Array) -> None:
        with np.errstate(over="ignore"):
            stored = value.astype(node.type.dtype.numpy).astype(value.dtype)
        if not node.type.dtype.is_float or np.isfinite(stored).all():
            return
        has_nan, earlier = bool(np.isnan(stored).any()), [causes[x] for x in node.inputs if x in causes]
        is_mask = isinstance(node.op, Input | Variable) and not np.isposinf(stored).any()
        if earlier:
            causes[node] = earlier[0]
        elif not has_nan and (isinstance(node.op, Constant | Weight) or is_mask or not meant.isdisjoint(node.inputs)):
            meant.add(node)
        else:
            causes[node] = Cause(node, has_nan)

    precision = np.float64 if root.type.dtype is f64 else np.float32
    evaluate([root], graph.weights, given, precision, observe=observe)
    return Cause(root, has_nan=False) if root in meant else causes.get(root)
