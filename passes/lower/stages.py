"""Cuts a graph into stages at the opaque nodes whose results no plan can hold, as when only a run tells their sizes.

Each stage is planned when a run reaches it.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from typing import NamedTuple

from graphc.ir import Assign, Depend, Graph, Input, Node, Value, ancestors
from graphc.ir.graph import maker_of
from graphc.ir.keys import RESERVED
from graphc.ir.types import ForeignType
from graphc.ops.opaque import Opaque
from graphc.passes.lower.islands import level_from, merge
from graphc.passes.rewrite import Rewriter, rewrite
from graphc.support.errors import GraphcError, listing


class Stage(NamedTuple):
    """A stage is a graph that can be planned, and the island that runs after it. Stages pass values by name."""

    graph: Graph
    island: Node | None  # its operands are constants, and inputs whose keys are such names
    results: list[str]  # the names of the island's results


class Staged(NamedTuple):
    """This holds a graph's stages, in the order in which they run."""

    graph: Graph  # the whole
    stages: list[Stage]  # only the last one writes variables, and it has no island
    outputs: dict[str, str]  # the name of each output's value


def _ends_a_stage(node: Node) -> bool:
    maker = maker_of(node)[0]
    return isinstance(maker.op, Opaque) and not maker.op.has_known_sizes(*maker.input_types)


def needs_stages(graph: Graph) -> bool:
    """Say whether no single plan can hold the graph, since only a run tells a size, or a value is not a tensor."""
    return any(isinstance(node.type, ForeignType) or _ends_a_stage(node) for node in graph.nodes)


def require_one_stage(graph: Graph) -> None:
    """Raise an error that names the opaque nodes at fault if the graph needs several stages."""
    if needs_stages(graph):
        causes = [f"{x.op.label} at {x.origin}" for x in graph.nodes if isinstance(x.op, Opaque) and _ends_a_stage(x)]
        raise GraphcError(
            f"no one plan can hold this model: only a run tells the sizes of {listing(causes or ['its inputs'], 3)}",
            notes=["it runs on one rank, and a portable file can hold it"],
        )


def cut_into_stages(graph: Graph) -> Staged:
    return _Cutter(_without_order(graph)).staged()


def _without_order(graph: Graph) -> Graph:
    """Return the graph with no depend edges, and with one write at its end for each variable that it writes.

    Writes move to the last stage, so nothing may wait for a write or read its result.
    """

    def rule(r: Rewriter, node: Node) -> Value | None:
        if isinstance(node.op, Depend):
            return r.value(node.inputs[0])
        return r.value(node.inputs[1]) if isinstance(node.op, Assign) else None

    names = {key: f"{RESERVED}next.{key}" for key in graph.updates}
    roots = {**graph.outputs, **{names[key]: node for key, node in graph.updates.items()}}
    roots |= {f"{RESERVED}first.{key}": graph.variables[key] for key in graph.updates}
    flat = rewrite(dataclasses.replace(graph, outputs=roots, updates={}), rule)
    updates = {}
    for key, name in names.items():
        new = flat.outputs[name]
        updates[key] = Node(Assign(), (flat.variables[key], new), new.type, graph.updates[key].origin)
    outputs = {name: flat.outputs[name] for name in graph.outputs}
    return dataclasses.replace(flat, nodes=(*flat.nodes, *updates.values()), outputs=outputs, updates=updates)


class _Cutter:
    """The cutter gives each node the earliest level that it can have, and builds a graph or an island for each level.

    Stage s has the level 2s, and its island 2s + 1.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.order = {node: index for index, node in enumerate(graph.nodes)}
        self.levels: dict[Node, int] = {}
        self.floating: set[Node] = set()  # these follow from weights and sizes, so each stage computes its own
        for node in graph.nodes:
            level = max((self.levels[x] for x in graph.needs(node)), default=0)
            self.levels[node] = level_from(level, odd=_ends_a_stage(node))
            is_pure = not node.op.has_effects or (isinstance(node.op, Opaque) and node.op.quantized)
            needs_data = isinstance(node.op, Input) or not self.floating.issuperset(node.inputs)
            if is_pure and not needs_data and not _ends_a_stage(node):
                self.floating.add(node)
        self.last = max(level_from(level, odd=False) for level in self.levels.values())
        self.levels |= dict.fromkeys(graph.updates.values(), self.last)
        self.wanted: defaultdict[int, dict[Node, None]] = defaultdict(dict)  # what each level must hand on

    def name(self, node: Node) -> str:
        """Return the name under which the node's value passes between stages."""
        if isinstance(node.op, Input):
            return node.op.key
        return f"{RESERVED}{node.origin.scope or node.op.name}#{self.order[node]}"

    def want(self, node: Node, level: int) -> None:
        """Have the level that computes the node hand its value on. An input needs no handing on.

        A node that follows from weights and sizes alone is computed and handed on by `level` itself.
        """
        if not isinstance(node.op, Input):
            self.wanted[level if node in self.floating else self.levels[node]][node] = None

    def staged(self) -> Staged:
        for node in self.graph.outputs.values():
            self.want(node, self.last)
        for finder in self.graph.finders.values():  # a later stage may need nothing but a size
            self.want(finder, self.last)
        stages = []
        for level in range(self.last, -1, -2):
            island, results = self._island(level + 1) if level < self.last else (None, [])
            stages.append(Stage(self._planned(level), island, results))
        return Staged(self.graph, stages[::-1], {name: self.name(node) for name, node in self.graph.outputs.items()})

    def _stand_in(self, node: Node) -> Node:
        """Return the input by which a later stage or an island reads the node's value."""
        return Node(
            node.op if isinstance(node.op, Input) else Input(node.type, self.name(node)), (), node.type, node.origin
        )

    def _island(self, level: int) -> tuple[Node, list[str]]:
        """Return the node of the island at this odd level, and the names of its results.

        It also has the earlier levels hand on the island's operands, so levels must be built from the last to the
        first.
        """
        members = [node for node in self.graph.nodes if self.levels[node] == level]
        op, operands, results = merge(members, self.wanted[level])
        for x in operands:
            if not x.is_constant:
                self.want(x, level - 1)
        inputs = tuple(x if x.is_constant else self._stand_in(x) for x in operands)
        return Node(op, inputs, op.types[0], members[0].origin), list(map(self.name, results))

    def _planned(self, level: int) -> Graph:
        """Return the graph of the stage at this even level, whose outputs are the values that later levels want.

        It also has the earlier levels hand on what this stage reads, so levels must be built from the last to the
        first.
        """

        def is_computed(node: Node) -> bool:
            return node in self.floating or (self.levels[node] == level and not isinstance(node.op, Input))

        updates = self.graph.updates if level == self.last else {}
        needed = ancestors([*self.wanted[level], *updates.values()], lambda x: x.inputs if is_computed(x) else ())
        new: dict[Node, Node] = {}
        for node in sorted(needed, key=self.order.__getitem__):
            if is_computed(node):
                new[node] = node.with_inputs(new[x] for x in node.inputs)
            else:
                new[node] = self._stand_in(node)
                self.want(node, level)
        names = tuple(dict.fromkeys(name for node in new.values() for name in node.dim_names))
        return dataclasses.replace(
            self.graph,
            nodes=tuple(new.values()),
            outputs={self.name(node): new[node] for node in self.wanted[level]},
            updates={key: new[node] for key, node in updates.items()},
            guards=tuple(guard for guard in self.graph.guards if set(names).issuperset(guard.names)),
            given_dims=names,
        ).pruned()
