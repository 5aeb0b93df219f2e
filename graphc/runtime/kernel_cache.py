"""This module keeps compiled kernels in the user's cache. If anything is wrong there, they are compiled again.

A library is named by the hash of its bytes. For each kernel in it, a small file named by the kernel's key holds the
library's name.
"""

from __future__ import annotations

import contextlib
import hashlib
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from graphc.runtime import cache
from graphc.support.errors import GraphcError
from graphc.support.files import replacing
from graphc.support.locks import holding

LONGEST_WAIT = 60  # seconds, for another process that may have been stopped


@contextlib.contextmanager
def taking_turns(key: str) -> Iterator[None]:
    """Hold a lock on `key` among processes during the block. After `LONGEST_WAIT`, or with no cache, go on without it.

    Ranks want the same kernels at the same time. One rank compiles them, and the others then find them in the cache.
    """
    folder, deadline = cache.folder_for("kernels"), time.monotonic() + LONGEST_WAIT
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            while folder and time.monotonic() < deadline:
                if stack.enter_context(holding(folder / f"{key}.lock")):
                    break
                time.sleep(0.02)
        yield


def library_name(folder: Path, key: str) -> str | None:
    """Return the name of the cached library that holds a kernel and mark both as used, or None for an unknown key."""
    with contextlib.suppress(OSError):
        if re.fullmatch(rb"[0-9a-f]{32}\.so", name := (folder / key).read_bytes()):
            cache.mark_used(folder / key)
            cache.mark_used(folder / name.decode())
            return name.decode()
    return None


def is_whole(library: Path) -> bool:
    """Say whether a library's bytes match the hash in its name. Loading a damaged library could crash the process."""
    with contextlib.suppress(OSError):
        return _name_of(library.read_bytes()) == library.name
    return False


def keep(folder: Path, library: Path, keys: Iterable[str]) -> Path | None:
    """Copy a library into the cache under the keys of its kernels, and return its path there.

    Return None if the cache cannot take it. Any number of processes may do this at once.
    """
    with contextlib.suppress(GraphcError, OSError):
        contents = library.read_bytes()
        kept = folder / _name_of(contents)
        with replacing(kept) as temporary:
            size = temporary.write_bytes(contents)
        for key in keys:  # a reader checks what it finds here, so half a name does no harm
            size += (folder / key).write_text(kept.name)
        cache.count_new(size)
        return kept
    return None


def _name_of(contents: bytes) -> str:
    return f"{hashlib.sha256(contents).hexdigest()[:32]}.so"
