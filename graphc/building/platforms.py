"""Says which system a library is for, and for which CPUs it holds kernels."""

from __future__ import annotations

import dataclasses
import platform as host
import re
import sys
from dataclasses import dataclass

from graphc.ir import Graph, bf16, i8, u8
from graphc.ir.hardware import Hardware, Instructions
from graphc.runtime.libraries import compiler_problem
from graphc.support.errors import GraphcError, require
from graphc.targets.cpu.cpus import cpu_named, this_cpu

# With no CPU named, a library has kernels for each of these, the fastest first.
USUAL_CPUS: dict[str, list[set[Instructions]]] = {
    "x86_64": [
        {"avx2", "avx512", "avx512_vnni", "avx512_bf16"},
        {"avx2", "avx512", "avx512_vnni"},
        {"avx2", "avx512"},
        {"avx2", "avx_vnni"},
        {"avx2"},
    ],
    "aarch64": [{"neon", "dotprod", "bf16"}, {"neon", "dotprod"}, {"neon"}],
}
FOR_BYTES: frozenset[Instructions] = frozenset({"avx_vnni", "avx512_vnni", "amx_int8", "dotprod"})
FOR_BFLOAT16: frozenset[Instructions] = frozenset({"avx512_bf16", "amx_bf16", "bf16"})
VERSION = r"(?:\.\d{1,3}){0,3}"  # of glibc or macOS: the oldest that the library is to run on
TRIPLE = re.compile(
    rf"(x86_64|aarch64)-(?:(linux)(?:-gnu{VERSION}|-musl)?|(macos){VERSION}(?:-none)?|(windows)(?:-gnu)?)", re.ASCII
)
SHARED_LIBRARIES = {"linux": "lib{}.so", "macos": "lib{}.dylib", "windows": "{}.dll"}


@dataclass(frozen=True)
class Platform:
    """Names the system that a library is built for, and the CPUs for which it holds kernels."""

    triple: str  # as zig takes it
    system: str
    cpus: tuple[Hardware, ...]  # the fastest first

    @staticmethod
    def named(text: str) -> Platform:
        """Return the platform for "native", or for a triple such as "aarch64-linux-gnu".

        "native" has just this machine's CPU, and a triple has all the `USUAL_CPUS` of its architecture. A suffix such
        as ":neoverse_n1" names one CPU instead. Any other text is an error.
        """
        if text == "native":
            compiler_problem()  # which passes over the microkernels that fail on this CPU, as for a program in Python
            return dataclasses.replace(Platform.named(_own_triple()), cpus=(this_cpu(),))
        triple, has_cpu, cpu_name = str(text).partition(":")
        if not (match := TRIPLE.fullmatch(triple)):
            notes = [
                "expected native, or x86_64 or aarch64 and then -linux-gnu, -linux-musl, -macos or -windows-gnu",
                "a CPU's name may follow, as in x86_64-linux-gnu:zen4",
            ]
            raise GraphcError(f"unknown platform {text!r:.60}", notes=notes)
        architecture, system = filter(None, match.groups())
        cpus = [Hardware(architecture, frozenset(instructions)) for instructions in USUAL_CPUS[architecture]]
        if has_cpu:
            cpus = [cpu_named(cpu_name)]
            require(cpus[0].architecture == architecture, f"{cpu_name} is no CPU of {architecture}")
        return Platform(f"{triple}-gnu" if triple.endswith("linux") else triple, system, tuple(cpus))

    def cpus_for(self, graph: Graph, precision: str) -> list[Hardware]:
        """Return the CPUs without their instructions for bytes or bfloat16, if the graph has no use for those.

        A `precision` of "bf16" counts as a use. CPUs that then have the same instructions are listed once.
        """
        dtypes, useless = {node.type.dtype for node in graph.nodes}, frozenset[Instructions]()
        if dtypes.isdisjoint({i8, u8}):
            useless |= FOR_BYTES
        if bf16 not in dtypes and precision != "bf16":
            useless |= FOR_BFLOAT16
        return list(dict.fromkeys(dataclasses.replace(x, instructions=x.instructions - useless) for x in self.cpus))

    def shared_library(self, name: str) -> str:
        return SHARED_LIBRARIES[self.system].format(name)


def _own_triple() -> str:
    linux = "linux-gnu" if host.libc_ver()[0] == "glibc" else "linux-musl"
    system = {"linux": linux, "darwin": "macos", "win32": "windows-gnu"}.get(sys.platform, sys.platform)
    return f"{this_cpu().architecture}-{system}"
