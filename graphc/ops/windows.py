"""The geometry of sliding windows, shared by convolution and pooling."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphc.errors import require
from graphc.ir import Array, Op, TensorType, static
from graphc.ir.types import Ints
from graphc.ops.elementwise import FLOATS, check_dtype


def spans(kernel: Sequence[int], dilations: Sequence[int]) -> Ints:
    """How far a dilated kernel reaches on each axis."""
    return tuple(d * (k - 1) + 1 for k, d in zip(kernel, dilations, strict=True))


@dataclass(frozen=True)
class Windowed(Op):
    """An op on `[N, C, *spatial]`. `pads` lists every axis's start, then every axis's end, as ONNX does."""

    strides: Ints
    pads: Ints
    dilations: Ints

    @property
    def before(self) -> Ints:
        return self.pads[: len(self.strides)]

    @property
    def after(self) -> Ints:
        return self.pads[len(self.strides) :]

    def spatial(self, x: TensorType) -> Ints:
        """The spatial sizes of a valid operand."""
        n = len(self.strides)
        check_dtype(self.name, FLOATS, x)
        require(1 <= n <= 3 and len(self.dilations) == n and len(self.pads) == 2 * n, "invalid window attributes")
        require(x.rank == n + 2, f"a {n}-D {self.name} takes a tensor of rank {n + 2}, not {x}")
        require(min(self.strides + self.dilations) >= 1, "strides and dilations must be at least 1")
        require(min(self.pads) >= 0, "padding cannot be negative")
        return static(x.shape[2:], self.name)

    def spans(self, kernel: Sequence[int]) -> Ints:
        require(len(kernel) == len(self.strides) and min(kernel) >= 1, f"invalid kernel size {list(kernel)}")
        return spans(kernel, self.dilations)

    def slack(self, sizes: Sequence[int], kernel: Sequence[int]) -> Ints:
        """How far the window can move on each padded axis."""
        parts = zip(sizes, self.before, self.after, self.spans(kernel), strict=True)
        slack = tuple(size + before + after - span for size, before, after, span in parts)
        require(min(slack) >= 0, f"a window of {list(self.spans(kernel))} does not fit in an image of {list(sizes)}")
        return slack

    def positions(self, sizes: Sequence[int], kernel: Sequence[int]) -> Ints:
        return tuple(room // s + 1 for room, s in zip(self.slack(sizes, kernel), self.strides, strict=True))

    def unread(self, sizes: Sequence[int], kernel: Sequence[int]) -> Ints:
        """How many elements at the end of each padded axis no window reaches."""
        return tuple(room % s for room, s in zip(self.slack(sizes, kernel), self.strides, strict=True))

    def padded(self, x: Array, value: float = 0) -> Array:
        return np.pad(x, [(0, 0), (0, 0), *zip(self.before, self.after, strict=True)], constant_values=value)

    def taps(self, kernel: Sequence[int], positions: Sequence[int]) -> Iterator[tuple[Any, Any]]:
        """For each kernel element, its index in a filter and the index of what it meets in the padded image."""
        for tap in itertools.product(*map(range, kernel)):
            parts = zip(tap, self.dilations, self.strides, positions, strict=True)
            yield (..., *tap), (..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in parts))

    def geometry(self) -> dict[str, Any]:
        """The window's ONNX attributes, less those at their defaults."""
        given = {"strides": (self.strides, 1), "pads": (self.pads, 0), "dilations": (self.dilations, 1)}
        return {name: values for name, (values, default) in given.items() if set(values) != {default}}
