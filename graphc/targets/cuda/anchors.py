"""Renders `anchor(call, i, y)`, which computes the elements of an anchor from `i` on, and its prologues."""

from __future__ import annotations

import itertools

from graphc.ir import Dim, Graph, Node, static
from graphc.ops.reductions import ReduceMean, Reduction
from graphc.ops.shapes import Concat, Transpose
from graphc.support.errors import GraphcError, require
from graphc.targets.cuda.expressions import Arguments, Lanes, lanes_for
from graphc.targets.cuda.row_loops import reducer
from graphc.targets.fusion.channels_last import PoolLast, ResampleLast, UnpoolLast
from graphc.targets.fusion.rendering import indented
from graphc.targets.fusion.roles import computed_operands, reduced_axes, result_columns, role_of, swapped_axes


def anchor_lanes(body: Graph, anchor: Node) -> int:
    """Return how many adjacent elements each thread takes in a kernel with this anchor.

    A thread's elements must come from adjacent elements of each operand, so a transpose gets one.
    """
    if isinstance(anchor.op, Transpose):
        return 1
    joins = (x for x in (anchor, *anchor.inputs) if isinstance(x.op, Concat))
    return lanes_for(body, result_columns(anchor), *(part.type.shape[-1] for x in joins for part in x.inputs))


def _function(name: str, lines: list[str]) -> str:
    return "\n".join([f"INLINE void {name}(const Call *call, int i, float (&y)[LANES]) {{", *indented(lines), "}", ""])


def _prologue(arguments: Arguments, name: str, node: Node) -> str:
    """Return the CUDA function `name`, which computes the node's elements from `i` on.

    A concatenation gets one more function for each of its operands.
    """
    if not isinstance(node.op, Concat):
        loop = Lanes(arguments, node.type.size)
        value = loop.value(node)
        loop.statements.append(f"y[lane] = {value};")
        return _function(name, loop.lines())
    require(role_of(node), "a kernel joins only columns")
    size, widths = arguments.size, [x.type.shape[-1] for x in node.inputs]
    columns = size(node.type.shape[-1])
    lines = [f"const int row = i / {columns}, column = i % {columns};"]
    for index, (width, end) in enumerate(zip(widths, itertools.accumulate(widths), strict=True)):
        part = f"{name}_{index}(call, row * {size(width)} + column - {size(end - width)}, y)"
        lines.append(f"if (column < {size(end)}) return {part};" if index < len(widths) - 1 else f"{part};")
    parts = [_prologue(arguments, f"{name}_{index}", x) for index, x in enumerate(node.inputs)]
    return "\n".join([*parts, _function(name, lines)])


def prologues(arguments: Arguments, node: Node) -> list[str]:
    """Return the CUDA function `read<index>` for each operand of the anchor that a prologue computes."""
    return [_prologue(arguments, f"read{index}", node.inputs[index]) for index in computed_operands(node)]


def anchor_source(arguments: Arguments, node: Node) -> str:
    """Return the CUDA function `anchor` for this node, after the prologues that it calls.

    An anchor that has no CUDA template, such as a convolution, raises a GraphcError.
    """
    if isinstance(node.op, Concat):
        return _prologue(arguments, "anchor", node)
    return "\n".join([*prologues(arguments, node), _template(arguments, node)])


def _images(node: Node) -> dict[str, Dim]:
    x, y = node.inputs[0].type.shape, node.type.shape
    return {"height": x[1], "width": x[2], "channels": x[3], "result_height": y[1], "result_width": y[2]}


def _template(arguments: Arguments, node: Node) -> str:
    """Fill in the template of a pooling, a resampling, a transpose or a reduction. Any other anchor is an error."""
    op = node.op
    if isinstance(op, PoolLast | UnpoolLast):
        fields = {"taps": op.kernel_shape, "stride": op.strides, "pad": static(op.before), "dilation": op.dilations}
        window = {f"{axis}_{field}": values[i] for field, values in fields.items() for i, axis in enumerate("yx")}
        if isinstance(op, UnpoolLast):
            return arguments.filled("unpool.cu", **_images(node), **window)
        return arguments.filled("pool.cu", **_images(node), **window, sums=op.mode == "sum", wins=op.mode == "winner")
    if isinstance(op, ResampleLast):
        rows, columns = (arguments.operand_number(x) for x in node.inputs[1:])
        return arguments.filled(
            "resample.cu", **_images(node), y_places=rows, x_places=columns, transposed=bool(op.sizes)
        )
    if isinstance(op, Transpose) and (axes := swapped_axes(node)):
        return arguments.filled("transpose.cu", rows=axes.middle, columns=axes.inner)
    if isinstance(op, Reduction) and (axes := reduced_axes(node)):
        function, start = reducer(node)
        divisor = axes.middle if isinstance(op, ReduceMean) else 1
        return arguments.filled(
            "reduce.cu", length=axes.middle, columns=axes.inner, reduce=function, start=start, divisor=divisor
        )
    raise GraphcError(f"no template computes {op.name} on CUDA")
