"""Reads the text form of a graph."""

from __future__ import annotations

import dataclasses
import json
import operator
import zlib
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeVar

import numpy as np
from lark import Lark, Token, Tree, UnexpectedInput

from graphc.ir.attributes import annotations_of, coerce
from graphc.ir.body import Body
from graphc.ir.dims import Dim, as_dim, maximum, minimum, static
from graphc.ir.graph import Graph, Node, make_node
from graphc.ir.guards import Guard
from graphc.ir.lazy import Lazy
from graphc.ir.op import OPS, Op
from graphc.ir.origin import NOWHERE, Origin
from graphc.ir.split_request import SplitRequest
from graphc.ir.structure import Constant, Input, Variable, Weight
from graphc.ir.types import DType, ForeignType, TensorType
from graphc.ir.verify import verify
from graphc.support.errors import GraphcError, Location, require, unknown

GRAMMAR = r"""
?start: graph
graph: "graph" STRING "{" (node | output | update | guard | dim | bound | split)* "}"
node: ID "=" NAME "(" arguments ")" ":" types [SPLIT_ID] [origin]
dim: "dim" NAME
bound: "bound" NAME "=" NUMBER
split: "split" SPLIT_ID "=" list "of" "(" [types] ")"
types: type ("," type)*
output: "output" STRING "=" ID
update: "update" STRING "=" ID
guard: "guard" sum RELATION sum [STRING] [origin]
arguments: (_argument ("," _argument)*)?
_argument: ID | attribute
attribute: NAME "=" (value | graph)
type: NAME list | "foreign" "(" STRING ")" -> foreign
origin: "@" STRING [STRING ":" NUMBER ":" NUMBER]
?value: STRING | sum | list
?sum: product | sum "+" product -> add | sum "-" product -> sub
?product: signed | product "*" signed -> mul | product "//" signed -> floordiv
?signed: atom | "-" atom -> neg
?atom: NUMBER | NAME | NAME "(" sum "," sum ")" -> extreme | "(" sum ")"
RELATION: "==" | "<="
list: "[" (value ("," value)*)? "]"
ID: /%[\w.]+/
SPLIT_ID: /\$\d+/
NAME: /[^\W\d]\w*/
NUMBER: /\d+(\.\d*)?(e[-+]?\d+)?/
STRING: /"(\\.|[^"\\\n])*"/
%ignore /\s+|#[^\n]*/
"""
Defined = TypeVar("Defined")
WORDS: dict[str, Any] = {"true": True, "false": False, "none": None, "inf": np.inf, "nan": np.nan}
WORDS |= DType.__members__


@cache
def _parser() -> Lark:
    return Lark(GRAMMAR, parser="lalr")


def parse_graph(
    text: str, file: str = "<ir>", weights: Mapping[str, Lazy] | None = None, ops: Mapping[str, type[Op]] = OPS
) -> Graph:
    """Parse the text form of a graph, and return the graph after verifying it.

    The text holds no weight data. That comes from `weights` by key, or is made up from each key if `weights` is None.
    `ops` holds the op classes that the text may name. Faulty text raises a GraphcError, whose message calls the text
    `file`.
    """
    lines = text.split("\n")

    def place(line: int, column: int = 0) -> Location:
        return Location(file, line, column, column and column + 1, lines[line - 1])

    try:
        tree = _parser().parse(text)
    except UnexpectedInput as error:
        raise GraphcError("syntax error in IR text", place(max(error.line, 1), max(error.column, 0))) from None
    graph = _GraphReader(place, weights, ops).read(tree)
    try:
        require(graph.outputs, "the graph has no output")
        verify(graph)
    except GraphcError as error:
        raise GraphcError(f"{file}: {error.message}") from None
    return graph


