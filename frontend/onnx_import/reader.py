"""Reads an ONNX file, and makes a builder function of it."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import onnx
import onnx.inliner

from graphc.backend.dataflow import NEXT, STATE_FORMAT, STATE_PROPERTY
from graphc.backend.onnx_files import ModelFile, as_text, external_file, properties
from graphc.backend.tuned import is_tuned
from graphc.errors import GraphcError, UnknownSizeError, require, unknown
from graphc.files import PathLike, check_format, reading
from graphc.frontend.builder import Builder
from graphc.frontend.model import ModelFunction, Source
from graphc.frontend.onnx_import.checks import check_supported, label, ordered_nodes
from graphc.frontend.onnx_import.context import OnnxNode, Scope
from graphc.frontend.onnx_import.registry import CONVERTERS, DTYPES
from graphc.frontend.onnx_import.roles import Roles
from graphc.ir import Dim, Origin, TensorType, Value
from graphc.ir.dims import dim_names, named
from graphc.ir.keys import RESERVED

OLDEST_OPSET = 7


def read_onnx(path: PathLike, until: str | None = None) -> Source:
    """With `until`, the model ends at that value, and what comes after it may be unsupported."""
    stored = ModelFile(path)
    model = stored.model
    if is_tuned(model):
        note = "run it with gc.open or graphc run; to compile or train, use its source or a portable file"
        raise GraphcError(f"{path} is already tuned for one device", notes=[note])
    stored.detach()
    with reading(path, "a valid ONNX model"):
        file = _File(
            onnx.inliner.inline_local_functions(model, convert_version=True) if model.functions else model, stored
        )
        data = {str(found) for tensor in file.graph.initializer if (found := external_file(tensor, path))}
    return Source(as_text(file.graph.name), file.function(until), file.path, True, (file.path, *data))


class _File:
    def __init__(self, model: onnx.ModelProto, stored: ModelFile) -> None:
        self.model, self.graph, self.stored = model, model.graph, stored
        self.path = path = os.fspath(stored.path)
        self.opset = next(
            (entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), OLDEST_OPSET
        )
        newest = onnx.defs.onnx_opset_version()
        require(
            OLDEST_OPSET <= self.opset <= newest,
            f"{path} has opset {self.opset}; graphc reads {OLDEST_OPSET} to {newest}",
        )
        self.metadata = properties(model)
        state = json.loads(self.metadata.pop(STATE_PROPERTY, "null")) or {"format": STATE_FORMAT, "keys": []}
        check_format(path, state["format"], STATE_FORMAT)
        self.state: list[str] = state["keys"]
        self.tensors = {tensor.name: tensor for tensor in self.graph.initializer}

    @contextmanager
    def blamed(self) -> Iterator[None]:
        with reading(self.path, "a valid ONNX model"):
            try:
                yield
            except GraphcError as error:
                if not error.message.startswith(self.path):
                    error.message = f"{self.path}: {error.message}"
                raise

    def function(self, until: str | None = None) -> ModelFunction:
        """The builder function for the file's outputs, or for the one value `until`."""
        results = [value.name for value in self.graph.output]
        if until is not None:
            known = [name for node in self.graph.node for name in node.output]
            if until not in known:
                raise unknown(f"value of {self.path}", until, known)
            results = [until, *(key + NEXT for key in self.state if key + NEXT in results)]

        with self.blamed():
            nodes = ordered_nodes(self.graph, results)
            check_supported(self.graph, nodes, results)

        def build(b: Builder) -> dict[str, Value]:
            with self.blamed():
                return self._build(b, nodes, results)

        return build

    def _build(self, b: Builder, nodes: list[onnx.NodeProto], results: list[str]) -> dict[str, Value]:
        used = {name for node in nodes for name in node.input}.union(
            results, (value.name for value in self.graph.input)
        )
        initializers = {name: self.stored.initializer(tensor) for name, tensor in self.tensors.items() if name in used}
        scope = Scope(b, self.path, self.opset, initializers, _fixed_names(nodes), Roles(self.model, nodes))
        if b.stand_ins is None:
            b.metadata |= self.metadata
        for value in self.graph.input:
            default = initializers.get(value.name)
            if default and value.name in self.state:
                own = value.name.startswith(RESERVED)
                scope.values[value.name] = (
                    b.variable(value.name, default) if own else b.state(value.name, default.type, default)
                )
            elif not default:
                scope.values[value.name] = b.input(value.name, _input_type(value))
            # Before IR version 4 every initializer had to be listed as an input, and could not be overridden.
            elif self.model.ir_version >= 4 and value.name not in scope.fixed:
                scope.values[value.name] = b.input(value.name, default.type, default)
            else:
                continue
            initializers.pop(value.name, None)
        outer = b.origin
        for node in nodes:
            b.origin = Origin(scope=label(node))
            _convert(node, scope, results)
        b.origin = outer
        outputs = {name: scope.get(name) for name in results}
        for key in self.state:
            if key + NEXT in outputs:
                b.assign(scope.values[key], outputs.pop(key + NEXT))
        return outputs


def _convert(node: onnx.NodeProto, scope: Scope, results: list[str]) -> None:
    if node.op_type == "Identity" and node.input[0] in scope.initializers and node.output[0] not in results:
        # How PyTorch's exporter stores a tensor that equals another. It becomes a variable of its own again.
        scope.initializers[node.output[0]] = scope.initializers[node.input[0]]
        return
    converter = CONVERTERS[node.op_type]
    try:
        try:
            made = converter.function(OnnxNode(scope, node), **converter.attributes(node)[0])
        except (ValueError, IndexError, TypeError, ArithmeticError) as error:
            raise GraphcError(f"the node is not valid: {error}") from None
    except GraphcError as error:
        error.notes.append(f"in the {node.op_type} node '{label(node)}'")
        open_names = dim_names(dim for name in node.input if name in scope.values for dim in scope.values[name].shape)
        if open_names and not isinstance(error, UnknownSizeError):
            error.notes.append(
                f"if it works at one size only, pass {' '.join(f'--dim {name}=<size>' for name in open_names)}"
            )
        raise
    scope.values.update(zip(node.output, [made] if isinstance(made, Value) else made, strict=False))


def _fixed_names(nodes: list[onnx.NodeProto]) -> frozenset[str]:
    """The values whose contents must be known at compile time."""
    fixed: set[str] = set()
    for node in reversed(nodes):
        fixed.update(node.input[index] for index in CONVERTERS[node.op_type].fixed if index < len(node.input))
        if node.op_type not in ("Shape", "Size") and fixed.intersection(filter(None, node.output)):
            fixed.update(node.input[:1] if node.op_type == "CastLike" else node.input)
    return frozenset(fixed)


def _input_type(value: onnx.ValueInfoProto) -> TensorType:
    tensor = value.type.tensor_type
    require(tensor.HasField("shape"), f"the input '{value.name}' has no shape, not even a rank")
    return DTYPES[tensor.elem_type][[_dim(dim, value.name, axis) for axis, dim in enumerate(tensor.shape.dim)]]


def _dim(dim: onnx.TensorShapeProto.Dimension, owner: str, axis: int) -> Dim:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return int(dim.dim_value)
    if multiple := re.fullmatch(r"([1-9]\d*)\*([^\W\d]\w*)", dim.dim_param):
        return int(multiple[1]) * named(multiple[2])
    given = dim.dim_param if re.search(r"\w", dim.dim_param) and dim.dim_param != "None" else ""
    name = re.sub(r"\W+", "_", given or (f"{owner}_{axis}" if axis else "N"))
    return named(f"_{name}" if name[0].isdigit() else name)
