"""Chooses the blocks of convolutions, so that what a task works on stays in the level 2 cache."""

from __future__ import annotations

from graphc.ir import Dim, Node, Shape, ceil_div, product, static
from graphc.targets.cpu.axes import axes_of
from graphc.targets.cpu.expressions import Arguments
from graphc.targets.cpu.filters import PANEL, PackedConv, PackFilter
from graphc.targets.cpu.template import STRIP, TILE_ROWS, Filled, block_of, fill_in, padded_step, round_up
from graphc.targets.cpu.transforms import transform
from graphc.targets.cpu.winograd import Scheme

WINDOW_FLOATS = 48 << 10  # in the windows of a block
POINT_FLOATS = 120 << 10  # in the points of a block, before and after the products
BAND_FLOATS = 12 << 10  # in the pixels that are on their way to or from the points


def image_sizes(x: Shape, y: Shape) -> dict[str, Dim]:
    return {"batch": x[0], "height": x[1], "width": x[2], "result_height": y[1], "result_width": y[2]}


def pack_filter(arguments: Arguments, node: Node, op: PackFilter) -> Filled:
    _, points, channels, _ = static(node.type.shape)
    groups = op.packed_groups(channels)
    by_channel = op.is_transposed and not op.is_depthwise(channels)
    block = min(channels, PANEL if by_channel else max(1, 256 // op.tap_count))
    if op.tile:
        y, x = op.schemes()
        source, target = (
            f"from + ({{y}} * {op.kernel_shape[1]} + {{x}}) * PANEL",
            f"to + ({{y}} * {x.points} + {{x}}) * to_step",
        )
        to_points = transform(y.g, x.g, source, target)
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
        groups=groups,
        filters=op.filters // groups,
        channels=channels,
        taps=op.tap_count,
        points=points,
        block_channels=block,
        channel_blocks=ceil_div(channels, block),
    )
    return Filled(source, block * op.tap_count * PANEL)


def direct(arguments: Arguments, node: Node, op: PackedConv) -> Filled:
    x, y = node.inputs[0].type.shape, node.type.shape
    channels, positions = int(x[3]) // op.groups, product(y[:3])
    if op.tap_count == 1 and x[:3] == y[:3] and op.strides == (1, 1) and not any(op.before):
        x = y = (1, 1, positions)  # one long row
    values: dict[str, Dim | str] = dict(image_sizes(x, y))
    window, shares = channels, 1.0
    for name, axis in zip("yx", axes_of(op), strict=True):
        phases, stride = axis.phases(op.is_transposed), 1 if op.is_transposed else axis.stride
        taps = ", ".join(f"{{{len(taps)}, {first}, {apart}}}" for taps, first, apart in phases)
        values |= {f"{name}_phases": len(phases), f"{name}_taps": taps, f"{name}_stride": stride}
        longest = max(len(phase.taps) for phase in phases)
        window, shares = window * longest, max(1, longest / stride) if axis.dilation == 1 else 1
    gap = PANEL if window % (8 * PANEL) == 0 else 0
    rows = round_up(min(max(int(WINDOW_FLOATS * shares) // window, 48), 96), TILE_ROWS)
    if isinstance(positions, int):
        rows = min(rows, round_up(positions, TILE_ROWS))
    strip = min(STRIP, round_up(op.filters // op.groups, PANEL))
    source = fill_in(
        "direct.c",
        arguments,
        **values,
        filter=arguments.operand_number(node.inputs[1]),
        groups=op.groups,
        channels=channels,
        filters=op.filters // op.groups,
        taps=op.tap_count,
        block_rows=rows,
        strip=strip,
        window_gap=gap,
    )
    return Filled(source, rows * (strip + window + gap))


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
    """The function that transforms an operand, its band, and how many tiles that holds."""
    y, x = schemes
    band_channels = round_up(channels, PANEL)
    tiles = block_of(counts[1], min(16, max(4, BAND_FLOATS // (y.span * x.step * band_channels))))
    pixels = (tiles - 1) * x.step + x.span
    to_points = transform(
        y.b, x.b, "from + {y} * y_step + {x} * x_step", f"to + ({{y}} * {x.points} + {{x}}) * to_step"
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


def winograd(arguments: Arguments, node: Node, op: PackedConv) -> Filled:
    image, result = node.inputs[0].type.shape, node.type.shape
    (y, x), channels = op.schemes(), int(image[3])
    counts, points = (ceil_div(result[1], y.results), ceil_div(result[2], x.results)), y.points * x.points
    strip = min(STRIP, round_up(op.filters, PANEL))
    # Filters that do not fit the cache come from memory for each block, which then needs more tiles to hide that.
    fewest = 24 if points * channels * op.filters <= POINT_FLOATS * 2 else 66
    block = round_up(min(max(POINT_FLOATS // (points * (channels + strip)), fewest), 96), TILE_ROWS)
    if isinstance(total := result[0] * product(counts), int):
        block = min(block, round_up(total, TILE_ROWS))
    tile_step = padded_step(channels) if channels % (16 * PANEL) == 0 else round_up(channels, PANEL)
    point_step, sums_step = padded_step(block * tile_step), padded_step(block * strip)
    tiles, band_tiles = tiles_to_points(arguments, 0, image, [y, x], counts, channels, tile_step, point_step)
    to_pixels = transform(
        y.a, x.a, f"from + ({{y}} * {x.points} + {{x}}) * from_step", "to + {y} * y_step + {x} * x_step"
    )
    source = fill_in(
        "winograd.c",
        arguments,
        **image_sizes(image, result),
        tiles=tiles.source,
        to_pixels=to_pixels,
        filter=arguments.operand_number(node.inputs[1]),
        channels=channels,
        filters=op.filters,
        points=points,
        y_tiles=counts[0],
        x_tiles=counts[1],
        y_results=y.results,
        x_results=x.results,
        block_tiles=block,
        band_tiles=band_tiles,
        strip=strip,
        tile_step=tile_step,
        point_step=point_step,
        sums_step=sums_step,
    )
    band = max(int(tiles.own_floats), y.results * band_tiles * x.results * strip)
    return Filled(source, points * (point_step + sums_step) + band)
