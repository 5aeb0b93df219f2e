"""Says which builder the layers and ops that a model calls add their nodes to."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from graphc.ir import Emitter
from graphc.support.errors import GraphcError

TRACING: ContextVar[Emitter] = ContextVar("the builder of the model that is being traced")


def current_emitter() -> Emitter:
    emitter = TRACING.get(None)
    if emitter is None:
        raise GraphcError("layers and ops work only inside a builder function, called by gc.load")
    return emitter


@contextmanager
def tracing(emitter: Emitter) -> Iterator[None]:
    token = TRACING.set(emitter)
    try:
        yield
    finally:
        TRACING.reset(token)
