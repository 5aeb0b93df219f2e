"""Checks values against type annotations, for the attributes of ops and the arguments of layers."""

from __future__ import annotations

import types
import typing
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Literal

import numpy as np

from graphc.ir.dims import Sym, as_expression
from graphc.support.errors import GraphcError, UnknownSizeError, did_you_mean

_WORDS: dict[object, str] = {int: "a whole number", float: "a number", bool: "true or false", str: "a string"}
_CLASS_WORDS = {"Value": "a tensor", "Sym": "a dimension", "DType": "an element type", "NoneType": "none"}
_CLASS_WORDS |= {"ndarray": "an array", "Initializer": "an initializer", "TensorType": "a tensor type"}


annotations_of: Callable[[Any], dict[str, Any]] = cache(typing.get_type_hints)


def coerce(value: Any, annotation: Any, what: str) -> Any:
    """Return `value` in the form that `annotation` asks for, such as a tuple for a list, or an int for a NumPy integer.

    A value that does not fit raises a GraphcError, whose message calls the value `what`. If that value is an open size,
    the error is an UnknownSizeError.
    """
    try:
        return _coerce(value, annotation)
    except TypeError:
        if isinstance(value, Sym):
            raise UnknownSizeError(what, value.names) from None
        notes = did_you_mean(value, _literals(annotation)) if isinstance(value, str) else []
        raise GraphcError(f"{what} must be {_describe(annotation)}, not {value!r:.60}", notes=notes) from None


def _coerce(value: Any, annotation: Any) -> Any:
    """Convert `value` as `coerce` does, but raise a bare TypeError if it does not fit the annotation."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Sym):
        value = as_expression(value)
    if annotation is Any:
        return value
    if origin in (types.UnionType, typing.Union):
        for choice in arguments:
            try:
                return _coerce(value, choice)
            except TypeError:
                continue
    elif origin is Literal:
        if isinstance(value, str) and value in arguments:
            return value
    elif origin in (tuple, Sequence):
        if isinstance(value, tuple | list | range):
            repeated = origin is Sequence or arguments[-1] is Ellipsis
            if repeated or len(value) == len(arguments):
                return tuple(_coerce(item, arguments[0 if repeated else i]) for i, item in enumerate(value))
    elif annotation in (int, float):
        if isinstance(value, (int, annotation)) and not isinstance(value, bool):
            return annotation(value)
    elif isinstance(value, origin or annotation):
        return value
    raise TypeError


def _literals(annotation: Any) -> list[str]:
    """Return the strings of every `Literal` in the annotation."""
    if isinstance(annotation, str):
        return [annotation]
    return [word for argument in typing.get_args(annotation) for word in _literals(argument)]


def _describe(annotation: Any) -> str:
    """Return the annotation in plain words for an error message, such as "a whole number"."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        return " or ".join(dict.fromkeys(_describe(choice) for choice in arguments if choice is not type(None)))
    if origin is Literal:
        return " or ".join(f'"{word}"' for word in arguments)
    if origin in (tuple, Sequence):
        return f"a list (each item {_describe(arguments[0])})"
    name = (origin or annotation).__name__
    return _WORDS.get(annotation) or _CLASS_WORDS.get(name, f"a {name}")
