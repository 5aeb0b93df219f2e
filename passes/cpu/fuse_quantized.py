"""Gives each product of quantized operands the kernel that multiplies their integers."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from graphc.ir import (
    Array,
    Graph,
    Lazy,
    Node,
    TensorType,
    Value,
    Weight,
    ancestors,
    bf16,
    ceil_div,
    f32,
    i8,
    i32,
    product,
    static,
    u8,
)
from graphc.ir.hardware import Hardware
from graphc.ir.lazy import piece_rows, recipe
from graphc.ir.target import Target
from graphc.ops.convolution import Conv, Convolution
from graphc.ops.elementwise import Cast
from graphc.ops.matmul import Gemm, MatMul
from graphc.ops.quantization import UNSIGNED_ZERO, Dequantize, Quantize, RoundToByte, UnpackNibbles
from graphc.ops.shapes import Broadcast, Reshape, Slice, Transpose
from graphc.passes.cpu.costs import Problem, direct_cost, winograd_cost
from graphc.passes.cpu.pack_matrices import filter_pieces
from graphc.passes.lower.channels_last import window_of
from graphc.passes.optimize.fold_constants import FREE_BYTES, key_of, value_of
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite
from graphc.targets.cpu.axes import axes_of
from graphc.targets.cpu.filters import PANEL, packed_rows_key
from graphc.targets.cpu.integer_products import LONGEST_DEPTH, POINTWISE, BlockProduct, IntegerAnchor, IntegerConv
from graphc.targets.cpu.microkernels import INTEGERS, microkernel_for
from graphc.targets.cpu.template import usual
from graphc.targets.cpu.winograd import tile_sizes
from graphc.targets.fusion.channels_last import to_first, to_last

FEWEST_GROUP_FILTERS = 4  # with fewer, most lanes of an integer product would be idle
MOST_WINOGRAD_WEIGHTS = 1 << 18  # in a filter that is stored in Winograd's form, at 16 times its bytes or more


class Quantized(NamedTuple):
    """This holds a `dequantize` op and its operands."""

    op: Dequantize
    integers: Value
    scale: Value
    zero_point: Value | None = None

    @staticmethod
    def of(x: Value) -> Quantized | None:
        """Return the op and the operands of `x` if it is a `dequantize`, and else None."""
        op = x.node.op
        return Quantized(op, *(Value(x.emitter, y) for y in x.node.inputs)) if isinstance(op, Dequantize) else None

    def varies_only_on(self, *axes: int) -> bool:
        """Say whether the scale is the same along all other axes."""
        return all(size == 1 for axis, size in enumerate(self.scale.shape) if axis not in axes)

    def block_on(self, axis: int) -> int:
        """Return how many elements along the axis share a scale, or 0 if all do."""
        if not self.scale.rank or self.scale.shape[axis] == 1:
            return 0
        return self.op.block if self.op.block and self.op.axis == axis else 1


@register_pass(optional=True)
def fuse_quantized(graph: Graph, log: PassLog, target: Target) -> Graph:
    """Give each product or convolution of quantized operands the kernel for integers, and pack its weight.

    Any other product with a quantized weight multiplies floats. It reads a large matrix through its prologue, while a
    filter or a small matrix is stored dequantized.
    """

    def rule(r: Rewriter, node: Node) -> Value | None:
        if not isinstance(node.op, Convolution | Gemm | MatMul) or node.has_empty_value or node in r.constants:
            return None
        first, weight, *bias = r.values(node)
        if weight.node not in r.constants or not any(x.op.decompresses for x in ancestors([weight.node])):
            return None
        x, w, y = Quantized.of(first), Quantized.of(weight), None
        if x and w and _one_zero_point(r, x) is not None:
            y = (
                _convolved(r, node, x, w, target.hardware)
                if isinstance(node.op, Convolution)
                else _multiplied(r, node, x, w)
            )
        if y is not None:
            log.applied[node.op.name] += 1
            return y + bias[0].along(1, y.rank) if bias else y
        log.declined.append(f"{node.describe()}: it multiplies floats")
        if isinstance(node.op, Convolution) or weight.type.nbytes <= FREE_BYTES:
            return node.op(first, r.weight(key_of(weight.node), value_of(weight.node, r.weights)), *bias)
        return None

    return rewrite(_with_unsigned_activations(graph), rule) if graph.has(Dequantize) else graph


def _with_unsigned_activations(graph: Graph) -> Graph:
    """Make the signed activations of products unsigned, by adding 128 to their integers and their zero points.

    The kernels take unsigned bytes. Every other `dequantize` of such an activation reads the unsigned form too.
    """

    def source_of(q: Node) -> Node:
        return source_of(q.inputs[0]) if isinstance(q.op, Dequantize | Reshape | Slice | Transpose) else q

    products = (node for node in graph.nodes if isinstance(node.op, Conv | Gemm | MatMul))
    signed = {source_of(node.inputs[0]) for node in products if isinstance(node.inputs[0].op, Dequantize)}

    def rule(r: Rewriter, node: Node) -> Value | None:
        is_signed = isinstance(node.op, Dequantize) and node.inputs[0].type.dtype is i8
        if not is_signed or node in r.constants or source_of(r.original) not in signed:
            return None
        q, *parameters = r.values(node)
        return node.op(_raised(r, q), *_with_raised_zero_point(r, *parameters))

    return rewrite(graph, rule)


def _raised(r: Rewriter, q: Value) -> Value:
    """Return signed bytes as unsigned bytes with 128 added, where possible by changing their `quantize`."""
    op, operands = q.node.op, r.values(q.node)
    if isinstance(op, Quantize):
        return dataclasses.replace(op, dtype=u8)(operands[0], *_with_raised_zero_point(r, *operands[1:]))
    if isinstance(op, Reshape | Slice | Transpose):
        return op(_raised(r, operands[0]))
    return RoundToByte(u8)(q.astype(f32), UNSIGNED_ZERO)


def _with_raised_zero_point(r: Rewriter, scale: Value, zero_point: Value | None = None) -> tuple[Value, Value]:
    return scale, r.constant(UNSIGNED_ZERO, u8) if zero_point is None else _raised(r, zero_point)


def _one_zero_point(r: Rewriter, x: Quantized) -> Value | None:
    """Return the zero point that all of an activation's integers share, or None if they have several or are not u8."""
    zero_point = r.constant(0, u8) if x.zero_point is None else x.zero_point
    while isinstance(zero_point.node.op, Broadcast | Reshape):
        zero_point = r.value(zero_point.node.inputs[0])
    return zero_point.reshape(()) if zero_point.type.size == 1 and x.integers.dtype is u8 else None


