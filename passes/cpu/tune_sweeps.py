"""Gives sums, scaled additions and thin products of plain tensors the forms that are fastest on the CPU."""

from __future__ import annotations

from graphc.ir import Graph, Node, Value, f32, product, static
from graphc.ir.dims import at_most
from graphc.ir.target import Target
from graphc.ops.elementwise import Add, Mul, Sub
from graphc.ops.matmul import Gemm
from graphc.ops.reductions import ReduceMean, ReduceSum
from graphc.passes.cpu.layout import block_of
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite
from graphc.targets.cpu.blocked_channels import ScaledAdd

FEWEST_ELEMENTS = 1 << 14  # below this, the fused kernel's longer start costs more than a sweep
PANEL = 128  # a product transposes its left operand again for each this many columns
CACHED = 1 << 17  # elements that a transpose moves within the level 2 cache


def _is_thin(a: Node, b: Node) -> bool:
    """A product packs its right operand on each run, so the small one should stand there."""
    rows, columns = static((a.type.shape[0], b.type.shape[0]))
    return rows % 16 == 0 and 4 * rows <= columns and rows * columns <= CACHED and int(b.type.size) >= CACHED


@register_pass(optional=True)
def tune_sweeps(graph: Graph, log: PassLog, target: Target) -> Graph:
    block = block_of(target)

    def rule(r: Rewriter, node: Node) -> Value | None:
        if node.type.dtype is not f32 or node in r.constants:
            return None
        is_static = all(x.type.is_static for x in (node, *node.inputs))
        match node:
            case Node(ReduceSum(axes) | ReduceMean(axes), (x,)) if axes[-1] == len(axes) - 1 and at_most(
                2, node.type.size
            ):
                if x.type.size != 0:
                    log.applied["sum of rows as a product"] += 1
                    rows = product(x.type.shape[: len(axes)])
                    share = 1 / r.lift(rows, f32) if isinstance(node.op, ReduceMean) else r.constant(1.0)
                    weights = share.broadcast_to([1, rows])
                    return Gemm()(weights, r.value(x).reshape(rows, node.type.size)).reshape(node.type.shape)
            case Node(Gemm(False, True), (a, b, *bias)) if is_static and b not in r.constants and _is_thin(a, b):
                log.applied["thin product, transposed"] += 1
                y = Gemm(trans_b=True)(r.value(b), r.value(a)).transpose()
                return y + r.value(bias[0]) if bias else y
            case Node(Gemm(True, False), (a, b)) if is_static and b.type.shape[1] > PANEL and a.type.size <= CACHED:
                log.applied["operand transposed once"] += 1
                return Gemm()(r.value(a).transpose(), r.value(b))
            case Node(Add() | Sub(), (y, Node(Mul(), (x, scale)) as scaled)) if is_static and r.used_once(scaled):
                size = int(node.type.size)
                if (
                    y.type == x.type == node.type
                    and not scale.type.rank
                    and size >= FEWEST_ELEMENTS
                    and size % block == 0
                ):
                    log.applied["scaled add"] += 1
                    factor = -r.value(scale) if isinstance(node.op, Sub) else r.value(scale)
                    return ScaledAdd()(r.value(y), r.value(x), factor.broadcast_to([block]))
        return None

    return rewrite(graph, rule)
