"""Moving images and vectors into the blocked layout."""

from __future__ import annotations

from graphc.ir import Value
from graphc.ir.target import Target
from graphc.ops.shapes import pad_axes
from graphc.targets.cpu.blocked import FromBlocked, ToBlocked


def blocked(x: Value, block: int) -> Value:
    """`[N, C, H, W]` in blocks. It looks through `from_blocked`, which then dies unless something else reads it."""
    if isinstance(x.node.op, FromBlocked):
        return Value(x.emitter, x.node.inputs[0])
    return ToBlocked(block)(pad_axes(x, {1: (0, -int(x.shape[1]) % 4)}))  # the kernel reads four channels at a time


def padded(x: Value, block: int, *axes: int) -> Value:
    """With zeros up to whole blocks on these axes."""
    return pad_axes(x, {axis: (0, -int(x.shape[axis]) % block) for axis in axes})


def block_of(target: Target) -> int:
    """A pass that is run by name, for a target without blocked kernels, takes AVX2's block."""
    return target.block or 8
