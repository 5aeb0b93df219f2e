"""Lists the microkernels. A microkernel is the innermost loop of a product: a tile of sums that stay in registers.

One step of it takes a word of 32 bits for each of the tile's columns from `b`: one float32, two bfloat16 or four bytes
that follow each other in the depth. For each of the tile's rows it takes the same steps of the depth from `a`.

Products of bytes give the same sums on every CPU. The instructions for bfloat16 add in an order of their own and take
subnormal numbers for 0, so their sums differ between CPUs.

The microkernels for the instructions in `cpus.UNPROVEN` are checked against plain arithmetic on the user's CPU before
they are used.
"""

from __future__ import annotations

import string
from dataclasses import dataclass

from graphc.ir import DType, bf16, f32, i8, u8
from graphc.ir.hardware import Hardware, Instructions
from graphc.targets.fusion.rendering import read_template

WIDEST = 8  # vectors, in a tile of one row
MATRIX_UNIT_SPEEDUP = 4  # over vectors of the same type: half of its nominal rate, and not measured
Operands = tuple[DType, DType]
FLOATS: Operands = (f32, f32)
PAIRS: Operands = (bf16, bf16)
FLOATS_BY_PAIRS: Operands = (f32, bf16)
INTEGERS: Operands = (u8, i8)


