"""Parses source text, and explains syntax errors."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import resources
from typing import Any

from lark import Lark, Token, UnexpectedCharacters, UnexpectedInput, UnexpectedToken
from lark.lark import PostLex

from graphc.errors import GraphcError, Location

_WORDS = {"NAME": "a name", "NUMBER": "a number", "STRING": "a string", "SCOPE": "a name", "_NL": "the end of the line"}
_WORDS |= {"$END": "the end of the file", "_PIPE": "'|>'"}
_OPERATORS = {
    "TIMES",
    "POWER",
    "COMPARE",
    "AUGMENT",
    "PLUS",
    "MINUS",
    "AND",
    "OR",
    "IF",
    "AFTER",
    "DOT",
    "AS",
    "LSQB",
    "_PIPE",
}


class _JoinBrackets(PostLex):
    """Drops the line ends inside round and square brackets."""

    always_accept = ("_NL",)

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        depth = 0
        for token in stream:
            depth += (token.type in ("LPAR", "LSQB")) - (token.type in ("RPAR", "RSQB"))
            if token.type != "_NL" or depth <= 0:
                yield token


@cache
def _parser() -> Lark:
    grammar = resources.files(__package__).joinpath("grammar.lark").read_text("utf-8")
    return Lark(
        grammar, parser="lalr", start=["start", "expression"], propagate_positions=True, postlex=_JoinBrackets()
    )


@dataclass(frozen=True)
class SourceFile:
    path: str
    text: str

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    def span(self, first: Any, last: Any = None) -> Location:
        """The place from one tree or token to the end of another."""
        start, end = (getattr(x, "meta", x) for x in (first, first if last is None else last))
        end_column = end.end_column if end.end_line == start.line else 0
        return Location(self.path, start.line, start.column, end_column, self.lines[start.line - 1])

    def parse(self, start: str = "start") -> Any:
        try:
            return _parser().parse(self.text, start)
        except UnexpectedInput as error:
            raise self._explain(error) from None

    def _explain(self, error: UnexpectedInput) -> GraphcError:
        line, column = max(error.line, 1), max(error.column, 1)
        if isinstance(error, UnexpectedCharacters):
            char = error.char
            message = f"unexpected character {char!r}" + (
                "" if char.isascii() else f" ({unicodedata.name(char, 'unnamed')})"
            )
            notes = ["the string is not closed on this line"] if char in "\"'" else []
            notes += ['use straight quotes: "'] if unicodedata.category(char) in ("Pi", "Pf") else []
            return GraphcError(message, Location(self.path, line, column, column + 1, self.lines[line - 1]), notes)
        assert isinstance(error, UnexpectedToken)
        token, accepted = error.token, error.accepts or error.expected
        ends = token.type in ("$END", "_NL")
        message = f"unexpected {_WORDS[token.type].removeprefix('the ') if ends else repr(token.value.strip())}"
        if "NUMBER" in accepted:
            wanted = ["an expression", *(["'}'"] if "RBRACE" in accepted else [])]
        else:
            wanted = sorted({_describe(name) for name in set(accepted) - _OPERATORS or accepted})
        notes = [f"expected {' or '.join(wanted)}"]
        before = self.text[: token.start_pos if token.type != "$END" else None]
        if token.value == ":" and "LBRACE" in accepted:
            notes.append("a block goes in braces: { ... }")
        elif token.value == "//":
            notes.append("a comment starts with #")
        elif "RPAR" in accepted and not before.rpartition("\n")[2].strip():
            notes.append("a bracket on an earlier line may not be closed")
        end = column + (1 if ends else len(token.value.strip()))
        return GraphcError(message, Location(self.path, line, column, end, self.lines[line - 1]), notes)


def _describe(terminal: str) -> str:
    return _WORDS.get(terminal) or f"'{_parser().get_terminal(terminal).pattern.value}'"
