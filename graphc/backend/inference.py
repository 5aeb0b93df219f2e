"""Infers a fragment's result types, by ONNX's shape inference or, for the ops that only it knows, by onnxruntime."""

from __future__ import annotations

import copy
import re
from collections.abc import Sequence
from typing import Any

import onnx
import onnxruntime as ort
from onnx import helper

from graphc.backend.fragments import all_graphs, all_nodes, domain_of, model_of, opsets_of, subgraphs, with_opset
from graphc.backend.onnx_types import parse_type
from graphc.backend.opsets import NEWEST_RUNNABLE, OLDEST_OPSET, lowest_opset, schema_of
from graphc.support.errors import GraphcError

FAILURES = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError)


def runnable(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return the model at an opset that onnxruntime opens.

    It refuses a newer opset even where it has every op, so such a model is declared at the lowest opset that keeps its
    meaning.
    """
    if opsets_of(model)[""] <= NEWEST_RUNNABLE:
        return model
    return with_opset(model, max(lowest_opset(model), OLDEST_OPSET))


def session_options(libraries: Sequence[str]) -> Any:
    """Return options for a silent onnxruntime session, with the user's `libraries` of custom ops registered."""
    options = ort.SessionOptions()
    options.log_severity_level = 4  # failures are raised, so they need no log line too
    for library in libraries:
        try:
            options.register_custom_ops_library(library)
        except Exception as error:  # onnxruntime's exceptions share no base class
            raise GraphcError(f"cannot load the custom ops in {library}: {error}") from None
    return options


def probe(model: onnx.ModelProto, libraries: Sequence[str] = ()) -> Any:
    """Open the model in an unoptimized session on the CPU, which is only asked about the model and never run.

    `libraries` are the paths of libraries of custom ops. A model that onnxruntime refuses raises a `GraphcError`.
    """
    options = session_options(libraries)
    options.graph_optimization_level, options.intra_op_num_threads = ort.GraphOptimizationLevel.ORT_DISABLE_ALL, 1
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options.add_session_config_entry("session.disable_prepacking", "1")
    data = runnable(model).SerializeToString()
    try:
        return ort.InferenceSession(data, options, ["CPUExecutionProvider"], enable_fallback=False)
    except Exception as error:
        raise GraphcError(str(error)) from None


def is_one_kernel(model: onnx.ModelProto) -> bool:
    """Say whether onnxruntime runs the fragment's only node as one CPU kernel: with no casts, and not as a function."""
    nodes = list(all_nodes(model.graph.node))
    try:
        parts = probe(model).get_provider_graph_assignment_info() if len(nodes) == 1 else []
    except GraphcError:
        return False
    return [node.op_type for part in parts for node in part.get_nodes()] == [nodes[0].op_type]


def result_types(model: onnx.ModelProto, libraries: Sequence[str]) -> list[onnx.TypeProto] | None:
    """Return the types of the results of a fragment's only node, or None if neither ONNX nor onnxruntime knows the op.

    `libraries` are the paths of libraries of custom ops. A node that ONNX finds invalid is an error, unless onnxruntime
    takes it. A type is empty if ONNX could not infer it and onnxruntime refuses the node.
    """
    model, opsets = copy.copy(model), opsets_of(model)
    (node,) = model.graph.node
    _forget_inner_sizes(model.graph)
    schemas = [schema_of(x.op_type, opsets[domain_of(x)], domain_of(x)) for x in all_nodes([node])]
    are_known = all(schemas) and all(value.HasField("type") for value in model.graph.input)
    problem, types = None, None
    if are_known:
        try:
            types = _by_onnx(model)
        except FAILURES as error:
            problem = re.sub(r"\[\w+\] |Inference error\(s\): |\(op_type:[^)]*\): ", "", str(error)).splitlines()[0]
        if types and all(type.WhichOneof("value") for type in types):
            return types
    try:
        return [_parsed(value) for value in probe(model, libraries).get_outputs()]
    except GraphcError:
        if problem:
            raise GraphcError(f"the node is not valid: {problem}") from None
        return types


def _forget_inner_sizes(graph: onnx.GraphProto) -> None:
    """Clear the shapes that subgraphs declare for their values. These are often stale, and onnxruntime ignores them."""
    for inner in list(all_graphs(graph))[1:]:
        del inner.value_info[:]
        for value in inner.output:
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")


def _by_onnx(model: onnx.ModelProto) -> list[onnx.TypeProto]:
    """Check the fragment's only node, and return its result types by ONNX's shape inference."""
    (node,) = model.graph.node
    if not any(subgraphs(node)):
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = model.ir_version, opsets_of(model)
        onnx.checker.check_node(node, context)
    types = _inferred(model)
    if node.op_type == "Loop" and all(node.output):
        carried = _carried_types(model)
        types[: len(carried)] = carried
    return types


def _inferred(model: onnx.ModelProto) -> list[onnx.TypeProto]:
    inferred = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True, data_prop=True)
    return [value.type for value in inferred.graph.output]


def _carried_types(model: onnx.ModelProto) -> list[onnx.TypeProto]:
    """Return the types of the carried values of a fragment's only node, a `Loop`, or [] if they cannot be inferred.

    ONNX gives these values no shape. Here the body is inferred until nothing changes, and each size that it keeps
    stays.
    """
    (loop,), outer = model.graph.node, model.graph
    body = copy.copy(next(subgraphs(loop)))
    given = {x.name: helper.make_tensor_type_proto(x.data_type, x.dims) for x in outer.initializer}
    given |= {x.name: x.type for x in outer.input}
    state, own = body.input[2:], {value.name for value in body.input}
    for value, name in zip(state, loop.input[2:], strict=True):
        value.type.CopyFrom(given[name])
    body.input.extend(value for value in outer.input if value.name not in own)
    body.initializer.extend(tensor for tensor in outer.initializer if tensor.name not in own)
    if not all(value.type.HasField("tensor_type") for value in state):
        return []
    while True:
        before = [copy.copy(value.type) for value in state]
        try:
            after = _inferred(model_of(body, opsets_of(model)))[1:]
        except FAILURES:
            return []
        for value, new in zip(state, after, strict=False):
            _keep_common(value.type.tensor_type, new.tensor_type)
        if before == [value.type for value in state]:
            return before


def _keep_common(old: onnx.TypeProto.Tensor, new: onnx.TypeProto.Tensor) -> None:
    """Clear each size of `old` that differs in `new`, or the whole shape if the ranks differ."""
    if not new.HasField("shape") or len(old.shape.dim) != len(new.shape.dim):
        old.ClearField("shape")
    for ours, theirs in zip(old.shape.dim, new.shape.dim, strict=False):
        if ours != theirs:
            ours.Clear()


def _parsed(value: Any) -> onnx.TypeProto:
    """Return the ONNX type of a session's output.

    An empty shape becomes an unknown rank, since onnxruntime reports a scalar and a tensor of unknown rank alike.
    """
    type = parse_type(re.sub(r"tensor\((\w+)\)", r"\1[]", value.type))
    if value.shape and type.HasField("tensor_type"):
        return helper.make_tensor_type_proto(type.tensor_type.elem_type, value.shape)
    return type
