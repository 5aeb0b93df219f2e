"""This module finds the C compiler, and builds shared libraries with it."""

from __future__ import annotations

import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from graphc.ir.hardware import Hardware
from graphc.runtime.cache import ZIG, folder_for
from graphc.support.errors import GraphcError

# No contraction and no fast math: a formula must round alike in every kernel that computes it.
FLAGS = ("-O2", "-g0", "-w", "-fPIC", "-shared", "-ffp-contract=off", "-fno-math-errno", "-fno-stack-protector")
X86_FLAGS = {
    16: ("-march=haswell", "-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw"),
    8: ("-march=haswell",),
    4: ("-march=nehalem",),
}
SECONDS = 600  # for one library


class MissingCompilerError(GraphcError):
    """There is no C compiler to try: the ziglang package is missing, or `CC` cannot be parsed."""


@dataclass(frozen=True)
class CCompiler:
    """A C compiler is a command with all of its flags, which builds shared libraries for one kind of CPU."""

    command: tuple[str, ...]  # with all flags

    @staticmethod
    def find(hardware: Hardware) -> CCompiler:
        """Return `CC`, or else the compiler that the ziglang package brings, with the flags for this hardware.

        It raises `MissingCompilerError` if there is neither, or if `CC` cannot be parsed. The compiler is not run.
        """
        flags = [*FLAGS, f"-DWIDTH={hardware.vector_floats}", *instruction_flags(hardware)]
        if sys.platform == "linux":  # zig would first build a C library
            flags.append("-nostdlib")
        return CCompiler((*_words(), *flags))

    @property
    def identity(self) -> str:
        """A text that holds all that a library depends on besides its source, for the keys of the cache."""
        program = shutil.which(self.command[0])
        status = os.stat(program) if program else None
        return repr([self.command, status and (status.st_size, status.st_mtime_ns), platform.machine()])

    def build(self, source: str, folder: Path) -> Path:
        """Compile C source into a shared library in an empty folder, and return the library's path."""
        (folder / "kernels.c").write_text(source, "utf-8")
        run_tool([*self.command, str(folder / "kernels.c"), "-o", str(folder / "kernels.so")], folder)
        return folder / "kernels.so"


def run_tool(command: Sequence[str], folder: Path, inside: Path | None = None) -> None:
    """Run a compiler or an archiver with `inside` as its working folder, and raise a one-line error if it fails.

    zig's local cache for this one call goes into `folder`. A tool that takes more than `SECONDS` is stopped, and counts
    as failed.
    """
    # zig's global cache holds the runtime that it builds for each platform, which takes from seconds to minutes.
    caches = {"ZIG_LOCAL_CACHE_DIR": str(folder), "ZIG_GLOBAL_CACHE_DIR": str(folder_for(ZIG) or _own_cache().name)}
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            cwd=inside,
            env=os.environ | caches,
            timeout=SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise GraphcError(f"the C compiler '{command[0]}' did not run: {error}") from None
    if done.returncode:
        reason = next((line for line in done.stderr.splitlines() if "error" in line), f"status {done.returncode}")
        raise GraphcError(f"the C compiler '{command[0]}' failed: {reason:.300}")


@cache
def _own_cache() -> tempfile.TemporaryDirectory[str]:
    """Return the folder that stands in for the user's cache until this process ends."""
    return tempfile.TemporaryDirectory(ignore_cleanup_errors=True)


def instruction_flags(hardware: Hardware) -> list[str]:
    """Return the flags that let the compiler use this CPU's vectors. The microkernels name their own instructions."""
    if hardware.architecture != "x86_64":
        return []
    return [*X86_FLAGS[hardware.vector_floats], *(["-mavx512bf16"] if "avx512_bf16" in hardware.instructions else [])]


def _words() -> list[str]:
    """Return the compiler's command before graphc's flags: the words of `CC`, or else `zig cc`."""
    try:
        if words := shlex.split(os.environ.get("CC", "")):
            return words
    except ValueError as error:
        raise MissingCompilerError(f"CC is no command: {error}") from None
    return [zig("the ziglang package is missing, and CC is not set"), "cc"]


def zig(complaint: str) -> str:
    """Return the path of the ziglang package's program. Without that package, raise an error that says `complaint`."""
    package = importlib.util.find_spec("ziglang")
    if not package or not package.origin:
        raise MissingCompilerError(complaint)
    return str(Path(package.origin).with_name("zig"))
