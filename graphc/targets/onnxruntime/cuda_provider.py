"""Rewrites the forms of ops that onnxruntime's CUDA kernels lack. A lowering that returns None keeps its op."""

import numpy as np

from graphc.ir import Constant, Value, f32
from graphc.ir.target import Lowerings
from graphc.ops.convolution import ConvTranspose
from graphc.ops.elementwise import Div, Mod, Sign, Where
from graphc.ops.matmul import MatMul
from graphc.ops.normalization import BatchNorm
from graphc.ops.reductions import ArgMax, ReduceMax
from graphc.ops.shapes import Concat, Pad
from graphc.targets.onnxruntime import every_provider

CUDNN_LEAST_EPS = float(np.float32(1e-5))  # as a file holds it; onnxruntime rounds that up for cuDNN
CUDNN_MOST_AXES = 5


def _pad(op: Pad, x: Value) -> Value | None:
    """Pad integers by concatenating constants, since CUDA has no Pad kernel for them."""
    if x.dtype.is_float or x.type.size == 0:
        return every_provider.pad_of_nothing(op, x)
    for axis, counts in enumerate(zip(op.before, op.after, strict=True)):
        if any(counts):
            before, after = ([x.emitter.full(x.type.with_dim(axis, n), op.value)] if n else [] for n in counts)
            x = x.emitter.emit(Concat(axis), *before, x, *after)
    return x


def _argmax(op: ArgMax, x: Value) -> Value | None:
    """Take the argmax of integers on a float mask of their maxima.

    CUDA has no kernel for integers, and large ones do not fit a float.
    """
    return None if x.dtype.is_float else op((x == ReduceMax((op.axis,), keepdims=True)(x)).astype(f32))


def _matmul(op: MatMul, a: Value, b: Value) -> Value | None:
    """Multiply integer matrices as a broadcast product and a sum, since CUDA has no kernel for them."""
    return None if a.dtype.is_float else (a[..., None] * b[..., None, :, :]).sum(-2)


def _batch_norm(op: BatchNorm, x: Value, *vectors: Value) -> Value | None:
    """Expand a batch norm that has more axes, or a smaller epsilon, than cuDNN takes."""
    if x.rank <= CUDNN_MOST_AXES and op.eps >= CUDNN_LEAST_EPS:
        return None
    factor, offset = op.affine(*vectors)
    return x * factor.along(1, x.rank) + offset.along(1, x.rank)


def _conv_transpose(op: ConvTranspose, x: Value, *parameters: Value) -> Value | None:
    """Rewrite a transposed convolution with uneven padding, since cuDNN pads both ends of an axis alike."""
    return None if op.before == op.after else op.with_even_pads(x, *parameters)


def _mod(op: Mod, a: Value, b: Value) -> Value | None:
    """Compute the remainder by integers that are no constants from a division. Other forms take the op's expansion.

    The stock kernel looks for a zero among such divisors and waits for the answer, which no CUDA graph can hold.
    """
    if a.dtype.is_float or isinstance(b.node.op, Constant):
        return op.expand(a, b)
    rest = a - Div()(a, b) * b
    return rest if a.dtype.numpy.kind == "u" else Where()(rest * Sign()(b) < 0, rest + b, rest)


LOWERINGS: Lowerings = {
    **every_provider.LOWERINGS,
    Mod: _mod,
    Pad: _pad,
    ArgMax: _argmax,
    MatMul: _matmul,
    BatchNorm: _batch_norm,
    ConvTranspose: _conv_transpose,
}
