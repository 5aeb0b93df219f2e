"""Describes a scheduled graph by lists with an entry for each step, and rebuilds it for an order that repeats steps."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from graphc.ir import Assign, Copy, Depend, Graph, Leaf, Node, Result, SeveralResults
from graphc.ir.target import Target
from graphc.ops.fused import Fused
from graphc.plan.liveness import Liveness


class Order(NamedTuple):
    """An order lists a timeline's steps as they are to run, with the peak of live bytes that results."""

    steps: list[int]  # with repeats
    peak: int
    extra: float  # the time of the repeats, as a share of the rest


class Timeline:
    """A timeline holds a scheduled graph's liveness and costs, in lists indexed by step. Views have no step."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self.graph, self.costs = graph, target.costs
        self.liveness = liveness = Liveness(graph)
        roots = liveness.roots
        self.nodes = [node for node in graph.nodes if roots[node] is node or isinstance(node.op, Depend)]
        steps = {node: step for step, node in enumerate(self.nodes)}
        self.size = [liveness.size[node] for node in self.nodes]
        self.sources = [[steps[x] for x in liveness.sources[node]] for node in self.nodes]
        self.overwrites = [[steps[x] for x in liveness.overwrites[node]] for node in self.nodes]
        sized = [graph.at_bounds[node] for node in self.nodes]
        self.cost = [0 if isinstance(node.op, Leaf) else target.nanoseconds(node) for node in sized]
        self.has_products = [node.op.products(node.type, *node.input_types) > 0 for node in sized]
        self.repeatable = [_is_repeatable(node) for node in self.nodes]
        self.expires = {steps[node.inputs[0]]: steps[node] for node in self.nodes if isinstance(node.op, Assign)}
        self.uses: list[list[int]] = [[] for _ in self.nodes]
        for step, sources in enumerate(self.sources):
            for source in sources:
                self.uses[source].append(step)
        for node in graph.outputs.values():
            self.uses[steps[roots[node]]].append(len(self.nodes))
        for node in (*graph.outputs.values(), *(x for x in self.nodes if isinstance(x.op, Depend))):
            self.repeatable[steps[roots[node]]] = False

    def rebuilt(self, order: Order) -> Graph:
        """Return the graph in this order, in which each node reads the latest copy of its operands.

        An order with no repeats gives the timeline's own graph.
        """
        if len(order.steps) == len(self.nodes):
            return self.graph
        nodes: list[Node] = []
        latest: dict[Node, Node] = {}
        own = set(self.nodes)

        def copy(old: Node, inputs: tuple[Node, ...]) -> None:
            op = old.op.first_result_alone() if old in latest and isinstance(old.op, Fused) else old.op
            latest[old] = dataclasses.replace(old, op=op, inputs=inputs)
            nodes.append(latest[old])

        def current(old: Node) -> Node:
            views = []
            while old not in own:
                views.append(old)
                old = old.inputs[0]
            for view in reversed(views):
                if view not in latest or latest[view].inputs[0] is not latest[old]:
                    copy(view, (latest[old],))
                old = view
            return latest[old]

        for old in (self.nodes[step] for step in order.steps):
            copy(old, tuple(map(current, old.inputs)))
        roots = {node: current(node) for node in self.graph.roots}
        return self.graph.mapped(nodes, roots).pruned()


def _is_repeatable(node: Node) -> bool:
    """Say whether the node may run again to rebuild its value."""
    if isinstance(node.op, Leaf | Result) or (isinstance(node.op, SeveralResults) and not isinstance(node.op, Fused)):
        return False
    return not node.op.has_effects or (isinstance(node.op, Copy) and node.inputs[0].is_constant)
