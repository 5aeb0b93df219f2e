"""Runs the kernels of another x86 CPU on this one. Plain C stands in for each instruction that this one lacks."""

import dataclasses
from pathlib import Path

from graphc import targets
from graphc.runtime import c_compiler, libraries
from graphc.targets.cpu import microkernels
from graphc.targets.cpu.cpus import installed_cpu

STAND_IN = Path(__file__).with_name("matrix_unit_stand_in.h")
AVX512 = {"avx2", "avx512"}
# For each CPU, its instructions.
CPUS = {
    "sse": set(),
    "avx2": {"avx2"},
    "avx_vnni": {"avx2", "avx_vnni"},
    "avx512": AVX512,
    "vnni": AVX512 | {"avx512_vnni", "avx512_bf16"},
    "amx": AVX512 | {"avx512_vnni", "avx512_bf16", "amx_int8", "amx_bf16"},
}
BYTE_STEP = "for (int n = 0; n < 32; n += 8) sum += (ints)((bits)a >> n & 255) * ((ints)((bits)b << (24 - n)) >> 24);"
PAIR_STEP = (
    "sum += (vec)((bits)a << 16) * (vec)((bits)b << 16) + (vec)((bits)a & 0xffff0000) * (vec)((bits)b & 0xffff0000);"
)
PLAIN_STEPS = {"avx512_vnni": BYTE_STEP, "avx_vnni": BYTE_STEP, "avx512_bf16": PAIR_STEP}


def runnable_here(row):
    """Return the row, with plain C for its step if this CPU lacks the instruction."""
    is_lacking = row.name in PLAIN_STEPS and row.needs not in installed_cpu().instructions
    return dataclasses.replace(row, step=PLAIN_STEPS[row.name]) if is_lacking else row


def flags_for(cpu):
    """Vectors that this CPU lacks are left to the compiler, which splits them into narrower ones."""
    here = installed_cpu()
    shared = dataclasses.replace(cpu, instructions=cpu.instructions & here.instructions)
    needs_stand_in = {"amx_int8", "amx_bf16"} & cpu.instructions - here.instructions
    return [*c_compiler.instruction_flags(shared), *(["-include", str(STAND_IN)] if needs_stand_in else [])]


def pretend_to_be(name, monkeypatch):
    cpu = dataclasses.replace(installed_cpu(), instructions=frozenset(CPUS[name]))
    flags = flags_for(cpu)
    monkeypatch.setattr(targets, "this_cpu", lambda threads: dataclasses.replace(cpu, threads=threads))
    monkeypatch.setattr(libraries, "this_cpu", lambda: cpu)
    monkeypatch.setattr(libraries, "installed_cpu", lambda: cpu)
    monkeypatch.setattr(c_compiler, "instruction_flags", lambda hardware: flags)
    for row in list(microkernels.MICROKERNELS.values()):
        monkeypatch.setitem(microkernels.MICROKERNELS, row.name, runnable_here(row))
