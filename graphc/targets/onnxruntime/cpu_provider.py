"""Describes onnxruntime's CPU kernels: their costs, the constants that they repack, and their scratch."""

import math
from collections.abc import Container

from graphc.ir import Op, TensorType, i64, static
from graphc.ir.target import KernelCosts, Scratch
from graphc.ir.types import broadcast_shapes
from graphc.ops.cells import GRU, LSTM, RNN
from graphc.ops.convolution import Conv, ConvTranspose
from graphc.ops.elementwise import Where
from graphc.ops.indexing import ScatterAdd
from graphc.ops.matmul import Gemm, MatMul
from graphc.ops.opaque import Opaque
from graphc.ops.recurrent import Recurrent
from graphc.targets.onnxruntime import every_provider

COSTS = KernelCosts(start_nanoseconds=1000, bytes_per_nanosecond=80, products_per_nanosecond=85)  # on two AVX2 cores
PACKED: dict[type[Op], Container[int]] = {MatMul: [1], Gemm: [1], Recurrent: [1, 2], Opaque: range(64)}
UNFOLDED_BYTES = 2 * (64 << 10)  # a convolution's two threads each unfold this much of an image at a time


def _conv(op: Conv, result: TensorType, x: TensorType, w: TensorType, *bias: TensorType) -> int:
    """Return the scratch bytes in which a convolution unfolds its image. A plain 1x1 convolution needs none."""
    if math.prod(static(w.shape[2:])) == 1 and set(op.strides) == {1} and not any(op.pads):
        return 0
    positions = math.prod(static(result.shape[2:]))
    unfolds_whole_image = positions < int(w.shape[0]) // op.groups
    return positions * w.with_dim(0, 1).nbytes if unfolds_whole_image else UNFOLDED_BYTES


def _conv_transpose(op: ConvTranspose, result: TensorType, x: TensorType, w: TensorType, *bias: TensorType) -> int:
    """Return the scratch bytes of a transposed convolution, which unfolds one group of one image at a time."""
    return x.with_shape(w.shape[1:] + x.shape[2:]).nbytes


def _where(op: Where, result: TensorType, condition: TensorType, *choices: TensorType) -> int:
    """Return the scratch bytes of a `Where`, which holds a masked copy of each of its two choices."""
    return sum(x.with_shape(broadcast_shapes(op.verb, condition, x)).nbytes for x in choices)


def _scatter_add(op: ScatterAdd, result: TensorType, x: TensorType, indices: TensorType, updates: TensorType) -> int:
    """Return the scratch bytes of a scatter, which makes its own copy of the indices."""
    return i64[indices.shape].nbytes


def _recurrent(op: Recurrent, result: TensorType, x: TensorType, *rest: TensorType) -> int:
    """Return the scratch bytes of an LSTM or a GRU.

    They hold the gates of all steps, a few states, and for a reverse direction reversed copies of its input and output.
    """
    reversed_copies = x.nbytes + result.nbytes // len(op.reversals) if any(op.reversals) else 0
    return op.gates * result.nbytes + 4 * result.with_dim(0, 1).nbytes + reversed_copies


_OWN_SCRATCH: Scratch = {
    LSTM: _recurrent,
    GRU: _recurrent,
    RNN: lambda op, result, *operands: result.nbytes // len(op.reversals),
    Conv: _conv,
    ConvTranspose: _conv_transpose,
    Where: _where,
    ScatterAdd: _scatter_add,
}
SCRATCH: Scratch = {**every_provider.SCRATCH, **_OWN_SCRATCH}
