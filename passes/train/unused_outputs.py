"""Keeps the outputs that a caller gave no gradient for out of the other outputs' gradients.

One plan serves whichever outputs the caller's loss uses, and the rest get zeros. That alone would not do: on the way
back, zero times an infinity is NaN. So a gradient is masked where it joins one that other outputs contribute to.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from graphc.ir import Graph, Node, Result, Value
from graphc.ops.elementwise import Where
from graphc.ops.gradient_marks import StopGradient


class UnusedOutputs:
    """This `mask` for `autodiff` zeroes each gradient that comes only from outputs which the caller did not use.

    `outputs` are nodes of `graph`, and `used` is a vector that holds 1 or 0 for each of them.
    """

    def __init__(self, graph: Graph, outputs: Sequence[Node], used: Node) -> None:
        self._used = used
        self._conditions: dict[frozenset[int], Value] = {}
        self._reached: defaultdict[Node, frozenset[int]] = defaultdict(frozenset)  # the outputs that follow from each
        for index, y in enumerate(outputs):
            self._reached[y] |= {index}
        for node in reversed(graph.nodes):
            for x in () if isinstance(node.op, StopGradient) else node.inputs:
                if x.type.dtype.is_float or len(x.types) > 1:
                    self._reached[x] |= self._reached[node]
        # A slice or a reshape keeps zeros, so the mask goes after it. The gradients of slices can then still be joined.
        for node in graph.nodes:
            moved = node.inputs if isinstance(node.op, Result) else node.inputs[node.op.moves]
            if len(moved) == 1 and not isinstance(node.op, StopGradient):
                self._reached[node] = self._reached[moved[0]]

    def __call__(self, node: Node, operand: Node, dx: Value) -> Value:
        reached = self._reached.get(node)
        if not reached or reached == self._reached[operand]:
            return dx
        if reached not in self._conditions:
            used = Value(dx.emitter, self._used)
            chosen = dx.emitter.constant([index in reached for index in range(int(used.type.size))], used.dtype)
            self._conditions[reached] = (used * chosen).sum() > 0
        return Where()(self._conditions[reached], dx, 0)
