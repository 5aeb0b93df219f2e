"""Makes a user's builder function or loss function emit the same graph each time that it is traced."""

from __future__ import annotations

import copy
import itertools
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np

from graphc.frontend.builder import Builder, NotOneModelError
from graphc.frontend.outside_calls import DRAWS, Generators, OutsideCall, intercepting
from graphc.frontend.python_state import GENERATORS, LARGE_BYTES, PythonState, is_a, summary
from graphc.frontend.snapshot import TRACING_LOCK, Snapshot, refuse_changes
from graphc.frontend.tracing import tracing
from graphc.ir import Value
from graphc.ir.printer import format_graph
from graphc.support.errors import Location

ADVICE = "compute such a value once, outside of the function, or draw it in the model: with gc.init or gc.nn"
Values = Mapping[str, Value]
Emit = Callable[[Any, Builder, Values], dict[str, Value]]  # calls a function with a builder and the tensors it may take
Draw = tuple[str, Location, list[str]]  # a call of `random` or `np.random`, its line and its arguments


@dataclass
class _FirstTrace:
    """This records the state before a function's first trace, and what that trace did."""

    snapshot: Snapshot
    generators: Generators
    builder: Builder
    given: Values
    shared: dict[str, object]  # the summaries of what the snapshot could not copy
    changed: list[str]  # the paths that the function itself changes
    draws: list[Draw]
    generator_states: dict[str, object]  # of the function's own generators, afterwards
    lines: list[str]


class Repeatable:
    """This wraps a user's function so that every trace sees the function as it was at its first trace.

    The first trace calls the function itself. Each later trace calls a copy, with the closure, the globals and the
    random generators that the first trace started from. No copy can hold a file or a clock, so the first trace is also
    repeated: if it then gives another graph, that is an error.

    `emit` takes the function or its copy, a builder and the tensors that the call was `given`. It calls the function,
    and returns the outputs by name. `name` names the function in errors.
    """

    def __init__(self, name: str, function: Callable[..., Any], emit: Emit) -> None:
        self._name, self._function, self._emit = name, function, emit
        self._first: _FirstTrace | None = None

    def __call__(self, b: Builder, given: Values = MappingProxyType({})) -> dict[str, Value]:
        with TRACING_LOCK:
            if self._first is None:
                return self._trace_first(b, given)
            self._repeat_first(self._first)
            return self._trace_copy(self._first, b, given)

    def _state(self, function: Callable[..., Any]) -> PythonState:
        return PythonState({self._name: function}, _is_from_pytorch)

    def _trace_first(self, b: Builder, given: Values) -> dict[str, Value]:
        """Take a snapshot of the function, trace the function itself, and record what later traces must match."""
        before, generators, start = self._state(self._function), Generators(), b.fork()
        snapshot = Snapshot(self._function, _shared, before.shared.values())
        outputs, draws = self._trace(self._function, b, given, before, OutsideCall.run)
        after = self._state(self._function)
        self._first = _FirstTrace(
            snapshot,
            generators,
            start,
            given,
            shared=self._state(snapshot.value).shared_summaries(),
            changed=before.changes(after),
            draws=draws,
            generator_states={path: after.summaries[path] for path, x in after.values.items() if is_a(x, GENERATORS)},
            lines=_lines(b, outputs),
        )
        self._function = snapshot.value
        return outputs

    def _trace_copy(self, first: _FirstTrace, b: Builder, given: Values) -> dict[str, Value]:
        """Trace a fresh copy of the snapshot, and then undo what that did to the user's globals and classes.

        Raise `NotOneModelError` if the copy draws other random numbers than the first trace, or if something else has
        since changed a value that the copy shares with the user.
        """
        snapshot = Snapshot(self._function, _shared, self._state(self._function).shared.values())
        before = self._state(snapshot.value)
        refuse_changes(first.shared, before.shared_summaries(), first.changed)
        try:
            outputs, draws = self._trace(snapshot.value, b, given, before, copy.deepcopy(first.generators).run)
            for draw, expected in zip(draws, itertools.chain(first.draws, itertools.repeat(None)), strict=False):
                if draw != expected:
                    raise self._other_draws(draw[0], draw[1])
            for path, state in first.generator_states.items():
                if path in before.values and summary(before.values[path]) not in (state, before.summaries[path]):
                    raise self._other_draws(f"'{path.rpartition('.')[2]}'", None)
        finally:
            before.restore_shared()
        return outputs

    def _trace(
        self, function: Any, b: Builder, given: Values, state: PythonState, run: Callable[[OutsideCall], Any]
    ) -> tuple[dict[str, Value], list[Draw]]:
        """Trace the function, and return its outputs and the list of its calls of `random` and `np.random`.

        `run` answers each of those calls. `state` lists the user's functions that `function` reaches, whose globals may
        hold such a random function by name.
        """
        draws: list[Draw] = []

        def record(call: OutsideCall) -> Any:
            arguments = [x if is_a(x, tuple) else summary(x) for x in (*call.args, *call.kwargs.values())]
            draws.append((call.name, call.place, [repr(x) for x in arguments]))
            return run(call)

        with intercepting(DRAWS, record, (each.__globals__ for each in state.functions)):
            return self._emit(function, b, given), draws

    def _other_draws(self, source: str, place: Location | None) -> NotOneModelError:
        message = f"{self._name} draws other numbers from {source} in this mode or at this size than in its first trace"
        return NotOneModelError(message, place, ["a trace runs Python once, and keeps its draws for all runs", ADVICE])

    def _repeat_first(self, first: _FirstTrace) -> None:
        """Trace again in the first trace's mode and sizes, and raise `NotOneModelError` if the graph differs."""
        b = first.builder.fork()
        given = {name: Value(b, x.node) for name, x in first.given.items()}
        with tracing(b):
            lines = _lines(b, self._trace_copy(first, b, given))
        if lines != first.lines:
            index = next(i for i, (x, y) in enumerate(itertools.zip_longest(lines, first.lines)) if x != y)
            index -= 1 + len(b.guards)  # the lines before the nodes
            place = b.nodes[index].origin.location if 0 <= index < len(b.nodes) else None
            cause = (
                "it reads something that changes, such as a generator with no seed, a clock, a file or a large array"
            )
            raise NotOneModelError(
                f"{self._name} now gives another graph than in its first trace", place, [cause, ADVICE]
            )


def _lines(b: Builder, outputs: Values) -> list[str]:
    """Return a trace as lines of text, by which two traces can be compared.

    The text covers a large constant, whose key is its hash, and the inputs' defaults. It need not cover the variables'
    first values, which the model keeps.
    """
    graph = b.finish("", {name: x.node for name, x in outputs.items()})
    defaults = [[zlib.crc32(x) for x in b.weights[name].byte_pieces()] for name in b.inputs if name in b.weights]
    return [*format_graph(graph).splitlines(), str(defaults)]


def _is_from_pytorch(x: object) -> bool:
    return any(cls.__module__.partition(".")[0] == "torch" for cls in type(x).__mro__)


def _shared(x: Any) -> Any:
    """Return `x` itself if a snapshot should share it with the user, or None if the snapshot should copy it.

    Data sets and PyTorch's objects are too large to copy. If a change to one of them changes the model, the repeated
    trace shows that.
    """
    return x if _is_from_pytorch(x) or (is_a(x, np.ndarray) and x.nbytes > LARGE_BYTES) else None
