"""Converts quantized ONNX nodes. Each becomes an op on floats, between graphc's `dequantize` and `quantize`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import onnx
from onnx import numpy_helper

from graphc.backend.fragments import label_of
from graphc.backend.onnx_types import DTYPES
from graphc.frontend.onnx_import.context import OnnxNode
from graphc.frontend.onnx_import.layer_ops import AutoPad, convolution_of
from graphc.frontend.onnx_import.registry import Converter
from graphc.ir import DType, ForeignType, Lazy, Value, f32, f64, i8, i32, product, u8
from graphc.ir.types import Ints, normalize_axis
from graphc.ops.activations import LeakyRelu, Sigmoid
from graphc.ops.elementwise import Maximum, Minimum, Where
from graphc.ops.matmul import Gemm
from graphc.ops.quantization import BYTES, Dequantize, Quantize, RoundToByte, UnpackNibbles, pack_nibbles
from graphc.ops.shapes import Concat, pad_axes
from graphc.support.errors import NoNativeFormError, require

Function = TypeVar("Function", bound=Callable[..., Any])
NIBBLES: dict[int, DType] = {onnx.TensorProto.INT4: i8, onnx.TensorProto.UINT4: u8}
RESULT_TYPES = {0: u8, onnx.TensorProto.UINT8: u8, onnx.TensorProto.INT8: i8}
# The inputs that ONNX allows to be vectors, and that onnxruntime takes only as one number.
VECTORS = {"MatMulInteger": (2,), "QLinearMatMul": (1, 2, 6, 7), "ConvInteger": (3,)}
_CONVERTERS: dict[str, Converter] = {}


def quantized_converter(n: OnnxNode) -> Converter | None:
    """Return the converter of a quantized node, or None if the node is not quantized or should stay opaque.

    A portable file keeps the node as it is, if onnxruntime can run it.
    """
    label, scope = label_of(n.proto), n.scope
    foreign = [scope.foreign[name].data_type for name in n.proto.input if name in scope.foreign]
    values = [scope.values[name] for name in n.proto.input if name in scope.values]
    has_known_types = not foreign or (n.op_type == "DequantizeLinear" and NIBBLES.keys() >= set(foreign))
    if label not in _CONVERTERS or not has_known_types or any(isinstance(x.type, ForeignType) for x in values):
        return None
    has_vectors = any(n.has(index) and n.input(index, "constant").type.size != 1 for index in VECTORS.get(label, ()))
    return _CONVERTERS[label] if has_vectors or not scope.b.for_file else None


def _converts(*labels: str, outputs: int = 1) -> Callable[[Function], Function]:
    def enter(function: Function) -> Function:
        _CONVERTERS.update(dict.fromkeys(labels, Converter(function, (), outputs, False)))
        return function

    return enter


def _supported(condition: object, what: str) -> None:
    """Raise `NoNativeFormError` unless the condition holds. `what` says what graphc's own op takes."""
    if not condition:
        raise NoNativeFormError(f"graphc's own op takes only {what}")


def _input(n: OnnxNode, index: int) -> Value:
    """Return an input that is never trained. Integers of 4 bits stay packed where their rows are whole bytes."""
    if not n.has(index) or (name := n.proto.input[index]) not in n.scope.foreign:
        return n.input(index, "constant")
    tensor = n.scope.foreign[name]
    integers = numpy_helper.to_array(tensor).astype(NIBBLES[tensor.data_type].numpy)
    if index or not integers.ndim or integers.shape[-1] % 2:
        return n.b.weight(n.b.key(name), Lazy.of(integers))
    return UnpackNibbles()(n.b.weight(n.b.key(name), Lazy.of(pack_nibbles(integers))))


def _parameters(n: OnnxNode, index: int, x: Value, axis: int) -> list[Value]:
    """Return the scale at input `index`, and the zero point after it if there is one, shaped to run along `axis` of
    `x`.
    """
    scale = _shaped(_input(n, index).astype(f32), x, axis)
    if not n.has(index + 1):
        return [scale]
    zero_point = _shaped(_input(n, index + 1), x, axis)
    shape = max(scale.shape, zero_point.shape, key=len)
    return [scale.broadcast_to(shape), zero_point.broadcast_to(shape)]


def _shaped(parameter: Value, x: Value, axis: int) -> Value:
    """Reshape a scale or a zero point to a scalar, or to the rank of `x`, where a vector runs along `axis`."""
    if parameter.type.size == 1:
        return parameter.reshape(())
    if parameter.rank == 1:
        parameter = parameter.along(normalize_axis(axis, x.rank), x.rank)
    return parameter.reshape(*(1,) * (x.rank - parameter.rank), *parameter.shape)


