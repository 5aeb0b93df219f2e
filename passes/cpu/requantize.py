"""Folds the scale of a quantized result into the factors of the product before it."""

from __future__ import annotations

import numpy as np

from graphc.ir import Constant, Graph, Node, Value, ancestors
from graphc.ops.activations import Clip, Relu
from graphc.ops.convolution import Conv
from graphc.ops.elementwise import Add, Mul
from graphc.ops.quantization import Dequantize, Quantize, RoundToByte, limits_of
from graphc.ops.shapes import Reshape, Transpose
from graphc.passes.optimize.fold_constants import value_of
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite
from graphc.targets.cpu.integer_products import IntegerAnchor, MultiplyAdd

SCALABLE = (Add, Mul, Relu, Clip, Reshape, Transpose)
USUAL_SCALES = 1e-12, 1e12  # whose reciprocals make no factor overflow


@register_pass(optional=True)
def requantize(graph: Graph, log: PassLog) -> Graph:
    """Fold the scale of each `quantize` into the constant factors of the product or convolution before it.

    The epilogue then has no division, and drops a ReLU or a clip that the rounding's own clamp implies. The result may
    round differently from a division, as it does with any other order of a product's additions.
    """

    def rule(r: Rewriter, node: Node) -> Value | None:
        if not isinstance(node.op, Quantize) or node.inputs[1].type.rank or not r.constants.issuperset(node.inputs[1:]):
            return None
        x = node.inputs[0]
        scale, zero_point, *_ = (*(float(value_of(y, r.weights).load()) for y in node.inputs[1:]), 0.0)
        behind = ancestors([x], lambda y: y.inputs if isinstance(y.op, SCALABLE) and r.used_once(y) else ())
        if (
            not any(isinstance(y.op, IntegerAnchor | Conv) for y in behind)
            or not USUAL_SCALES[0] < scale < USUAL_SCALES[1]
        ):
            return None
        log.applied["result"] += 1
        if isinstance(x.op, Relu | Clip):
            low, high = (x.op.min, x.op.max) if isinstance(x.op, Clip) else (0, np.inf)
            clamped = tuple(node.op.evaluate(np.array([low, high]), np.array(scale), np.array(zero_point)))
            x = x.inputs[0] if clamped == limits_of(node.op.dtype) else x
        return RoundToByte(node.op.dtype)(_divided(r, x, scale), zero_point)

    return rewrite(graph, rule) if graph.has(Quantize) else graph


def _divided(r: Rewriter, node: Node, scale: float) -> Value:
    """Return `node / scale`, with the division pushed into the node's constant factors and terms where it can be."""
    op, operands = node.op, r.values(node)
    if node in r.constants:
        return r.value(node) / scale
    if isinstance(op, Dequantize) and isinstance(node.inputs[1].op, Constant):
        return op.expand(operands[0], operands[1] / scale, *operands[2:])
    if r.used_once(node):
        if isinstance(op, Mul) and node.inputs[1] in r.constants:
            return operands[0] * (operands[1] / scale)
        if isinstance(op, Add):
            return _sum(r, *(_divided(r, x, scale) for x in node.inputs))
        if isinstance(op, Relu | Reshape | Transpose):
            return op(*(_divided(r, x, scale) for x in node.inputs))
        if isinstance(op, Clip):
            return Clip(op.min / scale, op.max / scale)(_divided(r, node.inputs[0], scale))
        if isinstance(op, Conv) and r.constants.issuperset(node.inputs[1:]):
            return op(operands[0], *(x / scale for x in operands[1:]))
    return r.value(node) * (1 / scale)


def _sum(r: Rewriter, a: Value, b: Value) -> Value:
    """Return `a + b`, as one multiply-add if either is a multiplication that is not constant."""
    for product, other in (a, b), (b, a):
        if isinstance(product.node.op, Mul) and product.node not in r.constants:
            return MultiplyAdd()(*r.values(product.node), other)
    return a + b
