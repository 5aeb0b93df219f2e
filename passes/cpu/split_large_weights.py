"""Cuts a product with a large constant matrix into parts whose weights onnxruntime can pack."""

from __future__ import annotations

from collections import Counter

import numpy as np

from graphc.backend.segments import PACKED_BYTES
from graphc.ir import Array, Graph, Lazy, Node, Value, Weight, f32, product
from graphc.ir.lazy import recipe
from graphc.ops.matmul import Gemm, MatMul
from graphc.ops.shapes import Concat
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite

# A kernel packs a weight again on each run, unless it is a constant that was packed once. With fewer rows it does not
# pack at all. With more, that time hardly counts, and joining the parts would hold a large result twice.
ROWS = range(2, 257)
LEAST_SHARE = 0.25  # of all products' weights; for a smaller one, packing saves too little to hold the result twice
MOST_PARTS = 512  # each is a kernel to compile, and a pass over the matrix to load
COLUMN_STEP = 128  # the kernels work on panels of this many columns


@register_pass(optional=True)
def split_large_weights(graph: Graph, log: PassLog) -> Graph:
    """Cut each product with a constant matrix of over `PACKED_BYTES` into parts that onnxruntime can pack.

    A weight exists twice while it is packed, so a large weight, such as a language model's head, is packed only in
    parts. The number of rows must be open or in `ROWS`. The matrix must hold `LEAST_SHARE` of all products' weights,
    and no other product may read it.
    """
    products = Counter(x for node in graph.nodes if isinstance(node.op, Gemm | MatMul) for x in node.inputs)
    total_bytes = sum(x.type.nbytes for x in products if x.is_constant)

    def rule(r: Rewriter, node: Node) -> Value | None:
        if not isinstance(node.op, Gemm | MatMul) or node.type.dtype is not f32:
            return None
        (x, w, *bias), rows = r.values(node), product(node.type.shape[:-1])
        if not isinstance(w.node.op, Weight) or w.rank != 2 or w.type.nbytes <= PACKED_BYTES:
            return None
        if products[r.original.inputs[1]] > 1 or (isinstance(rows, int) and rows not in ROWS):
            return None
        if w.type.nbytes < LEAST_SHARE * total_bytes:
            return None
        axis = 0 if isinstance(node.op, Gemm) and node.op.trans_b else 1
        key, columns = w.node.op.key, int(w.shape[axis])
        width = PACKED_BYTES // w.type.with_dim(axis, COLUMN_STEP).nbytes * COLUMN_STEP
        if not width or columns > MOST_PARTS * width:
            return None
        log.applied["product"] += 1
        parts = []
        for start in range(0, columns, width):
            stop = min(start + width, columns)
            part = r.weight(f"{key}@{axis}:{start}:{stop}", _part_of_matrix(r.weights[key], axis, start, stop))
            parts.append(node.op(x, part, *(each[start:stop] for each in bias)))
        return Concat(node.type.rank - 1)(*parts)

    return rewrite(graph, rule)


@recipe
def _part_of_matrix(matrix: Lazy, axis: int, start: int, stop: int) -> Lazy:
    """Return the rows or columns from `start` to `stop`, which are read without holding the whole matrix in memory."""

    def load() -> Array:
        kept, row = [], 0
        for piece in matrix.pieces():
            kept.append(np.array(piece[:, start:stop] if axis else piece[max(start - row, 0) : stop - row]))
            row += len(piece)
            if not axis and row >= stop:
                break
        return np.concatenate(kept)

    return Lazy(matrix.type.with_dim(axis, stop - start), load)
