"""Reads the text form of a graph."""

from __future__ import annotations

import dataclasses
import json
import operator
import zlib
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
from lark import Lark, Token, Tree, UnexpectedInput

from graphc.errors import GraphcError, Location, require, unknown
from graphc.ir.attributes import annotations_of, coerce
from graphc.ir.dims import Dim, as_dim, maximum, minimum, static
from graphc.ir.graph import Graph, Node, make_node
from graphc.ir.guards import Guard
from graphc.ir.lazy import Lazy
from graphc.ir.op import OPS, Op
from graphc.ir.origin import Origin
from graphc.ir.structure import Constant, Input, Variable, Weight
from graphc.ir.types import DType, TensorType, f32
from graphc.ir.verify import verify

GRAMMAR = r"""
start: "graph" STRING "{" (node | output | update | guard)* "}"
node: ID "=" NAME "(" arguments ")" ":" type [origin]
output: "output" STRING "=" ID
update: "update" STRING "=" ID
guard: "guard" sum RELATION sum [STRING] [origin]
arguments: (_argument ("," _argument)*)?
_argument: ID | attribute
attribute: NAME "=" value
type: NAME list
origin: "@" STRING [STRING ":" NUMBER ":" NUMBER]
?value: STRING | sum | list
?sum: product | sum "+" product -> add | sum "-" product -> sub
?product: signed | product "*" signed -> mul | product "//" signed -> floordiv
?signed: atom | "-" atom -> neg
?atom: NUMBER | NAME | NAME "(" sum "," sum ")" -> extreme | "(" sum ")"
RELATION: "==" | "<="
list: "[" (value ("," value)*)? "]"
ID: /%[\w.]+/
NAME: /[^\W\d]\w*/
NUMBER: /\d+(\.\d*)?(e[-+]?\d+)?/
STRING: /"(\\.|[^"\\\n])*"/
%ignore /\s+|#[^\n]*/
"""
WORDS: dict[str, Any] = {"true": True, "false": False, "none": None, "inf": np.inf, "nan": np.nan}
WORDS |= DType.__members__


@cache
def _parser() -> Lark:
    return Lark(GRAMMAR, parser="lalr")


def parse_graph(text: str, file: str = "<ir>", weights: Mapping[str, Lazy] | None = None) -> Graph:
    """A verified graph. The text holds no weights: without `weights` they are made up from their keys."""
    lines = text.split("\n")

    def place(line: int, column: int = 0) -> Location:
        return Location(file, line, column, column and column + 1, lines[line - 1])

    try:
        name, *statements = _parser().parse(text).children
    except UnexpectedInput as error:
        raise GraphcError("syntax error in IR text", place(max(error.line, 1), max(error.column, 0))) from None
    nodes: dict[str, Node] = {}
    roots: dict[str, dict[str, Node]] = {"output": {}, "update": {}}
    store: dict[str, Lazy] = {}
    guards: list[Guard] = []
    for statement in statements:
        assert isinstance(statement, Tree)
        first: Any = statement.children[1 if statement.data == "guard" else 0]
        try:
            if statement.data == "node":
                require(first not in nodes, f"{first} is defined twice")
                nodes[first] = node = _node(statement, nodes)
                op = node.op
                if isinstance(op, Variable | Weight) or (isinstance(op, Input) and op.has_default):
                    require(weights is None or op.key in weights, f"there is no data for '{op.key}'")
                    store[op.key] = _made_up(op.key, op.type) if weights is None else weights[op.key]
            elif statement.data == "guard":
                guards.append(_guard(*statement.children))
            else:
                roots[statement.data][_value(first)] = _lookup(statement.children[1], nodes)
        except GraphcError as error:
            raise GraphcError(error.message, place(first.line), error.notes) from None
        except (TypeError, ValueError, ArithmeticError, RecursionError) as error:
            raise GraphcError(f"invalid attributes: {error}", place(first.line)) from None
    graph = Graph(_value(name), tuple(nodes.values()), roots["output"], roots["update"], store, guards=tuple(guards))
    try:
        verify(graph)
    except GraphcError as error:
        raise GraphcError(f"{file}: {error.message}") from None
    return graph


def _lookup(name: Any, nodes: Mapping[str, Node]) -> Node:
    require(name in nodes, f"{name} is not defined")
    return nodes[name]


def _node(statement: Any, nodes: Mapping[str, Node]) -> Node:
    _, name, arguments, annotation, where = statement.children
    if name not in OPS:
        raise unknown("op", name, OPS)
    dtype, shape = annotation.children
    if dtype not in DType.__members__:
        raise unknown("element type", dtype, DType.__members__)
    type = DType[dtype][_value(shape)]
    attributes = {str(a.children[0]): _value(a.children[1]) for a in arguments.children if isinstance(a, Tree)}
    inputs = [_lookup(a, nodes) for a in arguments.children if isinstance(a, Token)]
    node = make_node(_op(OPS[name], attributes, type), inputs, _origin(where))
    require(node.type == type, f"the type of this {name} is {node.type}, not {type}")
    return node


def _origin(where: Any) -> Origin:
    if not where:
        return Origin()
    scope, file, line, column = where.children
    return Origin(Location(json.loads(file), int(line), int(column)) if file else None, _value(scope))


def _guard(left: Any, relation: Any, right: Any, reason: Any, where: Any) -> Guard:
    a, b = (coerce(_value(side), Dim, "a side of a guard") for side in (left, right))
    return Guard(a, "==" if relation == "==" else "<=", b, _value(reason) if reason else "", _origin(where))


def _op(cls: type[Op], attributes: dict[str, Any], result: TensorType) -> Op:
    if cls is not Constant:
        fields = [field.name for field in dataclasses.fields(cls)]
        for name, value in attributes.items():
            if name not in fields:
                raise unknown(f"attribute of {cls.name}", name, fields)
            attributes[name] = coerce(value, annotations_of(cls)[name], f"'{name}'")
    return cls.from_attributes(attributes, result)


def _value(tree: Any) -> Any:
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
    """Positive values, so that any of them can stand for a variance."""
    shape = static(type.shape, f"'{key}'")
    if type.dtype is not f32:
        return Lazy(type, lambda: np.zeros(shape, type.dtype.numpy))
    seed = zlib.crc32(key.encode())
    return Lazy(type, lambda: np.asarray(np.random.default_rng(seed).uniform(0.5, 1.5, shape), np.float32))
