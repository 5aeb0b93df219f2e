"""Makes each product with a constant matrix a 1x1 convolution, whose template reads a packed filter."""

from __future__ import annotations

import numpy as np

from graphc.backend.segments import PACKED_BYTES
from graphc.ir import Graph, Lazy, Node, Value, Weight, ceil_div, f32, product, static
from graphc.ir.lazy import recipe
from graphc.ops.matmul import Gemm, MatMul
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite
from graphc.targets.cpu.filters import PANEL, PackedConv, PackFilter

FEWEST_ROWS = 6  # with fewer, the time goes into reading the matrix, and the stock kernel does that as well


@register_pass(optional=True)
def pack_matrices(graph: Graph, log: PassLog) -> Graph:
    """Its bias, activation and residual can then fuse with it, which they cannot with a stock kernel."""

    def rule(r: Rewriter, node: Node) -> Value | None:
        op = node.op
        if not isinstance(op, Gemm | MatMul) or node.type.dtype is not f32 or getattr(op, "trans_a", False):
            return None
        (x, w, *bias), rows = r.values(node), product(node.type.shape[:-1])
        if not isinstance(w.node.op, Weight) or w.rank != 2 or not 0 < w.type.nbytes <= PACKED_BYTES:
            return None
        if isinstance(rows, int) and rows < FEWEST_ROWS:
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
    """A filter has a row for each column of the product."""
    type = f32[ceil_div(pack.filters, PANEL), 1, matrix.type.shape[1 if is_filter else 0], PANEL]
    return Lazy(type, lambda: np.asarray(pack.pack(matrix.load() if is_filter else matrix.load().T)))
