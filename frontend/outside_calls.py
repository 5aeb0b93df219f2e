"""Intercepts the calls by which a model's Python gets values from outside: random numbers and the time."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import random
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from graphc.frontend.builder import frame_location
from graphc.frontend.python_state import (
    NUMPYS_GENERATOR,
    PYTHONS_GENERATOR,
    generator_state,
    is_global_generator,
    rewind,
    summary,
)
from graphc.support.errors import Location

# Calls from these packages are not intercepted, since their own draws and timings never reach a model's result.
_BYSTANDERS = {*sys.stdlib_module_names, "graphc", "torch", "sympy", "mpmath", "numpy"}
_CLOCKS = ("time", "monotonic", "perf_counter", "process_time", "thread_time")


class OutsideCall(NamedTuple):
    """This records one intercepted call of a random or clock function, which a handler may run or answer itself."""

    name: str  # such as "np.random.rand"
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    place: Location
    handlers: tuple[Handler, ...]  # one for each trace around the call that has yet to see it, the innermost last

    def run(self) -> Any:
        """Pass the call on to the next handler, or call the real function if no handler is left."""
        if self.handlers:
            return self.handlers[-1](self._replace(handlers=self.handlers[:-1]))
        return self.function(*self.args, **self.kwargs)


Handler = Callable[[OutsideCall], Any]
_INTERCEPTIONS: ContextVar[tuple[tuple[Collection[str], Handler], ...]] = ContextVar("interceptions", default=())


def _global_draws(prefix: str, module: Any) -> dict[str, Any]:
    """Return the functions of a module that draw from a global generator, by names such as `random.randint`."""
    found = {name: x for name, x in vars(module).items() if is_global_generator(getattr(x, "__self__", None))}
    return {f"{prefix}.{name}": x for name, x in found.items()}


DRAWS = _global_draws("random", random) | _global_draws("np.random", np.random)
DRAWS |= {f"np.random.{name}": getattr(np.random, name) for name in ("seed", "ranf", "sample")}
CLOCKS = {f"time.{name}{unit}": getattr(time, name + unit) for name in _CLOCKS for unit in ("", "_ns")}
ENTROPY = {"os.urandom": os.urandom, "random.Random": random.Random.seed}


class Generators:
    """This holds copies of the global generators behind `random` and `np.random`, as they were when it was made."""

    def __init__(self) -> None:
        self._python = copy.deepcopy(PYTHONS_GENERATOR)
        self._numpy = copy.deepcopy(NUMPYS_GENERATOR)

    def run(self, call: OutsideCall) -> Any:
        """Answer a call of one of the `DRAWS` from the copied generators, and leave the global generators alone."""
        module, _, name = call.name.rpartition(".")
        generator = self._python if module == "random" else self._numpy
        method = getattr(generator, "random_sample" if name in ("ranf", "sample") else name)
        return method(*call.args, **call.kwargs)

    def put_back(self) -> list[str]:
        """Reset the global generators to the copies' states, and return the names of the generators that had moved."""
        pairs = {"random": (PYTHONS_GENERATOR, self._python), "np.random": (NUMPYS_GENERATOR, self._numpy)}
        moved = {name: pair for name, pair in pairs.items() if summary(pair[0]) != summary(pair[1])}
        for generator, saved in moved.values():
            rewind(generator, generator_state(saved))
        return list(moved)


def _stand_in(name: str, function: Any) -> Any:
    """Return a function that does what `function` does, unless this thread intercepts it."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        frame: Any = sys._getframe(1)
        if name in ENTROPY:  # `secrets` and generators without a seed call it on the user's behalf
            while frame.f_back and _package(frame) in ("random", "secrets", "uuid", "numpy"):
                frame = frame.f_back
        handlers = tuple(handler for names, handler in _INTERCEPTIONS.get() if name in names)
        if not handlers or _package(frame) in _BYSTANDERS:
            return function(*args, **kwargs)
        return OutsideCall(name, function, args, kwargs, frame_location(frame), handlers).run()

    return call


@contextlib.contextmanager
def intercepting(functions: dict[str, Any], handler: Handler, namespaces: Iterable[dict[str, Any]]) -> Iterator[None]:
    """Send this thread's calls of `functions`, keyed by names such as `time.time`, to `handler` while the block runs.

    What the handler returns is the call's result. The functions are replaced in their own modules, and in each of
    `namespaces` that has imported them by name, and are put back on exit. Calls from the standard library, graphc,
    NumPy, PyTorch, SymPy and mpmath go to the real functions.
    """
    stand_ins = {id(function): _stand_in(name, function) for name, function in functions.items()}
    spaces = {id(space): space for space in (*map(vars, (random, np.random, time, os)), *namespaces)}
    replaced = [(space, key, x) for space in spaces.values() for key, x in list(space.items()) if id(x) in stand_ins]
    seed, token = random.Random.seed, _INTERCEPTIONS.set((*_INTERCEPTIONS.get(), (functions, handler)))
    try:
        for space, key, function in replaced:
            space[key] = stand_ins[id(function)]
        setattr(random.Random, "seed", stand_ins.get(id(seed), seed))  # noqa: B010
        yield
    finally:
        _INTERCEPTIONS.reset(token)
        setattr(random.Random, "seed", seed)  # noqa: B010
        for space, key, function in replaced:
            space[key] = function


def _package(frame: Any) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
