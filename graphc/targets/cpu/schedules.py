"""Holds a kernel's *schedule*: its template, its microkernel and the sizes of its blocks.

A template chooses these from the shapes and from a description of the CPU, and times nothing. `choose-schedules` writes
them on the `fused` node, where the template then reads them.
"""

from __future__ import annotations

from typing import Any

from graphc.ir.hardware import Hardware
from graphc.ops.fused import Fused
from graphc.support.errors import require
from graphc.targets.cpu.microkernels import FLOATS, Microkernel, Operands, microkernel_for


class Schedule:
    """Gives a template the microkernel and the block sizes for one `fused` node.

    A size that the node's attributes lack is the template's own choice. Every answer is recorded for `attributes`.
    """

    def __init__(self, op: Fused, hardware: Hardware) -> None:
        self.hardware, self._op = hardware, op
        self._given, self._blocks, self._microkernel = dict(op.blocks), dict[str, int](), ""

    def block(self, name: str, choice: int, unit: int = 1, most: int = 1 << 16) -> int:
        """Return the size of the block `name`: the node's own if it gives one, and else the template's `choice`.

        A given size other than `choice` raises a GraphcError unless it is a positive multiple of `unit` up to `most`.
        """
        size = self._blocks[name] = self._given.get(name, choice)
        is_valid = size == choice or (0 < size <= most and size % unit == 0)
        require(is_valid, f"the block '{name}' must be a multiple of {unit} up to {most}, not {size}")
        return size

    def microkernel(self, operands: Operands = FLOATS, in_vectors: bool = False) -> Microkernel:
        """Return this CPU's fastest microkernel for these operands. A node that names a different one is an error.

        `in_vectors` rules out a matrix unit.
        """
        best = microkernel_for(self.hardware, operands, in_vectors)
        is_usable = self._op.microkernel in ("", best.name)
        require(is_usable, f"this CPU's microkernel is {best.name}, not {self._op.microkernel}")
        self._microkernel = best.name
        return best

    def attributes(self) -> dict[str, Any]:
        """Return all that the template has asked for, as attributes of a `fused` node."""
        return {"microkernel": self._microkernel, "blocks": tuple(self._blocks.items())}
