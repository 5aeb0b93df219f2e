"""The table of microkernels. A microkernel is the innermost loop of a product: a tile of sums that stay in registers.

One step of it takes a word of 32 bits from each of the tile's rows of `a`, and a word for each of its columns from `b`.
"""

from __future__ import annotations

import string
from dataclasses import dataclass

from graphc.ir import DType, f32
from graphc.ir.hardware import Hardware, Instructions
from graphc.targets.fusion.rendering import read_template

WIDEST = 8  # vectors, in a tile of one row


@dataclass(frozen=True)
class Microkernel:
    """Describes how one set of instructions multiplies one type of operand."""

    name: str
    needs: Instructions | None
    lanes: int  # the sums in a vector
    tile: tuple[int, int]  # its rows, and the vectors in each
    step: str  # the C statement that adds the products of the vectors `a` and `b` to the vector `sum`
    operands: DType = f32
    accumulator: DType = f32

    @property
    def rows(self) -> int:
        return self.tile[0]

    def runs_on(self, hardware: Hardware) -> bool:
        return self.lanes == hardware.vector_floats and self.needs in (None, *hardware.instructions)

    def source(self, template: str) -> str:
        """Fill in a template of the tile with this row."""
        rows, vectors = self.tile
        shapes = {(height, width) for width in range(1, vectors + 1) for height in range(1, rows + 1)}
        shapes |= {(1, WIDEST), (2, WIDEST // 2), *((height, vectors + 1) for height in range(1, rows - 1))}
        return string.Template(read_template(__package__, template)).substitute(
            microkernel=self.name,
            rows=rows,
            vectors=vectors,
            widest=WIDEST,
            step=self.step,
            each_shape=" ".join(f"F({height}, {width})" for height, width in sorted(shapes)),
        )


# For each type of operand, the first row that runs on a CPU is the fastest there.
MICROKERNELS = {
    row.name: row
    for row in (
        Microkernel("avx512_f32", "avx512", 16, (6, 4), "sum = multiply_add(a, b, sum);"),
        Microkernel("avx2_f32", "avx2", 8, (6, 2), "sum = multiply_add(a, b, sum);"),
        Microkernel("neon_f32", "neon", 4, (6, 4), "sum = multiply_add(a, b, sum);"),
        Microkernel("plain_f32", None, 4, (6, 2), "sum += a * b;"),
    )
}


def microkernel_for(hardware: Hardware, operands: DType = f32) -> Microkernel:
    """Return the fastest row for this type of operand."""
    return next(row for row in MICROKERNELS.values() if row.operands is operands and row.runs_on(hardware))
