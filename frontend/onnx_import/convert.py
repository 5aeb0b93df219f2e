"""Converts each ONNX node to graphc's own ops where they can express it, and otherwise keeps it as an opaque node."""

from __future__ import annotations

import copy
from collections.abc import Collection, Sequence

import onnx

from graphc.backend.fragments import domain_of, given_names, label_of, read_names, rename
from graphc.backend.onnx_files import tensor_data
from graphc.backend.onnx_types import DTYPES
from graphc.backend.opsets import OLDEST_OPSET
from graphc.frontend.builder import Builder
from graphc.frontend.onnx_import.context import OnnxNode, Scope
from graphc.frontend.onnx_import.exporters import has_made_up_name, module_of
from graphc.frontend.onnx_import.opaque import QUANTIZING, emit_opaque
from graphc.frontend.onnx_import.quantized_ops import quantized_converter
from graphc.frontend.onnx_import.registry import CONVERTERS, Converter
from graphc.frontend.onnx_import.structure import name_of, ordered_nodes
from graphc.ir import ForeignType, Guard, Origin, Value, boolean, f32, i32, i64
from graphc.ir.dims import as_multiple, dim_names
from graphc.support.errors import GraphcError, NoNativeFormError, UnknownSizeError, require

ON_SHAPES = ("Shape", "Size")
ONLY_RENAMING = ("Identity", "Dropout", "CastLike", *ON_SHAPES)
# These ops broadcast, so of two sizes that meet in them, one may be 1.
BROADCASTING = (
    "Add", "Sub", "Mul", "Div", "Pow", "Mod", "Sum", "Max", "Min", "Where", "Expand", "MatMul", "PRelu", "And", "Or",
    "Xor", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual",
)  # fmt: skip
# For integers, graphc writes each of these as several ops, so a portable file keeps the original node.
INTEGER_FORMS = ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "Div", "Pow", "Sign", "MatMul", "Pad", "Where")
# These ops' converters take every valid node of fixed sizes, and catch faults that ONNX's inference lets through.
EXACTLY_CHECKED = ("Reshape", "Conv", "Gemm", "Gather", "Expand", "Range", "ConstantOfShape")


def convert_nodes(scope: Scope, nodes: Sequence[onnx.NodeProto], results: Collection[str]) -> None:
    """Convert the nodes in order, and store their outputs in the scope. `results` names the graph's outputs."""
    outer = scope.b.origin
    dequantized = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    quantized = {name for node in nodes if node.op_type == "QuantizeLinear" for name in node.input[:1]}
    for node in nodes:
        scope.b.origin = Origin(scope=name_of(node))
        try:
            # onnxruntime fuses a node with the quantizing around it, if it finds them as they were.
            is_beside = not dequantized.isdisjoint(node.input) or not quantized.isdisjoint(node.output)
            _convert(scope, node, results, is_beside)
        except GraphcError as error:
            error.notes.append(f"in the {node.op_type} node '{name_of(node)}'")
            raise
    scope.b.origin = outer


def _convert(scope: Scope, node: onnx.NodeProto, results: Collection[str], is_beside_quantizing: bool) -> None:
    """Convert one node to graphc's own ops or to an opaque node, and store its outputs in the scope.

    `results` names the graph's outputs. `is_beside_quantizing` says that the node reads a `DequantizeLinear` or feeds a
    `QuantizeLinear`, in which case a portable file keeps it as it is, if it depends on an input.
    """
    kind, b = label_of(node), scope.b
    if kind == "Identity" and node.input[0] in scope.initializers and node.output[0] not in results:
        # How PyTorch's exporter stores a tensor that equals another. It becomes a variable of its own again.
        scope.initializers[node.output[0]] = scope.initializers[node.input[0]]
        return
    if kind == "If" and scope.varying.isdisjoint(node.input) and _take_branch(scope, node):
        return
    varies = kind not in ON_SHAPES and not scope.varying.isdisjoint(read_names(node))
    is_quantized = node.op_type in QUANTIZING or (is_beside_quantizing and b.for_file)
    if kind in ("MatMul", "Gemm") and (module := module_of(node)):
        for name in filter(has_made_up_name, scope.initializers.keys() & node.input[:2]):
            b.layers_of_weights.setdefault(b.key(name), b.key(module))
    guard_count, n = len(b.guards), OnnxNode(scope, node)
    try:
        values = _native(n)
        if kind in BROADCASTING and any(_may_broadcast_unchecked(b, guard) for guard in b.guards[guard_count:]):
            raise NoNativeFormError("only a run tells whether its operands broadcast")
    except GraphcError as error:
        del b.guards[guard_count:]
        values, varies = _opaque_in_place_of(scope, node, error, is_quantized), True
    else:
        if varies and kind in CONVERTERS and b.for_file and (is_quantized or _stays_whole(n, values)):
            values = emit_opaque(scope, n.with_inputs_as_read(), [value.type for value in values], is_quantized)
    names = [name for name in node.output if name]
    scope.values.update(zip(names, values, strict=True))
    if varies:
        scope.varying.update(names)


def _may_broadcast_unchecked(b: Builder, guard: Guard) -> bool:
    """Say whether a new guard takes two sizes for equal where one might be 1, and no new trace could then broadcast it.

    A program is traced again when such sizes differ, but a stage or a portable file cannot be.
    """
    if b.is_step or guard.relation != "==":
        return False
    are_two_names = bool(as_multiple(guard.left) and as_multiple(guard.right))
    return (b.for_file and are_two_names) or not set(b.found_dims).isdisjoint(guard.names)