class _GraphReader:
    """Builds a graph from its parse tree. Each kind of statement is read by the method of the same name."""

    def __init__(
        self, place: Callable[[int], Location], weights: Mapping[str, Lazy] | None, ops: Mapping[str, type[Op]]
    ) -> None:
        self.place, self.given, self.ops = place, weights, ops
        self.nodes: dict[str, Node] = {}
        self.outputs: dict[str, Node] = {}
        self.updates: dict[str, Node] = {}
        self.weights: dict[str, Lazy] = {}
        self.guards: list[Guard] = []
        self.bounds: dict[str, int] = {}
        self.given_dims: list[str] = []
        self.splits: dict[str, SplitRequest] = {}

    def read(self, tree: Any) -> Graph:
        name, *statements = tree.children
        for statement in statements:
            line = next(statement.scan_values(lambda child: isinstance(child, Token))).line
            try:
                getattr(self, statement.data)(*statement.children)
            except GraphcError as error:
                raise GraphcError(error.message, self.place(line), error.notes) from None
            except (TypeError, ValueError, ArithmeticError, RecursionError) as error:
                raise GraphcError(f"invalid attributes: {error}", self.place(line)) from None
        return Graph(
            _value(name),
            tuple(self.nodes.values()),
            self.outputs,
            self.updates,
            self.weights,
            guards=tuple(self.guards),
            bounds=self.bounds,
            given_dims=tuple(self.given_dims),
        )

    def node(self, label: Token, name: Token, arguments: Any, annotation: Any, split: Token | None, where: Any) -> None:
        """Add the node that one statement defines, and check that its stated types are the inferred ones.

        `annotation` is the parse tree of those types, and `where` that of the origin. `split` is the label of the
        node's split request. The last two are None if the statement lacks them.
        """
        require(label not in self.nodes, f"{label} is defined twice")
        if name not in self.ops:
            raise unknown("op", name, self.ops)
        types = _types(annotation)
        attributes = {
            str(a.children[0]): self._attribute(a.children[1]) for a in arguments.children if isinstance(a, Tree)
        }
        inputs = [_lookup(a, self.nodes) for a in arguments.children if isinstance(a, Token)]
        op = _op(self.ops[name], attributes, types)
        self.nodes[label] = Node(
            op, tuple(inputs), types[0], _origin(where), _lookup(split, self.splits) if split else None
        )
        inferred = make_node(op, inputs, NOWHERE).types
        found, stated = (", ".join(map(str, each)) for each in (inferred, types))
        require(found == stated, f"the type of this {name} is {found}, not {stated}")
        if isinstance(op, Variable | Weight) or (isinstance(op, Input) and op.has_default):
            require(self.given is None or op.key in self.given, f"there is no data for '{op.key}'")
            self.weights[op.key] = _made_up(op.key, op.type) if self.given is None else self.given[op.key]

    def _attribute(self, tree: Any) -> Any:
        is_graph = isinstance(tree, Tree) and tree.data == "graph"
        return Body(_GraphReader(self.place, None, self.ops).read(tree)) if is_graph else _value(tree)

    def output(self, name: Token, label: Token) -> None:
        self.outputs[_value(name)] = _lookup(label, self.nodes)

    def update(self, key: Token, label: Token) -> None:
        self.updates[_value(key)] = _lookup(label, self.nodes)

    def guard(self, left: Any, relation: Token, right: Any, reason: Token | None, where: Any) -> None:
        a, b = (coerce(_value(side), Dim, "a side of a guard") for side in (left, right))
        self.guards.append(
            Guard(a, "==" if relation == "==" else "<=", b, _value(reason) if reason else "", _origin(where))
        )

    def dim(self, name: Token) -> None:
        self.given_dims.append(str(name))

    def bound(self, name: Token, size: Token) -> None:
        self.bounds[str(name)] = int(size)
        require(int(size) >= 1, "a bound must be at least 1")

    def split(self, label: Token, counts: Any, operands: Any) -> None:
        parts = coerce(_value(counts), tuple[tuple[int, ...], ...], "a split")
        require(all(count >= 1 for each in parts for count in each), "a split needs counts from 1")
        self.splits[label] = SplitRequest(parts, _types(operands) if operands else ())


def _lookup(name: Token, defined: Mapping[str, Defined]) -> Defined:
    require(name in defined, f"{name} is not defined")
    return defined[name]


def _types(tree: Any) -> tuple[TensorType, ...]:
    return tuple(map(_type, tree.children))


def _type(tree: Any) -> TensorType:
    if tree.data == "foreign":
        return ForeignType(text=_value(tree.children[0]))
    dtype, shape = tree.children
    if dtype not in DType.__members__:
        raise unknown("element type", dtype, DType.__members__)
    return DType[dtype][_value(shape)]


def _origin(where: Any) -> Origin:
    if not where:
        return Origin()
    scope, file, line, column = where.children
    return Origin(Location(json.loads(file), int(line), int(column)) if file else None, _value(scope))


def _op(cls: type[Op], attributes: dict[str, Any], results: tuple[TensorType, ...]) -> Op:
    """Make an op from parsed attributes, after checking each against the annotation of its field.

    `attributes` is changed to hold the converted values. `results` holds the result types that the text states.
    """
    if cls is not Constant:
        fields = [field.name for field in dataclasses.fields(cls)]
        for name, value in attributes.items():
            if name not in fields:
                raise unknown(f"attribute of {cls.name}", name, fields)
            attributes[name] = coerce(value, annotations_of(cls)[name], f"'{name}'")
    return cls.from_attributes(attributes, results)


def _value(tree: Any) -> Any:
    """Return the Python value of a parsed literal, list or dimension expression."""
    if isinstance(tree, Token):
        return _literal(tree)
    if tree.data == "list":
        return tuple(_value(item) for item in tree.children)
    if tree.data == "neg":
        return -_value(tree.children[0])
    *name, left, right = tree.children
    a, b = (coerce(_value(side), Dim, "a part of a dimension") for side in (left, right))
    if not name:
        return getattr(operator, tree.data)(a, b)
    require(name[0] in ("min", "max"), f"a dimension can hold min and max, but not {name[0]}")
    return minimum(a, b) if name[0] == "min" else maximum(a, b)


def _literal(token: Token) -> Any:
    if token.type == "NUMBER":
        return int(token) if token.isdigit() else float(token)
    if token.type == "NAME":
        return WORDS[token] if token in WORDS else as_dim(str(token))
    try:
        return json.loads(token).encode().decode()  # ONNX cannot hold half a surrogate pair
    except ValueError:
        raise GraphcError(f"invalid string {token}") from None


def _made_up(key: str, type: TensorType) -> Lazy:
    """Return stand-in data for a weight: random floats that are seeded by its key, or zeros for other types.

    The floats are positive, so that any weight can stand for a variance.
    """
    shape = static(type.shape, f"'{key}'")
    if not type.dtype.is_float:
        return Lazy(type, lambda: np.zeros(shape, type.dtype.numpy))
    seed = zlib.crc32(key.encode())
    return Lazy(type, lambda: np.asarray(np.random.default_rng(seed).uniform(0.5, 1.5, shape), type.dtype.numpy))
