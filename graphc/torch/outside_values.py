"""Refuses a forward pass whose result depends on Python's random numbers or on the time."""

from __future__ import annotations

import contextlib
import copy
import datetime
import math
import operator
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
import torch._dynamo  # it wraps torch.manual_seed, which must happen before that function is listed below

from graphc.frontend.outside_calls import CLOCKS, DRAWS, ENTROPY, Generators, OutsideCall, intercepting
from graphc.frontend.python_state import PythonState, is_a, names_in
from graphc.ir.keys import matches
from graphc.support.errors import GraphcError, Location
from graphc.torch.nodes import place
from graphc.torch.span_masks import drawing_functions, span_mask

_SEEDING = {
    "torch.random.manual_seed": torch.random.manual_seed,
    "torch.manual_seed": torch.manual_seed,
    "torch.seed": torch.seed,
}
_BELOW_ONE = ("random.random", *(f"np.random.{name}" for name in ("rand", "random", "random_sample", "ranf", "sample")))


def not_held(what: str, name: str, advice: str, location: Location | None = None) -> GraphcError:
    """Return the error for something that `forward` does and a trace would freeze.

    `name` is what the user would pass in `assume_constant` to allow it.
    """
    return GraphcError(
        f"forward {what}, which a trace cannot hold",
        location,
        [advice, f"if every run may be like the first call, pass assume_constant=['{name}'] to gc.from_torch"],
    )


def _call_error(name: str, location: Location | None) -> GraphcError:
    advice = "pass the value as an input, or draw it with PyTorch's functions and choose with torch.where"
    return not_held(f"depends on {name}()", name, advice, location)


class Unknown:
    """Stands for a number that would differ from call to call, and lies from `low` to `high`.

    Code may print it, or compare it with a number outside of that range, as a LayerDrop of 0 does. `+`, `-`, `*` and
    `/` with a number give another `Unknown`, which has no bounds. Any other use calls `refuse`.
    """

    def __init__(self, refuse: Callable[[], NoReturn], low: float = -math.inf, high: float = math.inf) -> None:
        self._refuse, self._low, self._high = refuse, low, high

    def _compare(self, relation: Callable[[Any, Any], bool], other: Any) -> bool:
        if not isinstance(other, int | float | np.number):
            self._refuse()
        if relation(self._low, other) != relation(self._high, other):
            self._refuse()
        return bool(relation(self._low, other))

    def __lt__(self, other: Any) -> bool:
        return self._compare(operator.lt, other)

    def __le__(self, other: Any) -> bool:
        return self._compare(operator.le, other)

    def __gt__(self, other: Any) -> bool:
        return self._compare(operator.gt, other)

    def __ge__(self, other: Any) -> bool:
        return self._compare(operator.ge, other)

    def _combine(self, other: Any) -> Unknown:
        if not isinstance(other, int | float | Unknown):
            self._refuse()
        return Unknown(self._refuse)

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _combine

    def _use(self, *_: Any, **__: Any) -> NoReturn:
        self._refuse()

    __bool__ = __float__ = __int__ = __index__ = __round__ = __neg__ = __abs__ = __array__ = _use
    __eq__ = __ne__ = __hash__ = __mod__ = __floordiv__ = __pow__ = __rpow__ = _use

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        next(x for x in (*args, *(kwargs or {}).values()) if isinstance(x, cls))._refuse()  # noqa: SLF001

    def __format__(self, spec: str) -> str:
        return repr(self)

    def __repr__(self) -> str:
        return "<a number that differs in each call>"


def _range_of(call: OutsideCall) -> tuple[float, float, Any] | None:
    """Return the lowest result, the highest, and the `size` argument of a call for the time or for uniform numbers.

    Return None for any other call, or if the bounds are not plain numbers.
    """
    if call.name in CLOCKS:
        return -math.inf, math.inf, None
    if call.name == "np.random.rand":
        low, high, size = 0.0, 1.0, call.args or None
    elif call.name in _BELOW_ONE:
        low, high, size = 0.0, 1.0, next(iter((*call.args, *call.kwargs.values())), None)
    elif call.name.endswith(".uniform"):
        given = dict(zip(("low", "high", "size"), call.args, strict=False)) | call.kwargs
        low, high, size = (
            given.get("low", given.get("a", 0.0)),
            given.get("high", given.get("b", 1.0)),
            given.get("size"),
        )
    else:
        return None
    if not all(isinstance(x, int | float) for x in (low, high)):
        return None
    low, high = sorted((low, high))
    return math.nextafter(low, high), math.nextafter(high, low), size  # the ends are as good as never drawn


