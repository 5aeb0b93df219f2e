"""Reads an ONNX file, and makes a builder function of it."""

from __future__ import annotations

import functools
import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import onnx
from onnx import helper, numpy_helper

from graphc import limits
from graphc.backend.dataflow import NEXT, STATE_FORMAT, STATE_PROPERTY
from graphc.backend.fragments import domain_of, opsets_of, read_names
from graphc.backend.onnx_files import IN_MEMORY, ModelFile, as_text, properties, tensor_data
from graphc.backend.onnx_types import DTYPES, from_onnx
from graphc.backend.opsets import OPSET
from graphc.backend.tuned import DIGEST_PROPERTY, PLAN_PROPERTY, is_tuned
from graphc.frontend.builder import Builder
from graphc.frontend.definition import ModelFunction, Source
from graphc.frontend.onnx_import.context import Scope
from graphc.frontend.onnx_import.convert import ON_SHAPES, ONLY_RENAMING, convert_nodes
from graphc.frontend.onnx_import.exporters import has_folded_batch_norms, restore_biases
from graphc.frontend.onnx_import.opaque import emit_opaque
from graphc.frontend.onnx_import.registry import CONVERTERS, Converters
from graphc.frontend.onnx_import.roles import Roles
from graphc.frontend.onnx_import.structure import check_nesting, ordered_nodes, without_functions
from graphc.frontend.tracing import tracing
from graphc.ir import Dim, ForeignType, Lazy, Shape, TensorType, Value
from graphc.ir.dims import named
from graphc.ir.keys import RESERVED
from graphc.support.errors import GraphcError, require, unknown
from graphc.support.files import PathLike, check_format, reading

FOLDED = (
    "its exporter seems to have folded batch norms into the layers before them, so it will not train as the original "
    "does. gc.from_torch takes the PyTorch module itself"
)


def read_onnx(
    source: PathLike | onnx.ModelProto,
    until: str | None = None,
    libraries: tuple[str, ...] = (),
    converters: Converters | None = None,
    weights: Mapping[str, Lazy] | None = None,
) -> Source:
    """Read an ONNX model, and return its source. With `until`, the model ends at the value of that name.

    `libraries` hold its custom ops, and `weights` are the weights that will replace the file's. A tuned file is read
    only with `converters` for its own ops. Those are keyed by domain and op type, and are tried before graphc's own.
    """
    stored = ModelFile(source)
    path = stored.path
    if is_tuned(stored.model) and not converters:
        note = "run it with gc.open or graphc run; to compile or train, use its source or a portable file"
        raise GraphcError(f"{path} is already tuned for one device", notes=[note])
    with _blamed(path):
        file = _File(
            stored, libraries, converters or {}, {key: data.type.shape for key, data in (weights or {}).items()}
        )
    files = () if path is IN_MEMORY else (os.fspath(path), *map(str, file.data_files))
    name, function = as_text(file.graph.name), file.function(until)
    return Source(name, function, next(iter(files), None), True, files, header=_header(file.model))


@contextmanager
def _blamed(path: PathLike) -> Iterator[None]:
    """Report any error in the block as a fault of the ONNX file, with its path at the start of the message."""
    with reading(path, "a valid ONNX model"):
        try:
            yield
        except GraphcError as error:
            if not error.message.startswith(str(path)):
                error.message = f"{path}: {error.message}"
            raise


def _header(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a model without nodes or weights that keeps this model's opsets, inputs, outputs and descriptions."""
    header = onnx.ModelProto(opset_import=model.opset_import)
    for field in "domain", "model_version", "doc_string":
        if model.HasField(field):
            setattr(header, field, getattr(model, field))
    source = model.graph
    header.graph.CopyFrom(helper.make_graph([], "", source.input, source.output, doc_string=as_text(source.doc_string)))
    header.graph.metadata_props.extend(entry for entry in source.metadata_props if not entry.key.startswith("pkg."))
    return header


def _dense(sparse: onnx.SparseTensorProto, path: PathLike) -> onnx.TensorProto:
    values, indices = (tensor_data(part, path).load() for part in (sparse.values, sparse.indices))
    limits.check_table(int(np.prod(sparse.dims, dtype=object)))
    array = np.zeros(sparse.dims, values.dtype)
    np.put(array, indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), array.shape), values)
    return numpy_helper.from_array(array, sparse.values.name)


