"""Gives products of stacks of matrices the op that a template computes, so that their neighbours fuse with them."""

from __future__ import annotations

from graphc.ir import Graph, Node, Value, f32
from graphc.ir.target import Target
from graphc.ops.matmul import Gemm, MatMul, TransposedMatMul
from graphc.ops.shapes import Transpose
from graphc.passes.lower.bfloat16 import speedup_in_bfloat16
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite
from graphc.targets.cpu.stacked_products import StackedProduct


@register_pass(part_of="fuse")
def stack_products(graph: Graph, log: PassLog, target: Target) -> Graph:
    """Replace each float32 product of stacks of matrices with a `StackedProduct`, which a template computes.

    A `gemm` with no bias is replaced too if the CPU multiplies its operands faster as bfloat16. The template turns
    transposed operands by itself.
    """

    def rule(r: Rewriter, node: Node) -> Value | None:
        op = node.op
        if not isinstance(op, Gemm | MatMul | TransposedMatMul) or node.type.dtype is not f32 or node.has_empty_value:
            return None
        in_bfloat16 = speedup_in_bfloat16(node, target) > 1
        if isinstance(op, Gemm) and (not in_bfloat16 or len(node.inputs) > 2):
            return None
        log.applied["product"] += 1
        flags = (False, False) if isinstance(op, MatMul) else (op.trans_a, op.trans_b)
        (a, trans_a), (b, trans_b) = map(_with_its_last_axis, r.values(node), flags)
        return StackedProduct(trans_a, trans_b, in_bfloat16)(a, b)

    return rewrite(graph, rule) if graph.has(Gemm, MatMul, TransposedMatMul) else graph


def _with_its_last_axis(x: Value, is_transposed: bool) -> tuple[Value, bool]:
    """Undo a transpose that makes rows of its operand's columns, since the template turns each block by itself.

    Return the operand to read, and whether the product must transpose it.
    """
    op = x.node.op
    if not isinstance(op, Transpose) or op.perm[-2] != x.rank - 1:
        return x, is_transposed
    return Value(x.emitter, x.node.inputs[0]).transpose(*op.perm[:-2], op.perm[-1], op.perm[-2]), not is_transposed
