"""Which nodes must read a variable before it is written again. These edges are derived, never stored."""

from __future__ import annotations

from collections import defaultdict

from graphc.ir import Assign, Graph, Node


def storage_roots(graph: Graph) -> dict[Node, Node]:
    """For each node, the node whose bytes it may be a view of; itself if there is none."""
    roots: dict[Node, Node] = {}
    for node in graph.nodes:
        is_view = node.op.view(*node.input_types) is not None and not node.inputs[0].is_constant
        roots[node] = roots[node.inputs[0]] if is_view else node
    return roots


def readers_before_writes(graph: Graph) -> dict[Node, list[Node]]:
    """For each write, the other nodes that read the version it replaces, directly or through a view."""
    roots = storage_roots(graph)
    readers: defaultdict[Node, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for root in dict.fromkeys(roots[x] for x in node.reads):
            readers[root].append(node)
    writes = (node for node in graph.nodes if isinstance(node.op, Assign))
    return {write: [node for node in readers[write.inputs[0]] if node is not write] for write in writes}