class _File:
    """This holds an ONNX file that has been checked and had its functions inlined, and traces it into a builder."""

    def __init__(
        self, stored: ModelFile, libraries: tuple[str, ...], converters: Converters, given: Mapping[str, Shape]
    ) -> None:
        self.converters, self.given = converters, given
        self._roles: Roles | None = None
        computing = sum(node.op_type not in (*ONLY_RENAMING, "Constant") for node in stored.model.graph.node)
        limits.check(computing, limits.NODES, "nodes in the file")
        self.model = model = without_functions(stored.model)
        self.graph, self.stored, self.libraries = model.graph, stored, libraries
        self.path = path = stored.path
        check_nesting(self.graph.node)
        restore_biases(self.graph)
        self.data_files = stored.detach(self.graph)
        self.opsets = {"": OPSET} | opsets_of(model)
        newest = onnx.defs.onnx_opset_version()
        require(
            1 <= self.opsets[""] <= newest, f"it has opset {self.opsets['']}, and the onnx package knows 1 to {newest}"
        )
        self.metadata = {
            key: text for key, text in properties(model).items() if key not in (PLAN_PROPERTY, DIGEST_PROPERTY)
        }
        state = json.loads(self.metadata.pop(STATE_PROPERTY, "null")) or {"format": STATE_FORMAT, "keys": []}
        check_format(path, state["format"], STATE_FORMAT)
        self.state: list[str] = state["keys"]
        self.tensors = {tensor.name: tensor for tensor in self.graph.initializer}
        self.tensors |= {sparse.values.name: _dense(sparse, path) for sparse in self.graph.sparse_initializer}

    def function(self, until: str | None) -> ModelFunction:
        """Return the builder function for the file's outputs, or for the one value `until`."""
        results = [value.name for value in self.graph.output]
        if until is not None:
            known = [name for node in self.graph.node for name in node.output]
            if until not in known:
                raise unknown(f"value of {self.path}", until, known)
            results = [until, *(key + NEXT for key in self.state if key + NEXT in results)]

        with _blamed(self.path):
            nodes = ordered_nodes(self.graph, results)

        @functools.cache
        def unnamed_batches() -> dict[str, str]:
            """Return a dimension name of its own for each further input whose unnamed first axis need not equal
            another.

            The first such input, and any whose first axis the model needs equal to another, share the name N.
            """
            _, *others = [value.name for value in self.graph.input if _has_unnamed_batch(value)] or [""]
            names = {name: str(_dim("", name, 0, "")) for name in others if name not in self.tensors}
            if not names:
                return {}
            trial = Builder()
            try:
                with tracing(trial):
                    self._build(trial, nodes, results, names)
            except GraphcError:
                return {}
            tied = {name for guard in trial.guards if guard.relation == "==" for name in guard.names}
            return {key: name for key, name in names.items() if name not in tied}

        @functools.cache  # so that it warns once
        def warn_of_folding() -> None:
            if has_folded_batch_norms(nodes):
                warnings.warn(f"{self.path}: {FOLDED}", stacklevel=2)

        def build(b: Builder) -> dict[str, Value]:
            if b.training:
                warn_of_folding()
            with _blamed(self.path):
                return self._build(b, nodes, results, unnamed_batches())

        return build

    def _build(
        self, b: Builder, nodes: list[onnx.NodeProto], results: list[str], batches: Mapping[str, str]
    ) -> dict[str, Value]:
        """Declare the file's inputs and states in `b`, convert its nodes, and return the `results` by name.

        `batches` holds, by input, the dimension name of each unnamed first axis that is not N.
        """
        used = {name for node in nodes for name in read_names(node)}.union(results, (x.name for x in self.graph.input))
        tensors = {name: tensor for name, tensor in self.tensors.items() if name in used}
        initializers = {name: self.stored.initializer(x) for name, x in tensors.items() if x.data_type in DTYPES}
        foreign = {name: self.stored.whole_tensor(x) for name, x in tensors.items() if name not in initializers}
        declared = {value.name: value.type for value in (*self.graph.value_info, *self.graph.output)}
        fixed = _fixed_names(nodes, fed={value.name for value in self.graph.input} - tensors.keys())
        if self._roles is None:  # it reads tensors, so all traces share it
            fed = {value.name for value in self.graph.input if self.model.ir_version >= 4}
            self._roles = Roles(self.model, nodes, {k: x for k, x in initializers.items() if k not in fed}, fixed)
        scope = Scope(
            b,
            self.path,
            self.opsets,
            initializers,
            fixed,
            self._roles,
            self.libraries,
            foreign,
            declared,
            self.given,
            self.converters,
        )
        b.imports_onnx = True
        b.custom_ops += [library for library in self.libraries if library not in b.custom_ops]
        if b.stand_ins is None:
            b.metadata |= self.metadata
        for value in self.graph.input:
            default = initializers.get(value.name)
            if default and value.name in self.state:
                own = value.name.startswith(RESERVED)
                scope.values[value.name] = (
                    b.variable(value.name, default) if own else b.state(value.name, default.type, default)
                )
            elif value.name in foreign:
                continue
            elif not default:
                scope.values[value.name] = b.input(value.name, _input_type(value, batches.get(value.name, "N")))
            # Before IR version 4 every initializer had to be listed as an input, and could not be overridden.
            elif self.model.ir_version >= 4 and value.name not in scope.fixed:
                scope.values[value.name] = b.input(value.name, default.type, default)
            else:
                continue
            initializers.pop(value.name, None)
            scope.varying.add(value.name)
        convert_nodes(scope, nodes, results)
        for name in foreign.keys() & set(results):
            identity = helper.make_node("Identity", [name], [f"{name} as an output"])
            (scope.values[name],) = emit_opaque(scope, identity)
        outputs = {name: scope.get(name) for name in results}
        for key in self.state:
            if key + NEXT in outputs:
                b.assign(scope.values[key], outputs.pop(key + NEXT))
        return outputs


