"""Layers and ops for builder functions: the same ones, by the same names, as in the language."""

import typing

from graphc import errors
from graphc.frontend import dropout as _dropout  # noqa: F401  (these four enter their functions in the library)
from graphc.frontend import layers as _layers  # noqa: F401
from graphc.frontend import library
from graphc.frontend import losses as _losses  # noqa: F401
from graphc.frontend import resize as _resize  # noqa: F401


class UnknownLayerError(errors.GraphcError, AttributeError):
    """Both, so that `hasattr` works and a typo reads like any other error in a model."""


def __getattr__(name: str) -> typing.Callable[..., typing.Any]:
    if found := library.lookup(name):
        return found
    raise UnknownLayerError(f"gc.nn has no '{name}'", notes=errors.did_you_mean(name, library.names()))


def __dir__() -> list[str]:
    return library.names()
