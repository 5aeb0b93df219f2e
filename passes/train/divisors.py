"""Finds out from a loss's own ops what it was divided by, so that several batches can count as one large batch."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection
from dataclasses import dataclass, replace

from graphc.ir import Constant, Dim, Emitter, Input, Node, Sym, Value, Variable, ancestors, f32, product
from graphc.ir.dims import bind_dim, dim_names, divide
from graphc.ir.structure import Identity
from graphc.ops.activations import Clip
from graphc.ops.elementwise import Add, Cast, Div, Maximum, Mul, Neg, Sub, Where
from graphc.ops.gradient_marks import StopGradient
from graphc.ops.matmul import Gemm, MatMul
from graphc.ops.reductions import ReduceMean, ReduceSum, Reduction
from graphc.ops.shapes import Broadcast, Concat, Reshape, Size

LONGEST_CHAIN = 100  # of ops that are followed back from a loss; Python's stack would not hold many more
MINOR = 10  # a term of a loss is minor if its constant factor is this many times smaller than another's


@dataclass(frozen=True)
class Divisor:
    """A divisor says what a mean was divided by: `count`, times the values of the scalars `factors`."""

    count: Dim = 1
    factors: tuple[Node, ...] = ()

    def emit(self, emitter: Emitter) -> Value:
        """Emit the divisor as a float32 scalar."""
        total = emitter.lift(self.count, f32)
        for factor in self.factors:
            total = total * Value(emitter, factor).reshape(()).astype(f32)
        return total


def divisor_of(loss: Node, inputs: Collection[Node]) -> Divisor | None:
    """Return the divisor of a mean, or None for a sum. Any other loss is taken for a mean over the batch's rows.

    `inputs` are the graph's input nodes, whose shapes tell the batch's size.
    """
    rows = batch_rows(inputs)
    found = _Reader(loss, rows).read(loss, 0)
    if found and found.degree == 1 and found.is_sure and not found.factors:
        return None
    return Divisor(found.count, found.factors) if found and found.degree == 0 else Divisor(rows)


def divisor_like(first_is_sum: bool, loss: Node, inputs: Collection[Node]) -> Divisor | None:
    """Return the divisor of the loss in a later trace, or None if the first trace's loss was a sum.

    Only the first trace decides between a sum and a mean, since a constant may equal a size by chance.
    """
    return None if first_is_sum else divisor_of(loss, inputs) or Divisor(batch_rows(inputs))


def batch_rows(inputs: Collection[Node]) -> Dim:
    """Return the batch's size: the inputs' dimension `N`, or else their first axis, a named one before a number.

    Scalars and inputs with a default do not count. If no input is left, the size is 1.
    """
    shapes = [x.type.shape for x in inputs if x.type.rank and isinstance(x.op, Input) and not x.op.has_default]
    by_name = [dim for shape in shapes for dim in shape if str(dim) == "N"]
    return min([*by_name, *(shape[0] for shape in shapes)], key=lambda dim: not isinstance(dim, Sym), default=1)


@dataclass(frozen=True)
class _Form:
    """A form says how the sum of a value's elements was made: from the batch's terms, over `count` and `factors`."""

    degree: int | None = 1  # with each row twice, it would be 2^degree times as large; None if that is not known
    count: Dim = 1
    factors: tuple[Node, ...] = ()
    is_sure: bool = True  # else something that depends on the batch in an unknown way has scaled it
    scale: float = 1.0  # the size of its constant factors


TERMS, UNKNOWN = _Form(), _Form(None)


class _Reader:
    """A reader follows a loss back through its sums and its factors, and finds the `_Form` of each value."""

    def __init__(self, loss: Node, rows: Dim) -> None:
        self._rows, self._batch_names = rows, set(dim_names([rows]))
        self._of_batch: set[Node] = set()  # the nodes that depend on the batch's values or on its sizes
        self._by_rows: set[Node] = set()  # those that still have the batch's axis
        self._of_weights: set[Node] = set()  # those that pass a gradient on to a parameter
        for node in ancestors([loss]):
            self._classify(node)
        self.read = functools.cache(self._read)

    def _classify(self, node: Node) -> None:
        """Record whether the node depends on the batch, has the batch's axis, and passes a gradient to a parameter."""
        op = node.op
        is_fed = isinstance(op, Input) and not op.has_default and node.type.rank
        if is_fed or (isinstance(op, Size) and op.is_open) or not self._of_batch.isdisjoint(node.inputs):
            self._of_batch.add(node)
        has_room = node.type.rank and not (self._batch_names and node.type.is_static)
        if has_room and (is_fed or not self._by_rows.isdisjoint(node.inputs)) and not self._removes_the_batch(node):
            self._by_rows.add(node)
        is_parameter = isinstance(op, Variable) and op.trainable
        passes_on = node.type.dtype.is_float and not isinstance(op, StopGradient)
        if passes_on and (is_parameter or not self._of_weights.isdisjoint(node.inputs)):
            self._of_weights.add(node)

    def _removes_the_batch(self, node: Node) -> bool:
        """Say whether the node reduces over the batch's axis.

        That is the axis with the batch's name. Failing that, it is the first axis, or the first whose size is open.
        """
        if not isinstance(node.op, Reduction) or node.inputs[0] not in self._by_rows:
            return False
        shape = node.inputs[0].type.shape
        axes = [axis for axis, dim in enumerate(shape) if not self._batch_names.isdisjoint(dim_names([dim]))]
        if self._batch_names or divide(shape[0], self._rows) is None:
            axes += [axis for axis, dim in enumerate(shape) if isinstance(dim, Sym)]
        return next(iter(axes), 0) in node.op.axes

    def _read(self, node: Node, depth: int) -> _Form | None:
        """Return the form of a node `depth` ops before the loss, or None if it does not depend on the batch."""
        if node not in self._of_batch:
            return None
        otherwise = TERMS if node in self._by_rows else UNKNOWN
        if depth > LONGEST_CHAIN:
            return otherwise

        def read(operand: Node) -> _Form | None:
            return self.read(operand, depth + 1)

        match node:
            case Node(Size(dim)):
                return _Form(int(not self._batch_names.isdisjoint(dim_names([dim]))))
            case Node(ReduceMean(axes), (x,)):
                terms = product(x.type.shape[axis] for axis in axes)
                return _over(read(x) or UNKNOWN, int(self._removes_the_batch(node)), terms)
            case Node(ReduceSum() | Reshape() | Cast() | Neg() | Identity(), (x, *_)):
                return read(x)
            case Node(Add() | Sub() | Concat(), terms):
                joined = functools.reduce(_added, map(read, terms))
                return otherwise if joined and joined.degree is None else joined
            case Node(Where(), (_, a, b)) if (read(a) is None) != (read(b) is None):
                return read(a) or read(b)
            case Node(Mul() | MatMul() | Gemm(), (a, b)) if a in self._by_rows and b in self._by_rows and a is not b:
                return _product(read(a) or TERMS, read(b) or TERMS)
            case Node(Mul(), (a, b)) if a is not b:
                is_first = a in self._by_rows or (b not in self._by_rows and self._is_a_plain_factor(b))
                x, factor = (a, b) if is_first else (b, a)
                return self._times(read(x) or otherwise, x, factor, depth)
            case Node(Div(), (a, b)) if b not in self._by_rows and (top := read(a)):
                return self._divided(top, a, b, depth)
            case Node(Div(), (a, _)) if a in self._by_rows:
                return read(a)
        return otherwise

    def _is_a_plain_factor(self, node: Node) -> bool:
        """Say whether the node does not depend on the batch, or is a size or a reciprocal."""
        node = _unwrapped(node)
        is_reciprocal = isinstance(node.op, Div) and node.inputs[0] not in self._of_batch
        return node not in self._of_batch or isinstance(node.op, Size) or is_reciprocal

    def _times(self, form: _Form, x: Node, factor: Node, depth: int) -> _Form:
        """Return the form of `x * factor`, where `form` is that of `x`."""
        factor = _unwrapped(factor)
        if factor not in self._of_batch:
            return self._scaled(form, x, _number(factor))
        if isinstance(factor.op, Div) and factor.inputs[0] not in self._of_batch:
            return self._divided(form, x, factor.inputs[1], depth)
        if isinstance(factor.op, Size) and (count := divide(form.count, factor.op.dim)) is not None:
            size = self.read(factor, depth + 1) or UNKNOWN
            return replace(_over(form, -(size.degree or 0), 1), count=count)
        return replace(form, is_sure=False)

    def _divided(self, form: _Form, x: Node, bottom: Node, depth: int) -> _Form:
        """Return the form of `x / bottom`, where `form` is that of `x`."""
        count = self._without_floor(bottom)
        below = self.read(count, depth + 1)
        if below is None:
            return self._scaled(form, x, 1 / (_number(count) or math.inf))
        if isinstance(count.op, Size):  # another dimension than the batch's may count graphs or pairs
            return replace(_over(form, below.degree or 0, count.op.dim), is_sure=form.is_sure and bool(below.degree))
        if count.type.size != 1 or count in self._of_weights or below.degree is None or not below.is_sure:
            return replace(form, is_sure=False)
        return replace(_over(form, below.degree, 1), factors=(*form.factors, count))

    def _without_floor(self, count: Node) -> Node:
        """Return a count without what may keep it from being 0: a lower bound, or an added term of any size.

        Only bounds and terms that do not depend on the batch are stripped, along with casts, reshapes and broadcasts.
        """
        while isinstance((count := _unwrapped(count)).op, Clip | Maximum | Add):
            varying = [x for x in count.inputs if x in self._of_batch]
            if len(varying) != 1 or (isinstance(count.op, Clip) and count.op.max < math.inf):
                break
            count = varying[0]
        return count

    def _scaled(self, form: _Form, x: Node, factor: float) -> _Form:
        """Return the form of `x` times a constant of magnitude `factor`, where 0 stands for an unknown magnitude.

        Where a trace holds one batch size, the constant may stand for that size, as in `sum / len(x)`.
        """
        may_be_the_size = not isinstance(self._rows, Sym) and form.degree == 1
        if may_be_the_size and x in self._by_rows:
            may_be_the_size = self._rows not in (1, 2) and math.isclose(factor * int(self._rows), 1, rel_tol=1e-6)
        return replace(form, scale=form.scale * (factor or 1), is_sure=form.is_sure and not may_be_the_size)


