"""Traces `torch.autograd.grad` and `autograd.Function` inside a forward pass as custom ops, and converts those ops."""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch.autograd.function import FunctionCtx, _SingleLevelFunction

from graphc.ir import Emitter, Input, Node, Origin, Value, ancestors
from graphc.ir.body import Body
from graphc.ops.gradient_marks import WithGradient
from graphc.ops.opaque import Opaque
from graphc.passes.train.autodiff import distinct, pulled_back
from graphc.support.errors import GraphcError, require
from graphc.torch.aliases import Problem
from graphc.torch.gradients import steps_before
from graphc.torch.nodes import place
from graphc.torch.table import converts


def _defined(name: str, schema: str, fake: Callable[..., Any]) -> Any:
    """Define the PyTorch op `graphc::<name>`, which exists only for traces, and return it."""
    torch.library.define(f"graphc::{name}", schema)
    torch.library.register_fake(f"graphc::{name}", fake)
    return getattr(torch.ops.graphc, name).default


GRAD = _defined(
    "grad", "(Tensor[] ys, Tensor[] dys, Tensor[] xs) -> Tensor[]", lambda ys, dys, xs: [*map(torch.empty_like, xs)]
)
# Marks the point from which autograd follows a tensor, as `requires_grad_` does.
TRACK = torch.fx.node.has_side_effect(_defined("track", "(Tensor x) -> ()", lambda x: None))
# Stands for the gradient that a result will get in the backward pass.
INCOMING = _defined("incoming", "(Tensor y) -> Tensor", torch.empty_like)
# Returns `ys` with a custom gradient. Given their gradients `dys`, those of `xs` are `dxs`.
WITH_GRADIENT = _defined(
    "with_gradient",
    "(Tensor[] ys, Tensor[] dys, Tensor[] xs, Tensor[] dxs) -> Tensor[]",
    lambda ys, *_: [*map(torch.empty_like, ys)],
)

converts("graphc::incoming")(lambda c: distinct(c.b.full(c.dtype[c.shape], 0)))


