"""Hands convolutions and their gradients to cuDNN, and matrix products to cuBLAS."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from graphc.ir import Graph, Node, Shape, Value, product
from graphc.ir.dims import at_most, minimum
from graphc.ops.convolution import Conv, Convolution, ConvTranspose, ConvWeightGrad
from graphc.ops.elementwise import Cast
from graphc.ops.matmul import Gemm, MatMul, TransposedMatMul
from graphc.ops.shapes import pad_axes
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite
from graphc.targets.cuda.library_ops import (
    LIBRARY_TYPES,
    CublasProduct,
    CudnnBackwardData,
    CudnnBackwardFilter,
    CudnnForward,
    LibraryOp,
    Workspace,
    has_workspace,
)
from graphc.targets.fusion.channels_last import to_first, to_last


@register_pass()
def call_libraries(graph: Graph, log: PassLog) -> Graph:
    """Replace convolutions and their gradients with calls of cuDNN, and matrix products with calls of cuBLAS.

    cuDNN gets images that are channels-last and evenly padded. So a convolution gets transposes around it, most of
    which `channels-last` removes. A bias is added after the call.
    """

    def rule(r: Rewriter, node: Node) -> Value | None:
        op = node.op
        if not isinstance(op, Convolution | Gemm | MatMul | TransposedMatMul) or node.type.dtype not in LIBRARY_TYPES:
            return None
        if node.has_empty_value:
            return None
        log.applied[op.name] += 1
        first, second, *bias = r.values(node)
        if isinstance(op, Convolution):
            y = _convolution(op, first, second, node.type.shape)
        else:
            y = _product(op, first, second, node.type.shape)
        if not bias:
            return y
        wide = y.dtype.accumulator
        return (y.astype(wide) + bias[0].astype(wide).along(1, y.rank)).astype(y.dtype)

    return rewrite(graph, rule)


@register_pass()
def add_workspaces(graph: Graph, log: PassLog) -> Graph:
    """Give each library call one more operand: a workspace, which is memory for the call to work in.

    The pass runs last, since `cse` would merge all workspaces of the same size.
    """

    def rule(r: Rewriter, node: Node) -> Sequence[Value] | None:
        if not isinstance(node.op, LibraryOp) or has_workspace(node):
            return None
        log.applied[node.op.name] += 1
        workspace = r.emit(Workspace(node.op.workspace_bytes(node.type, *node.input_types)))
        return r.emit_all(node.op, *r.values(node), workspace)

    return rewrite(graph, rule)


def _last(x: Value) -> Value:
    """Return `x` with its channels last. A cast moves behind the transpose, whose kernel then ends in the cast."""
    if isinstance(x.node.op, Cast) and x.node.inputs[0].type.dtype in LIBRARY_TYPES:
        return to_last(Value(x.emitter, x.node.inputs[0])).astype(x.dtype)
    return to_last(x)


def _convolution(op: Convolution, x: Value, second: Value, result: Shape) -> Value:
    """Emit cuDNN's call for a convolution, a transposed convolution or a filter's gradient, of the shape `result`.

    `second` is the filter, or for a filter's gradient the gradient of the convolution's result. The operands and the
    returned value have their channels first.
    """
    if isinstance(op, ConvTranspose):
        return _transposed(op, x, second)
    assert isinstance(op, Conv | ConvWeightGrad)
    kernel = result[2:] if isinstance(op, ConvWeightGrad) else second.shape[2:]
    pads, x = _evenly_padded(op, x, kernel)
    window = op.strides, pads + pads, op.dilations
    if isinstance(op, ConvWeightGrad):
        return to_first(CudnnBackwardFilter(*window, op.kernel_shape, groups=op.groups)(_last(x), _last(second)))
    return to_first(CudnnForward(*window, groups=op.groups)(_last(x), _last(second)))


def _evenly_padded(op: Convolution, x: Value, kernel: Shape) -> tuple[Shape, Value]:
    """Return the padding that cuDNN is to add at both ends of each axis, and the image with any other padding added."""
    if op.has_open_pads:
        return (0,) * len(kernel), op.pad_apart(x)[1]
    pads = tuple(map(minimum, op.before, op.after))
    sizes, even = x.shape[2:], dataclasses.replace(op, pads=op.before + op.before)
    has_room = all(at_most(span, n + 2 * pad) for span, n, pad in zip(op.spans(kernel), sizes, op.before, strict=True))
    if op.before == op.after or (has_room and even.positions(sizes, kernel) == op.positions(sizes, kernel)):
        return op.before, x
    rest = {2 + axis: (op.before[axis] - pad, op.after[axis] - pad) for axis, pad in enumerate(pads)}
    return pads, pad_axes(x, rest)


def _transposed(op: ConvTranspose, x: Value, w: Value) -> Value:
    """Emit a transposed convolution as cuDNN's gradient of a convolution's image.

    That call's result must be an image whose convolution has the size of `x`. Any other result is cut or padded after
    the call.
    """
    pads = op.before
    extra = tuple(n + before - after for n, before, after in zip(op.output_padding, op.before, op.after, strict=True))
    fits = all(at_most(0, n) and at_most(n, stride - 1) for n, stride in zip(extra, op.strides, strict=True))
    if op.has_open_pads or not fits:  # compute all that the windows reach, and then cut or pad
        pads = extra = (0,) * len(pads)
    y = CudnnBackwardData(op.strides, pads + pads, op.dilations, extra, groups=op.groups)(_last(x), _last(w))
    ends = zip(pads, extra, op.before, op.after, op.output_padding, strict=True)
    rest = [(pad - before, pad - after + wanted - given) for pad, given, before, after, wanted in ends]
    return pad_axes(to_first(y), dict(enumerate(rest, 2)))


def _product(op: Gemm | MatMul | TransposedMatMul, a: Value, b: Value, result: Shape) -> Value:
    trans_a, trans_b = (False, False) if isinstance(op, MatMul) else (op.trans_a, op.trans_b)
    if product(b.shape[:-2]) == 1 and not trans_a:  # one product over all rows
        a = a.reshape(product(a.shape[:-1]), a.shape[-1])
    return CublasProduct(trans_a, trans_b)(_stack(a, result[:-2]), _stack(b, result[:-2])).reshape(result)


def _stack(x: Value, leading: Shape) -> Value:
    """Return `x` as a stack of matrices with three axes: one matrix, or one for each index of the shape `leading`."""
    if product(x.shape[:-2]) not in (1, product(leading)):  # cuBLAS steps through a stack by one stride
        x = x.broadcast_to((*leading, *x.shape[-2:]))
    return x.reshape(product(x.shape[:-2]), *x.shape[-2:])
