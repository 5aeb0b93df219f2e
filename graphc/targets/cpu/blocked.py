"""onnxruntime's CPU kernels for the blocked layout `[N, C/b, H, W, b]`, where b is the CPU's vector width.

The kernels want these tensors declared as `[N, C, H, W]`, and check nothing about their real layout.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal

import numpy as np

from graphc.errors import require
from graphc.ir import (
    RESULT,
    Array,
    Examples,
    Kernel,
    Op,
    Samples,
    Shape,
    Split,
    TensorType,
    Value,
    ceil_div,
    f32,
    register,
    static,
)
from graphc.ir.types import Ints
from graphc.ops.activations import Clip, HardSigmoid, LeakyRelu, Relu, Sigmoid, Tanh
from graphc.ops.convolution import Conv
from graphc.ops.pooling import AvgPool, MaxPool, Pool
from graphc.ops.shapes import with_layout
from graphc.ops.windows import Windowed

DOMAIN = "com.microsoft.nchwc"
# Activations that a convolution can apply, with their names in onnxruntime. Their fields are its parameters.
ACTIVATIONS: dict[type[Op], str] = {
    Relu: "Relu",
    Tanh: "Tanh",
    Sigmoid: "Sigmoid",
    LeakyRelu: "LeakyRelu",
    Clip: "Clip",
    HardSigmoid: "HardSigmoid",
}


def plain_type(x: TensorType) -> TensorType:
    require(x.layout == "blocked" and x.rank == 5 and x.dtype is f32, f"{x} is not in the blocked layout")
    n, blocks, h, w, block = x.shape
    return f32[n, blocks * block, h, w]


def blocked_type(x: TensorType, block: int) -> TensorType:
    n, channels, h, w = x.shape
    return f32[n, ceil_div(int(channels), block), h, w, block].with_layout("blocked")


def image_type(x: Array) -> TensorType:
    """That of an array which is a batch of images: blocked, if it has the axis for that."""
    return f32[x.shape].with_layout("blocked" if x.ndim == 5 else "plain")


def as_blocked(x: Value) -> Value:
    return with_layout(x, "blocked")


def unblock(x: Array) -> Array:
    n, blocks, h, w, block = x.shape
    return x.transpose(0, 1, 4, 2, 3).reshape(n, blocks * block, h, w)


def to_blocks(x: Array, block: int) -> Array:
    x = np.pad(x, [(0, 0), (0, -x.shape[1] % block), (0, 0), (0, 0)])
    return x.reshape(len(x), x.shape[1] // block, block, *x.shape[2:]).transpose(0, 1, 3, 4, 2)


class Blocked(Op):
    differentiable = False
    images: ClassVar[tuple[int, ...]] = (0,)  # the operands whose first axis is the batch

    def splits(self, result: TensorType, *types: TensorType) -> Iterator[Split]:
        yield Split(tuple(0 if index in self.images else None for index in range(len(types))), 0)

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        return cls.examples_for(s, 8)

    @classmethod
    def examples_for(cls, s: Samples, b: int) -> Examples:
        """The examples for a CPU whose block size is `b`."""
        raise NotImplementedError


def example_types(op: Op, arrays: Sequence[Array]) -> list[TensorType]:
    """The types of the operands in one of an op's examples."""
    images = op.images if isinstance(op, Blocked) else ()
    return [image_type(x) if index in images else TensorType.of(x) for index, x in enumerate(arrays)]


@register
class ToBlocked(Blocked):
    """Pads the channels with zeros to whole blocks."""

    name = "to_blocked"
    block: int

    def infer(self, x: TensorType) -> TensorType:
        require(x.rank == 4 and x.dtype is f32 and int(x.shape[1]) % 4 == 0 and self.block > 1, f"cannot block {x}")
        return blocked_type(x, self.block)

    def evaluate(self, x: Array) -> Array:
        return to_blocks(x, self.block)

    def kernel(self, x: TensorType) -> Kernel:
        return Kernel("ReorderInput", domain=DOMAIN, declared={RESULT: plain_type(self.infer(x)).shape})

    @classmethod
    def examples_for(cls, s: Samples, b: int) -> Examples:
        yield cls(b), s.normal(2, b + 4, 3, 5)


