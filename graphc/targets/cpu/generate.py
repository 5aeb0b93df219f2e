"""Turns the body of a `fused` node into the C source of its kernel.

A body with row reductions gets rows.c, one with an anchor gets the template that `_template` chooses, and any other
gets map.c.
"""

from __future__ import annotations

import dataclasses
import math
from functools import lru_cache
from typing import Any

from graphc.ir import Dim, Graph, Node, ancestors, f32
from graphc.ir.dims import divide, round_up
from graphc.ir.hardware import Hardware
from graphc.ir.target import GeneratedKernel
from graphc.ops.fused import Fused
from graphc.ops.matmul import Gemm
from graphc.ops.reductions import ReduceMean, Reduction, Summing
from graphc.ops.shapes import Concat, Transpose
from graphc.support.errors import GraphcError, require
from graphc.targets.cpu import attention_templates, convolution_templates, product_templates, window_templates
from graphc.targets.cpu.expressions import Arguments
from graphc.targets.cpu.filters import PANEL, PackedConv, PackFilter
from graphc.targets.cpu.integer_products import IntegerAnchor
from graphc.targets.cpu.integer_templates import integer_product
from graphc.targets.cpu.prologues import Epilogue, prologue
from graphc.targets.cpu.row_loops import RowLoops
from graphc.targets.cpu.schedules import Schedule
from graphc.targets.cpu.stacked_products import StackedProduct
from graphc.targets.cpu.template import Filled, block_of, fill_in, usual
from graphc.targets.fusion.attention import AttendingLast
from graphc.targets.fusion.channels_last import PoolLast, ResampleLast, UnpoolLast, WeightGradLast
from graphc.targets.fusion.planes import StackPlanes
from graphc.targets.fusion.rendering import extreme_of
from graphc.targets.fusion.roles import (
    Axes,
    Role,
    anchor_of,
    computed_operands,
    operand_columns,
    reduced_axes,
    result_columns,
    role_of,
    swapped_axes,
)
from graphc.targets.fusion.views import view_of

TASK_ELEMENTS = 1 << 15  # a few microseconds of a memory-bound kernel
BLOCK_FLOATS = 4096  # a block that stays in the level 1 cache
MOST_BLOCK_ROWS = 128
MOST_INTERLEAVED = 8  # rows or columns of a small matrix that is transposed


def generate(op: Fused, hardware: Hardware) -> GeneratedKernel:
    """Render the kernel, whose function is called KERNEL. A body that fits no template is an error."""
    return _rendered(op, hardware)[0]


def scheduled(op: Fused, hardware: Hardware) -> Fused:
    """Return the op with the schedule that its template chooses for this hardware, in place of any that it had."""
    return dataclasses.replace(op, **_rendered(op.without_schedule(), hardware)[1])


@lru_cache(4096)
def _rendered(op: Fused, hardware: Hardware) -> tuple[GeneratedKernel, dict[str, Any]]:
    """Return the op's kernel, and the schedule that was used, as attributes for a `fused` node."""
    graph = op.body.graph.pruned()
    arguments = Arguments(graph, Schedule(op, hardware))
    if any(role_of(node) is Role.ROW_REDUCTION for node in graph.nodes):
        loops = RowLoops(arguments, graph)
        parts = [loops.source()]
        template = fill_in(
            "rows.c", arguments, rows=loops.rows, columns=loops.columns, task_elements=TASK_ELEMENTS // 4
        )
        filled = Filled(template, loops.own_floats)
    elif anchor := anchor_of(graph):
        parts, filled = _anchored(arguments, anchor)
    else:
        size, columns = _matrix_of(graph)
        epilogue = Epilogue(arguments, None, size, columns)
        parts, rows = [epilogue.source()], divide(size, columns) or 1
        template = fill_in("map.c", arguments, rows=rows, columns=columns, task_elements=TASK_ELEMENTS)
        filled = Filled(template, 0, epilogue.shared_floats)
    source = "\n".join([*parts, filled.source])
    kernel = GeneratedKernel(source, tuple(arguments.sizes), filled.shared_floats, filled.own_floats)
    return kernel, arguments.schedule.attributes() | {"algorithm": arguments.template}


