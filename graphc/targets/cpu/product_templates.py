"""Chooses the blocks of matrix products and of the gradients of filters."""

from __future__ import annotations

from typing import NamedTuple

from graphc.ir import Dim, Node, bf16, ceil_div, product
from graphc.ir.dims import at_most
from graphc.ops.matmul import Gemm
from graphc.targets.cpu.axes import axes_of
from graphc.targets.cpu.convolution_templates import (
    MOST_TILES,
    describe_tiling,
    image_sizes,
    tiles_to_points,
    tiling,
    window_sizes,
)
from graphc.targets.cpu.expressions import WINDOW_COLUMNS, Arguments
from graphc.targets.cpu.filters import PANEL
from graphc.targets.cpu.microkernels import FLOATS, PAIRS, microkernels_for
from graphc.targets.cpu.schedules import Schedule
from graphc.targets.cpu.stacked_products import StackedProduct
from graphc.targets.cpu.template import STRIP, Filled, block_of, fill_in, is_beyond_the_cache, padded_step, usual
from graphc.targets.cpu.transforms import LOAD_POINT, transform
from graphc.targets.cpu.winograd import scheme
from graphc.targets.fusion.channels_last import WeightGradLast
from graphc.targets.fusion.views import View

MOST_BLOCK = 512  # rows, columns or depth
TASKS = 16  # that a large product is cut into at least
SLICES = 4  # of each block, when its chunks are added up
PARTIAL_FLOATS = 1 << 20  # in the sums of all chunks
SHORTEST_CHUNK = 512  # of the depth
MOST_POINT_COLUMNS = 128  # as in kernel.h
PAIRED_ROWS = 8  # as in pairs.h
FEW_ROWS, LONGEST_DOT = 4, 1 << 15  # up to these, a product with a transposed matrix is one of dot products


