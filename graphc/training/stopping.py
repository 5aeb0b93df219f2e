"""Turns Ctrl-C and SIGTERM into a request that a run of `fit` ends after its step."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypeVar

from graphc.support.signals import handled

Item = TypeVar("Item")
PATIENCE = 2.0  # seconds that a run which is to stop waits for a batch; the signal may have ended the loader's workers


class StopRequest:
    """Notes the first Ctrl-C or SIGTERM. A second signal raises KeyboardInterrupt, as soon as the state is whole."""

    def __init__(self, may_leave_a_loader: bool) -> None:
        """`may_leave_a_loader` lets a run that is to stop give up waiting for a batch.

        Ranks may not, since all must stop at the same step.
        """
        self.signal: int | None = None
        self._handlers: dict[int, Any] = {}  # the program's own
        self._waiting_since: float | None = None
        self._ended = threading.Event()
        may_leave_a_loader &= hasattr(signal, "pthread_kill")
        self._watchdog = threading.Thread(target=self._watch, daemon=True) if may_leave_a_loader else None

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Handle SIGINT and SIGTERM during the block.

        The program's own handlers are put back at its end. On any thread but the main one, no signal is handled.
        """
        with handled([signal.SIGINT, signal.SIGTERM], self._note) as self._handlers:
            try:
                yield
            finally:
                self._ended.set()
                if self._watchdog and self._watchdog.is_alive():
                    self._watchdog.join()

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.signal:
            raise KeyboardInterrupt
        self.signal = number
        if self._watchdog:
            self._watchdog.start()

    def _watch(self) -> None:
        """Send the main thread a second signal once it has waited longer than `PATIENCE` for a batch."""
        while not self._ended.wait(PATIENCE / 10):
            if (since := self._waiting_since) and time.monotonic() - since > PATIENCE:
                signal.pthread_kill(threading.main_thread().ident or 0, self.signal or signal.SIGINT)
                return

    def fetching(self, items: Iterator[Item]) -> Iterator[Item]:
        """Yield the items, but do not wait long for one once the run is to stop.

        After a signal, a wait of over `PATIENCE` seconds ends in KeyboardInterrupt, if the run may leave a loader.
        """
        try:
            self._waiting_since = time.monotonic()
            for item in items:
                self._waiting_since = None
                yield item
                self._waiting_since = time.monotonic()
        finally:
            self._waiting_since = None

    def pass_on(self) -> None:
        """Call the handler that the program itself has for the signal, if it has one."""
        handler = self._handlers.get(self.signal or 0)
        if callable(handler) and handler is not signal.default_int_handler:
            handler(self.signal, None)
