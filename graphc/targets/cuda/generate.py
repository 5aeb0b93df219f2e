"""Turns the body of a `fused` node into the CUDA source of its kernel. The templates choose their own tiles."""

from __future__ import annotations

from functools import lru_cache

from graphc.ir import Dim, Graph, Node, ceil_div
from graphc.ir.body import Body
from graphc.ir.dims import divide, minimum
from graphc.ir.graph import maker_of
from graphc.ir.target import GeneratedKernel
from graphc.targets.cuda.anchors import anchor_lanes, anchor_source
from graphc.targets.cuda.attention import attention
from graphc.targets.cuda.expressions import THREADS, Arguments, Lanes, ceil_power_of_two, lanes_for, template_text
from graphc.targets.cuda.flash import flash
from graphc.targets.cuda.flash_ops import Flash
from graphc.targets.cuda.row_loops import RowLoops
from graphc.targets.fusion.attention import AttendingLast
from graphc.targets.fusion.rendering import finished_sum, indented, read_template
from graphc.targets.fusion.roles import (
    Role,
    anchor_of,
    column_sums,
    operand_columns,
    result_columns,
    role_of,
    sums_squares,
)
from graphc.targets.fusion.views import View

SUMMING_BLOCKS = 1024  # enough for the largest GPU. It is fixed, since the order of the additions follows from it
LEAST_ROWS = 8  # for each thread that sums
ROWS_IN_FLIGHT = 4  # whose loads a thread starts together
FINISHED_COLUMNS = 4  # in a block that adds up the parts, as in sums.cu


def header() -> str:
    """Return the CUDA source that a program holds once, before its kernels."""
    return (
        template_text("device.cuh") + template_text("nests.cuh") + read_template("graphc.targets.fusion", "moments.h")
    )


@lru_cache(2048)
def generate(body: Body) -> GeneratedKernel:
    """Render the kernel for a fused body. The names of its functions start with KERNEL.

    A body that fits no template is an error.
    """
    graph = body.graph.pruned()
    if any(role_of(node) is Role.ROW_REDUCTION for node in graph.nodes):
        loops = RowLoops(graph)
        return _kernel(loops.arguments, loops.source(), {"": loops.blocks})
    anchor = anchor_of(graph)
    if anchor and isinstance(anchor.op, AttendingLast):
        arguments, op = Arguments(graph, lanes=1), anchor.op
        launches = flash(arguments, anchor, op) if isinstance(op, Flash) else attention(arguments, anchor, op)
        return _kernel(arguments, *launches)
    size, columns = _matrix_of(graph, anchor)
    arguments = Arguments(graph, anchor_lanes(graph, anchor) if anchor else lanes_for(graph, columns))
    sums, doubles = column_sums(arguments.results, size, columns)
    source = (anchor_source(arguments, anchor) + "\n" if anchor else "") + _epilogue(
        arguments, anchor, size, list(sums)
    )
    if sums:
        return _with_sums(arguments, source, divide(size, columns) or 1, int(columns), sums, doubles, bool(anchor))
    blocks = ceil_div(size, THREADS * arguments.lanes)
    return _kernel(arguments, source + arguments.filled("map.cu", size=size), {"": blocks})


def _matrix_of(graph: Graph, anchor: Node | None) -> tuple[Dim, Dim]:
    """Return the numbers of elements and of columns of the kernel's matrix. With no anchor and no sum, it is
    one row.
    """
    if anchor:
        return anchor.type.size, result_columns(anchor)
    for node in graph.nodes:
        if role_of(node) is Role.COLUMN_SUM:
            return node.inputs[0].type.size, operand_columns(node, 0)
    return graph.roots[0].type.size, graph.roots[0].type.size


def _epilogue(arguments: Arguments, anchor: Node | None, size: Dim, sums: list[Node]) -> str:
    """Return the CUDA function `elements`, which stores the results from element `i` on and gives the sums' terms."""

    def given(view: View) -> str | None:
        return "anchored[lane]" if view.base is anchor and view.is_in_order else None

    loop = Lanes(arguments, size, given)
    for index, node in enumerate(arguments.results):
        if maker_of(node)[0] not in sums:
            loop.store(node, arguments.stored_result(index, size))
    for number, node in enumerate(sums):
        term = loop.value(node.inputs[0])
        loop.statements.append(f"terms[{number}][lane] = {term};")
    lines = ["float anchored[LANES];", "anchor(call, i, anchored);"] if anchor else []
    head = "INLINE void elements(const Call *call, int i, float (*terms)[LANES]) {"
    return "\n".join([head, *indented([*lines, *loop.lines()]), "}", "", ""])


def _with_sums(
    arguments: Arguments, source: str, rows: Dim, columns: int, sums: dict[Node, int], doubles: int, anchored: bool
) -> GeneratedKernel:
    """Return a kernel that ends in column sums.

    Each block sums some columns over a part of the rows, and a second launch adds up the parts. `source` is the CUDA so
    far, which defines `elements`. `sums` gives where each sum's totals start among `doubles` in all, and `anchored`
    says whether the kernel has an anchor.
    """
    needed = columns // arguments.lanes
    across = min(32, ceil_power_of_two(needed))  # threads
    column_blocks = ceil_div(needed, across)
    parts = minimum(ceil_div(rows, THREADS // across * LEAST_ROWS), ceil_div(SUMMING_BLOCKS, column_blocks))
    makers = {index: maker_of(x)[0] for index, x in enumerate(arguments.results)}
    finished = [
        finished_sum(arguments, index, f"totals[{sums[node] // columns}]", f"totals[{sums[node] // columns + 1}]")
        for index, node in makers.items()
        if node in sums
    ]
    source += arguments.filled(
        "sums.cu",
        rows=rows,
        columns=columns,
        across=across,
        column_blocks=column_blocks,
        parts=parts,
        rows_in_flight=1 if anchored else ROWS_IN_FLIGHT,
        sums=len(sums),
        moments=sum(sums_squares(node) << number for number, node in enumerate(sums)),
        totals=doubles // columns,
        finished="\n".join(indented(finished)),
    )
    launches = {"": parts * column_blocks, "_finish": ceil_div(columns, FINISHED_COLUMNS)}
    return _kernel(arguments, source, launches, 2 * doubles * parts)


def _kernel(arguments: Arguments, source: str, launches: dict[str, Dim], scratch_floats: Dim = 0) -> GeneratedKernel:
    count = len(arguments.operands) + len(arguments.results) + len(arguments.sizes)
    source = arguments.filled("kernel.cu", lanes=arguments.lanes, arguments=count, source=source)
    return GeneratedKernel(source, tuple(arguments.sizes), scratch_floats, launches=tuple(launches.items()))
