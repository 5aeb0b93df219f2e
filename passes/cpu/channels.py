"""Arithmetic with one value a channel, and sums over each channel, on blocked images."""

from __future__ import annotations

from graphc.ir import Node, Value, ceil_div, f32, static
from graphc.ops.elementwise import Mul
from graphc.passes.cpu.layout import blocked, padded
from graphc.targets.cpu.blocked import FromBlocked, as_blocked
from graphc.targets.cpu.blocked_channels import BlockedAffine, BlockedDots, BlockedMeans

LONGEST_RUN = 1024  # pixels that a kernel adds in sequence


def is_per_channel(x: Value, channels: int) -> bool:
    return (
        x.rank <= 4 and (1,) * (4 - x.rank) + x.shape == (1, channels, 1, 1) and not isinstance(x.node.op, FromBlocked)
    )


def affine(x: Value, block: int, scale: Value | None, shift: Value | None) -> Value:
    """`x * scale + shift`. A shift joins the scaling before it."""
    image = blocked(x, block)
    vectors = [padded(v.reshape(-1), block, 0) for v in (scale, shift) if v is not None]
    if scale is not None:
        return BlockedAffine()(image, *vectors)
    if image.node.op == BlockedAffine() and len(image.node.inputs) == 2:
        return BlockedAffine()(*(Value(x.emitter, node) for node in image.node.inputs), *vectors)
    return BlockedAffine()(image, x.emitter.full(f32[vectors[0].shape], 1), *vectors)


def _chunks(x: Value) -> int:
    pixels = int(x.shape[2] * x.shape[3])
    return next(count for count in range(ceil_div(pixels, LONGEST_RUN), pixels + 1) if pixels % count == 0)


def means(x: Value, block: int) -> Value:
    """The mean of each channel of each image, blocked."""
    parts = BlockedMeans(_chunks(x))(blocked(x, block))
    return as_blocked(parts.mean(2).reshape(*parts.shape[:2], 1, 1, block))


def means_by_row(x: Value, block: int) -> Value:
    """`means` for an image of open size. Each row is a run."""
    rows = BlockedMeans(x.shape[2])(blocked(x, block))
    return as_blocked(rows.mean(2).reshape(*rows.shape[:2], 1, 1, block))


def sums(x: Value, block: int, only_use: bool) -> Value:
    """The sum of each channel. A product that has no other use is never stored."""
    image = blocked(x, block)
    pixels = int(x.shape[2] * x.shape[3])
    chunks = _chunks(x)
    match image.node:
        case Node(Mul(), (a, b)) if only_use and a.type == b.type:
            parts, weight = BlockedDots(chunks)(Value(x.emitter, a), Value(x.emitter, b)), 1
        case _:
            parts, weight = BlockedMeans(chunks)(image), pixels // chunks
    n, blocks, *_ = static(parts.shape)
    total = parts.reshape(n, -1).sum(0) if n > 1 else parts
    total = total.reshape(blocks, chunks, block).sum(1) if chunks > 1 else total
    total = total.reshape(-1).slice(0, 0, int(x.shape[1]))
    return total * weight if weight > 1 else total
