"""Calls built libraries: through ctypes, or from a C program that is written for the calls."""

import ctypes
import re
import subprocess
from pathlib import Path

import numpy as np

from graphc.building.interface import ERRORS
from graphc.runtime import c_compiler

ERROR = {name: number for number, name in enumerate(ERRORS)}
WARNINGS = ("-Wall", "-Wextra", "-Werror", "-pedantic")


def like(results):
    """Arrays for a library to write Python's results into. No result is what they hold at first."""
    return {name: np.full(x.shape, 77, x.dtype) for name, x in results.items()}


def _argument(x):
    if isinstance(x, np.ndarray):
        assert x.flags.c_contiguous
        return ctypes.c_void_p(x.ctypes.data)
    return ctypes.c_int64(x) if isinstance(x, int) else bytes(x) if isinstance(x, Path) else x


class Loaded:
    """A shared library in this process. `opened.run(...)` calls `net_run(opened, ...)`, and so on."""

    def __init__(self, folder, name="net", threads=2, weights=...):
        self.library, self.name = ctypes.CDLL(str(Path(folder, f"lib{name}.so").resolve())), name
        weights = Path(folder, f"{name}.weights") if weights is ... else weights
        self.handle = ctypes.c_void_p(self.function("open", ctypes.c_void_p)(_argument(weights), threads))
        self.open_error = self.function("open_error", ctypes.c_char_p)().decode()
        self.header = Path(folder, f"{name}.h").read_text()

    def function(self, name, result=ctypes.c_int):
        function = self.library[f"{self.name}_{name}"]
        function.restype = result
        return function

    def __getattr__(self, name):
        return lambda *arguments: self.function(name)(self.handle, *map(_argument, arguments))

    def __del__(self):
        self.function("close")(self.handle)

    def error(self):
        return self.function("error", ctypes.c_char_p)(self.handle).decode()

    def results(self, expected, *arguments):
        outputs = like(expected)
        assert not self.run(*arguments, *outputs.values()), self.error()
        return outputs

    def refuses(self, error, text, function, *arguments):
        assert getattr(self, function)(*arguments) == ERROR[error] and re.search(text, self.error()), self.error()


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
