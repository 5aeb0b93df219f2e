"""This module checks that the indices which a plan computes are in range.

Indices that NumPy can compute from the feeds are checked before the run. The others are checked after it.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from graphc.ir import Array, Graph, Input, Node, Op, Sizes, Variable, Weight, ancestors, static
from graphc.ops.indexing import CheckIndices, known_before_a_run, out_of_range
from graphc.runtime.cuda.arrays import holds_a_bad_index
from graphc.runtime.device import Slot
from graphc.support.errors import GraphcError, listing


class RefusedDataError(GraphcError):
    """A check or an opaque node has failed on a run's data. A graph with a `write_gate` has then written nothing."""


def early_checks(graph: Graph) -> list[Node]:
    """Return the checks that must pass before a run starts, since the graph's writes do not wait for them."""
    known = known_before_a_run(graph) if graph.checks else set()
    return [node for node in graph.checks.values() if node in known]


class IndexChecks:
    """Makes the index checks of one graph, before and after each run. A bad index raises `RefusedDataError`.

    `after_run` holds the checks that only a run can answer, by the name of the output that holds their indices.
    """

    def __init__(self, graph: Graph) -> None:
        early = early_checks(graph)
        self.after_run = {name: node for name, node in graph.checks.items() if node not in early}
        self._before_run = ancestors(early)
        self._ops: dict[Node, Op] = {}
        self._weights = {
            node: graph.weights[node.op.key].load() for node in self._before_run if isinstance(node.op, Weight)
        }

    def bind(self, sizes: Sizes) -> None:
        """Use these sizes in all checks from now on. This must be called before the first check."""
        nodes = (*self._before_run, *self.after_run.values())
        self._ops = {node: node.op.bind(sizes) if node.op.is_open else node.op for node in nodes}

    def check_feeds(self, feeds: Mapping[str, Array], variables: Mapping[str, Slot]) -> None:
        """Compute in NumPy the indices that follow from the feeds and the variables, and check them before the run."""
        if not self._before_run:
            return
        values = dict(self._weights)
        with np.errstate(all="ignore"):
            for node in self._before_run:
                op = self._ops[node]
                if isinstance(op, Input):
                    values[node] = np.asarray(feeds[op.key])
                elif isinstance(op, Variable):
                    values[node] = variables[op.key].read()
                elif node not in values:
                    values[node] = np.asarray(op.evaluate(*(values[x] for x in node.inputs)), node.type.dtype.numpy)
                    if isinstance(op, CheckIndices):
                        self.check(node, values[node])

    def check_slot(self, node: Node, slot: Slot) -> None:
        """Check the indices that a run has left in a slot. A GPU's indices come to the host only to word an error."""
        op = self._ops[node]
        assert isinstance(op, CheckIndices)
        is_on_host = isinstance(slot.view, np.ndarray)
        if is_on_host or holds_a_bad_index(slot.view, slot.block.device, *static([op.low, op.high])):
            self.check(node, slot.read())

    def check(self, node: Node, indices: Array) -> None:
        """Raise `RefusedDataError` if any of these indices is outside the range of the check `node`."""
        op = self._ops[node]
        assert isinstance(op, CheckIndices)
        if fault := out_of_range(indices, *static([op.low, op.high])):
            raise RefusedDataError(complaint_about(node, fault))


def complaint_about(check: Node, fault: str, with_file: bool = True) -> str:
    """Return the error message for a check that has failed. Without `with_file`, it names the layer but no file.

    `fault` is the text that describes the bad index, such as "7 at [0], out of the range 0 to 4".
    """
    assert isinstance(check.op, CheckIndices)
    inputs = [f"'{x.op.key}'" for x in ancestors([check]) if isinstance(x.op, Input)]
    source = f" computed from the input {listing(inputs)}" if inputs else ""
    place = str(check.origin) if with_file else check.origin.scope
    return check.op.complaint(source + (f" for {place}" if place else ""), fault)
