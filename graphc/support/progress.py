"""Says on stderr what a long compile is doing."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

QUIET_SECONDS = 2  # a shorter compile shows nothing
LOG_SECONDS = 10  # between two lines, where stderr is no terminal
ERASE_LINE = "\r\x1b[K"
writes_logs = False  # the command line sets this; a library should not fill its caller's log


class _Compile(threading.local):
    """Holds the progress of the compile that is running on this thread. `start` is None while there is none."""

    start: float | None = None
    activity = ""
    logged_at = 0.0
    has_open_line = False


_current = _Compile()


@contextlib.contextmanager
def shown(activity: str = "compiling") -> Iterator[None]:
    """Show on stderr the steps that the block reports through `step`, once it has run for QUIET_SECONDS.

    Each line starts with `activity`. On a terminal, the line is erased at the end. Elsewhere, lines are written only if
    `writes_logs` is set. A nested block changes nothing.
    """
    if _current.start is not None:
        yield
        return
    _current.start = _current.logged_at = time.monotonic()
    _current.activity = activity
    try:
        yield
    finally:
        if _current.has_open_line:
            _write(ERASE_LINE)
        _current.start, _current.has_open_line = None, False


def step(what: str) -> None:
    """Report that the compile is now doing `what`. This shows only inside a `shown` block that has run long enough."""
    now = time.monotonic()
    if _current.start is None or now - _current.start < QUIET_SECONDS:
        return
    line = f"{_current.activity}, {now - _current.start:.0f} s so far: {what}"
    if sys.stderr and sys.stderr.isatty():
        _current.has_open_line = True
        _write(ERASE_LINE + line)
    elif writes_logs and now - _current.logged_at >= LOG_SECONDS:
        _current.logged_at = now
        _write(line + "\n")


def _write(text: str) -> None:
    with contextlib.suppress(OSError):
        print(text, end="", file=sys.stderr, flush=True)
