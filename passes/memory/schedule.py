"""Chooses the execution order: it honours every edge, and keeps few bytes alive."""

from __future__ import annotations

import dataclasses
import heapq
from collections import defaultdict
from collections.abc import Iterable

from graphc.ir import Assign, Graph, Leaf, Node, Result
from graphc.ir.graph import maker_of
from graphc.ir.target import Target
from graphc.ops.collectives import AllReduceStart
from graphc.passes.memory.rematerialize import cheap_order
from graphc.passes.memory.timeline import Timeline
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog
from graphc.plan.liveness import Liveness, is_used_once, readers_before_writes
from graphc.support.errors import require

LONGEST_SEARCH = 64  # nodes
Edges = dict[Node, list[Node]]


@register_pass()
def schedule(graph: Graph, log: PassLog, target: Target, recomputes: bool = False, keeps_order: bool = False) -> Graph:
    """Order the nodes so that they honour data, depend and write-after-read edges, and keep few bytes alive.

    Of four candidate orders, the first with the lowest peak wins. If the plan `recomputes`, the winner must also beat
    the given order in its peak after recomputation: a tight order can leave nothing to drop.

    With `keeps_order`, a node moves only as far as an edge makes it. The same holds for a step that sends gradients,
    since its given order computes while they travel. It is an error if no order honours all edges, which
    `insert-copies` prevents.
    """
    before = _predecessors(graph)
    memory = Liveness(graph)
    program = _list_schedule(graph.nodes, before, memory, eager=False)
    if keeps_order or graph.has(AllReduceStart):  # the given order computes while messages travel
        return dataclasses.replace(graph, nodes=tuple(program))
    deep = _depth_first(graph, program, before)
    orders = [program, _list_schedule(deep, before, memory, eager=False)]
    orders += [_list_schedule(order, before, memory, eager=True) for order in (graph.nodes, deep)]
    given, best = (dataclasses.replace(graph, nodes=tuple(order)) for order in (program, min(orders, key=memory.peak)))
    if recomputes and given.nodes != best.nodes:
        return min(given, best, key=lambda each: cheap_order(Timeline(each, target)).peak)
    return best


def _followers(before: Edges) -> Edges:
    followers: Edges = defaultdict(list)
    for node, earlier in before.items():
        for x in earlier:
            followers[x].append(node)
    return followers


def _predecessors(graph: Graph) -> Edges:
    """Return the nodes that must run before each node: its operands, and for a write the old version's readers.

    If only the write reads its new value, that value's kernel waits for those readers too, so that it can work in
    place. These edges are left out where they might make a cycle.
    """
    before = {node: list(dict.fromkeys(node.inputs)) for node in graph.nodes}
    readers = readers_before_writes(graph)
    for write, nodes in readers.items():
        before[write] = list(dict.fromkeys([*before[write], *nodes]))
    followers = _followers(before)
    # Computed after the old version's last reader, the new one can be computed in its place.
    for write, nodes in readers.items():
        old, new = write.inputs
        kernel = maker_of(new)[0]
        wanted = [x for x in (old, *nodes) if x is not kernel and x not in before[kernel]]
        is_only_written = is_used_once(graph, new) and not isinstance(new.op, Leaf)
        if wanted and is_only_written and not _may_reach(kernel, wanted, followers, write):
            before[kernel] += wanted
            for x in wanted:
                followers[x].append(kernel)
    return before


def _may_reach(start: Node, goals: list[Node], followers: Edges, later: Node) -> bool:
    """Say whether any goal may wait for `start`, by a search along `followers` that does not go through `later`.

    `later` is known to follow all goals. A search that finds over `LONGEST_SEARCH` nodes counts as yes.
    """
    found = [start]
    for node in found:
        found += [x for x in followers[node] if x is not later and x not in found]
        if node in goals or len(found) > LONGEST_SEARCH:
            return True
    return False


def _depth_first(graph: Graph, order: list[Node], before: Edges) -> list[Node]:
    """Return a depth-first order, which finishes the shallowest results first, and each node's deepest operand first.

    `before` lists the nodes that must run before each node, and `order` is any order that honours it. In the result, a
    parameter is updated as soon as its gradient exists, and cheap operands are made when wanted.
    """
    depth: dict[Node, int] = {}
    for node in order:
        depth[node] = 1 + max((depth[x] for x in before[node]), default=0)
    done: dict[Node, None] = dict.fromkeys(graph.inputs.values())
    stack = sorted([*graph.roots, *(n for n in order if isinstance(n.op, Assign))], key=depth.__getitem__)[::-1]
    while stack:
        waiting = [] if stack[-1] in done else [x for x in before[stack[-1]] if x not in done]
        if waiting:
            stack += sorted(waiting, key=lambda x: -depth[x])[::-1]
        else:
            done[stack.pop()] = None
    return list(done | dict.fromkeys(order))


def _list_schedule(preferred: Iterable[Node], before: Edges, memory: Liveness, eager: bool) -> list[Node]:
    """Return an order that follows `preferred` as far as the edges allow.

    `before` lists the nodes that must run before each node, and a cycle among them is an error. With `eager`, a node
    that frees as many bytes as it takes runs as soon as it is ready.
    """
    nodes = list(dict.fromkeys([*memory.inputs, *preferred]))
    rank = {node: index for index, node in enumerate(nodes)}
    waiting = {node: len(before[node]) for node in nodes}
    followers = _followers({node: before[node] for node in nodes})
    readers = memory.readers()
    ready = [(2, rank[node]) for node in nodes if not waiting[node]]
    order: dict[Node, None] = {}

    def offer(node: Node) -> None:
        urgent = eager and sum(memory.size[x] for x in memory.dying(node, readers)) >= memory.size[node]
        is_made = isinstance(node.op, Result)  # its bytes are in use already
        heapq.heappush(ready, (0 if is_made else 1 if urgent else 2, rank[node]))

    while ready:
        node = nodes[heapq.heappop(ready)[1]]
        if node in order:
            continue
        order[node] = None
        for follower in followers[node]:
            waiting[follower] -= 1
        candidates = list(followers[node])
        for source in memory.sources[node]:
            readers[source].discard(node)
            if len(readers[source]) == 1:
                candidates += readers[source]
        for candidate in candidates:
            if not waiting[candidate]:
                offer(candidate)
    require(len(order) == len(nodes), "a variable is read after its next write: run insert-copies before schedule")
    return list(order)
