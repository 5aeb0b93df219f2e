"""What holds for onnxruntime's kernels on any device."""

import dataclasses

import numpy as np

from graphc.ir import (
    Assign,
    DType,
    Kernel,
    Leaf,
    Op,
    Result,
    TensorType,
    Value,
    bf16,
    boolean,
    f16,
    f32,
    f64,
    i32,
    i64,
    u64,
)
from graphc.ir.structure import Identity
from graphc.ir.target import DTypes, Kernels, Lowerings, Scratch
from graphc.ops.activations import Gelu, IsPositive, LogSoftmax, Sigmoid, Softmax
from graphc.ops.elementwise import Abs, Add, Cast, Div, Exp, Fmod, Mod, Mul, Predicate, Sign, Sub, Where
from graphc.ops.indexing import Gather, GatherElements, Scatter
from graphc.ops.indexing_nd import GatherND
from graphc.ops.matmul import TransposedMatMul
from graphc.ops.opaque import Opaque
from graphc.ops.pause import Pause
from graphc.ops.pooling import AvgPool, MaxPoolIndices
from graphc.ops.quantization import RoundToByte, Scaling, UnpackNibbles
from graphc.ops.reductions import Reduction
from graphc.ops.resizing import Resize, ResizeAxis
from graphc.ops.shapes import Broadcast, Concat, Pad, Reshape, Slice, Transpose
from graphc.ops.update_slice import UpdateSlice

STEEP = float(np.finfo(np.float32).max)


USUAL = frozenset([f32, f64, i32, i64, boolean])
DTYPES: DTypes = {
    Op: USUAL,
    **dict.fromkeys([Abs, Sign, Add, Sub, Mul, Div, Mod, Fmod, Predicate], USUAL | {u64}),
    **dict.fromkeys([Leaf, Assign, Result, Identity, Cast, Opaque, Pause], frozenset(DType)),
    **dict.fromkeys(
        [Reshape, Transpose, Slice, Concat, Gather, GatherElements, GatherND, ResizeAxis], frozenset(DType)
    ),
    **dict.fromkeys([Scaling, RoundToByte, UnpackNibbles], frozenset(DType)),
    **dict.fromkeys([UpdateSlice, Scatter], USUAL | {f16, bf16}),
    Broadcast: frozenset(DType) - {bf16},
}


def _fmod(op: Fmod, a: Value, b: Value) -> Value | None:
    """The kernel takes integers through doubles, which loses the low bits of large numbers."""
    return None if a.dtype.is_float else a - Div()(a, b) * b


def _where(op: Where, condition: Value, a: Value, b: Value) -> Value | None:
    """There is no kernel for bools."""
    return (condition & a) | (~condition & b) if a.dtype is boolean else None


def _reduction(op: Reduction, x: Value) -> Value | None:
    """The kernels disagree on the result over no elements."""
    return x.emitter.full(op.infer(x.type), op.identity(x.dtype)) if x.type.size == 0 else None


def pad_of_nothing(op: Pad, x: Value) -> Value | None:
    return x.emitter.full(op.infer(x.type), op.value) if x.type.size == 0 else None


def _avg_pool(op: AvgPool, x: Value) -> Value | None:
    """Releases have had wrong results for uneven padding."""
    return op.after_a_pad(x) if op.before != op.after and max(op.dilations) == 1 else None


def _resize(op: Resize, x: Value) -> Value | None:
    """The kernels resize images, and not all of them a single axis."""
    if x.rank != 3:
        return None
    image = dataclasses.replace(op, sizes=(1, *op.sizes), scales=(1.0, *op.scales) if op.scales else ())
    return image(x[:, :, None]).reshape(op.infer(x.type).shape)


def exact_sigmoid(op: Sigmoid, x: Value) -> Value:
    """The kernels are right to 1e-7 in absolute terms, and so give 0 below -16."""
    return 1 / (Exp()(-x) + 1)


def _is_positive(op: IsPositive, x: Value) -> Value | None:
    """The ramp below is steep enough for f32 alone."""
    return None if x.dtype is f32 else op.expand(x)


LOWERINGS: Lowerings = {
    IsPositive: _is_positive,
    Fmod: _fmod,
    Where: _where,
    Reduction: _reduction,
    Pad: pad_of_nothing,
    AvgPool: _avg_pool,
    Resize: _resize,
}


def _ramp(op: IsPositive, x: TensorType) -> Kernel:
    """One kernel in place of two. It gives less than 1 for the subnormal numbers under 3e-39."""
    return Kernel("HardSigmoid", {"alpha": STEEP, "beta": 0.0})


def _gelu(op: Gelu, x: TensorType) -> Kernel:
    return Kernel("FastGelu" if op.approximate == "tanh" else "Gelu", domain="com.microsoft")


def _transposed_matmul(op: TransposedMatMul, a: TensorType, b: TensorType) -> Kernel:
    return Kernel("FusedMatMul", {"transA": int(op.trans_a), "transB": int(op.trans_b)}, domain="com.microsoft")


STANDARD_KERNELS: Kernels = {IsPositive: _ramp}
CONTRIBUTED_KERNELS: Kernels = {Gelu: _gelu, TransposedMatMul: _transposed_matmul}  # no other runtime has these


def _softmax_scratch(op: Softmax | LogSoftmax, result: TensorType, x: TensorType) -> int:
    """The kernel transposes the axis to the end and back."""
    return 0 if op.axis == x.rank - 1 else 2 * x.nbytes


def _unread_maxima(op: MaxPoolIndices, result: TensorType, x: TensorType) -> int:
    return x.with_shape(result.shape).nbytes


SCRATCH: Scratch = {Softmax: _softmax_scratch, LogSoftmax: _softmax_scratch, MaxPoolIndices: _unread_maxima}
