"""Eliminates dead code."""

from graphc.ir import Graph
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog


@register_pass()
def dce(graph: Graph, log: PassLog) -> Graph:
    """Drop what no output or variable needs. Inputs, and nodes that only order a `depend`, stay."""
    return graph.pruned()
