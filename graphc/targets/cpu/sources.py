"""Assembles the C that the CPU's kernels share: their headers, and the runtime that they call."""

from __future__ import annotations

from graphc.ir.hardware import Hardware
from graphc.targets.cpu.microkernels import (
    FLOATS,
    FLOATS_BY_PAIRS,
    INTEGERS,
    PAIRS,
    Microkernel,
    microkernel_for,
    microkernels_for,
)
from graphc.targets.cpu.template import template_text
from graphc.targets.fusion.rendering import read_template

HEADERS = ("vectors.h", "halves.h", "bytes.h", "doubles.h", "functions.h", "kernel.h", "pairs.h", "nests.h", "lines.h")


def headers(hardware: Hardware) -> str:
    """Return the C that comes before the kernels in each library: the headers, and the tiles of this CPU's
    microkernels.
    """
    rows = [
        *(microkernel_for(hardware, operands, in_vectors=True) for operands in (FLOATS, FLOATS_BY_PAIRS, INTEGERS)),
        *microkernels_for(hardware, PAIRS)[:1],
    ]
    has_matrix_unit = not hardware.instructions.isdisjoint({"amx_int8", "amx_bf16"})
    files = (*HEADERS, "matrix_unit.h") if has_matrix_unit else HEADERS
    shared = read_template("graphc.targets.fusion", "moments.h")
    return "".join([*map(template_text, files), *(row.header() for row in rows), shared])


def runtime(hardware: Hardware) -> str:
    """Return the C of the routines that kernels call, and of the code that runs kernels on several threads.

    It depends only on the CPU, so it is compiled once for a machine.
    """
    products = ""
    for a, b in FLOATS, PAIRS, FLOATS_BY_PAIRS:
        row = next(iter(microkernels_for(hardware, (a, b))), None)
        products += f"{row.routine()}#define MULTIPLY_{a}_{b} {row.name}_multiply\n" if row else ""
    later = map(template_text, ["winograd_exceptions.c", "team.h", "team.c"])
    return "".join([template_text("runtime.c"), products, *later])


def check(row: Microkernel) -> str:
    """Return the C of `int KERNEL(int products)`, which counts a microkernel's wrong sums. It needs `headers` first."""
    return row.check() if row.operands == INTEGERS else template_text("runtime.c") + row.routine() + row.check()
