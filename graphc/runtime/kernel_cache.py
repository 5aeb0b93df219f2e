"""The user's cache of compiled kernels. Whatever is wrong with it, the kernels are compiled again.

A library is named by the hash of its bytes. For each kernel in it, a small file with the kernel's key holds that name.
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
    """Ranks want the same kernels at the same time. One compiles them, and the others then find them in the cache."""
    folder, deadline = cache.folder_for("kernels"), time.monotonic() + LONGEST_WAIT
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            while folder and time.monotonic() < deadline:
                if stack.enter_context(holding(folder / f"{key}.lock")):
                    break
                time.sleep(0.02)
        yield


def library_name(folder: Path, key: str) -> str | None:
    with contextlib.suppress(OSError):
        if re.fullmatch(rb"[0-9a-f]{32}\.so", name := (folder / key).read_bytes()):
            cache.mark_used(folder / key)
            cache.mark_used(folder / name.decode())
            return name.decode()
    return None


def is_whole(library: Path) -> bool:
    """Loading a damaged library could crash the process."""
    with contextlib.suppress(OSError):
        return _name_of(library.read_bytes()) == library.name
    return False


def keep(folder: Path, library: Path, keys: Iterable[str]) -> Path | None:
    """Where the library is now, or None if the cache cannot take it. Any number of processes may do this at once."""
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
