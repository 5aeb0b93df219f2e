"""Defines the ops that cuDNN and cuBLAS compute.

Images are `[N, *spatial, C]`, and filters `[out, *kernel, in / groups]`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from graphc.ir import (
    Array,
    Dim,
    Examples,
    Kernel,
    Node,
    Op,
    Samples,
    Shape,
    SizeInput,
    TensorType,
    Value,
    bf16,
    ceil_div,
    f16,
    f32,
    product,
    register,
    u8,
)
from graphc.ir.types import Ints
from graphc.ops.convolution import Conv, ConvTranspose, ConvWeightGrad
from graphc.ops.matmul import TransposedMatMul
from graphc.ops.windows import Windowed
from graphc.support.errors import require
from graphc.targets.fusion.channels_last import to_first, to_last
from graphc.targets.fusion.expansion import DefinedByExpansion

LIBRARY_TYPES = frozenset([f32, f16, bf16])
WORKSPACE = 32 << 20  # bytes; what cuBLAS wants on a large GPU, and what cuDNN gets at least
CHANNEL_STEP = 8  # cuDNN pads the channels to a multiple of this
WINDOW = (2, 1), (1, 0, 1, 0), (1, 2)  # of the examples


@register
class Workspace(Op):
    """Reserves bytes for one library call to work in. They are planned like any other value, and nothing fills them."""

    name, operands, differentiable = "workspace", (), False
    size: Dim

    def infer(self) -> TensorType:
        return u8[self.size]

    def evaluate(self) -> Array:
        return np.zeros(int(self.size), np.uint8)

    def kernel(self) -> Kernel:
        zero = np.zeros((), np.uint8)
        return Kernel("Expand", inputs=[zero, SizeInput((self.size,))])

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield (cls(5),)


def has_workspace(node: Node) -> bool:
    return len(node.inputs) == len(node.op.operands)


class LibraryOp(DefinedByExpansion):
    """This is the base of the ops that cuDNN or cuBLAS computes. `add-workspaces` appends a workspace to their
    operands.
    """

    def infer(self, *types: TensorType) -> TensorType:
        require(types[0].dtype in LIBRARY_TYPES, f"{self.name} does not take {types[0]}")
        return super().infer(*types)

    def workspace_bytes(self, result: TensorType, *types: TensorType) -> Dim:
        """Return the size of the op's workspace, with which the library must make do.

        It follows from the types alone, so that a plan can be made with no GPU.
        """
        return WORKSPACE


@dataclass(frozen=True, kw_only=True)
class Cudnn(LibraryOp, Windowed):
    """This is the base of cuDNN's convolutions. Both ends of an axis have the same padding, as most of its engines
    want.
    """

    tensors: ClassVar[tuple[str, str, str]]  # which of the image, the filter and the output its operands and result are
    groups: int = 1

    def infer(self, *types: TensorType) -> TensorType:
        require(self.before == self.after and not self.has_open_pads, f"{self.name} takes even, fixed padding")
        require(all(x.rank == len(self.strides) + 2 for x in types[:2]), f"{self.name} does not take {list(types)}")
        return super().infer(*types)

    def workspace_bytes(self, result: TensorType, *types: TensorType) -> Dim:
        """Return `WORKSPACE` bytes, plus room for a copy of all three tensors where an engine may need one.

        An engine may want them in another layout, or with their channels padded for tensor cores. The engines for 16
        bits take most convolutions as they lie.
        """
        needs_no_padding = all(x.shape[-1] == _padded(x.shape[-1]) for x in (result, *types))
        if result.dtype is not f32 and self.groups == 1 and needs_no_padding:
            return WORKSPACE
        elements: Dim = 0
        for name, x in zip(self.tensors, (*types[:2], result), strict=True):
            first, *middle, channels = x.shape
            elements += (_padded(first) if name == "filter" else first) * product(middle) * _padded(channels)
        return WORKSPACE + elements * result.dtype.numpy.itemsize


def _padded(channels: Dim) -> Dim:
    return ceil_div(channels, CHANNEL_STEP) * CHANNEL_STEP


@register
class CudnnForward(Cudnn):
    name, operands, tensors = "cudnn_forward", ("x", "w", "workspace?"), ("image", "filter", "output")

    def expand(self, x: Value, w: Value, *workspace: Value) -> Value:
        return to_last(Conv(*self.window, self.groups)(to_first(x), to_first(w)))

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(*WINDOW, groups=2), s.normal(2, 5, 6, 4), s.normal(6, 3, 2, 2)


@register
class CudnnBackwardData(Cudnn):
    name, operands, tensors = "cudnn_backward_data", ("dy", "w", "workspace?"), ("output", "filter", "image")
    output_padding: Shape

    def expand(self, dy: Value, w: Value, *workspace: Value) -> Value:
        return to_last(ConvTranspose(*self.window, self.output_padding, self.groups)(to_first(dy), to_first(w)))

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(*WINDOW, (1, 0), groups=2), s.normal(2, 3, 4, 6), s.normal(6, 3, 2, 2)


@register
class CudnnBackwardFilter(Cudnn):
    name, operands, tensors = "cudnn_backward_filter", ("x", "dy", "workspace?"), ("image", "output", "filter")
    kernel_shape: Ints

    def expand(self, x: Value, dy: Value, *workspace: Value) -> Value:
        return to_last(ConvWeightGrad(*self.window, self.kernel_shape, self.groups)(to_first(x), to_first(dy)))

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(*WINDOW, (3, 2), groups=2), s.normal(2, 5, 6, 4), s.normal(2, 3, 4, 6)


@register
class CublasProduct(LibraryOp):
    """Multiplies two stacks of matrices. Either stack may hold a single matrix, which then serves all products."""

    name, operands = "cublas_product", ("a", "b", "workspace?")
    trans_a: bool = False
    trans_b: bool = False

    def infer(self, *types: TensorType) -> TensorType:
        require(all(x.rank == 3 for x in types[:2]), f"{self.name} takes stacks of matrices, not {list(types)}")
        return super().infer(*types)

    def expand(self, a: Value, b: Value, *workspace: Value) -> Value:
        return TransposedMatMul(self.trans_a, self.trans_b)(a, b)

    def products(self, result: TensorType, *types: TensorType) -> int:
        return TransposedMatMul(self.trans_a, self.trans_b).products(result, *types[:2])

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(), s.normal(2, 3, 4), s.normal(1, 4, 5)
        yield cls(True, True), s.normal(2, 4, 3), s.normal(2, 5, 4)
