"""Makes each product with a constant matrix a 1x1 convolution, whose template reads a packed filter."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from graphc.backend.segments import PACKED_BYTES
from graphc.ir import Array, Graph, Lazy, Node, Value, Weight, bf16, f32, product, static
from graphc.ir.lazy import piece_rows, recipe, row_spans
from graphc.ir.target import Target
from graphc.ops.elementwise import Cast
from graphc.ops.indexing import Gather
from graphc.ops.matmul import Gemm, MatMul
from graphc.passes.lower.bfloat16 import holds_bfloat16, speedup_in_bfloat16
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite
from graphc.targets.cpu.filters import PANEL, PackFilter, packed_rows_key

# A large matrix that something else reads too would exist twice. That pays only for these numbers of rows: one row
# reads the matrix as it is, and with more rows the time to turn its blocks hardly counts.
ROWS_FOR_A_COPY = range(2, 257)


@register_pass(optional=True)
def pack_matrices(graph: Graph, log: PassLog, target: Target) -> Graph:
    """Replace each product with a constant matrix with a 1x1 convolution whose filter is packed at compile time.

    The template then reads the matrix in order, and need not copy its blocks on each run. A matrix of over
    `PACKED_BYTES` that something else needs unpacked would exist twice, so it is packed only if the number of rows is
    open or in `ROWS_FOR_A_COPY`.
    """
    users = graph.users()

    def readers(matrix: Node) -> list[Node]:
        weight = matrix.inputs[0] if matrix.inputs else matrix
        return [reader for x in users[weight] for reader in (users[x] if isinstance(x.op, Cast) else [x])]

    def rule(r: Rewriter, node: Node) -> Value | None:
        op = node.op
        if not isinstance(op, Gemm | MatMul) or node.type.dtype is not f32 or getattr(op, "trans_a", False):
            return None
        (x, given, *bias), rows = r.values(node), product(node.type.shape[:-1])
        w = r.value(given.node.inputs[0]) if given.node.op == Cast(f32) and holds_bfloat16(given.node) else given
        if not isinstance(w.node.op, Weight) or w.rank != 2 or node.has_empty_value:
            return None
        data, is_filter = r.weights[w.node.op.key], getattr(op, "trans_b", False)
        columns, depth = static(w.shape if is_filter else w.shape[::-1])
        is_shared = w.type.nbytes > PACKED_BYTES and any(
            not _takes_it_packed(x, op) for x in readers(r.original.inputs[1])
        )
        if (is_shared and isinstance(rows, int) and rows not in ROWS_FOR_A_COPY) or (w.dtype is bf16 and depth % 2):
            return None
        log.applied["product"] += 1
        pack = PackFilter((1, 1), (0, 0, 0, 0), (1, 1), (1, 1), filters=columns, has_pairs=w.dtype is bf16)
        key = packed_rows_key(w.node.op.key) if is_filter else f"{w.node.op.key}@turned"
        conv = dataclasses.replace(pack.convolution, in_bfloat16=speedup_in_bfloat16(node, target) > 1)
        packed = r.weight(key, _packed_matrix(pack, data, is_filter))
        y = conv(x.reshape(1, 1, rows, depth), packed).reshape(node.type.shape)
        return y + bias[0] if bias else y

    return rewrite(graph, rule)


def _takes_it_packed(reader: Node, product: Gemm | MatMul) -> bool:
    """Say whether a reader of a product's matrix can use the same packed form.

    An equal product can, and so can a lookup in a matrix whose rows are the filters, which `share-tables` rewrites.
    """
    is_lookup = isinstance(reader.op, Gather) and reader.op.axis == 0 and isinstance(reader.inputs[0].op, Weight)
    return reader.op == product or (is_lookup and product == Gemm(trans_b=True))


@recipe
def _packed_matrix(pack: PackFilter, matrix: Lazy, is_filter: bool) -> Lazy:
    """Return a matrix in packed form, which is made a few panels at a time when it is wanted.

    `is_filter` says that the matrix is `[columns, depth]`, and not `[depth, columns]`.
    """
    type = pack.packed_type(int(matrix.type.shape[1 if is_filter else 0]))

    def stream(panels: int) -> Iterator[Array]:
        return map(pack.pack, filter_pieces(matrix, is_filter, panels * PANEL))

    return Lazy(type, lambda: np.concatenate(list(stream(piece_rows(type)))), stream)


def filter_pieces(matrix: Lazy, is_filter: bool, count: int) -> Iterator[Array]:
    """Yield a product's matrix as arrays `[count, depth]`, with a row for each column of the product.

    The last array may have fewer rows. A matrix that `is_filter` is `[columns, depth]` already. Any other is
    `[depth, columns]`, and is read once for each `PACKED_BYTES` of it.
    """
    if is_filter:
        yield from matrix.pieces(count)
        return
    depth, filters = static(matrix.type.shape)
    width = count * max(1, PACKED_BYTES // matrix.type.with_dim(1, count).nbytes)
    for start in range(0, filters, width):
        columns = np.empty((depth, min(width, filters - start)), matrix.type.dtype.numpy)
        for (first, end), piece in zip(row_spans(matrix.type, piece_rows(matrix.type)), matrix.pieces(), strict=True):
            columns[first:end] = piece[:, start : start + width]
        yield from (columns[:, first : first + count].T for first in range(0, columns.shape[1], count))
