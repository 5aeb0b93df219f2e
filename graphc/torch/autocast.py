"""Follows `torch.autocast`. A trace does not show autocast's casts, only their effect on the results' types.

Results get eager's types. Their values may differ by 16-bit rounding, since a plan may keep float32 between two ops.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

State = Mapping[str, torch.dtype]  # the 16-bit type for each kind of device on which autocast is enabled
DISPATCH_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}
# The names of ops that may have no rule of their own, and call an op that has one, start with these.
CALLERS = ("conv", "upsample_")
STATE = "autocast"  # the key of a node's state in its `meta`


def current_state() -> State:
    """Return this thread's autocast state: the 16-bit type of each kind of device that has autocast enabled."""
    return {kind: torch.get_autocast_dtype(kind) for kind in DISPATCH_KEYS if torch.is_autocast_enabled(kind)}


def move_regions_to_nodes(graph: Graph, outside: State) -> None:
    """Store each node's autocast state in its `meta`, and erase the nodes that enter and leave autocast regions.

    `outside` is the state in which the whole graph runs.
    """
    states = [outside]
    for node in list(graph.nodes):
        if node.target is torch.amp._enter_autocast:
            kind, dtype, is_enabled = node.args[:3]
            others = {other: each for other, each in states[-1].items() if other != kind}
            states.append(others | {kind: dtype} if is_enabled else others)
        elif node.target is torch.amp._exit_autocast:
            states.pop()
            entry = node.args[0]
            graph.erase_node(node)
            graph.erase_node(entry)
        else:
            node.meta[STATE] = states[-1]


def casts_operands(node: Node) -> bool:
    """Say whether autocast has cast this op's float operands. Each of its rules casts them to the result's type."""
    op, state = node.target, node.meta.get(STATE)
    if not state or op._schema.is_mutable or not (result := tree_leaves(node.meta["val"])[0]).is_floating_point():
        return False
    kind = result.device.type
    has_rule = kind in state and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), DISPATCH_KEYS[kind])
    return bool(has_rule or (kind in state and op._opname.startswith(CALLERS)))


@contextlib.contextmanager
def as_for(node: Any) -> Iterator[None]:
    """Within the block, put this thread in the autocast state in which the node ran.

    Autocast is off for an op that writes in place. The earlier state is restored on exit.
    """
    state = {} if node.target._schema.is_mutable else node.meta.get(STATE, {})
    with contextlib.ExitStack() as stack:
        for kind in DISPATCH_KEYS:
            stack.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
            stack.callback(torch.set_autocast_dtype, kind, torch.get_autocast_dtype(kind))
            torch.set_autocast_enabled(kind, kind in state)
            torch.set_autocast_dtype(kind, state.get(kind, torch.get_autocast_dtype(kind)))
        yield
