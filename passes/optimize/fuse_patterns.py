"""Recognizes layer norm, RMS norm, GELU and rotary embeddings where an exporter has spelled them out."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

from graphc.ir import Constant, Graph, Node, Op, Value
from graphc.ops.activations import Gelu, Tanh
from graphc.ops.elementwise import Add, Div, Erf, Mul, Neg, Pow, Reciprocal, Sqrt, Sub
from graphc.ops.normalization import LayerNorm, RmsNorm
from graphc.ops.reductions import ReduceMean
from graphc.ops.rotary import Rotary
from graphc.ops.shapes import Concat, Slice
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite


@register_pass(optional=True)
def fuse_patterns(graph: Graph, log: PassLog) -> Graph:
    """Replace each spelled-out layer norm, RMS norm, GELU and rotary embedding with one op.

    That op has one kernel and a short gradient. The pass expects a simplified graph.
    """

    def rule(r: Rewriter, node: Node) -> Value | None:
        patterns = PATTERNS.get(type(node.op), ())
        result = next((y for pattern in patterns if (y := pattern(r, node)) is not None), None)
        if result is not None:
            log.applied[result.node.op.name] += 1
        return result

    return rewrite(graph, rule)


def _number(node: Node) -> float:
    """Return the value of a scalar constant. For any other node return NaN, which equals nothing."""
    return float(node.op.evaluate().item()) if isinstance(node.op, Constant) and not node.type.rank else math.nan


def _layer_norm(r: Rewriter, node: Node) -> Value | None:
    """Return a layer norm if the node is an RMS norm of `x - mean(x)` plus a shift, and else None."""
    match node.inputs:
        case (Node(RmsNorm(eps), (Node(Sub(), (x, mean)), scale)), shift):
            over = ReduceMean(tuple(range(x.type.rank - scale.type.rank, x.type.rank)), keepdims=True)
            if (mean.op, mean.inputs) == (over, (x,)) and scale.type.shape == shift.type.shape:
                return LayerNorm(eps)(r.value(x), r.value(scale), r.value(shift))
    return None


def _factors(node: Node) -> list[tuple[Node, ...]]:
    """Return a multiplication's operands in both orders, or an empty list for any other node."""
    return [node.inputs, node.inputs[::-1]] if isinstance(node.op, Mul) else []


def _divisions(node: Node) -> list[tuple[Node, ...]]:
    """Return each pair of a dividend and a divisor that the node can be read as, also as `x * (1 / y)`."""
    if isinstance(node.op, Div):
        return [node.inputs]
    return [(x, y.inputs[-1]) for x, y in _factors(node) if _is_reciprocal(y)]


def _is_reciprocal(node: Node) -> bool:
    return isinstance(node.op, Reciprocal) or (isinstance(node.op, Div) and _number(node.inputs[0]) == 1)


def _rms_norm(r: Rewriter, node: Node) -> Value | None:
    """Return an RMS norm if the node is `x / sqrt(mean(x * x) + eps) * scale`, and else None."""
    for unit, scale in _factors(node):
        for x, root in _divisions(unit):
            match root:
                case Node(Sqrt(), (Node(Add(), (Node(ReduceMean() as mean, (square,)), eps)),)):
                    rank = x.type.rank
                    if (
                        mean == ReduceMean(tuple(range(rank - scale.type.rank, rank)), keepdims=True)
                        and (square.op, square.inputs) == (Mul(), (x, x))
                        and scale.type.shape == x.type.shape[-scale.type.rank :]
                        and _number(eps) >= 0
                    ):
                        return RmsNorm(_number(eps))(r.value(x), r.value(scale))
    return None


def _rotary(r: Rewriter, node: Node) -> Value | None:
    """Return a rotary embedding if the node is `x * cos + concat(-second half, first half) * sin`, and else None."""
    for (x, cos), (turned, sin) in itertools.product(*map(_factors, node.inputs)):
        match turned:
            case Node(Concat(axis), (Node(Neg(), (second,)), first)) if first.inputs == second.inputs == (x,):
                half = first.type.shape[axis]
                if (
                    (first.op, second.op) == (Slice(x.type.rank - 1, 0, half), Slice(axis, half, half))
                    and x.type == turned.type == node.type
                    and cos.type.shape[-1:] == sin.type.shape[-1:] == (2 * half,)
                    and axis == x.type.rank - 1
                    and x.type.dtype.is_float
                ):
                    return Rotary()(r.value(x), r.value(cos), r.value(sin))
    return None


def _gelu(r: Rewriter, node: Node) -> Value | None:
    """Return a GELU if the node multiplies x, 0.5 and 1 + erf(x / sqrt(2)) or its tanh form in any order, or None."""
    for inner, outer in node.inputs, node.inputs[::-1]:
        factors = [*inner.inputs, outer] if isinstance(inner.op, Mul) else []
        rest = [factor for factor in factors if _number(factor) != 0.5]
        for x, curve in [rest, rest[::-1]] if len(rest) == 2 else []:
            match curve:
                case Node(Add(), (Node(Erf(), (Node(Div() | Mul() as op, (same, c)),)), one)) if same is x:
                    if _number(one) == 1 and _is_about(c, math.sqrt(2 if isinstance(op, Div) else 0.5)):
                        return Gelu()(r.value(x))
                case Node(Add(), (Node(Tanh(), (Node(Mul(), (cubic, c)),)), one)) if _is_gelus_cubic(cubic, x):
                    if _number(one) == 1 and _is_about(c, math.sqrt(2 / math.pi)):
                        return Gelu("tanh")(r.value(x))
    return None


def _is_gelus_cubic(node: Node, x: Node) -> bool:
    match node:
        case Node(Add(), (same, Node(Mul(), (Node(Pow(), (base, three)), c)))):
            return same is base is x and _number(three) == 3 and _is_about(c, 0.044715)
    return False


def _is_about(node: Node, number: float) -> bool:
    return math.isclose(_number(node), number, rel_tol=1e-7)


# The patterns to try at a node, by the op in which they end.
PATTERNS: dict[type[Op], tuple[Callable[[Rewriter, Node], Value | None], ...]] = {
    Add: (_layer_norm, _rotary),
    Mul: (_gelu, _rms_norm),
}
