"""Writes out the ops that generated kernels compute from elementwise ops and reductions, so that they fuse."""

from __future__ import annotations

import itertools

from graphc.ir import Dim, Graph, Node, Value, Weight, f32, product
from graphc.ops.activations import LogSoftmax, Softmax
from graphc.ops.elementwise import Exp, Log, Pow, Sqrt, Where
from graphc.ops.indexing import GatherElements, ScatterAdd
from graphc.ops.matmul import Gemm, MatMul
from graphc.ops.normalization import BatchNorm, ChannelCentre, LayerNorm, moments
from graphc.ops.reductions import Reduction
from graphc.ops.rotary import Rotary
from graphc.ops.shapes import Broadcast, Concat, Iota, Slice
from graphc.passes.optimize.fold_constants import FREE_BYTES
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, is_splat, operand_at, rewrite
from graphc.targets.fusion.loop_nests import is_cube
from graphc.targets.fusion.roles import reduced_axes

LONGEST_UPDATE = 40  # nodes
EXACT_WHOLE_NUMBERS = 1 << 24  # in float32


@register_pass(part_of="fuse")
def decompose(graph: Graph, log: PassLog) -> Graph:
    """Write out softmax, norms, rotary embeddings and a label's pick as elementwise ops and reductions, which fuse.

    The pass also takes the joined update of small parameters apart, and separates a `gemm` from its bias. It changes
    only float32 nodes.
    """

    def rule(r: Rewriter, node: Node) -> Value | None:
        if node.type.dtype is not f32 or node in r.constants or node.has_empty_value:
            return None
        y = _decomposed(r, node, *r.values(node))
        if y is not None:
            log.applied[node.op.name] += 1
        return y

    return rewrite(graph, rule)


def normalized(op: BatchNorm, x: Value, scale: Value, shift: Value, mean: Value, variance: Value) -> Value:
    """Return a batch norm written out as elementwise ops. The four vectors must already broadcast against `x`."""
    return (x - mean) * (scale / Sqrt()(variance + op.eps)) + shift


def _decomposed(r: Rewriter, node: Node, *operands: Value) -> Value | None:
    """Return the node written with ops that fuse, or None if it has no such form or needs none."""
    match node.op, operands:
        case (Softmax(axis) | LogSoftmax(axis), [x]):
            shifted = x - x.reduce("reduce_max", axis, keepdims=True)
            total = (powers := Exp()(shifted)).sum(axis, keepdims=True)
            return powers * (1 / total) if isinstance(node.op, Softmax) else shifted - Log()(total)
        case (LayerNorm(eps), [x, scale, shift]):
            _, centred, variance = moments(x, tuple(range(x.rank - scale.rank, x.rank)))
            return centred * (1 / Sqrt()(variance + eps)) * scale + shift
        case (Pow(), [x, _]) if is_cube(node):
            return x * x * x
        case (Rotary() as op, [x, cos, sin]):
            return op.without_copies(x, cos, sin)
        case (BatchNorm() as op, [x, *vectors]):
            return normalized(op, x, *(vector.along(1, x.rank) for vector in vectors))
        case (Reduction() as op, [x]) if reduced_axes(node) is None:
            # Each run of adjacent axes in turn, from the last.
            runs = itertools.groupby(enumerate(op.axes), lambda pair: pair[1] - pair[0])
            for axes in reversed([tuple(axis for _, axis in run) for _, run in runs]):
                x = type(op)(axes, keepdims=True)(x)
            return x.reshape(node.type.shape)
        case (ChannelCentre() as op, [x]):  # the last bits of a stock mean depend on the number of threads
            mean = op.expand(x)
            in_runs = _decomposed(r, mean.node, Value(x.emitter, mean.node.inputs[0]))
            return mean if in_runs is None else in_runs
        case (Gemm() as op, [a, b, bias]):
            return op(a, b) + bias
        case (MatMul(), [a, b]) if b.rank == 2:
            return Gemm()(a.reshape(product(a.shape[:-1]), a.shape[-1]), b).reshape(node.type.shape)
        case (GatherElements(axis), [x, indices]) if _picks_one_a_row(x, indices, axis):
            return Where()(_is_picked(x, indices), x, -0.0).sum(axis, keepdims=True)
        case (ScatterAdd(axis), [x, indices, updates]) if _picks_one_a_row(x, indices, axis):
            return Where()(_is_picked(x, indices), updates, 0) if _is_zeros(r, x.node) else None
        case (Slice(0, start, count, 1), [x]) if x.rank == 1 and x.node.op.elementwise:
            return _part(r, x.node, start, count, {})
    return None


def _is_zeros(r: Rewriter, node: Node) -> bool:
    if isinstance(node.op, Weight):  # folded
        return node.type.nbytes <= FREE_BYTES and not r.weights[node.op.key].load().any()
    return is_splat(node.inputs[0] if isinstance(node.op, Broadcast) else node, 0)


def _part(r: Rewriter, node: Node, start: Dim, count: Dim, known: dict[Node, Value | None]) -> Value | None:
    """Return a slice of an elementwise expression over joined vectors, computed from just the vectors in that slice.

    `known` is filled with the slice, or None, of each node that is visited, and should start empty. Return None if the
    slice cannot be computed so, or would take over `LONGEST_UPDATE` nodes. Small parameters are joined to spare stock
    kernels. Taken apart, each parameter's update is one generated kernel and needs no copy.
    """
    if node.type.size == 1:
        return r.value(node)
    if isinstance(node.op, Concat):
        whole = operand_at(node, start, count)
        return r.value(whole) if whole else None
    if node not in known and node.op.elementwise and len(known) < LONGEST_UPDATE:
        known[node] = None
        parts = [part for x in node.inputs if (part := _part(r, x, start, count, known)) is not None]
        known[node] = node.op(*parts) if len(parts) == len(node.inputs) else None
    return known.get(node)


def _picks_one_a_row(x: Value, indices: Value, axis: int) -> bool:
    """Say whether the indices pick one element from each row of `x`, as a cross-entropy picks its label's score."""
    classes = x.shape[-1]
    return (
        axis == x.rank - 1
        and indices.shape[-1] == 1
        and isinstance(classes, int)
        and 1 < classes <= EXACT_WHOLE_NUMBERS
    )


def _is_picked(x: Value, indices: Value) -> Value:
    """Return flags that are true at the element of each row of `x` that its index picks.

    A comparison takes the place of an address, so no index can make a kernel stray. `bound-indices` checks the indices.
    """
    index, classes = indices.astype(f32), x.shape[-1]
    return Where()(index < 0, index + classes, index) == x.emitter.emit(Iota(classes)).astype(f32)
