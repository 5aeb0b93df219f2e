"""Describes an op that no template takes as plain loops over its elements, in any element type.

A nest's sizes and strides are arguments of its kernel, so one compiled kernel serves all tensors of the same types.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from graphc.ir import Assign, Constant, Dim, DType, ForeignType, Node, Op, Shape, TensorType, f64, product
from graphc.ir.structure import Identity
from graphc.ops.elementwise import Pow
from graphc.ops.indexing import Gather, GatherElements, ScatterAdd, Scattering
from graphc.ops.indexing_nd import GatherND, ScatterND
from graphc.ops.normalization import BatchNorm
from graphc.ops.shapes import Broadcast, Concat, Iota, Pad, Reshape, Size, Slice, Transpose
from graphc.targets.fusion.scalars import C_TYPES, bits_type, stored_type, typed_formula, typed_literal


class Access(NamedTuple):
    """Says how a nest walks through one tensor. In the statement, the access's name means the current element."""

    tensor: int  # the number of an operand, or that of the result, which comes after them
    c_type: str
    strides: Shape  # in elements, for each loop
    offset: Dim = 0


class Nest(NamedTuple):
    """Describes nested loops around one C statement. The access named `y` is the result's.

    Beside the accesses, the statement may name the `numbers`, `position` and `at`. `position` counts the earlier
    elements. `at` is the offset that the index values of the access `i` select on the axes in `indices`; an index out
    of range fails the run.
    """

    sizes: Shape  # from the outermost loop on
    accesses: Mapping[str, Access]
    statement: str
    numbers: Mapping[str, Dim] = {}
    indices: tuple[tuple[Dim, Dim], ...] = ()  # the size and the stride of each axis that `i` indexes
    is_ordered: bool = False  # two elements may be written to one place, so they are taken one by one
    overwrites: bool = False  # it writes where the nest before it has, so it must wait for that
    unless_in_place: bool = False  # it copies `x` to `y`, which may be the same memory


def nests_of(node: Node) -> list[Nest] | None:
    """Return the nests that compute the node, one after the other, or None if none are known for it."""
    types = node.input_types
    if any(isinstance(type, ForeignType) for type in (node.type, *types)):
        return None
    if is_cube(node) and node.type.dtype is f64:
        return _mapping("{0} * {0} * {0}", node.type, *types)
    if node.op.elementwise:
        return _elementwise(node.op, node.type, *types)
    describe = next((NESTS[cls] for cls in type(node.op).__mro__ if cls in NESTS), None)
    return describe(node.op, node.type, *types) if describe else None


def is_cube(node: Node) -> bool:
    """Say whether the node is `x ** 3`, which two multiplications compute several times as fast as `pow`."""
    match node:
        case Node(Pow(), (x, Node(Constant() as exponent))):
            return x.type == node.type and bool((exponent.evaluate() == 3).all())
    return False


def merged(nest: Nest) -> Nest:
    """Return the nest with as few loops as can walk the same elements. At least one loop is left."""
    sizes, strides = list[Dim](), list[list[Dim]]()
    for axis, size in enumerate(nest.sizes):
        steps = [access.strides[axis] for access in nest.accesses.values()]
        if size != 1:
            is_one_run = bool(sizes) and strides[-1] == [size * step for step in steps]
            if is_one_run:
                sizes[-1], strides[-1] = sizes[-1] * size, steps
            else:
                sizes.append(size)
                strides.append(steps)
    by_access = zip(*strides, strict=True) if sizes else [(1,)] * len(nest.accesses)
    accesses = {
        name: x._replace(strides=steps) for (name, x), steps in zip(nest.accesses.items(), by_access, strict=True)
    }
    return nest._replace(sizes=tuple(sizes) or (1,), accesses=accesses)


def strides_of(shape: Shape) -> Shape:
    """Return the distance in elements between neighbours on each axis."""
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def broadcast_strides(shape: Shape, rank: int) -> Shape:
    """Return the strides of a tensor that broadcasts to this rank."""
    own = (0 if size == 1 else stride for size, stride in zip(shape, strides_of(shape), strict=True))
    return (*(0,) * (rank - len(shape)), *own)


def _elementwise(op: Op, y: TensorType, *xs: TensorType) -> list[Nest] | None:
    if not (formula := typed_formula(op, [x.dtype for x in xs])):
        return None
    return _mapping(formula, y, *xs)


