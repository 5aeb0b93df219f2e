"""Dead code elimination."""

from graphc.ir import Graph
from graphc.passes.rewrite import Log


def dce(graph: Graph, log: Log) -> Graph:
    """Drop what no output or variable needs. Inputs, and nodes that only order a `depend`, stay."""
    return graph.pruned()
