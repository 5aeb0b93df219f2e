"""Describes the machine for which a graph is lowered."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

# The sets of instructions that kernels tell apart.
Instructions = Literal[
    "avx2", "avx_vnni", "avx512", "avx512_vnni", "avx512_bf16", "amx_int8", "amx_bf16", "neon", "dotprod", "bf16"
]


@dataclass(frozen=True)
class Hardware:
    """Holds all that lowering, scheduling and the C compiler know of a machine. The default knows nothing of one."""

    architecture: str = ""  # as "x86_64" or "aarch64"
    instructions: frozenset[Instructions] = frozenset()
    level2_bytes: int = 1 << 20  # of one core's cache
    threads: int = 1  # each has scratch of its own in a generated kernel

    @property
    def vector_floats(self) -> int:
        """Return the number of float32 values in one vector register."""
        return 16 if "avx512" in self.instructions else 8 if "avx2" in self.instructions else 4

    def __str__(self) -> str:
        """Return a text that tells this description from any other, as the key of a cache needs."""
        words = [self.architecture, *sorted(self.instructions)]
        return f"{' '.join(words)}, {self.level2_bytes >> 10} KiB of level 2 cache, {self.threads} threads"
