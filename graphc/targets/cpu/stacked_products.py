"""Defines the product of stacks of matrices as an anchor for the CPU's templates."""

from __future__ import annotations

from collections.abc import Iterator

from graphc.ir import Examples, Samples, Split, TensorType, Value, f32, register
from graphc.ops.matmul import TransposedMatMul
from graphc.support.errors import require
from graphc.targets.fusion.channels_last import Anchor


@register
class StackedProduct(Anchor):
    """Multiplies over the last two axes, either of them transposed. The leading axes broadcast."""

    name, operands, computed = "stacked_product", ("a", "b"), (0, 1)
    trans_a: bool = False
    trans_b: bool = False
    in_bfloat16: bool = False  # both operands hold only numbers of that type

    def infer(self, *types: TensorType) -> TensorType:
        require(all(x.dtype is f32 for x in types), f"{self.name} takes f32")
        return TransposedMatMul(self.trans_a, self.trans_b).infer(*types)

    def expand(self, a: Value, b: Value) -> Value:
        return TransposedMatMul(self.trans_a, self.trans_b)(a, b)

    def products(self, result: TensorType, *types: TensorType) -> int:
        return TransposedMatMul(self.trans_a, self.trans_b).products(result, *types)

    def splits(self, result: TensorType, *types: TensorType) -> Iterator[Split]:
        return TransposedMatMul(self.trans_a, self.trans_b).splits(result, *types)

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        yield cls(), s.normal(2, 1, 3, 4), s.normal(3, 4, 2)
        yield cls(True, True), s.normal(3, 3), s.normal(2, 3, 3)
