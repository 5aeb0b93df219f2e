"""Finds out from a loss's own ops what it was divided by, so that several batches can count as one large batch."""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
from collections.abc import Collection
from dataclasses import dataclass

from graphc.ir import Constant, Dim, Emitter, Input, Node, Sym, Value, Variable, ancestors, f32, product
from graphc.ir.dims import bind_dim, dim_names, divide
from graphc.ir.structure import Identity
from graphc.ops.activations import Clip
from graphc.ops.elementwise import Add, Cast, Div, Maximum, Mul, Neg, Sub, Where
from graphc.ops.gradient_marks import StopGradient
from graphc.ops.reductions import ReduceSum, Summing
from graphc.ops.shapes import Concat, Reshape, Size

LONGEST_CHAIN = 200  # of ops between a loss and its reductions; Python's stack would not hold many more


class Kind(enum.Enum):
    """How a value of one large batch follows from those of the batch's parts."""

    FIXED = enum.auto()  # it does not depend on the batch, as a penalty on the weights does not
    SUM = enum.auto()
    MEAN = enum.auto()  # each part counts by its divisor
    UNKNOWN = enum.auto()


@dataclass(frozen=True)
class Divisor:
    """What a value was divided by: `count`, times the values of the scalars `factors`."""

    kind: Kind
    count: Dim = 1
    factors: tuple[Node, ...] = ()

    def emit(self, emitter: Emitter) -> Value:
        """Emit the divisor as a float32 scalar."""
        total = emitter.lift(self.count, f32)
        for factor in self.factors:
            total = total * Value(emitter, factor).reshape(()).astype(f32)
        return total


FIXED, SUM, UNKNOWN = Divisor(Kind.FIXED), Divisor(Kind.SUM), Divisor(Kind.UNKNOWN)


def divisor_of(loss: Node, inputs: Collection[Node]) -> Divisor:
    """Return `SUM`, or the divisor of a mean. A loss that is neither is taken for a mean over the batch's rows."""
    rows = batch_rows(inputs)
    found = _Reader(loss, rows).read(loss, 0)
    if found.kind is Kind.SUM:
        return SUM
    return found if found.kind is Kind.MEAN else Divisor(Kind.MEAN, rows)


def batch_rows(inputs: Collection[Node]) -> Dim:
    """Return the first axis of the inputs that a batch must give. A named one comes before a number."""
    firsts = [x.type.shape[0] for x in inputs if x.type.rank and isinstance(x.op, Input) and not x.op.has_default]
    return min(firsts, key=lambda dim: not isinstance(dim, Sym), default=1)


