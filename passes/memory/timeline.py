"""A scheduled graph as lists by step, and the graph that an order with repeats makes of it."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from graphc.ir import Assign, Copy, Depend, Graph, Leaf, Node
from graphc.passes.kernel_time import nanoseconds
from graphc.plan.hazards import storage_roots


class Order(NamedTuple):
    steps: list[int]  # with repeats
    peak: int
    extra: float  # the time of the repeats, as a share of the rest


class Timeline:
    """Views are left out: a read of one is a read of what it views."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        roots = storage_roots(graph)
        self.nodes = [node for node in graph.nodes if roots[node] is node or isinstance(node.op, Depend)]
        steps = {node: step for step, node in enumerate(self.nodes)}
        self.sources = [list({steps[roots[x]]: None for x in node.reads}) for node in self.nodes]
        stored = [node.is_constant or node in graph.versions or roots[node] is not node for node in self.nodes]
        self.size = [0 if kept else node.type.nbytes for node, kept in zip(self.nodes, stored, strict=True)]
        self.cost = [0 if isinstance(node.op, Leaf) else nanoseconds(node) for node in self.nodes]
        self.has_products = [node.op.products(node.type, *node.input_types) > 0 for node in self.nodes]
        self.repeatable = [not isinstance(node.op, Leaf) and not _has_effects(node) for node in self.nodes]
        self.expires = {steps[node.inputs[0]]: steps[node] for node in self.nodes if isinstance(node.op, Assign)}
        self.overwrites = [
            [
                steps[roots[x]]
                for i, x in enumerate(node.inputs)
                if i in node.op.in_place and roots[x].type.nbytes == size
            ]
            for node, size in zip(self.nodes, self.size, strict=True)
        ]
        self.uses: list[list[int]] = [[] for _ in self.nodes]
        for step, sources in enumerate(self.sources):
            for source in sources:
                self.uses[source].append(step)
        for node in graph.outputs.values():
            self.uses[steps[roots[node]]].append(len(self.nodes))
        for node in (*graph.outputs.values(), *(x for x in self.nodes if isinstance(x.op, Depend))):
            self.repeatable[steps[roots[node]]] = False

    def rebuilt(self, order: Order) -> Graph:
        """The graph in this order, in which each node reads the latest copy of its operands."""
        if len(order.steps) == len(self.nodes):
            return self.graph
        nodes: list[Node] = []
        latest: dict[Node, Node] = {}
        own = set(self.nodes)

        def copy(old: Node, inputs: tuple[Node, ...]) -> None:
            latest[old] = dataclasses.replace(old, inputs=inputs)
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


def _has_effects(node: Node) -> bool:
    return node.op.has_effects and not (isinstance(node.op, Copy) and node.inputs[0].is_constant)
