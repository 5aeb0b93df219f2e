"""Moves 2-D convolutions, their gradients and what lies between them to the CPU's blocked layout."""

from __future__ import annotations

import math
from typing import Literal

from graphc.errors import require
from graphc.ir import Graph, Node, Op, Sym, Value, f32, static
from graphc.ir.dims import dim_names
from graphc.ir.target import Target
from graphc.ops.activations import Clip, IsPositive, PRelu, Relu
from graphc.ops.convolution import Conv, ConvWeightGrad
from graphc.ops.elementwise import Add, Maximum, Minimum, Mul, Neg, Sub
from graphc.ops.normalization import BatchNorm
from graphc.ops.pooling import AvgPool, MaxPool, MaxPoolGrad
from graphc.ops.reductions import ReduceMean, ReduceSum
from graphc.ops.shapes import Concat, Slice
from graphc.passes.cpu import channels, direct, pooling, winograd
from graphc.passes.cpu.geometry import Problem
from graphc.passes.cpu.layout import block_of, blocked, padded
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite
from graphc.targets.cpu.blocked import ACTIVATIONS, BlockedPool, FromBlocked

POINTWISE = ((1, 1), (0, 0, 0, 0), (1, 1))
# Lanes past the last channel meet zero weights, so they must stay finite. These ops keep them so.
KEEPS_FINITE: tuple[type[Op], ...] = (Add, Sub, Mul, Neg, Maximum, Minimum, IsPositive, *ACTIVATIONS)


@register_pass(optional=True)
def block_layout(graph: Graph, log: PassLog, target: Target) -> Graph:
    """Each rule ends in `from_blocked`, which the next one looks through; the unused ones die."""
    block = block_of(target)

    def rule(r: Rewriter, node: Node) -> Value | None:
        if node.type.dtype is not f32 or node in r.constants or node.type.size == 0:
            return None
        if problem := Problem.of(node) or Problem.of_open(node):
            algorithm = problem.algorithm
            if algorithm == "direct" and not direct.is_possible(problem, block):
                log.declined.append(f"{node.describe()}: its groups or dilation do not fit blocks of {block}")
                return None
            log.applied[f"{node.op.name.removeprefix('chosen_')}, {algorithm}"] += 1
            y = None if algorithm == "plain" else _convolution(problem, block, *r.values(node))
        else:
            y = _between(r, node, block) if any(isinstance(x.op, FromBlocked) for x in node.inputs) else None
        if y is not None and y.type.layout == "blocked":
            y = FromBlocked(int(node.type.shape[1]))(y)
        return None if y is None else y.reshape(node.type.shape)

    return rewrite(graph, rule)


def _convolution(p: Problem, block: int, *operands: Value) -> Value:
    for_weights = isinstance(p.op, ConvWeightGrad)
    if p.algorithm == "winograd":
        fits = len(p.tile) == 2 and all(1 <= n <= winograd.largest_tile(a) for n, a in zip(p.tile, p.axes, strict=True))
        require(fits and winograd.is_possible(p), f"Winograd tiles of {list(p.tile)} do not fit this {p.op.name}")
        return (winograd.weight_gradient if for_weights else winograd.convolve)(p, block, *operands)
    if p.algorithm == "gemm":
        require(for_weights and p.op.groups == 1, "the gemm algorithm is for weight gradients without groups")
        return direct.weight_gradient_by_gemm(p, block, *operands)
    form = direct.weight_gradient if for_weights else direct.convolve if isinstance(p.op, Conv) else direct.transpose
    return form(p, block, *operands)


def _between(r: Rewriter, node: Node, block: int) -> Value | None:
    """The new form of a node that has a blocked operand."""
    operands = r.values(node)
    x = operands[0]
    if not all(each.type.is_static for each in (node, *node.inputs)) and not _has_open_form(node):
        return None
    match node.op:
        case ReduceMean((2, 3)) if dim_names(x.shape[2:]):
            return channels.means_by_row(x, block)
        case MaxPool() | AvgPool() as op if op.dilations == (1, 1):
            mode: Literal["max", "average", "average_inside"] = "max"
            if isinstance(op, AvgPool):
                mode = "average" if op.count_pad else "average_inside"
            return BlockedPool(op.strides, op.pads, op.dilations, op.kernel_shape, mode)(blocked(x, block))
        case MaxPoolGrad() as op if op.dilations == (1, 1) and math.prod(op.kernel_shape) <= pooling.MOST_TAPS:
            return pooling.max_pool_gradient(op, *(blocked(v, block) for v in operands))
        case ReduceMean((2, 3)) if x.shape[2] * x.shape[3] > channels.LONGEST_RUN:
            return channels.means(x, block)
        case ReduceMean((2, 3)):
            return BlockedPool(*POINTWISE, static(x.shape[2:]), "average")(blocked(x, block))
        case ReduceSum((0, 2, 3)):
            return channels.sums(x, block, r.used_once(x.node))
        case ReduceMean((0, 2, 3)):
            return channels.sums(x, block, r.used_once(x.node)) / (x.type.size // x.shape[1])
        case BatchNorm() as op if x.rank == 4:
            return channels.affine(x, block, *op.affine(*operands[1:]))
        case Slice(0) as op:
            return op(blocked(x, block))
        case Slice(1, int(start), int(count), 1) if start % block == count % block == 0:
            return blocked(x, block).slice(1, start // block, (start + count) // block)
        case Concat(1) if all(int(part.shape[1]) % block == 0 for part in operands):
            return Concat(1)(*(blocked(part, block) for part in operands))
        case op if op.elementwise and node.type.rank == 4:
            return _elementwise(op, int(node.type.shape[1]), block, operands)
    return None


def _has_open_form(node: Node) -> bool:
    """Whether the blocked form serves with the batch or the image open."""
    if any(x.type.rank == 4 and isinstance(x.type.shape[1], Sym) for x in (node, *node.inputs)):
        return False
    if isinstance(node.op, ReduceMean):
        return node.op.axes == (2, 3)
    return node.op.elementwise or isinstance(node.op, MaxPool | AvgPool | BatchNorm | Slice | Concat)


def _elementwise(op: Op, count: int, block: int, operands: list[Value]) -> Value | None:
    vectors = [channels.is_per_channel(v, count) for v in operands]
    if vectors == [True, False] and op.commutative:
        operands, vectors = operands[::-1], [False, True]
    if isinstance(op, PRelu) and _is_scalar(operands[1]):
        operands, vectors = [operands[0], operands[1].reshape(()).broadcast_to([count])], [False, True]
    if vectors == [False, True] and operands[0].shape[1] == count:
        x, vector = operands
        match op:
            case Mul():
                return channels.affine(x, block, vector, None)
            case Add() | Sub():
                return channels.affine(x, block, None, vector if isinstance(op, Add) else -vector)
            case PRelu():
                below = FromBlocked(count)(Clip(-math.inf, 0.0)(blocked(x, block)))
                return channels.affine(below, block, vector, None) + Relu()(blocked(x, block))
    if count % block and not isinstance(op, KEEPS_FINITE):
        return None
    parts = []
    for v, is_vector in zip(operands, vectors, strict=True):
        if _is_scalar(v):
            parts.append(v.reshape(()))
        elif v.dtype is f32 and is_vector:
            parts.append(padded(v.reshape(-1), block, 0).reshape(-1, 1, 1, block))
        elif v.dtype is f32 and v.rank == 4 and v.shape[1] == count:
            parts.append(blocked(v, block))
        else:
            return None
    return op(*parts)


def _is_scalar(x: Value) -> bool:
    return x.type.size == 1 and not isinstance(x.node.op, FromBlocked)
