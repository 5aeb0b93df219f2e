"""Describes one axis of a sliding window, and of the window's transpose."""

from __future__ import annotations

from typing import NamedTuple

from graphc.targets.fusion.channels_last import Sliding


class Phase(NamedTuple):
    """Lists the taps that reach every stride-th result of a transposed convolution.

    The i-th of these taps reads the input at the offset `first + i * apart`.
    """

    taps: tuple[int, ...]
    first: int
    apart: int


class Axis(NamedTuple):
    """Describes one axis of a window: `y[o]` is the sum over the taps j of `w[j] * x[o * stride + j *
    dilation - pad]`.
    """

    kernel: int
    stride: int
    pad: int
    dilation: int

    def phases(self, transposed: bool) -> list[Phase]:
        """Return the axis's phases.

        A convolution has a single phase. Its transpose has one for each remainder of a result's index by the stride.
        """
        if not transposed:
            return [Phase(tuple(range(self.kernel)), -self.pad, self.dilation)]
        phases = []
        for remainder in range(self.stride):
            reaches = {tap: remainder + self.pad - tap * self.dilation for tap in reversed(range(self.kernel))}
            reads = {tap: reach // self.stride for tap, reach in reaches.items() if reach % self.stride == 0}
            places = list(reads.values())
            apart = places[1] - places[0] if len(places) > 1 else 1
            phases.append(Phase(tuple(reads), places[0] if places else 0, apart))
        return phases


def axes_of(op: Sliding) -> tuple[Axis, Axis]:
    y, x = (Axis(op.kernel_shape[i], op.strides[i], int(op.pads[i]), op.dilations[i]) for i in (0, 1))
    return y, x
