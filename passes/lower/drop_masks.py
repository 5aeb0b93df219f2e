"""Finds the masks of attention that a kernel need not read."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from graphc.ir import Graph, Lazy, Node, Value, boolean, static
from graphc.ir.piecewise import evaluate_in_pieces
from graphc.ops.attention import Attending, Attention, AttentionGrad
from graphc.ops.shapes import Reshape
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite

HIDDEN = -1e38  # beside any other score, one below this weighs nothing


@register_pass(optional=True)
def drop_masks(graph: Graph, log: PassLog) -> Graph:
    """Drop each constant mask of attention that hides nothing, and turn a mask of just the later keys into `causal`."""
    kind_of = cache(lambda mask: _kind_of(mask, graph.weights))

    def rule(r: Rewriter, node: Node) -> Sequence[Value] | None:
        op, operands = node.op, r.values(node)
        if not isinstance(op, Attention | AttentionGrad) or any(x.type.size == 0 for x in operands):
            return None
        place = op.operands.index("rest*")
        mask = op.mask_and_seeds(node.inputs[place:])[0]
        kind = kind_of(mask) if mask in r.constants else None
        if mask is None or kind is None or (kind == "causal" and not _hides_later_keys(op, mask, *operands[:2])):
            return None
        log.applied[kind] += 1
        del operands[place]
        return r.emit_all(dataclasses.replace(op, causal=op.causal or kind == "causal"), *operands)

    return rewrite(graph, rule) if graph.has(Attention, AttentionGrad) else graph


def _hides_later_keys(op: Attending, mask: Node, q: Value, k: Value) -> bool:
    """Say whether a lower-triangular mask acts as `causal`.

    It must have a row for each query and a column for each key. With a bool mask, the score `op.fill` that replaces the
    hidden ones must also be at most `HIDDEN`.
    """
    return mask.type.shape[2:] == (q.shape[2], k.shape[2]) and (mask.type.dtype is not boolean or op.fill <= HIDDEN)


def _kind_of(mask: Node, weights: Mapping[str, Lazy]) -> str | None:
    """Return "none" if a constant mask changes no score, and "causal" if it hides exactly the upper triangle.

    A causal mask keeps the lower triangle as it is. For any other mask, return None.
    """
    (queries, keys), kinds, done = static(mask.type.shape[2:]), {"none", "causal"}, 0
    while isinstance(mask.op, Reshape) and mask.inputs[0].type.shape[-1:] == (keys,) and mask.inputs[0].type.rank > 1:
        mask = mask.inputs[0]  # so that it is cut between its rows
    for piece in evaluate_in_pieces(mask, weights):
        rows = piece.reshape(-1, keys)
        kept, hidden = (rows, ~rows) if rows.dtype == bool else (rows == 0, rows <= HIDDEN)
        is_earlier = np.arange(keys) <= np.arange(done, done + len(rows))[:, None] % queries
        if not kept.all():
            kinds.discard("none")
        if not np.where(is_earlier, kept, hidden).all():
            kinds.discard("causal")
        done += len(rows)
    return "none" if "none" in kinds else next(iter(kinds), None)
