"""Estimates what a run on several ranks would cost, without starting them."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from graphc.driver.ranks.compiler import RankCompiler
from graphc.ir import Node
from graphc.ops.collectives import Collective
from graphc.passes.parallel.costs import Network
from graphc.passes.parallel.strategies import read_operands
from graphc.plan.peak import layer_of


def forecast(compiler: RankCompiler, network: Network) -> dict[str, Any]:
    """Return each layer's split, the bytes sent and the predicted time of one run on rank 0, which has the most rows.

    The time assumes that kernels and messages never overlap, so it serves to compare plans.
    """
    plan = compiler.plan()
    sent: defaultdict[str, int] = defaultdict(int)
    computing = waiting = 0.0
    for node in plan.kernels:
        if not isinstance(node.op, Collective):
            computing += plan.target.nanoseconds(node) * 1e-9
        elif size := node.op.sent_bytes(node.inputs[0].type):
            sent[layer_of(node)] += size
            waiting += network.seconds(size, node.op.count)
    strategies = _strategies(compiler)
    layers = [{"layer": name, **strategies.get(name, {}), "sent_bytes": sent[name]} for name in {**strategies, **sent}]
    times = {"compute_seconds": computing, "communication_seconds": waiting, "predicted_seconds": computing + waiting}
    return {"ranks": compiler.rank.count, **vars(network), "layers": layers, "sent_bytes": sum(sent.values()), **times}


def _strategies(compiler: RankCompiler) -> dict[str, dict[str, Any]]:
    """Return how each layer is split, as shown by the op that is estimated to take it the longest.

    An entry has that op's name under "op", and under "split" a list for each operand, with its parts on each axis.
    """
    shards = compiler.shards[compiler.plan()]
    graph = shards.whole or compiler.graph.bind(compiler.first_sizes)
    chosen = shards.strategies or compiler.by_batch(graph)
    heaviest: dict[str, Node] = {}
    for node in (node for node in graph.nodes if node.inputs and node.origin.scope):
        heaviest[node.origin.scope] = max(heaviest.get(node.origin.scope, node), node, key=compiler.target.nanoseconds)
    return {
        name: {
            "op": node.op.name,
            "split": [chosen[node].operand(i).counts(x.type.rank) for i, x in read_operands(node)],
        }
        for name, node in heaviest.items()
    }
