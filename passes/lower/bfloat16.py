"""Tells which float32 values hold only numbers of bfloat16, so that a product may take them as such."""

from __future__ import annotations

from graphc.ir import Node, Value, bf16, f32
from graphc.ir.target import Target
from graphc.ops.elementwise import Cast
from graphc.ops.shapes import Broadcast, Concat, Pad, Reshape, Slice, Transpose
from graphc.targets.cpu.microkernels import PAIRS, microkernels_for
from graphc.targets.fusion.planes import StackPlanes


def holds_bfloat16(node: Node) -> bool:
    """Say whether a float32 node holds only bfloat16 numbers: it was cast from that type, and since then only moved."""
    op = node.op
    if isinstance(op, Broadcast | Concat | Reshape | Slice | Transpose | StackPlanes) or (
        isinstance(op, Pad) and op.value == 0
    ):
        return all(map(holds_bfloat16, node.inputs))
    return op == Cast(f32) and node.inputs[0].type.dtype is bf16


def speedup_in_bfloat16(node: Node, target: Target) -> int:
    """Return how many times faster than in float32 the CPU multiplies the node's first two operands in bfloat16.

    It is 1 if the CPU has no microkernel for that, or if either operand may hold other numbers than bfloat16's.
    """
    rows = microkernels_for(target.hardware, PAIRS)
    return rows[0].speedup if rows and all(map(holds_bfloat16, node.inputs[:2])) else 1


def as_stored(w: Value) -> Value:
    """Return a weight as it is before any rounding to bfloat16 and widening from it."""
    op, operands = w.node.op, [Value(w.emitter, x) for x in w.node.inputs]
    if isinstance(op, Reshape):
        return op(as_stored(operands[0])) if holds_bfloat16(w.node) else w
    is_widened, is_rounded = (
        op == Cast(f32) and operands[0].dtype is bf16,
        op == Cast(bf16) and operands[0].dtype is f32,
    )
    return as_stored(operands[0]) if is_widened else operands[0] if is_rounded else w
