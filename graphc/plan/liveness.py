"""Finds which values share bytes, and which bytes are live. The scheduler, rematerializer and planner all use it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TypeVar

from graphc.ir import Assign, Graph, Input, Node, Result
from graphc.ir.graph import maker_of

Storage = TypeVar("Storage")


def storage_roots(graph: Graph) -> dict[Node, Node]:
    """Map each node to the node whose bytes it may be a view of, through any chain of views, or else to itself."""
    roots: dict[Node, Node] = {}
    for node in graph.nodes:
        is_view = node.op.view(*node.input_types) is not None and not node.inputs[0].is_constant
        roots[node] = roots[node.inputs[0]] if is_view else node
    return roots


def readers_before_writes(graph: Graph) -> dict[Node, list[Node]]:
    """Map each write of a variable to the other nodes that read the version it replaces, directly or through a view."""
    roots = storage_roots(graph)
    readers: defaultdict[Node, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for root in dict.fromkeys(roots[x] for x in node.reads):
            readers[root].append(node)
    writes = (node for node in graph.nodes if isinstance(node.op, Assign))
    return {write: [node for node in readers[write.inputs[0]] if node is not write] for write in writes}


def is_used_once(graph: Graph, node: Node) -> bool:
    """Say whether the node's value has exactly one use, as an operand, an output or an update.

    Its `result` nodes do not count, as they are other values.
    """
    return graph.use_counts[node] - len(graph.further_results.get(node, ())) == 1


def overwritable(node: Node) -> list[Node]:
    """Return the operands that the kernel which computes this value may overwrite with it, at every size."""
    kernel, result = maker_of(node)
    operands = (kernel.inputs[index] for index in kernel.op.overwrites(result) if index < len(kernel.inputs))
    return [x for x in operands if x.type.dtype is node.type.dtype and x.type.size == node.type.size]


def lifetimes(graph: Graph, storage: Mapping[Node, Storage]) -> dict[Storage, tuple[int, int]]:
    """Return the first and the last step that uses each storage, given the storage of each node that has any.

    A step is a node's position in the graph. Feeds are live from step 0, and outputs until after the last node.
    """
    first: dict[Storage, int] = {}
    last: dict[Storage, int] = {}
    for step, node in enumerate(graph.nodes):
        for used in (storage[x] for x in (node, *node.reads) if x in storage):
            first.setdefault(used, 0 if isinstance(node.op, Input) else step)
            last[used] = step
        for result in graph.further_results.get(node, ()):  # one kernel writes them all
            if result in storage:
                first.setdefault(storage[result], step)
    last |= {storage[node]: len(graph.nodes) for node in graph.outputs.values() if node in storage}
    return {used: (first[used], last[used]) for used in first}


class Liveness:
    """Records the bytes that each node takes from the arena and the storage that it reads, for any order of the nodes.

    Storage is named by the node that fills it: a read of a view is a read of what it views.
    """

    def __init__(self, graph: Graph) -> None:
        self.roots = roots = storage_roots(graph)
        self.inputs = list(graph.inputs.values())
        self.returned = {roots[node] for node in graph.outputs.values()}
        self.size: dict[Node, int] = {}
        self.sources: dict[Node, list[Node]] = {}
        self.overwrites: dict[Node, list[Node]] = {}  # the storage that can take the result, if the node reads it last
        for node in graph.nodes:
            in_arena = roots[node] is node and not node.is_constant and node not in graph.versions
            self.size[node] = graph.nbytes(node) if in_arena else 0
            self.sources[node] = list(dict.fromkeys(roots[x] for x in node.reads))
            # By the step of a `result` node, the operands of its kernel have died already.
            operands = [] if isinstance(node.op, Result) else overwritable(node)
            self.overwrites[node] = [roots[x] for x in operands if self.size[roots[x]] == self.size[node] > 0]

    def readers(self) -> defaultdict[Node, set[Node]]:
        """Return a new map from each storage in the arena to the nodes that read it.

        A caller that walks through an order of the nodes removes each node from these sets as it runs.
        """
        readers: defaultdict[Node, set[Node]] = defaultdict(set)
        for node, sources in self.sources.items():
            for source in sources:
                if self.size[source]:
                    readers[source].add(node)
        return readers

    def dying(self, node: Node, readers: Mapping[Node, set[Node]]) -> list[Node]:
        """Return the storage that `node` is the last to read, given the `readers` yet to run. Outputs never die.

        `readers` maps each storage to those nodes, and must still hold `node` itself.
        """
        return [x for x in self.sources[node] if len(readers[x]) == 1 and x not in self.returned]

    def peak(self, order: Iterable[Node]) -> int:
        """Return the most bytes of the arena that are live at once, if the nodes run in this order."""
        readers = self.readers()
        peak = live = sum(self.size[node] for node in self.inputs)
        for node in order:
            dying = self.dying(node, readers)
            size = 0 if isinstance(node.op, Input) else self.size[node]
            in_place = any(x in dying for x in self.overwrites[node])
            peak = max(peak, live if in_place else live + size)
            live += size - sum(self.size[x] for x in dying)
            if not readers[node] and node not in self.returned:
                live -= self.size[node]
            for source in self.sources[node]:
                readers[source].discard(node)
        return peak
