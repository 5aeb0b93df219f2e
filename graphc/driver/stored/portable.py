"""Writes portable files. The file of an ONNX source takes that model's place, with the same interface and opset."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence

import onnx

from graphc.backend.dataflow import to_onnx
from graphc.backend.fragments import opsets_of
from graphc.backend.onnx_files import write_model
from graphc.backend.opsets import NEWEST_RUNNABLE, OLDEST_OPSET, OPSET, OpsetError, at_lowest_opset
from graphc.backend.tensor_kinds import record_kinds
from graphc.ir import Graph, Lazy
from graphc.ir.attributes import coerce
from graphc.passes.pipelines import Pipeline
from graphc.support.errors import require
from graphc.support.files import PathLike
from graphc.targets.portable import portable_file, quantized_opset


def write_portable(
    graphs: Sequence[Graph],
    pipeline: Pipeline,
    path: PathLike,
    opset: int | None,
    header: onnx.ModelProto | None,
    is_open: bool,
    trains: bool,
    trace: Graph,
    undecided: Collection[str],
) -> None:
    """Write a portable file from the first of the `graphs` that has a form at the opset. They all compute the same.

    `pipeline` lowers them. With no `opset`, that of an ONNX source or else `OPSET` is tried first, and then others.
    `trains` says that the graphs are training steps, for which the first try is at least `OPSET`.

    `header` is an ONNX source without its nodes and weights, and None for any other source. Unless `trains`, the file
    takes over its descriptions and, if `is_open` says that no named size became a number, its declarations of the
    inputs and outputs.

    The file records which of its tensors are parameters in `trace`, the graph before any pass. `undecided` has the keys
    for which an ONNX source did not tell that, and the file records those that are trainable as undecided too.
    """

    def at(version: int) -> tuple[onnx.ModelProto, dict[str, Lazy]]:
        for graph in graphs[:-1]:
            with contextlib.suppress(OpsetError):
                return to_onnx(pipeline.export(graph, version), portable_file(version), version)
        return to_onnx(pipeline.export(graphs[-1], version), portable_file(version), version)

    of_source = min(opsets_of(header).get("", OPSET), NEWEST_RUNNABLE) if header else OPSET
    of_source = max(of_source, quantized_opset(graphs[0]))  # a lower one would spell those nodes out
    is_drop_in = header is not None and not trains
    if opset is None and is_drop_in:
        model, weights = at_lowest_opset(at, of_source)
    elif opset is None:
        model, weights = at_lowest_opset(at, max(of_source, OPSET), OLDEST_OPSET)
    else:
        newest = onnx.defs.onnx_opset_version()
        in_range = OLDEST_OPSET <= coerce(opset, int, "the opset") <= newest
        require(in_range, f"graphc writes the opsets {OLDEST_OPSET} to {newest}, not {opset}")
        try:
            model, weights = at(int(opset))
        except OpsetError as error:
            error.notes.append("with no opset given, graphc takes one that serves")
            raise
    if header and is_drop_in:
        _restore_header(model, header, is_open)
    record_kinds(model, weights, trace, undecided)
    write_model(model, weights, path)


def _restore_header(model: onnx.ModelProto, header: onnx.ModelProto, is_open: bool) -> None:
    """Copy the source's descriptions into the model and, if its sizes are still open, the declarations of its
    interface.
    """
    for field in "domain", "model_version", "doc_string":
        if header.HasField(field):
            setattr(model, field, getattr(header, field))
    if header.graph.doc_string:
        model.graph.doc_string = header.graph.doc_string
    model.graph.metadata_props.extend(header.graph.metadata_props)
    declared = {value.name: value for value in (*header.graph.output, *header.graph.input)}
    for value in (*model.graph.input, *model.graph.output) if is_open else ():
        source = declared.get(value.name)
        lacks_shape = source and source.type.HasField("tensor_type") and not source.type.tensor_type.HasField("shape")
        if source and source.HasField("type") and not lacks_shape:  # ONNX's checker wants a shape
            value.CopyFrom(source)