@dataclass(frozen=True)
class Microkernel:
    """Describes how one set of instructions multiplies one kind of operands."""

    name: str
    needs: Instructions | None
    lanes: int  # the sums in a vector
    tile: tuple[int, int]  # its rows, and the vectors in each
    step: str = ""  # the C statement that adds the products of the vectors `a` and `b` to the vector `sum`
    operands: Operands = FLOATS
    # With no instruction for a whole word of `b`, a step takes it in these parts, each with a word of a widened `a`.
    parts: tuple[str, ...] = ("b",)
    shifts_operand: bool = False  # the step takes 128 from each byte of `a`

    @property
    def rows(self) -> int:
        return self.tile[0]

    @property
    def speedup(self) -> int:
        """How many times as many products it computes in a second as the float32 microkernel does."""
        in_a_word = 4 // self.operands[1].numpy.itemsize
        return in_a_word // len(self.parts) * (MATRIX_UNIT_SPEEDUP if self.is_matrix_unit else 1)

    @property
    def is_matrix_unit(self) -> bool:
        """Whether it runs on a matrix unit, such as AMX.

        Such a microkernel has templates of its own, since one instruction takes many steps for a whole square of sums.
        """
        return not self.step

    def runs_on(self, hardware: Hardware) -> bool:
        return self.lanes == hardware.vector_floats and self.needs in (None, *hardware.instructions)

    def header(self) -> str:
        """Return the C of its tile, which each library of kernels holds."""
        return "" if self.is_matrix_unit else self._source("integer_tile.h" if self.operands == INTEGERS else "tile.h")

    def routine(self) -> str:
        """Return the C of the function `<name>_multiply`, which computes a whole product of floats."""
        return self._source("multiply_squares.c" if self.is_matrix_unit else "multiply.c")

    def check(self) -> str:
        """Return the C of a function that computes some products with this microkernel, and counts the wrong sums."""
        return self._source("check_microkernel.c")

    def _source(self, template: str) -> str:
        """Return the named template, filled in for this microkernel and for each shape that its tile may take."""
        rows, vectors = self.tile
        shapes = {(height, width) for width in range(1, vectors + 1) for height in range(1, rows + 1)}
        shapes |= {(1, WIDEST), (2, WIDEST // 2), *((height, vectors + 1) for height in range(1, rows - 1))}
        return string.Template(read_template(__package__, template)).substitute(
            microkernel=self.name,
            rows=rows,
            vectors=vectors,
            widest=WIDEST,
            step=self.step,
            is_integer=int(self.operands == INTEGERS),
            is_matrix_unit=int(self.is_matrix_unit),
            shifts_operand=int(self.shifts_operand),
            a_has_pairs=int(self.operands[0] is bf16),
            b_has_pairs=int(self.operands[1] is bf16),
            part=" : ".join([*(f"part == {n} ? {part}" for n, part in enumerate(self.parts[:-1])), self.parts[-1]]),
            part_count=len(self.parts),
            first_type="U8" if len(self.parts) == 1 else "short",
            each_shape=" ".join(f"F({height}, {width})" for height, width in sorted(shapes)),
        )


def _x86(instruction: str, registers: str = "v") -> str:
    return f'__asm__("{instruction} %2, %1, %0" : "+{registers}"(sum) : "{registers}"(a), "{registers}"(b));'


def _arm(extension: str, instruction: str, lanes: str, a: str = "a") -> str:
    text = f".arch_extension {extension}\\n{instruction} %0.4s, %1.{lanes}, %2.{lanes}"
    return f'__asm__("{text}" : "+w"(sum) : "w"({a}), "w"(b));'


_FUSED = "sum = multiply_add(a, b, sum);"
_BY_HALVES = ("(vec)((bits)b << 16)", "(vec)((bits)b & 0xffff0000)")
_BY_PAIRS = "sum = add_pair_products(sum, a, b);"
_WIDENED = ("WIDENED_BYTES(b, FIRST_TWO)", "WIDENED_BYTES(b, LAST_TWO)")
_SIGNED_DOT = _arm("dotprod", "sdot", "16b", "a ^ (int)0x80808080")

# For each kind of operands, the first microkernel that runs on a CPU is the fastest there.
MICROKERNELS = {
    row.name: row
    for row in (
        Microkernel("avx512_f32", "avx512", 16, (6, 4), _FUSED),
        Microkernel("avx2_f32", "avx2", 8, (6, 2), _FUSED),
        Microkernel("neon_f32", "neon", 4, (6, 4), _FUSED),
        Microkernel("plain_f32", None, 4, (6, 2), "sum += a * b;"),
        Microkernel("amx_bf16", "amx_bf16", 16, (32, 2), operands=PAIRS),
        Microkernel("avx512_bf16", "avx512_bf16", 16, (6, 4), _x86("vdpbf16ps"), PAIRS),
        Microkernel("neon_bf16", "bf16", 4, (6, 4), _arm("bf16", "bfdot", "8h"), PAIRS),
        Microkernel("avx512_f32_bf16", "avx512", 16, (6, 4), _FUSED, FLOATS_BY_PAIRS, _BY_HALVES),
        Microkernel("avx2_f32_bf16", "avx2", 8, (6, 2), _FUSED, FLOATS_BY_PAIRS, _BY_HALVES),
        Microkernel("neon_f32_bf16", "neon", 4, (6, 4), _FUSED, FLOATS_BY_PAIRS, _BY_HALVES),
        Microkernel("plain_f32_bf16", None, 4, (6, 2), "sum += a * b;", FLOATS_BY_PAIRS, _BY_HALVES),
        Microkernel("amx_int8", "amx_int8", 16, (32, 2), operands=INTEGERS),
        Microkernel("avx512_vnni", "avx512_vnni", 16, (6, 4), _x86("vpdpbusd"), INTEGERS),
        Microkernel("avx512_i16", "avx512", 16, (6, 4), _BY_PAIRS, INTEGERS, _WIDENED),
        Microkernel("avx_vnni", "avx_vnni", 8, (6, 2), _x86("%{vex%} vpdpbusd", "x"), INTEGERS),
        # Widening takes registers too. With six rows, one sum would live in memory, and each step would wait for it.
        Microkernel("avx2_i16", "avx2", 8, (5, 2), _BY_PAIRS, INTEGERS, _WIDENED),
        Microkernel("neon_dot", "dotprod", 4, (6, 4), _SIGNED_DOT, INTEGERS, shifts_operand=True),
        Microkernel("plain_i16", None, 4, (6, 2), _BY_PAIRS, INTEGERS, _WIDENED),
    )
}


def microkernels_for(hardware: Hardware, operands: Operands) -> list[Microkernel]:
    """Return the microkernels for these operands on this CPU, the fastest first. Only `PAIRS` may have none."""
    return [row for row in MICROKERNELS.values() if row.operands == operands and row.runs_on(hardware)]


def microkernel_for(hardware: Hardware, operands: Operands = FLOATS, in_vectors: bool = False) -> Microkernel:
    """Return the fastest microkernel for these operands on this CPU. `in_vectors` rules out a matrix unit.

    Where the CPU has none, which can happen only for `PAIRS`, it raises StopIteration.
    """
    return next(row for row in microkernels_for(hardware, operands) if not (in_vectors and row.is_matrix_unit))
