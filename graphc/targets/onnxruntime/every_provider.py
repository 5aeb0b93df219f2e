"""Describes onnxruntime's kernels on any device: their element types, their gaps and their scratch.

A lowering here rewrites a form that a kernel lacks or gets wrong, and returns None to keep the op.
"""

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
    """Compute the `fmod` of integers from a division.

    The stock kernel takes integers through doubles, which loses the low bits of large numbers.
    """
    return None if a.dtype.is_float else a - Div()(a, b) * b


def _where(op: Where, condition: Value, a: Value, b: Value) -> Value | None:
    """Select between bools with logical ops, since onnxruntime has no Where kernel for them."""
    return (condition & a) | (~condition & b) if a.dtype is boolean else None


def _reduction(op: Reduction, x: Value) -> Value | None:
    """Replace a reduction of an empty tensor by its identity, since the kernels disagree on that result."""
    return x.emitter.full(op.infer(x.type), op.identity(x.dtype)) if x.type.size == 0 else None


def pad_of_nothing(op: Pad, x: Value) -> Value | None:
    """Replace the padding of an empty tensor by a tensor full of the pad value. Return None for any other tensor."""
    return x.emitter.full(op.infer(x.type), op.value) if x.type.size == 0 else None


def _avg_pool(op: AvgPool, x: Value) -> Value | None:
    """Move an average pool's uneven padding into a Pad, since releases of onnxruntime have got that case wrong."""
    return op.after_a_pad(x) if op.before != op.after and max(op.dilations) == 1 else None


def _resize(op: Resize, x: Value) -> Value | None:
    """Resize a signal as an image of one row, since not all of the kernels take a single axis."""
    if x.rank != 3:
        return None
    image = dataclasses.replace(op, sizes=(1, *op.sizes), scales=(1.0, *op.scales) if op.scales else ())
    return image(x[:, :, None]).reshape(op.infer(x.type).shape)


def exact_sigmoid(op: Sigmoid, x: Value) -> Value:
    """Compute a sigmoid from `exp`. The stock kernels are right only to an absolute 1e-7, and give 0 below -16."""
    return 1 / (Exp()(-x) + 1)


def _is_positive(op: IsPositive, x: Value) -> Value | None:
    """Expand `is_positive` for any type but float32, the only one for which `_ramp` is steep enough."""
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
    """Return a steep HardSigmoid that computes `is_positive` in one kernel instead of two.

    Its operand is float32, since other types are expanded earlier. It gives the float 1 for a positive number and else
    0, but less than 1 for the subnormal numbers under 3e-39.
    """
    return Kernel("HardSigmoid", {"alpha": STEEP, "beta": 0.0})


def _gelu(op: Gelu, x: TensorType) -> Kernel:
    return Kernel("FastGelu" if op.approximate == "tanh" else "Gelu", domain="com.microsoft")


def _transposed_matmul(op: TransposedMatMul, a: TensorType, b: TensorType) -> Kernel:
    return Kernel("FusedMatMul", {"transA": int(op.trans_a), "transB": int(op.trans_b)}, domain="com.microsoft")


STANDARD_KERNELS: Kernels = {IsPositive: _ramp}
CONTRIBUTED_KERNELS: Kernels = {Gelu: _gelu, TransposedMatMul: _transposed_matmul}  # no other runtime has these


def _softmax_scratch(op: Softmax | LogSoftmax, result: TensorType, x: TensorType) -> int:
    """Return the scratch bytes of a softmax, whose kernel transposes its axis to the end and back, unless it is
    the last.
    """
    return 0 if op.axis == x.rank - 1 else 2 * x.nbytes


def _unread_maxima(op: MaxPoolIndices, result: TensorType, x: TensorType) -> int:
    """Return the scratch bytes for the maxima that MaxPool computes beside its indices, and that nothing reads."""
    return x.with_shape(result.shape).nbytes


SCRATCH: Scratch = {Softmax: _softmax_scratch, LogSoftmax: _softmax_scratch, MaxPoolIndices: _unread_maxima}
