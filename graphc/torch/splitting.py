"""Cuts a graph of Dynamo's around the nodes that graphc cannot take, so that only those are left to PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from torch.fx import GraphModule
from torch.fx.passes.split_module import split_module

from graphc.support.errors import GraphcError


class NodesRefusedError(GraphcError):
    """Some nodes of a graph cannot be compiled. The others may be."""

    def __init__(self, cause: GraphcError, nodes: Collection[str]) -> None:
        super().__init__(cause.message, cause.location, cause.notes)
        self.nodes = nodes  # their names


def split_around(module: GraphModule, refused: Collection[str], compiled: Callable[[GraphModule], Any]) -> GraphModule:
    """Return a module that runs the refused nodes in PyTorch, and each run of other nodes as `compiled` makes it."""
    parts: dict[Any, int] = {}  # an odd part is PyTorch's
    number = 0
    for node in module.graph.nodes:
        if node.op.startswith("call_"):
            number += (number % 2) != (node.name in refused)
        parts[node] = number
    whole = split_module(module, module, parts.__getitem__, keep_original_order=True)
    for name, part in list(whole.named_children()):
        if name.startswith("submod_") and int(name.removeprefix("submod_")) % 2 == 0:
            delattr(whole, name)
            setattr(whole, name, compiled(part))
    return whole
