"""Says which part each node can play in a generated kernel.

A kernel works on a matrix of rows and columns; in an image `[N, H, W, C]`, a row is a pixel. It has one of three forms:

- Elementwise ops and views, which may end in sums over the rows.
- Reductions of each row, with elementwise ops before, between and after them, as in softmax or layer norm.
- An anchor, which a template computes. A prologue computes each of its operands a block at a time, and an epilogue
  takes each block of its result. The epilogue may store several results, and may end in sums over the rows.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import NamedTuple

from graphc.ir import Dim, Graph, Node, bf16, boolean, f16, f32, i32, i64, product
from graphc.ir.graph import maker_of
from graphc.ops.elementwise import Cast
from graphc.ops.matmul import Gemm
from graphc.ops.quantization import BYTES, RoundToByte, UnpackNibbles
from graphc.ops.random import RandomBits
from graphc.ops.reductions import Reduction, Summing
from graphc.ops.shapes import Concat, Transpose
from graphc.support.errors import require
from graphc.targets.fusion.attention import AttendingLast
from graphc.targets.fusion.channels_last import Anchor, ChannelMoments, ChannelTotals, WeightGradLast
from graphc.targets.fusion.views import is_view

MOST_SUMMED_COLUMNS = 1 << 13  # each has partial sums for every part of the rows
HALVES = (f16, bf16)
NARROW = (*HALVES, *BYTES)  # a kernel loads and stores them, and computes in float32
READING_MEMORY = (RandomBits, UnpackNibbles)  # no kernel computes the operands of these on the way
MOST_JOINED = 16  # operands of a concatenation


class Role(enum.Enum):
    """Names the part that a node plays in a fused kernel."""

    ELEMENTWISE = enum.auto()
    VIEW = enum.auto()
    ANCHOR = enum.auto()
    ROW_REDUCTION = enum.auto()  # gives one value a row
    COLUMN_SUM = enum.auto()  # gives one value a column


class Axes(NamedTuple):
    """Holds the sizes of a tensor that is seen as `[outer, middle, inner]`."""

    outer: Dim
    middle: Dim
    inner: Dim


def role_of(node: Node) -> Role | None:
    """Return the node's role in a fused kernel, or None if it can join none."""
    op, dtypes = node.op, {x.type.dtype for x in (node, *node.inputs)}
    if not node.inputs or node.has_empty_value:
        return None
    if isinstance(op, (*READING_MEMORY, RoundToByte)):
        return Role.ELEMENTWISE
    if op.scalar_expression():
        readable = {f32, boolean, i32, i64, *NARROW} if isinstance(op, Cast) else {f32, boolean}
        return Role.ELEMENTWISE if dtypes <= readable else None
    if is_view(node):
        return Role.VIEW if dtypes <= {f32, boolean, *NARROW} else None
    if dtypes <= {f32, *NARROW} and (_joins_columns(node) or swapped_axes(node)):
        return Role.ANCHOR
    if isinstance(op, Anchor | AttendingLast):
        return Role.ANCHOR
    if isinstance(op, ChannelTotals):
        return Role.COLUMN_SUM
    if dtypes != {f32}:
        return None
    if isinstance(op, Reduction):
        return _role_of_reduction(node)
    if isinstance(op, ChannelMoments):
        return Role.COLUMN_SUM
    return Role.ANCHOR if isinstance(op, Gemm) and len(node.inputs) == 2 else None


def anchor_of(body: Graph) -> Node | None:
    """Return the anchor whose template the kernel uses, or None. Any earlier anchor belongs to its prologue."""
    return next((node for node in reversed(body.nodes) if role_of(node) is Role.ANCHOR), None)


def is_widening(node: Node) -> bool:
    return node.op == Cast(f32) and node.inputs[0].type.dtype in NARROW


def _role_of_reduction(node: Node) -> Role | None:
    axes = reduced_axes(node)
    if axes is None or axes.middle == 1:
        return None
    if axes.inner == 1:
        return Role.ROW_REDUCTION
    is_narrow = isinstance(axes.inner, int) and axes.inner <= MOST_SUMMED_COLUMNS
    return Role.COLUMN_SUM if axes.outer == 1 and is_narrow and isinstance(node.op, Summing) else Role.ANCHOR


def _joins_columns(node: Node) -> bool:
    """Say whether the node is a concatenation along the last axis that a kernel takes as its anchor.

    A single row does not count, since it is joined in place, with no kernel.
    """
    if not isinstance(node.op, Concat) or node.op.axis != node.type.rank - 1:
        return False
    return len(node.inputs) <= MOST_JOINED and product(node.type.shape[:-1]) != 1


