"""Renders graphc's own kernel for float32 products and convolutions, which gets full precision from tensor cores."""

from __future__ import annotations

import itertools
import math
import string
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from graphc.ir import TensorType, f32, static
from graphc.ir.target import GeneratedKernel
from graphc.targets.cuda.expressions import THREADS, template_text
from graphc.targets.cuda.library_ops import CublasProduct, Cudnn, CudnnBackwardData, CudnnForward, LibraryOp
from graphc.targets.cuda.tensor_cores import instructions_for

DEPTH = 16  # terms that a block takes at a time, as in gemm.cu
# Each shape of a block's tile, with the blocks that share a multiprocessor, and the time for each of its products.
TILES = {(128, 128): (1, 1.0), (128, 64): (2, 1.1), (64, 128): (2, 1.1)}
START_TERMS = 64  # a block's start and its stores take as long as so many terms
TERMS_A_SUMMED_ELEMENT = 60  # on all multiprocessors; each split writes the whole result, which is then read again
MOST_SPLITS = 256


class Matrices(NamedTuple):
    """Describes an op as a stack of matrix products, each of `rows` by `depth` times `depth` by `columns`."""

    template: str  # the file that says where the operands' elements lie
    products: int
    rows: int
    columns: int
    depth: int
    along_k: tuple[bool, bool]  # for each operand, whether its terms lie side by side, or else its rows or columns
    adjacent: tuple[int, int]  # for each operand, how many of its elements lie side by side
    values: dict[str, int]
    is_swapped: bool = False  # the left matrix comes from the second operand


@lru_cache(2048)
def gemm_kernel(op: LibraryOp, types: tuple[TensorType, ...], room: int, processors: int) -> GeneratedKernel | None:
    """Return the kernel for a library op, or None if the template does not take it.

    `types` are those of the two operands and the result, whose addresses are the kernel's arguments. Its scratch is the
    op's workspace, of `room` bytes. `processors` counts the GPU's multiprocessors.
    """
    shapes = [static(type.shape) for type in types]
    matrices = _of_product(op, shapes) if isinstance(op, CublasProduct) else _of_convolution(op, shapes)
    if matrices is None or types[0].dtype is not f32:
        return None
    size = math.prod(shapes[2])
    tile, splits = _fastest_tiling(matrices, size, max(1, min(room // types[2].nbytes, MOST_SPLITS)), processors)
    values = {
        **matrices.values,
        **{name: getattr(matrices, name) for name in ("rows", "columns", "depth")},
        **instructions_for(f32),
        "tile_rows": tile[0],
        "tile_columns": tile[1],
        "resident_blocks": TILES[tile][0],
        "splits": splits,
        "run": _run(matrices, splits),
        "size": size,
    }
    for index, side in enumerate(("left", "right")):
        values[side] = index ^ matrices.is_swapped
        values[f"{side}_along_k"] = int(matrices.along_k[index])
        values[f"{side}_run"] = 1 if matrices.adjacent[index] % 4 else 4
    source = "\n".join(map(template_text, ("tensor_cores.cu", matrices.template, "gemm.cu")))
    source = string.Template(source).substitute(values)
    source = string.Template(template_text("kernel.cu")).substitute(lanes=1, arguments=len(types), source=source)
    finish = [("_finish", math.ceil(size / THREADS))] if splits > 1 else []
    return GeneratedKernel(source, (), 0, launches=(("", _tiles(matrices, tile) * splits), *finish))


def _tiles(matrices: Matrices, tile: tuple[int, int]) -> int:
    return matrices.products * math.ceil(matrices.rows / tile[0]) * math.ceil(matrices.columns / tile[1])


def _run(matrices: Matrices, splits: int) -> int:
    """Return how many terms of a sum each of its splits takes."""
    return math.ceil(matrices.depth / splits / DEPTH) * DEPTH


def _fastest_tiling(matrices: Matrices, size: int, most_splits: int, processors: int) -> tuple[tuple[int, int], int]:
    """Return the tile, and the number of splits of each sum, with the least estimated time.

    The estimate favours a choice whose last round of blocks nearly fills the GPU. `size` counts the result's elements,
    and `processors` the GPU's multiprocessors.
    """

    def time(choice: tuple[tuple[int, int], int]) -> float:
        tile, splits = choice
        rounds = math.ceil(_tiles(matrices, tile) * splits / processors)
        summed = (splits + 0.5) * size * TERMS_A_SUMMED_ELEMENT / processors if splits > 1 else 0
        return rounds * math.prod(tile) * TILES[tile][1] * (_run(matrices, splits) + START_TERMS) + summed

    return min(itertools.product(TILES, range(1, most_splits + 1)), key=time)


def _of_product(op: CublasProduct, shapes: Sequence[Sequence[int]]) -> Matrices:
    a, b, (count, rows, columns) = shapes
    steps = {f"{side}_step": x[1] * x[2] * (x[0] > 1) for side, x in (("left", a), ("right", b))}
    depth = a[1] if op.trans_a else a[2]
    return Matrices("gemm_product.cu", count, rows, columns, depth, (not op.trans_a, op.trans_b), (a[2], b[2]), steps)


def _of_convolution(op: LibraryOp, shapes: Sequence[Sequence[int]]) -> Matrices | None:
    """Describe a convolution or one of its gradients as matrix products, or return None if the template lacks it.

    The template takes one or two axes and one group. The image's gradient may not have both a stride and a dilation on
    one axis. `shapes` are those of the two operands and the result.
    """
    if not isinstance(op, Cudnn) or op.groups != 1 or len(op.strides) > 2:
        return None
    unit = (1,) * (len(op.strides) == 1)  # a signal is an image of one row
    named = {name: (shape[0], *unit, *shape[1:]) for name, shape in zip(op.tensors, shapes, strict=True)}
    (batch, height, width, channels), (filters, *taps, _) = named["image"], named["filter"]
    strides, dilations = unit + op.strides, unit + op.dilations
    window = {"taps": taps, "stride": strides, "dilation": dilations, "pad": (0,) * len(unit) + static(op.before)}
    values = {f"{axis}_{field}": each[i] for field, each in window.items() for i, axis in enumerate("yx")}
    values |= {"height": height, "width": width, "channels": channels, "filters": filters}
    values |= {"output_height": named["output"][1], "output_width": named["output"][2]}
    pixels, terms = math.prod(named["output"][:3]), math.prod(taps) * channels
    if isinstance(op, CudnnForward):
        return Matrices("gemm_windows.cu", 1, pixels, filters, terms, (True, True), (channels, terms), values)
    if not isinstance(op, CudnnBackwardData):
        return Matrices("gemm_windows.cu", 1, filters, terms, pixels, (False, False), (filters, channels), values, True)
    if any(stride > 1 and dilation > 1 for stride, dilation in zip(strides, dilations, strict=True)):
        return None
    rows = batch * math.ceil(height / strides[0]) * math.ceil(width / strides[1])
    depth = filters * math.prod(math.ceil(count / stride) for count, stride in zip(taps, strides, strict=True))
    phases = math.prod(strides)
    return Matrices("gemm_phases.cu", phases, rows, channels, depth, (True, False), (filters, channels), values)
