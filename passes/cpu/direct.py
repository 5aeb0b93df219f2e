"""A convolution and its gradients on the blocked kernels, and the weight gradient as one matrix product."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import numpy as np

from graphc.ir import Value, ceil_div, f32, static
from graphc.ops.convolution import ConvWeightGrad
from graphc.ops.indexing import Gather
from graphc.ops.matmul import Gemm
from graphc.ops.shapes import Concat, pad_axes, permute_rows
from graphc.passes.cpu.geometry import Axis, Problem
from graphc.passes.cpu.layout import blocked, padded
from graphc.targets.cpu.blocked import BlockedConv, FromBlocked, ToChannelsLast, as_blocked
from graphc.targets.cpu.blocked_gradients import BlockedWeightGrad, subsample
from graphc.targets.cpu.unfolding import Unfold

Phase = dict[int, int]


def is_possible(p: Problem, block: int) -> bool:
    if p.depthwise:
        return True
    if isinstance(p.op, ConvWeightGrad):
        return p.op.groups == 1 and (p.channels == 1 or p.op.dilations[1] == 1)
    return p.op.groups == 1 or p.channels // p.op.groups % block == p.filters // p.op.groups % block == 0


def _whole_blocks(w: Value, axis: int, block: int) -> Value:
    """Fill the last block with copies of the last filter: one of zeros would turn an infinite input into NaN."""
    count = int(w.shape[axis])
    if count % block == 0:
        return w
    return Gather(axis)(w, w.emitter.constant(np.minimum(np.arange(count + -count % block), count - 1)))


def _into_lanes(x: Value, outer: int, size: int, block: int) -> Value:
    """`[outer, size, rest]` as `[outer, size/b, rest, b]`. It is several times as fast as a transpose."""
    rows = x.reshape(outer, size, 1, -1)
    return rows if rows.shape[3] == 1 and size % block == 0 else blocked(rows, block)


def _filter(w: Value, block: int) -> Value:
    w = _whole_blocks(w, 0, block)
    out, inner, kh, kw = static(w.shape)
    if inner < block:
        return _into_lanes(w, 1, out, block).reshape(-1, inner, kh, kw, block)
    return _into_lanes(_into_lanes(w, out, inner, block), 1, out, block).reshape(out // block, -1, kh, kw, block, block)


def _transposed_filter(w: Value, groups: int, taps: list[list[int]], block: int) -> Value:
    """The blocked filter from `w`'s outputs to its inputs, of these taps."""
    filters, inner, kh, kw = static(w.shape)
    if groups > 1 or filters < block:
        swapped = w.reshape(groups, -1, inner, kh * kw)
        swapped = swapped.reshape(groups * inner, -1, kh * kw) if inner == 1 else swapped.swap_axes(1, 2)
        return _filter(Gather(2)(swapped.reshape(groups * inner, -1, kh * kw), w.emitter.constant(taps)), block)
    w = _whole_blocks(w, 1, block)
    rows, columns = ceil_div(filters, block), int(w.shape[1]) // block
    squares = _into_lanes(_into_lanes(w, 1, filters, block), rows, columns * block, block)
    order = np.arange(rows * columns * kh * kw).reshape(rows, columns, -1).swapaxes(0, 1)[:, :, taps]
    return Gather(0)(squares.reshape(-1, block, block), w.emitter.constant(order.astype(np.int32)))


def _bias(x: Value, bias: Value | None, channels: int, block: int) -> Value:
    return x.emitter.full(f32[channels + -channels % block], 0) if bias is None else padded(bias, block, 0)


def _groups(p: Problem, block: int) -> int:
    return p.channels + -p.channels % block if p.depthwise else p.op.groups


def convolve(p: Problem, block: int, x: Value, w: Value, bias: Value | None = None) -> Value:
    image, strides = x if p.channels < block and not p.depthwise else blocked(x, block), p.op.strides
    if p.taps == 1 and image.type.layout == "blocked" and not any(p.op.pads):  # the kernel is faster on one long row
        image, strides = subsample(image, strides), (1, 1)
    conv = BlockedConv(strides, p.op.pads, p.op.dilations, _groups(p, block))
    return conv(image, _filter(w, block), _bias(x, bias, p.filters, block))


