"""Computes the geometry of sliding windows, which convolution and pooling share."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from graphc.ir import Array, Dim, Guard, Op, Shape, TensorType, Value, static
from graphc.ir.dims import at_most, dim_names
from graphc.ir.types import Ints
from graphc.ops.elementwise import FLOATS, check_dtype
from graphc.ops.shapes import add_padding
from graphc.support.errors import require


def spans(kernel: Sequence[Dim], dilations: Sequence[int]) -> Shape:
    """Return how many elements a dilated kernel spans on each axis, gaps included."""
    return tuple(d * (k - 1) + 1 for k, d in zip(kernel, dilations, strict=True))


@dataclass(frozen=True)
class Windowed(Op):
    """This is the base class of ops that slide a window over `[N, C, *spatial]`.

    `pads` lists the padding at every axis's start, and then at every axis's end, as ONNX does.
    """

    strides: Ints
    pads: Shape  # "same" padding depends on the size, and so may be open
    dilations: Ints

    @property
    def window(self) -> tuple[Ints, Shape, Ints]:
        return self.strides, self.pads, self.dilations

    @property
    def before(self) -> Shape:
        return self.pads[: len(self.strides)]

    @property
    def after(self) -> Shape:
        return self.pads[len(self.strides) :]

    def spatial(self, x: TensorType) -> Shape:
        """Check the operand and the window's attributes, and return the operand's spatial sizes."""
        n = len(self.strides)
        check_dtype(self.name, FLOATS, x)
        require(1 <= n <= 3 and len(self.dilations) == n and len(self.pads) == 2 * n, "invalid window attributes")
        require(x.rank == n + 2, f"a {n}-D {self.name} takes a tensor of rank {n + 2}, not {x}")
        require(min(self.strides + self.dilations) >= 1, "strides and dilations must be at least 1")
        require(not any(at_most(pad, -1) for pad in self.pads), "padding cannot be negative")
        return x.shape[2:]

    def spans(self, kernel: Sequence[Dim]) -> Shape:
        require(
            len(kernel) == len(self.strides) and not any(at_most(size, 0) for size in kernel),
            f"invalid kernel size {list(kernel)}",
        )
        return spans(kernel, self.dilations)

    def slack(self, sizes: Sequence[Dim], kernel: Sequence[Dim]) -> Shape:
        """Return how far the window can move on each axis: the padded size minus the window's span.

        `sizes` holds the image's spatial sizes without padding. Raise a GraphcError if the window can never fit.
        """
        parts = zip(sizes, self.before, self.after, self.spans(kernel), strict=True)
        slack = tuple(size + before + after - span for size, before, after, span in parts)
        require(not any(at_most(room, -1) for room in slack), self._misfit(sizes, kernel))
        return slack

    def _misfit(self, sizes: Sequence[Dim], kernel: Sequence[Dim]) -> str:
        return f"a window of {list(self.spans(kernel))} does not fit in an image of {list(sizes)}"

    def window_guards(self, sizes: Sequence[Dim], kernel: Sequence[Dim]) -> Iterator[Guard]:
        """Yield a guard for each spatial axis, which says that the window fits in the padded image."""
        reason = f"the image is too small for {self.name}: {self._misfit(sizes, kernel)}"
        for size, before, after, span in zip(sizes, self.before, self.after, self.spans(kernel), strict=True):
            yield Guard(span, "<=", size + before + after, reason)

    @property
    def has_open_pads(self) -> bool:
        """Say whether the padding depends on a named dimension.

        An ONNX attribute must be a number, so such an op expands into a pad and an op without padding.
        """
        return bool(dim_names(self.pads))

    def pad_apart(self, x: Value, value: float = 0.0) -> tuple[Self, Value]:
        """Emit the padding as a node of its own. Return the op without its padding, and `x` padded with `value`."""
        counts = dict(enumerate(zip(self.before, self.after, strict=True), 2))
        return dataclasses.replace(self, pads=(0,) * len(self.pads)), add_padding(x, counts, value)

    def positions(self, sizes: Sequence[Dim], kernel: Sequence[Dim]) -> Shape:
        """Return the number of positions that the window takes on each axis, which are the result's spatial sizes.

        `sizes` holds the image's spatial sizes without padding. Raise a GraphcError if the window can never fit.
        """
        return tuple(room // s + 1 for room, s in zip(self.slack(sizes, kernel), self.strides, strict=True))

    def unread(self, sizes: Sequence[Dim], kernel: Sequence[Dim]) -> Shape:
        """Return, for each padded axis, how many elements at its end no window reaches."""
        return tuple(room % s for room, s in zip(self.slack(sizes, kernel), self.strides, strict=True))

    def padded(self, x: Array, value: float = 0) -> Array:
        return np.pad(
            x, [(0, 0), (0, 0), *zip(static(self.before), static(self.after), strict=True)], constant_values=value
        )

    def taps(self, kernel: Sequence[int], positions: Sequence[Dim]) -> Iterator[tuple[Any, Any]]:
        """Yield two NumPy indices for each element of the kernel.

        The first selects that element in a filter, and the second all that it meets in the padded image. `positions`
        holds the number of positions that the window takes on each axis.
        """
        for tap in itertools.product(*map(range, kernel)):
            parts = zip(tap, self.dilations, self.strides, positions, strict=True)
            yield (..., *tap), (..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in parts))

    def geometry(self) -> dict[str, Any]:
        """Return the window's ONNX attributes, except for those that have their default values."""
        given = {"strides": (self.strides, 1), "pads": (self.pads, 0), "dilations": (self.dilations, 1)}
        return {name: values for name, (values, default) in given.items() if set(values) != {default}}
