"""Recognizes layer norm and GELU where an exporter has spelled them out."""

from __future__ import annotations

import math

from graphc.ir import Constant, Graph, Node, Value
from graphc.ops.activations import Gelu
from graphc.ops.elementwise import Add, Div, Erf, Mul, Sqrt, Sub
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
    """The product of x, 0.5 and 1 + erf(x / sqrt(2)), in any order."""
    for inner, outer in node.inputs, node.inputs[::-1]:
        factors = [*inner.inputs, outer] if isinstance(inner.op, Mul) else []
        rest = [factor for factor in factors if _number(factor) != 0.5]
        for x, curve in [rest, rest[::-1]] if len(rest) == 2 else []:
            match curve:
                case Node(Add(), (Node(Erf(), (Node(Div() | Mul() as op, (same, c)),)), one)) if same is x:
                    root = math.sqrt(2 if isinstance(op, Div) else 0.5)
                    if _number(one) == 1 and math.isclose(_number(c), root, rel_tol=1e-7):
                        return Gelu()(r.value(x))
    return None
