"""Folds batch norm, built in or written by hand, into a neighbouring convolution or linear layer.

The rules fold one step `x * scale + shift` at a time. A step is a built-in BN, or an add, subtract, multiply or divide
by a constant, so a hand-written BN is a chain of steps. The rules only emit ops and constant folding does the
arithmetic, so shared weights are safe.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from graphc.ir import Graph, Node, Shape, Value, Weight, ancestors, f32, f64, static
from graphc.ir.piecewise import evaluate_in_pieces
from graphc.ops.convolution import Conv, ConvTranspose
from graphc.ops.elementwise import Add, Div, Mul, Sub
from graphc.ops.matmul import Gemm
from graphc.ops.normalization import BatchNorm
from graphc.ops.shapes import Reshape
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite
from graphc.support.units import format_bytes

Linear = Conv | ConvTranspose | Gemm
# `x - 1e6` may be exact, but once it is moved behind a product its two halves cancel in rounded numbers.
LARGEST_MOVED_SHIFT = 256
FOLDED = (f32, f64)  # in 16 bits, rounding the folded weights again would cost digits
# Each fold reads its weights to check their range. A model past this size must get its plan, or its refusal, sooner.
MOST_WEIGHT_BYTES = 4 << 30


class Declined(Exception):
    """A rule raises this, with the reason, when a fold cannot be made."""


@dataclass(frozen=True, eq=False)
class Affine:
    """A step computes `node = x * scale + shift`. A scale of None stands for 1, and a shift of None for 0."""

    node: Node
    x: Node
    scale: Value | None
    shift: Value | None


@register_pass(optional=True)
def fold_bn(graph: Graph, log: PassLog) -> Graph:
    """Fold each batch norm, and each constant scale or shift, into the weights of a neighbouring layer.

    A step folds backward into the convolution, transposed convolution or linear layer before it. Otherwise it folds
    forward into the next convolution or linear layer, the latter also through a flatten. A chain of three or more steps
    that is left becomes one product and one sum. A model with over `MOST_WEIGHT_BYTES` of weights is left alone.

    A fold is declined, and for a built-in BN the log says why, when:

    - the value in between has another use, or the weights can change at run time;
    - the step does not act on channels alone;
    - a shift would move into a convolution that pads;
    - the next layer's weights are quantized;
    - a folded weight would overflow its type, or that type has 16 bits;
    - a shift that would move behind a product is over `LARGEST_MOVED_SHIFT`, before or after scaling, since it would
      cancel in rounded numbers.
    """
    if (size := sum(node.type.nbytes for node in graph.nodes if isinstance(node.op, Weight))) > MOST_WEIGHT_BYTES:
        log.declined.append(f"every fold: checking {format_bytes(size)} of weights would take too long")
        return graph
    reasons: dict[Node, list[str]] = {}

    def fold(r: Rewriter, node: Node) -> Value | None:
        """Fold a step into the layer before it, or fold into a layer all the steps that lead to it."""
        if step := _step(r, node):
            try:
                return _counted(log, step, "into the layer before", _fold_backward(r, step))
            except Declined as reason:
                reasons[node] = [str(reason)]
        elif isinstance(node.op, BatchNorm) and node.type.dtype not in FOLDED:
            reasons[node] = [f"weights of {node.type.dtype} would be rounded again"]
        elif isinstance(node.op, BatchNorm) and node not in r.constants:
            reasons[node] = ["its statistics, scale or shift can change at run time"]
        result = None
        while isinstance(node.op, Conv | Gemm) and (step := _step(r, _behind_reshape(r, node.inputs[0]))):
            try:
                result = _counted(log, step, "into the layer after", _fold_forward(r, step, node))
            except Declined as reason:
                reasons.setdefault(step.node, []).append(str(reason))
                break
            node = result.node
        return result

    graph = rewrite(graph, fold)
    left = (node for node in graph.nodes if isinstance(node.op, BatchNorm) and node in reasons)
    log.declined += [f"{node.describe()}: {'; '.join(reasons[node])}" for node in left]
    return rewrite(graph, _shorten_chain)


def _counted(log: PassLog, step: Affine, direction: str, result: Value) -> Value:
    log.applied[f"{'batch norm' if isinstance(step.node.op, BatchNorm) else 'scale or shift'} {direction}"] += 1
    return result


def _step(r: Rewriter, node: Node) -> Affine | None:
    """Read the node as `x * scale + shift` with a constant scale and shift, or return None if it is no such step."""
    changing = [x for x in node.inputs if x not in r.constants]
    if len(changing) != 1 or changing[0].type != node.type or node.type.dtype not in FOLDED:
        return None
    x, first = changing[0], changing[0] is node.inputs[0]
    others = [r.value(operand) for operand in node.inputs if operand is not x]
    match node.op:
        case BatchNorm() as op if first:
            scale, shift = op.affine(*others)
            return Affine(node, x, scale.along(1, x.type.rank), shift.along(1, x.type.rank))
        case Mul():
            return Affine(node, x, others[0], None)
        case Div() if first:
            return Affine(node, x, 1 / others[0], None)
        case Add():
            return Affine(node, x, None, others[0])
        case Sub():
            return (
                Affine(node, x, None, -others[0])
                if first
                else Affine(node, x, r.constant(-1.0, x.type.dtype), others[0])
            )
    return None


def _behind_reshape(r: Rewriter, node: Node) -> Node:
    """Return the operand of a reshape that keeps the batch axis and is used once. Return any other node as it is."""
    if isinstance(node.op, Reshape) and r.used_once(node) and node.inputs[0].type.shape[:1] == node.type.shape[:1]:
        return node.inputs[0]
    return node


def _spread(constant: Value, shape: Shape, axes: range) -> Value:
    """Return a constant that broadcasts to `shape` as a flat vector over `axes`.

    Raise `Declined` if it varies along another axis, or if the size of one of `axes` is open.
    """
    padded = (1,) * (len(shape) - constant.rank) + constant.shape
    if any(dim != 1 for axis, dim in enumerate(padded) if axis not in axes):
        raise Declined("it does not act on channels alone")
    if not all(isinstance(shape[axis], int) for axis in axes):
        raise Declined("its channel count is not known")
    return constant.reshape([padded[a] for a in axes]).broadcast_to(shape[a] for a in axes).reshape(-1)


def _parameters(r: Rewriter, layer: Node) -> tuple[Value, Value, Value | None]:
    """Return a layer's operand, weight and bias (or None). Raise `Declined` unless the last two are constants."""
    if not all(x in r.constants for x in layer.inputs[1:]):
        raise Declined(f"the weights of the {layer.op.name} can change at run time")
    x, w, *bias = r.values(layer)
    return x, w, bias[0] if bias else None


