"""Converts ONNX's cross-entropy and negative log-likelihood losses."""

from __future__ import annotations

from graphc.frontend.library.functions import as_indices, gather, log_softmax, where
from graphc.frontend.library.losses import LEAST_SHARE, Reduction
from graphc.frontend.onnx_import.context import OnnxNode
from graphc.frontend.onnx_import.registry import converts
from graphc.ir import Value, boolean
from graphc.ops.activations import Clip
from graphc.ops.collectives import MeanOverRanks
from graphc.ops.indexing import GatherElements


@converts("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss", outputs=2)
def loss(n: OnnxNode, *, ignore_index: int | None = None, reduction: Reduction = "mean") -> list[Value]:
    x, label = n.input(), as_indices(n.input(1))
    scores = x.astype(x.dtype.accumulator)
    scores = log_softmax(scores, 1) if n.op_type == "SoftmaxCrossEntropyLoss" else scores
    ignored = n.b.full(boolean[label.shape], 0) if ignore_index is None else label == ignore_index
    label = label if ignore_index is None else where(ignored, 0, label)
    weights = where(ignored, 0, gather(n.input(2, "constant"), label) if n.has(2) else n.b.constant(1, x.dtype))
    weights = weights.astype(scores.dtype)
    losses = where(ignored, 0, -GatherElements(1, wraps=False)(scores, label[:, None])[:, 0]) * weights
    if reduction == "mean" and n.b.is_step:  # as in `cross_entropy`: over all ranks, and 0 if no row counts
        losses = losses.mean() / Clip(min=LEAST_SHARE)(MeanOverRanks()(weights.mean()))
    elif reduction != "none":
        losses = losses.sum() / weights.sum() if reduction == "mean" else losses.sum()
    return [losses.astype(x.dtype), scores.astype(x.dtype)]
