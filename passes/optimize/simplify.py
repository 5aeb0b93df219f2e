"""Makes a graph smaller by local rewrites, none of which assumes that values are finite."""

from __future__ import annotations

import dataclasses

from graphc.ir import Depend, Graph, Leaf, Node, Value, Variable, product
from graphc.ir.types import broadcast_shapes
from graphc.ops.activations import PRelu, Relu
from graphc.ops.convolution import Conv
from graphc.ops.elementwise import Add, Cast, Div, Mul, Neg, Pow, Sub
from graphc.ops.indexing import ScatterAdd
from graphc.ops.matmul import Gemm, MatMul
from graphc.ops.pooling import AvgPool
from graphc.ops.quantization import Dequantize
from graphc.ops.reductions import ReduceSum, Reduction
from graphc.ops.shapes import Broadcast, Concat, Pad, Reshape, Slice, Transpose
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, is_splat, operand_at, rewrite


@register_pass(optional=True)
def simplify(graph: Graph, log: PassLog) -> Graph:
    """Drop identities, shorten chains of shape ops, make `gemm` of matrix products, and fold pads into convolutions.

    The rules keep NaNs, infinities and the sign of zero.
    """

    def rule(r: Rewriter, node: Node) -> Value | None:
        if isinstance(node.op, Leaf):
            return None
        for rules in (_arithmetic, _broadcasts) if node.op.elementwise else (_shapes, _layers):
            if (result := rules(r, node)) is not None:
                simpler = rule(r, result.node)
                return result if simpler is None else simpler
        return None

    return rewrite(graph, rule)


def _arithmetic(r: Rewriter, node: Node) -> Value | None:
    """Return a simpler form of an elementwise node, such as `x` for `x * 1`, or None if no rule applies."""
    match node:
        case Node(Mul() | Div() | Pow(), (x, c)) if is_splat(c, 1) and x.type == node.type:
            return r.value(x)
        case Node(Mul(), (c, x)) if is_splat(c, 1) and x.type == node.type:
            return r.value(x)
        # Adding 0.0 turns -0.0 into 0.0, so only the other zero can go.
        case Node(Add(), (x, c)) if is_splat(c, -0.0) and x.type == node.type:
            return r.value(x)
        case Node(Sub(), (x, c)) if is_splat(c, 0.0) and x.type == node.type:
            return r.value(x)
        case Node(Pow(), (x, c)) if is_splat(c, 2) and x.type == node.type:
            return r.value(x) * r.value(x)
        case Node(Neg(), (Node(Neg(), (x,)),)):
            return r.value(x)
        case Node(Add(), (x, Node(Neg(), (y,)))):
            return r.value(x) - r.value(y)
        case Node(Relu(), (Node(Relu()) as x,)):
            return r.value(x)
        case Node(Cast(), (x,)) if x.type == node.type:
            return r.value(x)
        # Rounding keeps the order of numbers, so it need not be done on both sides of a ReLU.
        case Node(Cast(dtype), (Node(Relu(), (Node(Cast(), (Node(Cast(same), (x,)) as rounded,)) as wide,)) as y,)) if (
            dtype is same and dtype.is_float and x.type == wide.type and all(map(r.used_once, (rounded, wide, y)))
        ):
            return Relu()(r.value(x)).astype(dtype)
        case Node(Add(), (Node(Gemm() as op, (_, _)) as y, bias)) if (
            r.used_once(y) and bias.type.shape == y.type.shape[1:]
        ):
            return op(*r.values(y), r.value(bias))
    return None


