"""The place where a step waits for a caller that computes the loss by itself."""

from __future__ import annotations

from dataclasses import dataclass

from graphc.ir import OPS, SeveralResults, TensorType, f32


@dataclass(frozen=True)
class Pause(SeveralResults):
    """The caller reads its operands, and then writes its results.

    The first result says which operands in `wanted` have a gradient: 1 for those, and 0 for the rest. Each further one
    is the gradient of such an operand, or zeros.
    """

    name, operands, has_effects = "pause", ("xs*",), True
    wanted: tuple[int, ...]

    def infer_all(self, *types: TensorType) -> tuple[TensorType, ...]:
        return f32[len(self.wanted)], *(types[index] for index in self.wanted)


OPS[Pause.name] = Pause  # not by `register`: it has no NumPy value to check examples against
