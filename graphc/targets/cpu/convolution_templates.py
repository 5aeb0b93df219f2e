"""Chooses the blocks of convolutions, so that what a task works on stays in the level 2 cache."""

from __future__ import annotations

from graphc.ir import Dim, Node, Shape, bf16, ceil_div, f32, product, static
from graphc.ir.dims import at_most, round_up
from graphc.targets.cpu.axes import axes_of
from graphc.targets.cpu.expressions import Arguments
from graphc.targets.cpu.filters import PANEL, PackedConv, PackFilter
from graphc.targets.cpu.microkernels import FLOATS, FLOATS_BY_PAIRS, PAIRS, microkernel_for, microkernels_for
from graphc.targets.cpu.template import STRIP, Filled, block_of, fill_in, is_beyond_the_cache, padded_step, usual
from graphc.targets.cpu.transforms import LOAD_POINT, STORE_POINT, transform
from graphc.targets.cpu.winograd import Scheme
from graphc.targets.fusion.channels_last import Sliding
from graphc.targets.fusion.rendering import literal

WINDOW_FLOATS = 48 << 10  # in the windows of a block
POINT_FLOATS = 120 << 10  # in the points of a block, before and after the products
SHORT_WINDOW = 256  # multiply-adds for each result
HELD_COLUMNS = 256  # of the sums of several groups, which go to the epilogue together
MOST_TILES = 96  # in a block, as in kernel.h
MOST_BAND_TILES = 16  # as in kernel.h
BAND_FLOATS = 12 << 10  # in the pixels that are on their way to or from the points


def image_sizes(x: Shape, y: Shape) -> dict[str, Dim]:
    return {"batch": x[0], "height": x[1], "width": x[2], "result_height": y[1], "result_width": y[2]}


def window_sizes(op: Sliding) -> dict[str, int]:
    """Return the taps, the stride, the padding and the dilation of each axis, by the templates' names for them."""
    return {
        f"{name}_{field}": value
        for name, axis in zip("yx", axes_of(op), strict=True)
        for field, value in zip(("taps", "stride", "pad", "dilation"), axis, strict=True)
    }


def _streams(arguments: Arguments, node: Node) -> bool:
    """Say whether the packed filter is too large to stay in the cache."""
    return node.inputs[1].type.nbytes > arguments.schedule.hardware.level2_bytes // 2


