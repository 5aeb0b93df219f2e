"""Takes locks on files, which the system releases when their process ends in any way."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # what some network file systems answer


@contextlib.contextmanager
def holding(path: Path) -> Iterator[bool]:
    """Try to lock the file at `path` without waiting, and yield whether this caller got the lock.

    The block runs either way. The file is made for the lock, and a caller that got the lock removes the file and
    releases the lock on exit. Where the file system has no locks, every caller gets it. It raises OSError if the file
    cannot be made.
    """
    import filelock  # it is slow to import, and most runs lock nothing

    path.touch()  # to the library, a file that cannot be made is one that is locked
    lock, process = filelock.FileLock(path, blocking=False, thread_local=False, fallback_to_soft=False), os.getpid()
    is_ours = True
    try:
        lock.acquire()
    except filelock.Timeout:
        is_ours = False
    except OSError as error:
        if error.errno not in NO_LOCKS:
            raise
    try:
        yield is_ours
    finally:
        if is_ours and os.getpid() == process:  # a forked child does not inherit the lock
            with contextlib.suppress(OSError):  # on Windows an open file stays, and the library removes it
                path.unlink()
            lock.release()
