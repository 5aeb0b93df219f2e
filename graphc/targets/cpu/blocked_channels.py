"""Arithmetic and sums for each channel of a blocked tensor. Depthwise kernels do each in one pass over memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from graphc.errors import require
from graphc.ir import RESULT, Array, Dim, Examples, Kernel, Samples, Split, TensorType, f32, register, static
from graphc.ir.dims import divide
from graphc.targets.cpu.blocked import DOMAIN, Activated, Blocked, plain_type


@register
class BlockedAffine(Activated):
    """`activation(x * scale + shift)`, with one scale and shift a channel."""

    name, in_place = "blocked_affine", (0,)
    operands: ClassVar[tuple[str, ...]] = ("x", "scale", "shift?")
    activation: str = ""
    parameters: tuple[float, ...] = ()

    def infer(self, x: TensorType, *rest: TensorType) -> TensorType:
        vector = f32[plain_type(x).shape[1]]
        require(rest == (vector, vector, x)[: len(rest)], f"{', '.join(map(str, rest))} do not fit {x}")
        self.activation_op()
        return x

    def evaluate(self, x: Array, *rest: Array) -> Any:
        scale, *shift = (vector.reshape(x.shape[1], 1, 1, -1) for vector in rest[:2])
        return self.activate(sum([*shift, *rest[2:]], x * scale))

    def kernel(self, x: TensorType, *rest: TensorType) -> Kernel:
        n, channels, h, w = plain_type(x).shape
        row = (n, channels, 1, h * w)  # the kernel pays for each row
        declared = {0: row, 1: (channels, 1, 1, 1), 3: row, RESULT: row}
        return Kernel("Conv", {"group": channels} | self.activation_attributes(), domain=DOMAIN, declared=declared)

    @classmethod
    def examples_for(cls, s: Samples, b: int) -> Examples:
        yield cls("relu"), s.normal(2, 2, 3, 5, b), s.normal(2 * b), s.normal(2 * b)
        yield cls(), s.normal(2, 1, 1, 7, b), s.normal(b)


@register
class BlockedAffineSum(BlockedAffine):
    """`activation(x * scale + shift + sum)`. The kernel starts by copying `sum` to the result, so `x` must stay."""

    name, operands, in_place, images = "blocked_affine_sum", ("x", "scale", "shift", "sum"), (3,), (0, 3)

    @classmethod
    def examples_for(cls, s: Samples, b: int) -> Examples:
        yield cls("relu"), s.normal(2, 2, 3, 5, b), s.normal(2 * b), s.normal(2 * b), s.normal(2, 2, 3, 5, b)


@register
class ScaledAdd(Blocked):
    """`y + x * scale` for tensors of any shape, the one block of `scale` repeating along their elements."""

    name, operands, in_place, images = "scaled_add", ("y", "x", "scale"), (0,), (0, 1)

    def infer(self, y: TensorType, x: TensorType, scale: TensorType) -> TensorType:
        fits = (
            x.shape == y.shape
            and y.dtype is f32
            and x.dtype is scale.dtype is f32
            and scale.rank == 1
            and int(scale.size) > 1
        )
        require(fits and int(x.size) % int(scale.size) == 0, f"cannot add {x} times {scale} to {y}")
        return y

    def evaluate(self, y: Array, x: Array, scale: Array) -> Any:
        return y + (x.reshape(-1, len(scale)) * scale).reshape(x.shape)

    def splits(self, result: TensorType, *types: TensorType) -> Iterator[Split]:
        if math.prod(static(result.shape[1:])) % int(types[2].size) == 0:
            yield from super().splits(result, *types)

    def kernel(self, y: TensorType, x: TensorType, scale: TensorType) -> Kernel:
        block = int(scale.size)
        rows = math.gcd(int(x.size) // block, 5040)  # threads share out the rows
        image = (1, block, rows, int(x.size) // block // rows)
        declared = {0: image, 1: image, 2: (block, 1, 1, 1), RESULT: image}
        return Kernel("Conv", {"group": block}, [1, 2, None, 0], DOMAIN, declared)

    @classmethod
    def examples_for(cls, s: Samples, b: int) -> Examples:
        yield cls(), s.normal(3, 2 * b), s.normal(3, 2 * b), s.normal(b)


@dataclass(frozen=True)
class Chunked(Blocked):
    """Reduces each image's pixels in `chunks` equal runs. The kernels add in sequence, so a long run loses digits."""

    chunks: Dim = 1

    def infer(self, x: TensorType, *same: TensorType) -> TensorType:
        n, _, h, w = plain_type(x).shape
        require(
            self.chunks != 0 and divide(h * w, self.chunks) is not None, f"cannot cut {x} into {self.chunks} chunks"
        )
        require(all(other == x for other in same), f"{self.name} takes operands of one type")
        return f32[n, x.shape[1], self.chunks, x.shape[4]]

    def runs(self, x: Array) -> Array:
        return x.reshape(*x.shape[:2], int(self.chunks), -1, x.shape[4])

    def sizes(self, x: TensorType) -> tuple[Dim, Dim]:
        """The number of runs and their length."""
        n, channels, h, w = plain_type(x).shape
        return n * channels * self.chunks, h * w // self.chunks


@register
class BlockedMeans(Chunked):
    name = "blocked_means"

    def evaluate(self, x: Array) -> Any:
        return self.runs(x).mean(3)

    def kernel(self, x: TensorType) -> Kernel:
        runs, length = self.sizes(x)
        return Kernel("GlobalAveragePool", domain=DOMAIN, declared={0: (1, runs, 1, length), RESULT: (1, runs, 1, 1)})

    @classmethod
    def examples_for(cls, s: Samples, b: int) -> Examples:
        yield cls(3), s.normal(2, 2, 3, 5, b)


@register
class BlockedDots(Chunked):
    """The sums of `a * b`: a depthwise convolution of one with the other."""

    name, operands, images = "blocked_dots", ("a", "b"), (0, 1)

    def evaluate(self, a: Array, b: Array) -> Any:
        return self.runs(a * b).sum(3)

    def kernel(self, a: TensorType, b: TensorType) -> Kernel:
        runs, length = self.sizes(a)
        declared = {0: (1, runs, 1, length), 1: (runs, 1, 1, length), RESULT: (1, runs, 1, 1)}
        return Kernel("Conv", {"group": runs}, domain=DOMAIN, declared=declared)

    @classmethod
    def examples_for(cls, s: Samples, b: int) -> Examples:
        yield cls(3), s.normal(2, 2, 3, 5, b), s.normal(2, 2, 3, 5, b)
