"""Moves views, lookups and constant factors before a `dequantize`, so that a product finds its operands' integers."""

from __future__ import annotations

import dataclasses

from graphc.ir import Graph, Node, Value, product
from graphc.ops.elementwise import Cast, Mul
from graphc.ops.indexing import Gather
from graphc.ops.quantization import Dequantize, Quantize, UnpackNibbles
from graphc.ops.shapes import Reshape, Slice
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite


@register_pass(optional=True)
def dequantize_late(graph: Graph, log: PassLog) -> Graph:
    """Move reshapes, slices, lookups and constant factors before the `dequantize` that they read.

    A product then finds its operands' integers, and a lookup in a quantized table dequantizes only the rows that it
    takes. A `quantize` that only undoes a `dequantize` is dropped.
    """

    def rule(r: Rewriter, node: Node) -> Value | None:
        source = node.inputs[0] if node.inputs else node
        if source is node or not isinstance(source.op, Dequantize):
            return None
        result = _before(r, node, source.op, *r.values(source))
        if result is not None:
            log.applied[node.op.name] += 1
        return result

    return rewrite(graph, rule) if graph.has(Dequantize) else graph


def _before(r: Rewriter, node: Node, op: Dequantize, q: Value, *parameters: Value) -> Value | None:
    """Return the node's value with its op applied before the dequantizing `op`, or None if the two cannot swap.

    `q` holds the integers, and `parameters` are their scale and any zero point.
    """
    scale = parameters[0]
    match node.op:
        case Reshape():
            return _reshaped(node, op, q, *parameters)
        case Slice(axis) | Gather(axis) if axis < q.rank - 1 and not (op.block and op.axis == axis):
            added = node.type.rank - q.rank
            if added and scale.rank and scale.shape[axis] == 1:
                return None
            taken = [_taken(r, node, x) if x.rank and x.shape[axis] != 1 else x for x in parameters]
            later = dataclasses.replace(op, axis=op.axis + added * (op.axis > axis)) if op.block else Dequantize()
            return later(_taken(r, node, q), *taken)
        case Mul() if node in r.constants and node.type.shape == q.shape and not op.block:
            factor = r.value(node.inputs[1])
            scale = scale * (factor.reshape(*(1,) * (q.rank - factor.rank), *factor.shape) if factor.rank else factor)
            if scale.type.size <= max(map(int, q.shape), default=1):
                return op(q, scale, *(x.broadcast_to(scale.shape) for x in parameters[1:]))
        case Quantize(dtype) if dtype is q.dtype and not scale.rank and r.values(node)[1:] and _keeps(node, scale):
            return q
    return None


def _keeps(quantize: Node, scale: Value) -> bool:
    """Say whether a `quantize` gives back the integers that its operand was dequantized from.

    Both ops must read the same scale and zero point, and that `scale` must be a constant between 1e-30 and 1e30.
    """
    if quantize.inputs[1:] != quantize.inputs[0].inputs[1:] or scale.node.op.name != "constant":
        return False
    return bool(1e-30 < scale.node.op.evaluate() < 1e30)


def _taken(r: Rewriter, node: Node, x: Value) -> Value:
    """Slice or look up `x` as the node does, in the narrow type in which it is stored."""
    if isinstance(x.node.op, UnpackNibbles | Cast):
        return x.node.op(_taken(r, node, r.value(x.node.inputs[0])))
    return node.op(x, *r.values(node)[1:])


def _reshaped(node: Node, op: Dequantize, q: Value, *parameters: Value) -> Value | None:
    """Return a reshape of dequantized integers as a `dequantize` of reshaped integers.

    Return None if the scales cannot follow the new shape, or if the integers are packed in 4 bits.
    """
    shape, scales = node.type.shape, parameters[0].shape
    if isinstance(q.node.op, UnpackNibbles) or not shape:
        return None
    if not op.block and product(scales) == 1:
        return Dequantize()(q.reshape(shape), *(x.reshape(()) for x in parameters))
    if not op.block and product(scales) == scales[0] == shape[0]:  # a scale for each filter, or each sample
        return Dequantize()(q.reshape(shape), *(x.along(0, len(shape)) if x.rank else x for x in parameters))
    if scales[:-1] == q.shape[:-1] and shape[-1] == q.shape[-1] and (not op.block or op.axis == q.rank - 1):
        by_row = dataclasses.replace(op, axis=len(shape) - 1) if op.block else Dequantize()
        return by_row(q.reshape(shape), *(x.reshape(*shape[:-1], scales[-1]) if x.rank else x for x in parameters))
    return None