class Blocks(NamedTuple):
    """Says how a product is cut into blocks. Its result is `[groups * rows, columns, taps]`, summed over `depth`."""

    rows: Dim
    columns: Dim
    depth: Dim
    block_rows: int
    block_columns: int
    taps: int = 1
    groups: Dim = 1

    @property
    def sums_step(self) -> int:
        return padded_step(self.taps * self.block_columns)

    @property
    def number(self) -> int:
        """The number of blocks in the result, with any open size at its usual value."""
        return (
            usual(self.groups)
            * ceil_div(usual(self.rows), self.block_rows)
            * ceil_div(usual(self.columns), self.block_columns)
        )

    def chunks(self, shortest: int) -> int:
        """Return into how many chunks, of at least `shortest` terms, the depth is cut so that there are more tasks.

        The number decides the order of the additions, so it depends on the sizes alone and never on the threads.
        """
        if not isinstance(self.groups * self.rows * self.columns, int):
            return 1
        room = PARTIAL_FLOATS // (self.number * self.block_rows * self.sums_step)
        chunks = min(TASKS // self.number, room, usual(self.depth) // shortest)
        return max(1, chunks - chunks % 2)

    def scheduled(self, schedule: Schedule) -> Blocks:
        """Return these blocks with the sizes that the schedule gives, where it gives any."""
        rows = schedule.block("rows", self.block_rows, PANEL, MOST_BLOCK)
        columns = schedule.block("columns", self.block_columns, PANEL, MOST_BLOCK)
        return self._replace(block_rows=rows, block_columns=columns)

    def narrowed(self) -> Blocks:
        """Return these blocks, made narrower while there are too few tasks for the threads."""
        blocks = self
        while blocks.number * blocks.chunks(SHORTEST_CHUNK) < 4 and blocks.block_columns > STRIP:
            blocks = blocks._replace(block_columns=block_of(blocks.block_columns, blocks.block_columns - 1, STRIP))
        return blocks


def _product(
    arguments: Arguments,
    blocks: Blocks,
    accumulate: Filled,
    partials: int,
    shortest: int = SHORTEST_CHUNK,
    entry: str = "void KERNEL",
) -> Filled:
    """Fill in product.c around `accumulate`, the function that sums one block over one chunk of the depth.

    The chunks' sums start at float number `partials` of the shared scratch. `entry` starts the C declaration of the
    function that runs the product. Unless the schedule says otherwise, no chunk is cut to under `shortest` terms.
    """
    chunks = arguments.schedule.block("chunks", blocks.chunks(shortest), most=TASKS)
    floats = blocks.block_rows * blocks.sums_step
    source = fill_in(
        "product.c",
        arguments,
        **blocks._asdict(),
        accumulate=accumulate.source,
        sums_step=blocks.sums_step,
        chunks=chunks,
        slices=SLICES,
        partials=partials,
        entry=entry,
    )
    own = floats + max(int(accumulate.own_floats), blocks.sums_step)
    return Filled(source, own, chunks * blocks.number * floats if chunks > 1 else 0)


def matrices(arguments: Arguments, node: Node, op: Gemm | StackedProduct, partials: int) -> Filled:
    """Fill in the template of a matrix product.

    A few rows times a transposed matrix get product_few_rows.c, and any other product is computed in blocks. Where the
    number of rows is open, the kernel holds both forms. The kernel's partial sums start at float number `partials` of
    the shared scratch.
    """
    (*_, rows, columns), depth = node.type.shape, node.inputs[0].type.shape[-1]
    may_be_few = not at_most(FEW_ROWS + 1, rows) and isinstance(depth, int) and depth <= LONGEST_DOT
    if op.trans_a or not op.trans_b or node.type.rank > 2 or not may_be_few:
        return _in_blocks(arguments, node, op, partials, "void KERNEL")
    many = (
        Filled("")
        if at_most(rows, FEW_ROWS)
        else _in_blocks(arguments, node, op, partials, "static void KERNEL_many_rows")
    )
    step = padded_step(int(depth))
    source = fill_in(
        "product_few_rows.c",
        arguments,
        rows=rows,
        columns=columns,
        depth=depth,
        step=step,
        most_rows=FEW_ROWS,
        block_columns=STRIP // 2,
        otherwise="KERNEL_many_rows(call)" if many.source else "",
    )
    own = max(int(many.own_floats), (FEW_ROWS + 4) * step + FEW_ROWS * STRIP)
    return Filled(f"{many.source}\n{source}", own, many.shared_floats)


def _in_blocks(arguments: Arguments, node: Node, op: Gemm | StackedProduct, partials: int, entry: str) -> Filled:
    """Fill in the templates that multiply stacks of matrices block by block, in float32 or in pairs of bfloat16.

    The partial sums start at float number `partials` of the shared scratch. `entry` starts the C declaration of the
    function that runs the product.
    """
    (*stacks, rows, columns), depth = node.type.shape, node.inputs[0].type.shape[-1 - op.trans_a]
    blocks = Blocks(rows, columns, depth, block_of(rows, 256, PANEL), block_of(columns, 256, PANEL), 1, product(stacks))
    a_stack, b_stack = (
        arguments.offset(View.whole(x, x.type.shape[:-2]).broadcast_to(tuple(stacks)).runs, "stack")
        for x in node.inputs
    )
    blocks = blocks.narrowed().scheduled(arguments.schedule)
    has_pairs = _takes_pairs(arguments, op)
    in_word = 1 + has_pairs
    longest = block_of(depth, (128 if op.trans_a else 256) * in_word, PANEL * in_word)
    block_depth = arguments.schedule.block("depth", longest, PANEL * in_word, MOST_BLOCK)
    words = block_depth // in_word
    a_step, b_step = padded_step(blocks.block_rows if op.trans_a else words), padded_step(blocks.block_columns)
    a_floats = a_step * (words if op.trans_a else blocks.block_rows)
    floats_step = max(block_depth, blocks.block_rows, blocks.block_columns)
    values: dict[str, Dim | str] = {
        "rows": rows,
        "columns": columns,
        "depth": depth,
        "stacks": blocks.groups,
        "a_stack": a_stack,
        "b_stack": b_stack,
        "a_transposed": op.trans_a,
        "b_transposed": op.trans_b,
        "block_depth": block_depth,
        "a_step": a_step,
        "a_floats": a_floats,
        "prefetches": is_beyond_the_cache(*(x.type.shape for x in (node, *node.inputs))),
        "b_step": b_step,
        "sums_step": blocks.sums_step,
        "floats_step": floats_step,
        "stored_a": arguments.stored(node.inputs[0], bf16),
        "stored_b": arguments.stored(node.inputs[1], bf16),
    }
    names = "product_ahead.c", "product_pairs.c" if has_pairs else "product_matrices.c"
    source = "\n".join(fill_in(name, arguments, **values) for name in names)
    own = a_floats + words * (b_step + PANEL) + has_pairs * PAIRED_ROWS * floats_step
    return _product(arguments, blocks, Filled(source, own), partials, entry=entry)


def _takes_pairs(arguments: Arguments, op: Gemm | StackedProduct | WeightGradLast) -> bool:
    """Record the product's microkernel in the schedule, and say whether it multiplies pairs of bfloat16.

    It does if the op is `in_bfloat16` and the CPU has such a microkernel.
    """
    is_wanted = not isinstance(op, Gemm) and op.in_bfloat16
    has_pairs = is_wanted and bool(microkernels_for(arguments.schedule.hardware, PAIRS))
    arguments.schedule.microkernel(PAIRS if has_pairs else FLOATS)
    return has_pairs


def windows(arguments: Arguments, node: Node, op: WeightGradLast, partials: int) -> Filled:
    """Fill in the templates for a filter's gradient, as a product of the result's gradient and the image's windows.

    The kernel's partial sums start at float number `partials` of the shared scratch.
    """
    (x, dy), (filters, channels) = (each.type.shape for each in node.inputs), map(int, node.type.shape[:2])
    positions, filters = product(dy[:3]), filters // op.groups
    if op.is_pointwise(x, dy):
        x = dy = (1, 1, positions)  # one long row
    widest = (256 if op.tap_count == 1 else WINDOW_COLUMNS) // op.tap_count
    columns = min(channels, block_of(channels, widest // PANEL * PANEL, PANEL) if widest >= PANEL else max(1, widest))
    blocks = Blocks(filters, channels, positions, block_of(filters, 256, PANEL), columns, op.tap_count, op.groups)
    blocks = blocks.narrowed().scheduled(arguments.schedule)
    has_pairs = _takes_pairs(arguments, op)
    block_depth = arguments.schedule.block(
        "depth", block_of(positions, 128 << has_pairs, 1 + has_pairs), 1 + has_pairs, MOST_BLOCK
    )
    read_depth = min(block_depth, 4 * PAIRED_ROWS) if has_pairs else block_depth
    held_depth = (block_depth + read_depth) // 2  # the floats that were read last lie after the pairs
    a_step = padded_step(blocks.block_rows)
    by_runs = channels == blocks.block_columns < PANEL and op.kernel_shape[1] > 1 and op.dilations[1] == 1
    row_floats = (block_depth * op.strides[1] + op.kernel_shape[1]) * channels + PANEL if by_runs else 0
    b_step = padded_step(op.tap_count * blocks.block_columns + PANEL * by_runs)
    source = fill_in(
        "product_windows.c",
        arguments,
        **image_sizes(x, dy),
        **window_sizes(op),
        rows=filters,
        columns=channels,
        block_depth=block_depth,
        a_step=a_step,
        b_step=b_step,
        has_pairs=has_pairs,
        read_depth=read_depth,
        held_depth=held_depth,
        by_runs=by_runs,
        row_floats=row_floats,
        sums_step=blocks.sums_step,
    )
    return _product(arguments, blocks, Filled(source, held_depth * (a_step + b_step) + row_floats), partials)


def points(arguments: Arguments, node: Node, op: WeightGradLast, partials: int) -> Filled:
    """Fill in the templates for a filter's gradient by Winograd's algorithm, with one product for each point.

    The kernel's partial sums start at float number `partials` of the shared scratch.
    """
    (image, dy), (filters, channels) = (each.type.shape for each in node.inputs), map(int, node.type.shape[:2])
    y, x = (scheme(axis, tile, False) for axis, tile in zip(axes_of(op), op.tile, strict=True))
    counts, count = (ceil_div(dy[1], y.results), ceil_div(dy[2], x.results)), y.points * x.points
    arguments.schedule.microkernel()
    schedule, widest = arguments.schedule, MOST_POINT_COLUMNS if count <= 49 else 64
    rows = schedule.block("rows", block_of(filters, MOST_POINT_COLUMNS, PANEL), PANEL, MOST_POINT_COLUMNS)
    columns = schedule.block("columns", block_of(channels, widest, PANEL), PANEL, MOST_POINT_COLUMNS)
    blocks = Blocks(filters, channels, dy[0] * product(counts), rows, columns, op.tap_count)
    block_depth = schedule.block("depth", block_of(blocks.depth, 72), most=MOST_TILES)
    a_step, b_step = padded_step(rows), padded_step(columns)
    a_point, b_point, c_point = (padded_step(n) for n in (block_depth * a_step, block_depth * b_step, rows * columns))
    of_gradient = [each._replace(b=each.a.T, start=0, step=each.results) for each in (y, x)]
    gradient_tiles, _ = tiles_to_points(arguments, 1, dy, of_gradient, counts, rows, a_step, a_point)
    image_tiles, _ = tiles_to_points(arguments, 0, image, [y, x], counts, columns, b_step, b_point)
    source, target = (
        f"from + ({{y}} * {x.points} + {{x}}) * from_step",
        f"to + ({{y}} * {op.kernel_shape[1]} + {{x}}) * to_step",
    )
    source = fill_in(
        "product_points.c",
        arguments,
        tiling=describe_tiling(arguments, op, [y, x], image, dy),
        taps=op.tap_count,
        image_tiles=image_tiles.source,
        gradient_tiles=gradient_tiles.source,
        to_taps=transform(y.g.T, x.g.T, source, target, LOAD_POINT, "store({}, lanes, {})"),
        **tiling(y, x, dy),
        block_depth=block_depth,
        block_columns=columns,
        a_step=a_step,
        b_step=b_step,
        a_point=a_point,
        b_point=b_point,
        c_point=c_point,
        sums_step=blocks.sums_step,
    )
    band = max(int(image_tiles.own_floats), int(gradient_tiles.own_floats))
    return _product(arguments, blocks, Filled(source, count * (a_point + b_point + c_point) + band), partials, 128)
