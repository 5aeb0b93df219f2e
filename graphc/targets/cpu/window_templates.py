"""Chooses the blocks of the kernels that keep channels apart: depthwise convolution, pooling and resampling."""

from __future__ import annotations

import math

from graphc.ir import Dim, Node, ancestors, ceil_div
from graphc.ir.dims import round_up
from graphc.targets.cpu.axes import axes_of
from graphc.targets.cpu.convolution_templates import image_sizes
from graphc.targets.cpu.expressions import Arguments
from graphc.targets.cpu.filters import PANEL, PackedConv, is_plain_product
from graphc.targets.cpu.schedules import Schedule
from graphc.targets.cpu.template import Filled, block_of, fill_in, is_beyond_the_cache, usual
from graphc.targets.fusion.channels_last import PoolLast, ResampleLast, Sliding, UnpoolLast, WeightGradLast

STRIP_FLOATS = 8192  # in a row of a strip
TASK_FLOATS = 1 << 15
LINES_AFTER_A_PRODUCT = 28  # in a task
RESAMPLED_STRIP = 32  # pixels of a result that go to the epilogue together
FILTER_PARTS = 16
# How each kind of window starts, and how it takes in a pixel's `value` at a tap.
COMBINING = {
    "depthwise": ("0", "result[i] = multiply_add(value, load(filter + tap * PANEL, WIDTH), result[i]);"),
    "sum": ("0", "result[i] += value;"),
    "max": ("-INFINITE", "result[i] = maximum(result[i], value);"),
    "winner": (
        "0",
        "const ints wins = ~(value <= best[i]) & (best[i] == best[i]);\n"
        "        result[i] = blend(wins, number(tap), result[i]), best[i] = blend(wins, value, best[i]);",
    ),
    "unpool": ("0", "result[i] += blend(load(place + RING_FLOATS, WIDTH) == (float)tap, value, number(0));"),
}


