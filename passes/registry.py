"""The table of passes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from graphc.discovery import enter_once

Function = TypeVar("Function", bound=Callable[..., Any])


class Pass(NamedTuple):
    function: Callable[..., Any]
    optional: bool
    on_plan: bool
    optimize_at: float | None


PASSES: dict[str, Pass] = {}


def register_pass(
    *, optional: bool = False, on_plan: bool = False, optimize_at: float | None = None
) -> Callable[[Function], Function]:
    """Enter a function of a graph, or with `on_plan` of a plan, under its name with hyphens.

    The result is right without an `optional` pass, so users may disable it. Every compilation runs the passes that
    have an `optimize_at`, in its order; the others run where `Pipeline` or a rank's compiler names them.
    """

    def enter(function: Function) -> Function:
        enter_once(PASSES, function.__name__.replace("_", "-"), Pass(function, optional, on_plan, optimize_at))
        return function

    return enter
