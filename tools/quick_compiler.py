"""Compiles generated kernels without optimization, for tests and fuzzers whose tensors are tiny.

The results have the same bits, and compiling takes a fifth of the time.
"""

from graphc.runtime import c_compiler, libraries
from graphc.runtime.libraries import Libraries

USUAL_FLAGS, USUAL_SHIM = c_compiler.FLAGS, Libraries.shim
QUICK_FLAGS = (
    "-O0",
    "-fno-sanitize=all",  # zig turns its checks on at this level
    "-Dalways_inline=",  # each helper is then compiled once, and not in each place that calls it
)


def _optimized_shim(self, on_cpu, provider):
    """The runtime holds the products' inner loops, so it stays optimized, and is shared with all other tests."""
    command = tuple(word for word in self.compiler.command if word not in QUICK_FLAGS)
    return USUAL_SHIM(libraries._libraries_of(c_compiler.CCompiler(command), self._hardware), on_cpu, provider)


def use_quick_compiler(set_attribute=setattr):
    set_attribute(c_compiler, "FLAGS", (*USUAL_FLAGS, *QUICK_FLAGS))
    set_attribute(Libraries, "shim", _optimized_shim)
    set_attribute(libraries, "MOST_JOBS", 1)  # starting a compiler takes as long as several such kernels
