"""Lets a model assert a condition on tensors while it runs."""

from __future__ import annotations

from graphc.ir import Examples, Samples, Value, boolean, i64, register
from graphc.ops.indexing import CheckIndices, Gather


@register
class Assert(CheckIndices):
    """Gives its operand, and fails the run with `message` unless every element is at least `low` and below `high`."""

    name = "assert"
    message: str

    def complaint(self, source: str, fault: str) -> str:
        return self.message

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(0, 1, "it must be 0"), s.integers(0, 1, 2)


def asserting(x: Value, condition: Value, message: str) -> Value:
    """Return `x`, in a form that fails the run unless the boolean scalar `condition` holds.

    The caller must use the result in place of `x`, or the check is pruned. A false condition becomes an index that is
    out of range, so a portable file fails too.
    """
    index = Assert(0, 1, message)((~condition).astype(i64))
    one = Gather(0, wraps=False)(x.emitter.constant([1], i64), index).astype(x.dtype)
    return x & one if x.dtype is boolean else x * one