class _Reader:
    """Follows a loss back to the reductions that take away the batch's axis."""

    def __init__(self, loss: Node, rows: Dim) -> None:
        self.rows = rows
        self._of_batch: set[Node] = set()  # the nodes that depend on the batch's values or on its sizes
        self._of_weights: set[Node] = set()  # those that pass a gradient on to a parameter
        for node in ancestors([loss]):
            op = node.op
            is_fed = isinstance(op, Input) and not op.has_default and node.type.rank
            if is_fed or (isinstance(op, Size) and op.is_open) or not self._of_batch.isdisjoint(node.inputs):
                self._of_batch.add(node)
            passes_on = node.type.dtype.is_float and not isinstance(op, StopGradient)
            is_parameter = isinstance(op, Variable) and op.trainable
            if passes_on and (is_parameter or not self._of_weights.isdisjoint(node.inputs)):
                self._of_weights.add(node)
        self.read = functools.cache(self._read)

    def _batch_axes(self, node: Node) -> list[int]:
        shape = node.type.shape
        if isinstance(self.rows, Sym):
            return [axis for axis, dim in enumerate(shape) if not set(self.rows.names).isdisjoint(dim_names([dim]))]
        return [0] if shape and divide(shape[0], self.rows) is not None else []

    def _read(self, node: Node, depth: int) -> Divisor:
        """A value that still has the batch's axis counts as its sum, which is how it is differentiated."""
        if node not in self._of_batch:
            return FIXED
        if self._batch_axes(node):
            return SUM
        if depth > LONGEST_CHAIN:
            return UNKNOWN

        def read(operand: Node) -> Divisor:
            return self.read(operand, depth + 1)

        match node:
            case Node(Size(dim)):
                is_rows = not set(dim_names([self.rows])).isdisjoint(dim_names([dim]))
                return SUM if is_rows else Divisor(Kind.FIXED, dim)
            case Node(Summing() as op, (x,)) if self._batch_axes(x) and not isinstance(op, ReduceSum):
                return Divisor(Kind.MEAN, product(x.type.shape[axis] for axis in op.axes))
            case Node(Summing() | Reshape() | Cast() | Neg() | Identity(), (x, *_)):
                return read(x)
            case Node(Add() | Sub() | Concat(), terms):
                return functools.reduce(self._added, map(read, terms))
            case Node(Where(), (_, a, b)) if FIXED in (read(a), read(b)):  # as for a batch with nothing to count
                return self._added(read(a), read(b))
            case Node(Mul(), (a, b)):
                for x, factor in (a, b), (b, a):
                    if isinstance(factor.op, Div) and read(factor.inputs[0]) == FIXED and read(factor) != FIXED:
                        return self._divided(read(x), factor.inputs[1], depth)
                    if read(factor).kind is Kind.FIXED:
                        return read(x)
                    size = factor.inputs[0] if isinstance(factor.op, Cast) else factor
                    if isinstance(size.op, Size) and read(x) == Divisor(Kind.MEAN, size.op.dim):
                        return SUM
            case Node(Div(), (a, b)):
                return self._divided(read(a), b, depth)
        return UNKNOWN

    def _added(self, a: Divisor, b: Divisor) -> Divisor:
        """Two means make one only if their divisors keep one ratio from batch to batch, or count the same inputs."""
        if Kind.FIXED in (a.kind, b.kind):
            return b if a.kind is Kind.FIXED else a
        if a.kind is b.kind is Kind.SUM:
            return a
        if a.factors or b.factors:  # label smoothing counts the same labels twice, each time in its own way
            is_alike = bool(a.factors and b.factors) and _counted_inputs(a) == _counted_inputs(b)
        else:
            is_alike = divide(a.count * _number_in(b.count), b.count) == _number_in(a.count)
        return a if a.kind is b.kind and is_alike else UNKNOWN

    def _divided(self, top: Divisor, bottom: Node, depth: int) -> Divisor:
        count = self._without_floor(bottom)
        below = self.read(count, depth + 1)
        if below.kind is Kind.FIXED:
            if top.kind is Kind.SUM and (number := self._rows_as_a_number(count)):
                return Divisor(Kind.MEAN, top.count * number)
            return dataclasses.replace(top, count=top.count * below.count)
        if count.type.size != 1 or count in self._of_weights or Kind.UNKNOWN in (top.kind, below.kind):
            return UNKNOWN
        is_alike = top.kind is below.kind and not top.factors and self._added(top, below) != UNKNOWN
        return Divisor(Kind.MEAN, top.count, (count,)) if is_alike else UNKNOWN

    def _without_floor(self, count: Node) -> Node:
        """Strip what only keeps a count from being 0: a lower bound, or a small number that is added."""
        while isinstance(count.op, Clip | Maximum | Add | Cast | Reshape):
            varying = [x for x in count.inputs if x in self._of_batch]
            if len(varying) != 1 or (isinstance(count.op, Clip) and count.op.max < math.inf):
                break
            count = varying[0]
        return count

    def _rows_as_a_number(self, count: Node) -> int:
        """Where a trace holds one batch size, `sum / len(x)` has that size as a constant. Return it, or else 0."""
        while isinstance(count.op, Cast | Reshape):
            count = count.inputs[0]
        if isinstance(self.rows, Sym) or not isinstance(count.op, Constant) or count.type.size != 1:
            return 0
        number = count.op.evaluate().item()
        return int(number) if 0 < number < 2**62 and number % self.rows == 0 else 0


def _counted_inputs(divisor: Divisor) -> set[Node]:
    return {node for node in ancestors(divisor.factors) if isinstance(node.op, Input)}


def _number_in(count: Dim) -> int:
    """Return the constant factor of a product of sizes."""
    return int(bind_dim(count, dict.fromkeys(dim_names([count]), 1))) or 1
