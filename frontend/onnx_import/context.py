"""Defines what a converter works with: the ONNX node that it converts, and the scope of values around that node."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import onnx

from graphc.frontend.builder import Builder
from graphc.frontend.library.functions import gather
from graphc.frontend.onnx_import.registry import Converters
from graphc.frontend.onnx_import.roles import Roles, Use
from graphc.frontend.onnx_import.sizes import known_value
from graphc.frontend.onnx_import.structure import opsets_for
from graphc.frontend.onnx_import.ties import distinct_rows
from graphc.ir import Array, Dim, Lazy, Node, Shape, Value, static
from graphc.ir.emitter import INLINE_ELEMENTS
from graphc.support.errors import require
from graphc.support.files import PathLike

Role = Literal["data", "weight", "statistic", "constant"]


@dataclass
class Scope:
    """A scope holds the values of one trace of an ONNX file, by their names in the file.

    An initializer becomes a value at its first use, which decides whether it is a param, a state or a constant.
    """

    b: Builder
    path: PathLike
    opsets: dict[str, int]
    initializers: dict[str, Lazy]
    fixed: frozenset[str]  # the names that shapes, axes and the like are computed from
    roles: Roles
    libraries: tuple[str, ...]
    foreign: dict[str, onnx.TensorProto]  # the initializers of types that graphc lacks
    declared: Mapping[str, onnx.TypeProto]  # what the file says of its values
    given: Mapping[str, Shape]  # the weights that will replace the file's. A tie whose two keys they hold is undone
    converters: Converters = field(default_factory=dict)  # for ops that only this file has
    varying: set[str] = field(default_factory=set)  # the values that depend on the contents of an input
    opaque: dict[object, tuple[Value, ...]] = field(default_factory=dict)  # the results of pure opaque nodes
    values: dict[str, Value] = field(default_factory=dict)
    as_floats: dict[Node, Value] = field(default_factory=dict)  # the quicker form of an integer product that is cast
    known: dict[Node, Array] = field(default_factory=dict)
    keys: dict[str, dict[object, str]] = field(default_factory=dict)  # by initializer, then by its owner
    numbered: Counter[str] = field(default_factory=Counter)  # how many of each initializer's keys have a number

    def get(self, name: str, role: Role = "data", node: onnx.NodeProto | None = None, index: int = 0) -> Value:
        """Return the value of this name. An initializer is declared in the builder at its first use.

        Whether it becomes a param, a state or a constant follows from the `node` that reads it, at input `index`, and
        from `role`: "weight" is a layer's weight, "statistic" a batch norm's mean or variance, "constant" a tensor that
        is never trained, and "data" any other operand.
        """
        if name not in self.initializers:
            return self.values[name]
        if (tie := self.roles.ties.get(name)) and name not in self.given:
            source = self.get(tie.source, role)
            self.b.ties[self.b.key(name)] = self.b.key(tie.source)
            return source.transpose() if tie.transposed else source.reshape(self.initializers[name].type.shape)
        use = self._use(name, role, node, index)
        key = name if use.owner is None else self._key_of_owner(name, use)
        if key not in self.values:
            self.values[key] = self._declare(key, self.initializers[name], use)
        return self.values[key]

    def _key_of_owner(self, name: str, use: Use) -> str:
        """Return the key of the variable that the use's owner gets for an initializer which several layers take.

        The first numbered owner, or the owner that is the tensor itself, gets the bare name. The others get a suffix
        after `#`.
        """
        keys = self.keys.setdefault(name, {})
        if use.owner not in keys:
            self.numbered[name] += use.is_numbered
            suffix = self.numbered[name] if use.is_numbered else use.owner
            is_bare = suffix in (1, name) and name not in keys.values()
            keys[use.owner] = name if is_bare else f"{name}#{suffix}"
        return keys[use.owner]

    def _use(self, name: str, role: Role, node: onnx.NodeProto | None, index: int) -> Use:
        """Decide what an initializer is to the node that takes it in this role, such as a parameter or a constant."""
        type = self.initializers[name].type
        if role == "statistic" and node:
            return self.roles.statistic(name, node, index)
        if not type.dtype.is_float or not type.size or name in self.fixed:
            return Use("constant")
        if role == "constant":
            return Use("constant" if type.size == 1 else "buffer")
        return self.roles.use(name, node, index, role == "weight")

    def _declare(self, key: str, data: Lazy, use: Use) -> Value:
        """Declare an initializer in the builder as a constant, a state or a param, as `use` says, and return
        its value.
        """
        b, use = self.b, self._as_given(key, data, use)
        if use.kind == "constant":
            is_small = data.type.size <= INLINE_ELEMENTS
            return b.constant(data.load(), data.type.dtype) if is_small else b.weight(b.key(key), data)
        if use.kind == "buffer" or (use.kind == "undecided" and b.is_frozen(b.key(key))):
            b.folded_tables.add(b.key(key))  # a checkpoint of an earlier release may have trained it
        if use.kind == "repeated" and (found := distinct_rows(data)):
            rows, indices = found
            return gather(b.param(key, rows.type, rows), indices)
        if use.kind == "undecided":
            b.undecided[b.key(key)] = use.doubt
        return (b.state if use.kind == "buffer" else b.param)(key, data.type, data)

    def _as_given(self, key: str, data: Lazy, use: Use) -> Use:
        """Adjust a use to the weights that will replace the file's, which an earlier release may have saved with other
        variables.

        A constant that those weights hold becomes a buffer, and a tensor of repeated rows that they hold whole a
        parameter. One number that the exporter computed, and that they lack, becomes a constant.
        """
        if key in self.given and use.kind == "constant":
            return Use("buffer")
        if self.given.get(key) == data.type.shape and use.kind == "repeated":
            return Use("parameter")
        was_a_constant = data.type.size == 1 and self.roles.is_folded(key)
        return Use("constant") if self.given and key not in self.given and was_a_constant else use


@dataclass(frozen=True)
class OnnxNode:
    """This gives a converter the inputs of one ONNX node, as tensors or as numbers that are known at compile time."""

    scope: Scope
    proto: onnx.NodeProto
    read: dict[int, Value] = field(default_factory=dict)  # the inputs that the converter has asked for

    @property
    def b(self) -> Builder:
        return self.scope.b

    @property
    def opset(self) -> int:
        return opsets_for(self.proto, self.scope.opsets)[""]

    @property
    def op_type(self) -> str:
        return str(self.proto.op_type)

    def has(self, index: int) -> bool:
        """Say whether the node has input `index`. ONNX gives an omitted input an empty name."""
        return index < len(self.proto.input) and bool(self.proto.input[index])

    def input(self, index: int = 0, role: Role = "data") -> Value:
        require(self.has(index), f"its input {index} is missing")
        self.read[index] = self.scope.get(self.proto.input[index], role, self.proto, index)
        return self.read[index]

    def with_inputs_as_read(self) -> onnx.NodeProto:
        """Return a copy of the node whose inputs name the layer's own copy of an initializer, where the layer has one.

        Training may change that copy apart from the others.
        """
        node = copy.copy(self.proto)
        for index, value in self.read.items():
            keys = self.scope.keys.get(node.input[index], {}).values()
            node.input[index] = next((key for key in keys if self.scope.values[key] is value), node.input[index])
        return node

    def inputs(self) -> list[Value]:
        return [self.input(index) for index in range(max(1, len(self.proto.input)))]

    def array(self, index: int) -> Array:
        """Return the value of an input, which must be known at compile time.

        The array holds objects if the value has named dimensions in it. If the value is not known, this raises a
        `GraphcError`, after which the node is kept opaque or traced again for one size.
        """
        return known_value(self.input(index), self.scope.known, f"input {index} of {self.op_type}")

    def dims(self, index: int) -> list[Dim]:
        """Return an integer input that is known at compile time as a flat list of sizes, which may hold named
        dimensions.
        """
        require(not self.input(index).dtype.is_float, f"its input {index} must hold integers")
        return list(self.array(index).ravel().tolist())

    def ints(self, index: int, attribute: Any = None) -> Any:
        """Return the integers of input `index`, or `attribute` if the node lacks that input.

        Newer opsets take as an input many lists that older opsets take as an attribute.
        """
        return static(self.dims(index), self.op_type) if self.has(index) else attribute

    def number(self, index: int, default: float) -> Any:
        """Return the one number of an input that is known at compile time, or `default` if the node lacks
        that input.
        """
        return self.array(index).item() if self.has(index) else default