@register
class FromBlocked(Blocked):
    name = "from_blocked"
    channels: int

    def infer(self, x: TensorType) -> TensorType:
        result = plain_type(x).with_dim(1, self.channels)
        require(blocked_type(result, int(x.shape[4])) == x, f"{x} does not hold {self.channels} channels")
        return result

    def evaluate(self, x: Array) -> Array:
        return unblock(x)[:, : self.channels]

    def kernel(self, x: TensorType) -> Kernel:
        return Kernel("ReorderOutput", {"channels": self.channels}, domain=DOMAIN, declared={0: plain_type(x).shape})

    @classmethod
    def examples_for(cls, s: Samples, b: int) -> Examples:
        yield cls(b + 3), s.normal(2, 2, 3, 5, b)


@register
class ToChannelsLast(Blocked):
    """`[N, H, W, C]`, with the spare channels."""

    name = "to_channels_last"

    def infer(self, x: TensorType) -> TensorType:
        n, channels, h, w = plain_type(x).shape
        return f32[n, h, w, channels]

    def evaluate(self, x: Array) -> Array:
        return unblock(x).transpose(0, 2, 3, 1)

    def kernel(self, x: TensorType) -> Kernel:
        shape = plain_type(x).shape
        return Kernel("ReorderOutput", {"channels": shape[1], "channels_last": 1}, domain=DOMAIN, declared={0: shape})

    @classmethod
    def examples_for(cls, s: Samples, b: int) -> Examples:
        yield cls(), s.normal(2, 2, 3, 5, b)


@register
class FromChannelsLast(Blocked):
    name = "from_channels_last"
    block: int

    def infer(self, x: TensorType) -> TensorType:
        require(x.rank == 4 and x.dtype is f32 and self.block > 1 and x.shape[3] % self.block == 0, f"cannot block {x}")
        n, h, w, channels = x.shape
        return blocked_type(f32[n, channels, h, w], self.block)

    def evaluate(self, x: Array) -> Array:
        return to_blocks(x.transpose(0, 3, 1, 2), self.block)

    def kernel(self, x: TensorType) -> Kernel:
        declared = {RESULT: plain_type(self.infer(x)).shape}
        return Kernel("ReorderInput", {"channels_last": 1}, domain=DOMAIN, declared=declared)

    @classmethod
    def examples_for(cls, s: Samples, b: int) -> Examples:
        yield cls(b), s.normal(2, 3, 5, 2 * b)


class Activated(Blocked):
    """A kernel that applies an activation to its result."""

    activation: str
    parameters: tuple[float, ...]

    def activation_op(self) -> Op | None:
        for cls in ACTIVATIONS:
            if cls.name == self.activation and len(dataclasses.fields(cls)) == len(self.parameters):
                return cls(*self.parameters)
        require(not self.activation, f"a convolution cannot apply '{self.activation}'")
        return None

    def then(self, activation: Op) -> Op:
        return type(self)(**vars(self) | {"activation": activation.name, "parameters": dataclasses.astuple(activation)})

    def activate(self, y: Array) -> Any:
        return activation.evaluate(y) if (activation := self.activation_op()) else y

    def activation_attributes(self) -> dict[str, Any]:
        if not (activation := self.activation_op()):
            return {}
        parameters = {"activation_params": self.parameters} if self.parameters else {}
        return {"activation": ACTIVATIONS[type(activation)], **parameters}