def _over(form: _Form, degree: int, count: Dim) -> _Form:
    """Return the form after a division by a count of this degree."""
    return form if form.degree is None else replace(form, degree=form.degree - degree, count=form.count * count)


def _product(a: _Form, b: _Form) -> _Form:
    """Return the form of a product of two values that both have the batch's axis."""
    if b.degree is None:
        return b
    return replace(_over(a, 1 - b.degree, b.count), factors=a.factors + b.factors, is_sure=a.is_sure and b.is_sure)


def _added(a: _Form | None, b: _Form | None) -> _Form | None:
    """Return the form of a sum of two values. None stands for a value that does not depend on the batch.

    Two means add up to a mean only if their divisors keep one ratio from batch to batch, or count the same inputs. A
    minor term, such as an auxiliary loss, counts by the divisor of the other.
    """
    if a is None or b is None:
        return a or b
    if max(a.scale, b.scale) >= MINOR * min(a.scale, b.scale):
        return max(a, b, key=lambda form: form.scale)
    if a.factors or b.factors:  # label smoothing counts the same labels twice, each time in its own way
        is_alike = bool(a.factors and b.factors) and _counted_inputs(a) == _counted_inputs(b)
    else:
        is_alike = a.degree == 1 or divide(a.count * _number_in(b.count), b.count) == _number_in(a.count)
    return replace(a, is_sure=a.is_sure and b.is_sure) if a.degree == b.degree and is_alike else UNKNOWN


def _unwrapped(node: Node) -> Node:
    while isinstance(node.op, Cast | Reshape | Broadcast):
        node = node.inputs[0]
    return node


def _number(node: Node) -> float:
    """Return the magnitude of a constant scalar, and 0 for anything else."""
    return abs(float(node.op.evaluate().item())) if isinstance(node.op, Constant) and node.type.size == 1 else 0.0


def _counted_inputs(form: _Form) -> set[Node]:
    return {node for node in ancestors(form.factors) if isinstance(node.op, Input)}


def _number_in(count: Dim) -> int:
    """Return a count with each named dimension set to 1, as 4 for `4 * N * T`. In place of 0, return 1."""
    return int(bind_dim(count, dict.fromkeys(dim_names([count]), 1))) or 1
