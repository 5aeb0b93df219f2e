"""The schedule of a kernel: its template, its microkernel and the sizes of its blocks."""

from __future__ import annotations

from typing import Any

from graphc.ir.hardware import Hardware
from graphc.ops.fused import Fused
from graphc.support.errors import require
from graphc.targets.cpu.microkernels import FLOATS, MICROKERNELS, Microkernel, Operands, microkernel_for


class Schedule:
    """Answers a template's questions from a `fused` node's attributes. What those leave open, it chooses and keeps."""

    def __init__(self, op: Fused, hardware: Hardware) -> None:
        self.hardware, self._op = hardware, op
        self._given, self._blocks, self._microkernel = dict(op.blocks), dict[str, int](), ""

    def block(self, name: str, choice: int, unit: int = 1, most: int = 1 << 16) -> int:
        """Return the size of a block. The template prefers `choice`, and takes any multiple of `unit` up to `most`."""
        size = self._blocks[name] = self._given.get(name, choice)
        is_valid = size == choice or (0 < size <= most and size % unit == 0)
        require(is_valid, f"the block '{name}' must be a multiple of {unit} up to {most}, not {size}")
        return size

    def microkernel(self, operands: Operands = FLOATS, in_vectors: bool = False) -> Microkernel:
        """Return the row of the table that computes this kernel's products."""
        best = microkernel_for(self.hardware, operands, in_vectors)
        is_usable = MICROKERNELS.get(self._op.microkernel, best) is best
        require(is_usable, f"this CPU's microkernel is {best.name}, not {self._op.microkernel}")
        self._microkernel = best.name
        return best

    def attributes(self) -> dict[str, Any]:
        """Return all that the template has asked for, as attributes of a `fused` node."""
        return {"microkernel": self._microkernel, "blocks": tuple(self._blocks.items())}