@register
class BlockedConv(Activated, Windowed):
    """`activation(conv(x, w) + bias + sum)`.

    The filter is `[O/b, I/b, kh, kw, b, b]`, or `[O/b, I, kh, kw, b]` with fewer than b inputs a group.
    That form takes a plain `x`, unless it is depthwise.
    """

    name, operands, in_place, images = "blocked_conv", ("x", "w", "bias", "sum?"), (3,), (0, 3)
    groups: int = 1
    activation: str = ""
    parameters: tuple[float, ...] = ()

    def _plain_shapes(self, x: TensorType, w: TensorType) -> tuple[Shape, Ints]:
        require(w.rank in (5, 6), f"{w} is not a blocked filter")
        blocks, inner, kh, kw, *lanes = static(w.shape)
        block = lanes[-1]
        out, inner = blocks * block, inner * (block if w.rank == 6 else 1)
        if w.rank == 6:
            valid = x.shape[4:] == (block,) and lanes[0] == block and blocks % max(self.groups, 1) == 0
        elif self.groups == 1:
            valid = x.layout == "plain" and x.rank == 4 and inner < block
        else:
            valid = x.shape[4:] == (block,) and inner == 1 and self.groups == out
        require(valid, f"the blocked filter {w} does not fit {x}")
        return (plain_type(x) if x.rank > 4 else x).shape, (out, inner, kh, kw)

    def _conv(self) -> Conv:
        return Conv(self.strides, self.pads, self.dilations, self.groups)

    def infer(self, x: TensorType, w: TensorType, bias: TensorType, sum: TensorType | None = None) -> TensorType:
        image, filters = self._plain_shapes(x, w)
        result = blocked_type(self._conv().infer(x.with_shape(image), w.with_shape(filters), bias), int(w.shape[-1]))
        require(sum in (None, result), f"cannot add {sum} to {result}")
        self.activation_op()
        return result

    def evaluate(self, x: Array, w: Array, bias: Array, sum: Array | None = None) -> Any:
        _, shape = self._plain_shapes(image_type(x), f32[w.shape])
        filters = (w.transpose(0, 5, 1, 4, 2, 3) if w.ndim == 6 else w.transpose(0, 4, 1, 2, 3)).reshape(shape)
        y = to_blocks(self._conv().evaluate(x if x.ndim == 4 else unblock(x), filters, bias), w.shape[-1])
        return self.activate(y if sum is None else y + sum)

    def products(self, result: TensorType, x: TensorType, w: TensorType, *rest: TensorType) -> int:
        return int(result.size) * int(w.size) // int(w.shape[0] * w.shape[-1])

    def kernel(self, x: TensorType, w: TensorType, *rest: TensorType) -> Kernel:
        attributes = self.geometry() | {"group": self.groups} | self.activation_attributes()
        image, filters = self._plain_shapes(x, w)
        result = plain_type(self.infer(x, w, *rest)).shape
        return Kernel("Conv", attributes, domain=DOMAIN, declared={0: image, 1: filters, 3: result, RESULT: result})

    @classmethod
    def examples_for(cls, s: Samples, b: int) -> Examples:
        same, none = ((1, 1), (1, 1, 1, 1), (1, 1)), ((1, 1), (0, 0, 0, 0), (1, 1))
        x, w, bias = s.normal(2, 2, 5, 6, b), s.normal(2, 2, 3, 3, b, b) / 8, s.normal(2 * b)
        yield cls(*same, 1, "relu"), x, w, bias, s.normal(2, 2, 5, 6, b)
        yield cls(*none, 1, "clip", (0.0, 6.0)), x, s.normal(2, 2, 1, 1, b, b), bias
        yield cls((2, 1), (0, 2, 1, 0), (1, 2), 2, "tanh"), x, s.normal(2, 1, 3, 2, b, b) / 8, bias
        yield cls(*same, 2 * b, "leaky_relu", (0.1,)), x, s.normal(2, 1, 3, 3, b), bias
        yield cls((2, 2), (1, 1, 1, 1), (1, 1), 1, "sigmoid"), s.normal(2, 3, 7, 7), s.normal(2, 3, 3, 3, b), bias
        yield cls(*same, 1, "hard_sigmoid", (0.2, 0.5)), x, w, bias


@register
class BlockedPool(Blocked, Pool):
    name = "blocked_pool"
    mode: Literal["max", "average", "average_inside"] = "max"

    def _pool(self) -> MaxPool | AvgPool:
        window = (self.strides, self.pads, self.dilations, self.kernel_shape)
        return MaxPool(*window) if self.mode == "max" else AvgPool(*window, self.mode == "average")

    def infer(self, x: TensorType) -> TensorType:
        return blocked_type(self._pool().infer(plain_type(x)), int(x.shape[4]))

    def evaluate(self, x: Array) -> Array:
        return to_blocks(self._pool().evaluate(unblock(x)), x.shape[4])

    def kernel(self, x: TensorType) -> Kernel:
        declared = {0: plain_type(x).shape, RESULT: plain_type(self.infer(x)).shape}
        return dataclasses.replace(self._pool().kernel(plain_type(x)), domain=DOMAIN, declared=declared)

    @classmethod
    def examples_for(cls, s: Samples, b: int) -> Examples:
        x = s.normal(2, 2, 6, 7, b)
        yield cls((2, 2), (0, 0, 1, 1), (1, 1), (3, 3)), x
        yield cls((2, 1), (1, 1, 1, 1), (1, 1), (3, 3), "average"), x
        yield cls((2, 1), (1, 1, 1, 1), (1, 1), (3, 3), "average_inside"), x
        yield cls((1, 1), (0, 0, 0, 0), (1, 1), (6, 7), "average"), x
