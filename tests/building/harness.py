"""Calls built libraries from a C program that is written for the calls."""

import re
import subprocess
from pathlib import Path

import numpy as np

from graphc.runtime import c_compiler

WARNINGS = ("-Wall", "-Wextra", "-Werror", "-pedantic")


def header_bytes(folder, threads):
    """The value of NET_TOTAL_BYTES."""
    header = Path(folder, "net.h").read_text()
    fixed, each = re.search(r"MEMORY_BYTES\(threads\) \(INT64_C\((\d+)\) \+ INT64_C\((\d+)\)", header).groups()
    return int(fixed) + int(each) * threads + int(re.search(r"TOTAL_BYTES.*INT64_C\((\d+)\)", header)[1])


def zig_cc(*arguments):
    c_compiler.run_tool([c_compiler.zig("no zig"), "cc", *map(str, arguments)], Path.cwd() / "zig")


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0 and not done.stderr, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


class Calls:
    """A C program that opens the library, makes some runs, and writes what each gives."""

    def __init__(self, folder):
        self.folder, self.lines, self.expected = Path(folder).resolve(), [], []

    def add(self, sizes, inputs, expected):
        arguments, number = list(map(str, sizes)), len(self.expected)
        for index, x in enumerate(inputs):
            x.tofile(self.folder / f"{number}.{index}.in")
            arguments.append(f'load("{number}.{index}.in", {x.nbytes})')
        arguments += [f'output("{number}.{index}.out", {x.nbytes})' for index, x in enumerate(expected.values())]
        self.lines.append(f"CHECK(net_run(opened, {', '.join(arguments)}));")
        self.expected.append(expected)

    def source(self):
        path = self.folder.with_suffix(".c")
        path.write_text(Path(__file__).with_name("main.c").read_text().replace("CALLS", "\n  ".join(self.lines)))
        return path

    def results(self, *command, threads=2):
        """Run the program, and return each call's outputs."""
        for old in self.folder.glob("*.out"):
            old.unlink()
        self.printed = run(*command, threads, cwd=self.folder)
        return [
            {
                name: np.fromfile(self.folder / f"{number}.{index}.out", x.dtype).reshape(x.shape)
                for index, (name, x) in enumerate(expected.items())
            }
            for number, expected in enumerate(self.expected)
        ]

    def natively(self, threads=2):
        """Link the static library with gcc. The program fails if the library allocates once it is open."""
        program = self.folder / "main"
        run("gcc", "-DCOUNTS", f"-I{self.folder}", self.source(), self.folder / "libnet.a", "-pthread", "-o", program)
        return self.results(program, threads=threads)

    def under_qemu(self, cpu):
        program = self.folder / "main"
        zig_cc(
            "-target",
            "aarch64-linux-musl",
            "-O2",
            f"-I{self.folder}",
            self.source(),
            self.folder / "libnet.a",
            "-o",
            program,
        )
        return self.results("qemu-aarch64", "-cpu", cpu, program)
