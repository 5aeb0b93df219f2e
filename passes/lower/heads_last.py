"""Gives attention the form of its generated kernels."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from graphc.ir import Graph, Lazy, Node, Value, boolean, f32, static
from graphc.ir.piecewise import evaluate_in_pieces
from graphc.ops.attention import Attending, Attention, AttentionGrad
from graphc.ops.shapes import Reshape
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite
from graphc.targets.fusion.attention import AttentionGradLast, AttentionLast

HIDDEN = -1e38  # beside any other score, one below this weighs nothing


@register_pass(optional=True)
def heads_last(graph: Graph, log: PassLog) -> Graph:
    """`simplify` then cancels the transposes against those that split and join the heads.

    A constant mask that hides nothing is dropped, and one that hides just the later keys becomes `causal`.
    """
    kind_of = cache(lambda mask: _kind_of(mask, graph.weights))

    def rule(r: Rewriter, node: Node) -> Sequence[Value] | None:
        op, operands = node.op, r.values(node)
        if not isinstance(op, Attention | AttentionGrad):
            return None
        if node.type.dtype is not f32 or any(x.type.size == 0 for x in operands):
            log.declined.append(f"{node.describe()}: no template takes {node.type}")
            return op.expand_all(*operands) if isinstance(op, AttentionGrad) else [op.expand(*operands)]
        last = (AttentionLast if isinstance(op, Attention) else AttentionGradLast)(**vars(op))
        mask = op.mask_and_seeds(node.inputs[last.swapped :])[0]
        kind = kind_of(mask) if mask in r.constants else None
        if kind == "none" or (mask and kind == "causal" and _hides_later_keys(op, mask, *operands[:2])):
            last = dataclasses.replace(last, causal=op.causal or kind == "causal")
            del operands[last.swapped]
        log.applied[op.name] += 1
        return last.in_place_of_usual(*operands)

    return rewrite(graph, rule)


def _hides_later_keys(op: Attending, mask: Node, q: Value, k: Value) -> bool:
    """Given that the mask is a lower triangle."""
    return mask.type.shape[2:] == (q.shape[2], k.shape[2]) and (mask.type.dtype is not boolean or op.fill <= HIDDEN)


def _kind_of(mask: Node, weights: Mapping[str, Lazy]) -> str | None:
    """It is "none" if it changes no score, and "causal" if it keeps the lower triangle as it is and hides the rest."""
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
