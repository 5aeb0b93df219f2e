"""Defines the errors that a user can cause, and how they print."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Location:
    """A location is a place in a source file. Columns count from 1, and 0 means the whole line."""

    file: str
    line: int
    column: int = 0
    end_column: int = 0
    text: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" + (f":{self.column}" if self.column else "")

    def excerpt(self) -> list[str]:
        """Return the lines that show this place in an error: its file and line, and the source with carets under it."""
        gutter = " " * (len(str(self.line)) + 1)
        lines = [printable(f"{gutter}--> {self}")]
        text = self.text.rstrip()
        if not text:
            return lines
        start = self.column - 1 if self.column else len(text) - len(text.lstrip())
        end = self.end_column - 1 if self.end_column else len(text)
        if len(text) > 160:  # generated sources can be one huge line
            skip = max(0, start - 60)
            text, start, end = text[skip : skip + 160], start - skip, min(end - skip, 160)
        indent = len(text[:start].expandtabs(4))
        carets = " " * indent + "^" * max(1, len(text[:end].expandtabs(4)) - indent)
        return [*lines, f"{gutter} |", f" {self.line} | {text.expandtabs(4)}", f"{gutter} | {carets}"]


class GraphcError(Exception):
    """graphc raises this error for any fault in a model, a file, a feed or an option."""

    def __init__(self, message: str, location: Location | None = None, notes: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.message = message
        self.location = location
        self.notes = list(notes)

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle the error as a plain GraphcError. A worker pool would hang on a subclass that it cannot rebuild."""
        return GraphcError, (self.message, self.location, self.notes)

    def at(self, location: Location | None) -> GraphcError:
        """Give the error this location, unless it already has one, which is more exact. Return the error."""
        self.location = self.location or location
        return self

    def __str__(self) -> str:
        lines = [printable(self.message.rstrip())]
        gutter = "  "
        if self.location:
            lines += self.location.excerpt()
            gutter = " " * (len(str(self.location.line)) + 1)
        for note in self.notes:  # it may go on in indented lines, as an excerpt does
            lines += map(printable, re.split(r"\n(?= )", f"{gutter} = {note}"))
        return "\n".join(lines)


class LimitError(GraphcError):
    """A model is past one of the bounds in `graphc.limits`."""


class UnknownSizeError(GraphcError):
    """The model needs a number where it has only the name of a dimension."""

    def __init__(self, what: str, names: Sequence[str]) -> None:
        self.names = tuple(dict.fromkeys(names))
        self.batch: tuple[str, ...] = ()  # the model's batch dimensions, once they are known
        super().__init__(f"{what} needs the size of {' and '.join(self.names)}")


class NoNativeFormError(GraphcError):
    """An ONNX node may well be valid, but graphc's own ops cannot say it. It stays opaque."""


def require(condition: object, message: str) -> None:
    """Raise a GraphcError with this message unless the condition holds."""
    if not condition:
        raise GraphcError(message)


def did_you_mean(word: str, choices: Iterable[str]) -> list[str]:
    """Return a list with one note that suggests the choice closest to `word`, or an empty list if none is close."""
    by_lower = {choice.lower(): choice for choice in choices}
    closest = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return [f"did you mean '{printable(by_lower[name])}'?" for name in closest]


def unknown(kind: str, word: object, choices: Iterable[str]) -> GraphcError:
    """Return the error for a name that is not among `choices`, with the closest choice or a short list of them."""
    known = list(choices)
    notes = did_you_mean(str(word), known)
    if not notes and 0 < len(known) <= 20:
        notes = [f"expected one of: {listing(known, 20)}"]
    return GraphcError(f"unknown {kind} '{word}'", notes=notes)


def listing(items: Sequence[str], most: int = 8) -> str:
    """Join the first `most` items with commas, and say how many more there are."""
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return printable(", ".join(items[:most])) + more


class TooManyElementsError(GraphcError):
    """A tensor is too large for its kernel, whatever memory there is."""


def printable(text: str) -> str:
    """Return the text as one line, with line ends and other control characters spelled out.

    Names come from users' files, and could otherwise drive the terminal or forge a line of a log.
    """
    return "".join(c if c.isprintable() or c == "\t" else repr(c)[1:-1] for c in text)
