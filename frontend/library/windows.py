"""Reads the stride, padding and dilation arguments of convolutions and pools, and defines the pooling functions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from graphc.frontend.library.registry import function
from graphc.ir import Dim, Shape, Sym, Value, ceil_div
from graphc.ir.dims import at_most, maximum, minimum
from graphc.ir.types import Ints
from graphc.ops.pooling import AvgPool, MaxPool
from graphc.ops.shapes import pad_axes
from graphc.ops.windows import spans
from graphc.support.errors import require

PerAxis = int | Sequence[int]
Padding = PerAxis | Literal["same", "same_lower", "valid"]


class Window(NamedTuple):
    strides: Ints
    pads: Shape
    dilations: Ints


def per_axis(value: PerAxis, count: int, what: str, least: int = 1) -> Ints:
    """Return one number for each of `count` axes, from a single number or a list.

    A list of another length is an error, and so is a number below `least`. `what` names the argument in errors.
    """
    values = (value,) * count if isinstance(value, int) else tuple(value)
    require(len(values) == count, f"{what} takes one number or {count}, not {list(values)}")
    require(min(values) >= least, f"{what} must be at least {least}, not {min(values)}")
    return values


def split_padding(totals: Sequence[Dim], lower: bool) -> Shape:
    """Divide each axis's total padding between its two ends, and return all the starts and then all the ends.

    The odd element goes at the end, or with `lower` at the start.
    """
    before = [(total + 1) // 2 if lower else total // 2 for total in totals]
    return (*before, *(total - first for total, first in zip(totals, before, strict=True)))


def explicit_padding(pad: PerAxis | Literal["valid"], count: int) -> Ints:
    """Return the padding at the starts of `count` axes and then at their ends. "valid" means no padding.

    `pad` is one number for all ends, one for both ends of each axis, or already `2 * count` numbers in that order.
    """
    if isinstance(pad, str):
        return (0,) * 2 * count
    if not isinstance(pad, int) and len(pad) == 2 * count:
        return per_axis(pad, 2 * count, "pad", least=0)
    return per_axis(pad, count, "pad", least=0) * 2


def window(x: Value, kernel: Shape, stride: PerAxis, pad: Padding, dilation: PerAxis) -> Window:
    """Return the strides, pads and dilations of a window over `x`, with "same" padding worked out from its sizes."""
    count = len(kernel)
    require(x.rank == count + 2, f"a {count}-D window needs [N, C] and {count} more axes, not {x.type}")
    strides, dilations = per_axis(stride, count, "stride"), per_axis(dilation, count, "dilation")
    if pad == "same" or pad == "same_lower":
        parts = zip(x.shape[2:], strides, spans(kernel, dilations), strict=True)
        totals = [maximum(0, (ceil_div(size, s) - 1) * s + span - size) for size, s, span in parts]
        return Window(strides, split_padding(totals, pad == "same_lower"), dilations)
    return Window(strides, explicit_padding(pad, count), dilations)


def _pool_window(
    x: Value, kernel: PerAxis, stride: PerAxis | None, pad: Padding, dilation: PerAxis
) -> tuple[Ints, Window]:
    require(3 <= x.rank <= 5, f"pooling takes [N, C] and 1 to 3 more axes, not {x.type}")
    sizes = per_axis(kernel, x.rank - 2, "kernel")
    return sizes, window(x, sizes, sizes if stride is None else stride, pad, dilation)


def _ceil_padding(x: Value, kernel: Ints, w: Window) -> Shape:
    """Return the padding that ceil mode adds at the end of each axis.

    A last window that would start in the padding is dropped, as in PyTorch.
    """
    extra: list[Dim] = []
    for i, (size, span) in enumerate(zip(x.shape[2:], spans(kernel, w.dilations), strict=True)):
        before, after, stride = w.pads[i], w.pads[i + len(kernel)], w.strides[i]
        if isinstance(size, Sym) and at_most(after, span - 1):  # the most that any size needs does no harm at others
            extra.append(minimum(stride - 1, span - 1 - after))
            continue
        slack = size + before + after - span
        last = ceil_div(slack, stride) * stride
        if last >= size + before:
            last -= stride
        extra.append(0 if last == slack // stride * stride else last - slack)
    return tuple(extra)


def _extended(pads: Shape, extra: Shape) -> Shape:
    """Return the pads with `extra` added at the end of each axis."""
    return tuple(pad + more for pad, more in zip(pads, (0,) * len(extra) + extra, strict=True))


def _padded(x: Value, pads: Shape, value: float = 0.0) -> Value:
    count = len(pads) // 2
    return pad_axes(x, {axis + 2: (pads[axis], pads[axis + count]) for axis in range(count)}, value)


def _kernel_takes(pads: Shape, kernel: Ints) -> bool:
    """Say whether the pooling op can do this padding itself, which needs each pad to be smaller than the window."""
    return all(at_most(0, pad) and at_most(pad, size - 1) for pad, size in zip(pads, kernel * 2, strict=True))


@function()
def max_pool(
    x: Value,
    kernel: PerAxis,
    stride: PerAxis | None = None,
    pad: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Value:
    sizes, w = _pool_window(x, kernel, stride, pad, dilation)
    pads = _extended(w.pads, _ceil_padding(x, sizes, w)) if ceil_mode else w.pads
    if not _kernel_takes(pads, sizes):
        x, pads = _padded(x, pads, -math.inf), (0,) * len(pads)
    return MaxPool(w.strides, pads, w.dilations, sizes)(x)


@function()
def avg_pool(
    x: Value,
    kernel: PerAxis,
    stride: PerAxis | None = None,
    pad: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Value:
    sizes, w = _pool_window(x, kernel, stride, pad, dilation)
    extra = _ceil_padding(x, sizes, w) if ceil_mode else (0,) * len(sizes)
    pads = _extended(w.pads, extra)
    counts_pads = count_include_pad and any(w.pads)
    if _kernel_takes(pads, sizes) and not (counts_pads and any(extra)):
        return AvgPool(w.strides, pads, w.dilations, sizes, counts_pads)(x)
    # The padding of ceil mode never counts, so divide by the share of each window that does.
    plain = AvgPool(w.strides, (0,) * len(pads), w.dilations, sizes)
    counted = _padded(x.emitter.full(x.type.with_shape((1, 1, *x.shape[2:])), 1), w.pads, float(count_include_pad))
    return plain(_padded(x, pads)) / plain(_padded(counted, (0,) * len(extra) + extra))
