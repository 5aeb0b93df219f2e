"""Defines attention on `[N, T, heads, D]`, the layout in which the products around it hold their heads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from graphc.ir import Array, Dim, Examples, Node, Op, Samples, SeveralResults, TensorType, Value, f32, product, register
from graphc.ops.attention import DRAW_BITS, HASH_FACTORS, KEY_STEP, Attending, Attention, AttentionGrad
from graphc.ops.elementwise import Cast
from graphc.ops.shapes import Reshape, Slice, Transpose
from graphc.support.errors import require

SWAP = (0, 2, 1, 3)  # the transpose between `[N, heads, T, D]` and `[N, T, heads, D]`


def _swapped(type: TensorType) -> TensorType:
    return Transpose(SWAP).infer(type)


@dataclass(frozen=True)
class AttendingLast(SeveralResults, Attending):
    """This is the base of attention and its gradient on `[N, T, heads, D]`. The usual ops take `[N, heads, T, D]`.

    Such an op is an anchor with no epilogue: its template stores the results. The mask and the seeds keep their usual
    layout.
    """

    differentiable = False
    usual: ClassVar[type[Attention | AttentionGrad]]  # the op that it means
    swapped: ClassVar[int]  # how many of the first operands have their head and time axes exchanged
    viewed: ClassVar[int] = 0  # how many of those the template reads from memory by itself, through their strides
    in_bfloat16: bool = field(default=False, kw_only=True)  # its products may round their operands to that type

    @property
    def usual_op(self) -> Attention | AttentionGrad:
        return self.usual(**{name: value for name, value in vars(self).items() if name != "in_bfloat16"})

    def _usual_types(self, types: Sequence[TensorType]) -> list[TensorType]:
        return [*map(_swapped, types[: self.swapped]), *types[self.swapped :]]

    def _swap(self, operands: Sequence[Any]) -> list[Any]:
        """Exchange the head and time axes of the first `swapped` operands, which may be arrays or values."""
        return [*(x.transpose(SWAP) for x in operands[: self.swapped]), *operands[self.swapped :]]

    def infer_all(self, *types: TensorType) -> tuple[TensorType, ...]:
        op, usual = self.usual_op, self._usual_types(types)
        results = op.infer_all(*usual) if isinstance(op, SeveralResults) else [op.infer(*usual)]
        mask = self.mask_and_seeds(types[self.swapped :])[0]
        require(types[0].dtype is f32, f"{self.name} takes f32")
        require(mask is None or mask.shape[3] == types[1].shape[1], f"{self.name} takes a mask with all keys")
        return tuple(map(_swapped, results))

    def evaluate_all(self, *arrays: Array) -> Sequence[Any]:
        op, usual = self.usual_op, self._swap(arrays)
        results = op.evaluate_all(*usual) if isinstance(op, SeveralResults) else [op.evaluate(*usual)]
        return [y.transpose(SWAP) for y in results]

    def expand_all(self, *values: Value) -> Sequence[Value]:
        return [y.transpose(SWAP) for y in values[0].emitter.emit_all(self.usual_op, *self._swap(values))]

    def products(self, result: TensorType, *types: TensorType) -> int:
        return self.usual_op.products(_swapped(result), *self._usual_types(types))

    def computed(self, count: int) -> tuple[int, ...]:
        """Return the indices of the operands, of `count` in all, that a prologue may compute.

        The seeds are never among them. If the template reads any operand through its strides, only the mask is.
        """
        return tuple(range(self.swapped if self.viewed else 0, count - bool(self.dropout)))

    def in_place_of_usual(self, *values: Value) -> list[Value]:
        """Emit this op between transposes, so that it takes the usual op's operands and returns that op's results."""
        operands, mask = self._swap(values), self.mask_and_seeds(values[self.swapped :])[0]
        # A kernel takes views only of what is stored, and that should stay in 16 bits.
        operands[: self.swapped] = (before_widening(x).astype(f32) for x in operands[: self.swapped])
        if mask is not None:
            operands[self.swapped] = mask.broadcast_to((*mask.shape[:3], values[1].shape[2]))
        return [y.transpose(SWAP) for y in values[0].emitter.emit_all(self, *operands)]

    @classmethod
    def examples(cls, s: Samples) -> Examples:
        for usual, *arrays in cls.usual.examples(s):
            op = cls(**vars(usual))
            yield op, *op._swap(arrays)


def before_widening(x: Value) -> Value:
    """Return the same view of the original float, if `x` is a view of a float that was cast to float32; else `x`."""
    views, node = list[Op](), x.node
    while isinstance(node.op, Reshape | Slice | Transpose):
        views.insert(0, node.op)
        node = node.inputs[0]
    if node.op != Cast(f32) or not node.inputs[0].type.dtype.is_float:
        return x
    x = Value(x.emitter, node.inputs[0])
    for view in views:
        x = view(x)
    return x


@register
class AttentionLast(AttendingLast):
    """Computes attention on `[N, T, heads, D]`."""

    name, operands, usual, swapped = "attention_last", Attention.operands, Attention, 3


@register
class AttentionGradLast(AttendingLast):
    """Computes the gradients of attention's queries, keys and values on `[N, T, heads, D]`."""

    name, operands, usual, swapped = "attention_grad_last", AttentionGrad.operands, AttentionGrad, 4


def attention_sizes(node: Node, op: AttendingLast) -> dict[str, Dim]:
    """Return the sizes and flags with which the C and CUDA templates of attention are filled in.

    The mask's steps count its rows, and are 0 on an axis that it broadcasts.
    """
    (batch, queries, heads, depth), (_, keys, key_heads, value_depth) = (node.inputs[i].type.shape for i in (0, 2))
    mask = op.mask_and_seeds(node.inputs[op.swapped :])[0]
    shape = mask.type.shape[:3] if mask else (1, 1, 1)
    steps = [0 if size == 1 else product(shape[axis + 1 :]) for axis, size in enumerate(shape)]
    return {
        "batch": batch,
        "queries": queries,
        "keys": keys,
        "heads": heads,
        "key_heads": key_heads,
        "group": heads // key_heads if heads != key_heads else 1,
        "depth": depth,
        "value_depth": value_depth,
        "causal": op.causal,
        "guarded": op.guarded,
        "has_mask": mask is not None,
        "mask_is_bool": mask is not None and mask.type.dtype is not f32,
        "drops": bool(op.dropout),
        "least_kept_draw": op.least_kept_draw,
        **dict(zip(("mask_batch_step", "mask_head_step", "mask_query_step"), steps, strict=True)),
    }


def draw_statements() -> str:
    """Return the statements, in C and CUDA alike, that turn a key's position `x` into its dropout draw for `seed`."""
    rounds = " ".join(f"x *= (x >> 16) * 2 + {factor}u;" for factor in HASH_FACTORS)
    return f"x = seed + x * {KEY_STEP}u; {rounds} x >>= {32 - DRAW_BITS};"
