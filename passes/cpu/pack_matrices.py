"""Makes each product with a constant matrix a 1x1 convolution, whose template reads a packed filter."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from graphc.backend.segments import PACKED_BYTES
from graphc.ir import Array, Graph, Lazy, Node, Value, Weight, ceil_div, f32, product, static
from graphc.ir.lazy import piece_rows, recipe, row_spans
from graphc.ops.matmul import Gemm, MatMul
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite
from graphc.targets.cpu.filters import PANEL, PackedConv, PackFilter

# A large matrix that something else reads too would exist twice. That pays only for these numbers of rows: one row
# reads the matrix as it is, and with more rows the time to turn its blocks hardly counts.
ROWS_FOR_A_COPY = range(2, 257)


@register_pass(optional=True)
def pack_matrices(graph: Graph, log: PassLog) -> Graph:
    """The template then reads the matrix in order, and need not copy its blocks on each run."""
    users = graph.users()

    def rule(r: Rewriter, node: Node) -> Value | None:
        op = node.op
        if not isinstance(op, Gemm | MatMul) or node.type.dtype is not f32 or getattr(op, "trans_a", False):
            return None
        (x, w, *bias), rows = r.values(node), product(node.type.shape[:-1])
        if not isinstance(w.node.op, Weight) or w.rank != 2 or node.has_empty_value:
            return None
        is_shared = w.type.nbytes > PACKED_BYTES and any(user.op != op for user in users[r.original.inputs[1]])
        if is_shared and isinstance(rows, int) and rows not in ROWS_FOR_A_COPY:
            return None
        log.applied["product"] += 1
        data, is_filter = r.weights[w.node.op.key], getattr(op, "trans_b", False)
        columns, depth = static(w.shape if is_filter else w.shape[::-1])
        pack = PackFilter((1, 1), (0, 0, 0, 0), (1, 1), (1, 1), filters=columns)
        packed = _packed_matrix(pack, data, is_filter)
        key = f"{w.node.op.key}@{'direct' if is_filter else 'turned'}"
        y = PackedConv(**vars(pack))(x.reshape(1, 1, rows, depth), r.weight(key, packed)).reshape(node.type.shape)
        return y + bias[0] if bias else y

    return rewrite(graph, rule)


@recipe
def _packed_matrix(pack: PackFilter, matrix: Lazy, is_filter: bool) -> Lazy:
    """Pack a matrix a few panels at a time, so that it is never in memory whole.

    A filter has a row for each column of the product. Any other matrix is read once for each PACKED_BYTES of it.
    """
    type = f32[ceil_div(pack.filters, PANEL), 1, matrix.type.shape[1 if is_filter else 0], PANEL]

    def filters(count: int) -> Iterator[Array]:
        if is_filter:
            yield from matrix.pieces(count)
            return
        width = count * max(1, PACKED_BYTES // matrix.type.with_dim(1, count).nbytes)
        for start in range(0, pack.filters, width):
            columns = np.empty((int(matrix.type.shape[0]), min(width, pack.filters - start)), np.float32)
            for (first, end), piece in zip(
                row_spans(matrix.type, piece_rows(matrix.type)), matrix.pieces(), strict=True
            ):
                columns[first:end] = piece[:, start : start + width]
            yield from (columns[:, first : first + count].T for first in range(0, columns.shape[1], count))

    def stream(panels: int) -> Iterator[Array]:
        return map(pack.pack, filters(panels * PANEL))

    return Lazy(type, lambda: np.concatenate(list(stream(piece_rows(type)))), stream)
