"""Each row of the table of microkernels, against exact arithmetic, as a program of its own."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from graphc.runtime.c_compiler import X86_FLAGS
from graphc.targets.cpu import sources
from graphc.targets.cpu.cpus import cpu_named, installed_cpu
from graphc.targets.cpu.filters import PANEL
from graphc.targets.cpu.microkernels import MICROKERNELS, microkernel_for
from graphc.targets.cpu.template import template_text

# For each row, a CPU on which it is the best.
CPUS = {"avx512_f32": "skylake_avx512", "avx2_f32": "haswell", "neon_f32": "cortex_a72", "plain_f32": "nehalem"}
pytestmark = pytest.mark.peers


def command_for(row, folder):
    """Build the program. Vectors that this CPU lacks are left to the compiler, which splits them into narrower ones."""
    cpu, here = cpu_named(CPUS[row.name]), installed_cpu()
    assert microkernel_for(cpu, row.operands) is row
    text = sources.headers(cpu) + template_text("runtime.c") + row.source("multiply.c")
    text += f"#define MULTIPLY {row.name}_multiply\n" + Path(__file__).with_name("product_main.c").read_text()
    flags = list(X86_FLAGS[row.lanes]) if cpu.architecture == "x86_64" else []
    if cpu.architecture == here.architecture and not cpu.instructions <= here.instructions:
        flags = list(X86_FLAGS[here.vector_floats])
    (folder / "main.c").write_text(text)
    build = [sys.executable, "-m", "ziglang", "cc", "-O2", "-w", "-ffp-contract=off", f"-DWIDTH={row.lanes}", *flags]
    if cpu.architecture == here.architecture:
        subprocess.run(["gcc", *build[4:], "main.c", "-o", "main", "-lm"], cwd=folder, check=True)
        return [folder / "main"]
    target = [
        "-target",
        f"{cpu.architecture}-linux-none",
        "-mcpu=neoverse_v1",
        "-nostdlib",
        "-static",
        "-fno-stack-protector",
    ]
    subprocess.run([*build, *target, "main.c", "-o", "main"], cwd=folder, check=True)
    return [f"qemu-{cpu.architecture}", folder / "main"]


@pytest.mark.parametrize("name", MICROKERNELS)
def test_products_of_odd_sizes_are_exact(name, tmp_path):
    row, rng, data, expected = MICROKERNELS[name], np.random.default_rng(0), b"", []
    for number in range(60):
        rows, columns, depth = rng.integers(1, 15), rng.integers(1, 90), rng.choice([0, 1, 2, 7, 64, 257, 600])
        padded, adds = columns + -columns % PANEL, number % 2
        a, b, c = (rng.integers(-128, 128, shape) for shape in ((rows, depth), (depth, padded), (rows, padded)))
        packed = b.reshape(depth, padded // PANEL, PANEL).swapaxes(0, 1)
        data += np.array([rows, columns, depth, adds]).tobytes()
        data += b"".join(x.astype(np.float32).tobytes() for x in (a, packed, c))
        expected.append(((a @ b + c * adds), columns))
    done = subprocess.run(command_for(row, tmp_path), input=data, capture_output=True, check=True)
    results = np.frombuffer(done.stdout, row.accumulator.numpy)
    for sums, columns in expected:
        result, results = results[: sums.size].reshape(sums.shape), results[sums.size :]
        np.testing.assert_array_equal(result[:, :columns], sums[:, :columns])
