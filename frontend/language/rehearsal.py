"""Finds early that calls will pass a limit, as where a function calls itself twice.

Once a model has taken some work, it is run again on the side, where a call like an earlier one is only counted.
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
    """Its graph means nothing. A call's work goes by its arguments' values and its tensors' types alone."""

    def __init__(self, real: Elaborator) -> None:
        super().__init__(Builder(real.b.training, real.b.sizes), real.said)
        self.b.from_python = False
        self._calls: dict[object, tuple[Any, Counts]] = {}

    def try_model(self, model: Definition, settings: Mapping[str, Any]) -> None:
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
