"""Corrects the shapes that ONNX's inference gives for opaque nodes."""

from __future__ import annotations

from typing import Any

import onnx
from onnx import helper

from graphc.backend.fragments import domain_of, label_of
from graphc.backend.onnx_files import as_text
from graphc.frontend.onnx_import.context import OnnxNode
from graphc.frontend.onnx_import.layer_ops import convolution_of
from graphc.ir import Shape, f32

CONVOLUTIONS = {"ConvInteger": 1, "QLinearConv": 3, "com.microsoft.FusedConv": 1}  # which input is the filter
GEOMETRY = ("auto_pad", "dilations", "group", "pads", "strides")


def open_shape(n: OnnxNode) -> Shape | None:
    """Return the shape of the node's first result, or None unless its input has open sizes and this module has a rule
    for its op.

    ONNX's inference loses an open size as soon as it has to compute with it. For a convolution, this adds guards to the
    builder, and nodes that nothing reads.
    """
    kind = label_of(n.proto)
    if kind not in (*CONVOLUTIONS, "DepthToSpace", "SpaceToDepth") or n.proto.input[0] in n.scope.foreign:
        return None
    x = n.input()
    if x.type.is_static:
        return None
    attributes: dict[str, Any] = {each.name: as_text(helper.get_attribute_value(each)) for each in n.proto.attribute}
    if kind in CONVOLUTIONS:  # emit a float convolution that nothing reads, for its shape and its guards
        w = n.input(CONVOLUTIONS[kind], "constant")
        op = convolution_of(x, w.shape[2:], **{name: attributes[name] for name in GEOMETRY if name in attributes})
        return op(x.astype(f32), w.astype(f32)).shape
    (batch, channels, height, width), side = x.shape, attributes["blocksize"]
    if kind == "DepthToSpace":
        return batch, channels // side**2, height * side, width * side
    return batch, channels * side**2, height // side, width // side


def without_unsure_sizes(node: onnx.NodeProto, index: int, proto: onnx.TypeProto) -> onnx.TypeProto:
    """Return the type of the node's result `index`, without the sizes on which inference and onnxruntime can disagree.

    `proto` is the inferred type, and may be changed in place.
    """
    tensor = proto.tensor_type
    if node.op_type == "STFT" and tensor.elem_type:  # for a signal of open length, inference lacks even the rank
        return helper.make_tensor_type_proto(tensor.elem_type, [None] * 4)
    is_cache = index > 0 and bool(domain_of(node)) and "Attention" in node.op_type  # it may or may not grow
    if is_cache or node.op_type in ("Resize", "Upsample"):
        sure_axes = 0
    elif node.op_type in ("LpPool", "MaxPool", "AveragePool", "MaxUnpool"):
        sure_axes = 2
    else:
        return proto
    for dim in tensor.shape.dim[sure_axes:]:
        dim.Clear()
    return proto
