"""Gives products, convolutions and large constant tables 16 bits. All else stays float32."""

from __future__ import annotations

from collections.abc import Sequence

from graphc.ir import DType, Graph, Node, Op, Value, bf16, f32
from graphc.ir.target import Target
from graphc.ops.activations import IsPositive, Relu
from graphc.ops.attention import Attention, AttentionGrad
from graphc.ops.convolution import Convolution
from graphc.ops.elementwise import Add, Cast
from graphc.ops.indexing import Gather
from graphc.ops.matmul import Gemm, MatMul, TransposedMatMul
from graphc.ops.pause import Pause
from graphc.ops.pooling import AvgPool, MaxPool, MaxPoolGrad
from graphc.ops.quantization import Dequantize
from graphc.ops.shapes import Concat, Reshape, Slice, Transpose
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite
from graphc.targets.cpu.microkernels import PAIRS, microkernels_for

LEAST_TABLE_BYTES = 4 << 20
READ_ROUNDED = (Add, IsPositive, MaxPool, MaxPoolGrad, AvgPool)


@register_pass()
def mixed_precision(graph: Graph, log: PassLog, target: Target, dtype: DType = bf16) -> Graph:
    """Cast the operands of float32 products and convolutions to `dtype`, and their results back to float32.

    Large constant tables that a lookup reads are cast too. The pass runs after differentiation, so a gradient's
    products are rounded like any others. In inference with generated kernels on a CPU that has no instructions for
    bfloat16, only constant weights are rounded to that type.
    """
    graph = graph.pruned()
    products = {node for node in graph.nodes if _is_float32_product(node)}
    has_pairs = dtype is bf16 and bool(microkernels_for(target.hardware, PAIRS))
    # With no instructions for bfloat16, rounding an activation only takes time, unless a backward pass is to store it.
    is_inference = not graph.trainable and not graph.has(Pause)
    rounds_only_weights = dtype is bf16 and target.on_cpu and bool(target.generators) and not has_pairs and is_inference
    rounded = set() if rounds_only_weights else _rounded_for_all(graph, products)

    def narrowed(r: Rewriter, node: Node, through: tuple[type[Op], ...] = (Reshape, Transpose)) -> Value:
        """Return the node's value in `dtype`, with the cast moved before the ops in `through`.

        Where the target can, an op that gives the same bits in 16 is computed in 16.
        """
        op, x = node.op, r.value(node)
        if _is_widened(node, dtype):
            return r.value(node.inputs[0])
        commutes = isinstance(op, Relu | MaxPool) or (
            isinstance(op, Add) and all(_is_widened(each, dtype) for each in node.inputs)
        )
        if isinstance(op, through) or (commutes and r.used_once(node) and target.computes(op, dtype)):
            return op(*(narrowed(r, each, through) for each in node.inputs))
        return x.astype(dtype)

    def rule(r: Rewriter, node: Node) -> Value | Sequence[Value] | None:
        if r.original in products:
            log.applied[node.op.name] += 1
            if rounds_only_weights:
                x, w, *bias = r.values(node)
                return node.op(x, narrowed(r, w.node).astype(f32), *bias) if w.node in r.constants else None
            return node.op(*(narrowed(r, x) for x in node.inputs)).astype(f32)
        if isinstance(node.op, Attention | AttentionGrad) and node.type.dtype is f32 and has_pairs:
            count = 3 if isinstance(node.op, Attention) else 4  # its kernel rounds these anyway
            heads = (narrowed(r, x, through=(Reshape, Transpose, Slice)).astype(f32) for x in node.inputs[:count])
            return r.emit_all(node.op, *heads, *r.values(node)[count:])
        if isinstance(node.op, Gather) and node.inputs[0].is_constant and _is_table(node.inputs[0]):
            log.applied["table"] += 1
            table, indices = r.values(node)
            return node.op(table.astype(dtype), indices).astype(f32)
        return narrowed(r, node).astype(f32) if r.original in rounded else None

    return rewrite(graph, rule)


def _is_table(node: Node) -> bool:
    """Say whether the node is a float32 matrix that is large enough to store in 16 bits.

    A smaller matrix may hold angles or positions, which need their digits, and would save little.
    """
    return node.type.dtype is f32 and node.type.rank == 2 and node.type.nbytes >= LEAST_TABLE_BYTES


def _is_widened(node: Node, dtype: DType) -> bool:
    return isinstance(node.op, Cast) and node.inputs[0].type.dtype is dtype


def _is_float32_product(node: Node) -> bool:
    """Say whether the node is a float32 convolution or matrix product whose operands should be rounded to 16 bits.

    An outer product is not: it adds nothing up, and often holds positions, which 16 bits cannot count.
    """
    op = node.op
    if node.type.dtype is not f32 or not isinstance(op, Convolution | Gemm | MatMul | TransposedMatMul):
        return False
    if all(isinstance(x.op, Dequantize) for x in node.inputs[:2]):  # integers are faster still
        return False
    is_transposed = isinstance(op, Gemm | TransposedMatMul) and op.trans_a
    return isinstance(op, Convolution) or node.inputs[0].type.shape[-2 if is_transposed else -1] != 1


def _rounded_for_all(graph: Graph, products: set[Node]) -> set[Node]:
    """Return the activations that a product reads, and that all their other readers can take in 16 bits too.

    So a skip connection and a ReLU's gradient keep no float32 copy. An activation stays exact if an op outside
    `READ_ROUNDED` computes with it.
    """
    exact, multiplied = set(graph.roots), set[Node]()
    for node in reversed(graph.nodes):
        if isinstance(node.op, Reshape | Transpose | Concat):
            reads_exactly = node in exact
        else:
            reads_exactly = node not in products and not isinstance(node.op, READ_ROUNDED)
        if node in products or (node in multiplied and isinstance(node.op, Reshape | Transpose)):
            multiplied.update(node.inputs)
        if reads_exactly:
            exact.update(node.inputs)
    return {node for node in multiplied - exact if isinstance(node.op, Relu | MaxPool | AvgPool)}
