"""Assembles the C that the CPU's kernels share: their headers, and the runtime that they call."""

from __future__ import annotations

from graphc.ir.hardware import Hardware
from graphc.targets.cpu.microkernels import microkernel_for
from graphc.targets.cpu.template import template_text
from graphc.targets.fusion.rendering import read_template

HEADERS = ("vectors.h", "halves.h", "doubles.h", "functions.h", "kernel.h", "nests.h", "lines.h")


def headers(hardware: Hardware) -> str:
    """Return what comes before the kernels in each library."""
    shared = read_template("graphc.targets.fusion", "moments.h")
    return "".join([*map(template_text, HEADERS), microkernel_for(hardware).source("tile.h"), shared])


def runtime(hardware: Hardware) -> str:
    """Return the routines that kernels call, and the code that runs kernels on several threads."""
    row = microkernel_for(hardware)
    products = f"{row.source('multiply.c')}#define MULTIPLY_{row.operands} {row.name}_multiply\n"
    return "".join([template_text("runtime.c"), products, *map(template_text, ["winograd_exceptions.c", "shim.c"])])
