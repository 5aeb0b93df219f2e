"""Sums gradients over the ranks in a few large messages, each of which travels while the backward pass goes on."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from graphc.ir import DType, Emitter, Graph, Node, Origin, Value, ancestors
from graphc.ops.collectives import AllReduce, AllReduceStart, AllReduceWait
from graphc.ops.shapes import join_flat, split_flat
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog
from graphc.passes.train.apply_updates import SMALL
from graphc.passes.train.autodiff import GRAD

BUCKET_BYTES = 2 << 20
ALIGNED = 64  # bytes; members of a multiple of this go first, so that joining and parting them copies nothing


class _Kind(NamedTuple):
    """Gradients share a bucket only if they agree in all these fields."""

    stride: int
    ranks: int
    dtype: DType  # in which they are summed
    is_small: bool


@register_pass()
def bucket_gradients(graph: Graph, log: PassLog, bucket_bytes: int = BUCKET_BYTES) -> Graph:
    """Join the gradients' all-reduces into buckets of `bucket_bytes` or more, each of which travels as one message.

    A bucket starts when it is full, and is waited for when the next bucket has started. The last buckets may be
    smaller. Messages that no gradient needs, such as those for the outputs, go last: each would make the ranks meet.
    """
    deferred = [node for node in graph.nodes if isinstance(node.op, AllReduce) and node.op.deferred]
    needed = ancestors([*deferred, *(node for name, node in graph.outputs.items() if name.endswith(GRAD))])
    emitter = Emitter()
    new: dict[Node, Value] = {}
    filling: defaultdict[_Kind, list[Node]] = defaultdict(list)
    flying: list[tuple[list[Node], Value]] = []
    ending = False
    held: list[Node] = []  # nodes that wait for a bucket, in order

    def start(group: _Kind) -> None:
        members = sorted(filling.pop(group), key=lambda node: node.type.nbytes % ALIGNED != 0)
        emitter.origin = Origin(scope="gradient bucket")
        parts = (new[node.inputs[0]].astype(group.dtype) for node in members)
        flying.append((members, AllReduceStart(group.stride, group.ranks)(join_flat(parts))))
        log.applied["bucket"] += 1

    def finish() -> None:
        members, started = flying.pop(0)
        assert isinstance(started.node.op, AllReduceStart)
        emitter.origin = started.node.origin
        total = AllReduceWait(started.node.op.stride, started.node.op.count)(started)
        for node, part in zip(members, split_flat(total, (node.type for node in members)), strict=True):
            new[node] = part.astype(node.type.dtype)
        retry()

    def retry() -> None:
        waiting, held[:] = held[:], []
        for node in waiting:
            add(node)

    def add(node: Node) -> None:
        if not all(x in new for x in node.inputs) or (node.op.communicates and node not in needed and not ending):
            held.append(node)
        elif isinstance(node.op, AllReduce) and node.op.deferred:
            # Small parameters are updated last, and would keep a large bucket alive until then.
            is_small = int(node.type.size) <= SMALL
            filling[_Kind(node.op.stride, node.op.count, node.type.dtype.accumulator, is_small)].append(node)
        else:
            emitter.origin = node.origin
            new[node] = emitter.emit(node.op, *(new[x] for x in node.inputs))

    for node in graph.nodes:
        add(node)
        for group in [
            group for group, members in filling.items() if sum(x.type.nbytes for x in members) >= bucket_bytes
        ]:
            start(group)
            if len(flying) > 1:
                finish()
    while filling or flying:
        for group in list(filling):
            start(group)
        finish()
    ending = True
    retry()
    return graph.mapped(emitter.nodes, {old: value.node for old, value in new.items()})
