"""Looks rows up in a matrix that is packed for a product, so that a table which both read is stored once."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from graphc.ir import Array, Graph, Lazy, Node, Value, Weight, f32, i64, static, u8
from graphc.ir.lazy import recipe
from graphc.ops.elementwise import Div
from graphc.ops.indexing import Gather
from graphc.ops.quantization import UNSIGNED_ZERO, RoundToByte
from graphc.passes.optimize.fold_constants import FREE_BYTES
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite
from graphc.targets.cpu.filters import PANEL, packed_rows_key
from graphc.targets.cpu.integer_products import WORD


@register_pass(optional=True)
def share_tables(graph: Graph, log: PassLog) -> Graph:
    """Make each lookup read its rows from the packed form of its table, if a product has packed that table.

    A language model's last layer often multiplies by its table of embeddings, which is then stored once. The pass
    expects the indices to be checked already.
    """
    graph = graph.pruned()
    weights = {node.op.key: node for node in graph.nodes if isinstance(node.op, Weight)}
    lookups = {node: packed for node in graph.nodes if (packed := _packed_table(node, weights))}

    def words_of(r: Rewriter, packed: Node) -> Value:
        """Return a packed matrix as a stored list of words, which a product's kernel views in its own shape."""
        assert isinstance(packed.op, Weight)
        return r.weight(f"{packed.op.key}@words", _as_words(graph.weights[packed.op.key]))

    def rule(r: Rewriter, node: Node) -> Value | None:
        if r.original in lookups.values():
            return words_of(r, node).reshape(node.type.shape)
        if r.original not in lookups:
            return None
        log.applied["lookup"] += 1
        words, (rows, depth) = words_of(r, lookups[r.original]), static(node.inputs[0].type.shape)
        indices, count = r.value(node.inputs[1]).astype(i64) % rows, depth // int(words.shape[1])
        first = Div()(indices, PANEL) * (count * PANEL) + indices % PANEL
        found = Gather(0)(words, first.reshape(*indices.shape, 1) + np.arange(count) * PANEL).reshape(node.type.shape)
        # Packed bytes are signed, whatever the table's type.
        return RoundToByte(u8)(found.astype(f32), UNSIGNED_ZERO) if node.type.dtype is u8 else found

    return rewrite(graph, rule) if lookups else graph


def _packed_table(node: Node, weights: Mapping[str, Node]) -> Node | None:
    """Return the packed form of the table in which the node looks rows up, from the graph's `weights` by key.

    Return None if there is none, if the table has at most `FREE_BYTES`, or if its rows are not whole words.
    """
    if not isinstance(node.op, Gather) or node.op.axis or not isinstance((table := node.inputs[0]).op, Weight):
        return None
    packed = weights.get(packed_rows_key(table.op.key))
    has_whole_words = table.type.rank == 2 and table.type.with_dim(0, 1).nbytes % WORD == 0
    return packed if has_whole_words and table.type.nbytes > FREE_BYTES else None


@recipe
def _as_words(packed: Lazy) -> Lazy:
    """Return a packed matrix reshaped to one row for each word of `WORD` bytes."""
    in_word = WORD // packed.type.dtype.numpy.itemsize

    def stream(rows: int) -> Iterator[Array]:
        rest = np.empty((0, in_word), packed.type.dtype.numpy)
        for piece in packed.pieces():
            rest = np.concatenate([rest, piece.reshape(-1, in_word)])
            *whole, rest = np.split(rest, range(rows, len(rest) + 1, rows))
            yield from whole
        yield from [rest] if len(rest) else []

    type = packed.type.dtype[packed.type.nbytes // WORD, in_word]
    return Lazy(type, lambda: packed.load().reshape(-1, in_word), stream)
