"""Gives each rank the whole model for its own rows of the batch, so that the model's own reductions stay local."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from graphc.ir import Assign, Emitter, Graph, Input, Node, Origin, Value, ancestors
from graphc.ir.keys import RANDOM, RESERVED
from graphc.ops.collectives import AllGather, AllReduce, FromFirst, MeanOverRanks, Shared
from graphc.ops.shapes import join_flat, split_flat
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog

RANDOM_STRIDE = 1 << 24  # between the ranks' counters of random draws, which go up by one a step


@register_pass()
def replicate(
    graph: Graph,
    log: PassLog,
    rank: int = 0,
    shares: tuple[int, ...] = (1, 1),
    batch_axes: Mapping[str, int] | None = None,
    weights: Mapping[str, float] | None = None,
    inputs: Collection[str] = (),
) -> Graph:
    """Add the collectives of data parallelism to a graph that was traced for this rank's share of the rows.

    Statistics over the batch stay local. `shares` holds each rank's number of rows; a rank with none runs one row,
    which counts for nothing. An output in `batch_axes` is gathered along that axis, and an output in `weights` is
    multiplied by that weight and summed over the ranks. Any other output follows rank 0, as does the state. The
    gradients of `inputs` are summed, like those of parameters.
    """
    batch_axes, weights = batch_axes or {}, weights or {}
    emitter, world = Emitter(), (1, len(shares))
    emitter.weights = dict(graph.weights)
    made: dict[Node, Value] = {}
    read: dict[Node, Value] = {}
    summed = ancestors(graph.outputs[name] for name in weights)
    for node in graph.nodes:
        emitter.origin, key = node.origin, graph.versions.get(node)
        if isinstance(node.op, Assign):
            y = emitter.assign(made[node.inputs[0]], read[node.inputs[1]])
        elif key is not None:
            y = emitter.variable(key, graph.weights[key], getattr(node.op, "trainable", False))
        elif isinstance(node.op, MeanOverRanks) and node in summed:
            y = AllReduce(*world)(read[node.inputs[0]] * (shares[rank] / sum(shares)))
        else:
            y = emitter.emit(node.op, *(read[x] for x in node.inputs))
        made[node] = y
        if key == RANDOM and node.inputs:
            y = y + rank * RANDOM_STRIDE
        elif y.dtype.is_float and (key is not None or (isinstance(node.op, Input) and node.op.key in inputs)):
            y = Shared(*world)(y)
        read[node] = y
    emitter.origin = Origin(scope="state from rank 0")
    drifted = [made[node] for key, node in graph.updates.items() if not key.startswith(RESERVED)]
    for dtype in dict.fromkeys(x.dtype for x in drifted):
        group = [x for x in drifted if x.dtype is dtype]
        parts = split_flat(FromFirst(*world)(join_flat(group)), [x.type for x in group])
        for x, part in zip(group, parts, strict=True):
            emitter.assign(x, part)
        log.applied["state from rank 0"] += len(group)
    outputs = {}
    for name, node in graph.outputs.items():
        emitter.origin, y = node.origin, read[node]
        if name in batch_axes:
            y = gather_rows(y, batch_axes[name], rank, shares)
        elif name in weights:
            y = AllReduce(*world)(y * weights[name])
        else:
            y = FromFirst(*world)(y)
        outputs[name] = y.node
    return emitter.finish(graph.name, outputs, graph.metadata).pruned()


def gather_rows(x: Value, axis: int, rank: int, shares: tuple[int, ...]) -> Value:
    """Return all ranks' rows of `x`, joined along `axis`.

    `shares` holds each rank's number of rows. A rank whose share is 0 still has one row in `x`, but contributes none.
    """
    each = int(x.shape[axis]) // max(shares[rank], 1)
    own = x.swap_axes(0, axis).slice(0, 0, each * shares[rank])
    return AllGather(1, len(shares), tuple(each * share for share in shares), rank)(own).swap_axes(0, axis)
