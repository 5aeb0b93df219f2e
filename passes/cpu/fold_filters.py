"""Puts constant filters in the form of their algorithm at compile time."""

from graphc.ir import Graph
from graphc.passes.optimize.fold_constants import fold_constants
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog

WINOGRAD_GROWTH = 16  # a filter in Winograd's form is up to this many times as large


@register_pass(part_of="fold-constants")
def fold_filters(graph: Graph, log: PassLog) -> Graph:
    return fold_constants(graph, log, WINOGRAD_GROWTH)