def interleave(axes: tuple[Axis, Axis], phase: Callable[[Phase, Phase], Value]) -> Value:
    """A blocked image in which each remainder of the row and the column by the strides has a form of its own."""

    def join(axis: int, parts: list[Value]) -> Value:
        shape = parts[0].type.with_dim(axis, parts[0].shape[axis] * len(parts)).shape
        return as_blocked(Concat(axis + 1)(*parts).reshape(shape)) if len(parts) > 1 else parts[0]

    image = join(2, [join(3, [phase(rows, columns) for columns in axes[1].phases()]) for rows in axes[0].phases()])
    return as_blocked(image).slice(2, 0, axes[0].size).slice(3, 0, axes[1].size)


def transpose(p: Problem, block: int, dy: Value, w: Value, bias: Value | None = None) -> Value:
    """One convolution of stride 1 for each phase, so that no product is with an inserted zero."""
    image = dy if p.filters < block and not p.depthwise else blocked(dy, block)
    shift = _bias(dy, bias, p.channels, block)

    def phase(*taps: Phase) -> Value:
        if not all(taps):
            shape = (p.batch, int(shift.shape[0]) // block, *(axis.phase_size for axis in p.axes), block)
            return (shift.reshape(-1, 1, 1, block) if bias is not None else dy.emitter.constant(0.0)).broadcast_to(
                shape
            )
        pads = [(-min(t), axis.phase_size + max(t) - axis.positions) for t, axis in zip(taps, p.axes, strict=True)]
        crop = {2 + i: (min(before, 0), min(after, 0)) for i, (before, after) in enumerate(pads)}
        if any(-sum(cut) >= axis.positions for cut, axis in zip(crop.values(), p.axes, strict=True)):
            return phase({}, {})  # its taps meet only padding
        dilations = tuple(next((b - a for a, b in itertools.pairwise(t)), 1) for t in taps)
        conv = BlockedConv(
            (1, 1), tuple(max(pad[end], 0) for end in (0, 1) for pad in pads), dilations, _groups(p, block)
        )
        chosen = [[i * p.axes[1].kernel + j for j in taps[1].values()] for i in taps[0].values()]
        return conv(pad_axes(image, crop), _transposed_filter(w, p.op.groups, chosen, block), shift)

    return interleave(p.axes, phase)


def weight_gradient(p: Problem, block: int, x: Value, dy: Value) -> Value:
    """The result is plain."""
    assert isinstance(p.op, ConvWeightGrad)
    image = x if p.channels < block and not p.depthwise else blocked(x, block)
    dw = BlockedWeightGrad(p.op.strides, p.op.pads, p.op.dilations, p.op.kernel_shape, p.depthwise)(
        image, blocked(dy, block)
    )
    inner, out, kh, kw, lanes, _ = static(dw.shape)
    dw = FromBlocked(p.filters)(as_blocked(permute_rows(dw, 1, 0).reshape(1, out, 1, -1, block)))
    channels = p.channels // p.op.groups
    if image.type.layout == "plain" and p.taps > 1 and lanes > 1:
        dw = dw.reshape(p.filters, p.taps, lanes).swap_axes(1, 2)
    elif lanes == block and (p.taps > 1 or channels % block):
        dw = FromBlocked(channels)(as_blocked(dw.reshape(p.filters, inner, 1, p.taps, lanes)))
    return dw.reshape(p.filters, channels, kh, kw)


def weight_gradient_by_gemm(p: Problem, block: int, x: Value, dy: Value) -> Value:
    """The result is plain."""
    assert isinstance(p.op, ConvWeightGrad)
    image, rows = (ToChannelsLast()(blocked(v, block)) for v in (x, dy))
    starts = tuple(-pad for pad in static(p.op.before))
    windows = Unfold(starts, p.op.strides, static(dy.shape[2:]), p.op.kernel_shape, p.op.dilations)(image)
    dw = Gemm(trans_a=True)(rows.reshape(p.positions, -1), windows).slice(0, 0, p.filters)
    dw = dw.reshape(p.filters, p.taps, -1).slice(2, 0, p.channels)
    return (dw.swap_axes(1, 2) if p.taps > 1 else dw).reshape(p.filters, p.channels, *p.op.kernel_shape)
