"""Moves 2-D convolutions, and what lies between them, to the CPU's blocked layout."""

from __future__ import annotations

from typing import Literal

import numpy as np

from graphc.ir import Graph, Node, Op, Value, f32, static
from graphc.ops.blocked import ACTIVATIONS, BlockedConv, BlockedPool, FromBlocked, ToBlocked
from graphc.ops.convolution import Conv
from graphc.ops.elementwise import Add, Mul, Sub
from graphc.ops.indexing import Gather
from graphc.ops.normalization import BatchNorm
from graphc.ops.pooling import AvgPool, MaxPool
from graphc.ops.reductions import ReduceMean
from graphc.ops.shapes import Concat, pad_axes
from graphc.passes.rewrite import Log, Rewriter, rewrite

POINTWISE = ((1, 1), (0, 0, 0, 0), (1, 1))
# Lanes past the last channel meet zero weights, so they must stay finite. These ops keep them so.
KEEPS_FINITE: tuple[type[Op], ...] = (Add, Sub, Mul, *ACTIVATIONS)


def block_layout(graph: Graph, log: Log, block: int = 8) -> Graph:
    """Each rule ends in `from_blocked`, which the next one looks through; the unused ones die."""

    def rule(r: Rewriter, node: Node) -> Value | None:
        if node.type.dtype is not f32 or node in r.constants or not node.type.is_static:
            return None
        if isinstance(node.op, Conv) and node.type.rank == 4:
            y = _convolution(node.op, block, *r.values(node))
            if y is None:
                log.declined.append(f"{node.describe()}: its channels do not fill blocks of {block}")
            else:
                log.applied["convolution"] += 1
        else:
            y = _between(r, node, block) if any(isinstance(x.op, FromBlocked) for x in node.inputs) else None
        return None if y is None else FromBlocked(int(node.type.shape[1]))(y).reshape(node.type.shape)

    return rewrite(graph, rule)


def _blocked(x: Value, block: int) -> Value:
    if isinstance(x.node.op, FromBlocked):
        return Value(x.emitter, x.node.inputs[0])
    return ToBlocked(block)(pad_axes(x, {1: (0, -int(x.shape[1]) % 4)}))  # the kernel reads four channels at a time


def _convolution(op: Conv, block: int, x: Value, w: Value, bias: Value | None = None) -> Value | None:
    out, inner, kh, kw = static(w.shape)
    depthwise = op.groups == out > 1 and inner == 1
    if op.groups > 1 and not depthwise and (inner % block or out // op.groups % block):
        return None
    padded = out + -out % block
    if padded > out:  # copies of the last filter: a filter of zeros would turn an infinite input into NaN
        w = Gather(0)(w, x.emitter.constant(np.minimum(np.arange(padded), out - 1)))
    bias = x.emitter.full(f32[padded], 0) if bias is None else pad_axes(bias, {0: (0, padded - out)})
    if inner < block:
        w = w.reshape(-1, block, inner, kh, kw).transpose(0, 2, 3, 4, 1)
    else:
        w = pad_axes(w, {1: (0, -inner % block)})
        w = w.reshape(padded // block, block, -1, block, kh, kw).transpose(0, 2, 4, 5, 3, 1)
    image = x if inner < block and not depthwise else _blocked(x, block)
    return BlockedConv(op.strides, op.pads, op.dilations, padded if depthwise else op.groups)(image, w, bias)


def _between(r: Rewriter, node: Node, block: int) -> Value | None:
    """The blocked form of a node that has a blocked operand."""
    operands = r.values(node)
    x = operands[0]
    match node.op:
        case MaxPool() | AvgPool() as op if op.dilations == (1, 1):
            mode: Literal["max", "average", "average_inside"] = "max"
            if isinstance(op, AvgPool):
                mode = "average" if op.count_pad else "average_inside"
            return BlockedPool(op.strides, op.pads, op.dilations, op.kernel_shape, mode)(_blocked(x, block))
        case ReduceMean((2, 3)):
            return BlockedPool(*POINTWISE, static(x.shape[2:]), "average")(_blocked(x, block))
        case BatchNorm() as op if x.shape[1] != 1:
            # As a depthwise convolution it is quick, and can take the next activation.
            scale, shift = op.affine(*operands[1:])
            return _convolution(Conv(*POINTWISE, int(x.shape[1])), block, x, scale.reshape(-1, 1, 1, 1), shift)
        case Concat(1) if all(int(part.shape[1]) % block == 0 for part in operands):
            return Concat(1)(*(_blocked(part, block) for part in operands))
        case op if op.elementwise and node.type.rank == 4:
            channels = int(node.type.shape[1])
            if channels % block and not isinstance(op, KEEPS_FINITE):
                return None
            if all(_is_scalar(v) or (v.dtype is f32 and v.rank == 4 and v.shape[1] == channels) for v in operands):
                return op(*(v.reshape(()) if _is_scalar(v) else _blocked(v, block) for v in operands))
    return None


def _is_scalar(x: Value) -> bool:
    return x.type.size == 1 and not isinstance(x.node.op, FromBlocked)