def _mapping(formula: str, y: TensorType, *xs: TensorType) -> list[Nest]:
    """Return the nest that gives each element of `y` by a formula of the operands, which broadcast.

    The formula is C, with `{0}`, `{1}` and so on for the operands' elements.
    """
    accesses = {f"x{i}": Access(i, stored_type(x.dtype), broadcast_strides(x.shape, y.rank)) for i, x in enumerate(xs)}
    statement = f"y = {formula.format(*accesses)};"
    return [Nest(y.shape, accesses | {"y": Access(len(xs), stored_type(y.dtype), strides_of(y.shape))}, statement)]


def _batch_norm(op: BatchNorm, y: TensorType, x: TensorType, *vectors: TensorType) -> list[Nest] | None:
    if y.dtype is not f64:  # in float32 it is fused
        return None
    formula = "({0} - {3}) * ({1} / square_root_f64({4} + EPS)) + {2}".replace("EPS", typed_literal(op.eps, f64))
    return _mapping(formula, y, x, *(each.with_shape(each.shape + (1,) * (x.rank - 2)) for each in vectors))


def _copy(dtype: DType, sizes: Shape, source: tuple[int, Shape, Dim], target: tuple[int, Shape, Dim]) -> Nest:
    """Return a nest that copies elements. `source` and `target` each hold a tensor's number, strides and offset."""
    x, y = (Access(tensor, bits_type(dtype), strides, offset) for tensor, strides, offset in (source, target))
    return Nest(sizes, {"x": x, "y": y}, "y = x;")


def _whole_copy(op: Op, y: TensorType, *xs: TensorType) -> list[Nest]:
    """Return the nest that copies a whole operand to the result, unless both are the same memory."""
    source = int(isinstance(op, Assign))
    return [_copy(y.dtype, (y.size,), (source, (1,), 0), (len(xs), (1,), 0))._replace(unless_in_place=True)]


def _view(op: Broadcast | Slice | Transpose, y: TensorType, x: TensorType) -> list[Nest]:
    strides: list[Dim] = list(strides_of(x.shape))
    offset: Dim = 0
    if isinstance(op, Broadcast):
        strides = list(broadcast_strides(x.shape, y.rank))
    elif isinstance(op, Transpose):
        strides = [strides[axis] for axis in op.perm]
    else:
        offset, strides[op.axis] = op.start * strides[op.axis], op.step * strides[op.axis]
    return [_copy(y.dtype, y.shape, (0, tuple(strides), offset), (1, strides_of(y.shape), 0))]


def _concat(op: Concat, y: TensorType, *xs: TensorType) -> list[Nest]:
    nests, strides = [], strides_of(y.shape)
    offset: Dim = 0
    for number, x in enumerate(xs):
        nests.append(_copy(y.dtype, x.shape, (number, strides_of(x.shape), 0), (len(xs), strides, offset)))
        offset += x.shape[op.axis] * strides[op.axis]
    return nests


def _pad(op: Pad, y: TensorType, x: TensorType) -> list[Nest]:
    """Return two nests: one fills the result with the pad value, and the next copies the operand into it."""
    strides, bits = strides_of(y.shape), np.array(op.value).astype(y.dtype.numpy).view(f"i{y.dtype.numpy.itemsize}")
    offset = sum(count * stride for count, stride in zip(op.before, strides, strict=True))
    filling = Nest(y.shape, {"y": Access(1, bits_type(y.dtype), strides)}, "y = bits;", {"bits": int(bits)})
    return [
        filling,
        _copy(y.dtype, x.shape, (0, strides_of(x.shape), 0), (1, strides, offset))._replace(overwrites=True),
    ]


def _counting(op: Iota | Size, y: TensorType) -> list[Nest]:
    first = {"first": op.dim if isinstance(op, Size) else 0}
    return [Nest((y.size,), {"y": Access(0, C_TYPES[y.dtype], (1,))}, "y = first + position;", first)]


