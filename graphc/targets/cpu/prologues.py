"""Renders the prologues and the epilogue, which a template calls: `KERNEL_read<i>`, `KERNEL_write` and `KERNEL_run`.

Each prologue and the epilogue also get a function `..._ahead`, which notes the memory that they will touch next. A
microkernel prefetches that memory while it multiplies.
"""

from __future__ import annotations

from graphc.ir import Dim, Node, ancestors
from graphc.ir.dims import divide
from graphc.ir.graph import maker_of
from graphc.ops.quantization import BYTES
from graphc.ops.shapes import Concat
from graphc.support.errors import require
from graphc.targets.cpu.expressions import Arguments, Loop, Stream
from graphc.targets.cpu.filters import PackedConv, is_plain_product
from graphc.targets.cpu.template import fill_in
from graphc.targets.fusion.planes import StackPlanes
from graphc.targets.fusion.rendering import finished_sum, indented
from graphc.targets.fusion.roles import column_sums, role_of, sums_squares
from graphc.targets.fusion.views import View

BLOCK = "Int row, Int row_step, Int rows, Int column, Int columns"
SUMMED_COLUMNS, SUMMED_FLOATS = 256, 2048  # of a block of terms, which is on the stack and in the level 1 cache
LIGHT_STATEMENTS, LIGHT_AFTER_INTEGERS = 10, 28  # the faster a product, the more a trip through the cache counts
NARROW = (2, 3, 4, 8, 24, 40)  # with this many columns, a store that is known to be short beats a masked one
MOST_PARTS = 64  # as in kernel.h


def _function(name: str, parameters: str, lines: list[str]) -> str:
    return "\n".join([f"OUT_OF_LINE void {name}(const Call *call, {parameters}) {{", *indented(lines), "}", ""])


def _each_row(loop: Loop, step: str = "") -> list[str]:
    """Return the lines that run the loop over each row of a block.

    `step` is the C variable that holds the distance between the block's rows. With it, short rows that follow each
    other in memory are walked as one.
    """
    lines = ["const Int r = row + i * row_step;", *loop.for_row, *loop.vector_loop("columns")]
    rows, columns = ["EACH_ROW(i, rows) {", *indented(lines), "}"], loop.columns
    if columns in NARROW:
        known = [f"if (columns == {columns}) {{", f"  const Int columns = {columns};", *indented(rows)]
        rows = [*known, "} else {", *indented(rows), "}"]
    if step and loop.is_flat and isinstance(columns, int) and columns > 1 and columns % 16:
        # Short rows that all follow each other are walked as one.
        return [f"if (row_step == 1 && columns == {columns} && {step} == {columns}) columns *= rows, rows = 1;", *rows]
    return rows


def _ahead(name: str, streams: list[tuple[Stream, str]]) -> str:
    """Return the C function `<name>_ahead`, which notes what to prefetch for a block.

    Each stream is a matrix in memory, paired with the C range of the columns that it holds.
    """
    notes = [
        f"note(ahead, {matrix}, {dtype.numpy.itemsize}, {own}, row, row_step, rows, column, columns);"
        for (matrix, dtype), own in streams
    ]
    return _function(f"{name}_ahead", f"Prefetches *ahead, {BLOCK}", notes)


def _columns(arguments: Arguments, start: Dim, count: Dim) -> str:
    return f"(Range){{{arguments.size(start)}, {arguments.size(count)}}}"