def _convolved(r: Rewriter, node: Node, x: Quantized, w: Quantized, hardware: Hardware) -> Value | None:
    """Return a convolution computed on the integers, without its bias, or None if that cannot be done or is slower."""
    conv, (filters, channels, *kernel) = node.op, static(w.integers.shape)
    if not isinstance(conv, Conv) or conv.has_open_pads or not (window := window_of(conv, tuple(kernel))):
        return None
    is_thin = conv.groups > 1 and filters // conv.groups < FEWEST_GROUP_FILTERS
    has_outer_scales = x.varies_only_on(0) and w.varies_only_on(0) and not x.op.block and not w.op.block
    op = IntegerConv(*window, conv.groups, filters=filters)
    if (
        is_thin
        or not has_outer_scales
        or channels * op.tap_count > LONGEST_DEPTH
        or _loses_to_winograd(op, node, hardware)
    ):
        return None
    image, (batch, _, *pixels) = to_last(x.integers), node.type.shape
    image = image.reshape(batch, *(1, *image.shape[1:-1])[-2:], image.shape[-1])
    sums = to_first(_sums(r, op, image, x, w, is_filter=True).reshape(batch, *pixels, filters))
    return _scaled(r, sums, x.scale, w.scale.along(1, sums.rank))


def _loses_to_winograd(op: IntegerConv, node: Node, hardware: Hardware) -> bool:
    """Say whether the convolution is faster on floats in Winograd's form than on integers.

    With no instruction for bytes, integers are only twice as fast as floats, and Winograd's form may save more.
    """
    x, w = node.inputs[:2]
    if (
        microkernel_for(hardware, INTEGERS).speedup > 2
        or op.groups > 1
        or op.tap_count == 1
        or int(w.type.size) > MOST_WINOGRAD_WEIGHTS
    ):
        return False
    batch, filters, *pixels = map(usual, node.type.shape)
    problem = Problem(axes_of(op), batch, (1, *pixels)[-2:], int(x.type.shape[1]), filters)
    tiles = itertools.product(*map(tile_sizes, problem.axes))
    return min((winograd_cost(problem, tile) for tile in tiles), default=math.inf) < direct_cost(problem, speedup=2)


def _multiplied(r: Rewriter, node: Node, x: Quantized, w: Quantized) -> Value | None:
    """Return a matrix product computed on the integers, without its bias, or None if no kernel takes its layout."""
    is_filter, last = isinstance(node.op, Gemm) and node.op.trans_b, x.integers.rank - 1
    if w.integers.rank != 2 or (isinstance(node.op, Gemm) and node.op.trans_a):
        return None
    filters, depth = static(w.integers.shape[:: 1 if is_filter else -1])
    has_crosswise_blocks = (x.op.block and x.op.axis != last) or (w.op.block and w.op.axis != int(is_filter))
    blocks = {x.block_on(last), w.block_on(int(is_filter))} - {0}
    if depth > LONGEST_DEPTH or has_crosswise_blocks or len(blocks) > 1:
        return None
    rows = x.integers.reshape(1, 1, product(x.integers.shape[:-1]), depth)
    if blocks:
        sums = _block_sums(r, rows, x, w, is_filter, blocks.pop())
        return None if sums is None else sums.reshape(node.type.shape)
    sums = _sums(r, IntegerConv(*POINTWISE, filters=filters), rows, x, w, is_filter)
    return _scaled(r, sums.reshape(node.type.shape), x.scale, w.scale.reshape(-1))


