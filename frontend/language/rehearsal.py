"""Finds out early that a model's calls will exceed a limit on work, as where a function calls itself twice.

Once a model has used a small share of a limit, it is rehearsed: run again on the side, where a call that is like an
earlier call is counted but not run.
"""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from graphc.frontend.builder import Builder
from graphc.frontend.language.elaborator import Elaborator
from graphc.frontend.language.modules import Definition
from graphc.frontend.language.work import LEAST_SHARE, Counts
from graphc.frontend.tracing import tracing
from graphc.ir import Value
from graphc.support.errors import GraphcError, LimitError, Location


class RehearsingElaborator(Elaborator):
    """This elaborator rehearses the model once, at the first call of a `def` after `LEAST_SHARE` of a limit is used."""

    def model(self, model: Definition, settings: Mapping[str, Any]) -> dict[str, Value]:
        self._unrehearsed: tuple[Definition, Mapping[str, Any]] | None = model, settings
        return super().model(model, settings)

    def _call_definition(
        self, definition: Definition, args: list[Any], kwargs: dict[str, Any], label: str | None, place: Location
    ) -> Any:
        if self._unrehearsed and self.work.share_used() >= LEAST_SHARE:
            with ThreadPoolExecutor(1) as thread:  # for a stack of its own, since this one may be deep
                thread.submit(_Rehearsal(self).try_model, *self._unrehearsed).result()
            self._unrehearsed = None
        return super()._call_definition(definition, args, kwargs, label, place)


class _Rehearsal(Elaborator):
    """This elaborator only counts a model's work, and its graph is thrown away.

    It takes two calls to cost the same if their arguments' values and their tensors' types are equal.
    """

    def __init__(self, real: Elaborator) -> None:
        super().__init__(Builder(real.b.training, real.b.sizes), real.said)
        self.b.from_python = False
        self._calls: dict[object, tuple[Any, Counts]] = {}

    def try_model(self, model: Definition, settings: Mapping[str, Any]) -> None:
        """Run the model, and raise `LimitError` if it exceeds a limit. Other errors in the model are ignored."""
        try:
            with tracing(self.b):
                self.model(model, settings)
        except LimitError:
            raise
        except GraphcError:
            return  # if it is the model's fault, the real run finds it

    def _print(self, args: list[Any], place: Location) -> Any:
        return next((x for x in args if isinstance(x, Value)), args[0])

    def _call_definition(
        self, definition: Definition, args: list[Any], kwargs: dict[str, Any], label: str | None, place: Location
    ) -> Any:
        key = id(definition), repr((args, kwargs))
        if key in self._calls:
            self.work.skip(self._calls[key][1])
        else:
            before = self.work.total()
            result = super()._call_definition(definition, args, kwargs, label, place)
            self._calls[key] = result, self.work.since(before)
        return self._calls[key][0]
