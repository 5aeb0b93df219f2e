"""Writes a graph as an ordinary ONNX model, in which data flows by name."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from functools import reduce

import numpy as np
import onnx

from graphc.backend.onnx_types import element_type, ranked_value_info, value_info
from graphc.backend.opsets import OPSET, OpsetError
from graphc.backend.writer import NibbleType, Writer
from graphc.ir import (
    Assign,
    Constant,
    Copy,
    Depend,
    Dim,
    Graph,
    Kernel,
    Lazy,
    Leaf,
    Node,
    Result,
    Shape,
    SizeInput,
    Sym,
    Weight,
    f32,
    static,
)
from graphc.ir.dims import Factor, at_most, named
from graphc.ir.target import Target
from graphc.ir.types import size_sources
from graphc.ops.elementwise import Mul
from graphc.ops.opaque import Opaque
from graphc.ops.quantization import Dequantize, Scaling, UnpackNibbles
from graphc.support.errors import GraphcError
from graphc.targets.portable import PORTABLE

STATE_PROPERTY = "graphc.state"  # lists the inputs that are variables, so that graphc can read them back as such
STATE_FORMAT = 1
NEXT = ".next"


def to_onnx(graph: Graph, target: Target = PORTABLE, opset: int = OPSET) -> tuple[onnx.ModelProto, dict[str, Lazy]]:
    """Return the graph as an ONNX model, and by name the weights that must still be added to it as initializers.

    A variable is an input with a default, and its last version is the output `<key>.next`. If there are variables, the
    metadata `graphc.state` holds JSON with the `format` and their `keys`. A node that has no form at `opset` raises
    `OpsetError`.
    """
    results = dict(graph.outputs)
    for key, node in graph.updates.items():
        if results.setdefault(key + NEXT, node) is not node:
            raise GraphcError(f"the output '{key}{NEXT}' has the name of the next value of '{key}'")
    writer = _DataflowWriter(graph, target, results, opset)
    properties = dict(graph.metadata)
    if graph.variables:
        properties[STATE_PROPERTY] = json.dumps({"format": STATE_FORMAT, "keys": list(graph.variables)})
    return writer.model(graph.name, properties), writer.weights


class _DataflowWriter(Writer):
    """Writes a whole graph, with `Reshape` nodes for other shapes of a value and nodes that compute the open sizes."""

    def __init__(self, graph: Graph, target: Target, results: Mapping[str, Node], opset: int) -> None:
        super().__init__(target, [*graph.inputs, *graph.weights, *results], opset)
        self.source = graph
        self.weights: dict[str, Lazy] = {}
        self.names: dict[Node, dict[Shape, str]] = {}
        self.results: dict[Node, list[str]] = {}  # the names of all results of each node
        self.dims: dict[Dim | Factor, str] = {}
        self.same: dict[Node, Node] = {}  # what each assign, depend or copy equals; ONNX has no such nodes
        for node in graph.nodes:
            if isinstance(node.op, Assign | Depend | Copy):
                self.same[node] = self.same.get(node.reads[0], node.reads[0])
        self.interface = {*graph.inputs, *graph.variables, *results}
        for key, node in (*graph.inputs.items(), *graph.variables.items()):
            self.graph.input.append(value_info(key, node.type))
            self.names[node] = {node.type.shape: key}
            if key in graph.weights:
                self.weights[key] = graph.weights[key]
        self._write_nodes({name: self.same.get(node, node) for name, node in results.items()})

    def _write_nodes(self, results: Mapping[str, Node]) -> None:
        """Write the nodes that the results need, and declare each result as an output under its name."""
        needed = set(results.values())
        for node in reversed(self.source.nodes):
            if node in needed:
                needed.update(node.reads, self.source.needs(node)[len(node.inputs) :])
        wanted = {node: name for name, node in reversed(list(results.items()))}
        for node in self.source.nodes:
            if node in needed and node not in self.same and not isinstance(node.op, Leaf):
                self._write_node(node, wanted)
        for name, node in results.items():
            if (source := self.operand(node, node.type.shape)) != name:
                self.add("Identity", [source], name)
            self.graph.output.append(value_info(name, node.type))

    def _write_node(self, node: Node, wanted: Mapping[Node, str]) -> None:
        """Write one node, and record the names of its results. `wanted` holds the names that outputs must have."""
        if isinstance(node.op, Result):
            self.names[node] = {node.type.shape: self.results[node.inputs[0]][node.op.index]}
            return
        if isinstance(node.op, UnpackNibbles):
            self._write_nibbles(node)
            return
        if isinstance(node.op, Scaling):
            self._declare_parameters(node)
        by_index = self.source.results_of(node)
        names = [wanted.get(by_index[index], "") if index in by_index else "" for index in range(len(node.types))]
        names = self.results[node] = [name or self.fresh(node.op.name) for name in names]
        self.names[node] = {self.write(node, names, node.origin.scope or node.op.name): names[0]}
        if isinstance(node.op, Opaque) and "." in node.op.label:  # a reader may not know the op
            declared = (ranked_value_info(*pair) for pair in zip(names, node.types, strict=True))
            self.graph.value_info.extend(x for x in declared if x.HasField("type") and x.name not in self.interface)

    def _write_nibbles(self, node: Node) -> None:
        """Store the packed weight in ONNX's type of 4 bits, which a `DequantizeLinear` reads as it is.

        `node` is the weight's `UnpackNibbles`. For any other reader, or a zero point, a `Cast` widens the weight.
        """
        (packed,) = node.inputs
        assert isinstance(packed.op, Weight)
        name, data = self.fresh(packed.op.key), self.source.weights[packed.op.key]
        self.weights[name] = dataclasses.replace(data, type=NibbleType(data.type.dtype, data.type.shape))
        readers = [x for x in self.source.nodes if node in x.inputs]
        if node in self.source.roots or any(not isinstance(x.op, Dequantize) or x.inputs[2:] for x in readers):
            name = self.add("Cast", [name], to=element_type(node.type.dtype))
        self.names[node] = {node.type.shape: name}

    def _declare_parameters(self, node: Node) -> None:
        """Store the scale and zero point of a quantize or dequantize node in the shape that ONNX's node takes.

        Runtimes do not fuse a node that reads them through a `Reshape`.
        """
        shape = self.kernel(node).declared[1]
        for x in node.inputs[1:]:
            if isinstance(x.op, Weight) and x not in self.names and shape != x.type.shape:
                name = self.fresh(x.op.key) if x.op.key in self.interface else x.op.key
                self.weights[name] = Lazy.of(self.source.weights[x.op.key].load().reshape(static(shape)))
                self.names[x] = {shape: name}

    def kernel(self, node: Node) -> Kernel:
        """Return the node's kernel. A float32 `x * x` becomes `Pow`, which onnxruntime's fusions of norms look for."""
        if isinstance(node.op, Mul) and node.inputs[0] is node.inputs[1] and node.type.dtype is f32:
            return Kernel("Pow", inputs=[0, np.array(2, np.float32)])
        return super().kernel(node)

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
        """Return the name of a one-element vector that holds the size. An open size is computed at run time."""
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
        """Add the nodes that compute a minimum, a maximum or a floor division of two sizes, and return the result's
        name.
        """
        if self.opsets[""] < 10:
            raise OpsetError(f"the size {factor.text}", self.opsets[""])
        a, b = map(self._dim, factor.operands)
        if factor.kind != "//":  # onnxruntime's int64 Min and Max go wrong past 2^31
            return self.add("Where", [self.add("Less" if factor.kind == "min" else "Greater", [a, b]), a, b])
        if not all(at_most(0, operand) for operand in factor.operands):  # Div rounds toward zero
            a = self.add("Sub", [a, self.add("Mod", [a, b])])
        return self.add("Div", [a, b])

    def _named(self, name: str) -> str:
        """Add the nodes that read a named dimension from the shape of an input, or of the node whose data decides it,
        and return the result's name.
        """
        if finder := self.source.finders.get(name):
            shape = finder.type.shape
            return self.add(
                "Add", [self._length(self.operand(finder, shape), shape.index(named(name) - 1)), self._dim(1)]
            )
        key, axis, multiple = size_sources({key: node.type for key, node in self.source.inputs.items()})[name]
        size = self._length(key, axis)
        return size if multiple == 1 else self.add("Div", [size, self._dim(multiple)])

    def _length(self, value: str, axis: int) -> str:
        """Add the nodes that give the length of one axis of a value, and return the result's name."""
        if self.opsets[""] >= 15:
            return self.add("Shape", [value], start=axis, end=axis + 1)
        return self.add("Gather", [self.add("Shape", [value]), self._dim(axis)])
