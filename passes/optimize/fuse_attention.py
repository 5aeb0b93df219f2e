"""Recognizes attention where it is spelled out as products and a softmax."""

from __future__ import annotations

import math
from typing import NamedTuple

from graphc.ir import Constant, Graph, Node, Value, f32
from graphc.ops.activations import Softmax
from graphc.ops.attention import Attention
from graphc.ops.elementwise import Add, Div, Equal, Mul, Not, Where
from graphc.ops.indexing import Gather
from graphc.ops.matmul import MatMul
from graphc.ops.shapes import Broadcast, Reshape, Slice, Transpose
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite


class _Scores(NamedTuple):
    """Attention's scores are `product * scale`, and then either `fill` where `flags` is false or plus each of `added`.

    Attention takes one mask. Adding -inf cannot stand for the flags, since it would not remove a NaN or an infinity.
    """

    product: Node
    scale: float = 1.0
    flags: Value | None = None
    fill: float = -math.inf
    added: tuple[Value, ...] = ()


@register_pass(optional=True)
def fuse_attention(graph: Graph, log: PassLog) -> Graph:
    """Replace float32 `softmax(q @ k^T) @ v`, with its scale, masks and repeated heads, with one `attention` op.

    Attention stays spelled out if anything else reads its scores or its softmax, or if the scores have both a bias and
    a `where`. The pass expects a simplified graph with its constants folded. It also turns each gather of one constant
    index into a slice.

    Spelled-out attention keeps its NaN for a fully masked row, unless the graph replaces that with zeros.
    """

    def rule(r: Rewriter, node: Node) -> Value | None:
        if isinstance(node.op, Attention):
            q, k, v, *rest = node.inputs
            return node.op(*map(r.value, (q, *_with_shared_heads(k, v), *rest)))
        if isinstance(node.op, Gather):
            return _as_view(r, node, node.op)
        if not isinstance(node.op, MatMul) or node.type.dtype is not f32 or node.type.rank not in (3, 4):
            return None
        weights, v = node.inputs
        softmax = _under_guard(r, weights) or weights
        if softmax.op != Softmax(node.type.rank - 1):
            return None
        is_private = r.used_once(weights) and softmax.type.rank == node.type.rank
        scores = _scores(r, softmax.inputs[0]) if is_private else None
        y = _attention(r, scores, v, guarded=softmax is not weights) if scores else None
        if y is None:
            log.declined.append(f"{softmax.describe()}: its scores or weights are not those of plain attention")
            return None
        log.applied["attention"] += 1
        return y.reshape(node.type.shape)

    return rewrite(graph, rule)


def _number(node: Node) -> float | None:
    """Return the value of a constant with one element, or None for any other node."""
    return float(node.op.evaluate().item()) if isinstance(node.op, Constant) and node.type.size == 1 else None


def _under_guard(r: Rewriter, node: Node) -> Node | None:
    """Return `p` if the node is `where(isnan(p), 0, p)`, and else None. Exporters zero a fully masked row that way."""
    match node:
        case Node(Where(), (Node(Not(), (Node(Equal(), (a, b)),)) as flags, zero, p)):
            if a is b is p and _number(zero) == 0 and r.uses[p] == 3 and r.used_once(flags):
                return p
    return None


def _unscaled(node: Node) -> tuple[Node, float]:
    """Strip the scalar constant factors from a node, and return the remaining node and the factors' product."""
    if isinstance(node.op, Mul | Div):
        for x, c in [node.inputs] if isinstance(node.op, Div) else [node.inputs, node.inputs[::-1]]:
            number = _number(c)
            if number and math.isfinite(number) and x.type == node.type:
                inner, factor = _unscaled(x)
                return inner, factor / number if isinstance(node.op, Div) else factor * number
    return node, 1.0