def _scaled(r: Rewriter, sums: Value, scale: Value, filter_scales: Value) -> Value:
    """Multiply a product's sums by the activation's scale and the filters' scales.

    The constant factors become one factor, which is applied last.
    """
    return sums * (filter_scales * scale) if scale.node in r.constants else sums * scale * filter_scales


def _zero_points(r: Rewriter, w: Quantized) -> Array:
    return np.zeros(1, int) if w.zero_point is None else value_of(w.zero_point.node, r.weights).load().astype(int)


def _centre(w: Quantized) -> int:
    """Return what is subtracted from a weight's integers to make them signed: 0 for int8, 8 for 4 bits, or 128."""
    return 0 if w.integers.dtype is i8 else 8 if isinstance(w.integers.node.op, UnpackNibbles) else UNSIGNED_ZERO


def _sums(r: Rewriter, op: IntegerConv, image: Value, x: Quantized, w: Quantized, is_filter: bool) -> Value:
    """Emit the product of the integers less their zero points, before any scale is applied.

    `image` holds the integers of `x` as `[N, H, W, C]`. `is_filter` says that the weight is `[filters, ...]`, and not
    `[depth, filters]`.
    """
    rest = (_zero_points(r, w) - _centre(w)).reshape(-1)
    filter_zero_points = [r.constant(np.broadcast_to(rest, op.filters), i32)] if rest.any() else []
    return op(image, _packed(r, op, w, is_filter), _one_zero_point(r, x), *filter_zero_points)


def _block_sums(r: Rewriter, rows: Value, x: Quantized, w: Quantized, is_filter: bool, block: int) -> Value | None:
    """Emit a product whose scales change every `block` elements of the depth, or return None if no kernel fits.

    Both scales are applied in the result. `rows` holds the integers of `x` as `[1, 1, rows, depth]`. `is_filter` says
    that the weight is `[filters, depth]`, and not its transpose.
    """
    (_, _, count, depth), has_nibbles = rows.shape, isinstance(w.integers.node.op, UnpackNibbles)
    op = BlockProduct(*POINTWISE, filters=int(w.integers.shape[0 if is_filter else 1]), has_nibbles=has_nibbles)
    if block % op.word_integers or depth % block or (_zero_points(r, w) != _centre(w)).any():
        return None
    blocks = int(depth) // block
    row_scales = x.scale.broadcast_to((*x.integers.shape[:-1], blocks)).reshape(count, blocks)
    scale = w.scale.node
    scale = scale.inputs[0] if scale.op == Cast(f32) and scale.inputs[0].type.dtype is bf16 else scale
    type = scale.type.dtype[ceil_div(op.filters, PANEL), blocks, PANEL]
    data = _packed_scales(value_of(scale, r.weights), is_filter, op.filters, type)
    scales = r.weight(f"{key_of(scale)}@{op.filters}x{blocks}{'' if is_filter else 'turned'}", data)
    return op(rows, _packed(r, op, w, is_filter), _one_zero_point(r, x), row_scales, scales)


def _packed(r: Rewriter, op: IntegerAnchor, w: Quantized, is_filter: bool) -> Value:
    """Return the weight's integers, signed and packed for this op. `is_filter` says that they are `[filters, ...]`."""
    if isinstance(w.integers.node.op, Weight) and w.integers.rank == 2 and is_filter:
        key = packed_rows_key(w.integers.node.op.key)
    else:
        key = f"{key_of(w.integers.node)}@{op.groups}x{op.word_integers}{'' if is_filter else 'turned'}"
    return r.weight(key, _packed_integers(op, value_of(w.integers.node, r.weights), _centre(w), is_filter))


@recipe
def _packed_integers(op: IntegerAnchor, integers: Lazy, centre: int, is_filter: bool) -> Lazy:
    type = op.packed_type(int(integers.type.shape[1 if is_filter else 0]))

    def packed(filters: Array) -> Array:
        return op.pack((filters.astype(np.int16) - centre).astype(np.int8))

    def stream(panels: int) -> Iterator[Array]:
        return map(packed, filter_pieces(integers, is_filter, panels * PANEL))

    if op.groups > 1:
        return Lazy(type, lambda: np.concatenate(list(map(packed, np.split(integers.load(), op.groups)))))
    return Lazy(type, lambda: np.concatenate(list(stream(piece_rows(type)))), stream)


@recipe
def _packed_scales(scales: Lazy, is_filter: bool, filters: int, type: TensorType) -> Lazy:
    def load() -> Array:
        panels, blocks, _ = static(type.shape)
        padded = np.zeros((panels * PANEL, blocks), type.dtype.numpy)
        padded[:filters] = scales.load() if is_filter else scales.load().T
        return np.ascontiguousarray(padded.reshape(panels, PANEL, blocks).swapaxes(1, 2))

    return Lazy(type, load)
