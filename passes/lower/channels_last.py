"""Moves convolutions, pooling and resizing, their gradients and what lies between them to `[N, H, W, C]`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from graphc.ir import Graph, Node, Value, f32, product, static
from graphc.ir.target import Target
from graphc.ops.activations import LogSoftmax, Softmax
from graphc.ops.convolution import Conv, ConvTranspose, ConvWeightGrad
from graphc.ops.elementwise import Mul, Sub
from graphc.ops.indexing import Gather, GatherElements, ScatterAdd
from graphc.ops.normalization import BatchNorm, ChannelCentre, batch_axes
from graphc.ops.pooling import AvgPool, MaxPool, MaxPoolGrad, Pool
from graphc.ops.random import RandomBits
from graphc.ops.reductions import ReduceMean, Reduction
from graphc.ops.resizing import Resize, ResizeGrad
from graphc.ops.shapes import Broadcast, Concat, Pad, Reshape, Slice, Transpose
from graphc.ops.windows import Windowed
from graphc.passes.lower import volumes
from graphc.passes.lower.decompose import normalized
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite
from graphc.targets.cpu.integer_products import IntegerConv
from graphc.targets.cuda.library_ops import CudnnBackwardData, CudnnForward
from graphc.targets.fusion.channels_last import (
    Anchor,
    ChannelMoments,
    ConvLast,
    PoolLast,
    ResampleLast,
    UnpoolLast,
    WeightGradLast,
    fits_a_template,
    to_first,
    to_last,
)
from graphc.targets.fusion.roles import MOST_SUMMED_COLUMNS


@register_pass(optional=True)
def channels_last(graph: Graph, log: PassLog, target: Target) -> Graph:
    """Move convolutions, pooling, resizing, their gradients and the ops between them to the layout `[N, H, W, C]`.

    On the CPU volumes move too. A batch norm's statistics become one op. Each moved node ends in a transpose back to
    channels first, which the next moved node looks through, so the transposes between them are pruned.
    """
    mover = _Mover(target.on_cpu)

    def rule(r: Rewriter, node: Node) -> Value | None:
        if node in r.constants or not node.inputs or node.has_empty_value or isinstance(node.op, Anchor):
            return None
        operands = r.values(node)
        if isinstance(node.op, Transpose) and _is_made_last(node.inputs[0]):
            return mover.back(operands[0]) if node.op == to_first(operands[0]).node.op else None
        y = mover.anchored(node, operands) if node.type.dtype is f32 else None
        if y is not None:
            log.applied[node.op.name] += 1
        elif isinstance(node.op, Reshape) and (y := mover.shuffled(node)) is not None:
            log.applied["shuffle"] += 1
        elif any(x in mover.moved for x in node.inputs):
            y = mover.statistic(node) if node.type.dtype is f32 else None
            y = mover.between(node, operands) if y is None else y
        return y

    return rewrite(rewrite(graph, _without_open_pads) if target.on_cpu and graph.dim_names else graph, rule)


def _is_made_last(node: Node) -> bool:
    """Say whether an earlier pass has given this result its channels last."""
    maker = node.inputs[0] if isinstance(node.op, Reshape) else node
    is_image = isinstance(maker.op, IntegerConv) and node.type.shape[0] == maker.type.shape[0] and node.type.rank > 2
    return is_image or isinstance(node.op, CudnnForward | CudnnBackwardData)


def _without_open_pads(r: Rewriter, node: Node) -> Value | None:
    """Rewrite a transposed convolution or a gradient whose pads are open, with a pad or a slice beside the op.

    A template's pads must be numbers. Return None for any other node.
    """
    op = node.op
    if not isinstance(op, Windowed) or not op.has_open_pads:
        return None
    if isinstance(op, ConvWeightGrad):
        (x, dy) = r.values(node)
        unpadded, padded = op.pad_apart(x)
        return unpadded(padded, dy)
    return op.expand(*r.values(node)) if isinstance(op, ConvTranspose | MaxPoolGrad) else None


class _Mover:
    """The mover emits the channels-last form of each node, and remembers which values have such a form.

    Its methods that take a node return a replacement in the node's own layout, or None if they have none.
    """

    def __init__(self, on_cpu: bool) -> None:
        self.on_cpu = on_cpu  # only there do volumes move too
        self.moved: dict[Node, Value] = {}  # for each transpose back, the value with its channels last
        self.moments: dict[Node, Sequence[Value]] = {}  # by the node that stands for their centre
        self.images: dict[Node, Node] = {}  # the image of each such centre
        self.centred: dict[Node, Sequence[Value]] = {}  # for an image less its centre
        self.squared: dict[Node, Sequence[Value]] = {}  # for the square of that

    def last(self, x: Value, rank: int | None = None) -> Value:
        """Return `x` with its channels last, after giving it `rank` axes as broadcasting would."""
        rank = rank or x.rank
        if x.type.size == 1:
            return x.reshape((1,) * rank) if x.rank else x
        if x.rank == rank and x.node in self.moved:
            return self.moved[x.node]
        if x.rank == rank and _is_mask(x.node):  # it is drawn in the new order, so that no transpose stores it
            return x.node.op(*(self.last(Value(x.emitter, each), rank) for each in x.node.inputs))
        x = x.reshape(*(1,) * (rank - x.rank), *x.shape)
        if isinstance(x.node.op, Broadcast):
            source = self.last(Value(x.emitter, x.node.inputs[0]), rank)
            return source.broadcast_to((x.shape[0], *x.shape[2:], x.shape[1]))
        return to_last(x)

    def back(self, y: Value) -> Value:
        """Transpose a channels-last value to channels first, and remember `y` for the nodes that read the result."""
        result = to_first(y)
        self.moved[result.node] = y
        return result

    def image(self, x: Value) -> Value:
        """Return `x` as `[N, H, W, C]`, where a signal becomes an image of one row."""
        last = self.last(x)
        return last if x.rank == 4 else last.reshape(last.shape[0], 1, *last.shape[1:])

    def anchored(self, node: Node, operands: list[Value]) -> Value | None:
        """Replace a convolution, a pooling, a resizing or a gradient of those with the ops that templates compute."""
        op, x = node.op, operands[0]
        if x.rank not in (3, 4, 5) or not isinstance(x.shape[1], int) or (x.rank == 5 and not self.on_cpu):
            return None
        if isinstance(op, Resize | ResizeGrad):
            is_taken = x.rank == 4 or (x.rank == 5 and x.shape[1] >= volumes.FEWEST_RESAMPLED_CHANNELS)
            return self._resized(op, *operands) if is_taken else None
        if not isinstance(op, Windowed) or op.has_open_pads:
            return None
        y = self._pooled(op, *operands) if isinstance(op, Pool) else self._convolved(node, op, *operands)
        if y is None or isinstance(op, ConvWeightGrad):
            return y
        batch, channels, *sizes = node.type.shape
        return self.back(y if y.rank == x.rank else y.reshape(batch, *sizes, channels))

    def _resized(self, op: Resize | ResizeGrad, x: Value, *places: Value) -> Value | None:
        if isinstance(op, Resize):
            if op.mode == "cubic":
                return None
            places = tuple(op.places(x, axis) for axis in range(2, x.rank))
        sizes, last = op.sizes if isinstance(op, ResizeGrad) else (), self.last(x)
        return self.back(ResampleLast(sizes)(last, *places) if x.rank == 4 else volumes.resampled(last, places, sizes))

    def _convolved(self, node: Node, op: Windowed, x: Value, second: Value, bias: Value | None = None) -> Value | None:
        """Return a convolution or a transposed convolution with its channels last, or a filter's gradient as it is.

        `second` is the filter, or for a filter's gradient the result's gradient. None means that no template fits.
        """
        w = node.type if isinstance(op, ConvWeightGrad) else second.type
        if not w.is_static:
            return None
        if not (window := window_of(op, static(w.shape[2:]))):
            y = self._convolved_volume(node, op, x, second) if self.on_cpu else None
            return y if y is None or bias is None else y + bias
        if isinstance(op, ConvWeightGrad):
            return WeightGradLast(*window, op.groups)(self.image(x), self.image(second)).reshape(w.shape)
        if not isinstance(op, Conv | ConvTranspose):
            return None
        extra = (0, *op.output_padding)[-2:] if isinstance(op, ConvTranspose) else ()
        y = ConvLast(*window, op.groups, extra, op.is_gradient)(self.image(x), second.reshape(*w.shape[:2], *window[3]))
        return y if bias is None else y + bias

    def _convolved_volume(self, node: Node, op: Windowed, x: Value, second: Value) -> Value | None:
        volume, (batch, channels, depth, *plane) = volumes.as_volume(self.last(x)), node.type.shape
        if isinstance(op, ConvWeightGrad):
            return volumes.filter_gradient(op, volume, volumes.as_volume(self.last(second)))
        if isinstance(op, ConvTranspose):
            return volumes.transposed(op, volume, second, (batch, depth, *(1, 1, *plane)[-2:], channels))
        return volumes.convolved(op, volume, second, depth) if isinstance(op, Conv) else None

    def _pooled(self, op: Pool, x: Value, dy: Value | None = None) -> Value | None:
        if x.rank == 5:
            y = volumes.pooled(op, self.last(x), None if dy is None else self.last(dy))
        else:
            y = self._pooled_image(op, x, dy)
        if y is None or not isinstance(op, AvgPool):
            return y
        divisors = op.divisors(x)
        return y / (divisors if isinstance(divisors, int) else divisors.reshape(*y.shape[1:-1], 1))

    def _pooled_image(self, op: Pool, x: Value, dy: Value | None) -> Value | None:
        """Return each window's maximum or its sum, or with `dy` the gradient of the maximum, with its channels last.

        Return None if no template takes the op or its window.
        """
        if not (window := window_of(op, op.kernel_shape)):
            return None
        if isinstance(op, MaxPool | AvgPool):
            return PoolLast(*window, "max" if isinstance(op, MaxPool) else "sum")(self.image(x))
        if not isinstance(op, MaxPoolGrad) or dy is None:
            return None
        unread = (0, *op.unread(x.shape[2:], op.kernel_shape))[-2:]
        return UnpoolLast(*window, unread)(self.image(dy), PoolLast(*window, "winner")(self.image(x)))

    def shuffled(self, node: Node) -> Value | None:
        """Return a shuffle of a moved image's channels, which splits them into two axes, swaps those and joins them."""
        match node:
            case Node(Reshape(), (Node(Transpose(perm), (Node(Reshape(), (x,)) as split,)),)) if x in self.moved:
                (batch, _, *pixels), parts = x.type.shape, split.type.shape[1:3]
                swaps_the_parts = perm == (0, 2, 1, *range(3, len(perm))) and split.type.shape[0] == batch
                if swaps_the_parts and node.type == x.type and product(parts) == x.type.shape[1]:
                    last = self.moved[x]
                    return self.back(last.reshape(batch, *pixels, *parts).swap_axes(-1, -2).reshape(last.shape))
        return None

    def statistic(self, node: Node) -> Value | None:
        """Replace a node of a batch norm's statistics, so that they all come from one `ChannelMoments` op.

        Batch norm takes a centre, and the means of the centred image and of its square. That op gives all three in one
        pass over the image.
        """
        emitter = next(self.moved[x] for x in node.inputs if x in self.moved).emitter
        match node:
            case Node(ChannelCentre(), (x,)) if (
                isinstance(x.type.shape[1], int) and x.type.shape[1] <= MOST_SUMMED_COLUMNS
            ):
                moments = emitter.emit_all(ChannelMoments(), self.moved[x])
                centre = moments[0].reshape(node.type.shape)
                self.moments[centre.node], self.images[centre.node] = moments, x
                return centre
            case Node(Sub(), (x, centre)) if self.images.get(centre) is x:
                y = self.back(self.moved[x] - self.moments[centre][0])
                self.centred[y.node] = self.moments[centre]
                return y
            case Node(Mul(), (a, b)) if a is b and a in self.centred:
                y = self.back(self.moved[a] * self.moved[a])
                self.squared[y.node] = self.centred[a]
                return y
            case Node(ReduceMean(axes), (x,)) if axes == batch_axes(x.type.rank):
                if x in self.centred:
                    return self.centred[x][1].reshape(node.type.shape)
                return self.squared[x][2].reshape(node.type.shape) if x in self.squared else None
        return None

    def between(self, node: Node, operands: list[Value]) -> Value | None:
        """Replace an op that reads a moved operand, such as an activation or a slice, with its channels-last form."""
        op, rank = node.op, next(x.type.rank for x in node.inputs if x in self.moved)
        order = [0, *range(2, rank), 1]
        if isinstance(op, BatchNorm):
            return self.back(normalized(op, self.last(operands[0]), *operands[1:]))
        if isinstance(op, Reduction):
            y = type(op)(tuple(sorted(map(order.index, op.axes))), keepdims=True)(self.last(operands[0]))
            return self.back(y) if op.keepdims and y.type.size != y.shape[-1] else to_first(y).reshape(node.type.shape)
        if node.type.rank != rank:
            return None
        if op.elementwise:
            return self.back(op(*(self.last(x, rank) for x in operands)))
        if isinstance(op, Broadcast):
            return self.back(self.last(operands[0]).broadcast_to(op.shape[axis] for axis in order))
        if isinstance(op, Concat | Slice | Softmax | LogSoftmax | GatherElements | ScatterAdd):
            moved = dataclasses.replace(op, axis=order.index(op.axis))
            return self.back(moved(*(self.last(x, rank) for x in operands)))
        if isinstance(op, Gather) and node.inputs[0] in self.moved:
            return self.back(dataclasses.replace(op, axis=order.index(op.axis))(self.last(operands[0]), operands[1]))
        if isinstance(op, Pad):
            before, after = (tuple(counts[axis] for axis in order) for counts in (op.before, op.after))
            return self.back(Pad(before, after, op.value)(self.last(operands[0])))
        return None


def _is_mask(node: Node) -> bool:
    """Say whether the node is random bits, or an elementwise function of them and of scalars."""
    while not isinstance(node.op, RandomBits):
        tensors = [x for x in node.inputs if x.type.size != 1]
        if not node.op.elementwise or len(tensors) != 1 or tensors[0].type.shape != node.type.shape:
            return False
        node = tensors[0]
    return True


def window_of(
    op: Windowed, kernel: tuple[int, ...]
) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...], tuple[int, ...]] | None:
    """Return an op's strides, pads, dilations and kernel in two dimensions, or None if no template takes them.

    The pads are top, left, bottom and right. A window with one axis becomes that of an image of one row.
    """
    if len(kernel) > 2 or not fits_a_template(op, kernel):
        return None
    pads = static((*(0, *op.before)[-2:], *(0, *op.after)[-2:]))
    return (1, *op.strides)[-2:], pads, (1, *op.dilations)[-2:], (1, *kernel)[-2:]
