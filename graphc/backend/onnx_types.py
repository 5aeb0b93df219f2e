"""Converts graphc's types to ONNX's, and back."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import onnx
import onnx.parser
from onnx import helper

from graphc.ir import Dim, DType, ForeignType, Sym, TensorType
from graphc.support.errors import GraphcError

DTYPES = {int(helper.np_dtype_to_tensor_dtype(dtype.numpy)): dtype for dtype in DType}


@cache
def element_type(dtype: DType) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype.numpy))


def value_info(name: str, type: TensorType, open_dim: Callable[[Sym], str | None] = str) -> onnx.ValueInfoProto:
    """Return ONNX's declaration of a value.

    `open_dim` gives the name of each open size, or None to leave it unnamed.
    """
    if isinstance(type, ForeignType):
        return helper.make_value_info(name, parse_type(type.text)) if type.text else onnx.ValueInfoProto(name=name)
    shape = [dim if isinstance(dim, int) else open_dim(dim) for dim in type.shape]
    return helper.make_tensor_value_info(name, element_type(type.dtype), shape)


def ranked_value_info(name: str, type: TensorType) -> onnx.ValueInfoProto:
    """Return ONNX's declaration of a value with its open sizes unnamed, so that it serves every plan."""
    return value_info(name, type, lambda dim: None)


def from_onnx(proto: onnx.TypeProto, open_dim: Callable[[str, int], Dim]) -> TensorType:
    """Return graphc's type for an ONNX type, which is foreign unless it is a tensor of known rank and element type.

    `open_dim` makes each size that is no number from its name, which may be empty, and its axis.
    """
    tensor = proto.tensor_type
    if tensor.elem_type not in DTYPES or not tensor.HasField("shape"):
        return ForeignType(text=format_type(proto))
    dims = enumerate(tensor.shape.dim)
    return DTYPES[tensor.elem_type][[d.dim_value if _is_number(d) else open_dim(d.dim_param, i) for i, d in dims]]


def _is_number(dim: onnx.TensorShapeProto.Dimension) -> bool:
    return bool(dim.HasField("dim_value") and dim.dim_value >= 0)


def format_type(proto: onnx.TypeProto) -> str:
    """Return the type in ONNX's text syntax, without the names of sizes.

    The text is empty if an element type is not set. A sparse tensor or an opaque type is an error.
    """
    match proto.WhichOneof("value"):
        case "tensor_type" if proto.tensor_type.elem_type:
            name, dims = _element_name(proto.tensor_type.elem_type), proto.tensor_type.shape.dim
            if proto.tensor_type.HasField("shape") and not dims:
                return name
            return f"{name}[{','.join(str(dim.dim_value) if _is_number(dim) else '?' for dim in dims)}]"
        case "sequence_type" if inner := format_type(proto.sequence_type.elem_type):
            return f"seq({inner})"
        case "optional_type" if inner := format_type(proto.optional_type.elem_type):
            return f"optional({inner})"
        case "map_type" if inner := format_type(proto.map_type.value_type):
            return f"map({_element_name(proto.map_type.key_type)},{inner})"
        case "sparse_tensor_type" | "opaque_type" as kind:
            raise GraphcError(f"a value of ONNX's {kind} is not supported")
    return ""


def _element_name(number: int) -> str:
    if number not in onnx.TensorProto.DataType.values():
        raise GraphcError(f"ONNX has no element type {number}")
    return str(onnx.TensorProto.DataType.Name(number).lower())


def parse_type(text: str) -> onnx.TypeProto:
    proto: onnx.TypeProto = onnx.parser.parse_graph(f"g ({text} x) => () {{}}").input[0].type
    return proto
