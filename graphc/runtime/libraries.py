"""This module compiles the CPU's generated kernels, and the custom op of either device, and keeps them loaded.

A kernel is known by the hash of its source, the headers and the compiler, so equal layers share one function. Libraries
are kept in the user's cache; see `kernel_cache.py`.

The custom op's calls of onnxruntime's C API were checked against the header of version 1.24.
"""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import hashlib
import tempfile
import warnings
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from graphc.backend.segments import GENERATED_DOMAIN
from graphc.ir import ceil_div
from graphc.ir.hardware import Hardware
from graphc.runtime import kernel_cache
from graphc.runtime.c_compiler import CCompiler, MissingCompilerError
from graphc.runtime.cache import folder_for, limit_bytes
from graphc.runtime.host import usable_cores
from graphc.support import progress
from graphc.support.errors import GraphcError, require
from graphc.targets.cpu import cpus, sources
from graphc.targets.cpu.cpus import installed_cpu, this_cpu
from graphc.targets.cpu.microkernels import MICROKERNELS, Microkernel
from graphc.targets.fusion.rendering import read_template

KERNELS_A_JOB = 4  # fewer are not worth a compiler of their own
MOST_JOBS = 8
CHECKED_PRODUCTS = 16
SHARED = "graphc.targets.fusion"


class Libraries:
    """Holds the shared libraries that one C compiler has built for one CPU. They stay loaded until the process ends."""

    def __init__(self, compiler: CCompiler, hardware: Hardware) -> None:
        self.compiler, self._hardware, self._headers = compiler, hardware, sources.headers(hardware)
        self._stem = hashlib.sha256((compiler.identity + self._headers).encode())
        self._addresses: dict[str, int] = {}  # by source
        self._cached: dict[Path, ctypes.CDLL] = {}
        self._shims: dict[tuple[bool, str], str] = {}

    def shim(self, on_cpu: bool, provider: str) -> str:
        """Build and load the custom op's library for the CPU's kernels or for CUDA's, and return its path.

        `provider` names the execution provider of onnxruntime for which the op registers itself. The CPU's library also
        holds the routines that all kernels share. The op's domain, which is random in each process, is written into the
        library after loading, so one build serves every process. Since the library is loaded already, onnxruntime finds
        it even if the file is gone.
        """
        if (on_cpu, provider) not in self._shims:
            source = f"// for {provider}\n" + read_template(SHARED, "custom_op.c")
            if on_cpu:
                source += sources.runtime(self._hardware) + read_template("graphc.targets.cpu", "shim.c")
            else:
                source += read_template("graphc.targets.cuda", "shim.c")
            (library,) = self._libraries({self._key(source): source}).values()
            for name, text in ("graphc_domain", GENERATED_DOMAIN), ("graphc_provider", provider):
                (ctypes.c_char * 64).in_dll(library, name).value = text.encode()
            self._shims[on_cpu, provider] = library._name
        return self._shims[on_cpu, provider]

    def addresses(self, kernels: Iterable[str]) -> Mapping[str, int]:
        """Compile those of these C sources that are new, and return the address of each function by its source.

        In each source the function is named `KERNEL`. The mapping also holds the sources of all earlier calls.
        """
        wanted = {self._key(source): source for source in dict.fromkeys(kernels) if source not in self._addresses}
        for key, library in self._libraries(wanted).items():
            self._addresses[wanted[key]] = ctypes.cast(library[key], ctypes.c_void_p).value or 0
        return self._addresses

    def _libraries(self, wanted: Mapping[str, str]) -> dict[str, ctypes.CDLL]:
        """Given sources by their keys, return the loaded library that holds each, by the same keys.

        The sources that the cache lacks are compiled, a share on each core, by at most `MOST_JOBS` compilers.
        """
        found = {key: library for key in wanted if (library := self._from_cache(key))}
        if len(found) == len(wanted):
            return found
        with kernel_cache.taking_turns(min(wanted)):
            found |= {key: library for key in wanted.keys() - found.keys() if (library := self._from_cache(key))}
            missing = sorted(wanted.keys() - found.keys(), key=lambda key: (len(wanted[key]), key))
            count = min(usable_cores(), MOST_JOBS, ceil_div(len(missing), KERNELS_A_JOB))
            jobs = [{key: wanted[key] for key in missing[first::count]} for first in range(count)]
            progress.step(f"{len(missing)} kernels in C")
            with ThreadPoolExecutor(max(1, count)) as pool:
                for job, library in zip(jobs, pool.map(self._build, jobs), strict=True):
                    found |= dict.fromkeys(job, library)
        return found

    def _key(self, source: str) -> str:
        """Return the key of a source in the cache, which is also the name of the kernel's function."""
        digest = self._stem.copy()
        digest.update(source.encode())
        return f"kernel_{digest.hexdigest()[:32]}"

    def _from_cache(self, key: str) -> ctypes.CDLL | None:
        """Load the cached library that holds this kernel. Return None if there is none, or if it is damaged."""
        folder = folder_for("kernels")
        name = folder and kernel_cache.library_name(folder, key)
        if not folder or not name:
            return None
        with contextlib.suppress(OSError):
            if folder / name not in self._cached and kernel_cache.is_whole(folder / name):
                self._cached[folder / name] = ctypes.CDLL(str(folder / name))
        library = self._cached.get(folder / name)
        return library if library and hasattr(library, key) else None

    def _build(self, kernels: Mapping[str, str]) -> ctypes.CDLL:
        """Compile these sources, given by key, into one library, keep it in the cache if possible, and load it."""
        text = self._headers + "".join(source.replace("KERNEL", key) for key, source in kernels.items())
        folder = folder_for("kernels")
        try:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
                built = self.compiler.build(text, Path(temporary))
                kept = folder and kernel_cache.keep(folder, built, kernels)
                with contextlib.suppress(OSError):  # either place may forbid running code
                    return ctypes.CDLL(str(kept or built))
                return ctypes.CDLL(str(built))
        except OSError as error:
            raise GraphcError(f"cannot build or load compiled kernels: {error}") from None


