"""One description for a convolution, its transpose and its weight gradient."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from graphc.ir import Node, ceil_div, f32, static
from graphc.ir.types import Ints
from graphc.ops.convolution import Conv, Convolution, ConvTranspose, ConvWeightGrad
from graphc.ops.windows import Windowed
from graphc.targets.cpu.algorithms import Algorithm, Chosen


class Axis(NamedTuple):
    """`y[o]` is the sum over the taps j of `w[j] * x[o * stride + j * dilation - pad]`."""

    size: int  # of x
    positions: int  # the size of y
    kernel: int
    stride: int
    pad: int
    dilation: int

    def phases(self) -> list[dict[int, int]]:
        """The transpose, for each remainder e: `x[u * stride + e]` sums `w[j] * y[u + offset]` over `{offset: j}`."""
        reach = [
            [(e + self.pad - j * self.dilation, j) for j in reversed(range(self.kernel))] for e in range(self.stride)
        ]
        return [{at // self.stride: j for at, j in taps if at % self.stride == 0} for taps in reach]

    @property
    def phase_size(self) -> int:
        return ceil_div(self.size, self.stride)


def axes_of(op: Windowed, x: Ints, y: Ints, kernel: Ints) -> tuple[Axis, Axis]:
    """From the shapes of an image and of what the windows make of it."""
    rows, columns = (
        Axis(x[2 + i], y[2 + i], kernel[i], op.strides[i], int(op.pads[i]), op.dilations[i]) for i in (0, 1)
    )
    return rows, columns


@dataclass(frozen=True)
class Problem:
    """The sizes are those of the forward convolution, from `channels` to `filters` channels."""

    op: Conv | ConvTranspose | ConvWeightGrad
    batch: int
    channels: int
    filters: int
    axes: tuple[Axis, Axis]

    @staticmethod
    def of(node: Node) -> Problem | None:
        types = [x.type for x in (*node.inputs, node)]
        if not isinstance(node.op, Convolution) or node.type.rank != 4 or not all(x.is_static for x in types):
            return None
        if node.type.dtype is not f32:
            return None
        assert isinstance(node.op, Conv | ConvTranspose | ConvWeightGrad)
        first, second, result = (static(x.type.shape) for x in (*node.inputs[:2], node))
        if isinstance(node.op, Conv):
            x, w, y = first, second, result
        elif isinstance(node.op, ConvTranspose):
            x, w, y = result, second, first
        else:
            x, w, y = first, result, second
        return None if 0 in x + y else Problem(node.op, x[0], x[1], y[1], axes_of(node.op, x, y, w[2:]))

    @staticmethod
    def of_open(node: Node) -> Problem | None:
        """A convolution whose batch or image is open. Its sizes are left at 0: the direct form needs none."""
        match node:
            case Node(Conv() as op, (x, w, *_)) if x.type.rank == 4 and w.type.is_static and w.type.size:
                if not x.type.is_static:
                    unknown, filters = (0, 0, 0, 0), static(w.type.shape)
                    return Problem(op, 0, int(x.type.shape[1]), filters[0], axes_of(op, unknown, unknown, filters[2:]))
        return None

    @property
    def algorithm(self) -> Algorithm:
        return self.op.algorithm if isinstance(self.op, Chosen) else "direct"

    @property
    def tile(self) -> Ints:
        return self.op.tile if isinstance(self.op, Chosen) else ()

    @property
    def depthwise(self) -> bool:
        return self.op.groups == self.channels == self.filters > 1

    @property
    def taps(self) -> int:
        return math.prod(axis.kernel for axis in self.axes)

    @property
    def pixels(self) -> int:
        return self.batch * math.prod(axis.size for axis in self.axes)

    @property
    def positions(self) -> int:
        return self.batch * math.prod(axis.positions for axis in self.axes)
