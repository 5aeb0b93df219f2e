"""Makes a graph's outputs as eager PyTorch would: with its strides, and as views of one another or of an argument.

A plan computes only the tensors that own their memory. The graph's own view ops then run on those, in PyTorch.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from graphc.support.errors import require
from graphc.torch.retrace import Trace
from graphc.torch.tensors import fake_may_overlap_itself, share_memory

Evaluate = Callable[[Any], Any]  # gives a symbolic number its value in this call


class Returned:
    """Describes each output of a trace as a chain of views that starts at an argument or at one of `owners`.

    The `owners` are the nodes whose tensors the plan computes.
    """

    def __init__(self, trace: Trace) -> None:
        graph = trace.graph.graph
        self._outputs = list(graph.output_node().args[0])
        self._positions = {node: index for index, node in enumerate(graph.find_nodes(op="placeholder"))}
        self._grad_modes = _grad_modes(trace)
        self._chains = [
            _chain(y, bool(sources)) if isinstance(_fake(y), torch.Tensor) else None
            for y, sources in zip(self._outputs, trace.output_sources, strict=True)
        ]
        self.owners: dict[Node, frozenset[int]] = {}  # with the arguments that the gradient of each reaches
        for chain, sources in zip(self._chains, trace.output_sources, strict=True):
            if chain and chain.owner not in self._positions:
                self.owners[chain.owner] = self.owners.get(chain.owner, frozenset()) | sources
        storages = [id(_fake(node).untyped_storage()) for node in self.owners]
        taken = {id(x.untyped_storage()) for x in trace.arguments if isinstance(x, torch.Tensor)}
        is_apart = len(set(storages) - taken) == len(storages)
        require(is_apart, "it reshapes or writes a view that it returns, and that view's base is the caller's too")
        require(not any(fake_may_overlap_itself(_fake(node)) for node in self.owners), "a result overlaps itself")

    def outputs(self, arguments: Sequence[Any], results: Sequence[torch.Tensor], evaluate: Evaluate) -> tuple[Any, ...]:
        """Return the graph's outputs, given the call's arguments and one result for each of `owners`."""
        made: dict[tuple[Node, Node], Any] = {}
        owned = dict(zip(self.owners, results, strict=True))

        def output(owner: Node, views: Sequence[tuple[Node, Node]]) -> Any:
            y = owned[owner] if owner in owned else arguments[self._positions[owner]]
            for node, base in views:
                if (owner, node) not in made:
                    args, kwargs = map_arg((node.args, node.kwargs), functools.partial(_operand, base, y, evaluate))
                    with torch.set_grad_enabled(self._grad_modes[node]):
                        made[owner, node] = node.target(*args, **kwargs)
                y = made[owner, node]
            return y

        pairs = zip(self._outputs, self._chains, strict=True)
        return tuple(output(*chain) if chain else evaluate(_fake(y)) for y, chain in pairs)


def _fake(x: Any) -> Any:
    return x.meta.get("val") if isinstance(x, Node) else x


def _grad_modes(trace: Trace) -> dict[Node, bool]:
    """Return whether autograd records at each node of the trace."""
    modes, is_enabled = {}, trace.grad_enabled_before
    for node in trace.graph.graph.nodes:
        modes[node] = is_enabled = node.args[0] if node.target is torch._C._set_grad_enabled else is_enabled
    return modes


class _Chain(NamedTuple):
    """Says how an output follows, through views, from the node that made its memory."""

    owner: Node
    views: list[tuple[Node, Node]]  # each view op, with the operand that it is a view of


def _chain(output: Node, has_gradient: bool) -> _Chain:
    """Follow an output back through its views to the node that owns its memory.

    A view whose shape was changed in place counts as an owner. So does a `detach` that has a gradient again.
    """
    fake, node, views = _fake(output), output, list[tuple[Node, Node]]()
    while operand := _sharing_operand(node.args[0] if node.target is operator.getitem else node, fake):
        op = node.target
        if op is operator.getitem:
            require(not node.args[0].target._schema.is_mutable, "an op writes several of its outputs in place")
            views += [(node, node.args[0]), (node.args[0], operand)]
        elif torch.Tag.inplace_view in op.tags or (has_gradient and op is torch.ops.aten.detach.default):
            break
        elif not op._schema.is_mutable:
            views.append((node, operand))
        elif not statically_known_true(sym_eq(_fake(operand).shape, _fake(node).shape)):  # `out=` resized it
            break
        node = operand
    return _Chain(node, views[::-1])


def _sharing_operand(node: Node, fake: torch.Tensor) -> Node | None:
    return next((x for x in node.all_input_nodes if share_memory(_fake(x), fake)), None)


def _operand(base: Node, tensor: Any, evaluate: Evaluate, node: Node) -> Any:
    """Return the real argument that a view op gets for `node`: `tensor` if the node is the view's base.

    Any other tensor, as in `view_as`, gets an empty stand-in, since the op reads only its shape, type and device.
    """
    fake = _fake(node)
    if node is base:
        return tensor
    if isinstance(fake, torch.Tensor):
        return torch.empty((), dtype=fake.dtype, device=fake.device).expand([evaluate(size) for size in fake.shape])
    return evaluate(fake)
