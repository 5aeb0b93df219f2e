"""This module manages the user's cache folder, whose entries carry a checksum and whose size has a limit.

`GRAPHC_CACHE` sets the limit, or turns the cache off. A bad value there is an error, but a failure to read or keep an
entry is not: the entry is made again.
"""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
from pathlib import Path
from typing import NamedTuple

import platformdirs

from graphc.support.errors import GraphcError
from graphc.support.files import replacing
from graphc.support.units import parse_bytes

VARIABLE, USUAL_LIMIT = "GRAPHC_CACHE", "1GiB"
KINDS = ("programs", "kernels", "cubins", "verdicts")  # a folder each
ZIG = "zig"  # the folder of the runtimes that zig builds, once for each platform. No limit trims it
SHARE_KEPT = 0.8  # of the limit, once it is passed; so the next entries fit without more removals
CHECKSUM_BYTES = 32
TALLY_UNIT = 1024


class Entry(NamedTuple):
    """Describes one file in the cache. Entries sort from the least recently used on."""

    last_use: float
    size: int
    path: str


def limit_bytes() -> int:
    """Return the cache's limit in bytes, or 0 if the cache is off."""
    text = os.environ.get(VARIABLE) or USUAL_LIMIT
    try:
        return 0 if text.lower() == "off" else parse_bytes(text)
    except GraphcError:
        raise GraphcError(f"{VARIABLE} must be 'off' or a size such as {USUAL_LIMIT}, not {text!r:.40}") from None


def root() -> Path:
    """Return the cache's folder. Raise an error if the user has no home."""
    try:
        return platformdirs.user_cache_path("graphc", appauthor=False)
    except RuntimeError as error:
        raise GraphcError(f"there is no folder for the cache: {error}") from None


def folder_for(kind: str) -> Path | None:
    """Return the cache's folder for one kind of entry, creating it if needed.

    Return None if the cache is off, the folder cannot be made, or other users could put code in it.
    """
    if not limit_bytes():
        return None
    try:
        folder = root() / kind
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except (OSError, GraphcError):
        return None
    is_private = not hasattr(os, "getuid") or (status.st_uid in (0, os.getuid()) and not status.st_mode & 0o022)
    return folder if is_private else None


def read(kind: str, key: str) -> bytes | None:
    """Return an entry's contents and mark it as used, or return None if it is missing or damaged."""
    with contextlib.suppress(OSError):
        if folder := folder_for(kind):
            stored = (folder / key).read_bytes()
            if stored[:CHECKSUM_BYTES] == _checksum(key, contents := stored[CHECKSUM_BYTES:]):
                mark_used(folder / key)
                return contents
    return None


def write(kind: str, key: str, contents: bytes) -> None:
    """Store an entry with its checksum, atomically. Do nothing if the cache cannot take it."""
    if folder := folder_for(kind):
        with contextlib.suppress(GraphcError), replacing(folder / key) as temporary:
            temporary.write_bytes(_checksum(key, contents) + contents)
        count_new(CHECKSUM_BYTES + len(contents))


def _checksum(key: str, contents: bytes) -> bytes:
    """Return an entry's checksum. It covers the key, so that a file under another entry's name counts as damaged."""
    return hashlib.sha256(key.encode() + contents).digest()


def mark_used(path: Path) -> None:
    """Set a file's modification time to now, which makes it the last to be trimmed. A failure is ignored."""
    with contextlib.suppress(OSError):
        os.utime(path)


def entries(kind: str) -> list[Entry]:
    found = []
    with contextlib.suppress(OSError), os.scandir(root() / kind) as files:
        for file in files:
            with contextlib.suppress(OSError):  # another process has just removed it
                status = file.stat()
                found.append(Entry(status.st_mtime, status.st_size, file.path))
    return found


def count_new(size: int) -> None:
    """Count bytes that were added to the cache, and trim it if it may have passed its limit.

    Listing a full cache takes longer than compiling a kernel. So a tally, a file that any number of processes can
    append to, has a byte for each KiB of the cache.
    """
    if not (folder := folder_for("tally")):
        _trim()
        return
    with contextlib.suppress(OSError), (folder / "kib").open("ab") as tally:
        is_new = not tally.tell()
        tally.write(bytes(math.ceil(size / TALLY_UNIT)))
        if is_new or tally.tell() * TALLY_UNIT > limit_bytes():
            tally.truncate(math.ceil(_trim() / TALLY_UNIT))


def _trim() -> int:
    """Remove the least recently used entries if the cache is past its limit, and return the bytes that are left.

    It removes entries until the cache is down to `SHARE_KEPT` of the limit.
    """
    all_entries = sorted(entry for kind in KINDS for entry in entries(kind))
    total = sum(entry.size for entry in all_entries)
    if total > limit_bytes():
        for entry in all_entries:
            if total > SHARE_KEPT * limit_bytes() and remove(entry):
                total -= entry.size
    return total


def remove(entry: Entry) -> bool:
    """Delete an entry, and say whether that worked. A process that has loaded a deleted library can still use it."""
    with contextlib.suppress(OSError):
        os.unlink(entry.path)
        return True
    return False
