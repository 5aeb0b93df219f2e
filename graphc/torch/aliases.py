"""PyTorch's tensors can be written in place, and views share their memory. Here each write makes a new value."""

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
    """Stands for a value that follows from unsupported ops. They matter only if a result needs it."""

    problems: tuple[Problem, ...]

    @staticmethod
    def among(values: list[object], *more: Problem) -> Missing | None:
        problems = [problem for x in values if isinstance(x, Missing) for problem in x.problems]
        return Missing(tuple(dict.fromkeys([*problems, *more]))) if problems or more else None


def drops_nothing(p: Any, is_training: bool) -> bool:
    """Whether a dropout returns its operand itself. It does in eager PyTorch, though a trace shows a copy."""
    return not is_training or p == 0


class Unrecorded:
    """The nodes that were computed under `no_grad`.

    They are only marked, and get a `stop_gradient` where a recorded op reads them. So the passes still find the
    patterns of a frozen network.
    """

    def __init__(self) -> None:
        self.nodes: set[Node] = set()
        self.marks = True  # otherwise each gets its `stop_gradient` at once

    def detached(self, y: Value, new: Sequence[Node]) -> Value:
        """The value without a gradient. `new` holds the nodes that nothing else reads yet."""
        if not y.dtype.is_float:
            return y
        if self.marks and y.node in new:
            self.nodes.add(y.node)
        return y if y.node in self.nodes else StopGradient()(y)

    def for_autograd(self, x: Value) -> Value:
        """The value as a recorded op must read it."""
        return StopGradient()(x) if x.node in self.nodes else x


@dataclass(eq=False)
class Tensor:
    """A tensor of PyTorch's trace. A view is computed again from its base whenever that has been written."""

    value: Value | Missing
    base: Tensor | None = None
    view: Callable[[Value], Value | Missing] = field(default=lambda x: x)  # from the base's value
    is_detached: bool = False  # no gradient passes to the base
    has_gradient: bool = True  # False if it is sure to have none, apart from what a view has from its base
    seen: Value | Missing | None = None  # the base's value that `value` comes from

    def viewed(self, value: Value | Missing, view: Callable[[Value], Value | Missing], is_detached: bool) -> Tensor:
        return Tensor(value, self, view, is_detached, False, self.read())

    def read(self) -> Value | Missing:
        if self.base and (current := self.base.read()) is not self.seen:
            new = current if isinstance(current, Missing) else self.view(current)
            self.value, self.seen = _with_gradient_of(self.value, new) if self.has_gradient else new, current
        return self.value

    def write(self, new: Value | Missing, is_recorded: bool, unrecorded: Unrecorded) -> None:
        """Give the tensor a new value, and with it all that share its memory.

        A recorded write also changes the gradient's way, for all views up to the nearest `detach`. Any other leaves
        that as it was.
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
        """The tensor itself, its base, and so on up to the one that owns the memory."""
        return [self, *self.base.bases()] if self.base else [self]

    def _put_into(self, base: Tensor, new: Value | Missing, unrecorded: Unrecorded) -> Value | Missing:
        """The value of one of its bases, with `new` in this view's place.

        All views on the way count as one, since those in between may repeat an element, as `expand` does.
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
    """A tensor that comes without a gradient."""

    has_gradient: bool = False


def _with_gradient_of(old: Value | Missing, new: Value | Missing) -> Value | Missing:
    """The value `new`, whose gradient goes to `old`."""
    if isinstance(new, Missing) or not new.dtype.is_float:
        return new
    if isinstance(old, Missing):
        return old
    return StopGradient()(new) + Where()(abs(old) < math.inf, old - StopGradient()(old), 0)
