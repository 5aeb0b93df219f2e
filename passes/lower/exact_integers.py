"""Rewrites the integer ops that onnxruntime's kernels get wrong, with ops that they get right.

Its int64 maxima, minima and signs compare the low halves as signed. Its reductions go through doubles and saturate.
Dividing the lowest integer by -1 kills the process.
"""

from __future__ import annotations

import math

from graphc.ir import Graph, Node, Value, boolean, i32, i64, product
from graphc.ir.interpreter import evaluate
from graphc.ops.elementwise import Cast, Div, Maximum, Minimum, Mod, Sign, Where
from graphc.ops.reductions import ReduceExtreme, ReduceSum
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite

DOUBLE_BITS = 53  # a double holds every integer of this many bits
MOST_OPEN_TERMS = 2**31  # taken for a sum whose length a portable file leaves open


@register_pass()
def exact_integers(graph: Graph, log: PassLog) -> Graph:
    """Rewrite integer sums, divisions, maxima, minima and signs so that onnxruntime computes them exactly.

    The results are NumPy's in the same type, so they wrap around. The pass expects an expanded graph.
    """

    def rule(r: Rewriter, node: Node) -> Value | None:
        if node.type.dtype not in (i32, i64):
            return None
        result = _exact(r, node)
        if result is not None:
            log.applied[node.op.name] += 1
        return result

    return rewrite(graph, rule)


def _exact(r: Rewriter, node: Node) -> Value | None:
    """Return an exact form of an int32 or int64 node, or None if onnxruntime's kernel is exact already."""
    op, operands = node.op, r.values(node)
    if isinstance(op, Div | Mod) and _may_be_minus_one(r, node.inputs[1]):
        a, b = operands
        negates = b == -1
        result = op(a, Where()(negates, 1, b))
        return Where()(negates, -a, result) if isinstance(op, Div) else result
    if isinstance(op, ReduceSum) and not _is_flag(node.inputs[0]):
        return _sum_in_limbs(op, operands[0])
    if node.type.dtype is not i64:
        return None
    match op, operands:
        case Maximum(), [a, b]:
            return Where()(a < b, b, a)
        case Minimum(), [a, b]:
            return Where()(b < a, b, a)
        case Sign(), [x]:
            return (x > 0).astype(i64) - (x < 0).astype(i64)
        case ReduceExtreme() as extreme, [x] if not _is_flag(x.node):
            return _extreme_in_halves(extreme, x)
    return None


def _may_be_minus_one(r: Rewriter, node: Node) -> bool:
    return node not in r.constants or bool((evaluate([node], r.weights)[0] == -1).any())


def _is_flag(node: Node) -> bool:
    return isinstance(node.op, Cast) and node.inputs[0].type.dtype is boolean


def _split_off(x: Value, bits: int) -> tuple[Value, Value]:
    """Return `high` and `low` for which x = high * 2^bits + low, and 0 <= low < 2^bits."""
    low = x % 2**bits
    return Div()(x - low, 2**bits), low


def _sum_in_limbs(op: ReduceSum, x: Value) -> Value:
    """Return an exact integer sum, by adding so few bits of each term at a time that their sum fits a double."""
    count = product(x.shape[axis] for axis in op.axes)
    limb_bits = DOUBLE_BITS - (count if isinstance(count, int) else MOST_OPEN_TERMS).bit_length()
    magnitude_bits = 8 * x.dtype.numpy.itemsize - 1
    rest, limbs = x.astype(i64), []
    for _ in range(math.ceil(magnitude_bits / limb_bits) - 1):
        rest, low = _split_off(rest, limb_bits)
        limbs.append(low)
    total = op(rest)
    for low in reversed(limbs):
        total = total * 2**limb_bits + op(low)
    return total.astype(x.dtype)


def _extreme_in_halves(op: ReduceExtreme, x: Value) -> Value:
    """Return an exact maximum or minimum of int64 values, from two reductions over int32 halves.

    The first finds the best high half, and the second the best low half among the elements that have it.
    """
    high, low = _split_off(x, 32)
    high, low = high.astype(i32), (low - 2**31).astype(i32)
    best_high = op(high)
    candidates = Where()(high == best_high.reshape(op.kept(x.type).shape), low, op.identity(i32))
    return best_high.astype(i64) * 2**32 + (op(candidates).astype(i64) + 2**31)
