"""Chooses the tile and the blocks of a convolution or a matrix product of bytes."""

from __future__ import annotations

from graphc.ir import Dim, Node, bf16, ceil_div, product
from graphc.ir.dims import at_most, round_up
from graphc.targets.cpu.convolution_templates import image_sizes, window_sizes
from graphc.targets.cpu.expressions import Arguments
from graphc.targets.cpu.filters import PANEL
from graphc.targets.cpu.integer_products import WORD, BlockProduct, IntegerAnchor
from graphc.targets.cpu.microkernels import INTEGERS, WIDEST, Microkernel
from graphc.targets.cpu.template import Filled, fill_in, usual
from graphc.targets.fusion.rendering import C_TYPES

LINE = WORD * PANEL  # bytes
MOST_TILE_ROWS = 8  # each takes a register for its address
BLOCK_BYTES = 32 << 10  # in the windows of a block, where the filter is small
MOST_BLOCK_ROWS = 256
STREAMED_BYTES = 32 << 10  # a larger filter is prefetched
PREFETCHED_ELEMENTS = 1 << 19  # and so are an operand and a result that have more together
FEWEST_MATRIX_ROWS = 8  # for which a matrix unit is faster than vectors


def _tile_of(row: Microkernel, positions: Dim, filters: int) -> tuple[int, int]:
    """Return the rows and the columns of the tile that wastes least on the edges of the result.

    `row` is the microkernel, and the result is a matrix of `positions` rows and `filters` columns.
    """
    (most_rows, most_vectors), needed = row.tile, ceil_div(filters, row.lanes)
    if row.is_matrix_unit:
        return most_rows, most_vectors * row.lanes
    vectors = most_vectors
    if row.lanes == PANEL:  # a strip must start at a panel
        vectors = next((n for n in (most_vectors, most_vectors - 1) if needed % n == 0), min(needed, most_vectors))
    tallest = min(MOST_TILE_ROWS, most_rows * most_vectors // vectors)
    if not isinstance(positions, int) or positions <= tallest:
        return min(tallest, usual(positions)), vectors * row.lanes
    return min(range(tallest, tallest - 3, -1), key=lambda n: ceil_div(positions, n) * (n + 0.3)), vectors * row.lanes


def _scales(arguments: Arguments, node: Node) -> dict[str, str]:
    """Return the C by which the template reads the optional operands: the filters' zero points and the scales.

    The template has code for all of them, so one that is absent gets a null pointer.
    """

    def address(index: int) -> str:
        x = node.inputs[index]
        return f"((const {C_TYPES[x.type.dtype]} *)call->arguments[{arguments.operand_number(x)}])"

    has_blocks, absent = isinstance(node.op, BlockProduct), "((const float *)0)"
    return {
        "filter_zero_points": address(3) if len(node.inputs) == 4 else "((const int *)0)",
        "row_scales": address(3) if has_blocks else absent,
        "filter_scales": address(4) if has_blocks else absent,
        "load_scales": "load_bf16" if has_blocks and node.inputs[4].type.dtype is bf16 else "load",
    }


def integer_product(arguments: Arguments, node: Node, op: IntegerAnchor, has_light_epilogue: bool) -> Filled:
    """Choose the tile and the blocks of a product of bytes, lay out its scratch, and fill in integer_product.c.

    With `has_light_epilogue`, each vector of sums goes to the epilogue straight from the registers.
    """
    image, packed = node.inputs[:2]
    x, y, schedule = image.type.shape, node.type.shape, arguments.schedule
    channels, filters, positions = int(x[3]) // op.groups, op.filters // op.groups, product(y[:3])
    has_blocks, words = isinstance(op, BlockProduct), int(packed.type.shape[1])
    is_small = at_most(positions, FEWEST_MATRIX_ROWS - 1) or words < PANEL
    row = schedule.microkernel(INTEGERS, in_vectors=has_blocks or op.has_nibbles or is_small)
    tile_rows, strip = _tile_of(row, positions, filters)
    element_bytes, line = len(row.parts), op.line_words(channels) * op.word_integers
    depth, is_pointwise = line * op.kernel_shape[0], op.is_pointwise(x, y)
    if is_pointwise:
        x = y = (1, 1, positions)  # one long row

    # A large filter comes from memory for each block, which then needs more rows to hide that.
    rows = min(max(max(BLOCK_BYTES, packed.type.nbytes) // depth, 96), MOST_BLOCK_ROWS)
    rows = min(rows, max(48, schedule.hardware.level2_bytes // 2 // (depth * element_bytes)))
    if isinstance(positions, int):
        is_cut = positions * depth > packed.type.nbytes or filters <= strip  # then threads share the rows
        rows = min(rows, ceil_div(positions, 1 + is_cut))
    rows = schedule.block("rows", round_up(rows, tile_rows), tile_rows, 1024)

    shares = op.dilations[1] == 1 and op.kernel_shape[1] > op.strides[1] and not row.is_matrix_unit
    if shares:
        window_step, line_step = op.strides[1] * channels, (ceil_div(rows * line, LINE) | 1) * LINE
        band = line_step * op.kernel_shape[0]
    else:
        window_step = (ceil_div(depth, LINE) | 1) * LINE if depth > LINE or row.is_matrix_unit else depth
        line_step, band = line, rows * window_step
    reads_in_place = is_pointwise and line == channels and element_bytes == 1 and not row.is_matrix_unit
    runs = int(node.inputs[3].type.shape[1]) if has_blocks else op.kernel_shape[0] if shares else 1
    results_step, zero_point_count = round_up(strip, PANEL), round_up(depth // runs, LINE)
    scaled_at = 0 if has_light_epilogue else rows * results_step
    offsets_at = scaled_at + has_blocks * tile_rows * results_step
    zero_points_at = offsets_at + results_step * (runs if has_blocks else 1)
    band_at = zero_points_at + zero_point_count * element_bytes // WORD
    values: dict[str, Dim | str] = {
        **image_sizes(x, y),
        **window_sizes(op),
        **_scales(arguments, node),
        **{name: arguments.operand_number(node.inputs[i]) for i, name in enumerate(["image", "filter", "zero_point"])},
        "microkernel": row.name,
        "shifts_operand": row.shifts_operand,
        "widest": WIDEST,
        "groups": op.groups,
        "channels": channels,
        "filters": filters,
        "has_blocks": has_blocks,
        "has_nibbles": op.has_nibbles,
        "has_filter_zero_points": len(node.inputs) == 4,
        "block_rows": rows,
        "tile_rows": tile_rows,
        "strip": strip,
        "most_rows": positions if isinstance(positions, int) else 0,
        "may_have_one_row": not at_most(2, positions),
        "has_whole_tiles": isinstance(positions, int) and positions % tile_rows == 0,
        "shares": shares,
        "reads_in_place": reads_in_place,
        "window_step": window_step,
        "line_step": line_step,
        "runs": runs,
        "run_words": words // runs,
        "run_step": line_step if shares else depth // runs,
        "panel_bytes": words * LINE,
        "results_step": results_step,
        "zero_point_count": zero_point_count,
        "scaled_at": scaled_at,
        "offsets_at": offsets_at,
        "zero_points_at": zero_points_at,
        "band_at": band_at,
        "streams": packed.type.nbytes > STREAMED_BYTES,
        "prefetches": usual(image.type.size) + usual(node.type.size) > PREFETCHED_ELEMENTS,
        "finishes": has_light_epilogue,
        "write_vector": "KERNEL_write_vector(call, strip->first_row + row, strip->column + j, lanes, y)"
        if has_light_epilogue
        else "",
    }
    values["argument_count"] = arguments.count_so_far
    tiles = fill_in("integer_squares.c" if row.is_matrix_unit else "integer_strip.c", arguments, **values)
    band_floats = 0 if reads_in_place else ceil_div((band + LINE) * element_bytes, WORD)
    return Filled(fill_in("integer_product.c", arguments, **values, tiles=tiles), band_at + band_floats)
