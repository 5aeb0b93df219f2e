"""A parsed file and its definitions."""

from __future__ import annotations

import inspect
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from lark import Token

from graphc.frontend.language.parser import SourceFile
from graphc.support.errors import GraphcError, Location


@dataclass(eq=False)
class Module:
    file: SourceFile
    definitions: dict[str, Definition] = field(default_factory=dict)
    models: list[Definition] = field(default_factory=list)
    setup: list[Any] = field(default_factory=list)  # imported modules and top-level assignments, in order


@dataclass(eq=False)
class Definition:
    """A `def` or a `model`."""

    module: Module
    tree: Any

    @property
    def name(self) -> str:
        return str(self.tree.children[0])

    @property
    def place(self) -> Location:
        return self.module.file.span(self.tree.children[0])

    @property
    def parameters(self) -> list[tuple[Token, Any]]:
        listed = self.tree.children[1]
        return [tuple(parameter.children) for parameter in listed.children] if listed else []

    @cached_property
    def signature(self) -> inspect.Signature:
        """Each default is its unevaluated expression."""
        kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
        try:
            return inspect.Signature([inspect.Parameter(str(n), kind, default=d or empty) for n, d in self.parameters])
        except ValueError as error:
            raise GraphcError(f"invalid parameters: {error}", self.place) from None

    @cached_property
    def is_layer(self) -> bool:
        """Whether it declares variables itself, and so needs a scope even without `as`."""
        return any(self.tree.find_data("declare"))