def _geometry(
    schedule: Schedule, op: Sliding, x: tuple[Dim, ...], y: tuple[Dim, ...], transposed: bool
) -> dict[str, int]:
    """Return the templates' values for the window on each axis, and for the blocks of channels and of columns.

    The values also size the *ring*, the scratch that holds the rows of the operand which a window spans. `x` is the
    shape of the image that the window reads, and `y` that of the result, both channels-last.
    """
    values: dict[str, int] = {}
    for name, axis in zip("yx", axes_of(op), strict=True):
        stride, phases = (1, axis.stride) if transposed else (axis.stride, 1)
        first, apart = (axis.pad, -axis.dilation) if transposed else (-axis.pad, axis.dilation)
        lowest, highest = sorted([first, first + (axis.kernel - 1) * apart])
        window = {"taps": axis.kernel, "stride": stride, "phases": phases, "first": first, "apart": apart}
        window |= {"lowest": lowest // phases, "highest": highest}
        values |= {f"{name}_{key}": value for key, value in window.items()}
    channels, phases = schedule.block("channels", block_of(x[3], 512, PANEL), PANEL), values["x_phases"]
    group = 7 if phases == 1 and usual(y[2]) % 7 == 0 else math.lcm(phases, 4) if phases <= 4 else phases
    group = schedule.block("group", group, phases, 16)
    strip = schedule.block("strip", block_of(y[2], max(2 * group, STRIP_FLOATS // channels), group), group)
    pixels = ((strip - 1) * values["x_stride"] + values["x_highest"]) // phases - values["x_lowest"] + 1
    slots = (op.kernel_shape[0] - 1) * op.dilations[0] // values["y_phases"] + 1
    values |= {"block_channels": channels, "group": group, "strip": strip, "ring_pixels": pixels, "slots": slots}
    values["prefetches"] = is_beyond_the_cache(x, y)
    return values | {"ring_floats": slots * pixels * channels, "task_lines": max(8, TASK_FLOATS // (strip * channels))}


def window(
    arguments: Arguments, node: Node, op: PackedConv | PoolLast | UnpoolLast, has_light_epilogue: bool
) -> Filled:
    """Fill in window.c, for a depthwise convolution or its transpose, a pooling, or max pooling's gradient.

    With `has_light_epilogue`, each vector of the result goes to the epilogue straight from the registers.
    """
    x, y = node.inputs[0].type.shape, node.type.shape
    kind = op.mode if isinstance(op, PoolLast) else "unpool" if isinstance(op, UnpoolLast) else "depthwise"
    blocks = _geometry(
        arguments.schedule, op, x, y, transposed=not isinstance(op, PoolLast) and bool(op.output_padding)
    )
    (start, combine), outside = COMBINING[kind], "-INFINITE" if kind in ("max", "winner") else "0"
    images = [f"{{KERNEL_read{i}, {arguments.size(x[1])}, {arguments.size(x[2])}, {outside}}}" for i in op.computed]
    weights = (
        f"(const float *)call->arguments[{arguments.operand_number(node.inputs[1])}]"
        if kind == "depthwise"
        else "results"
    )
    is_forward = isinstance(op, PoolLast) or not op.output_padding
    stored = arguments.stored(node.inputs[0]) if is_forward else "0"
    if any(map(is_plain_product, ancestors(node.inputs))):  # each task computes the rows at its edges again
        blocks["task_lines"] = max(blocks["task_lines"], LINES_AFTER_A_PRODUCT)
    source = fill_in(
        "window.c",
        arguments,
        **image_sizes(x, y),
        **blocks,
        channels=x[3],
        start=start,
        combine=combine.replace("RING_FLOATS", str(blocks["ring_floats"])),
        images=", ".join(images),
        operands=len(images),
        filter=weights,
        outside=outside,
        stored=stored,
        is_stored=stored != "0",
        pixel_step=blocks["block_channels"] if stored == "0" else x[3],
        finishes=has_light_epilogue,
        write_vector="KERNEL_write_vector(call, pixel + i, column, lanes, result[i])" if has_light_epilogue else "",
    )
    rings = len(images) * (blocks["ring_floats"] + 2 * blocks["slots"])
    return Filled(source, blocks["strip"] * blocks["block_channels"] + rings + 2 * op.kernel_shape[0])


def depthwise_gradient(arguments: Arguments, node: Node, op: WeightGradLast, partials: int) -> Filled:
    """Fill in window_filter.c, which computes the gradient of a depthwise filter.

    The kernel's partial sums start at float number `partials` of the shared scratch.
    """
    x, dy = (each.type.shape for each in node.inputs)
    blocks = _geometry(arguments.schedule, op, x, dy, transposed=False)
    source = fill_in(
        "window_filter.c",
        arguments,
        **image_sizes(x, dy),
        **blocks,
        channels=x[3],
        partials=partials,
        most_parts=FILTER_PARTS,
    )
    own = blocks["strip"] * blocks["block_channels"] + blocks["ring_floats"] + 2 * blocks["slots"]
    return Filled(source, max(own, PANEL * op.tap_count), FILTER_PARTS * op.tap_count * round_up(int(x[3]), PANEL))


def resample(arguments: Arguments, node: Node, op: ResampleLast) -> Filled:
    """Fill in resample.c, which interpolates an image at given places, or computes the transpose of that."""
    x, y = node.inputs[0].type.shape, node.type.shape
    channels = arguments.schedule.block("channels", block_of(x[3], 64, PANEL), PANEL)
    slots = min(8, 2 * ceil_div(usual(x[1]), usual(y[1]))) if op.sizes else 2
    y_places, x_places = (arguments.operand_number(places) for places in node.inputs[1:])
    source = fill_in(
        "resample.c",
        arguments,
        **image_sizes(x, y),
        transposed=bool(op.sizes),
        channels=x[3],
        block_channels=channels,
        slots=slots,
        strip=RESAMPLED_STRIP,
        y_places=y_places,
        x_places=x_places,
    )
    return Filled(source, ((slots + 1) * x[2] + RESAMPLED_STRIP) * channels + 4 * y[2])
