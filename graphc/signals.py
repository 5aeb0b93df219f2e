"""Controls when Python's signal handlers run, since one that ran inside a step would see or leave half an update."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enum lookups, which cost a small step 4%
import itertools
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

Handler = Callable[[int, FrameType | None], Any]
NUMBERS = tuple(sorted(map(int, signal.valid_signals())))

_replaced: list[dict[int, Any]] = []  # the handlers that graphc's own have replaced for now, the outermost first


def _is_main_thread() -> bool:
    """Python runs handlers, and lets them be set, on no other thread."""
    return threading.get_ident() == threading.main_thread().ident


@contextmanager
def handled(numbers: Iterable[int], handler: Handler) -> Iterator[dict[int, Any]]:
    """Give these signals to `handler` during the block, and yield the handlers that it replaces.

    A process that is forked meanwhile starts with those, and not with `handler`.
    """
    previous: dict[int, Any] = {}
    if not _is_main_thread():
        yield previous
        return
    _replaced.append(previous)
    try:
        for number in numbers:
            if (earlier := _signal.getsignal(number)) is not None:  # Python cannot put back one that C code set
                previous[number] = earlier
                _signal.signal(number, handler)
        yield previous
    finally:
        _replaced[:] = [each for each in _replaced if each is not previous]
        for number, earlier in previous.items():
            if _signal.getsignal(number) is handler:  # else the block has set one of its own
                _signal.signal(number, earlier)


class _Hold:
    """Stands in for every Python signal handler, and keeps the signals that arrive while it is closed."""

    current: _Hold | None = None

    def __init__(self) -> None:
        numbers = itertools.compress(NUMBERS, map(callable, map(_signal.getsignal, NUMBERS)))
        self.handlers: dict[int, Handler] = {number: _signal.getsignal(number) for number in numbers}
        self.is_closed = False
        self._arrived: list[tuple[int, FrameType | None]] = []

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.is_closed:
            self._arrived.append((number, frame))
        else:
            self.handlers[number](number, frame)

    def open(self) -> None:
        """Run the handler of each signal that has arrived, even after one of them has raised."""
        self.is_closed = False
        if self._arrived:
            with ExitStack() as calls:
                while self._arrived:
                    calls.callback(self, *self._arrived.pop())


@contextmanager
def held() -> Iterator[None]:
    """Make every Python signal handler wait for the end of the block, Ctrl-C's included."""
    outer = _Hold.current
    if not _is_main_thread() or (outer and outer.is_closed):
        yield
        return
    hold = _Hold()
    try:
        with handled(hold.handlers, hold):
            _Hold.current, hold.is_closed = hold, True
            yield
    finally:
        _Hold.current = outer
        hold.open()


@contextmanager
def released() -> Iterator[None]:
    """Let handlers run during a part of a `held` block that is long and changes no state, such as compiling."""
    hold = _Hold.current
    if not _is_main_thread() or not hold or not hold.is_closed:
        yield
        return
    try:
        hold.open()
        yield
    finally:
        hold.is_closed = True


_forking = threading.local()


def _block_signals() -> None:
    """Python forgets a signal that reaches a new child before its handlers are back, so such a signal has to wait."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {number for each in _replaced for number in each})


def _unblock_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _restore_handlers() -> None:
    _Hold.current = None
    while _replaced:
        for number, handler in _replaced.pop().items():
            _signal.signal(number, handler)
    _unblock_signals()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_block_signals, after_in_parent=_unblock_signals, after_in_child=_restore_handlers)
