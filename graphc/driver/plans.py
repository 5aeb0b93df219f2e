"""Where a program gets its plans: a compiler, or a tuned file with its one plan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol, cast

from graphc.files import PathLike
from graphc.ir import Graph, Input, Lazy, Sizes, TensorType
from graphc.passes.parallel.shardings import Box
from graphc.plan import Plan, Report

if TYPE_CHECKING:
    from graphc.driver.stages import Stages


@dataclass(frozen=True)
class Selection:
    """The plan for one size of the inputs, and what the feeds must look like."""

    plan: Plan
    inputs: Mapping[str, Input]  # with their sizes and bounds as numbers; on ranks, with their whole types
    defaults: Mapping[str, Lazy]
    sizes: Sizes = field(default_factory=dict)  # of the dimensions that the plan leaves open
    boxes: Mapping[str, Box] = field(default_factory=dict)  # the part of each input that this rank reads
    replaces: Sequence[Plan] = ()  # plans that no later call will select

    @staticmethod
    def of(plan: Plan, sizes: Sizes | None = None, replaces: Sequence[Plan] = ()) -> Selection:
        inputs = {name: op.bind(sizes or {}) for name, op in input_ops(plan.graph).items()}
        return Selection(plan, inputs, plan.graph.weights, sizes or {}, replaces=replaces)


class StagedSelection(NamedTuple):
    """Each stage selects its own plan, as the call reaches it."""

    stages: Stages
    inputs: Mapping[str, Input]
    sizes: Sizes


def input_ops(graph: Graph) -> dict[str, Input]:
    return {name: cast(Input, node.op) for name, node in graph.inputs.items()}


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
