"""The limits of onnxruntime's CUDA kernels: they index with int32, and keep a broadcast's strides in arrays of 8."""

from __future__ import annotations

import itertools

from graphc.errors import GraphcError
from graphc.ir import Graph, Node, Value, product
from graphc.ops.shapes import Broadcast
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import Log, Rewriter, rewrite
from graphc.plan import Plan

MOST_ELEMENTS = 2**31 - 1
MOST_AXES = 8


class TooManyElementsError(GraphcError):
    pass


def _has_too_many_axes(node: Node) -> bool:
    return (node.op.elementwise or isinstance(node.op, Broadcast)) and node.type.rank > MOST_AXES


@register_pass()
def merge_axes(graph: Graph, log: Log) -> Graph:
    """In an elementwise op of too many axes, join the neighbouring axes along which the same operands broadcast."""

    def rule(r: Rewriter, node: Node) -> Value | None:
        if not _has_too_many_axes(node):
            return None
        log.applied[node.op.name] += 1
        shape = node.type.shape
        padded = [(1,) * (len(shape) - x.type.rank) + x.type.shape for x in node.inputs]
        axes = [axis for axis, dim in enumerate(shape) if dim != 1]
        runs = [list(run) for _, run in itertools.groupby(axes, lambda axis: [x[axis] == 1 for x in padded])]
        result, *merged = ([product(dims[axis] for axis in run) for run in runs] for dims in (shape, *padded))
        operands = [x.reshape(dims) for x, dims in zip(r.values(node), merged, strict=True)]
        return node.op.part(node.type.with_shape(result))(*operands).reshape(shape)

    return rewrite(graph, rule)


def check_cuda_limits(plan: Plan) -> None:
    for node in plan.kernels:
        largest = max((x.type for x in (node, *node.reads)), key=lambda type: int(type.size))
        if int(largest.size) > MOST_ELEMENTS and not node.op.communicates:
            raise TooManyElementsError(
                f"{node.describe()} has a tensor {largest}, and a CUDA kernel takes fewer than 2^31 elements",
                notes=["use a smaller batch, or the CPU"],
            )
        if _has_too_many_axes(node):
            raise GraphcError(f"{node.describe()} broadcasts to {node.type}, and CUDA takes at most {MOST_AXES} axes")