def _picking(y: TensorType, indices: TensorType, sizes: Shape, of_x: Shape, of_indices: Shape) -> Nest:
    """Return a nest in which `y` takes the element of `x` that the indices choose.

    `sizes` are those of the loops, and `of_x` and `of_indices` the two operands' strides in them. The caller must still
    set the nest's `indices`.
    """
    accesses = {
        "x": Access(0, bits_type(y.dtype), of_x),
        "i": Access(1, C_TYPES[indices.dtype], of_indices),
        "y": Access(2, bits_type(y.dtype), strides_of(sizes)),
    }
    return Nest(sizes, accesses, "y = (&x)[at];")


def _gather(op: Gather, y: TensorType, x: TensorType, indices: TensorType) -> list[Nest]:
    outer, size, inner = product(x.shape[: op.axis]), x.shape[op.axis], product(x.shape[op.axis + 1 :])
    nest = _picking(y, indices, (outer, indices.size, inner), (size * inner, 0, 1), (0, 1, 0))
    return [nest._replace(indices=((size, inner),))]


def _along(x: TensorType, axis: int) -> tuple[Shape, tuple[tuple[Dim, Dim], ...]]:
    """Return the strides of `x` with 0 for the indexed axis, and `Nest.indices` for that axis."""
    strides = strides_of(x.shape)
    return (*strides[:axis], 0, *strides[axis + 1 :]), ((x.shape[axis], strides[axis]),)


def _gather_elements(op: GatherElements, y: TensorType, x: TensorType, indices: TensorType) -> list[Nest]:
    others, indexed = _along(x, op.axis)
    return [_picking(y, indices, y.shape, others, strides_of(y.shape))._replace(indices=indexed)]


def _leading(x: TensorType, first: int, indices: TensorType) -> tuple[Dim, tuple[tuple[Dim, Dim], ...]]:
    """Return how many elements one row of indices selects, and `Nest.indices` for the axes from `first` that it
    indexes.
    """
    end = first + int(indices.shape[-1])
    return product(x.shape[end:]), tuple(zip(x.shape[first:end], strides_of(x.shape)[first:end], strict=True))


def _gather_nd(op: GatherND, y: TensorType, x: TensorType, indices: TensorType) -> list[Nest]:
    (inner, indexed), split = _leading(x, op.batch_axes, indices), op.batch_axes
    sizes = product(x.shape[:split]), product(indices.shape[split:-1]), inner
    of_x, of_indices = (product(x.shape[split:]), 0, 1), (product(indices.shape[split:]), len(indexed), 0)
    return [_picking(y, indices, sizes, of_x, of_indices)._replace(indices=indexed)]


def _scatter(op: Scattering | ScatterND, y: TensorType, *xs: TensorType) -> list[Nest] | None:
    """Return two nests: one copies the operand, and the next writes or adds the updates in order.

    Return None for a sum in an element type that C lacks.
    """
    (_, indices, updates), adds = xs, isinstance(op, ScatterAdd)
    if adds and y.dtype not in C_TYPES:
        return None
    if isinstance(op, ScatterND):
        inner, indexed = _leading(y, 0, indices)
        sizes: Shape = (product(indices.shape[:-1]), inner)
        of_y: Shape = (0, 1)
        of_indices: Shape = (len(indexed), 0)
    else:
        sizes, of_indices, (of_y, indexed) = updates.shape, strides_of(updates.shape), _along(y, op.axis)
    element = C_TYPES[y.dtype] if adds else bits_type(y.dtype)
    accesses = {
        "i": Access(1, C_TYPES[indices.dtype], of_indices),
        "x": Access(2, element, strides_of(sizes)),
        "y": Access(3, element, of_y),
    }
    statement = "ACCUMULATE((&y)[at], x);" if adds else "(&y)[at] = x;"
    return [
        *_whole_copy(op, y, *xs),
        Nest(sizes, accesses, statement, indices=indexed, is_ordered=True, overwrites=True),
    ]


NESTS: dict[type[Op], Callable[..., Any]] = {
    **dict.fromkeys([Assign, Identity, Reshape], _whole_copy),
    **dict.fromkeys([Broadcast, Slice, Transpose], _view),
    **dict.fromkeys([Iota, Size], _counting),
    **dict.fromkeys([Scattering, ScatterND], _scatter),
    BatchNorm: _batch_norm,
    Concat: _concat,
    Pad: _pad,
    Gather: _gather,
    GatherElements: _gather_elements,
    GatherND: _gather_nd,
}
