"""Models PyTorch's mutable tensors and views with graphc's immutable values.

A write in place gives the tensor a new value, from which each view of that tensor is computed again. A tensor that
depends on an unsupported op holds a `Missing` in place of a value.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from graphc.ir import Node, Origin, Value
from graphc.ops.elementwise import Where
from graphc.ops.gradient_marks import StopGradient
from graphc.ops.shapes import Reshape
from graphc.support.errors import GraphcError, listing
from graphc.torch.ops.tensors import numbered, written


class Problem(NamedTuple):
    """A problem names an op or construct that graphc cannot convert, the reason if there is one, and its place."""

    op: str
    reason: str
    origin: Origin


class UnsupportedError(GraphcError):
    """Lists the ops that a result needs and graphc lacks, each with its places."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        places: dict[str, list[str]] = {}
        for op, reason, origin in problems:
            places.setdefault(f"{op} ({reason})" if reason else op, []).append(str(origin))
        notes = [f"{op}: {listing(each, 32)}" if any(each) else op for op, each in places.items()]
        super().__init__("graphc does not support these ops", problems[0].origin.location, notes)
        self.problems = problems


@dataclass(frozen=True)
class Missing:
    """Stands for a value that depends on unsupported ops. Those ops are an error only if a result needs the value."""

    problems: tuple[Problem, ...]

    @staticmethod
    def among(values: list[object], *more: Problem) -> Missing | None:
        """Return a `Missing` with the problems of these values and `more`, or None if there are no problems."""
        problems = [problem for x in values if isinstance(x, Missing) for problem in x.problems]
        return Missing(tuple(dict.fromkeys([*problems, *more]))) if problems or more else None


def drops_nothing(p: Any, is_training: bool) -> bool:
    """Say whether a dropout is idle. Eager PyTorch then returns the operand itself, though a trace shows a copy."""
    return not is_training or p == 0


class Unrecorded:
    """Tracks the nodes that were computed under `no_grad`, which autograd does not record.

    Such a node is only marked, and gets a `stop_gradient` where a recorded op reads it. So the passes still find their
    patterns in a frozen network.
    """

    def __init__(self) -> None:
        self.nodes: set[Node] = set()
        self.marks = True  # if False, each value gets its `stop_gradient` at once

    def detached(self, y: Value, new: Sequence[Node]) -> Value:
        """Return `y` without a gradient.

        `new` holds the nodes that nothing else reads yet. If the node of `y` is among them, a mark is enough.
        """
        if not y.dtype.is_float:
            return y
        if self.marks and y.node in new:
            self.nodes.add(y.node)
        return y if y.node in self.nodes else StopGradient()(y)

    def for_autograd(self, x: Value) -> Value:
        """Return `x` as a recorded op must read it: behind a `stop_gradient` if it was computed under `no_grad`."""
        return StopGradient()(x) if x.node in self.nodes else x


@dataclass(eq=False)
class Tensor:
    """Holds the current value of a tensor in PyTorch's trace. A view is computed again after a write to its base."""

    value: Value | Missing
    base: Tensor | None = None
    view: Callable[[Value], Value | Missing] = field(default=lambda x: x)  # computes the view from its base
    is_detached: bool = False  # no gradient passes to the base
    has_gradient: bool = True  # False if it is sure to have none, apart from what a view has from its base
    seen: Value | Missing | None = None  # the base's value that `value` comes from

    def viewed(self, value: Value | Missing, view: Callable[[Value], Value | Missing], is_detached: bool) -> Tensor:
        """Return a view of this tensor that holds `value` now. `view` computes it again from a later value."""
        return Tensor(value, self, view, is_detached, False, self.read())

    def read(self) -> Value | Missing:
        """Return the tensor's current value, or `Missing` if that depends on an unsupported op.

        A view whose base has been written is computed again first.
        """
        if self.base and (current := self.base.read()) is not self.seen:
            new = current if isinstance(current, Missing) else self.view(current)
            self.value, self.seen = _with_gradient_of(self.value, new) if self.has_gradient else new, current
        return self.value

    def write(self, new: Value | Missing, is_recorded: bool, unrecorded: Unrecorded) -> None:
        """Give the tensor a new value, and update every tensor that shares its memory.

        If autograd records the write, as `is_recorded` says, the gradient goes to the new value too, for all views up
        to the nearest `detach`. After any other write, the gradient still goes to the old value.
        """
        *views, whole = self.bases()
        detached = next((x for x in views if x.is_detached), None) if is_recorded else None
        own = self._put_into(detached, new, unrecorded) if detached else None
        old, new = whole.read(), self._put_into(whole, new, unrecorded)
        if isinstance(new, Missing) or (is_recorded and not detached):
            whole.value, whole.has_gradient = new, True
        elif whole.has_gradient and (isinstance(old, Missing) or old.node not in unrecorded.nodes):
            whole.value = _with_gradient_of(old, new)
        else:
            whole.value = unrecorded.detached(new, ())
        if detached and detached.base and own is not None:
            detached.value, detached.seen, detached.has_gradient = own, detached.base.read(), True

    def bases(self) -> list[Tensor]:
        """Return this tensor, its base, that one's base, and so on up to the tensor that owns the memory."""
        return [self, *self.base.bases()] if self.base else [self]

    def _put_into(self, base: Tensor, new: Value | Missing, unrecorded: Unrecorded) -> Value | Missing:
        """Return the value of `base`, one of this view's bases, with `new` written in the view's place.

        The views in between are composed into one mapping of places, since they may repeat an element, as `expand`
        does.
        """
        if base is self or isinstance(new, Missing):
            return new
        if isinstance(whole := base.read(), Missing):
            return whole
        places = numbers = numbered(whole)
        for tensor in reversed(self.bases()[: self.bases().index(base)]):
            if isinstance(viewed := tensor.view(places), Missing):
                return viewed
            places = viewed
        node, new = places.node, unrecorded.for_autograd(new)
        while node is not numbers.node and isinstance(node.op, Reshape):
            node = node.inputs[0]
        if node is numbers.node:
            return new.reshape(whole.shape)
        return written(unrecorded.for_autograd(whole), places, new)


@dataclass(eq=False)
class Buffer(Tensor):
    """A buffer is a tensor that starts without a gradient, such as a module's buffer or a constant."""

    has_gradient: bool = False


def _with_gradient_of(old: Value | Missing, new: Value | Missing) -> Value | Missing:
    """Return a value that equals `new`, but whose gradient goes to `old`."""
    if isinstance(new, Missing) or not new.dtype.is_float:
        return new
    if isinstance(old, Missing):
        return old
    return StopGradient()(new) + Where()(abs(old) < math.inf, old - StopGradient()(old), 0)
