"""Records where in the user's model each node comes from."""

from __future__ import annotations

from dataclasses import dataclass

from graphc.support.errors import Location


@dataclass(frozen=True)
class Origin:
    """An origin holds the place in the user's source, and the scope of the layer, that a node comes from."""

    location: Location | None = None
    scope: str = ""
    layers: tuple[str, ...] = ()  # of a fused node: the scopes of all that it computes

    def __str__(self) -> str:
        place = str(self.location) if self.location else ""
        return f"{self.scope} ({place})" if self.scope and place else self.scope or place


NOWHERE = Origin()
