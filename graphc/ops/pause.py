"""The place where a step waits for a caller that computes the loss by itself."""

from __future__ import annotations

from dataclasses import dataclass

from graphc.ir import OPS, SeveralResults, TensorType


@dataclass(frozen=True)
class Pause(SeveralResults):
    """The caller reads its operands, and then writes its results: the gradients of the operands in `wanted`."""

    name, operands, has_effects = "pause", ("xs*",), True
    wanted: tuple[int, ...]

    def infer_all(self, *types: TensorType) -> tuple[TensorType, ...]:
        return tuple(types[index] for index in self.wanted)


OPS[Pause.name] = Pause  # not by `register`: it has no NumPy value to check examples against