def _converter(scope: Scope, node: onnx.NodeProto) -> Converter:
    """Return the converter for a node, or raise `NoNativeFormError` if graphc has none for its op, opset or types."""
    opset = OnnxNode(scope, node).opset
    if (node.domain, node.op_type) in scope.converters:
        return scope.converters[node.domain, node.op_type]
    if converter := quantized_converter(OnnxNode(scope, node)):
        return converter
    if domain_of(node) or node.op_type not in CONVERTERS or not OLDEST_OPSET <= opset <= onnx.defs.onnx_opset_version():
        raise NoNativeFormError("")
    types = (scope.values[name].type for name in node.input if name in scope.values)
    if not scope.foreign.keys().isdisjoint(node.input) or any(isinstance(type, ForeignType) for type in types):
        raise NoNativeFormError("an input has a type or a rank that is not known to graphc")
    return CONVERTERS[node.op_type]


def _native(n: OnnxNode) -> Sequence[Value]:
    """Convert a node to graphc's own ops, and return one value for each output that has a name.

    Raise `NoNativeFormError` if those ops cannot express the node, and another `GraphcError` if its converter fails.
    """
    converter = _converter(n.scope, n.proto)
    attributes, problems = converter.attributes(n.proto)
    if problems:
        raise NoNativeFormError(f"graphc's own op lacks the {problems[0]}")
    try:
        made = converter.function(n, **attributes)
    except (ValueError, IndexError, TypeError, ArithmeticError) as error:
        raise GraphcError(f"the node is not valid: {error}") from None
    values = [made] if isinstance(made, Value) else made
    require(not any(n.proto.output[len(values) :]), "it has too many outputs")
    return [value for name, value in zip(n.proto.output, values, strict=False) if name]


def _opaque_in_place_of(scope: Scope, node: onnx.NodeProto, error: GraphcError, is_quantized: bool) -> Sequence[Value]:
    """Emit a node as opaque after its converter failed with `error`, and return its outputs.

    The error is raised instead if a trace for one size would mend it, or if the node is not valid. `is_quantized` lets
    onnxruntime fuse the node with the quantized nodes around it.
    """
    b, reason = scope.b, error.message
    if isinstance(error, NoNativeFormError):
        return emit_opaque(scope, node, (), is_quantized, reason)
    operands = [scope.values[name] for name in node.input if name in scope.values]
    names = dim_names(dim for x in operands for dim in x.shape)
    welcome = set(b.given_dims)
    if isinstance(error, UnknownSizeError):
        names = error.names
        if not b.for_file:
            welcome.update(dim_names(type.shape[0] for type in b.input_types.values() if type.rank))
    if names and welcome.issuperset(names):
        raise error
    if names and set(b.found_dims).isdisjoint(names):
        reason += f"; it may work with {' '.join(f'--dim {name}=<size>' for name in names)}"
    elif not names and node.op_type in EXACTLY_CHECKED:
        raise error
    try:
        return emit_opaque(scope, node, (), is_quantized, reason)
    except GraphcError:
        raise error from None


def _stays_whole(n: OnnxNode, results: Sequence[Value]) -> bool:
    """Say whether a portable file keeps the node as it is, since graphc's form would split a runtime's kernel into
    several.
    """
    converter = CONVERTERS[n.op_type]
    attributes, (first, *_) = converter.attributes(n.proto)[0], results
    if converter.whole or (n.op_type in INTEGER_FORMS and not first.dtype.is_float):
        return True
    if n.op_type == "Pad" and attributes.get("mode", "constant") != "constant":
        return True
    if attributes.get("auto_pad", "").startswith("SAME") and dim_names(first.shape[2:]):
        return True
    # graphc's own form would compute any other element type through casts.
    has_other_type = any(x.dtype not in (f32, i32, i64, boolean) for x in (*results, *n.read.values()))
    return has_other_type and n.op_type not in ONLY_RENAMING


def _take_branch(scope: Scope, node: onnx.NodeProto) -> bool:
    """Convert only the branch of an `If` that runs, if its condition is known at compile time, and say whether that
    worked.

    Exporters put such an `If` around a squeeze.
    """
    try:
        taken = "then_branch" if OnnxNode(scope, node).array(0).item() else "else_branch"
        (graph,) = (copy.copy(attribute.g) for attribute in node.attribute if attribute.name == taken)
    except (GraphcError, ValueError):
        return False
    has_other_types = graph.sparse_initializer or any(tensor.data_type not in DTYPES for tensor in graph.initializer)
    if has_other_types or graph.input or len(graph.output) != len(node.output):
        return False
    own = given_names(graph).union(*(each.output for each in graph.node))
    rename(graph, lambda name: f"{node.output[0]}/{taken}/{name}" if name in own else name)  # they may hide outer ones
    for tensor in graph.initializer:
        data = tensor_data(tensor, scope.path)
        scope.values[tensor.name] = scope.b.constant(data.load(), data.type.dtype)
    inner = [value.name for value in graph.output]
    convert_nodes(scope, ordered_nodes(graph, inner, read_names(node)), inner)
    scope.values.update((name, scope.get(source)) for name, source in zip(node.output, inner, strict=True))
    scope.varying.update(name for name, source in zip(node.output, inner, strict=True) if source in scope.varying)
    return True
