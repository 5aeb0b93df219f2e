"""Computes an op in a wider element type where the target has no kernel for its own."""

from collections.abc import Sequence

from graphc.ir import DType, Graph, Node, Value, bf16, i64, u32, u64
from graphc.ir.body import Body
from graphc.ir.target import Target
from graphc.ops.convolution import Convolution
from graphc.ops.elementwise import Extreme
from graphc.ops.fused import Fused
from graphc.ops.matmul import Gemm, MatMul, TransposedMatMul
from graphc.ops.ordering import TopK
from graphc.ops.reductions import ArgMax, ReduceExtreme
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite
from graphc.targets.fusion.channels_last import Anchor

PRODUCTS = (Convolution, Gemm, MatMul, TransposedMatMul)
SIGN_BIT = -(2**63)


@register_pass()
def widen(graph: Graph, log: PassLog, target: Target) -> Graph:
    """Compute each op in a wider element type where the target has no kernel for its own.

    Each op's result is rounded or wrapped to its own type again. The pass runs before ops expand, so that happens once
    for each op. A widened op reads another's floats before that rounding, as in onnxruntime, unless it jumps at exact
    values or is a product that the CPU may compute in bfloat16.
    """
    unrounded: dict[Node, Value] = {}

    def rule(r: Rewriter, node: Node) -> Value | Sequence[Value] | None:
        narrow = {x.type.dtype for x in node.reads if not target.computes(node.op, x.type.dtype)}
        if not narrow or isinstance(node.op, Anchor):  # which takes its own types, and expands to ops on floats
            return None
        log.applied[node.op.name] += 1
        if isinstance(node.op, Fused):
            body = Body(widen(node.op.body.graph, PassLog(), target))
            return r.emit_all(Fused(body), *r.values(node))
        if u64 in narrow and isinstance(node.op, Extreme | ReduceExtreme | ArgMax | TopK):
            return _in_order(r, node)

        def widened(x: Value) -> Value:
            is_exact = node.op.stepwise or (x.dtype is bf16 and isinstance(node.op, PRODUCTS))
            return unrounded[x.node] if x.node in unrounded and not is_exact else x.astype(_wider(x.dtype))

        wide = r.emit_all(node.op, *(widened(x) if x.dtype in narrow else x for x in r.values(node)))
        results = [y.astype(type.dtype) for y, type in zip(wide, node.types, strict=True)]
        unrounded.update((result.node, y) for result, y in zip(results, wide, strict=True) if y.dtype.is_float)
        return results

    return rewrite(graph, rule)


def _wider(dtype: DType) -> DType:
    """Return the type in which to compute in place of `dtype`.

    An i64 cannot hold every u64, but sums and products wrap to the same bits.
    """
    return i64 if dtype in (u32, u64) else dtype.accumulator


def _in_order(r: Rewriter, node: Node) -> list[Value]:
    """Compute an op that orders u64 values, such as a maximum, in i64, and return its results.

    With the sign bit flipped, the i64 values are in the order of the u64 values.
    """
    results = r.emit_all(node.op, *(x.astype(i64) + SIGN_BIT for x in r.values(node)))
    return [(y + SIGN_BIT).astype(u64) if type.dtype is u64 else y for y, type in zip(results, node.types, strict=True)]
