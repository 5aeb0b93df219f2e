"""Defines the records for a parsed `.dsl` file and for the definitions in it."""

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
    """A module is one parsed `.dsl` file, with its own definitions and the imported ones."""

    file: SourceFile
    definitions: dict[str, Definition] = field(default_factory=dict)
    models: list[Definition] = field(default_factory=list)
    setup: list[Any] = field(default_factory=list)  # imported modules and top-level assignments, in order


@dataclass(eq=False)
class Definition:
    """A definition is the syntax tree of one `def` or `model`, with the module that it stands in."""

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
        """Each parameter's name, and the expression of its default or None."""
        listed = self.tree.children[1]
        return [tuple(parameter.children) for parameter in listed.children] if listed else []

    @cached_property
    def signature(self) -> inspect.Signature:
        """The Python signature that calls are bound against. Each default in it is an unevaluated expression."""
        kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
        try:
            return inspect.Signature([inspect.Parameter(str(n), kind, default=d or empty) for n, d in self.parameters])
        except ValueError as error:
            raise GraphcError(f"invalid parameters: {error}", self.place) from None

    @cached_property
    def is_layer(self) -> bool:
        """Whether the definition itself declares variables, and so needs a scope even without `as`."""
        return any(self.tree.find_data("declare"))
