"""`gc.nn` offers builder functions the same layers and ops as the language has, by the same names."""

import typing

from graphc.frontend.library import registry
from graphc.support import discovery, errors

discovery.import_all("graphc.frontend.library")


class UnknownLayerError(errors.GraphcError, AttributeError):
    """`gc.nn` has no layer or op of the name that was asked for.

    It is an `AttributeError` so that `hasattr` works, and a `GraphcError` so that a typo reads like any other error in
    a model.
    """


def __getattr__(name: str) -> typing.Callable[..., typing.Any]:
    if found := registry.lookup(name):
        return found
    raise UnknownLayerError(f"gc.nn has no '{name}'", notes=errors.did_you_mean(name, registry.names()))


def __dir__() -> list[str]:
    return registry.names()
