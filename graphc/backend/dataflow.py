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
    SizeInput,
    Sym,
    TensorType,
    Variable,
    Weight,
)
from graphc.ir.dims import Factor, at_most
from graphc.ir.target import Target
from graphc.ir.types import size_sources
from graphc.targets.portable import PORTABLE

STATE_PROPERTY = "graphc.state"  # lists the inputs that are variables, so that graphc can read them back as such
STATE_FORMAT = 1
NEXT = ".next"


def to_onnx(graph: Graph, target: Target = PORTABLE) -> tuple[onnx.ModelProto, dict[str, Lazy]]:
    """The model and the initializers that it still lacks.

    A variable is an input with a default, and its last version is the output `<key>.next`.
    """
    results = dict(graph.outputs)
    for key, node in graph.updates.items():
        if results.setdefault(key + NEXT, node) is not node:
            raise GraphcError(f"the output '{key}{NEXT}' has the name of the next value of '{key}'")
    writer = _DataflowWriter(graph, target, results)
    properties = dict(graph.metadata)
    if graph.variables:
        properties[STATE_PROPERTY] = json.dumps({"format": STATE_FORMAT, "keys": list(graph.variables)})
    return writer.model(graph.name, properties), writer.weights


def _value_info(name: str, type: TensorType) -> onnx.ValueInfoProto:
    shape = [dim if isinstance(dim, int) else str(dim) for dim in type.shape]
    return helper.make_tensor_value_info(name, element_type(type.dtype), shape)


class _DataflowWriter(Writer):
    def __init__(self, graph: Graph, target: Target, results: Mapping[str, Node]) -> None:
        super().__init__(target, [*graph.inputs, *graph.weights, *results])
        self.source = graph
        self.weights: dict[str, Lazy] = {}
        self.names: dict[Node, dict[Shape, str]] = {}
        self.dims: dict[Dim | Factor, str] = {}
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
            names[shape] = self.add("Reshape", [next(iter(names.values())), self.sizes(SizeInput(shape))])
        return names[shape]

    def sizes(self, sizes: SizeInput) -> str:
        dims = sizes.items
        open_count = sum(isinstance(dim, Sym) for dim in dims)
        if not open_count:
            return super().sizes(sizes)
        if open_count == 1 and sizes.may_infer:
            return super().sizes(SizeInput(tuple(-1 if isinstance(dim, Sym) else dim for dim in dims)))
        if sizes not in self.literals:
            parts = [self._dim(dim) for dim in dims]
            if not isinstance(sizes.dims, tuple):
                self.literals[sizes] = self.add("Squeeze", parts)
            else:
                self.literals[sizes] = self.add("Concat", parts, axis=0) if len(parts) > 1 else parts[0]
        return self.literals[sizes]

    def _dim(self, dim: Dim) -> str:
        """A vector of one element, computed from the inputs' shapes at run time."""
        if isinstance(dim, int):
            return self.literal(np.array([dim], np.int64))
        if dim not in self.dims:
            terms = []
            for term, coefficient in dim.terms.items():
                factors = [self._factor(factor) for factor in term]
                if coefficient != 1 or not term:
                    factors.append(self._dim(coefficient))
                terms.append(reduce(lambda a, b: self.add("Mul", [a, b]), factors))
            self.dims[dim] = reduce(lambda a, b: self.add("Add", [a, b]), terms)
        return self.dims[dim]

    def _factor(self, factor: Factor) -> str:
        if factor not in self.dims:
            self.dims[factor] = self._named(factor.text) if factor.kind == "name" else self._computed(factor)
        return self.dims[factor]

    def _computed(self, factor: Factor) -> str:
        a, b = map(self._dim, factor.operands)
        if factor.kind != "//":  # onnxruntime's int64 Min and Max go wrong past 2^31
            return self.add("Where", [self.add("Less" if factor.kind == "min" else "Greater", [a, b]), a, b])
        if not all(at_most(0, operand) for operand in factor.operands):  # Div rounds toward zero
            a = self.add("Sub", [a, self.add("Mod", [a, b])])
        return self.add("Div", [a, b])

    def _named(self, name: str) -> str:
        key, axis, multiple = size_sources({key: node.type for key, node in self.source.inputs.items()})[name]
        size = self.add("Shape", [key], start=axis, end=axis + 1)
        return size if multiple == 1 else self.add("Div", [size, self._dim(multiple)])
