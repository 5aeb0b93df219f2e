"""The entry point. It imports nothing heavy before it has taken care of Ctrl-C."""

import os
import signal
import sys
from types import FrameType

INTERRUPTED = 130


def _interrupt(number: int, frame: FrameType | None) -> None:
    """An extension module that is interrupted while it loads reports a broken install, so leave at once there."""
    while frame:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            os._exit(INTERRUPTED)
        frame = frame.f_back
    raise KeyboardInterrupt


def main() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)
    try:
        from graphc import progress
        from graphc.cli import main as cli

        progress.writes_logs = True
        cli.main()
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


if __name__ == "__main__":
    main()
