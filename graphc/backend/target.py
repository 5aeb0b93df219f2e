"""What a graph is lowered for."""

from dataclasses import dataclass

from graphc.errors import unknown

TARGETS = ("portable", "cpu", "cuda")


@dataclass(frozen=True)
class Target:
    name: str
    block: int = 0  # the channel block of the CPU's blocked kernels; 0 where they are not used

    def __post_init__(self) -> None:
        if self.name not in TARGETS:
            raise unknown("target", self.name, TARGETS)

    @property
    def alignment(self) -> int:
        return 64 if self.name == "cpu" else 256
