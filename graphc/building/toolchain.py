"""Compiles a library's C files with zig, and links them as a static and a shared library."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from graphc.building.platforms import Platform
from graphc.runtime import c_compiler
from graphc.runtime.host import usable_cores
from graphc.support import progress


def libraries_of(name: str, platform: Platform) -> list[str]:
    """Return the file names of the static library, the shared library and, on Windows, the DLL's import library."""
    return [f"lib{name}.a", platform.shared_library(name), *[f"lib{name}.dll.a"] * (platform.system == "windows")]


def compile_and_link(name: str, platform: Platform, folder: Path, sources: Iterable[str]) -> None:
    """Compile these C files of the folder in parallel, and link them there as a static and a shared library.

    No flag names a CPU, since each source selects its own instructions with pragmas. The object files stay in the
    folder.
    """
    zig, (static, shared, *imports) = c_compiler.zig("the ziglang package is missing"), libraries_of(name, platform)
    compiler = [zig, "cc", "-target", platform.triple, *(flag for flag in c_compiler.FLAGS if flag != "-shared")]
    largest_first = sorted(sources, key=lambda file: -(folder / file).stat().st_size)
    objects = [file.removesuffix(".c") + ".o" for file in largest_first]

    def run(*command: str) -> None:
        c_compiler.run_tool(command, folder / "zig", inside=folder)

    progress.step(f"{len(objects)} files of C")
    with ThreadPoolExecutor(usable_cores()) as pool:
        list(pool.map(lambda file, made: run(*compiler, "-c", file, "-o", made), largest_first, objects))
    progress.step("linking")
    own_name = {
        "linux": [f"-Wl,-soname,{shared}", "-pthread"],
        "macos": [f"-Wl,-install_name,@rpath/{shared}"],
        "windows": [f"-Wl,--out-implib,{file}" for file in imports],
    }
    archive_format = {"linux": "gnu", "macos": "darwin", "windows": "coff"}[platform.system]
    run(zig, "ar", f"--format={archive_format}", "rcs", static, *objects)
    run(*compiler, "-shared", "-s", *own_name[platform.system], *objects, "-o", shared)
