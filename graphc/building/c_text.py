"""Writes names, numbers and tables as C. No text from a model reaches a source file by any other way."""

from __future__ import annotations

import re
import string
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from graphc.ir import Dim, DType
from graphc.ir.dims import Factor, terms_of
from graphc.support.errors import GraphcError
from graphc.targets.fusion.rendering import read_template

# The keywords of C and C++, and the words that their compilers and usual headers define.
TAKEN_WORDS = frozenset(
    """alignas alignof and and_eq asm assert auto bitand bitor bool break case catch char class co_await co_return
    co_yield compl complex concept const const_cast consteval constexpr constinit continue decltype default delete do
    double dynamic_cast else enum errno explicit export extern false far float for friend goto i386 if imaginary inline
    int interface linux long main mutable namespace near new noexcept noreturn not not_eq nullptr operator or or_eq
    private protected public register reinterpret_cast requires restrict return short signed sizeof small static
    static_assert static_cast std stderr stdin stdout struct switch template this thread_local throw true try typedef
    typeid typename typeof typeof_unqual union unix unsigned using virtual void volatile while xor xor_eq
    NULL""".split()
)
LONGEST_NAME = 48
FUNCTIONS = {"//": "floor_divide", "min": "least", "max": "most"}  # of tables.h


class Code(str):
    """A `Code` is text that is C already, so `initializer` does not quote it."""


class Listed(NamedTuple):
    """Holds the items of a field that the C templates declare with `LIST`.

    An item that is itself a Python list stands for several items, which are written on one line.
    """

    item_type: str
    items: Sequence[object]


def check_library_name(name: object) -> None:
    """Refuse a library name that cannot name a type in C and C++, or start the names of the library's functions."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) or len(name) > LONGEST_NAME:
        note = f"use up to {LONGEST_NAME} ASCII letters, digits and underscores, and start with a letter"
        raise GraphcError(f"the library's name must be a C identifier, not {name!r:.60}", notes=[note])
    if _is_taken(name):
        raise GraphcError(f"the library cannot be named '{name}', which has a meaning of its own in C or C++")


def _is_taken(word: str) -> bool:
    return word in TAKEN_WORDS or word.endswith("_t")


def new_identifier(text: str, used: Collection[str]) -> str:
    """Return a lower-case C identifier that resembles the text, is not reserved in C or C++, and is not in `used`."""
    stem = "_".join(re.findall(r"[a-z0-9]+", text.lower()))[:LONGEST_NAME].rstrip("_")
    stem = stem if stem[:1].isalpha() else f"tensor_{stem}".rstrip("_")
    word, number = stem, 1
    while _is_taken(word) or word in used:
        word, number = f"{stem}_{number}", number + 1
    return word


def element_type(dtype: DType) -> str:
    """Return the C type in which a caller holds such elements. A 16-bit float is a `uint16_t`, and a bool a byte."""
    if dtype.is_integer:
        return f"{dtype.value}_t"
    return {1: "uint8_t", 2: "uint16_t", 4: "float", 8: "double"}[dtype.numpy.itemsize]


def utf8(text: str) -> bytes:
    return text.encode("utf-8", "backslashreplace")


def string_literal(text: str) -> Code:
    """Return the text as a string of C. Question marks are escaped too, since they could form a trigraph."""
    escaped = (chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}" for byte in utf8(text))
    return Code(f'"{"".join(escaped)}"')


def expression(dim: Dim, names: Mapping[str, str]) -> str:
    """Return the C that computes a dimension. `names` holds the C for each named dimension."""

    def factor(each: Factor) -> str:
        if each.kind == "name":
            return names[each.text]
        return f"{FUNCTIONS[each.kind]}({', '.join(expression(x, names) for x in each.operands)})"

    terms = (
        " * ".join([str(coefficient)] * (coefficient != 1 or not term) + [*map(factor, term)])
        for term, coefficient in terms_of(dim).items()
    )
    return " + ".join(terms).replace("+ -", "- ")


def initializer(value: object) -> Code:
    """Return the C initializer for a Python value.

    A tuple becomes a struct with its fields in order, a mapping a struct with named fields, a `Listed` an array with
    its length, and None becomes 0.
    """
    match value:
        case Code():
            return value
        case str():
            return string_literal(value)
        case None:
            return Code("0")
        case int():
            return Code(f"{value:d}" if value > -(2**63) else "INT64_MIN")
        case Listed(item_type, items):
            lines = [item if isinstance(item, list) else [item] for item in items]
            text = "".join(f"{', '.join(map(initializer, line))},\n" for line in lines)
            return Code(f"{{(const {item_type}[]){{\n{text}}}, {sum(map(len, lines))}}}" if items else "{0, 0}")
        case Mapping():
            return Code("{\n" + "".join(f".{name} = {initializer(each)},\n" for name, each in value.items()) + "}")
    assert isinstance(value, tuple), value
    return Code(f"{{{', '.join(map(initializer, value))}}}")


def from_template(file: str, **values: object) -> str:
    """Return a template of this package, with the values in place of their `$` names."""
    return string.Template(read_template(__package__, file)).substitute(values)
