"""Encodes graphs as flat tables for JSON, and decodes them, in far less time than the text form takes.

Only the same version of graphc can read a table back. A row is a scalar, or a list of a tag and the numbers of earlier
rows. Decoding makes only the classes named here and the registered ops.
"""

from __future__ import annotations

import base64
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from graphc.ir.body import Body
from graphc.ir.dims import Factor, Sym, static
from graphc.ir.graph import Graph, Node, ancestors
from graphc.ir.guards import Guard
from graphc.ir.lazy import RECIPES, Lazy
from graphc.ir.op import OPS
from graphc.ir.origin import Origin
from graphc.ir.split_request import SplitRequest
from graphc.ir.types import DType, ForeignType, TensorType
from graphc.support.errors import Location

RECORDS = (Graph, Node, TensorType, ForeignType, Guard, Origin, Location, SplitRequest)
MOST_DATA_BYTES = 16 << 20  # of all the weights that are neither given nor made by a recipe


class NotEncodableError(Exception):
    pass


class Encoder:
    """Turns values, such as graphs, into the table `rows`.

    Equal values share a row, except for nodes and split requests, which compare by identity.
    """

    def __init__(self, given: Mapping[str, Lazy]) -> None:
        """Start an empty table. The `given` weights are written by key alone, so `decode` must be given them too."""
        self.rows: list[Any] = []
        self._keys = {id(data): key for key, data in given.items()}
        self._by_row: dict[object, int] = {}
        self._by_id: dict[int, int] = {}
        self._alive: list[object] = []  # so that no id is used again
        self._data_bytes = 0

    def add(self, value: Any) -> int:
        """Encode the value and all of its parts, and return the number of the value's row.

        Raise a NotEncodableError for a part of an unknown class, or if the table would hold more than `MOST_DATA_BYTES`
        of weight data. The rows that were added until then stay.
        """
        if (number := self._by_id.get(id(value))) is not None:
            return number
        if type(value) is Node and not all(id(x) in self._by_id for x in value.inputs):  # recursion would go too deep
            for node in ancestors(value.inputs, lambda node: () if id(node) in self._by_id else node.inputs):
                self.add(node)
        row = value.item() if isinstance(value, np.generic) else value
        if row is None or type(row) in (bool, int, float, str):
            key: object = repr(row)
        else:
            tag, parts = self._parts(value)
            row = [tag, *map(self.add, parts)]
            key = id(value) if type(value) in (Node, SplitRequest) else tuple(row)
        number = self._by_id[id(value)] = self._by_row.setdefault(key, len(self.rows))
        if number == len(self.rows):
            self.rows.append(row)
        self._alive.append(value)
        return number

    def _parts(self, value: Any) -> tuple[str, Sequence[Any]]:
        """Return the tag of a value that is no scalar, and the parts from which `decode` makes it again."""
        if fields := _fields().get(type(value)):
            return fields[0], [getattr(value, name) for name in fields[1]]
        match value:
            case Factor():
                return "factor", value
            case tuple():
                return "tuple", value
            case Mapping():
                return "mapping", [part for item in value.items() for part in item]
            case DType():
                return "dtype", [value.name]
            case bytes():
                return "bytes", [base64.b64encode(value).decode()]
            case Sym():
                return "sym", [value.terms]
            case Body():
                return "body", [value.graph]
            case Lazy() if id(value) in self._keys:
                return "given", [self._keys[id(value)]]
            case Lazy(made_by=(name, arguments)):
                return "recipe", [name, *arguments]
            case Lazy() if self._data_bytes + value.type.nbytes <= MOST_DATA_BYTES:
                self._data_bytes += value.type.nbytes
                return "data", [value.type, b"".join(value.byte_pieces())]
        raise NotEncodableError(f"{value!r:.60}")


@cache
def _fields() -> dict[type, tuple[str, list[str]]]:
    """Return the tag and the field names of each dataclass that can be encoded.

    The result is cached, so the first call must come after all ops are registered.
    """
    tags = {cls: cls.__name__ for cls in RECORDS} | {cls: f"op {name}" for name, cls in OPS.items()}
    return {cls: (tag, [field.name for field in dataclasses.fields(cls)]) for cls, tag in tags.items()}


def decode(rows: Sequence[Any], given: Mapping[str, Lazy]) -> list[Any]:
    """Return the value of each row of an `Encoder`'s table. `given` holds the weights that were written by key."""
    makers: dict[str, Callable[..., Any]] = {tag: _by_name(cls, names) for cls, (tag, names) in _fields().items()}
    makers |= {
        "Node": Node,
        "factor": Factor,
        "tuple": lambda *items: items,
        "mapping": lambda *parts: dict(zip(parts[::2], parts[1::2], strict=True)),
        "dtype": DType.__members__.__getitem__,
        "bytes": base64.b64decode,
        "sym": Sym,
        "body": Body,
        "given": given.__getitem__,
        "recipe": lambda name, *arguments: RECIPES[name](*arguments),
        "data": lambda type, data: Lazy.of(np.frombuffer(data, type.dtype.numpy).reshape(static(type.shape))),
    }
    values: list[Any] = []
    for row in rows:
        values.append(makers[row[0]](*map(values.__getitem__, row[1:])) if type(row) is list else row)
    return values


def _by_name(cls: type, names: Sequence[str]) -> Callable[..., Any]:
    """Return a function that makes a `cls` by passing its arguments as the keywords `names`."""
    return lambda *values: cls(**dict(zip(names, values, strict=True)))
