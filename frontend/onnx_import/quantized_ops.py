"""Converters for integer products with a scale or a zero point for each row or filter.

ONNX allows those, but onnxruntime's kernels fail on them. All other quantized nodes are left to these kernels.
"""

from __future__ import annotations

import numpy as np

from graphc.frontend.library.functions import rounded
from graphc.frontend.onnx_import.context import OnnxNode
from graphc.frontend.onnx_import.layer_ops import AutoPad, convolution_of
from graphc.frontend.onnx_import.registry import Converter
from graphc.ir import ForeignType, Value, f32, f64, i32
from graphc.ir.types import Ints
from graphc.ops.activations import Clip
from graphc.support.errors import require


def _parameter(n: OnnxNode, index: int, axis_from_end: int = 1) -> Value:
    """Returns a scale or a zero point, shaped to broadcast against its operand. A vector runs along this axis."""
    x = n.input(index, "constant")
    return x.along(0, axis_from_end) if x.rank == 1 and x.type.size != 1 else x


def _centred(n: OnnxNode, index: int, zero_point: int, axis_from_end: int = 1) -> Value:
    """Returns an operand less its zero point."""
    x = n.input(index, "constant")
    require(x.dtype.is_integer, f"it takes integers, not {x.type}")
    return x.astype(i32) - _parameter(n, zero_point, axis_from_end).astype(i32) if n.has(zero_point) else x.astype(i32)


def _matmul_integer(n: OnnxNode) -> Value:
    return _centred(n, 0, 2, axis_from_end=2) @ _centred(n, 1, 3)


def _qlinear_matmul(n: OnnxNode) -> Value:
    product = _centred(n, 0, 2, axis_from_end=2) @ _centred(n, 3, 5)
    a_scale, b_scale, y_scale = (_parameter(n, *each).astype(f32) for each in ((1, 2), (4, 1), (6, 2)))
    zero_point = _parameter(n, 7, axis_from_end=2)
    require(zero_point.dtype.is_integer, f"it takes integers, not {zero_point.type}")
    y, limits = rounded(product.astype(f32) * (a_scale * b_scale / y_scale)), np.iinfo(zero_point.dtype.numpy)
    return Clip(float(limits.min), float(limits.max))(y + zero_point.astype(f32)).astype(zero_point.dtype)


def _conv_integer(
    n: OnnxNode,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """Convolves in float64, which holds every sum exactly."""
    x = _centred(n, 0, 2).astype(f64)
    w = _centred(n, 1, 3, axis_from_end=x.rank).astype(f64)
    require(kernel_shape in ((), w.shape[2:]), f"its filter {w.type} is not of the kernel shape")
    return convolution_of(x, w.shape[2:], auto_pad, dilations, group, pads, strides)(x, w).astype(i32)


# For each op, the inputs that onnxruntime takes only as one number, and the converter for when they are more.
_CONVERTERS = {
    "MatMulInteger": ((2,), Converter(_matmul_integer, (), 1, False)),
    "QLinearMatMul": ((1, 2, 6, 7), Converter(_qlinear_matmul, (), 1, False)),
    "ConvInteger": ((3,), Converter(_conv_integer, (), 1, False)),
}


def converter_for_vectors(n: OnnxNode) -> Converter | None:
    """Returns the converter for a node that has a vector where onnxruntime wants one number, and otherwise None."""
    inputs, converter = _CONVERTERS.get(n.op_type, ((), None))
    given = (index for index in inputs if n.has(index) and n.proto.input[index] not in n.scope.foreign)
    types = [n.input(index, "constant").type for index in given]
    return converter if any(not isinstance(x, ForeignType) and x.size != 1 for x in types) else None
