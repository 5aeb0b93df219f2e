"""This module makes up the operands on which a kernel is tried."""

from __future__ import annotations

import numpy as np

from graphc.ir import Array, Node, TensorType, boolean
from graphc.ops.elementwise import Div, Mod
from graphc.ops.fused import Fused
from graphc.ops.indexing import Scatter
from graphc.ops.indexing_nd import ScatterND
from graphc.runtime.cuda.stream import Stream
from graphc.runtime.device import Slot
from graphc.targets.fusion.channels_last import ResampleLast
from graphc.targets.fusion.loop_nests import nests_of
from graphc.targets.fusion.views import view_of

PERIOD = 100_003  # elements, after which a tensor repeats. It is prime, so no two rows or images are equal
STEPS = 8  # from one whole number to the next


def operand_patterns(node: Node, is_signed: bool, flag: bool) -> list[Array]:
    """Return a pattern for each operand of a node whose sizes are bound: its first elements, which `fill` repeats.

    Floats lie on a coarse grid, so every type holds them, sums seldom round, and two of them are often equal. With
    `is_signed`, the largest operands have both signs. The others stay positive, since they are often variances and
    divisors. `flag` is the value of each operand that is a single bool.
    """
    rng, largest = np.random.default_rng(0), max((int(x.size) for x in node.input_types), default=0)
    is_signed &= node.type.dtype.numpy.kind != "u"  # devices differ on a negative float as an unsigned integer
    patterns = []
    for type in node.input_types:
        values: Array
        count = min(int(type.size), PERIOD)
        if type.dtype is boolean:
            values = rng.random(count) < 0.75 if count > 1 else np.full(1, flag)
        elif not type.dtype.is_float:
            values = rng.integers(0, 4, count)
        elif is_signed and 8 * int(type.size) > largest > 1:
            values = rng.integers(-2 * STEPS, 2 * STEPS + 1, count) / STEPS
        else:
            values = rng.integers(STEPS // 2, 2 * STEPS + 1, count) / STEPS
        patterns.append(np.asarray(values).astype(type.dtype.numpy))
    for index, places in (_rising_places(node) | _valid_operands(node, patterns, rng)).items():
        patterns[index] = places
    return patterns


def _valid_operands(node: Node, patterns: list[Array], rng: np.random.Generator) -> dict[int, Array]:
    """Return, by the operand's index, the special patterns that an unfused op needs to have just one right result.

    Indices are in range, and integer divisors are not 0. A scatter's updates are all equal, since any of the updates
    for one place may stay.
    """
    if isinstance(node.op, Div | Mod) and node.type.dtype.is_integer:
        return {1: patterns[1] + 1}
    sizes = [int(size) for nest in nests_of(node) or () for size, _ in nest.indices]
    found = {1: rng.integers(0, min(sizes), len(patterns[1]), patterns[1].dtype)} if sizes else {}
    return found | ({2: np.full_like(patterns[2], 5)} if isinstance(node.op, Scatter | ScatterND) else {})


def _rising_places(node: Node) -> dict[int, Array]:
    """Return, by the operand's index, the coordinates at which a resizing kernel interpolates. They must never fall.

    For any other kernel the result is empty.
    """
    found = {}
    body = node.op.body.graph if isinstance(node.op, Fused) else None
    for inner in body.nodes if body else ():
        if body and isinstance(inner.op, ResampleLast):
            image, *axes = inner.inputs
            for places, size in zip(axes, inner.op.sizes or image.type.shape[1:3], strict=True):
                index = list(body.inputs.values()).index(view_of(places).base)
                found[index] = np.linspace(0, int(size) - 1, int(places.type.size), dtype=np.float32)
    return found


def fill(slot: Slot, pattern: Array, stream: Stream) -> None:
    """Fill a tensor with repeats of a pattern, which is no longer than the tensor.

    Only the pattern crosses to the GPU, which doubles it again and again. Those copies are queued on `stream`, and may
    not have ended when this returns.
    """
    stream.synchronize()
    slot.block.slot(slot.offset, TensorType.of(pattern)).write(pattern)
    filled = pattern.nbytes
    while filled < slot.type.nbytes:
        stream.copy(slot.address + filled, slot.address, min(filled, slot.type.nbytes - filled))
        filled *= 2