def _shapes(r: Rewriter, node: Node) -> Value | None:
    """Return a simpler form of a node that only moves or orders data, or None if no rule applies."""
    shape = node.type.shape
    match node:
        case Node(Reshape(), (Node(Reshape(), (x,)),)):
            return r.value(x).reshape(shape)
        case Node(Reshape() | Concat() | Pad() | Slice(step=1), (x,)) if x.type == node.type:
            return r.value(x)
        case Node(Slice(axis, start, count, 1), (Node(Concat(same)) as joined,)) if axis == same:
            whole = operand_at(joined, start, count)
            return r.value(whole) if whole else None
        case Node(Broadcast() | Reduction(), (x,)) if x.type.size == node.type.size != 0:
            return r.value(x).reshape(shape)
        case Node(Transpose(outer), (Node(Transpose(inner), (x,)),)):
            return r.value(x).transpose([inner[axis] for axis in outer])
        case Node(Transpose(outer), (Node(Cast() as cast, (Node(Transpose(inner), (x,)),)),)) if all(
            inner[source] == axis for axis, source in enumerate(outer)
        ):
            return cast(r.value(x))
        case Node(Transpose(perm), (x,)):
            moved = [axis for axis in perm if x.type.shape[axis] != 1]
            return r.value(x).reshape(shape) if moved == sorted(moved) else None
        case Node(Depend(), (x, *after)) if not after or any(a.is_constant for a in after):
            kept = [r.value(a) for a in after if not a.is_constant]
            return Depend()(r.value(x), *kept) if kept else r.value(x)
    return None


def _layers(r: Rewriter, node: Node) -> Value | None:
    """Return a simpler form of a matrix product, a convolution, a sum or a pooling, or None if no rule applies."""
    match node:
        case Node(MatMul(), (a, b)) if a.type.rank == b.type.rank == 2 and a.type.dtype.is_float:
            return Gemm()(*r.values(node))
        # Transposing would copy a table that an embedding shares, or a parameter on each step.
        case Node(MatMul(), (a, Node(Transpose((1, 0)), (b,)))) if a.type.dtype.is_float and (
            isinstance(b.op, Variable | Dequantize) or (b.is_constant and not r.used_once(b))
        ):
            rows = r.value(a).reshape(product(a.type.shape[:-1]), a.type.shape[-1])
            return Gemm(trans_b=True)(rows, r.value(b)).reshape(node.type.shape)
        case Node(Gemm(trans_a, trans_b), (Node(Transpose((1, 0)), (a,)), *rest)):
            return Gemm(not trans_a, trans_b)(r.value(a), *map(r.value, rest))
        case Node(Gemm(trans_a, trans_b), (a, Node(Transpose((1, 0)), (b,)), *rest)):
            return Gemm(trans_a, not trans_b)(r.value(a), r.value(b), *map(r.value, rest))
        case Node(Conv() as conv, (Node(Pad((0, 0, *before), (0, 0, *after), 0.0) as pad, (x,)), *rest)) if (
            not pad.is_open
        ):
            pads = tuple(a + b for a, b in zip(conv.pads, before + after, strict=True))
            return dataclasses.replace(conv, pads=pads)(r.value(x), *map(r.value, rest))
        # Summing what was scattered into zeros sums the updates, as in the gradient of a cross-entropy.
        case Node(ReduceSum((axis,)), (Node(ScatterAdd(same), (Node(Broadcast(), (zero,)), _, updates)),)) if (
            axis == same and is_splat(zero, 0)
        ):
            return node.op(r.value(updates))
        case Node(AvgPool() as pool, (x,)) if pool.kernel_shape == x.type.shape[2:] and not any(pool.pads):
            return r.value(x).mean(range(2, x.type.rank), keepdims=True)
    return None


def _broadcasts(r: Rewriter, node: Node) -> Value | None:
    """Return an elementwise node without the `broadcast` of one operand, or None if none can go.

    The op broadcasts by itself, so the large tensor is never made.
    """
    if not isinstance(node.op, PRelu):
        for index, operand in enumerate(node.inputs):
            if isinstance(operand.op, Broadcast):
                inputs = [*node.inputs[:index], operand.inputs[0], *node.inputs[index + 1 :]]
                if broadcast_shapes("combine", *(x.type for x in inputs)) == node.type.shape:
                    return node.op(*map(r.value, inputs))
    return None
