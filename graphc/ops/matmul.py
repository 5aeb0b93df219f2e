"""Defines the matrix products."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from graphc.ir import Array, Examples, Gradients, Kernel, Op, Samples, Split, TensorType, Value, product, register
from graphc.ir.op import broadcast_axes
from graphc.ir.types import Axes, broadcast_shapes, meeting_axes
from graphc.ops.elementwise import FLOATS, NUMBERS, check_dtype
from graphc.support.errors import require


def _product_splits(result: TensorType, a: TensorType, b: TensorType, trans_a: bool, trans_b: bool) -> Iterator[Split]:
    """Yield the ways to run a matrix product in parts, each as the axes along which operands and result are cut.

    It can be cut along each leading axis, by row, by column, and along the inner axis, where the parts' results add up.
    """
    yield from (Split(broadcast_axes(axis, result, a, b), axis) for axis in range(result.rank - 2))
    yield Split((a.rank - 2 + trans_a, None), result.rank - 2)
    yield Split((None, b.rank - 1 - trans_b), result.rank - 1)
    yield Split((a.rank - 1 - trans_a, b.rank - 2 + trans_b), None)


@register
class MatMul(Op):
    """Multiplies the matrices in the last two axes of its operands. The leading axes broadcast."""

    name, operands = "matmul", ("a", "b")
    accumulates = True

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        check_dtype(self.name, NUMBERS, a, b)
        require(a.rank >= 2 and b.rank >= 2, f"cannot multiply {a} and {b} as matrices")
        inner = f"the inner sizes are {a.shape[-1]} and {b.shape[-2]}"
        require(a.shape[-1] == b.shape[-2], f"cannot multiply {a} and {b} as matrices: {inner}")
        batch = broadcast_shapes("multiply stacks of shape", a.with_shape(a.shape[:-2]), b.with_shape(b.shape[:-2]))
        return a.with_shape((*batch, a.shape[-2], b.shape[-1]))

    def equal_axes(self, a: TensorType, b: TensorType) -> list[Axes]:
        inner = [(0, a.rank - 1), (1, b.rank - 2)]
        return [inner, *meeting_axes(a, b, skip=2)] if min(a.rank, b.rank) >= 2 else []

    def evaluate(self, a: Array, b: Array) -> Any:
        return a @ b

    def gradient(self, y: Value, dy: Value, a: Value, b: Value) -> Gradients:
        if b.rank == 2:  # one product over all rows, in place of one per matrix and a sum
            rows = product(a.shape[:-1])
            flat_a, flat_dy = a.reshape(rows, a.shape[-1]), dy.reshape(rows, dy.shape[-1])
            return Gemm(trans_b=True)(flat_dy, b).reshape(a.shape), Gemm(trans_a=True)(flat_a, flat_dy)
        da, db = TransposedMatMul(trans_b=True)(dy, b), TransposedMatMul(trans_a=True)(a, dy)
        return da.sum_to(a.shape), db.sum_to(b.shape)

    def splits(self, result: TensorType, a: TensorType, b: TensorType) -> Iterator[Split]:
        return _product_splits(result, a, b, False, False)

    def products(self, result: TensorType, a: TensorType, b: TensorType) -> int:
        return int(result.size * a.shape[-1])

    def kernel(self, a: TensorType, b: TensorType) -> Kernel:
        return Kernel("MatMul")

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(), s.normal(2, 3, 4), s.normal(4, 5)
        yield cls(), s.normal(2, 1, 3, 4), s.normal(3, 4, 2)
        yield cls(), s.normal(3, 3), s.normal(2, 3, 3)
        yield cls(), s.integers(-3, 4, 2, 3, 4), s.integers(-3, 4, 4, 2)


@register
class TransposedMatMul(Op):
    """Multiplies as `MatMul` does, after swapping the last two axes of either operand or of both."""

    name, operands = "transposed_matmul", ("a", "b")
    accumulates = True
    trans_a: bool = False
    trans_b: bool = False

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        check_dtype(self.name, FLOATS, a, b)
        flipped = (
            x.with_shape(x.shape[:-2] + x.shape[:-3:-1]) if flip else x
            for x, flip in ((a, self.trans_a), (b, self.trans_b))
        )
        return MatMul().infer(*flipped)

    def evaluate(self, a: Array, b: Array) -> Any:
        return (a.mT if self.trans_a else a) @ (b.mT if self.trans_b else b)

    def gradient(self, y: Value, dy: Value, a: Value, b: Value) -> Gradients:
        turned = TransposedMatMul
        da = turned(self.trans_b, True)(b, dy) if self.trans_a else turned(False, not self.trans_b)(dy, b)
        db = turned(True, self.trans_a)(dy, a) if self.trans_b else turned(not self.trans_a, False)(a, dy)
        return da.sum_to(a.shape), db.sum_to(b.shape)

    def expand(self, a: Value, b: Value) -> Value:
        return (a.swap_axes(-1, -2) if self.trans_a else a) @ (b.swap_axes(-1, -2) if self.trans_b else b)

    def splits(self, result: TensorType, a: TensorType, b: TensorType) -> Iterator[Split]:
        return _product_splits(result, a, b, self.trans_a, self.trans_b)

    def products(self, result: TensorType, a: TensorType, b: TensorType) -> int:
        return int(result.size * a.shape[-1 - self.trans_a])

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(True, False), s.normal(2, 4, 3), s.normal(2, 4, 5)
        yield cls(False, True), s.normal(2, 1, 3, 4), s.normal(3, 2, 4)
        yield cls(True, True), s.normal(3, 3), s.normal(2, 3, 3)


@register
class Gemm(Op):
    """Multiplies two matrices, either of which may be transposed, and adds an optional bias for each column."""

    name, operands = "gemm", ("a", "b", "bias?")
    accumulates = True
    trans_a: bool = False
    trans_b: bool = False

    def infer(self, a: TensorType, b: TensorType, bias: TensorType | None = None) -> TensorType:
        check_dtype(self.name, FLOATS, a, b)
        require(a.rank == b.rank == 2, f"gemm takes two matrices, not {a} and {b}")
        left = a.with_shape(a.shape[::-1]) if self.trans_a else a
        result = MatMul().infer(left, b.with_shape(b.shape[::-1]) if self.trans_b else b)
        require(bias in (None, result.with_shape(result.shape[1:])), f"the bias {bias} does not fit {result}")
        return result

    def evaluate(self, a: Array, b: Array, bias: Array | None = None) -> Any:
        y = (a.T if self.trans_a else a) @ (b.T if self.trans_b else b)
        return y if bias is None else y + bias

    def gradient(self, y: Value, dy: Value, a: Value, b: Value, bias: Value | None = None) -> Gradients:
        da = Gemm(self.trans_b, True)(b, dy) if self.trans_a else Gemm(False, not self.trans_b)(dy, b)
        db = Gemm(True, self.trans_a)(dy, a) if self.trans_b else Gemm(not self.trans_a, False)(a, dy)
        return (da, db) if bias is None else (da, db, dy.sum(0))

    def splits(self, result: TensorType, a: TensorType, b: TensorType, *bias: TensorType) -> Iterator[Split]:
        for split in _product_splits(result, a, b, self.trans_a, self.trans_b):
            if not bias:
                yield split
            elif split.result is not None:
                yield Split((*split.operands, 0 if split.result else None), split.result)

    def products(self, result: TensorType, a: TensorType, *rest: TensorType) -> int:
        return int(result.size * a.shape[-1 - self.trans_a])

    def kernel(self, *types: TensorType) -> Kernel:
        return Kernel("Gemm", {"transA": int(self.trans_a), "transB": int(self.trans_b)})

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(), s.normal(2, 3), s.normal(3, 4)
        yield cls(False, True), s.normal(2, 3), s.normal(4, 3), s.normal(4)
        yield cls(True, False), s.normal(3, 3), s.normal(3, 3), s.normal(3)
        yield cls(True, True), s.normal(3, 2), s.normal(4, 3)
