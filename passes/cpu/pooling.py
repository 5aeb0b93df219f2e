"""The gradient of max pooling on blocked images, from masks: the kernels that find and scatter indices are slow."""

from __future__ import annotations

import functools
import itertools
import operator

import numpy as np

from graphc.ir import Value, static
from graphc.ir.types import Ints
from graphc.ops.activations import Clip, HardSigmoid
from graphc.ops.pooling import MaxPoolGrad
from graphc.ops.shapes import pad_axes
from graphc.passes.cpu.direct import Phase, interleave
from graphc.passes.cpu.geometry import axes_of
from graphc.targets.cpu.blocked import BlockedConv, BlockedPool
from graphc.targets.onnxruntime.every_provider import STEEP

MOST_TAPS = 9  # the work grows with the window, and that of scattering does not


def _pick(x: Value, starts: Ints, strides: Ints, counts: Ints, weight: float = 1) -> tuple[BlockedConv, list[Value]]:
    """A depthwise convolution, with its operands, that gives `weight * x[starts + i * strides]` and 0 outside `x`."""
    _, blocks, *sizes, block = static(x.shape)
    before = [max(-start, 0) for start in starts]
    taps = [max(start, 0) for start in starts]
    # Taps of zero lengthen the window until just `counts` of them fit.
    spare = [
        size + pad - (count - 1) * stride
        for size, pad, count, stride in zip(sizes, before, counts, strides, strict=True)
    ]
    kernel = [max(tap + 1, room - stride + 1) for tap, room, stride in zip(taps, spare, strides, strict=True)]
    after = [max(length - room, 0) for length, room in zip(kernel, spare, strict=True)]
    w = np.zeros((blocks, 1, *kernel, block))
    w[:, :, taps[0], taps[1]] = weight
    conv = BlockedConv(strides, (*before, *after), (1, 1), blocks * block)
    return conv, [x, x.emitter.constant(w), x.emitter.constant(np.zeros(blocks * block))]


def max_pool_gradient(op: MaxPoolGrad, x: Value, dy: Value) -> Value:
    """Each tap in turn takes what is left of `dy` where it equals the maximum, so that the first one wins a tie."""
    axes, counts = axes_of(op, static(x.shape), static(dy.shape), op.kernel_shape), static(dy.shape[2:4])
    finite = Clip(-STEEP, STEEP)(x)  # an infinity would give NaN with a zero tap, or less itself
    y = BlockedPool(op.strides, op.pads, op.dilations, op.kernel_shape)(finite)
    pads = {2 + i: (op.before[i], op.after[i]) for i in (0, 1)}
    image = pad_axes(finite, pads, -STEEP)
    *taps, last = itertools.product(*map(range, op.kernel_shape))
    shares: dict[Ints, Value] = {}
    for tap in taps:
        conv, operands = _pick(image, tap, op.strides, counts, -1)
        loses = conv.then(HardSigmoid(STEEP, 0.0))(*operands, y)
        left = loses * dy
        shares[tap], dy = dy - left, left
    shares[last] = dy
    sizes = tuple(axis.phase_size for axis in axes)

    def moved(share: Value, offsets: Ints) -> Value:
        if offsets == (0, 0) and counts == sizes:
            return share
        conv, operands = _pick(share, offsets, (1, 1), sizes)
        return conv(*operands)

    def phase(rows: Phase, columns: Phase) -> Value:
        parts = [moved(shares[rows[i], columns[j]], (i, j)) for i in rows for j in columns]
        zeros = x.emitter.full(x.type.with_shape((*x.shape[:2], *sizes, x.shape[4])), 0)
        return functools.reduce(operator.add, parts) if parts else zeros

    return interleave(axes, phase)
