"""Lists the Python values that a model's code can reach, to tell later which of them have changed."""

from __future__ import annotations

import contextlib
import dis
import enum
import functools
import json
import logging
import random
import re
import sys
import sysconfig
import types
import weakref
import zlib
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
PYTHONS_GENERATOR, NUMPYS_GENERATOR = vars(random)["_inst"], vars(np.random.mtrand)["_rand"]
LARGE_BYTES = 16 << 20  # an array above this size is likely a data set
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, enum.Enum, np.generic, np.dtype)
_CONTAINERS = (OrderedDict, dict, list, deque, set)
_SERVICES = (logging.Logger, weakref.ProxyType, weakref.CallableProxyType)
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})

Contents = dict[Any, Any]


class Holder(NamedTuple):
    """A holder reads and writes one group of an object's members: its items, attributes, closure or globals."""

    read: Callable[[], Contents]
    write: Callable[[Contents], None]


def is_a(x: object, kinds: Any) -> bool:
    """Say whether `x` is an instance of `kinds`. Unlike `isinstance`, this runs no code of a proxy or a lazy module."""
    return issubclass(type(x), kinds)


def is_atom(x: object) -> bool:
    """Say whether `x` is a value whose members are never inspected: a number, a string, a logger or a graphc object."""
    cls: Any = type(x)
    return _is_atomic(cls)


@functools.lru_cache(1024)
def _is_atomic(cls: type) -> bool:
    is_graphcs = str(cls.__module__).startswith("graphc.") and not hasattr(cls, "forward")  # a wrapper of a module
    return issubclass(cls, (*_PLAIN, *_SERVICES)) or is_graphcs


def is_users(x: Any) -> bool:
    """Say whether a function, a class or a module is the user's own code, and not that of an installed library."""
    if is_a(x, types.FunctionType):
        namespace = x.__globals__
    else:
        module = x if is_a(x, types.ModuleType) else sys.modules.get(x.__module__)
        namespace = vars(module) if module else {}
    package, file = str(namespace.get("__name__")).partition(".")[0], str(namespace.get("__file__"))
    is_installed = file.startswith(_INSTALLED) or "site-packages" in file or package in sys.stdlib_module_names
    return package == "__main__" or not (is_installed or package in ("graphc", "torch"))


@functools.lru_cache(1024)
def names_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Return the globals that the code uses, and all names that it may look up on an object."""
    used = {each.argval for each in dis.get_instructions(code) if each.opname.endswith(("_GLOBAL", "_NAME"))}
    names = {*code.co_names, *(x for x in code.co_consts if isinstance(x, str))}
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            used |= names_in(inner)[0]
            names |= names_in(inner)[1]
    return frozenset(used), frozenset(names)


def _by_name(
    read: Callable[[], Contents], assign: Callable[[str, Any], object], delete: Callable[[str], object]
) -> Holder:
    """Return a holder for named members, which writes by assigning and deleting only the members that differ."""

    def write(contents: Contents) -> None:
        now = read()
        for name in now.keys() - contents.keys():
            delete(name)
        for name, value in contents.items():
            if name not in now or now[name] is not value:
                assign(name, value)

    return Holder(read, write)


def _namespace(space: Contents, wanted: Callable[[str], bool]) -> Holder:
    """Return a holder for the `wanted` names of a dict, such as an object's `__dict__` or a function's globals."""
    return _by_name(lambda: {k: x for k, x in list(space.items()) if wanted(k)}, space.__setitem__, space.__delitem__)


def _descriptors(x: object, found: Mapping[str, Any]) -> Holder:
    """Return a holder for the slots of `x`, or for a closure's cells if `x` is None.

    `found` holds the slots' descriptors, or the cells, by name. Empty slots and cells are skipped.
    """

    def read() -> Contents:
        contents = {}
        for name, each in found.items():
            with contextlib.suppress(AttributeError, ValueError):
                contents[name] = each.cell_contents if x is None else each.__get__(x)
        return contents

    if x is None:
        return _by_name(read, lambda k, new: setattr(found[k], "cell_contents", new), lambda k: None)
    return _by_name(read, lambda k, new: found[k].__set__(x, new), lambda k: found[k].__delete__(x))


def _container(x: Any, base: Any) -> Holder:
    """Return a holder for the items of a container. It uses the methods of the built-in `base`, not a subclass's."""

    def write(contents: Contents) -> None:
        base.clear(x)
        if issubclass(base, dict):
            for key, value in contents.items():
                base.__setitem__(x, key, value)
        else:
            (base.update if base is set else base.extend)(x, contents.values())

    return Holder(lambda: dict(base.items(x) if issubclass(base, dict) else enumerate(base.__iter__(x))), write)


def _fixed(contents: Contents) -> Holder:
    """Return a holder for members that cannot be set. Writing to it does nothing."""
    return Holder(lambda: contents, lambda _: None)


