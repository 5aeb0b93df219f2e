"""Parses source text, and explains syntax errors."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import resources
from typing import Any

from lark import Lark, Token, UnexpectedCharacters, UnexpectedInput, UnexpectedToken
from lark.lark import PostLex

from graphc import limits
from graphc.support.errors import GraphcError, Location

_WORDS = {"NAME": "a name", "NUMBER": "a number", "STRING": "a string", "SCOPE": "a name", "_NL": "the end of the line"}
_WORDS |= {"$END": "the end of the file", "_PIPE": "'|>'"}
_OPERATORS = set("TIMES POWER COMPARE AUGMENT PLUS MINUS AND OR IF AFTER DOT AS LSQB _PIPE".split())
# What people write out of habit or paste from a page, by a pattern for the line in which the syntax error lies.
_HABITS = {
    r"\b(def|model|if|elif|else|for)\b[^{]*:\s*($|return\b)": "a block goes in braces: { ... }",
    r"^\s*def\b[^{]*(\w\s*:\s*\w|->)": "a def takes no type annotations",
    r"^\s*(//|/\*|\"\"\"|''')|\s//\s+\w+\s+\w": "a comment starts with #",
    r"^\s*(from\s+[\w.]+\s+)?import\s+\w": 'layers need no import; another file is taken with import "blocks.dsl"',
    r"^\s*class\s": "there are no classes: a def that calls layers is one",
    r"^\s*while\s": "there is no while: unroll with for i in range(n) { ... }",
    r"\b(nn|F|torch|np|gc|self)\.[\w.]+\(": "call functions by their bare names, as in relu(x)",
    r"[\w)\]]\.[^\W\d]\w*\(": "tensors have no methods: write f(x, ...) or x |> f(...)",
    r"[\[(][^\])]*\sfor\s+\w+\s+in\s": "there are no comprehensions: add to a list in a for loop",
    r"\blambda\b": "there is no lambda: use a def",
    r"\sis\s+(not\s+)?[Nn]one\b": "compare with == none or != none",
    r"\\\s*$": "a line goes on inside brackets, or when the next starts with |>; it takes no backslash",
    r"&&|\|\||!(?!=)": "the logical operators are and, or and not",
    r"\w\s*\^\s*\w": "a power is written **",
    r"[\u2018-\u201f«»]": 'use straight quotes: "',
    r"[\u2010-\u2015\u2212]": "use a plain minus: -",
    r"[\uff01-\uff5e]": "use ASCII punctuation, not the full-width forms",
    r"\x00": "the file may be UTF-16 without a byte order mark: save it as UTF-8",
}  # fmt: skip


class _TooDeepError(Exception):
    """Brackets are nested beyond the limit. The exception's argument is the bracket that is one too many."""


class _JoinBrackets(PostLex):
    """Drops the line ends inside round and square brackets, and limits the nesting of all three kinds."""

    always_accept = ("_NL",)

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        depth = blocks = 0
        for token in stream:
            depth += (token.type in ("LPAR", "LSQB")) - (token.type in ("RPAR", "RSQB"))
            blocks += (token.type == "LBRACE") - (token.type == "RBRACE")
            if depth + blocks > limits.NESTING:
                raise _TooDeepError(token)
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
        """Return the location from the start of one tree or token to the end of another, by default the same one."""
        start, end = (getattr(x, "meta", x) for x in (first, first if last is None else last))
        end_column = end.end_column if end.end_line == start.line else 0
        return Location(self.path, start.line, start.column, end_column, self.lines[start.line - 1])

    def parse(self, start: str = "start") -> Any:
        """Return the syntax tree of the text, from the grammar rule `start`. A syntax error is a `GraphcError`."""
        try:
            return _parser().parse(self.text, start)
        except UnexpectedInput as error:
            explained = self._explain(error)
            line = self.lines[max(error.line, 1) - 1].partition("#")[0][:300]
            explained.notes += [hint for pattern, hint in _HABITS.items() if re.search(pattern, line)][:1]
            raise explained from None
        except _TooDeepError as error:
            message = f"too many brackets inside one another: the limit is {limits.NESTING}"
            raise GraphcError(message, self.span(*error.args)) from None

    def _explain(self, error: UnexpectedInput) -> GraphcError:
        """Turn Lark's syntax error into a `GraphcError` that says what was found, and what was expected."""
        line, column = max(error.line, 1), max(error.column, 1)
        if isinstance(error, UnexpectedCharacters):
            char = error.char
            message = f"unexpected character {char!r}" + (
                "" if char.isascii() else f" ({unicodedata.name(char, 'unnamed')})"
            )
            notes = ["the string is not closed on this line"] if char in "\"'" else []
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
        if "RPAR" in accepted and not before.rpartition("\n")[2].strip():
            notes.append("a bracket on an earlier line may not be closed")
        end = column + (1 if ends else len(token.value.strip()))
        return GraphcError(message, Location(self.path, line, column, end, self.lines[line - 1]), notes)


def _describe(terminal: str) -> str:
    return _WORDS.get(terminal) or f"'{_parser().get_terminal(terminal).pattern.value}'"
