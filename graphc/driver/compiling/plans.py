"""Where a program gets its plans: a compiler, or a tuned file with its one plan."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from graphc.driver.compiling.selection import Selection
from graphc.driver.compiling.stages import Stages
from graphc.ir import Input, Lazy, Sizes, TensorType
from graphc.plan import Plan, Report
from graphc.support.files import PathLike


class StagedSelection(NamedTuple):
    """Each stage selects its own plan, as the call reaches it."""

    stages: Stages
    inputs: Mapping[str, Input]
    sizes: Sizes


class Plans(Protocol):
    inputs: Mapping[str, TensorType]
    size_note: str | None  # why feeds of another size are refused
    takes_empty_inputs: bool

    def plan(self) -> Plan:
        """That of the first sizes, exactly. A graph that runs in stages has none."""

    def stages(self) -> Stages | None:
        """Those of the first sizes, if the graph runs in stages."""

    def report(self) -> Report: ...

    def select(self, sizes: Sizes, rows: tuple[int, ...] = ()) -> Selection | StagedSelection:
        """`rows` holds each rank's share of the batch, where these are not the usual ones."""

    def weights(self) -> Mapping[str, Lazy]:
        """The first value of each of the model's variables."""

    def write_tuned(self, path: PathLike, state: Mapping[str, Lazy] | None = None) -> None: ...