@contextlib.contextmanager
def refusing_outside_values(state: PythonState, generators: Generators, assumed: Sequence[str]) -> Iterator[None]:
    """Raise an error if the code inside uses a random number or the time, unless that call is `assumed` constant.

    `state` holds what the module can reach, which tells whose calls to intercept. The error is raised on exit even if
    the code catches it. Allowed draws come from a copy of `generators`, so each trace gets the same, and the user's
    stay as they are.
    """
    generators, errors, seeded = copy.deepcopy(generators), list[GraphcError](), set[str]()
    unknowns: list[OutsideCall] = []

    def handle(call: OutsideCall) -> Any:
        """Answer an intercepted call: run it if it is allowed, or else return an `Unknown` or refuse it."""

        def refuse() -> NoReturn:
            errors.append(_call_error(call.name, call.place))  # forward may catch it
            raise errors[-1]

        if call.name in span_functions:
            return span_mask(*call.args, **call.kwargs)
        if call.name == "random.Random" and any(x is not None for x in call.args[1:]):  # it has a seed
            return call.run()
        module, _, function = call.name.rpartition(".")
        has_argument = any(x is not None for x in (*call.args, *call.kwargs.values()))
        if call.name in DRAWS and function in ("seed", "setstate", "set_state") and has_argument:
            seeded.add(module)  # what it draws next is the same in each call
        if matches(call.name, assumed) or module in seeded or function in ("getstate", "get_state"):
            return generators.run(call) if call.name in DRAWS else None if call.name in _SEEDING else call.run()
        bounds = _range_of(call)
        if bounds is None:
            refuse()
        unknowns.append(call)
        low, high, size = bounds
        number = low if low == high else Unknown(refuse, low, high)
        if size is None:
            return number
        numbers = np.empty(size, float if low == high else object)
        numbers.fill(number)
        return numbers

    _refuse_dates(state, assumed)
    classes = {type(x) for x in state.values.values() if is_a(x, torch.nn.Module)}
    modules = [sys.modules.get(base.__module__) for cls in classes for base in cls.__mro__]
    namespaces = [
        *(vars(each) for each in (torch, torch.random, *modules) if each),
        *(f.__globals__ for f in state.functions),
    ]
    span_functions = drawing_functions(namespaces)
    try:
        with (
            intercepting(DRAWS | CLOCKS | ENTROPY | _SEEDING | span_functions, handle, namespaces),
            _global_generators_watched(),
        ):
            yield
    except Exception as error:
        if (
            not errors and unknowns and re.search(f"{Unknown.__name__}|object_", str(error))
        ):  # as from a function that wants a float
            raise _call_error(unknowns[-1].name, unknowns[-1].place) from None
        if not errors:
            raise
    if errors:
        raise errors[0] from None


@contextlib.contextmanager
def _global_generators_watched() -> Iterator[None]:
    """Raise an error if the block moves a global random generator by a draw that is not intercepted, as SciPy's are.

    The check is on exit, and the generators are put back first. Neither is done while other threads exist, since the
    draws could be theirs.
    """
    before = Generators()
    try:
        yield
    finally:
        moved = before.put_back() if threading.active_count() == 1 else []
    for name in moved:
        note = "draw with PyTorch's functions, or pass the values as an input"
        raise GraphcError(f"forward draws from the generator of {name}, which a trace cannot hold", notes=[note])


def _refuse_dates(state: PythonState, assumed: Sequence[str]) -> None:
    """Raise an error if a function that the module can reach uses `datetime`'s `now`, `today` or `utcnow`.

    Those methods cannot be intercepted, so this goes by the names in the code. A name such as `datetime.now` that
    matches a pattern in `assumed` is let through.
    """
    for function in state.functions:
        used, names = names_in(code := function.__code__)
        if any(
            function.__globals__.get(name) is x for name in used for x in (datetime, datetime.datetime, datetime.date)
        ):
            for name in (f"datetime.{each}" for each in ("now", "today", "utcnow") if each in names):
                if not matches(name, assumed):
                    raise _call_error(name, place(code.co_filename, code.co_firstlineno))