def prologue(arguments: Arguments, name: str, node: Node, columns: Dim) -> str:
    """Return the C function `name`, which computes a block of the node as a matrix with this many columns.

    The source also defines `<name>_ahead`. A concatenation gets one more function for each of its operands.
    """
    if isinstance(node.op, StackPlanes):
        return _stacked_planes(arguments, name, node.op, node.inputs[0])
    parameters, is_joined = f"float *to, Int to_step, {BLOCK}", isinstance(node.op, Concat)
    require(not is_joined or (role_of(node) and columns == node.type.shape[-1]), "a kernel joins only columns")
    parts = (
        {f"{name}_{i}": (x, x.type.shape[-1]) for i, x in enumerate(node.inputs)}
        if is_joined
        else {name: (node, columns)}
    )
    if convolution := _convolution_under(node):
        return _after_a_convolution(arguments, name, node, convolution)
    functions, calls, streams = [], [], []
    start: Dim = 0
    for part, (x, count) in parts.items():
        loop, own = Loop(arguments, x.type.size, count), _columns(arguments, start, count)
        loop.store(f"store(to + i * to_step + j, lanes, {loop.value(x)});")
        functions.append(_function(part, parameters, _each_row(loop, "to_step")))
        calls.append(f"read_part(call, {part}, {own}, to, to_step, row, row_step, rows, column, columns);")
        streams += [(matrix, own) for matrix in loop.streams]
        start += count
    if is_joined:
        functions.append(_function(name, parameters, calls))
    return "\n".join([*functions, _ahead(name, streams)])


def _stacked_planes(arguments: Arguments, name: str, op: StackPlanes, volumes: Node) -> str:
    (_, depth, height, width, channels), read = volumes.type.shape, f"{name}_pixels"
    values = vars(op) | {"stack": name, "read": read, "depth": depth, "pixels": height * width, "channels": channels}
    return "\n".join([prologue(arguments, read, volumes, channels), fill_in("planes.c", arguments, **values)])


def _convolution_under(node: Node) -> Node | None:
    return next((x for x in ancestors([node]) if isinstance(x.op, PackedConv)), None)


def _after_a_convolution(arguments: Arguments, name: str, node: Node, convolution: Node) -> str:
    """Render a prologue that computes a 1x1 convolution, and then elementwise ops of its result.

    `node` is the last of those ops, and `name` the C function's. Raise a GraphcError unless the convolution is a plain
    product (`is_plain_product`) of an image in memory, with the node's type.
    """
    (x, packed), columns = convolution.inputs, node.type.shape[-1]
    fits = is_plain_product(convolution) and convolution.type == node.type and arguments.stored(x) != "0"
    require(fits, "a prologue computes only a 1x1 convolution of a stored image")
    loop = Loop(
        arguments, node.type.size, columns, lambda v: "sums" if v.base is convolution and v.is_in_order else None
    )
    loop.for_vector.append("const vec sums = load(to + i * to_step + j, lanes);")
    loop.store(f"store(to + i * to_step + j, lanes, {loop.value(node)});")
    weights = f"(const float *)call->arguments[{arguments.operand_number(packed)}]"
    values = {"read": name, "stored": arguments.stored(x), "filter": weights, "channels": x.type.shape[3]}
    finish = _function(f"{name}_finish", f"float *to, Int to_step, {BLOCK}", _each_row(loop))
    return "\n".join([finish, fill_in("pointwise_prologue.c", arguments, **values), _ahead(name, [])])


