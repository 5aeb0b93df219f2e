"""Keeps the table of the functions that the language and `gc.nn` share, and checks the arguments of their calls."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar, cast

import graphc.ops  # noqa: F401  (fills OPS)
from graphc.frontend.library.habits import refuse_input_size
from graphc.frontend.library.splitting import with_split
from graphc.frontend.tracing import TRACING, current_emitter
from graphc.ir import OPS
from graphc.ir.attributes import annotations_of, coerce
from graphc.support.discovery import enter_once
from graphc.support.errors import GraphcError, unknown

FUNCTIONS: dict[str, Callable[..., Any]] = {}

Function = TypeVar("Function", bound=Callable[..., Any])


def bind_arguments(
    name: str, signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Return a call's arguments by parameter name, without defaults. A call that does not fit is a `GraphcError`."""
    for keyword in kwargs:
        if keyword not in signature.parameters:
            error = unknown("argument", keyword, signature.parameters)
            raise GraphcError(f"{name} has no argument '{keyword}'", notes=error.notes)
    try:
        return dict(signature.bind(*args, **kwargs).arguments)
    except TypeError as error:
        raise GraphcError(
            f"in the call of {name}: {error}", notes=[f"it takes ({', '.join(signature.parameters)})"]
        ) from None


def _call(name: str, split: Any, arguments: Iterable[Any], call: Callable[[], Any]) -> Any:
    """Run `call`, the body of the library function `name`, and return its result.

    The body sees open sizes as plain dimensions, and not as the user's code does. `split`, unless it is None, says for
    each tensor among `arguments` into how many parts each axis is divided among the ranks.
    """
    emitter = TRACING.get(None)  # initializers are made outside of traces too
    with emitter.called_by(user_code=False) if emitter else nullcontext():
        return call() if split is None else with_split(cast(Any, current_emitter()), name, split, arguments, call)


def function(name: str | None = None) -> Callable[[Function], Function]:
    """Return a decorator that adds a function to the library, and checks each call's arguments against its annotations.

    The library's name for it is `name`, by default the function's own. The decorated function also takes the keyword
    `split`, which says how ranks divide its operands.
    """

    def enter(body: Function) -> Function:
        public = name or body.__name__
        signature = inspect.signature(body)

        @functools.wraps(body)
        def checked(*args: Any, split: Any = None, **kwargs: Any) -> Any:
            given, wanted = bind_arguments(public, signature, args, kwargs), annotations_of(body)
            values = {key: coerce(value, wanted[key], f"'{key}' of {public}") for key, value in given.items()}
            refuse_input_size(public, dict(itertools.islice(values.items(), len(args))))
            return _call(public, split, values.values(), lambda: body(**values))

        enter_once(FUNCTIONS, public, cast(Callable[..., Any], checked))
        return cast(Function, checked)

    return enter


@functools.cache
def _from_op(op_name: str) -> Callable[..., Any]:
    """Return a library function that emits this op. It takes the op's operands, and then its attributes."""
    cls = OPS[op_name]
    kind, fields = inspect.Parameter.POSITIONAL_OR_KEYWORD, dataclasses.fields(cls)
    defaults = {f.name: inspect.Parameter.empty if f.default is dataclasses.MISSING else f.default for f in fields}
    parameters = [inspect.Parameter(name, kind) for name in cls.operands]
    signature = inspect.Signature(parameters + [inspect.Parameter(n, kind, default=d) for n, d in defaults.items()])

    def call(*args: Any, split: Any = None, **kwargs: Any) -> Any:
        given = bind_arguments(cls.name, signature, args, kwargs)
        operands = [given.pop(name) for name in cls.operands]
        attributes = {k: coerce(v, annotations_of(cls)[k], f"'{k}' of {cls.name}") for k, v in given.items()}
        return _call(cls.name, split, operands, lambda: current_emitter().emit(cls(**attributes), *operands))

    call.__name__, cast(Any, call).__signature__ = cls.name, signature
    if not str(cls.__doc__).startswith(f"{cls.__name__}("):  # what dataclass writes for lack of a docstring
        call.__doc__ = cls.__doc__
    return call


def lookup(name: str) -> Callable[..., Any] | None:
    """Return the library function or public op of this name, or None if there is neither."""
    if name in FUNCTIONS:
        return FUNCTIONS[name]
    return _from_op(name) if name in OPS and OPS[name].public else None


def names() -> list[str]:
    return sorted({*FUNCTIONS, *(name for name, cls in OPS.items() if cls.public)})
