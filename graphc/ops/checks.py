"""Defines the ops by which a run refuses a divisor of zero, and changes no variable when any check fails."""

from __future__ import annotations

import numpy as np

from graphc.ir import Examples, Samples, TensorType, register
from graphc.ir.structure import Identity
from graphc.ops.indexing import CheckIndices


@register
class CheckDivisors(CheckIndices):
    """Fails the run if an integer divisor is 0. Its operand flags the zero divisors, and so must be all 0."""

    name = "check_divisors"

    def complaint(self, source: str, fault: str) -> str:
        return f"integer division by zero: a divisor{source} is 0"

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(0, 1), s.integers(0, 1, 3)


@register
class WriteGate(Identity):
    """Marks the flag which says that no check of the run has failed. Every write in the graph waits for this node."""

    name, has_effects, differentiable = "write_gate", True, False

    def view(self, x: TensorType) -> int:
        return 0

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(), np.array(True)
