"""What holds for onnxruntime's kernels on any device."""

import dataclasses

import numpy as np

from graphc.ir import Kernel, TensorType, Value, boolean, f32
from graphc.ir.target import Kernels, Lowerings, Scratch
from graphc.ops.activations import Gelu, IsPositive, LogSoftmax, Softmax
from graphc.ops.elementwise import Div, Fmod, Where
from graphc.ops.matmul import TransposedMatMul
from graphc.ops.pooling import AvgPool, MaxPoolIndices
from graphc.ops.reductions import Reduction
from graphc.ops.resizing import Resize
from graphc.ops.shapes import Pad

STEEP = float(np.finfo(np.float32).max)


def _fmod(op: Fmod, a: Value, b: Value) -> Value | None:
    """The kernel takes integers through doubles, which loses the low bits of large numbers."""
    return None if a.dtype is f32 else a - Div()(a, b) * b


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


LOWERINGS: Lowerings = {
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
