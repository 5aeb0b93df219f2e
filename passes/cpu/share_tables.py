"""Looks rows up in a matrix that is packed for a product, so that a table which both read is stored once."""

from __future__ import annotations

import numpy as np

from graphc.ir import Graph, Node, Value, Weight, i64, static
from graphc.ops.elementwise import Div
from graphc.ops.indexing import Gather
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite
from graphc.targets.cpu.filters import PANEL, packed_rows_key


@register_pass(optional=True)
def share_tables(graph: Graph, log: PassLog) -> Graph:
    """A language model's last layer often multiplies by its table of embeddings. The indices are checked by now."""
    weights = {node.op.key: node for node in graph.pruned().nodes if isinstance(node.op, Weight)}

    def rule(r: Rewriter, node: Node) -> Value | None:
        table = node.inputs[0] if isinstance(node.op, Gather) and node.op.axis == 0 else node
        if table is node or not isinstance(table.op, Weight) or table.type.rank != 2:
            return None
        (rows, depth), packed = static(table.type.shape), weights.get(packed_rows_key(table.op.key))
        in_word = 4 // table.type.dtype.numpy.itemsize
        if not packed or packed.type.dtype is not table.type.dtype or depth % in_word:
            return None
        log.applied["lookup"] += 1
        indices, count = r.value(node.inputs[1]).astype(i64) % rows, depth // in_word
        first_words = Div()(indices, PANEL) * (count * PANEL) + indices % PANEL
        words = r.weight(packed_rows_key(table.op.key), graph.weights[packed_rows_key(table.op.key)]).reshape(
            -1, in_word
        )
        return Gather(0)(words, first_words.reshape(*indices.shape, 1) + np.arange(count) * PANEL).reshape(
            node.type.shape
        )

    return rewrite(graph, rule)
