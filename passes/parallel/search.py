"""Finds the cheapest strategies. It eliminates one node at a time, which is exact unless a table grows too large."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterable, Mapping

import numpy as np

from graphc.ir import Array, Graph, Node, Split
from graphc.passes.parallel.costs import StrategyCosts
from graphc.passes.parallel.shardings import Sharding
from graphc.passes.parallel.strategies import (
    Batch,
    Strategies,
    Strategy,
    arrange,
    batch_splits,
    divides,
    producing,
    propagate,
    read_operands,
    splits_of,
)

LARGEST_TABLE = 1 << 22
CostTable = tuple[tuple[int, ...], Array]  # costs, with one axis for each of these variables


def _is_spatial(node: Node, split: Split) -> bool:
    """Say whether the split cuts a spatial axis: the third or a later axis of a tensor with four or more."""
    ports = zip((*node.inputs, node), (*split.operands, split.result), strict=True)
    return any(x.type.rank >= 4 and (axis or 0) >= 2 for x, axis in ports)


def options(graph: Graph, batch: Batch, ranks: int, fixed: Mapping[str, Sharding]) -> dict[Node, list[Strategy]]:
    """Return the strategies that each node may take, starting with that of data parallelism.

    The versions of a variable have matching lists. A variable whose key is in `fixed` has only the sharding given
    there.
    """
    usual = propagate(graph, batch, ranks, False, dict.fromkeys(graph.variables, Sharding()) | dict(fixed))
    by_batch, divisors = batch_splits(graph, batch), [n for n in range(1, ranks + 1) if ranks % n == 0]
    found: dict[Node, list[Strategy]] = {}
    for node in graph.nodes:
        key = graph.versions.get(node)
        if key is not None and node.inputs:
            found[node] = [producing(node, each.result) or Strategy() for each in found[node.inputs[0]]]
            continue
        splits = [] if key in fixed else [split for split in splits_of(node) if not _is_spatial(node, split)]
        allowed = [
            [n for n in divisors if n == 1 or divides(node, s, n) or (s == by_batch.get(node) and n <= batch.size)]
            for s in splits
        ]
        fitting = (counts for counts in itertools.product(*allowed) if ranks % math.prod(counts) == 0)
        arranged = (
            arrange(dict(zip(splits, counts, strict=True)), by_batch.get(node), batch.size, ranks) for counts in fitting
        )
        found[node] = [usual[node]] if key in fixed else list(dict.fromkeys([usual[node], *arranged]))
    return found


class Search:
    """A search holds the cost tables of all nodes' strategies, and finds the cheapest choice from them.

    Each node is one variable of the search, but all versions of a graph's variable share one.
    """

    def __init__(self, costs: StrategyCosts, choices: dict[Node, list[Strategy]]) -> None:
        graph, self.choices = costs.graph, choices
        steps = {node: step for step, node in enumerate(graph.nodes)}
        self.variable = {
            node: steps[graph.variables[graph.versions[node]] if node in graph.versions else node] for node in steps
        }
        self.times: list[CostTable] = []
        self.memory: list[CostTable] = []
        for node, strategies in choices.items():
            own = self.variable[node]
            self.times.append(((own,), np.array([costs.node(node, each) for each in strategies])))
            self.memory.append(((own,), np.array([costs.memory(node, each) for each in strategies])))
            for index, x in read_operands(node):
                wants = [each.operand(index) for each in strategies]
                haves, other = [each.result for each in choices[x]], self.variable[x]
                table = np.array([[costs.edge(x, have, want) for want in wants] for have in haves])
                self.times.append(((own,), table.diagonal()) if other == own else ((other, own), table))

    def best(self, price: float = 0) -> Strategies:
        """Return the strategies with the least sum of time and memory, where a byte counts for `price` seconds."""
        picks = minimize([*self.times, *((scope, table * price) for scope, table in self.memory)])
        return {node: strategies[picks[self.variable[node]]] for node, strategies in self.choices.items()}


def minimize(factors: Iterable[CostTable]) -> dict[int, int]:
    """Return the value of each variable at which the sum of the cost tables is least, by variable elimination.

    Each factor holds the numbers of some variables, and a table of costs with an axis for each. A variable's value is
    an index along its axes. A variable whose table would have over `LARGEST_TABLE` entries keeps its first value, so
    the sum may then not be the least.
    """
    pool = dict(enumerate(factors))
    sizes = {v: size for scope, table in pool.values() for v, size in zip(scope, table.shape, strict=True)}
    touching: dict[int, set[int]] = {v: set() for v in sizes}
    for number, (scope, _) in pool.items():
        for v in scope:
            touching[v].add(number)
    numbers = itertools.count(len(pool))

    def around(v: int) -> list[int]:
        return sorted({u for number in touching[v] for u in pool[number][0]} - {v})

    def work(v: int) -> int:
        return int(math.prod(sizes[u] for u in around(v)) * sizes[v])

    def take(v: int) -> list[CostTable]:
        taken = [(number, pool.pop(number)) for number in sorted(touching.pop(v))]
        for number, (scope, _) in taken:
            for u in set(scope) - {v}:
                touching[u].remove(number)
        return [factor for _, factor in taken]

    def put(scope: Iterable[int], table: Array) -> None:
        pool[number := next(numbers)] = tuple(scope), table
        for u in pool[number][0]:
            touching[u].add(number)

    heap, trail = sorted((work(v), v) for v in sizes), []
    while heap:
        listed, v = heapq.heappop(heap)
        if v not in touching or listed != work(v):
            continue
        others = around(v)
        if listed > LARGEST_TABLE or sizes[v] == 1:  # it keeps its first value
            for scope, table in take(v):
                put((u for u in scope if u != v), table.take(0, scope.index(v)))
            trail.append((v, list[int](), np.array(0)))
        else:
            order, total = [*others, v], np.zeros(())
            for scope, table in take(v):
                aligned = table.transpose(np.argsort([order.index(u) for u in scope]))
                total = total + aligned.reshape([sizes[u] if u in scope else 1 for u in order])
            put(others, total.min(-1))
            trail.append((v, others, total.argmin(-1).astype(np.int16)))
        for u in others:
            heapq.heappush(heap, (work(u), u))
    picks: dict[int, int] = {}
    for v, others, best in reversed(trail):
        picks[v] = int(best[tuple(picks[u] for u in others)])
    return picks