def traced_grad(
    outputs: Any, inputs: Any, grad_outputs: Any = None, retain_graph: Any = None, create_graph: bool = False,
    only_inputs: bool = True, allow_unused: bool | None = None, is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[torch.Tensor | None, ...]:  # fmt: skip
    """Stand in for `torch.autograd.grad`, and record the call in the trace as one `GRAD` op.

    An input that no gradient reaches gets zeros and no error, or None with `allow_unused` and without
    `materialize_grads`. `is_grads_batched` is refused.
    """
    require(not is_grads_batched, "torch.autograd.grad with is_grads_batched cannot be traced: loop over the batch")
    ys, xs = ([x] if isinstance(x, torch.Tensor) else list(x) for x in (outputs, inputs))
    given = [grad_outputs] if isinstance(grad_outputs, torch.Tensor) else grad_outputs or [None] * len(ys)
    dys = [torch.ones_like(y) if dy is None else dy for y, dy in zip(ys, given, strict=True)]
    with torch.set_grad_enabled(create_graph):
        dxs = GRAD(ys, dys, xs)
    if not allow_unused or materialize_grads:
        return tuple(dxs)
    steps = _steps_before(ys)
    is_used = (x.requires_grad and torch.autograd.graph.get_gradient_edge(x).node in steps for x in xs)
    return tuple(dx if used else None for dx, used in zip(dxs, is_used, strict=True))


def _steps_before(ys: Sequence[torch.Tensor]) -> list[Any]:
    """Return the autograd nodes that the gradients of `ys` reach, including those of any leaves among `ys`."""
    return [*steps_before(ys), *(torch.autograd.graph.get_gradient_edge(y).node for y in ys if y.requires_grad)]


def emit_grad(ys: Sequence[Value], dys: Sequence[Value], xs: Sequence[Value]) -> list[Value]:
    """Emit the gradients of `xs`, given the gradients `dys` of `ys`. An `x` that no gradient reaches gets zeros."""
    dxs = pulled_back(ys, [dy.broadcast_to(y.shape) for y, dy in zip(ys, dys, strict=True)], xs)
    return [distinct(x.emitter.full(x.type, 0) if dx is None else dx) for x, dx in zip(xs, dxs, strict=True)]


class _Context(FunctionCtx):  # type: ignore[misc]
    """Stands in for the `ctx` that an `autograd.Function` gets in `forward` and `backward`.

    It says that every float argument needs a gradient, since `trainable=` decides that later.
    """

    to_save: Sequence[Any] = ()
    dirty_tensors: Sequence[Any] = ()
    non_differentiable: Sequence[Any] = ()

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.needs_input_grad = tuple(map(_is_float, arguments))

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return tuple(self.to_save)


def _is_float(x: object) -> bool:
    return isinstance(x, torch.Tensor) and bool(x.is_floating_point())


@contextlib.contextmanager
def tracing_backwards(has_effects: Callable[[Callable[[], Any]], bool], lost: list[Problem]) -> Iterator[None]:
    """Within the block, trace each of the user's `autograd.Function`s together with its `backward`.

    A `backward` that a trace cannot hold adds a problem to `lost`. `has_effects` calls its argument, and says whether
    that call branched on a tensor or wrote an earlier tensor.
    """
    thread = threading.get_ident()

    def apply(cls: Any, *arguments: Any, **named: Any) -> Any:
        """Stand in for `autograd.Function.apply`."""
        is_users = not cls.__module__.startswith("torch.") and threading.get_ident() == thread
        if not is_users or named or not torch.is_grad_enabled():
            return super(_SingleLevelFunction, cls).apply(*arguments, **named)
        ctx = _Context(arguments)
        with torch.no_grad():
            if cls.setup_context is _SingleLevelFunction.setup_context:
                result = cls.forward(ctx, *arguments)
            else:
                cls.setup_context(ctx, arguments, result := cls.forward(*arguments))
        results = list(result) if isinstance(result, tuple) else [result]
        try:
            results = _with_backward(cls, ctx, arguments, results, has_effects)
        except Exception as error:  # it may come from the user's code
            code = inspect.unwrap(cls.backward).__code__
            reason = error.message if isinstance(error, GraphcError) else f"its backward raises {type(error).__name__}"
            lost.append(Problem(cls.__name__, reason, Origin(place(code.co_filename, code.co_firstlineno))))
        return tuple(results) if isinstance(result, tuple) else results[0]

    with mock.patch.object(_SingleLevelFunction, "apply", classmethod(apply), create=True):
        yield


def _with_backward(
    cls: Any,
    ctx: _Context,
    arguments: Sequence[Any],
    results: list[Any],
    has_effects: Callable[[Callable[[], Any]], bool],
) -> list[Any]:
    """Trace the `backward` of the function `cls`, and return its results with that gradient attached to the floats.

    `arguments` and `results` are those of `forward`. `has_effects` makes the call that it is given, and says whether
    that branched on a tensor or wrote an earlier one. Such a `backward` raises an error.
    """
    ours = [i for i, y in enumerate(results) if _is_float(y) and not any(y is x for x in ctx.non_differentiable)]
    if not ours:
        return results
    dys = [
        INCOMING(y) if i in ours else torch.zeros_like(y) if torch.is_tensor(y) else None for i, y in enumerate(results)
    ]
    gradients: list[Any] = []

    def backward() -> None:
        found = (cls.vjp if cls.backward is _SingleLevelFunction.backward else cls.backward)(
            ctx, *(dy if dy is None else dy.clone() for dy in dys)
        )
        gradients.extend(found if isinstance(found, tuple) else [found])

    require(not has_effects(backward), "its backward branches on a tensor, or writes one that it did not make")
    require(len(gradients) >= len(arguments), "its backward returns too few gradients")
    pairs = [(x, dx) for x, dx in zip(arguments, gradients, strict=False) if _is_float(x) and dx is not None]
    xs, dxs = [x for x, _ in pairs], [dx.sum_to_size(x.shape).to(x.dtype) for x, dx in pairs]
    marked = dict(zip(ours, WITH_GRADIENT([results[i] for i in ours], [dys[i] for i in ours], xs, dxs), strict=True))
    is_written = [any(y is x for x in ctx.dirty_tensors) for y in results]
    return [(y.copy_(marked[i]) if is_written[i] else marked[i]) if i in marked else y for i, y in enumerate(results)]


def emit_with_gradient(
    ys: Sequence[Value], dys: Sequence[Value], xs: Sequence[Value], dxs: Sequence[Value]
) -> Sequence[Value]:
    """Return `ys` with a custom gradient: given their gradients `dys`, those of `xs` are `dxs`.

    The nodes between `dys` and `dxs` become the body of a `WithGradient` op, which differentiation emits later.
    """
    b, needed = ys[0].emitter, ancestors([dx.node for dx in dxs], lambda node: node.inputs)
    inside: dict[Node, None] = dict.fromkeys(dy.node for dy in dys)
    for node in b.nodes[b.nodes.index(dys[0].node) :]:
        if node in needed and not inside.keys().isdisjoint(node.inputs):
            require(not isinstance(node.op, Opaque), "a size in its backward depends on the gradient")
            inside[node] = None
    inner = list(inside)[len(dys) :]
    read = dict.fromkeys([*(x for node in inner for x in node.inputs), *(dx.node for dx in dxs)])
    operands = [x.node for x in (*ys, *xs)]
    operands += [x for x in read if x not in inside and x not in operands]
    body, new = Emitter(), dict[Node, Node]()
    for index, node in enumerate([*(dy.node for dy in dys), *operands]):
        new.setdefault(node, body.emit(Input(node.type, f"x{index}")).node)
    for node in inner:
        new[node] = body.add_node(node.op, [new[x] for x in node.inputs])
    graph = body.finish("backward", {f"y{index}": new[dx.node] for index, dx in enumerate(dxs)})
    return b.emit_all(WithGradient(len(ys), Body(graph)), *(Value(b, x) for x in operands))
