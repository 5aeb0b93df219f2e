"""Layers and ops for builder functions: the same ones, by the same names, as in the language."""

import typing

from graphc.frontend.library import registry
from graphc.support import discovery, errors

discovery.import_all("graphc.frontend.library")


class UnknownLayerError(errors.GraphcError, AttributeError):
    """Both, so that `hasattr` works and a typo reads like any other error in a model."""


def __getattr__(name: str) -> typing.Callable[..., typing.Any]:
    if found := registry.lookup(name):
        return found
    raise UnknownLayerError(f"gc.nn has no '{name}'", notes=errors.did_you_mean(name, registry.names()))


def __dir__() -> list[str]:
    return registry.names()
