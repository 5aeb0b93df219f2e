"""Estimates the time and the memory of a choice of strategies, by a simple model."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

from graphc.ir import Assign, Graph, Leaf, Node, TensorType, Variable
from graphc.ir.target import Target
from graphc.passes.parallel.shardings import Sharding, moves
from graphc.passes.parallel.strategies import Strategies, Strategy, read_operands

UPDATE = 1e-10  # seconds for the optimizer to move a byte of a parameter

BRIEFLY_HELD = 0.05  # the share of an activation that counts in inference, where it soon dies


@dataclass(frozen=True)
class Network:
    bandwidth: float  # bytes a second, for each rank
    latency: float  # seconds a message

    def seconds(self, sent: float, count: int) -> float:
        """Return the time of a collective among `count` ranks, in which each rank sends `sent` bytes."""
        return sent / self.bandwidth + self.latency * math.ceil(math.log2(count))


@lru_cache(1 << 16)
def _moving(network: Network, type: TensorType, have: Sharding, want: Sharding) -> float:
    """Return the seconds that the messages take which bring a value from the sharding `have` to `want`."""
    total = 0.0
    for move in moves(have, want):
        held, count = have.local(type, 0).nbytes, move.cut.count
        passes = {"all_reduce": 2, "all_gather": count, "slice": 0}.get(move.kind, 1)
        total += network.seconds(passes * held * (count - 1) / count, count) if passes else 0
        have = move.result
    return total


class StrategyCosts:
    """This model estimates the seconds and the bytes that a graph's strategies cost on each rank.

    An op's time is divided by its number of parts, and every message is waited for. Both recur in a backward pass.
    """

    def __init__(
        self, graph: Graph, target: Target, ranks: int, network: Network, trains: bool, states: int = 0
    ) -> None:
        """Find the nodes that have gradients, of which there are none unless the graph `trains`.

        The graph is the whole forward pass. `states` counts the optimizer's tensors for each parameter.
        """
        self.graph, self.ranks, self.network, self.trains, self.states = graph, ranks, network, trains, states
        self.target = target
        self.trained = set(graph.trainable.values()) if trains else set()
        self.has_gradient = {node for node, key in graph.versions.items() if graph.variables[key] in self.trained}
        for node in graph.nodes:
            if (
                node.type.dtype.is_float
                and not isinstance(node.op, Assign)
                and self.has_gradient.intersection(node.reads)
            ):
                self.has_gradient.add(node)
        self.outputs = set(graph.outputs.values())

    def node(self, node: Node, strategy: Strategy) -> float:
        """Return the seconds that a node takes under this strategy, without the messages for its operands.

        An output includes its gathering, and a trained parameter its update and its gradient's sum over the ranks.
        """
        total = _moving(self.network, node.type, strategy.result, Sharding()) if node in self.outputs else 0
        if node in self.trained:
            held = node.type.nbytes / strategy.parts
            total += held * UPDATE * (1 + self.states)
            # Gradients travel in buckets, so they pay no latency each.
            total += (
                sum(2 * held * (count - 1) / count for _, count in strategy.result.copies(self.ranks))
                / self.network.bandwidth
            )
        elif not isinstance(node.op, Leaf) and node.op.view(*node.input_types) is None:
            total += self.target.nanoseconds(node) * 1e-9 * (3 if node in self.has_gradient else 1) / strategy.parts
        return total

    def edge(self, x: Node, have: Sharding, want: Sharding) -> float:
        """Return the seconds to bring an operand from the sharding `have` to `want`, and any gradient back."""
        return _moving(self.network, x.type, have, want) * (2 if x in self.has_gradient else 1)

    def memory(self, node: Node, strategy: Strategy) -> float:
        """Return the bytes that a rank holds for long for this node: weights, optimizer state, and what it reads.

        In inference, only the share `BRIEFLY_HELD` of an activation counts.
        """
        if isinstance(node.op, Variable):
            return node.type.nbytes / strategy.parts * (2 + self.states if node in self.trained else 1)
        if node.op.view(*node.input_types) is not None:
            return 0
        weigh = [1 if self.trains or x.is_constant else BRIEFLY_HELD for x in node.inputs]
        return sum(
            w * x.type.nbytes / strategy.operand(i).parts
            for i, (w, x) in enumerate(zip(weigh, node.inputs, strict=True))
        )

    def total(self, chosen: Strategies) -> float:
        """Return the seconds of one run with these strategies."""
        total = 0.0
        for node in self.graph.nodes:
            total += self.node(node, chosen[node])
            total += sum(self.edge(x, chosen[x].result, chosen[node].operand(i)) for i, x in read_operands(node))
        return total
