"""Starts the `graphc` command. It imports nothing heavy before it has set the handlers of Ctrl-C and SIGTERM."""

import os
import signal
import sys
from types import FrameType

INTERRUPTED = 130


class Terminated(BaseException):
    """This is raised when SIGTERM arrives, so that the command removes its temporary files as the stack unwinds."""


def _terminate(number: int, frame: FrameType | None) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a second one ends the process at once
    if _is_importing(frame):
        signal.raise_signal(signal.SIGTERM)
    raise Terminated


def _interrupt(number: int, frame: FrameType | None) -> None:
    if _is_importing(frame):
        os._exit(INTERRUPTED)
    raise KeyboardInterrupt


def _is_importing(frame: FrameType | None) -> bool:
    """Say whether the frame runs inside an import.

    An extension module that is interrupted while it loads reports a broken install, so the handlers exit at once there.
    """
    while frame:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            return True
        frame = frame.f_back
    return False


def main() -> None:
    """Run the command line. Ctrl-C ends it with the status 130, and SIGTERM ends it by that signal after
    cleaning up.
    """
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _terminate)
    try:
        from graphc.cli import main as cli
        from graphc.support import progress

        progress.writes_logs = True
        cli.main()
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except Terminated:
        signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    main()
