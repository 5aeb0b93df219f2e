"""Keeps track of the current builder, to which the layers and ops that a model calls add their nodes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from graphc.ir import Emitter
from graphc.support.errors import GraphcError

TRACING: ContextVar[Emitter] = ContextVar("the builder of the model that is being traced")


def current_emitter() -> Emitter:
    """Return the builder of the model that is being traced. Outside a trace, this is an error."""
    emitter = TRACING.get(None)
    if emitter is None:
        raise GraphcError("layers and ops work only inside a builder function, called by gc.load")
    return emitter


@contextmanager
def tracing(emitter: Emitter) -> Iterator[None]:
    """Make `emitter` the current builder while the block runs."""
    token = TRACING.set(emitter)
    try:
        yield
    finally:
        TRACING.reset(token)