def pack_filter(arguments: Arguments, node: Node, op: PackFilter) -> Filled:
    """Fill in pack_filter.c, which packs a filter at run time, into Winograd's points if the op has a tile."""
    _, points, channels, _ = static(node.type.shape)
    groups = op.packed_groups(channels)
    by_channel = op.is_transposed and not op.is_depthwise(channels)
    block = min(channels, PANEL if by_channel else round_up(max(1, 256 // op.tap_count), 2))
    if op.tile:
        y, x = op.schemes()
        source, target = (
            f"from + ({{y}} * {op.kernel_shape[1]} + {{x}}) * PANEL",
            f"to + ({{y}} * {x.points} + {{x}}) * to_step",
        )
        to_points = transform(y.g, x.g, source, target, store=STORE_POINT)
    else:
        to_points = f"  static const int taps[] = {{{', '.join(map(str, op.tap_order(channels)))}}};\n"
        to_points += f"  EACH_ROW(i, {points}) store(to + i * to_step, WIDTH, load(from + taps[i] * PANEL, WIDTH));"
    source = fill_in(
        "pack_filter.c",
        arguments,
        filter=arguments.operand_number(node.inputs[0]),
        packed=len(arguments.operands),
        transform=to_points,
        transposed=by_channel,
        has_pairs=op.has_pairs,
        rounds=op.rounds,
        groups=groups,
        filters=op.filters // groups,
        channels=channels,
        taps=op.tap_count,
        points=points,
        block_channels=block,
        channel_blocks=ceil_div(channels, block),
    )
    return Filled(source, block * op.tap_count * PANEL)


def direct(arguments: Arguments, node: Node, op: PackedConv, has_light_epilogue: bool) -> Filled:
    """Fill in direct.c, which computes a convolution or its transpose as a product of windows and packed filters.

    A light epilogue has only a few cheap statements. With one, and a short window, each tile goes to the epilogue
    straight from the registers.
    """
    x, y = node.inputs[0].type.shape, node.type.shape
    channels, positions = int(x[3]) // op.groups, product(y[:3])
    in_pairs = op.in_bfloat16 and bool(microkernels_for(arguments.schedule.hardware, PAIRS))
    stored = "0"
    if op.is_pointwise(x, y):
        x = y = (1, 1, positions)  # one long row
        stored = arguments.stored(node.inputs[0], bf16 if in_pairs else f32)
    values: dict[str, Dim | str] = dict(image_sizes(x, y))
    window, shares = channels, 1.0
    for name, axis in zip("yx", axes_of(op), strict=True):
        phases, stride = axis.phases(op.is_transposed), 1 if op.is_transposed else axis.stride
        taps = ", ".join(f"{{{len(taps)}, {first}, {apart}}}" for taps, first, apart in phases)
        values |= {f"{name}_phases": len(phases), f"{name}_taps": taps, f"{name}_stride": stride}
        longest = max(len(phase.taps) for phase in phases)
        window *= longest
        if name == "x" and axis.dilation == 1:  # neighbouring windows of a row share their columns
            shares = max(1, longest / stride)
    operands = PAIRS if in_pairs else FLOATS_BY_PAIRS if op.has_pairs else FLOATS
    microkernel = arguments.schedule.microkernel(operands)
    gap = PANEL if window % (8 * PANEL) == 0 else 0
    rows = round_up(min(max(int(WINDOW_FLOATS * shares) // window, 48), 96), microkernel.rows)
    if isinstance(positions, int):
        rows = min(rows, round_up(positions, microkernel.rows))
    rows = arguments.schedule.block("rows", rows, microkernel.rows, 1024)
    filters = op.filters // op.groups
    strip = min(STRIP, round_up(filters, PANEL))
    if usual(positions) >= 2 * rows:
        strip = next((n for n in (STRIP, 48, 32) if filters % n == 0), strip)
    strip = arguments.schedule.block("columns", strip, PANEL, STRIP)
    # After a short product, a trip through the cache to the epilogue takes a large share of the time.
    finishes = has_light_epilogue and filters % strip == 0 and not op.is_transposed
    finishes &= window <= SHORT_WINDOW * microkernel.speedup and not microkernel.is_matrix_unit
    # A strip takes in what little would be left after it.
    widest = strip + PANEL if filters > strip and 0 < filters % strip <= PANEL else strip
    sums_step = round_up(min(op.filters, HELD_COLUMNS), PANEL) + widest if op.groups > 1 and filters % PANEL else widest
    values["write_vector"] = (
        "KERNEL_write_vector(call, row + i, column + j * WIDTH, WIDTH, sums[i][j])" if finishes else ""
    )
    source = fill_in(
        "direct.c",
        arguments,
        **values,
        filter=arguments.operand_number(node.inputs[1]),
        groups=op.groups,
        channels=channels,
        filters=filters,
        finishes=finishes,
        prefetches=is_beyond_the_cache(node.inputs[0].type.shape, node.type.shape),
        taps=op.tap_count,
        block_rows=rows,
        strip=strip,
        widest_strip=widest,
        sums_step=sums_step,
        window_gap=gap,
        stored=stored,
        # A matrix unit has no tile that could finish in registers, but the template has the code for one.
        microkernel=(microkernel_for(arguments.schedule.hardware) if microkernel.is_matrix_unit else microkernel).name,
        tile_rows=microkernel.rows,
        multiply={FLOATS: "multiply", PAIRS: "multiply_pairs", FLOATS_BY_PAIRS: "multiply_by_pairs"}[operands],
        has_pairs=op.has_pairs,
        in_pairs=in_pairs,
        argument_count=arguments.count_so_far,
        streams=_streams(arguments, node),
    )
    return Filled(source, rows * (sums_step + window + gap))


def tiles_to_points(
    arguments: Arguments,
    operand: int,
    image: Shape,
    schemes: list[Scheme],
    counts: Shape,
    channels: int,
    tile_step: int,
    point_step: int,
) -> tuple[Filled, int]:
    """Fill in winograd_tiles.c, the function that transforms the tiles of an operand to Winograd's points.

    Return that function, whose scratch is a *band* of pixels for a few tiles of a row, and the number of tiles in a
    band.

    `operand` is the number of the anchor's operand, and `image` its shape. `schemes` and `counts`, the numbers of
    tiles, are for the vertical and the horizontal axis. The function takes up to `channels` channels at a time, and
    writes `[point, tile, channel]` with `point_step` and `tile_step` floats as the strides.
    """
    y, x = schemes
    band_channels = round_up(channels, PANEL)
    tiles = block_of(counts[1], min(MOST_BAND_TILES, max(4, BAND_FLOATS // (y.span * x.step * band_channels))))
    pixels = (tiles - 1) * x.step + x.span
    to_points = transform(
        y.b,
        x.b,
        "from + {y} * y_step + {x} * x_step",
        f"to + ({{y}} * {x.points} + {{x}}) * to_step",
        store=STORE_POINT,
    )
    source = fill_in(
        "winograd_tiles.c",
        arguments,
        operand=operand,
        transform=to_points,
        height=image[1],
        width=image[2],
        y_tiles=counts[0],
        y_span=y.span,
        y_step=y.step,
        y_start=y.start,
        x_tiles=counts[1],
        x_span=x.span,
        x_step=x.step,
        x_start=x.start,
        band_tiles=tiles,
        band_pixels=pixels,
        band_channels=band_channels,
        tile_step=tile_step,
        point_step=point_step,
    )
    return Filled(source, y.span * pixels * band_channels), tiles


def tiling(y: Scheme, x: Scheme, result: Shape) -> dict[str, Dim]:
    """Return the templates' values for the points of a tile and for the number of tiles on each axis.

    `y_spare` and `x_spare` have a bit for each point of the axis's last tile that reaches no result.
    """
    values: dict[str, Dim] = {"x_points": x.points, "points": y.points * x.points}
    for name, scheme, size in ("y", y, result[1]), ("x", x, result[2]):
        values[f"{name}_tiles"] = ceil_div(size, scheme.results)
        values[f"{name}_spare"] = sum(1 << point for point in scheme.spare_points(size))
    return values


def describe_tiling(arguments: Arguments, op: Sliding, schemes: list[Scheme], image: Shape, result: Shape) -> str:
    """Render `KERNEL_tiling`, which tells the routines of winograd_exceptions.c how to compute a tile directly."""
    extra = op.output_padding if isinstance(op, PackedConv) else ()
    if extra:
        windows_touch_the_image = all(map(at_most, extra, op.after))
    else:
        windows_touch_the_image = all(
            at_most(pad + 1, taps) for pad, taps in zip(op.pads, op.kernel_shape * 2, strict=True)
        )
    values = {}
    for name, axis, scheme in zip("yx", axes_of(op), schemes, strict=True):
        fields = {field: getattr(axis, field) for field in ("kernel", "stride", "pad")}
        fields |= {field: getattr(scheme, field) for field in ("start", "step", "span", "results", "points")}
        values[f"{name}_axis"] = ", ".join(f".{field} = {value}" for field, value in fields.items())
        values[f"{name}_windows"] = ", ".join(f"{{{window.start}, {len(window)}}}" for window in scheme.windows)
        values[f"{name}_to_taps"] = ", ".join(literal(float(factor)) for factor in scheme.to_taps.flat)
    return fill_in(
        "winograd_tiling.c",
        arguments,
        **values,
        **image_sizes(image, result),
        channels=image[3],
        is_transposed=bool(extra),
        is_gradient=not isinstance(op, PackedConv) or op.is_gradient,
        has_windows_of_padding=not windows_touch_the_image,
    )


def winograd(arguments: Arguments, node: Node, op: PackedConv) -> Filled:
    """Fill in winograd.c, which computes a convolution or its transpose by Winograd's algorithm."""
    image, result = node.inputs[0].type.shape, node.type.shape
    (y, x), channels = op.schemes(), int(image[3])
    counts, points = (ceil_div(result[1], y.results), ceil_div(result[2], x.results)), y.points * x.points
    tile_step, pixel_step = (
        padded_step(n) if n % (16 * PANEL) == 0 else round_up(n, PANEL) for n in (channels, op.filters)
    )
    widest = max(tile_step, pixel_step)
    # Filters that do not fit the cache come from memory for each block, which then needs more tiles to hide that.
    fewest = 24 if points * channels * op.filters <= POINT_FLOATS * 2 else 66
    tile_rows = arguments.schedule.microkernel().rows
    block = round_up(min(max(POINT_FLOATS // (points * widest), fewest), MOST_TILES), tile_rows)
    if isinstance(total := result[0] * product(counts), int):
        block = min(block, round_up(total, tile_rows))
    block = arguments.schedule.block("tiles", block, tile_rows, MOST_TILES)
    point_step = padded_step(block * widest)
    tiles, band_tiles = tiles_to_points(arguments, 0, image, [y, x], counts, channels, tile_step, point_step)
    to_pixels = transform(
        y.a,
        x.a,
        f"from + ({{y}} * {x.points} + {{x}}) * from_step",
        "to + {y} * y_step + {x} * x_step",
        load=LOAD_POINT,
    )
    source = fill_in(
        "winograd.c",
        arguments,
        **image_sizes(image, result),
        tiling=describe_tiling(arguments, op, [y, x], image, result),
        tiles=tiles.source,
        to_pixels=to_pixels,
        filter=arguments.operand_number(node.inputs[1]),
        channels=channels,
        filters=op.filters,
        **tiling(y, x, result),
        y_results=y.results,
        x_results=x.results,
        block_tiles=block,
        tile_rows=tile_rows,
        band_tiles=band_tiles,
        strip=STRIP,
        tile_step=tile_step,
        point_step=point_step,
        pixel_step=pixel_step,
        prefetching_points=ceil_div(points, 3),
        streams=_streams(arguments, node),
    )
    band = max(int(tiles.own_floats), y.results * band_tiles * x.results * pixel_step)
    return Filled(source, (points + 1) * point_step + band)
