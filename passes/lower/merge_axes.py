"""Brings broadcasts within the number of axes that CUDA's kernels take."""

from __future__ import annotations

import itertools

from graphc.ir import Graph, Node, Value, product
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite
from graphc.targets.cuda.target import has_too_many_axes


@register_pass()
def merge_axes(graph: Graph, log: PassLog) -> Graph:
    """Join neighbouring axes in each elementwise op or broadcast that has more than the 8 axes which CUDA takes.

    Axes are joined where the same operands broadcast along them.
    """

    def rule(r: Rewriter, node: Node) -> Value | None:
        if not has_too_many_axes(node):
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
