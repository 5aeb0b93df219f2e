"""Defines the portable target: standard ONNX that stock onnxruntime runs on the CPU and on CUDA.

Its plans run on the CPU.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable

import numpy as np

from graphc.ir import Graph, Kernel, Op, Shape, SizeInput, Sym, TensorType, Value, Weight, f16, f64, u64
from graphc.ir.dims import dim_names, may_equal
from graphc.ir.target import Emitted, Kernels, Target
from graphc.ops.activations import Clip, Gelu, LogSoftmax, Relu, Sigmoid, Softmax, Tanh
from graphc.ops.convolution import Conv
from graphc.ops.elementwise import Add, Div, Erf, Mul, Sqrt, Sub
from graphc.ops.matmul import Gemm, MatMul
from graphc.ops.normalization import LayerNorm, moments
from graphc.ops.pooling import MaxPool
from graphc.ops.quantization import BLOCK_OPSET, Quantize, Scaling, UnpackNibbles
from graphc.ops.shapes import Reshape
from graphc.targets.onnxruntime import cpu_provider, cuda_provider, every_provider
from graphc.targets.onnxruntime.cpu_doubles import with_doubles

NEWEST_QUANTIZING_OPSET = 27  # for which onnxruntime 1.32 has those nodes

PORTABLE = Target(
    name="portable",
    alignment=256,
    costs=cpu_provider.COSTS,
    passes=(
        "unsigned-weights",
        "widen",
        "expand",
        "lower-scans",
        "form-islands",
        "split-long-sums",
        "exact-integers",
        "simplify",
        "cse",
        "fold-constants",
        "simplify",
        "cse",
        "bound-indices",
        "check-divisors",
        "gate-writes",
        "return-checks",
        "fold-constants",
        "cse",
    ),
    lowerings=with_doubles(cuda_provider.LOWERINGS),
    kernels=every_provider.STANDARD_KERNELS,
    scratch=cpu_provider.SCRATCH,
    dtypes=every_provider.DTYPES,
    packed=cpu_provider.PACKED,
)


def _layer_norm(op: LayerNorm, x: Value, scale: Value, shift: Value) -> Value:
    """Expand a layer norm, for opsets that lack the node, into the pattern that onnxruntime fuses again."""
    _, centred, variance = moments(x, tuple(range(x.rank - scale.rank, x.rank)))
    return centred / Sqrt()(variance + op.eps) * scale + shift


def _gelu(op: Gelu, x: Value) -> Value:
    """Expand a GELU into the pattern that onnxruntime fuses again. Float64 takes the op's own expansion."""
    if x.dtype is f64:
        return op.expand(x)
    if op.approximate == "tanh":
        return (x * 0.5) * (Tanh()((x + x**3 * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * (Erf()(x / math.sqrt(2)) + 1) * 0.5


def _reshape(opset: int, op: Reshape, x: TensorType) -> Kernel:
    """Return the ONNX node for a reshape, and prefer the forms that need no size to be computed at run time."""
    if not dim_names(op.shape):
        return op.kernel(x)
    for op_type, short, long in ("Unsqueeze", x.shape, op.shape), ("Squeeze", op.shape, x.shape):
        if axes := _added_axes(short, long):
            return Kernel(op_type, inputs=[0, np.array(axes, np.int64)])
    may_be_empty = any(may_equal(dim, 0) for dim in op.shape)
    pairs = itertools.zip_longest(op.shape, x.shape[: len(op.shape)])
    shape = tuple(0 if isinstance(new, Sym) and new == old else new for new, old in pairs)  # 0 keeps the operand's size
    if sum(isinstance(dim, Sym) for dim in shape) <= 1 and 0 not in op.shape and not may_be_empty:
        return Kernel("Reshape", inputs=[0, SizeInput(shape, may_infer=True)])
    if opset < 14 and 0 not in op.shape:  # as in any file of such an opset, a size that is 0 at run time is an error
        return Kernel("Reshape", inputs=[0, SizeInput(shape)])
    return op.kernel(x)


def _added_axes(short: Shape, long: Shape) -> list[int]:
    """Return the axes of size 1 whose insertion turns `short` into `long`, or an empty list if there are none such."""
    rest, axes = list(short), []
    for axis, dim in enumerate(long):
        if rest[:1] == [dim]:
            rest.pop(0)
        elif dim == 1:
            axes.append(axis)
        else:
            return []
    return [] if rest else axes


def _gemm(op: Gemm, *types: TensorType) -> Kernel:
    """Write a Gemm with no bias and no transposes as MatMul, for which onnxruntime has more fusions."""
    return Kernel("MatMul") if len(types) == 2 and op == Gemm() else op.kernel(*types)


def _softmax(op: Softmax | LogSoftmax, x: TensorType) -> Kernel:
    """Return the ONNX node for a softmax, with the last axis written as -1, which means the same at every opset."""
    return dataclasses.replace(op.kernel(x), attributes={"axis": -1 if op.axis == x.rank - 1 else op.axis})


def quantized_opset(graph: Graph) -> int:
    """Return the lowest opset with standard nodes for the graph's quantized tensors, or 0 if the graph needs none."""
    forms = (node.op.standard_form(*node.input_types) for node in graph.nodes if isinstance(node.op, Scaling))
    return max((form.since for form in forms if form), default=0) if not graph.has(UnpackNibbles) else BLOCK_OPSET


def _scaling_without_a_node(opset: int, op: Scaling, *operands: Value) -> Value | None:
    """Expand a quantize or dequantize for which the opset has no node. Return None, to keep the op, if it has one."""
    form = op.standard_form(*(x.type for x in operands))
    return None if form and form.since <= opset <= NEWEST_QUANTIZING_OPSET else op.expand(*operands)


def _scaling(op: Scaling, *types: TensorType) -> Kernel:
    form = op.standard_form(*types)
    assert form
    op_type = "QuantizeLinear" if isinstance(op, Quantize) else "DequantizeLinear"
    return Kernel(op_type, form.attributes, declared={1: form.shape, 2: form.shape})


def _nibbles_without_a_type(opset: int, op: UnpackNibbles, packed: Value) -> Value | None:
    """Expand the unpacking of 4-bit integers, or return None if the file can store them in ONNX's own 4-bit type.

    That takes a packed weight and an opset that has the type.
    """
    return None if isinstance(packed.node.op, Weight) and opset >= BLOCK_OPSET else op.expand(packed)


@functools.cache
def portable_file(opset: int) -> Target:
    """Return the target for exporting a portable file at this opset.

    It has no passes that check indices, since a file cannot check them as a plan does. It may keep float16, which a GPU
    computes faster and for which onnxruntime adds casts by itself on the CPU.
    """
    lowerings: dict[type[Op], Callable[..., Emitted]] = {
        **PORTABLE.lowerings,
        Gelu: _gelu,
        Scaling: functools.partial(_scaling_without_a_node, opset),
        UnpackNibbles: functools.partial(_nibbles_without_a_type, opset),
    }
    if opset < 17:
        lowerings[LayerNorm] = _layer_norm
    kernels: Kernels = {
        Reshape: functools.partial(_reshape, opset),
        Gemm: _gemm,
        Scaling: _scaling,
        UnpackNibbles: lambda op, packed: Kernel("Cast", {"to": packed.dtype}),
        Softmax: _softmax,
        LogSoftmax: _softmax,
    }
    return dataclasses.replace(
        PORTABLE,
        passes=(
            "refuse-negative-labels",
            "widen",
            "expand",
            "lower-scans",
            "split-long-sums",
            "exact-integers",
            "simplify",
            "cse",
            "fold-constants",
            "simplify",
            "cse",
        ),
        lowerings=lowerings,
        kernels={**PORTABLE.kernels, **kernels},
        dtypes={
            **every_provider.DTYPES,
            **dict.fromkeys([Relu, Sigmoid, Tanh, Clip, MaxPool, MatMul, Gemm, Conv], every_provider.USUAL | {f16}),
            **dict.fromkeys([Add, Sub, Mul, Div], every_provider.USUAL | {f16, u64}),
        },
        accumulates_wide=(MatMul, Gemm, Conv),
    )