def _matrix_of(graph: Graph) -> tuple[Dim, Dim]:
    """Return the numbers of elements and of columns of the matrix that a kernel with no anchor works on.

    Unless a column sum decides them, the columns are chosen so that each operand is evenly spaced along a row, where
    that is possible.
    """
    for node in graph.nodes:
        if role_of(node) is Role.COLUMN_SUM:
            return node.inputs[0].type.size, operand_columns(node, 0)
    size = columns = graph.roots[0].type.size
    reads = [(x, node) for node in graph.nodes if role_of(node) is Role.ELEMENTWISE for x in node.inputs]
    reads += [
        (x, x) for node in graph.nodes if view_of(node).base is node for x in node.inputs if role_of(node) is Role.VIEW
    ]
    for x, user in (*reads, *zip(graph.roots, graph.roots, strict=True)):
        runs = view_of(x).broadcast_to(user.type.shape).runs
        if runs and divide(columns, runs[-1].size) is not None:
            columns = runs[-1].size
    return size, columns


def _anchored(arguments: Arguments, anchor: Node) -> tuple[list[str], Filled]:
    """Return the C functions for an anchor's prologues and epilogue, and the filled template that calls them."""
    if isinstance(anchor.op, PackFilter):
        require(arguments.results == [anchor], "a packed filter has no epilogue")
        return [], convolution_templates.pack_filter(arguments, anchor, anchor.op)
    if any(isinstance(x.op, PackedConv) for x in ancestors(anchor.inputs)):
        takes_it = isinstance(anchor.op, PackedConv) and anchor.op.gains_from_tiles(anchor) and not anchor.op.tile
        require(takes_it, "only a depthwise convolution has room for another in its prologue")
    if isinstance(anchor.op, Concat | StackPlanes):
        parts = [prologue(arguments, "KERNEL_read0", anchor, result_columns(anchor))]
    else:
        parts = [
            prologue(arguments, f"KERNEL_read{index}", anchor.inputs[index], operand_columns(anchor, index))
            for index in computed_operands(anchor)
        ]
    if isinstance(anchor.op, AttendingLast):
        return parts, attention_templates.attention(arguments, anchor, anchor.op)
    epilogue = Epilogue(arguments, anchor, anchor.type.size, result_columns(anchor))
    sums = round_up(epilogue.shared_floats, PANEL)
    parts.append(epilogue.source())
    filled = _template(arguments, anchor, sums, epilogue.is_light)
    return parts, filled._replace(shared_floats=sums + filled.shared_floats)


def _template(arguments: Arguments, node: Node, partials: int, has_light_epilogue: bool) -> Filled:
    """Choose the anchor's template and fill it in.

    The template's part of the shared scratch starts at float number `partials`, after the epilogue's sums.
    `has_light_epilogue` says whether the epilogue can take vectors straight from the registers. An anchor that has no
    template raises a GraphcError.
    """
    match node.op:
        case IntegerAnchor() as op:
            return integer_product(arguments, node, op, has_light_epilogue)
        case PackedConv() as op if op.tile:
            return convolution_templates.winograd(arguments, node, op)
        case PackedConv() as op if not op.is_depthwise(int(node.inputs[1].type.shape[2])):
            return convolution_templates.direct(arguments, node, op, has_light_epilogue)
        case PackedConv() | PoolLast() | UnpoolLast() as op:
            return window_templates.window(arguments, node, op, has_light_epilogue)
        case WeightGradLast() as op if op.tile:
            require(op.groups == 1, "Winograd's convolution takes one group")
            return product_templates.points(arguments, node, op, partials)
        case WeightGradLast() as op if op.is_depthwise(node.type):
            return window_templates.depthwise_gradient(arguments, node, op, partials)
        case WeightGradLast() as op:
            return product_templates.windows(arguments, node, op, partials)
        case Gemm() | StackedProduct() as op:
            return product_templates.matrices(arguments, node, op, partials)
        case ResampleLast() as op:
            return window_templates.resample(arguments, node, op)
        case Concat() | StackPlanes():
            return _copy(arguments, node)
        case Transpose():
            return _transpose(arguments, node)
        case Reduction():
            return _reduce(arguments, node)
    raise GraphcError(f"no template computes {node.op.name}")


