"""This module finds how much memory and how many cores the process may use, and gives freed memory back."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from graphc.support import progress

# For each version of control groups: the files with the limit and the usage, and the statistic of reclaimable cache.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", "(?:in)?active_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_(?:in)?active_file"),
)


def available_bytes(root: Path = Path("/")) -> int | None:
    """Return the free memory and swap, or less under a limit of the container or the process.

    None means that the system does not say. `root` is the folder under which `proc` and `sys` are read.
    """
    return min(_rooms(root), default=None)


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except (OSError, ValueError):
        return ""


def _sum(name: str, path: Path) -> int:
    """Return the sum of the numbers on the file's lines that start with the pattern `name`, or 0 if there are none."""
    return sum(map(int, re.findall(rf"^{name}:?\s+(\d+)", _text(path), re.MULTILINE)))


def _rooms(root: Path) -> Iterator[int]:
    """Yield the bytes that are left under each limit: the system's memory, the process's limits and its
    control groups.
    """
    if free := _sum("(?:MemAvailable|SwapFree)", root / "proc/meminfo"):
        yield free * 1024
    for name, usage in ("Max address space", "VmSize"), ("Max data size", "VmData"):
        if limit := _sum(name, root / "proc/self/limits"):
            yield max(0, limit - _sum(usage, root / "proc/self/status") * 1024)
    for controller, limit_file, usage_file, cache in _CGROUP_FILES:
        for folder in _cgroups(root, controller):
            if limit := _number(folder / limit_file):
                yield max(0, limit - _number(folder / usage_file) + _sum(cache, folder / "memory.stat"))


def _cgroups(root: Path, controller: str) -> list[Path]:
    """Return the folders of this process's control group and of its ancestors. For version 2, `controller` is empty."""
    names = rf"(?:\w+,)*{controller}(?:,\w+)*"
    own = re.search(rf"^\d+:{names}:/(.*)", _text(root / "proc/self/cgroup"), re.MULTILINE)
    group = Path(own[1] if own else "")
    return [root / "sys/fs/cgroup" / controller / each for each in (group, *group.parents)]


def allowed_cpus() -> list[int]:
    """Return the numbers of the logical CPUs on which this process may run."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def usable_cores(root: Path = Path("/")) -> int:
    """Return the number of physical cores that this process may run on, or fewer under a container's limit on CPU time.

    `root` is the folder under which `proc` and `sys` are read.
    """
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = {_text(root / topology.format(cpu)) or cpu for cpu in allowed_cpus()}
    quotas = [_text(folder / "cpu.max") for folder in _cgroups(root, "")]
    quotas += [_text(each / "cpu.cfs_quota_us") + _text(each / "cpu.cfs_period_us") for each in _cgroups(root, "cpu")]
    limits = [re.fullmatch(r"(\d+)\s+([1-9]\d*)\s*", quota) for quota in quotas]  # "max" and -1 mean none
    return max(1, min([len(cores), *(math.ceil(int(each[1]) / int(each[2])) for each in limits if each)]))


def _number(path: Path) -> int:
    """Return the number that a file holds, or 0 if the file is missing or says "max"."""
    return int(text) if (text := _text(path).strip()).isdecimal() else 0


def release_free_memory() -> None:
    """Give the heap's free pages back to the system.

    glibc would keep the pages that compiling has freed, and they would count on top of the arena.
    """
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError, OSError):
            ctypes.CDLL(None).malloc_trim(0)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Show progress and pause Python's garbage collector for a block that compiles.

    The collector would walk all nodes again and again as more are made.
    """
    if was_on := gc.isenabled():  # if it is off, another thread may be about to turn it on for good
        gc.disable()
    try:
        with progress.shown():
            yield
    finally:
        if was_on:
            gc.enable()
