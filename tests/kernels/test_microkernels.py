"""Each row of the table of microkernels against exact arithmetic, as a program of its own."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest

from graphc.ir.hardware import Hardware
from graphc.runtime import libraries
from graphc.runtime.c_compiler import CCompiler
from graphc.targets.cpu import cpus, sources
from graphc.targets.cpu.microkernels import INTEGERS, MICROKERNELS, microkernel_for
from tests.kernels.other_cpus import flags_for, runnable_here

WIDTH_INSTRUCTIONS = {16: {"avx2", "avx512"}, 8: {"avx2"}, 4: set()}


def status_of(row, folder):
    """Build and run the check. ARM's rows run under qemu, and the others are built by gcc, as `CC` may ask."""
    is_arm = row.name.startswith("neon")
    instructions = frozenset(({"neon"} if is_arm else WIDTH_INSTRUCTIONS[row.lanes]) | {row.needs} - {None})
    cpu = Hardware("aarch64" if is_arm else "x86_64", instructions)
    assert microkernel_for(cpu, row.operands) == row
    main = Path(__file__).with_name("product_main.c").read_text()
    (folder / "main.c").write_text(sources.headers(cpu) + sources.check(row) + main)
    flags = ["-O2", "-w", "-ffp-contract=off", f"-DWIDTH={row.lanes}", "main.c", "-o", "main"]
    if not is_arm:
        subprocess.run(["gcc", *flags, *flags_for(cpu), "-lm"], cwd=folder, check=True)
        return subprocess.run([folder / "main"]).returncode
    target = ["-target", "aarch64-linux-none", "-nostdlib", "-static", "-fno-stack-protector"]
    subprocess.run([sys.executable, "-m", "ziglang", "cc", *flags, *target], cwd=folder, check=True)
    return subprocess.run(["qemu-aarch64", "-cpu", "max", folder / "main"]).returncode


@pytest.mark.peers
@pytest.mark.parametrize("name", MICROKERNELS)
def test_products_of_extreme_operands_and_odd_sizes_are_exact(name, tmp_path, monkeypatch):
    monkeypatch.setitem(MICROKERNELS, name, row := runnable_here(MICROKERNELS[name]))
    assert status_of(row, tmp_path) == 0


@pytest.mark.peers
@pytest.mark.parametrize(
    ("name", "step"), [("plain_f32_bf16", "sum += a * b * 0.99f;"), ("plain_i16", "sum += a * b;")]
)
def test_the_check_finds_a_wrong_step(name, step, tmp_path, monkeypatch):
    monkeypatch.setitem(MICROKERNELS, name, row := dataclasses.replace(MICROKERNELS[name], step=step))
    assert status_of(row, tmp_path) == 1


@pytest.mark.parametrize("step", ["sum += a * b;", "this is no C"])
def test_instructions_whose_row_fails_on_this_cpu_are_passed_over(step, monkeypatch):
    cpu = dataclasses.replace(cpus.installed_cpu(), instructions=frozenset({"dotprod"}))
    monkeypatch.setitem(MICROKERNELS, "neon_dot", dataclasses.replace(MICROKERNELS["neon_dot"], step=step))
    for module in cpus, libraries:
        monkeypatch.setattr(module, "installed_cpu", lambda: cpu)
    monkeypatch.setattr(cpus, "passed_over", set())
    monkeypatch.setattr(libraries, "_libraries_of", libraries._libraries_of.__wrapped__)
    with pytest.warns(UserWarning, match="neon_dot"):
        libraries.check_new_instructions()
    assert microkernel_for(cpus.this_cpu(), INTEGERS).name == "plain_i16"


@pytest.mark.peers
@pytest.mark.parametrize("name", ["amx_int8", "amx_bf16"])
def test_the_matrix_units_own_instructions_assemble(name, tmp_path):
    cpu = cpus.cpu_named("sapphirerapids")
    library = CCompiler.find(cpu).build(sources.headers(cpu) + sources.check(MICROKERNELS[name]), tmp_path)
    listing = subprocess.run(["objdump", "-d", "-Mintel", library], capture_output=True, text=True, check=True).stdout
    assert f"{'tdpbusd' if name == 'amx_int8' else 'tdpbf16ps'} tmm1,tmm4,tmm7" in listing  # sums, rows, panel
