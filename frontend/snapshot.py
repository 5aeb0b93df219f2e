"""Makes private copies of a user's functions and objects, which later changes to the originals do not reach."""

from __future__ import annotations

import contextlib
import copy
import functools
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np

from graphc.frontend.builder import NotOneModelError
from graphc.frontend.python_state import GENERATORS, holders_of, is_a, is_atom, is_global_generator, is_users, names_in
from graphc.support.errors import listing

# Tracing a user's Python replaces functions of the whole process, so one thread does it at a time.
TRACING_LOCK = threading.RLock()


class Snapshot:
    """A snapshot makes a deep copy of `original`, and holds it in `value`.

    Unlike `copy.deepcopy`, it also copies a function with its closure and the globals that it uses, and it shares what
    cannot be copied, such as an open file. `special` returns an object's copy, or None to have it copied as usual. The
    objects in `kept` stay shared, so that code which reaches them through a class finds the same objects.
    """

    def __init__(self, original: Any, special: Callable[[Any], Any], kept: Iterable[Any] = ()) -> None:
        self._special = special
        self._kept = {id(x) for x in kept}
        self._copies: dict[int, Any] = {}  # it also keeps alive what only weak references lead to
        self._globals: dict[int, dict[str, Any]] = {}
        self._unfilled: list[tuple[Any, Any]] = []
        self._originals: list[Any] = []  # so that no id is used twice
        self.value = self._copy(original)
        while self._unfilled:
            self._fill(*self._unfilled.pop())
        self._originals.clear()

    def _copy(self, x: Any) -> Any:
        """Return the one copy of `x`, whose members may not be filled in yet, or `x` itself if it is shared."""
        if is_atom(x) or is_a(x, type | types.ModuleType) or is_global_generator(x):
            return x
        if id(x) not in self._copies:
            self._originals.append(x)
            found = self._special(x)
            if found is None:
                found = x if id(x) in self._kept else self._shell(x)
            self._copies[id(x)] = found
            if found is not x and not is_a(x, (np.ndarray, *GENERATORS)):
                self._unfilled.append((x, found))
        return self._copies[id(x)]

    def _shell(self, x: Any) -> Any:
        """Return a new object like `x`, whose members `_fill` copies later.

        An immutable object is copied whole at once, and an object that cannot be copied is returned as it is.
        """
        if is_a(x, types.FunctionType):
            return self._function(x) if x.__closure__ or is_users(x) else x
        if is_a(x, types.MethodType):
            return types.MethodType(self._copy(x.__func__), self._copy(x.__self__))
        if is_a(x, types.BuiltinMethodType):
            owner = self._copy(x.__self__)
            return x if owner is x.__self__ else getattr(owner, x.__name__)
        if is_a(x, functools.partial):
            keywords = {name: self._copy(each) for name, each in x.keywords.items()}
            return type(x)(self._copy(x.func), *map(self._copy, x.args), **keywords)
        if is_a(x, types.CellType):
            return types.CellType()
        if type(x) is weakref.ref:
            return x if x() is None else weakref.ref(self._copy(x()))
        if is_a(x, tuple):
            items = [self._copy(each) for each in x]
            return x if all(a is b for a, b in zip(x, items, strict=True)) else tuple.__new__(type(x), items)
        if type(x) is object or is_a(x, np.memmap) or (hasattr(type(x), "__del__") and not is_a(x, np.ndarray)):
            return x  # a marker, or the owner of something outside of Python
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):  # it runs the class's own code
            return copy.deepcopy(x) if is_a(x, GENERATORS) else _shallow_copy(x)
        return x

    def _function(self, x: Any) -> Any:
        """Return a function with the code of `x` and new closure cells and globals, which `_fill` fills later.

        Functions that share globals or a cell share the copies too. A library's function keeps its own globals.
        """
        space = x.__globals__
        if is_users(x):
            dunders = {name: each for name, each in space.items() if name.startswith("__")}
            space = self._globals.setdefault(id(space), dunders)
            if names_in(x.__code__)[0] & {"eval", "exec", "globals"}:  # it may use any global
                space.update(x.__globals__ | space)
        cells = tuple(self._copy(cell) for cell in x.__closure__ or ())
        function = types.FunctionType(x.__code__, space, x.__name__, None, cells)
        function.__qualname__, function.__annotations__ = x.__qualname__, x.__annotations__
        return function

    def _fill(self, x: Any, y: Any) -> None:
        """Set each member of the copy `y` to a copy of that member of `x`."""
        if is_a(x, types.FunctionType):
            y.__defaults__, y.__kwdefaults__ = self._copy(x.__defaults__), self._copy(x.__kwdefaults__)
        for old, new in zip(holders_of(x), holders_of(y), strict=False):
            new.write({self._copy(key): self._copy(each) for key, each in old.read().items()})


def _shallow_copy(x: Any) -> Any:
    """Return an empty instance of the class of `x` where that is possible, and otherwise `copy.copy(x)`.

    This avoids the methods of a plain Python class, which may refuse pickling or drop members.
    """
    if next(holders_of(x), None):
        with contextlib.suppress(TypeError):  # it has a base class in C
            return object.__new__(type(x))
    return copy.copy(x)


def refuse_changes(first: Mapping[str, object], now: Mapping[str, object], exempt: Collection[str]) -> None:
    """Raise `NotOneModelError` if a global or a class attribute that a model reads changed after its first trace.

    `first` and `now` hold the fingerprints of those values by path. The paths in `exempt` may differ.
    """
    if paths := [path for path in {**first, **now} if first.get(path) != now.get(path) and path not in exempt]:
        note = "keep the value in an attribute or an argument, of which the model has a copy; or make the model again"
        message = f"this mode or size needs a new trace, but {listing(paths, 3)} changed after the model was made"
        raise NotOneModelError(message, notes=[note])
