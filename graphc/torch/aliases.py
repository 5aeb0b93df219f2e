"""PyTorch's tensors can be written in place, and views share their memory. Here each write makes a new value."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from graphc.ir import Origin, Value
from graphc.ops.elementwise import Where
from graphc.ops.gradient_marks import StopGradient
from graphc.ops.shapes import Reshape
from graphc.torch.tensor_ops import numbered, written


class Problem(NamedTuple):
    op: str
    reason: str
    origin: Origin


@dataclass(frozen=True)
class Missing:
    """Stands for a value that follows from unsupported ops. They matter only if a result needs it."""

    problems: tuple[Problem, ...]

    @staticmethod
    def among(values: list[object], *more: Problem) -> Missing | None:
        problems = [problem for x in values if isinstance(x, Missing) for problem in x.problems]
        return Missing(tuple(dict.fromkeys([*problems, *more]))) if problems or more else None


@dataclass(eq=False)
class Tensor:
    """A tensor of PyTorch's trace. A view is computed again from its base whenever that has been written."""

    value: Value | Missing
    base: Tensor | None = None
    view: Callable[[Value], Value] = field(default=lambda x: x)  # from the base's value
    is_detached: bool = False  # no gradient passes to the base
    _seen: Value | Missing | None = None  # the base's value that `value` comes from

    def viewed(self, value: Value, view: Callable[[Value], Value], is_detached: bool) -> Tensor:
        return Tensor(value, self, view, is_detached, self.read())

    def read(self) -> Value | Missing:
        if self.base and (current := self.base.read()) is not self._seen:
            self.value, self._seen = current if isinstance(current, Missing) else self.view(current), current
        return self.value

    def write(self, new: Value | Missing, is_recorded: bool) -> None:
        """A write that autograd does not record changes the value, and leaves the gradient's way as it was."""
        old = self.read()
        if self.base:
            whole = self.base.read()
            if isinstance(whole, Value) and isinstance(new, Value):
                new = self._put_back(whole, new)
            self.base.write(new, is_recorded and not self.is_detached)
        elif is_recorded or isinstance(old, Missing) or isinstance(new, Missing) or not new.dtype.is_float:
            self.value = new
        else:
            self.value = StopGradient()(new) + Where()(abs(old) < math.inf, old - StopGradient()(old), 0)

    def _put_back(self, whole: Value, new: Value) -> Value:
        numbers = numbered(whole)
        places = self.view(numbers)
        node = places.node
        while node is not numbers.node and isinstance(node.op, Reshape | StopGradient):
            node = node.inputs[0]
        return new.reshape(whole.shape) if node is numbers.node else written(whole, places, new)


class Buffer(Tensor):
    """It has no gradient to keep."""

    def write(self, new: Value | Missing, is_recorded: bool) -> None:
        self.value = new if is_recorded or isinstance(new, Missing) else StopGradient()(new)
