"""The ops by which a run refuses a divisor of zero, and changes no variable when it refuses anything."""

from __future__ import annotations

import numpy as np

from graphc.ir import Examples, Samples, TensorType, register
from graphc.ir.structure import Identity
from graphc.ops.indexing import CheckIndices


@register
class CheckDivisors(CheckIndices):
    """A check that fails where its operand, which flags the zeros among some integer divisors, is not 0."""

    name = "check_divisors"

    def complaint(self, source: str, fault: str) -> str:
        return f"integer division by zero: a divisor{source} is 0"

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(0, 1), s.integers(0, 1, 3)


@register
class WriteGate(Identity):
    """The flag that says that nothing in the run has failed. In a graph that has one, every write waits for it."""

    name, has_effects, differentiable = "write_gate", True, False

    def view(self, x: TensorType) -> int:
        return 0

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(), np.array(True)
