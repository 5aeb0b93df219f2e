"""Works out how much each batch's loss weighs in an epoch's, so that the epoch's is that of one large batch."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from cachetools import LRUCache

from graphc.driver.compiling.compiler import Compiler
from graphc.driver.compiling.train import Train, shape_labels
from graphc.driver.feeds import sizes_of
from graphc.frontend.library.losses import LOSS
from graphc.ir import Array, Graph, Input, Node, SeveralResults, Variable, Weight, ancestors, static
from graphc.ir.dims import bind_dim
from graphc.passes.train.divisors import Divisor, batch_rows, divisor_like, divisor_of

KEPT_SHAPES = 256


@dataclass(frozen=True)
class _Formula:
    """Computes a loss's divisor at one size of the inputs: `count`, times the values of `factors`."""

    count: int
    factors: tuple[Node, ...] = ()
    nodes: tuple[Node, ...] = ()  # all that the factors need, in order
    constants: Mapping[Node, Array] = field(default_factory=dict)  # of nodes with no operands; for inputs, defaults

    def value(self, batch: Mapping[str, Array]) -> float:
        values = dict(self.constants)
        for node in self.nodes:
            op = node.op
            if isinstance(op, Input) and op.key in batch:
                values[node] = np.asarray(batch[op.key], node.type.dtype.numpy).reshape(static(node.type.shape))
            elif node not in values:
                values[node] = np.asarray(op.evaluate(*(values[x] for x in node.inputs)), node.type.dtype.numpy)
        return self.count * math.prod(float(values[x].item()) for x in self.factors)


class LossWeights:
    """Computes the divisor of one compiler's loss for each batch. It does so in NumPy, so that a step costs no more."""

    def __init__(self, train: Train, compiler: Compiler) -> None:
        self._train, self.compiler = train, compiler
        first = compiler.traces.first
        self._is_sum = divisor_of(first.outputs[LOSS], first.inputs.values()) is None
        self._formulas: LRUCache[object, _Formula | None] = LRUCache(KEPT_SHAPES)

    def of(self, batch: Mapping[str, Array]) -> float | None:
        """Return the divisor of this batch's loss, or None if the loss is a sum."""
        shapes = tuple((name, x.shape) for name, x in batch.items() if name in self.compiler.inputs)
        if shapes not in self._formulas:
            feeds = shape_labels(self._train, self.compiler, dict(batch))
            sizes = self.compiler.first_sizes | sizes_of(feeds, self.compiler.inputs)
            self._formulas[shapes] = _formula(self.compiler.source_graph(sizes), sizes, self._is_sum)
        formula = self._formulas[shapes]
        with np.errstate(all="ignore"):
            return formula.value(batch) if formula else None


def _formula(graph: Graph, sizes: Mapping[str, int], is_sum: bool) -> _Formula | None:
    """Return the formula of the loss's divisor at these sizes, or None if the loss is a sum.

    The number of rows stands in for a divisor that needs the model's parameters, its random numbers or an opaque node.
    """
    loss, inputs = graph.outputs[LOSS], list(graph.inputs.values())
    divisor, rows = divisor_like(is_sum, loss, inputs), _Formula(int(bind_dim(batch_rows(inputs), sizes)))
    if divisor is None and loss.type.rank:  # a loss for each element is shown as their mean
        divisor = Divisor(loss.type.size)
    if divisor is None:
        return None
    bound: dict[Node, Node] = {}
    constants = {}
    for node in ancestors(divisor.factors):
        op = node.op
        if isinstance(op, SeveralResults) or (isinstance(op, Variable) and (op.trainable or op.key in graph.updates)):
            return rows
        bound[node] = Node(op.bind(sizes), tuple(bound[x] for x in node.inputs), node.type.bind(sizes))
        if isinstance(op, Input | Variable | Weight) and op.key in graph.weights:
            constants[bound[node]] = graph.weights[op.key].load()
        elif not node.inputs and not isinstance(op, Input):
            constants[bound[node]] = np.asarray(bound[node].op.evaluate(), node.type.dtype.numpy)
    count = bind_dim(divisor.count, sizes)
    if not isinstance(count, int):  # only the run tells a size
        return rows
    return _Formula(count, tuple(bound[x] for x in divisor.factors), tuple(bound.values()), constants)