class Epilogue:
    """Renders the code that takes a block of the anchor's result, stores the kernel's results and adds to its sums.

    With no anchor, the epilogue is the whole kernel. Each part of the rows has a double for each sum and column, at the
    start of the shared scratch. The parts are added in a fixed order, so no sum depends on the number of threads.
    """

    def __init__(self, arguments: Arguments, anchor: Node | None, size: Dim, columns: Dim) -> None:
        self.arguments, self.anchor, self.size, self.columns = arguments, anchor, size, columns
        self.totals, self.doubles = column_sums(arguments.results, size, columns)
        self.is_light = False  # once rendered: whether `KERNEL_write_vector` can take each vector of a tile

    @property
    def shared_floats(self) -> int:
        return 2 * MOST_PARTS * self.doubles

    def _anchors_value(self, view: View) -> str | None:
        return "anchored" if view.base is self.anchor and view.is_in_order else None

    def source(self) -> str:
        """Return the C of `KERNEL_write` and its helpers, and set `is_light`.

        A *light* epilogue is short and cheap. It also gets `KERNEL_write_vector`, which a template can call on a vector
        that is still in a register.
        """
        loop = Loop(self.arguments, self.size, self.columns, self._anchors_value)
        if self.anchor:
            anchored = "number(from[i * from_step])" if self.columns == 1 else "load(from + i * from_step + j, lanes)"
            loop.for_vector.append(f"const vec anchored = {anchored};")
        for index, node in enumerate(self.arguments.results):
            if maker_of(node)[0] not in self.totals:
                loop.store_result(index)
        parameters = f"Int part, const float *from, Int from_step, {BLOCK}"
        own = _columns(self.arguments, 0, self.columns)
        for node in self.totals:
            loop.value(node.inputs[0])
        rest = [_ahead("KERNEL_write", [(matrix, own) for matrix in loop.streams]), self._run()]
        if not self.totals:
            has_bytes = any(x.type.dtype in BYTES for x in (*self.arguments.operands, *self.arguments.results))
            is_short = len(loop.for_vector) <= (LIGHT_AFTER_INTEGERS if has_bytes else LIGHT_STATEMENTS)
            self.is_light = bool(self.anchor) and self.columns != 1 and loop.is_cheap and is_short
            if self.is_light:
                lines = ["const Int j = 0;", *loop.for_row, *loop.vector_statements()[1:]]
                head = "INLINE void KERNEL_write_vector(const Call *call, Int r, Int column, int lanes, vec anchored) {"
                rest.append("\n".join([head, *indented(lines), "}", ""]))
            return "\n".join([_function("KERNEL_write", parameters, _each_row(loop, "from_step")), *rest])
        width = min(SUMMED_COLUMNS, int(self.columns))
        buffers, sums = [], [f"double *totals = (double *)call->shared + part * {self.doubles} + column;"]
        for node, start in self.totals.items():
            value, terms, step = loop.value(node.inputs[0]), "from", "from_step"
            if value != "anchored":
                terms, step = self.arguments.fresh("terms"), str(width)
                buffers.append(f"float {terms}[{SUMMED_FLOATS}] __attribute__((aligned(64)));")
                loop.store(f"store({terms} + i * {width} + j, lanes, {value});")
            reduce = "moments" if sums_squares(node) else "sum"
            sums.append(f"call->runtime->{reduce}({terms}, {step}, rows, columns, totals + {start}, {self.columns});")
        block = _function("KERNEL_write_block", parameters, [*buffers, *_each_row(loop), *sums])
        cut = f"in_blocks(call, KERNEL_write_block, {min(128, SUMMED_FLOATS // width)}, {width}, "
        write = _function(
            "KERNEL_write", parameters, [cut + "part, from, from_step, row, row_step, rows, column, columns);"]
        )
        return "\n".join([block, write, *rest])

    def _run(self) -> str:
        """Return the C of `KERNEL_run`, which runs the template's tasks and then finishes the column sums."""
        lines = ["call->runtime->run(call, task, row_parts * column_parts);"]
        if self.totals:
            count = self.arguments.size(divide(self.size, self.columns) or 1)
            lines = [
                "double *totals = (double *)call->shared;",
                f"fill(call->shared, 0, 1, row_parts * {2 * self.doubles}, 0);",
                *lines,
                f"call->runtime->add_parts(totals, row_parts, {self.doubles}, {self.doubles});",
                f"const double count = {count};",
                f"EACH_ROW(j, {self.columns}) {{",
                *indented(
                    self._finished(index)
                    for index, x in enumerate(self.arguments.results)
                    if maker_of(x)[0] in self.totals
                ),
                "}",
            ]
        return _function("KERNEL_run", "Task *task, Int row_parts, Int column_parts", lines)

    def _finished(self, index: int) -> str:
        """Return the statement that stores column `j` of the summed result with this index."""
        start = self.totals[maker_of(self.arguments.results[index])[0]]
        return finished_sum(self.arguments, index, f"totals[{start} + j]", f"totals[{start + int(self.columns)} + j]")
