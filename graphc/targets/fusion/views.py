"""Expresses reshapes, broadcasts, slices and transposes as strides, so that a kernel reads through them."""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

from graphc.ir import Dim, Node, Shape, product
from graphc.ir.dims import divide
from graphc.ops.shapes import Broadcast, Reshape, Slice, Transpose


class Run(NamedTuple):
    """Stands for adjacent axes that one loop walks with a single stride."""

    size: Dim
    stride: Dim


class View(NamedTuple):
    """Describes a tensor as strides into another: element `i` is the element of `base` at `offset + sum(i *
    strides)`.
    """

    base: Node
    shape: Shape
    strides: Shape
    offset: Dim = 0
    only_reshaped: bool = False

    @staticmethod
    def whole(base: Node, shape: Shape) -> View:
        return View(base, shape, tuple(product(shape[axis + 1 :]) for axis in range(len(shape))), only_reshaped=True)

    def broadcast_to(self, shape: Shape) -> View:
        kept = tuple(0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        return View(self.base, shape, (0,) * (len(shape) - len(kept)) + kept, self.offset)

    @property
    def runs(self) -> list[Run]:
        """The view's axes, merged into as few runs as its strides allow, from the outermost to the innermost."""
        runs: list[Run] = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size != 1:
                outer = runs.pop().size if runs and runs[-1].stride == size * stride else 1
                runs.append(Run(outer * size, stride))
        return runs

    @property
    def is_in_order(self) -> bool:
        """Whether the view reads every element of its base once, in order."""
        size = self.base.type.size
        return self.offset == 0 and self.runs == ([] if size == 1 else [Run(size, 1)])

    @property
    def has_aligned_rows(self) -> bool:
        """Whether the last axis is in order, and always starts at a multiple of 16 bytes."""
        unit = 16 // self.base.type.dtype.numpy.itemsize
        starts = (self.offset, *self.strides[:-1])
        return self.strides[-1] == 1 and all(divide(start, unit) is not None for start in starts)

    def repeats_rows(self, columns: Dim) -> bool:
        """Say whether the view reads all of its base in order, with each element repeated `columns` times."""
        rows = self.base.type.size
        return self.offset == 0 and self.runs == [*([] if rows == 1 else [Run(rows, 1)]), Run(columns, 0)]


def is_view(node: Node) -> bool:
    """Say whether a kernel can read through this node with strides.

    A transpose that moves the last axis does not count, since it would be read an element at a time.
    """
    if isinstance(node.op, Transpose):
        return node.op.perm[-1:] == (node.type.rank - 1,)
    if isinstance(node.op, Reshape):  # a kernel cannot tell that 2 * (H // 2) elements are H, as a guard may say
        return node.type.size == node.inputs[0].type.size
    return isinstance(node.op, Broadcast | Slice)


def view_of(node: Node, stored: Container[Node] = ()) -> View:
    """Return the node as a view of its base.

    The base is the nearest node, from this one back, that is in `stored`, is no view, or is a reshape that strides
    cannot express.
    """
    chain = []
    while is_view(node) and node not in stored:
        chain.append(node)
        node = node.inputs[0]
    view = View.whole(node, node.type.shape)
    for each in reversed(chain):
        view = _through(view, each) or View.whole(each, each.type.shape)
    return view


def _through(view: View, node: Node) -> View | None:
    """Return the view after one more view node, or None if strides cannot express it."""
    shape, strides = node.type.shape, list(view.strides)
    match node.op:
        case Broadcast():
            return view.broadcast_to(shape)
        case Transpose(perm):
            return View(view.base, shape, tuple(strides[axis] for axis in perm), view.offset)
        case Slice(axis, start, _, step):
            offset = view.offset + start * strides[axis]
            strides[axis] *= step
            return View(view.base, shape, tuple(strides), offset)
    if view.only_reshaped:
        return View.whole(view.base, shape)
    return _reshaped(view, shape)


def _reshaped(view: View, shape: Shape) -> View | None:
    """Return the view in a new shape, or None if an axis of that shape would span two runs."""
    runs, strides = view.runs, list[Dim]()
    for size in reversed(shape):
        if size == 1:
            strides.insert(0, 0)
            continue
        if not runs or (rest := divide(runs[-1].size, size)) is None:
            return None
        stride = runs.pop().stride
        strides.insert(0, stride)
        if rest != 1:
            runs.append(Run(rest, stride * size))
    return View(view.base, shape, tuple(strides), view.offset)
