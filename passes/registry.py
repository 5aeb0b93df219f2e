"""The table of passes."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from graphc.support.discovery import enter_once

Function = TypeVar("Function", bound=Callable[..., Any])


class Pass(NamedTuple):
    function: Callable[..., Any]
    switch: str | None  # the name by which users disable it; None if the result is not right without it
    on_plan: bool
    parameters: frozenset[str]


PASSES: dict[str, Pass] = {}


def register_pass(
    *, optional: bool = False, part_of: str | None = None, on_plan: bool = False
) -> Callable[[Function], Function]:
    """Enter a function of a graph, or with `on_plan` of a plan, under its name with hyphens.

    The result is right without an `optional` pass, so users may disable it. A pass that is `part_of` an optional one
    is disabled with it. A parameter named `target` or `precision` gets the pipeline's.
    """

    def enter(function: Function) -> Function:
        name = function.__name__.replace("_", "-")
        parameters = frozenset(inspect.signature(function).parameters)
        enter_once(PASSES, name, Pass(function, name if optional else part_of, on_plan, parameters))
        return function

    return enter
