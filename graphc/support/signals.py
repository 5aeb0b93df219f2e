"""Controls when Python's signal handlers run, since one that ran inside a step would see or leave half an update."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enum lookups, which cost a small step 4%
import itertools
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import FrameType
from typing import Any

Handler = Callable[[int, FrameType | None], Any]
NUMBERS = tuple(sorted(map(int, signal.valid_signals())))

_NOTHING = nullcontext()
_replaced: list[dict[int, Any]] = []  # the handlers that graphc's own have replaced for now, the outermost first


def _is_main_thread() -> bool:
    """Say whether this is the main thread, the only one on which Python runs signal handlers or lets them be set."""
    return threading.get_ident() == threading.main_thread().ident


def _replace(numbers: Iterable[int], handler: Handler, previous: dict[int, Any]) -> None:
    """Set `handler` for these signals, and record the handlers that it replaces in `previous`."""
    _replaced.append(previous)
    for number in numbers:
        if (earlier := _signal.getsignal(number)) is not None:  # Python cannot put back one that C code set
            previous[number] = earlier
            _signal.signal(number, handler)


def _put_back(handler: Handler, previous: dict[int, Any]) -> None:
    """Restore the `previous` handler of each signal that `handler` still handles."""
    _replaced[:] = [each for each in _replaced if each is not previous]
    for number, earlier in previous.items():
        if _signal.getsignal(number) is handler:  # else the block has set one of its own
            _signal.signal(number, earlier)


@contextmanager
def handled(numbers: Iterable[int], handler: Handler) -> Iterator[dict[int, Any]]:
    """Give these signals to `handler` during the block, and yield the handlers that it replaces, by signal number.

    A process that is forked meanwhile starts with the replaced handlers, and not with `handler`. On any thread but the
    main one, nothing is replaced.
    """
    previous: dict[int, Any] = {}
    if not _is_main_thread():
        yield previous
        return
    try:
        _replace(numbers, handler, previous)
        yield previous
    finally:
        _put_back(handler, previous)


class _Hold:
    """Stands in for every Python signal handler, and keeps the signals that arrive while it is closed."""

    current: _Hold | None = None

    def __init__(self) -> None:
        self.is_closed, self._outer = False, _Hold.current
        self._handlers: dict[int, Handler] = {}
        self._arrived: list[tuple[int, FrameType | None]] = []

    def __enter__(self) -> None:
        try:
            _replace(itertools.compress(NUMBERS, map(callable, map(_signal.getsignal, NUMBERS))), self, self._handlers)
            _Hold.current, self.is_closed = self, True
        except BaseException:  # a handler has raised before all were replaced
            self.__exit__()
            raise

    def __exit__(self, *error: object) -> None:
        try:
            _Hold.current = self._outer
            _put_back(self, self._handlers)
        finally:
            self.open()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.is_closed:
            self._arrived.append((number, frame))
        else:
            self._handlers[number](number, frame)

    def open(self) -> None:
        """Run the handler of each signal that has arrived, even after one of them has raised."""
        self.is_closed = False
        if self._arrived:
            with ExitStack() as calls:
                while self._arrived:
                    calls.callback(self, *self._arrived.pop())


def held() -> AbstractContextManager[None]:
    """Make every Python signal handler wait for the end of the block, Ctrl-C's included.

    On exit, the handlers run for the signals that have arrived. Inside another such block, or on any thread but the
    main one, it does nothing.
    """
    is_held = _Hold.current is not None and _Hold.current.is_closed
    return _NOTHING if is_held or not _is_main_thread() else _Hold()


@contextmanager
def released() -> Iterator[None]:
    """Let handlers run during a part of a `held` block that is long and changes no state, such as compiling.

    The handlers of signals that are waiting run on entry, and on exit signals are held again. Outside a `held` block,
    or on any thread but the main one, it does nothing.
    """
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
    """Before a fork, block the signals whose handlers graphc has replaced.

    Python forgets a signal that reaches a new child before its handlers are back, so such a signal has to wait.
    """
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {number for each in _replaced for number in each})


def _unblock_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _restore_handlers() -> None:
    """In a forked child, put back every handler that graphc has replaced, and then unblock the signals."""
    _Hold.current = None
    while _replaced:
        for number, handler in _replaced.pop().items():
            _signal.signal(number, handler)
    _unblock_signals()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_block_signals, after_in_parent=_unblock_signals, after_in_child=_restore_handlers)