def reduced_axes(node: Node) -> Axes | None:
    """Return a reduction's operand as `Axes` whose middle is reduced, or None if the reduced axes are not adjacent."""
    assert isinstance(node.op, Reduction)
    shape, first, end = node.inputs[0].type.shape, node.op.axes[0], node.op.axes[-1] + 1
    if end - first != len(node.op.axes):
        return None
    return Axes(product(shape[:first]), product(shape[first:end]), product(shape[end:]))


def swapped_axes(node: Node) -> Axes | None:
    """Return a transpose's operand as `Axes` whose middle and inner it exchanges, or None for any other node."""
    if not isinstance(node.op, Transpose) or is_view(node) or node.type.rank < 2:
        return None
    perm, shape = node.op.perm, node.inputs[0].type.shape
    first = next(axis for axis, source in enumerate(perm) if axis != source)
    cut = perm[first]
    if perm[first:] != (*range(cut, len(perm)), *range(first, cut)):
        return None
    return Axes(product(shape[:first]), product(shape[first:cut]), product(shape[cut:]))


def computed_operands(anchor: Node) -> tuple[int, ...]:
    """Return the indices of the anchor's operands that a prologue may compute. The others must lie in memory."""
    if isinstance(anchor.op, AttendingLast):
        return anchor.op.computed(len(anchor.inputs))
    return anchor.op.computed if isinstance(anchor.op, Anchor) else tuple(range(len(anchor.inputs)))


def viewed_operands(anchor: Node) -> range:
    """Return the indices of the operands that the template reads through their strides, if their rows are aligned."""
    return range(anchor.op.viewed if isinstance(anchor.op, AttendingLast) else 0)


def takes_epilogue(anchor: Node) -> bool:
    """Say whether the anchor's template hands its result to an epilogue, rather than storing it by itself."""
    return anchor.op.has_epilogue if isinstance(anchor.op, Anchor) else not isinstance(anchor.op, AttendingLast)


def operand_columns(node: Node, index: int) -> Dim:
    """Return the number of columns of the matrix as which an anchor or a reduction reads this operand."""
    axes = reduced_axes(node) if isinstance(node.op, Reduction) else swapped_axes(node)
    if axes is None:
        return node.inputs[index].type.shape[-1]
    return axes.middle if role_of(node) is Role.ROW_REDUCTION else axes.inner


def result_columns(anchor: Node) -> Dim:
    """Return the number of columns of the matrix as which an anchor's template hands its result to the epilogue."""
    if isinstance(anchor.op, Reduction):
        return operand_columns(anchor, 0)
    if axes := swapped_axes(anchor):
        return axes.middle
    return product(anchor.type.shape[1:]) if isinstance(anchor.op, WeightGradLast) else anchor.type.shape[-1]


def row_reductions(body: Graph) -> tuple[list[list[Node]], Dim, Dim]:
    """Return a kernel's row reductions by round, and the numbers of elements and of columns of their matrix.

    A round is one loop over the row. A reduction's round comes after those of all reductions that it depends on. Raise
    a GraphcError if the body has no row reduction, or if they differ in their matrix.
    """
    rounds: dict[int, list[Node]] = {}
    round_of: dict[Node, int] = {}
    for node in body.nodes:
        round_of[node] = max((round_of[x] for x in node.inputs), default=0)
        if role_of(node) is Role.ROW_REDUCTION:
            round_of[node] += 1
            rounds.setdefault(round_of[node], []).append(node)
    matrices = {(x.inputs[0].type.size, operand_columns(x, 0)) for nodes in rounds.values() for x in nodes}
    require(len(matrices) == 1, "the reductions of a kernel must have the same rows")
    return [rounds[number] for number in sorted(rounds)], *matrices.pop()


def sums_squares(node: Node) -> bool:
    return isinstance(node.op, ChannelMoments) or node.op == ChannelTotals(squares=True)


def column_sums(results: Iterable[Node], size: Dim, columns: Dim) -> tuple[dict[Node, int], int]:
    """Return where each column sum's totals start in one array of doubles, and the length of that array.

    A sum has one total for each column, or two if it also sums the squares. Results that are no column sums are passed
    over. A sum whose operand is not the kernel's matrix, of `size` elements in `columns` columns, raises a GraphcError.
    """
    starts: dict[Node, int] = {}
    count = 0
    for node, _ in map(maker_of, results):
        if role_of(node) is Role.COLUMN_SUM and node not in starts:
            fits = node.inputs[0].type.size == size and operand_columns(node, 0) == columns
            require(fits, "a sum does not fit its kernel")
            starts[node] = count
            count += int(columns) * (2 if sums_squares(node) else 1)
    return starts, count