def _fold_backward(r: Rewriter, step: Affine) -> Value:
    """Return the layer before the step, with the step folded into its weight and bias, or raise `Declined`."""
    layer = step.x
    if not isinstance(layer.op, Linear):
        raise Declined(f"it follows {layer.op.name}, not a convolution or linear layer")
    if not r.used_once(layer):
        raise Declined(f"the result of the {layer.op.name} before it has another use")
    x, w, bias = _parameters(r, layer)
    if step.scale is not None:
        scale = _spread(step.scale, layer.type.shape, range(1, 2))
        match layer.op:
            case Conv() | Gemm(trans_b=True):
                w = w * scale.along(0, w.rank)
            case Gemm():
                w = w * scale
            case ConvTranspose(groups=groups):
                w = (w.reshape(groups, w.shape[0] // groups, w.shape[1], -1) * scale.reshape(groups, 1, -1, 1)).reshape(
                    w.shape
                )
        bias = None if bias is None else bias * scale
    if step.shift is not None:
        shift = _spread(step.shift, layer.type.shape, range(1, 2))
        bias = shift if bias is None else bias + shift
    return _rebuilt(r, layer, x, w, bias)


def _fold_forward(r: Rewriter, step: Affine, layer: Node) -> Value:
    """Return `layer`, with the step before it folded into its weight and bias, or raise `Declined`."""
    x, w, bias = _parameters(r, layer)
    op = layer.op
    if not r.used_once(step.node):
        raise Declined("its result has more than one use")
    if any(node.op.decompresses for node in ancestors([w.node])):
        raise Declined("the next layer's weights are quantized")
    if isinstance(op, Gemm):
        if op.trans_a:
            raise Declined("the next product transposes it")
        axes = range(1, step.x.type.rank)
        rows = w.reshape(1, *w.shape, 1) if op.trans_b else w.transpose().reshape(1, *w.shape[::-1], 1)
    else:
        assert isinstance(op, Conv)
        if step.shift is not None and any(op.pads):
            raise Declined("the next convolution pads, and its zeros would have to be shifted too")
        if step.node is not x.node:
            raise Declined("it is reshaped before the next convolution")
        axes = range(1, 2)
        rows = w.reshape(op.groups, w.shape[0] // op.groups, w.shape[1], -1)
    # `rows` is [groups, outputs, inputs, taps].
    scale, shift = (
        None if part is None else _spread(part, step.x.type.shape, axes).reshape(rows.shape[0], 1, -1, 1)
        for part in (step.scale, step.shift)
    )
    if shift is not None:
        terms = rows * shift
        _check_shift(r, step, terms)
        moved = terms.sum([2, 3]).reshape(-1)
        bias = moved if bias is None else bias + moved
    if scale is not None:
        flipped = isinstance(op, Gemm) and not op.trans_b
        w = w * scale.reshape(-1, 1) if flipped else (rows * scale).reshape(w.shape)
    return _rebuilt(r, layer, r.value(step.x).reshape(x.shape), w, bias)


def _check_shift(r: Rewriter, step: Affine, moved: Value) -> None:
    """Raise `Declined` if the step's shift, or its new form `moved`, is too large to move behind a product.

    A built-in BN's own shift is not checked, since its kernel already adds that after scaling.
    """
    own = [] if step.shift is None or isinstance(step.node.op, BatchNorm) else [step.shift]
    if any(_largest(r, part) > LARGEST_MOVED_SHIFT for part in (*own, moved)):
        raise Declined("its shift is too large to move without losing precision")


def _largest(r: Rewriter, constant: Value) -> float:
    """Return the largest magnitude among a constant's elements."""
    pieces = evaluate_in_pieces(constant.node, r.weights)
    return float(np.max([np.abs(piece).max(initial=0) for piece in pieces]))


def _check_range(r: Rewriter, *constants: Value) -> None:
    if not all(_largest(r, constant) <= float(np.finfo(constant.dtype.numpy).max) for constant in constants):
        raise Declined(f"the folded weights would overflow {constants[0].dtype.value}")


def _rebuilt(r: Rewriter, layer: Node, x: Value, w: Value, bias: Value | None) -> Value:
    """Emit the layer's op on these operands, at the layer's origin. Raise `Declined` if a new weight overflows."""
    parameters = [w] if bias is None else [w, bias]
    _check_range(r, *(p for p in parameters if p.node not in layer.inputs))
    outer, r.origin, r.request = (r.origin, r.request), layer.origin, layer.request
    result = layer.op(x, *parameters)
    r.origin, r.request = outer
    return result


def _shorten_chain(r: Rewriter, node: Node) -> Value | None:
    """Replace three steps in a row that end in this node with one product and one sum.

    Return None unless the steps both scale and shift, along the same axes, and none is a built-in BN. Return None too
    if a value between them has another use, a shift is too large to move, or the new constants would overflow.
    """
    steps: list[Affine] = []
    while len(steps) < 3 and (not steps or r.used_once(node)) and (step := _step(r, node)):
        steps.insert(0, step)
        node = step.x
    if len(steps) < 3 or any(isinstance(step.node.op, BatchNorm) for step in steps):
        return None
    scales, shifts = [s.scale for s in steps if s.scale is not None], [s.shift for s in steps if s.shift is not None]
    if not scales or not shifts:
        return None
    scale, shift = r.constant(1.0, node.type.dtype), r.constant(0.0, node.type.dtype)
    for step in steps:
        if step.scale is not None:
            scale, shift = scale * step.scale, shift * step.scale
        if step.shift is not None:
            shift = shift + step.shift
    try:
        if np.prod(static(shift.shape)) > max(int(part.type.size) for part in scales + shifts):
            return None  # the steps act along different axes
        for step in steps:
            _check_shift(r, step, shift)
        _check_range(r, scale, shift)
    except Declined:
        return None
    return r.value(node) * scale + shift