@cache
def _libraries_of(compiler: CCompiler, hardware: Hardware) -> Libraries:
    return Libraries(compiler, hardware)


@cache
def _problem_of(built: Libraries) -> str | None:
    """Build the custom op to test the compiler. Return the error's message, or None if that works."""
    try:
        built.shim(on_cpu=True, provider="CPUExecutionProvider")
    except GraphcError as error:
        return error.message
    return None


def libraries(hardware: Hardware | None = None) -> Libraries:
    """Return the libraries for the CPU that a plan was made for, or for this CPU if `hardware` is None.

    It raises an error if this CPU lacks any of the plan's instructions, or if no C compiler is found.
    """
    hardware = dataclasses.replace(hardware or this_cpu(), threads=1)
    require(hardware.instructions <= installed_cpu().instructions, "this plan was made for another CPU")
    return _libraries_of(CCompiler.find(hardware), hardware)


def check_new_instructions() -> None:
    """Test this CPU's microkernels whose instructions are unproven on real hardware, and pass over those that fail.

    A microkernel fails if it does not build, or if its sums differ from plain arithmetic. Its set of instructions is
    then left unused in this process, with a warning.
    """
    for row in MICROKERNELS.values():
        if row.needs in cpus.UNPROVEN and row.runs_on(this_cpu()) and not _is_right(libraries(), row):
            cpus.passed_over.add(row.needs)
            warnings.warn(f"graphc's microkernel {row.name} fails on this CPU, so it takes a slower one", stacklevel=2)


@cache
def _is_right(built: Libraries, row: Microkernel) -> bool:
    """Say whether a microkernel builds, and gives the same sums as plain arithmetic."""
    source = sources.check(row)
    try:
        return not ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(built.addresses([source])[source])(CHECKED_PRODUCTS)
    except GraphcError:
        return False


def compiler_problem() -> str | None:
    """Return the reason why no kernel can be generated on this machine, or None if the C compiler works."""
    limit_bytes()  # a bad GRAPHC_CACHE is an error, and no fault of the compiler's
    try:
        check_new_instructions()
        built = libraries()
    except MissingCompilerError as error:
        return error.message
    return _problem_of(built)


@cache
def say_once(problem: str) -> None:
    """Warn that graphc takes stock kernels because of this problem, once in a process."""
    warnings.warn(f"graphc uses onnxruntime's stock kernels, which are slower: {problem}", stacklevel=2)
