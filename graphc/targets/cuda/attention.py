"""Fills in the templates of attention, and counts their blocks."""

from __future__ import annotations

from typing import NamedTuple

from graphc.ir import Dim, Node, ceil_div
from graphc.targets.cuda.anchors import prologues
from graphc.targets.cuda.expressions import Arguments
from graphc.targets.fusion.attention import AttendingLast, AttentionLast, attention_sizes
from graphc.targets.fusion.rendering import attention_values

TILE = 64  # as in attention.cu
STATISTICS = 3  # floats for each query


class Launches(NamedTuple):
    """Holds a kernel's source, the number of blocks for each of its launches, and its scratch."""

    source: str
    blocks: dict[str, Dim]  # by the ending of each function's name
    scratch_floats: Dim = 0


def attention(arguments: Arguments, node: Node, op: AttendingLast) -> Launches:
    """Return the source and the launches of attention or its gradient, without tensor cores."""
    sizes, values = attention_sizes(node, op), attention_values(arguments, node, op)
    tiles = {name: ceil_div(sizes[name], TILE) for name in ("queries", "keys", "depth", "value_depth")}
    query_tiles = sizes["batch"] * sizes["heads"] * tiles["queries"]
    key_tiles = sizes["batch"] * sizes["key_heads"] * tiles["keys"]
    shared = "\n".join([*prologues(arguments, node), arguments.filled("attention.cu", **values), ""])
    if isinstance(op, AttentionLast):
        return Launches(
            shared + arguments.filled("attention_forward.cu", **values), {"": query_tiles * tiles["value_depth"]}
        )
    blocks = {
        "": query_tiles,
        "_queries": query_tiles * tiles["depth"],
        "_keys": key_tiles * tiles["depth"],
        "_values": key_tiles * tiles["value_depth"],
    }
    rows = sizes["batch"] * sizes["heads"] * sizes["queries"]
    return Launches(shared + arguments.filled("attention_backward.cu", **values), blocks, STATISTICS * rows)
