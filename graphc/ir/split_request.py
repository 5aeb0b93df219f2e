"""Records how a model asks for a call to be split among ranks."""

from dataclasses import dataclass

from graphc.ir.types import TensorType


@dataclass(eq=False)
class SplitRequest:
    """Holds the split that a model asks for in one call: for each operand, the number of parts on each axis.

    All nodes of that call share this object.
    """

    counts: tuple[tuple[int, ...], ...]
    operands: tuple[TensorType, ...] = ()

    def counts_for(self, position: int, type: TensorType) -> tuple[int, ...] | None:
        """Return the number of parts on each axis for the call's operand that has the shape of `type`.

        If several have that shape, the operand at `position` is preferred, and then the first. An operand's open size
        matches any size. Return None if no operand matches, or if the model gave no counts for it.
        """
        for index in sorted(range(len(self.operands)), key=lambda index: index != position):
            pairs = zip(self.operands[index].shape, type.shape, strict=False)
            if self.operands[index].rank == type.rank and all(a == b for a, b in pairs if isinstance(a, int)):
                return self.counts[index] if index < len(self.counts) else None
        return None
