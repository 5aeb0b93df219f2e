"""Defines the options of a compilation."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from graphc.ir import DType
from graphc.ir.attributes import coerce
from graphc.ir.target import Target
from graphc.passes.pipelines import Pipeline
from graphc.support.units import parse_bytes

Precision = Literal["f32", "bf16", "f16"]


@dataclass(frozen=True)
class Options:
    """Holds all that decides a model's plans, apart from the model and its sizes."""

    target: Target
    disabled: Collection[str] = ()
    memory_budget: int | str | None = None
    exact_plans_only: bool = False  # a CUDA graph records its shapes
    precision: Precision = "f32"
    shared: frozenset[str] = frozenset()  # the keys whose storage other programs have too
    per_parameter: bool = False  # each parameter counts its own updates, since not every size trains all of them

    def __post_init__(self) -> None:
        coerce(self.precision, Precision, "precision")

    @property
    def budget_bytes(self) -> int | None:
        return None if self.memory_budget is None else parse_bytes(self.memory_budget)

    def pipeline(self) -> Pipeline:
        return Pipeline(
            self.disabled, self.target, DType[self.precision], self.shared, per_parameter=self.per_parameter
        )
