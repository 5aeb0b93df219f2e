"""Defines what a program needs of the source of its plans: a compiler, or a tuned file with its one plan."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from graphc.driver.compiling.selection import Selection
from graphc.driver.compiling.stages import Stages
from graphc.ir import Input, Lazy, Sizes, TensorType
from graphc.plan import Plan, Report
from graphc.support.files import PathLike


class StagedSelection(NamedTuple):
    """Stands in for a `Selection` where the graph runs in stages.

    Each stage selects its plan as the call reaches it.
    """

    stages: Stages
    inputs: Mapping[str, Input]
    sizes: Sizes


class Plans(Protocol):
    """Gives an executor the plan for each size of the inputs."""

    inputs: Mapping[str, TensorType]
    size_note: str | None  # why feeds of another size are refused
    takes_empty_inputs: bool

    def plan(self) -> Plan:
        """Return the exact plan for the first sizes. Raise a `GraphcError` if the graph runs in stages."""

    def stages(self) -> Stages | None:
        """Return the stages at the first sizes, or None if one plan holds the graph."""

    def report(self) -> Report: ...

    def select(self, sizes: Sizes, rows: tuple[int, ...] = ()) -> Selection | StagedSelection:
        """Return the plan or the stages that run these sizes.

        `rows` holds each rank's share of the batch, and is empty for the usual shares.
        """

    def weights(self) -> Mapping[str, Lazy]:
        """Return the first value of each of the model's variables."""

    def write_tuned(self, path: PathLike, state: Mapping[str, Lazy] | None = None) -> None: ...
