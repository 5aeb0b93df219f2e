"""Keeps an ONNX node as it is, as an opaque node whose result types come from shape inference."""

from __future__ import annotations

import re
from collections.abc import Sequence

import onnx
from onnx import numpy_helper

from graphc.backend.fragments import domain_of, encoded, fragment_of, label_of, read_names, subgraphs
from graphc.backend.inference import result_types
from graphc.backend.onnx_types import DTYPES, from_onnx, ranked_value_info, value_info
from graphc.frontend.onnx_import.context import OnnxNode, Role, Scope
from graphc.frontend.onnx_import.opaque_shapes import open_shape, without_unsure_sizes
from graphc.frontend.onnx_import.sizes import known_value
from graphc.frontend.onnx_import.structure import opsets_for
from graphc.ir import Dim, ForeignType, Sym, TensorType, Value
from graphc.ir.dims import dim_names, named
from graphc.ir.emitter import INLINE_ELEMENTS
from graphc.ops.opaque import QUANTIZED_OPS, Opaque
from graphc.support.errors import GraphcError, require

QUANTIZING = ("QuantizeLinear", "DequantizeLinear")
RANDOM = re.compile("Random|Bernoulli|Multinomial|Dropout")


def emit_opaque(
    scope: Scope, node: onnx.NodeProto, types: Sequence[TensorType] = (), quantized: bool = False, reason: str = ""
) -> tuple[Value, ...]:
    """Emit an ONNX node as an opaque node, and return one value for each output that has a name.

    `types` are the outputs' types if a converter has worked them out; otherwise they are inferred. `reason` says why
    graphc's own ops could not serve. `quantized` lets onnxruntime fuse the node with the quantized nodes around it. A
    node that is sure to repeat an earlier one gets that one's values.
    """
    opsets = opsets_for(node, scope.opsets)
    require(domain_of(node) in opsets, f"the model does not import its domain '{node.domain}'")
    role: Role = "constant" if QUANTIZED_OPS.search(node.op_type) else "data"  # scales are not trained
    operands = {name: scope.get(name, role) for name in read_names(node) if name not in scope.foreign}
    tensors = [scope.foreign[name] for name in read_names(node) if name in scope.foreign]
    model = fragment_of([node], [ranked_value_info(name, x.type) for name, x in operands.items()], opsets, tensors)
    key = _identity(node, operands)
    if key not in scope.opaque:
        first_new = len(scope.b.found_dims)
        types = types or _inferred_types(scope, model, operands)
        for value, type in zip(model.graph.output, types, strict=True):
            value.CopyFrom(ranked_value_info(value.name, type))
        found = tuple(scope.b.found_dims[first_new:])
        op = Opaque(label_of(node), encoded(model), tuple(types), found, quantized, reason)
        scope.opaque[key] = scope.b.emit_all(op, *operands.values())
    return scope.opaque[key]


def _identity(node: onnx.NodeProto, operands: dict[str, Value]) -> object:
    """Return a key that is equal for two nodes that are sure to give the same results.

    Such nodes are emitted once, so they also share their unknown sizes.
    """
    if domain_of(node) or RANDOM.search(node.op_type) or node.op_type in QUANTIZING or any(subgraphs(node)):
        return object()
    inputs = tuple(operands[name].node if name in operands else name for name in node.input)
    attributes = tuple(attribute.SerializeToString() for attribute in node.attribute)
    return node.op_type, inputs, attributes, tuple(map(bool, node.output))


def _inferred_types(scope: Scope, fragment: onnx.ModelProto, operands: dict[str, Value]) -> list[TensorType]:
    """Infer the result types of the one node in `fragment`. Each size that inference cannot tell gets a new named
    dimension.
    """
    model, dims = onnx.ModelProto(), dict[str, Dim]()
    model.CopyFrom(fragment)
    (node,) = model.graph.node

    def token(dim: Sym) -> str:
        """A name that no subgraph of the file declares."""
        dims[f"graphc:{dim}"] = dim
        return f"graphc:{dim}"

    del model.graph.input[:]
    for name, x in operands.items():
        if (tensor := _known_tensor(scope, name, x)) is None:
            model.graph.input.append(value_info(name, x.type, token))
        else:
            model.graph.initializer.append(tensor)
    names = [value.name for value in model.graph.output]
    protos = result_types(model, scope.libraries) or [scope.declared.get(name, onnx.TypeProto()) for name in names]
    element = protos[0].tensor_type.elem_type if protos else 0
    if len(protos) == 1 and element in DTYPES and (shape := open_shape(OnnxNode(scope, node))):
        return [DTYPES[element][shape]]
    if scope.b.is_step:  # with no rank, nothing that follows has a gradient; a run checks the file's word
        pairs = ((proto, scope.declared.get(name, proto)) for proto, name in zip(protos, names, strict=True))
        protos = [declared if _has_rank(declared) and not _has_rank(proto) else proto for proto, declared in pairs]
    protos = [without_unsure_sizes(node, index, proto) for index, proto in enumerate(protos)]
    return [from_onnx(proto, lambda name, _: dims[name] if name in dims else _new_dim(scope, node)) for proto in protos]


def _has_rank(proto: onnx.TypeProto) -> bool:
    return bool(proto.tensor_type.HasField("shape"))


def _known_tensor(scope: Scope, name: str, x: Value) -> onnx.TensorProto | None:
    """Return `x` as an ONNX tensor if it is a small constant, from which inference may read a shape or an axis, or else
    None.
    """
    if (
        name in scope.varying
        or isinstance(x.type, ForeignType)
        or not x.type.is_static
        or x.type.size > INLINE_ELEMENTS
    ):
        return None
    try:
        array = known_value(x, scope.known, name)
    except GraphcError:
        return None
    return None if array.dtype == object else numpy_helper.from_array(array, name)


def _new_dim(scope: Scope, node: onnx.NodeProto) -> Dim:
    """Return a new size that only a run can tell. It is a named dimension less 1, since the size may be 0.

    The name comes from the node's op, and is added to the builder's `found_dims`.
    """
    b = scope.b
    name = f"{re.sub(r'[^A-Za-z]', '', node.op_type)}_{len(b.found_dims)}"
    while name in dim_names(dim for type in b.input_types.values() for dim in type.shape):
        name += "_"
    b.found_dims.append(name)
    return named(name) - 1
