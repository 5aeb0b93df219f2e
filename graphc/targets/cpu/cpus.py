"""Describes this machine's CPU, or another one by its name."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import os
import sys
from collections.abc import Set
from functools import cache
from pathlib import Path

import archspec.cpu
from archspec.cpu.detect import detected_info

from graphc.ir.hardware import Hardware, Instructions
from graphc.support.errors import require, unknown

WIDTH_VARIABLE = "GRAPHC_VECTOR_WIDTH"
LEVEL2_SIZE = Path("/sys/devices/system/cpu/cpu0/cache/index2/size")
_HASWELL = {"avx2", "fma", "bmi1", "bmi2", "f16c", "movbe"}
_SKYLAKE = _HASWELL | {"avx512f", "avx512dq", "avx512vl", "avx512bw"}
# What each set of instructions needs of a CPU, in Linux's names.
FEATURES: dict[Instructions, set[str]] = {
    "avx2": _HASWELL,
    "avx_vnni": _HASWELL | {"avx_vnni"},
    "avx512": _SKYLAKE,
    "avx512_vnni": _SKYLAKE | {"avx512_vnni"},
    "avx512_bf16": _SKYLAKE | {"avx512_bf16"},
    "amx_int8": _SKYLAKE | {"amx_tile", "amx_int8"},
    "amx_bf16": _SKYLAKE | {"amx_tile", "amx_bf16"},
    "neon": {"asimd"},
    "dotprod": {"asimd", "asimddp"},
    "bf16": {"asimd", "bf16"},
}
# The sets that each narrower value of WIDTH_VARIABLE leaves.
LEFT_AT_WIDTH: dict[str, set[Instructions]] = {
    "8": {"avx2", "neon", "dotprod", "bf16"},
    "4": {"neon", "dotprod", "bf16"},
}
# No microkernel for these has run on real hardware, so each is checked on the user's CPU before it is used.
UNPROVEN: frozenset[Instructions] = frozenset({"amx_int8", "amx_bf16", "dotprod", "bf16"})
passed_over: set[Instructions] = set()  # the instructions whose microkernels have failed that check
ARCH_PRCTL, REQUEST_PERMISSION, MATRIX_REGISTERS = 158, 0x1023, 18  # Linux's numbers


def this_cpu(threads: int = 1) -> Hardware:
    """Describe the CPU that this process runs on, with no wider vectors than `GRAPHC_VECTOR_WIDTH` allows.

    Instructions whose microkernels have failed their check here are left out. `threads` is only recorded, as the number
    that will run the kernels. A width other than 16, 8 or 4 raises a GraphcError.
    """
    width, found = os.environ.get(WIDTH_VARIABLE, "16"), installed_cpu()
    require(width in ("16", "8", "4"), f"{WIDTH_VARIABLE} must be 16, 8 or 4, not {width!r:.20}")
    instructions = found.instructions & LEFT_AT_WIDTH.get(width, found.instructions) - passed_over
    return dataclasses.replace(found, instructions=instructions, threads=threads)


def cpu_named(name: str, threads: int = 1) -> Hardware:
    """Describe a kind of CPU by the name that compilers give it, such as `zen4`, `x86_64_v3` or `neoverse_n1`.

    An unknown name raises a GraphcError. The size of the level 2 cache is the default, whatever the kind.
    """
    if name not in archspec.cpu.TARGETS:
        raise unknown("CPU", name, archspec.cpu.TARGETS)
    kind = archspec.cpu.TARGETS[name]
    baseline = {"asimd"} if kind.family.name == "aarch64" else set()
    return Hardware(kind.family.name, _instructions(kind.features | baseline), threads=threads)


@cache
def installed_cpu() -> Hardware:
    """Describe this machine's CPU with all its instructions, whatever the environment or a failed check rules out.

    On a CPU with AMX it asks Linux to let this process use it, and leaves AMX out if that is refused. If the size of
    the level 2 cache cannot be read, the default stays.
    """
    kind = archspec.cpu.host()  # the nearest known kind, which a virtual machine's CPU may exceed
    instructions = cpu_named(kind.name).instructions | _instructions(detected_info().features)
    if instructions & {"amx_int8", "amx_bf16"} and not _may_use_matrix_unit():
        instructions -= {"amx_int8", "amx_bf16"}
    found = Hardware(kind.family.name, instructions)
    with contextlib.suppress(OSError, ValueError):
        return dataclasses.replace(found, level2_bytes=int(LEVEL2_SIZE.read_text().strip().removesuffix("K")) << 10)
    return found


def _may_use_matrix_unit() -> bool:
    """Ask Linux for AMX's registers, which it gives a process only on request, and say whether it agreed."""
    request = map(ctypes.c_long, (ARCH_PRCTL, REQUEST_PERMISSION, MATRIX_REGISTERS))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*request)


def _instructions(features: Set[str]) -> frozenset[Instructions]:
    return frozenset(name for name, needed in FEATURES.items() if needed <= features)
