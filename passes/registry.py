"""Keeps the table of all passes by name, which `register_pass` fills."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from graphc.support.discovery import enter_once

Function = TypeVar("Function", bound=Callable[..., Any])


class Pass(NamedTuple):
    """A row of `PASSES` holds a pass's function and what a pipeline must know to call it."""

    function: Callable[..., Any]
    switch: str | None  # the name by which users disable it; None if the result is not right without it
    on_plan: bool  # it takes and returns a plan, not a graph
    parameters: frozenset[str]


PASSES: dict[str, Pass] = {}


def register_pass(
    *, optional: bool = False, part_of: str | None = None, on_plan: bool = False
) -> Callable[[Function], Function]:
    """Return a decorator that enters a pass in `PASSES`, under the function's name with hyphens for underscores.

    A pass takes a graph, or with `on_plan` a plan, and a `PassLog`. The result is right without an `optional` pass, so
    users may disable it. A pass that is `part_of` an optional pass is disabled with it. A parameter named `target` or
    `precision` gets the pipeline's value.
    """

    def enter(function: Function) -> Function:
        name = function.__name__.replace("_", "-")
        parameters = frozenset(inspect.signature(function).parameters)
        enter_once(PASSES, name, Pass(function, name if optional else part_of, on_plan, parameters))
        return function

    return enter
