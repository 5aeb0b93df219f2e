"""Writes a graph as an ordinary ONNX model, in which data flows by name."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import reduce

import numpy as np
import onnx
from onnx import helper

from graphc.backend.writer import Writer, element_type
from graphc.errors import GraphcError
from graphc.ir import (
    Assign,
    Constant,
    Copy,
    Depend,
    Dim,
    Graph,
    Input,
    Lazy,
    Node,
    Shape,
    Sizes,
    Sym,
    TensorType,
    Variable,
    Weight,
)

STATE_PROPERTY = "graphc.state"  # lists the inputs that are variables, so that graphc can read them back as such
STATE_FORMAT = 1
NEXT = ".next"


def to_onnx(graph: Graph, metadata: Mapping[str, str] | None = None) -> tuple[onnx.ModelProto, dict[str, Lazy]]:
    """The model and the initializers that it still lacks.

    A variable is an input with a default, and its last version is the output `<key>.next`.
    """
    results = dict(graph.outputs)
    for key, node in graph.updates.items():
        if results.setdefault(key + NEXT, node) is not node:
            raise GraphcError(f"the output '{key}{NEXT}' has the name of the next value of '{key}'")
    writer = _DataflowWriter(graph, results)
    properties = {**graph.metadata, **(metadata or {})}
    if graph.variables:
        properties[STATE_PROPERTY] = json.dumps({"format": STATE_FORMAT, "keys": list(graph.variables)})
    return writer.model(graph.name, properties), writer.weights


def _value_info(name: str, type: TensorType) -> onnx.ValueInfoProto:
    shape = [dim if isinstance(dim, int) else str(dim) for dim in type.shape]
    return helper.make_tensor_value_info(name, element_type(type.dtype), shape)


class _DataflowWriter(Writer):
    def __init__(self, graph: Graph, results: Mapping[str, Node]) -> None:
        super().__init__([*graph.inputs, *graph.weights, *results])
        self.source = graph
        self.weights: dict[str, Lazy] = {}
        self.names: dict[Node, dict[Shape, str]] = {}
        self.dims: dict[str, str] = {}
        self.same: dict[Node, Node] = {}  # ONNX has no order or storage, so these ops vanish
        for node in graph.nodes:
            if isinstance(node.op, Assign | Depend | Copy):
                self.same[node] = self.same.get(node.reads[0], node.reads[0])
        self.interface = {*graph.inputs, *graph.variables, *results}
        for key, node in (*graph.inputs.items(), *graph.variables.items()):
            self.graph.input.append(_value_info(key, node.type))
            self.names[node] = {node.type.shape: key}
            if key in graph.weights:
                self.weights[key] = graph.weights[key]
        self._write_nodes({name: self.same.get(node, node) for name, node in results.items()})

    def _write_nodes(self, results: Mapping[str, Node]) -> None:
        needed = set(results.values())
        for node in reversed(self.source.nodes):
            if node in needed:
                needed.update(node.reads)
        wanted = {node: name for name, node in reversed(list(results.items()))}
        for node in self.source.nodes:
            if (
                node in needed
                and node not in self.same
                and not isinstance(node.op, Input | Variable | Weight | Constant)
            ):
                name = wanted.get(node) or self.fresh(node.op.name)
                self.names[node] = {self.write(node, name, node.origin.scope or node.op.name): name}
        for name, node in results.items():
            if (source := self.operand(node, node.type.shape)) != name:
                self.add("Identity", [source], name)
            self.graph.output.append(_value_info(name, node.type))

    def operand(self, node: Node, shape: Shape) -> str:
        node = self.same.get(node, node)
        if isinstance(node.op, Constant):
            return self.literal(node.op.evaluate().reshape(tuple(map(int, shape))), "constant")
        if isinstance(node.op, Weight) and node not in self.names:
            key = node.op.key
            name = self.fresh(key) if key in self.interface else key
            self.weights[name] = self.source.weights[key]
            self.names[node] = {node.type.shape: name}
        names = self.names[node]
        if shape not in names:
            names[shape] = self.add("Reshape", [next(iter(names.values())), self.sizes(Sizes(shape))])
        return names[shape]

    def sizes(self, sizes: Sizes) -> str:
        dims = sizes.dims if isinstance(sizes.dims, tuple) else (sizes.dims,)
        named = sum(isinstance(dim, Sym) for dim in dims)
        if not named:
            return super().sizes(sizes)
        if named == 1 and sizes.may_infer:
            return super().sizes(Sizes(tuple(-1 if isinstance(dim, Sym) else dim for dim in dims)))
        if sizes not in self.literals:
            parts = [self._dim(dim) for dim in dims]
            if isinstance(sizes.dims, tuple):
                self.literals[sizes] = self.add("Concat", parts, axis=0)
            else:
                self.literals[sizes] = self.add("Squeeze", parts)
        return self.literals[sizes]

    def _dim(self, dim: Dim) -> str:
        """A vector of one element, read from an input's shape at run time."""
        if isinstance(dim, int):
            return self.literal(np.array([dim], np.int64))
        factors = [self._named(name) for name in dim.names] + ([self._dim(dim.factor)] if dim.factor > 1 else [])
        return reduce(lambda a, b: self.add("Mul", [a, b]), factors)

    def _named(self, name: str) -> str:
        if name not in self.dims:
            key, axis, dim = next(
                (key, axis, dim)
                for key, node in self.source.inputs.items()
                for axis, dim in enumerate(node.type.shape)
                if isinstance(dim, Sym) and dim.names == (name,)
            )
            size = self.add("Shape", [key], start=axis, end=axis + 1)
            self.dims[name] = size if dim.factor == 1 else self.add("Div", [size, self._dim(dim.factor)])
        return self.dims[name]