def _fixed_names(nodes: list[onnx.NodeProto], fed: set[str]) -> frozenset[str]:
    """Return the names of the values that shapes, axes and the like are computed from at compile time.

    `fed` holds the names of the model's inputs.
    """
    varying, fixed = set(fed), set[str]()
    converted = [not domain_of(node) and node.op_type in CONVERTERS for node in nodes]
    for node, has_converter in zip(nodes, converted, strict=True):
        if not has_converter or (node.op_type not in ON_SHAPES and not varying.isdisjoint(_contents_read(node))):
            varying.update(filter(None, node.output))
    for node in (node for node, has_converter in zip(nodes[::-1], converted[::-1], strict=True) if has_converter):
        wanted = [node.input[index] for index in CONVERTERS[node.op_type].fixed if index < len(node.input)]
        if node.op_type not in ON_SHAPES and fixed.intersection(filter(None, node.output)):
            wanted += _contents_read(node)
        fixed.update(name for name in wanted if name not in varying)
    return frozenset(fixed)


def _contents_read(node: onnx.NodeProto) -> list[str]:
    """Return the inputs whose elements the node reads. `CastLike` reads only the type of its second input."""
    return list(node.input[:1] if node.op_type == "CastLike" else node.input)


def _has_unnamed_batch(value: onnx.ValueInfoProto) -> bool:
    return _input_type(value, "unnamed_").shape[:1] == (named("unnamed_"),)


def _input_type(value: onnx.ValueInfoProto, batch: str) -> TensorType:
    type = from_onnx(value.type, lambda name, axis: _dim(name, value.name, axis, batch))
    require(type != ForeignType(), f"the input '{value.name}' has no type")
    return type


def _dim(declared: str, owner: str, axis: int, batch: str) -> Dim:
    """Return the named dimension for an open axis of the input `owner`, which the file calls `declared`.

    An unnamed first axis is called `batch` if that is given, and any other unnamed axis `<owner>_<axis>`.
    """
    if multiple := re.fullmatch(r"([1-9]\d*)\*([^\W\d]\w*)", declared):
        return int(multiple[1]) * named(multiple[2])
    given = declared if re.search(r"\w", declared) and declared != "None" else ""
    name = re.sub(r"\W+", "_", given or (batch if batch and not axis else f"{owner}_{axis}"))
    return named(f"_{name}" if name[0].isdigit() else name)
