"""Recognizes layer norm and GELU where an exporter has spelled them out."""

from __future__ import annotations

import math

from graphc.ir import Constant, Graph, Node, Value
from graphc.ops.activations import Gelu, Tanh
from graphc.ops.elementwise import Add, Div, Erf, Mul, Pow, Sqrt, Sub
from graphc.ops.normalization import LayerNorm
from graphc.ops.reductions import ReduceMean
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite


@register_pass(optional=True)
def fuse_patterns(graph: Graph, log: PassLog) -> Graph:
    """Each becomes one op, with one kernel and a short gradient. It expects a simplified graph."""

    def rule(r: Rewriter, node: Node) -> Value | None:
        result = (
            _layer_norm(r, node) if isinstance(node.op, Add) else _gelu(r, node) if isinstance(node.op, Mul) else None
        )
        if result is not None:
            log.applied[result.node.op.name] += 1
        return result

    return rewrite(graph, rule)


def _number(node: Node) -> float:
    """The value of a scalar constant; NaN, which equals nothing, for any other node."""
    return float(node.op.evaluate().item()) if isinstance(node.op, Constant) and not node.type.rank else math.nan


def _layer_norm(r: Rewriter, node: Node) -> Value | None:
    match node.inputs:
        case (Node(Mul(), (Node(Div(), (centred, Node(Sqrt(), (Node(Add(), (variance, eps)),)))), scale)), shift):
            x, mean = centred.inputs if isinstance(centred.op, Sub) else (centred, centred)
            over = ReduceMean(tuple(range(x.type.rank - scale.type.rank, x.type.rank)), keepdims=True)
            square = variance.inputs[0] if variance.op == over else variance
            if (
                (mean.op, mean.inputs) == (over, (x,))
                and variance.op == over
                and (square.op, square.inputs) == (Mul(), (centred, centred))
                and scale.type.shape == shift.type.shape == x.type.shape[-scale.type.rank :]
                and _number(eps) >= 0
            ):
                return LayerNorm(_number(eps))(r.value(x), r.value(scale), r.value(shift))
    return None


def _gelu(r: Rewriter, node: Node) -> Value | None:
    """The product of x, 0.5 and 1 + erf(x / sqrt(2)) or its tanh form, in any order."""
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