def holders_of(x: Any, wanted: Callable[[str], bool] = lambda name: True) -> Iterator[Holder]:
    """Yield a holder for each group of members of `x`. Attributes are included only if their names are `wanted`.

    The class or module of an installed library yields none, and a library's function none for its globals.
    """
    if type(x) in _CONTAINERS:
        yield _container(x, type(x))
        return
    if is_a(x, type):
        if is_users(x):
            own = vars(x)
            yield _by_name(
                lambda: {k: v for k, v in own.items() if wanted(k) and (callable(v) or not k.startswith("__"))},
                functools.partial(setattr, x),
                functools.partial(delattr, x),
            )
        return
    if is_a(x, types.ModuleType):
        if is_users(x):
            yield _namespace(vars(x), lambda name: wanted(name) and not name.startswith("__"))
        return
    if is_a(x, types.FunctionType):
        yield _descriptors(None, dict(zip(x.__code__.co_freevars, x.__closure__ or (), strict=True)))
        if is_users(x):
            yield _namespace(x.__globals__, names_in(x.__code__)[0].__contains__)
            yield _fixed({"defaults": x.__defaults__, "keyword defaults": x.__kwdefaults__})
    elif is_a(x, tuple | frozenset):
        yield _fixed(dict(enumerate(x)))
    elif is_a(x, types.MethodType | types.BuiltinMethodType):
        yield _fixed({"function": getattr(x, "__func__", None), "self": x.__self__})
        return
    elif is_a(x, functools.partial):
        yield _fixed({"function": x.func, **dict(enumerate(x.args)), **x.keywords})
    elif is_a(x, property):
        yield _fixed({"function": x.fget})
    elif is_a(x, staticmethod | classmethod):
        yield _fixed({"function": x.__func__})
    elif base := next((each for each in _CONTAINERS if is_a(x, each)), None):
        yield _container(x, base)
    with contextlib.suppress(AttributeError):
        if is_a(attributes := object.__getattribute__(x, "__dict__"), dict):
            yield _namespace(attributes, wanted)
    classes = [vars(each) for each in type(x).__mro__ if vars(each).get("__slots__")]
    if slots := {k: v for each in classes for k, v in each.items() if is_a(v, types.MemberDescriptorType)}:
        yield _descriptors(x, slots)


def generator_state(generator: Any) -> Any:
    """Return the state of a Python or NumPy random generator, or None for a `SystemRandom`, which has no state."""
    if is_a(generator, random.Random):
        return None if is_a(generator, random.SystemRandom) else generator.getstate()
    return generator.get_state(legacy=False) if hasattr(generator, "get_state") else generator.bit_generator.state


def rewind(generator: Any, state: Any) -> None:
    """Set a Python or NumPy random generator back to a state that `generator_state` returned."""
    if is_a(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if is_a(generator, random.Random) else generator.set_state)(state)