def _scores(r: Rewriter, node: Node) -> _Scores | None:
    """Read a softmax's operand as a scaled and masked product. Return None if it is not, or if it has other uses."""
    if not r.used_once(node):
        return None
    product, scale = _unscaled(node)
    if isinstance(product.op, MatMul):
        return _Scores(product, scale) if r.used_once(product) else None
    if not isinstance(node.op, Add | Where):
        return None
    *condition, a, b = node.inputs
    for x, other in (a, b), (b, a):
        inner = _scores(r, x) if x.type == node.type else None
        if inner is None or inner.flags is not None:
            continue
        if not condition:
            return inner._replace(added=(*inner.added, r.value(other)))
        if not inner.added and (fill := _number(other)) is not None:
            return inner._replace(flags=r.value(condition[0]) if x is a else ~r.value(condition[0]), fill=fill)
    return None


def _attention(r: Rewriter, scores: _Scores, v: Node, guarded: bool) -> Value | None:
    """Emit the attention op for these scores and values, with four axes. Return None if the products broadcast.

    `guarded` says that a fully masked row gives zeros, and not NaN.
    """
    (q, q_scale), (turned, k_scale) = map(_unscaled, scores.product.inputs)
    if len({x.type.shape[:-2] for x in (q, turned, v)}) != 1:  # the products broadcast
        return None
    masks = scores.added if scores.flags is None else (scores.flags,)
    scale = scores.scale * q_scale * k_scale
    k, unturned_scale = _unscaled(_unturned(r, turned).node)
    k, v = _with_shared_heads(k, v)
    operands = [*map(r.value, (q, k, v)), *([sum(masks[1:], masks[0])] if masks else [])]
    operands = [x.reshape((1,) * (q.type.rank - x.rank) + x.shape) for x in operands]
    op = Attention(scale * unturned_scale, fill=scores.fill, guarded=guarded)
    return op(*(x[:, None] if x.rank == 3 else x for x in operands))


def _unturned(r: Rewriter, turned: Node) -> Value:
    """Return the keys, given their transpose. An existing transpose is undone where that saves adding another."""
    *outer, depth, length = turned.type.shape
    match turned:
        case Node(Reshape(), (Node(Transpose((0, 2, 1)), (flat,)),)) if flat.type.shape[1:] == (length, depth):
            k = flat.inputs[0] if isinstance(flat.op, Reshape) else flat
            return r.value(k).reshape(*outer, length, depth)
        case Node(Transpose(perm), (k,)):
            return r.value(k).transpose(*perm[:-2], perm[-1], perm[-2])
    return r.value(turned).swap_axes(-1, -2)


def _with_shared_heads(k: Node, v: Node) -> tuple[Node, Node]:
    """Return the keys and the values from before each head was repeated for its group of queries.

    Unless both were repeated from the same number of heads, return them as they are.
    """
    keys, values = _unrepeated(k), _unrepeated(v)
    return (keys, values) if keys and values and keys.type.shape[1] == values.type.shape[1] else (k, v)


def _unrepeated(node: Node) -> Node | None:
    """Return the tensor whose heads this node repeats by a reshape, a broadcast and a reshape, or else None."""
    match node:
        case Node(Reshape((n, _, length, depth)), (Node(Broadcast(shape), (Node(Reshape(), (x,)) as spread,)),)):
            if x.type.rank == 4 and spread.type.shape == (n, heads := x.type.shape[1], 1, length, depth):
                repeats_each_head = shape[:2] + shape[3:] == (n, heads, length, depth)
                return x if repeats_each_head and x.type.shape == (n, heads, length, depth) else None
    return None


def _as_view(r: Rewriter, node: Node, op: Gather) -> Value | None:
    """Return a gather of one constant index as a slice, or None for any other gather.

    PyTorch's `MultiheadAttention` picks q, k and v from one tensor by number, and a gather would copy them.
    """
    x, index = node.inputs
    number, size = _number(index), x.type.shape[op.axis]
    if number is None or x in r.constants or not isinstance(size, int) or not 0 <= number < size:
        return None
    return Slice(op.axis, int(number), 1)(r.value(x)).reshape(node.type.shape)
