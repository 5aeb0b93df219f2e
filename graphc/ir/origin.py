"""Where a node comes from."""

from __future__ import annotations

from dataclasses import dataclass

from graphc.errors import Location
from graphc.ir.types import TensorType


@dataclass(eq=False)
class Requested:
    """The split that a model asks for one call: for each operand, the number of parts on each axis."""

    counts: tuple[tuple[int, ...], ...]
    operands: tuple[TensorType, ...] = ()

    def __str__(self) -> str:
        return str([list(each) for each in self.counts])

    def counts_for(self, position: int, type: TensorType) -> tuple[int, ...] | None:
        """Those of the operand that has this shape: the one at this position, or else the first."""
        for index in sorted(range(len(self.operands)), key=lambda index: index != position):
            pairs = zip(self.operands[index].shape, type.shape, strict=False)
            if self.operands[index].rank == type.rank and all(a == b for a, b in pairs if isinstance(a, int)):
                return self.counts[index] if index < len(self.counts) else None
        return None


@dataclass(frozen=True)
class Origin:
    """Where in the user's model a node comes from."""

    location: Location | None = None
    scope: str = ""
    request: Requested | None = None

    def __str__(self) -> str:
        place = str(self.location) if self.location else ""
        return f"{self.scope} ({place})" if self.scope and place else self.scope or place


NOWHERE = Origin()
