"""Lets the templates for images take windows of three axes, by stacking the planes of a volume as channels."""

from __future__ import annotations

from graphc.ir import Dim, Examples, Samples, TensorType, Value, f32, register
from graphc.ir.dims import maximum
from graphc.ops.shapes import Concat, Slice, pad_axes
from graphc.support.errors import require
from graphc.targets.fusion.channels_last import Anchor


@register
class StackPlanes(Anchor):
    """Turns volumes `[N, D, H, W, C]` into images `[N * count, H, W, taps * C]`. A prologue reads them with no copy.

    Tap t of a volume's image i is its plane `first + i * stride + t * apart`, or zeros if that lies outside the volume.
    """

    name = "stack_planes"
    count: Dim
    taps: int
    first: int
    stride: int = 1
    apart: int = 1

    def infer(self, *types: TensorType) -> TensorType:
        (x,) = types
        require(x.dtype is f32 and x.rank == 5 and isinstance(x.shape[4], int), f"{self.name} cannot take {x}")
        require(min(self.taps, self.stride, self.apart) >= 1, "the taps, the stride and their distance are at least 1")
        return f32[x.shape[0] * self.count, *x.shape[2:4], self.taps * x.shape[4]]

    def expand(self, x: Value) -> Value:
        before, end = (
            max(0, -self.first),
            self.first + (self.count - 1) * self.stride + (self.taps - 1) * self.apart + 1,
        )
        padded = pad_axes(x, {1: (before, maximum(0, end - x.shape[1]))})
        starts = (before + self.first + tap * self.apart for tap in range(self.taps))
        stacked = Concat(4)(*(Slice(1, start, self.count, self.stride)(padded) for start in starts))
        return stacked.reshape(self.infer(x.type).shape)

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(4, 3, -1), s.normal(2, 4, 2, 3, 2)
        yield cls(3, 2, 1, 2, 3), s.normal(2, 7, 1, 2, 3)
