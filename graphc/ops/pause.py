"""Defines the op at which a step waits for a caller that computes the loss by itself."""

from __future__ import annotations

from dataclasses import dataclass

from graphc.ir import OPS, SeveralResults, TensorType, f32


@dataclass(frozen=True)
class Pause(SeveralResults):
    """Pauses a step so that the caller can read the op's operands, and then write their gradients as its results.

    The first result has a flag for each operand in `wanted`: 1 if it has a gradient, and else 0. Each further result is
    the gradient of one of those operands, or zeros.
    """

    name, operands, has_effects = "pause", ("xs*",), True
    wanted: tuple[int, ...]

    def infer_all(self, *types: TensorType) -> tuple[TensorType, ...]:
        return f32[len(self.wanted)], *(types[index] for index in self.wanted)


OPS[Pause.name] = Pause  # not by `register`: it has no NumPy value to check examples against
