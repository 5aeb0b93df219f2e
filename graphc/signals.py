"""Holds back Ctrl-C and SIGTERM, which inside a step would leave half an update."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enum lookups, which cost a small step 4%
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


def ctrl_c_would_interrupt() -> bool:
    """False where the host program handles or ignores it."""
    return _signal.getsignal(signal.SIGINT) is signal.default_int_handler


@contextmanager
def deferred(*numbers: signal.Signals) -> Iterator[list[int]]:
    """Collect these signals in a list. A second one raises KeyboardInterrupt at once."""
    received: list[int] = []

    def collect(number: int, frame: object) -> None:
        if received:
            raise KeyboardInterrupt
        received.append(number)

    is_main = threading.current_thread() is threading.main_thread()  # no other thread gets signals
    previous = {number: _signal.signal(number, collect) for number in numbers if is_main}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            _signal.signal(number, handler)