def _blocks(schedule: Schedule, rows: Dim, columns: Dim) -> dict[str, int]:
    width = schedule.block("columns", block_of(columns, 256, PANEL), PANEL)
    height = schedule.block("rows", block_of(rows, max(1, min(MOST_BLOCK_ROWS, BLOCK_FLOATS // width))))
    return {"block_columns": width, "block_rows": height}


def _copy(arguments: Arguments, node: Node) -> Filled:
    columns = result_columns(node)
    rows = divide(node.type.size, columns) or 1
    blocks = _blocks(arguments.schedule, rows, columns)
    return Filled(fill_in("copy.c", arguments, rows=rows, columns=columns, **blocks), math.prod(blocks.values()))


def _transpose(arguments: Arguments, node: Node) -> Filled:
    """Fill in the template that transposes in blocks, or for many small and narrow matrices the one that
    interleaves.
    """
    axes = swapped_axes(node)
    assert axes
    is_small = isinstance(floats := axes.middle * axes.inner, int) and floats <= BLOCK_FLOATS // 2
    if is_small and axes.outer != 1 and min(int(axes.middle), int(axes.inner)) <= MOST_INTERLEAVED:
        return _interleave(arguments, node, axes)
    shorter = min(64, usual(axes.middle), usual(axes.inner))
    longer = BLOCK_FLOATS // round_up(shorter, PANEL)
    rows, columns = (shorter, longer) if usual(axes.middle) <= usual(axes.inner) else (longer, shorter)
    rows = arguments.schedule.block("rows", block_of(axes.middle, rows, min(rows, PANEL)))
    columns = arguments.schedule.block("columns", block_of(axes.inner, columns, min(columns, PANEL)))
    source = fill_in(
        "transpose.c",
        arguments,
        outer=axes.outer,
        rows=axes.middle,
        columns=axes.inner,
        block_rows=rows,
        block_columns=columns,
    )
    return Filled(source, 2 * rows * columns)


def _interleave(arguments: Arguments, node: Node, axes: Axes) -> Filled:
    """Fill in interleave.c, which transposes many small matrices, as in a shuffle of channels."""
    floats = int(axes.middle * axes.inner)
    matrices = arguments.schedule.block("matrices", BLOCK_FLOATS // 2 // floats)
    (result, *others), is_float32 = map(view_of, arguments.results), arguments.results[0].type.dtype is f32
    is_whole_result = is_float32 and not others and result.base is node and result.is_in_order
    source = fill_in(
        "interleave.c",
        arguments,
        outer=axes.outer,
        rows=axes.middle,
        columns=axes.inner,
        block_matrices=matrices,
        stored=arguments.stored(node.inputs[0]),
        result=arguments.result(0) if is_whole_result else "0",
    )
    return Filled(source, 2 * matrices * floats)


def _reduce(arguments: Arguments, node: Node) -> Filled:
    """Fill in reduce.c, for a reduction over middle axes that is neither a row reduction nor a column sum."""
    axes = reduced_axes(node)
    assert axes
    blocks = _blocks(arguments.schedule, axes.middle, axes.inner)
    reduce, start = "sum", "0"
    if not isinstance(node.op, Summing):
        reduce, start = extreme_of(node)
    source = fill_in(
        "reduce.c",
        arguments,
        outer=axes.outer,
        length=axes.middle,
        columns=axes.inner,
        reduce=reduce,
        start=start,
        divisor=axes.middle if isinstance(node.op, ReduceMean) else 1,
        **blocks,
    )
    return Filled(source, math.prod(blocks.values()) + 2 * blocks["block_columns"])
