"""Traces Python's branches on a tensor's value.

Each way through the branches is traced on its own. A run computes all the ways, and chooses among their results. So the
sides must give results of the same types, and an index must be in range even on a side that is not taken. Such a side
passes a gradient of zero, where PyTorch gives none. Where one side only raises an error, the branch becomes a check in
the run.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar
from unittest import mock

import torch
from torch._higher_order_ops.utils import _hop_compile_and_call
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._pytree import tree_map

from graphc.frontend.builder import Builder
from graphc.ir import Node, Value, Variable
from graphc.ops.elementwise import Where
from graphc.ops.gradient_marks import StopGradient
from graphc.support.errors import GraphcError, Location, require
from graphc.torch.nodes import LIBRARIES, users_line

MARK = "graphc.branch "  # the message of the assertion that stands for a branch in a trace, before its number
ENTER, LEAVE = "graphc.enter", "graphc.leave"  # the messages of the assertions around a side of a `torch.cond`
MOST_WAYS = 8  # the limit on ways that give a result, since a run computes all of them
MOST_BRANCHES = 64  # the limit on branches along one way
BACKEND = 'torch.compile(module, backend="graphc") leaves such a branch to Python'
LAYERS = tuple(f"{LIBRARIES[0]}{name}/" for name in ("nn", "distributions"))  # PyTorch's code that is like a user's

Result = TypeVar("Result")


class RaisedError(GraphcError):
    """The module's own code raised an error while it was traced. `cause` holds that error's type and text."""

    cause = ""


class Choices:
    """Decides the branches of one traced call: the first ones as `given` says, and all later ones as True."""

    def __init__(self, given: Sequence[bool]) -> None:
        self._given = given
        self.taken: list[bool] = []
        self.places: list[Location | None] = []

    def decide(self, condition: torch.Tensor) -> bool:
        """Return the side that the next branch takes, and mark the trace with an assertion of that side's condition.

        The side is added to `taken`. More than `MOST_BRANCHES` branches in one call raise an error.
        """
        number, place = len(self.taken), users_line(traceback.extract_stack())
        if number == MOST_BRANCHES:
            raise GraphcError(f"forward branches on a tensor's value over {number} times", place, [BACKEND])
        self.taken.append(side := self._given[number] if number < len(self._given) else True)
        self.places.append(place)
        flag = condition.reshape(()).bool()
        torch._assert_async(flag if side else ~flag, f"{MARK}{number}")
        return side

    @contextlib.contextmanager
    def deciding(self) -> Iterator[None]:
        """Within the block, call `decide` for each branch whose condition the trace does not know.

        Each block starts again at the first branch. It also lets `torch.cond` run without Dynamo.
        """
        self.taken, self.places = [], []
        thread = threading.get_ident()

        def deciding_bool(plain: Callable[[Any], bool], as_tensor: Callable[[Any], torch.Tensor]) -> Any:
            def to_bool(x: Any) -> bool:
                file = sys._getframe(1).f_code.co_filename
                try:
                    return plain(x)
                except GuardOnDataDependentSymNode:
                    if threading.get_ident() != thread or (
                        file.startswith(LIBRARIES[0]) and not file.startswith(LAYERS)
                    ):
                        raise
                return self.decide(as_tensor(x))

            return to_bool

        def without_dynamo(function: Any, args: Any, *rest: Any) -> Any:
            is_ours = function.__name__ == "_cond_op_wrapper" and threading.get_ident() == thread
            return function(*args) if is_ours else _hop_compile_and_call(function, args, *rest)

        of_number = deciding_bool(torch.SymBool.__bool__, lambda x: torch.scalar_tensor(x, dtype=torch.bool))
        with (
            mock.patch("torch._higher_order_ops.utils._hop_compile_and_call", without_dynamo),
            mock.patch.object(torch.SymBool, "__bool__", of_number),
            mock.patch.object(FakeTensor, "__bool__", deciding_bool(torch.Tensor.__bool__, lambda x: x), create=True),
        ):
            yield


def traced_cond(flag: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """Stand in for `torch.cond`: call both sides, each between two marks, and choose between their results.

    A `flag` that is no tensor is decided at once, and only its side is called.
    """
    if not isinstance(flag, torch.Tensor):
        return (if_true if flag else if_false)(*operands)
    flag, results = flag.reshape(()).bool(), []
    for side, holds in (if_true, flag), (if_false, ~flag):
        torch._assert_async(holds, ENTER)
        results.append(side(*operands))
        torch._assert_async(holds, LEAVE)

    def choose(a: Any, b: Any) -> Any:
        require((a.shape, a.dtype) == (b.shape, b.dtype), "the sides of a torch.cond must give tensors of one type")
        return torch.where(flag, a, b)

    return tree_map(choose, *results)


class Way(NamedTuple, Generic[Result]):
    """A way is one path through the branches that ends in a result."""

    result: Result
    failures: dict[int, str]  # by the number of each branch whose other side only raises an error: that error


def explored(trace: Callable[[Choices], Result]) -> list[Way[Result]]:
    """Call `trace` once for each way through the branches, and return the ways on which it raises no `RaisedError`.

    If every way raises one, that of the way with the most branches is raised. Any other error ends the search, and so
    do more than `MOST_WAYS` results or `2 * MOST_BRANCHES` failed ways.
    """
    results: dict[tuple[bool, ...], Result] = {}
    errors: dict[tuple[bool, ...], RaisedError] = {}
    waiting: list[tuple[bool, ...]] = [()]
    while waiting:
        choices = Choices(given := waiting.pop())
        try:
            result = trace(choices)
        except RaisedError as error:
            errors[tuple(choices.taken)] = error
        else:
            results[tuple(choices.taken)] = result
        taken = choices.taken
        waiting += [(*taken[:number], not taken[number]) for number in range(len(given), len(taken))]
        if len(results) > MOST_WAYS or len(errors) > 2 * MOST_BRANCHES:
            notes = ["choose between tensors with torch.where, and set LayerDrop's rate to 0", BACKEND]
            message = f"forward has over {MOST_WAYS} ways through its branches on tensors' values"
            raise GraphcError(message, choices.places[-1], notes)
    if not results:
        raise errors[max(errors, key=len)]

    def failures(way: tuple[bool, ...]) -> Iterator[tuple[int, str]]:
        for number, side in enumerate(way):
            other = (*way[:number], not side)
            if not any(each[: number + 1] == other for each in results):
                error = next(error for each, error in errors.items() if each[: number + 1] == other)
                yield number, f"forward raises {error.cause}, at {error.location}" if error.location else error.cause

    return [Way(result, dict(failures(way))) for way, result in results.items()]


class Taken:
    """Holds the condition under which a run takes the side that is being emitted. It is None before any branch."""

    def __init__(self, b: Builder) -> None:
        self._b = b
        self.condition: Value | None = None
        self._earlier: dict[Node, Value | None] = {}  # the nodes before the last branch, as they are read after it

    def within(self, condition: Value) -> Taken:
        """Return the state inside one more branch, whose side is taken when `condition` holds."""
        inner = Taken(self._b)
        inner.condition = condition if self.condition is None else self.condition & condition
        inner._earlier = dict.fromkeys(self._b.nodes)
        return inner

    def is_earlier(self, x: object) -> bool:
        """Say whether a value was computed before the last branch."""
        return isinstance(x, Value) and x.node in self._earlier

    def read(self, x: Value) -> Value:
        """Return `x`, gated so that it gets no gradient from this side in a run that does not take the side.

        The gradient of such a side may well be NaN.
        """
        op = x.node.op
        is_fixed = x.node.is_constant or (isinstance(op, Variable) and not op.trainable)
        if self.condition is None or x.node not in self._earlier or not x.dtype.is_float or is_fixed:
            return x
        if (gated := self._earlier[x.node]) is None:
            gated = self._earlier[x.node] = Where()(self.condition, x, StopGradient()(x))
        return gated

    def holding(self, assertion: Value) -> Value:
        """Return a condition that is true if the assertion holds, or if the run does not take this side."""
        return assertion if self.condition is None else assertion | ~self.condition


def chosen(what: str, options: Mapping[Value | None, Value]) -> Value:
    """Return a value that selects, in each run, the option whose condition holds.

    `options` maps each way's condition to its value, and exactly one condition holds. A lone option may have None as
    its condition. Options of different types raise an error, which calls the value `what`.
    """
    *others, (_, y) = options.items()
    for condition, x in others:
        assert condition is not None
        is_alike = x.type == y.type
        require(is_alike, f"{what} is {x.type} on one side of a branch on a tensor's value, and {y.type} on the other")
        y = y if x.node is y.node else Where()(condition, x, y)
    return y