def _blocks(x: Value, scale: Value, axis: int, block_size: int) -> dict[str, int]:
    """Return the attributes that make `Quantize` or `Dequantize` work by blocks, or {} if the node has no blocks."""
    return {"axis": normalize_axis(axis, x.rank), "block": block_size} if block_size and scale.rank else {}


def _floats(n: OnnxNode, index: int, axis: int = 1) -> Value:
    """Dequantize input `index` with the scale and the zero point that follow it.

    A scale that is a vector runs along `axis`.
    """
    q = _input(n, index)
    _supported(q.dtype in BYTES, "8-bit integers")
    return Dequantize()(q, *_parameters(n, index + 1, q, axis))


def _integers(n: OnnxNode, y: Value, index: int, axis: int = 1, dtype: DType | None = None) -> Value:
    """Quantize the result `y` with the scale at input `index` and the zero point after it.

    A scale that is a vector runs along `axis`. The integers have the zero point's type, or without one `dtype`, by
    default the type of input 0.
    """
    parameters = _parameters(n, index, y, axis)
    dtype = parameters[1].dtype if parameters[1:] else dtype or _input(n, 0).dtype
    _supported(dtype in BYTES, "8-bit integers")
    return Quantize(dtype)(y, *parameters)


@_converts("QuantizeLinear", "com.microsoft.QuantizeLinear")
def _quantize_linear(
    n: OnnxNode,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Value:
    x = n.input()
    _supported(x.dtype is _input(n, 1).dtype is f32 and precision in (0, onnx.TensorProto.FLOAT), "float32")
    parameters = _parameters(n, 1, x, axis)
    dtype = parameters[1].dtype if parameters[1:] else RESULT_TYPES.get(output_dtype, f32)
    _supported(dtype in BYTES, "8-bit integers")
    return Quantize(dtype, **_blocks(x, parameters[0], axis, block_size))(x, *parameters)


@_converts("DequantizeLinear", "com.microsoft.DequantizeLinear")
def _dequantize_linear(n: OnnxNode, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0) -> Value:
    _supported(not output_dtype or output_dtype in DTYPES, "the usual floats")
    q, dtype = _input(n, 0), DTYPES[output_dtype] if output_dtype else _input(n, 1).dtype
    scale, *zero_point = parameters = _parameters(n, 1, q, axis)
    if q.dtype in BYTES:
        return Dequantize(**_blocks(q, scale, axis, block_size))(q, *parameters).astype(dtype)
    _supported(q.dtype is i32 and not block_size, "8-bit integers, and 32-bit ones with no blocks")
    return ((q - zero_point[0] if zero_point else q).astype(f32) * scale).astype(dtype)


@_converts("DynamicQuantizeLinear", outputs=3)
def _dynamic_quantize_linear(n: OnnxNode) -> list[Value]:
    x = n.input()
    rows = x.reshape(1) if not x.rank else x  # threads share the rows, and then one takes what each row gave
    low, high = (rows.reduce(name, -1, False).reduce(name, None, False) for name in ("reduce_min", "reduce_max"))
    low, high = Minimum()(low, 0), Maximum()(high, 0)
    scale = Where()(high == low, 1, (high - low) / 255)
    zero_point = RoundToByte(u8)(-low / scale, 0)
    return [Quantize(u8)(x, scale, zero_point), scale, zero_point]


def _centred(n: OnnxNode, index: int, axis: int) -> tuple[Value, Value]:
    """Return an operand of an integer product minus its zero point, first as i32 and then as floats.

    The operand is input `index`. Its zero point is input `index + 2`, and runs along `axis` if it is a vector.
    """
    q = _input(n, index)
    require(q.dtype in BYTES, f"it takes 8-bit integers, not {q.type}")
    zero_point = _shaped(_input(n, index + 2), q, axis) if n.has(index + 2) else n.b.constant(0, q.dtype)
    return q.astype(i32) - zero_point.astype(i32), Dequantize()(q, n.b.full(f32[zero_point.shape], 1), zero_point)


@_converts("MatMulInteger")
def _matmul_integer(n: OnnxNode) -> Value:
    (a, a_floats), (b, b_floats) = _centred(n, 0, -2), _centred(n, 1, -1)
    sums = a @ b
    n.scope.as_floats[sums.node] = a_floats @ b_floats
    return sums


@_converts("ConvInteger", "QLinearConv")
def _convolution(
    n: OnnxNode,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    kernel = _input(n, 1 if n.op_type == "ConvInteger" else 3).shape[2:]
    require(kernel_shape in ((), kernel), "its filter is not of the kernel shape")
    conv = convolution_of(_input(n, 0), kernel, auto_pad, dilations, group, pads, strides)
    if n.op_type == "QLinearConv":
        bias = [_bias(n, 8)] if n.has(8) else []
        return _integers(n, conv(_floats(n, 0), _floats(n, 3, axis=0), *bias), 6)
    (x, x_floats), (w, w_floats) = _centred(n, 0, 1), _centred(n, 1, 0)
    sums = conv(x.astype(f64), w.astype(f64)).astype(i32)  # float64 holds every sum exactly
    n.scope.as_floats[sums.node] = conv(x_floats, w_floats)
    return sums


def _bias(n: OnnxNode, index: int) -> Value:
    """Dequantize the bias at input `index`, whose scale is the product of the two operands' scales."""
    return _input(n, index).astype(f32) * (_input(n, 1).reshape(()) * _input(n, 4).reshape(-1))


@_converts("QLinearMatMul")
def _qlinear_matmul(n: OnnxNode) -> Value:
    return _integers(n, _floats(n, 0, axis=-2) @ _floats(n, 3, axis=-1), 6, axis=-2)


@_converts("com.microsoft.QGemm")
def _qgemm(n: OnnxNode, *, alpha: float = 1.0, transA: int = 0, transB: int = 0) -> Value:
    y = Gemm(bool(transA), bool(transB))(_floats(n, 0), _floats(n, 3, axis=0 if transB else 1))
    y = (y + _bias(n, 6) if n.has(6) else y) * alpha
    return _integers(n, y, 7) if n.has(7) else y


@_converts("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def _qlinear_arithmetic(n: OnnxNode) -> Value:
    a, b = _floats(n, 0), _floats(n, 3)
    return _integers(n, a + b if n.op_type == "QLinearAdd" else a * b, 6)


@_converts("com.microsoft.QLinearSigmoid", "com.microsoft.QLinearLeakyRelu")
def _qlinear_activation(n: OnnxNode, *, alpha: float = 0.01) -> Value:
    return _integers(n, (Sigmoid() if n.op_type == "QLinearSigmoid" else LeakyRelu(alpha))(_floats(n, 0)), 3)


@_converts("com.microsoft.QLinearGlobalAveragePool")
def _qlinear_mean(n: OnnxNode, *, channels_last: int = 0) -> Value:
    x = _floats(n, 0)
    return _integers(n, x.mean(range(1, x.rank - 1) if channels_last else range(2, x.rank), keepdims=True), 3)


@_converts("com.microsoft.QLinearConcat")
def _qlinear_concat(n: OnnxNode, *, axis: int) -> Value:
    parts = [_floats(n, index) for index in range(2, len(n.proto.input), 3)]
    return _integers(n, Concat(normalize_axis(axis, parts[0].rank))(*parts), 0, dtype=_input(n, 2).dtype)


@_converts("com.microsoft.MatMulNBits")
def _matmul_of_few_bits(
    n: OnnxNode, *, K: int, N: int, block_size: int, bits: int = 4, accuracy_level: int = 0
) -> Value:
    """Convert a product with weights of 4 or 8 bits that are quantized by blocks.

    `accuracy_level` only permits a coarser first operand, so floats serve at every level.
    """
    _supported(bits in (4, 8), "4 or 8 bits")
    _supported(not n.has(4) and (not n.has(3) or _input(n, 3).dtype is u8), "integer zero points and no `g_idx`")

    def integers(index: int, count: Any) -> Value:
        rows = _input(n, index).reshape(N, -1)
        return (UnpackNibbles()(rows) if bits == 4 else rows)[:, :count]

    x, scale = n.input(), _input(n, 2).reshape(N, -1).astype(f32)
    depth = scale.shape[1] * block_size
    zero_point = integers(3, scale.shape[1]) if n.has(3) else n.b.constant(1 << bits - 1, u8)
    w = Dequantize(axis=1, block=block_size)(integers(1, depth), scale, zero_point)
    rows = pad_axes(x.astype(f32).reshape(product(x.shape[:-1]), K), {1: (0, depth - K)})  # to whole blocks
    y = Gemm(trans_b=True)(rows, w).reshape(*x.shape[:-1], N)
    return (y + n.input(5, "weight").astype(f32) if n.has(5) else y).astype(x.dtype)