def summary(x: Any) -> object:
    """Return a fingerprint of `x` that is equal for equal values.

    It leaves out an object's members, which have fingerprints of their own, and it only samples a large array.
    """
    if type(x) in _CONTAINERS:
        return type(x).__name__
    if type(x) in _PLAIN:
        return repr(x)
    if is_a(x, np.ndarray):
        sample = x if x.nbytes <= LARGE_BYTES else x.flat[:: x.size // 4096]
        return x.shape, str(x.dtype), zlib.crc32(sample.tobytes())
    if is_a(x, GENERATORS):
        return json.dumps(generator_state(x), default=np.ndarray.tolist)
    if is_a(x, types.FunctionType):
        return x.__code__
    if is_a(x, type | types.ModuleType):
        return id(x)
    if is_a(x, (*_SERVICES, weakref.ref)) or not (is_atom(x) or next(holders_of(x), None) is None):
        return type(x).__name__
    return re.sub(r" at 0x\w+", "", repr(x))


def is_global_generator(x: object) -> bool:
    """Say whether `x` is the generator behind the functions of `random` or `np.random`, which all threads draw from."""
    return x is PYTHONS_GENERATOR or x is NUMPYS_GENERATOR


class Reached(NamedTuple):
    """This records one group of an object's members as the walk found it, so that the group can be restored."""

    path: str
    holder: Holder
    contents: Contents
    is_shared: bool


class PythonState:
    """This records every value that the `roots` lead to at this moment, by paths such as `encoder.calls`.

    Classes and Python modules cannot be copied, so a value that only they lead to is `shared` with the user: a class
    attribute, or a global of a method. A shared value is recorded only if the code, or `names`, mentions its name.
    `is_leaf` says which objects not to look into. `roots` holds the objects by the first part of their paths, and
    `summarize` gives the fingerprint by which a value is compared later.
    """

    def __init__(
        self,
        roots: Mapping[str, Any],
        is_leaf: Callable[[Any], bool] = lambda x: False,
        summarize: Callable[[Any], object] = summary,
        names: Collection[str] = (),
    ) -> None:
        self._is_leaf = is_leaf
        self._names = set(names)
        count = -1
        while count < len(self._names):  # code that a name leads to uses further names
            count = len(self._names)
            self._walk(roots)
        self.summaries = {path: summarize(x) for path, x in self.values.items()}
        self._generators = {path: generator_state(x) for path, x in self.values.items() if is_a(x, GENERATORS)}
        self._caches = [(x, x.cache_info().misses) for x in self.values.values() if _is_cached_function(x)]

    def _is_named(self, name: str) -> bool:
        return name in self._names or (str(name).startswith("__") and name != "__init__")

    def _walk(self, roots: Mapping[str, Any]) -> None:
        """Record the values that the roots lead to, breadth first. The roots' own values come before the
        shared ones.
        """
        self.values: dict[str, Any] = {}
        self.shared: dict[str, Any] = {}
        self.functions: list[Any] = []
        self._reached: list[Reached] = []
        own, shared = deque(roots.items()), deque[tuple[str, Any]]()
        seen: set[tuple[int, bool]] = set()
        while own or shared:
            is_shared = not own
            path, x = (own or shared).popleft()
            if is_global_generator(x):
                continue
            if is_shared:
                self.shared[path] = x
            self.values[path] = x
            if is_atom(x) or is_a(x, (np.ndarray, *GENERATORS)) or self._is_leaf(x) or (id(x), is_shared) in seen:
                continue
            seen.add((id(x), is_shared))
            if is_a(x, type | types.ModuleType) and not is_shared:
                shared.append((path, x))
                continue
            if is_a(x, types.FunctionType) and is_users(x):
                self.functions.append(x)
                self._names |= names_in(x.__code__)[1]
            elif is_a(x, types.FunctionType) and is_shared and "__wrapped__" not in vars(x):
                continue
            for cls in (x if is_a(x, type) else type(x)).__mro__:
                if (id(cls), False) not in seen:
                    seen.add((id(cls), False))
                    shared += [(cls.__qualname__, cls)] if is_users(cls) else []
            is_own = not is_shared or ((id(x), False) in seen and not is_a(x, type | types.ModuleType))
            for holder in holders_of(x) if is_own else holders_of(x, self._is_named):
                self._reached.append(Reached(path, holder, contents := holder.read(), is_shared))
                (shared if is_shared else own).extend((_joined(path, key), each) for key, each in contents.items())

    def changes(self, later: PythonState) -> list[str]:
        """Return the paths whose values differ in `later`, or that only one of the two states has."""
        paths = dict.fromkeys([*self.summaries, *later.summaries])
        return [path for path in paths if self.summaries.get(path, self) != later.summaries.get(path, self)]

    def restore(self, is_chosen: Callable[[str], bool]) -> None:
        """Put back, in the objects themselves, the values that the chosen paths had when this state was recorded.

        A chosen member that was added since is removed, and a chosen random generator is rewound. Writes into an array
        are not undone.
        """
        for path, holder, old, _ in self._reached:
            now = holder.read()
            new = {key: x for key, x in now.items() if key in old or not is_chosen(_joined(path, key))}
            new |= {key: x for key, x in old.items() if is_chosen(_joined(path, key))}
            if new.keys() != now.keys() or any(x is not now[key] for key, x in new.items()):
                holder.write(new)
        for path, state in self._generators.items():
            if is_chosen(path) and summary(self.values[path]) != self.summaries[path]:
                rewind(self.values[path], state)

    def replace(self, others: Mapping[int, Any]) -> None:
        """Replace each object whose id is a key of `others`, in every member that can be set and is not shared."""
        for _, holder, contents, is_shared in self._reached:
            if not is_shared and any(id(x) in others for x in contents.values()):
                holder.write({key: others.get(id(x), x) for key, x in contents.items()})

    def restore_shared(self) -> None:
        """Undo what a trace did to the user's globals and classes, and clear each `lru_cache` that the trace
        added to.
        """
        holders = {each.path for each in self._reached if each.is_shared}
        self.restore(lambda path: path in self.shared or path.rpartition(".")[0] in holders)
        for function, misses in self._caches:
            if function.cache_info().misses != misses:
                function.cache_clear()

    def shared_summaries(self) -> dict[str, object]:
        return {path: self.summaries[path] for path in self.shared}


def _is_cached_function(x: object) -> bool:
    return is_a(x, type(names_in))


def _joined(path: str, key: object) -> str:
    """Return the path of the member `key` of the object at `path`.

    A PyTorch module's own tables of layers and weights, such as `_modules`, do not show in a path.
    """
    name = str(key).replace(".", "_") if is_a(key, _PLAIN) else type(key).__name__
    owner, _, last = path.rpartition(".")
    return f"{owner if last in ('_modules', '_parameters', '_buffers') else path}.{name}".lstrip(".")
