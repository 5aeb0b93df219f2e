"""This process's memory: how much it can still take, and how it gives back what it no longer uses."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# For each version of control groups: the files with the limit and the usage, and the statistic of reclaimable cache.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", "(?:in)?active_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_(?:in)?active_file"),
)


def available_bytes(root: Path = Path("/")) -> int | None:
    """Free memory and swap, or less under a container's or a process's limit. None where the system does not say."""
    return min(_rooms(root), default=None)


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except (OSError, ValueError):
        return ""


def _sum(name: str, path: Path) -> int:
    return sum(map(int, re.findall(rf"^{name}:?\s+(\d+)", _text(path), re.MULTILINE)))


def _rooms(root: Path) -> Iterator[int]:
    if free := _sum("(?:MemAvailable|SwapFree)", root / "proc/meminfo"):
        yield free * 1024
    if limit := _sum("Max address space", root / "proc/self/limits"):
        yield max(0, limit - _sum("VmSize", root / "proc/self/status") * 1024)
    for controller, limit_file, usage_file, cache in _CGROUP_FILES:
        own = re.search(rf"^\d+:{controller}:/(.*)", _text(root / "proc/self/cgroup"), re.MULTILINE)
        group = Path(own[1] if own else "")
        for folder in (root / "sys/fs/cgroup" / controller / each for each in (group, *group.parents)):
            if limit := _number(folder / limit_file):
                yield max(0, limit - _number(folder / usage_file) + _sum(cache, folder / "memory.stat"))


def _number(path: Path) -> int:
    """0 for "max", or for no file."""
    return int(text) if (text := _text(path).strip()).isdecimal() else 0


def release_free_memory() -> None:
    """glibc keeps the pages that compiling has freed, which would count on top of the arena."""
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError, OSError):
            ctypes.CDLL(None).malloc_trim(0)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Graphs have no cycles, yet Python's collector would walk all their nodes again and again as more are made."""
    if was_on := gc.isenabled():  # if it is off, another thread may be about to turn it on for good
        gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
