"""Adds the copies without which no order of the nodes gives the program's meaning."""

from __future__ import annotations

import dataclasses
from collections import defaultdict

from graphc.ir import Assign, Copy, Graph, Node
from graphc.ir.graph import make_node
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog
from graphc.plan.liveness import readers_before_writes, storage_roots


@register_pass()
def insert_copies(graph: Graph, log: PassLog) -> Graph:
    """Copy each version of a variable that is still wanted after its next write, and each constant output.

    The write must wait for the old version's readers, so without the copy the edges would form a cycle.
    """
    graph = graph.pruned()
    copied = _overwritten_too_soon(graph)
    if copied:
        log.applied["variable read after its write"] += len(copied)
    nodes: list[Node] = []
    versions: dict[Node, Node] = {}  # what a write replaces
    values: dict[Node, Node] = {}  # what everything else reads
    for old in graph.nodes:
        inputs = [values[x] for x in old.inputs]
        if isinstance(old.op, Assign):
            inputs[0] = versions[old.inputs[0]]
        nodes.append(old.with_inputs(inputs))
        versions[old] = nodes[-1]
        if old in copied:
            nodes.append(make_node(Copy(), nodes[-1:], old.origin))
        values[old] = nodes[-1]
    outputs = {name: values[node] for name, node in graph.outputs.items()}
    for name, node in outputs.items():
        if node.is_constant:  # a constant has no address to read the output from
            outputs[name] = make_node(Copy(), [node], node.origin)
            nodes.append(outputs[name])
    return dataclasses.replace(graph.mapped(nodes, versions), outputs=outputs)


def _overwritten_too_soon(graph: Graph) -> set[Node]:
    """Return the versions of variables that need a copy, since they are outputs or are read after their next write.

    It simulates a run in which every write waits for its readers, and copies a version only when that run is stuck.
    """
    roots, readers = storage_roots(graph), readers_before_writes(graph)
    returned = {roots[node] for node in graph.outputs.values()}
    copied = {write.inputs[0] for write in readers if write.inputs[0] in returned}
    waits = {node: set(node.inputs) for node in graph.nodes}
    for write, before in readers.items():
        if write.inputs[0] not in copied:
            waits[write].update(before)
    followers: defaultdict[Node, list[Node]] = defaultdict(list)
    for node, needed in waits.items():
        for x in needed:
            followers[x].append(node)

    done: set[Node] = set()
    for first in graph.nodes:
        if first in done:
            continue
        ready = [node for node in waits if not waits[node]] if not done else []
        if not ready:
            # All before it in program order have run, so this is a write and only readers hold it up.
            copied.add(first.inputs[0])
            ready = [first]
        while ready:
            node = ready.pop()
            done.add(node)
            for follower in followers[node]:
                waits[follower].discard(node)
                if not waits[follower] and follower not in done:
                    ready.append(follower)
    return copied
