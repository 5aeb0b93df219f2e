"""Converts solves, inverses, determinants and Cholesky's factor.

Each is a loop over the columns in float64, and is meant for small matrices.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from graphc.frontend.library import functions, selecting
from graphc.frontend.library.functions import arange
from graphc.ir import Value, f64, i32
from graphc.ops.elementwise import Log, Sign, Sqrt, Where
from graphc.ops.gradient_marks import StopGradient, WithGradient, WithSlope
from graphc.ops.scan import scan, traced
from graphc.torch.table import CallSite, converts


def _identity(like: Value) -> Value:
    return arange(like.shape[-1])[:, None] == arange(like.shape[-1])


def _column(a: Value, is_chosen: Value) -> Value:
    return Where()(is_chosen, a, 0).sum(-1, keepdims=True)


def _row(a: Value, is_chosen: Value) -> Value:
    return Where()(is_chosen, a, 0).sum(-2, keepdims=True)


def _eliminate(a: Value, b: Value, is_column: Value, is_left: Value, numbers: Value) -> list[Value]:
    """Clear one column of `a` by Gauss-Jordan elimination, with its largest remaining element as the pivot.

    The vector `is_column` marks that column, `is_left` marks the rows that have had no pivot yet, and `numbers` holds
    the rows' numbers as a column. Return `a` and `b` after the same row operations, and the pivot, negated if two rows
    were swapped.
    """
    is_row = is_column[:, None]
    sizes = Where()(is_left[:, None], abs(_column(a, is_column)), -1)
    is_pivot = functions.argmax(sizes, -2, keepdims=True) == numbers
    a, b = (Where()(is_row, _row(x, is_pivot), Where()(is_pivot, _row(x, is_row), x)) for x in (a, b))
    pivot = _row(column := _column(a, is_column), is_row)
    units = (_row(x, is_row) / Where()(pivot == 0, 1, pivot) for x in (a, b))
    cleared = [Where()(is_row, unit, x - column * unit) for x, unit in zip((a, b), units, strict=True)]
    return [*cleared, Where()((is_pivot & is_row).sum(-2, keepdims=True) > 0, pivot, -pivot)[..., 0, 0]]


class _Elimination(NamedTuple):
    """Holds a matrix's inverse, and the pivots whose product is its determinant."""

    inverse: Value
    pivots: Value  # along the first axis, each negated where it swapped two rows


def _inverted(a: Value) -> _Elimination:
    """Invert each matrix in float64, without checking it. A singular matrix shows as a pivot of 0."""
    a, numbers, identity = a.astype(f64), arange(a.shape[-1]), _identity(a)
    if a.type.size == 0:
        return _Elimination(a, a.emitter.full(f64[1, *a.shape[:-2]], 1))
    states = [StopGradient()(a), identity.astype(f64).broadcast_to(a.shape)]
    _, inverse, pivots = scan(_eliminate, states, [identity, numbers[:, None] <= numbers], [numbers[:, None]])
    return _Elimination(
        _with_gradient(inverse, a, lambda dy, y, a: [-y.swap_axes(-1, -2) @ dy @ y.swap_axes(-1, -2)]), pivots
    )


def _with_gradient(y: Value, a: Value, gradient: Callable[..., list[Value]], *others: Value) -> Value:
    """Return `y`, with `gradient(dy, y, a, *others)` as the gradient of `a`.

    Differentiating the loop instead would keep the matrix of every step.
    """
    operands = [y, a, *others]
    return WithGradient(1, traced(gradient, [y.type, *(x.type for x in operands)]))(*operands)


def _inverse(c: CallSite, a: Value) -> Value:
    """Return each matrix's inverse in float64, and have a run fail if a matrix is singular."""
    found = _inverted(a)
    c.check((found.pivots == 0).sum() == 0, "the matrix is singular")
    return found.inverse


converts("linalg_inv inverse")(lambda c, a: _inverse(c, a))


def _times(inverse: Value, b: Value, is_left: bool) -> Value:
    return inverse @ b.astype(f64) if is_left else b.astype(f64) @ inverse


@converts("linalg_solve")
def solve(c: CallSite, a: Value, b: Value, is_left: bool) -> Value:
    if b.rank == 1 or (b.rank == a.rank - 1 and b.shape == a.shape[:-1]):
        return _times(_inverse(c, a), b[..., None], is_left)[..., 0]
    return _times(_inverse(c, a), b, is_left)


def _triangle(a: Value, is_upper: bool, has_unit_diagonal: bool = False) -> Value:
    part = (selecting.triu if is_upper else selecting.tril)(a)
    return Where()(_identity(a), 1, part) if has_unit_diagonal else part


@converts("linalg_solve_triangular")
def solve_triangular(c: CallSite, a: Value, b: Value, is_upper: bool, is_left: bool, is_unit: bool) -> Value:
    return _times(_inverse(c, _triangle(a, is_upper, is_unit)), b, is_left)


@converts("linalg_slogdet slogdet")
def signed_log_determinant(c: CallSite, a: Value) -> tuple[Value, Value]:
    found = _inverted(a)
    sign = functions.product_along(Sign()(found.pivots), 0).reshape(a.shape[:-2])
    size = Log()(abs(found.pivots)).sum(0)
    return sign, _with_gradient(
        size, a.astype(f64), lambda dy, y, a, inverse: [dy[..., None, None] * inverse.swap_axes(-1, -2)], found.inverse
    )


@converts("logdet")
def log_determinant(c: CallSite, a: Value) -> Value:
    sign, size = signed_log_determinant(c, a)
    return size + Where()(sign < 0, math.nan, c.b.full(f64[()], 0))


@converts("linalg_det det")
def determinant(c: CallSite, a: Value) -> Value:
    """Return the determinant. As in PyTorch, a singular matrix of several rows gets a gradient of zero."""
    if a.shape[-1] == 1:
        return a[..., 0, 0]
    found = _inverted(a)
    y = functions.product_along(found.pivots, 0).reshape(a.shape[:-2])
    return _with_gradient(
        y,
        a.astype(f64),
        lambda dy, y, a, inverse: [(dy * y)[..., None, None] * inverse.swap_axes(-1, -2)],
        found.inverse,
    )


def _change(a: Value) -> Value:
    """Return float64 zeros that pass their gradient on to `a`."""
    a = a.astype(f64)
    return WithSlope()(a, a.emitter.full(f64[()], 1), a.emitter.full(f64[()], 0))


def _factor(rest: Value, is_column: Value, is_left: Value) -> list[Value]:
    """Take one column of Cholesky's factor out of a symmetric matrix. Return the remaining matrix and that column.

    The vector `is_column` marks the column, and `is_left` the rows from its diagonal element down.
    """
    column = Where()(is_left[:, None], _column(rest, is_column), 0)
    column = column / Sqrt()(_row(column, is_column[:, None]))
    return [rest - column * column.swap_axes(-1, -2), column[..., 0]]


@converts("linalg_cholesky_ex")
def cholesky(c: CallSite, a: Value, is_upper: bool, checks: bool) -> tuple[Value, Value]:
    """Return Cholesky's factor, and 0 or the number, counted from 1, of the first column at which factoring fails.

    As in PyTorch, it reads one triangle, and its gradient is symmetric. With `checks`, a run fails for a matrix that is
    not positive definite.
    """
    if a.type.size == 0:
        return a, c.b.full(i32[a.shape[:-2]], 0)
    a, numbers = (a.swap_axes(-1, -2) if is_upper else a).astype(f64), arange(a.shape[-1])
    symmetric = StopGradient()(Where()(numbers[:, None] >= numbers, a, a.swap_axes(-1, -2)))
    symmetric += _change(a + a.swap_axes(-1, -2)) / 2
    _, columns = scan(_factor, [symmetric], [_identity(a), numbers[:, None] <= numbers])
    lower = columns.transpose([*range(1, columns.rank), 0])
    fails = ~(Where()(_identity(a), lower, 0).sum(-1) > 0)
    if checks:
        c.check(fails.sum() == 0, "the matrix is not positive definite")
    first_failure = Where()(fails.sum(-1) > 0, functions.argmax(fails.astype(i32), -1) + 1, 0)
    return lower.swap_axes(-1, -2) if is_upper else lower, first_failure


converts("linalg_cholesky cholesky")(lambda c, a, is_upper: cholesky(c, a, is_upper, True)[0])


@converts("cholesky_solve")
def cholesky_solve(c: CallSite, b: Value, factor: Value, is_upper: bool) -> Value:
    """Solve `a @ x = b`, given Cholesky's factor of `a`. As in PyTorch, the gradient reaches both of its triangles."""
    whole = StopGradient()(_triangle(factor, is_upper).astype(f64)) + _change(factor)
    inverse = _inverse(c, whole.swap_axes(-1, -2) if is_upper else whole)
    return inverse.swap_axes(-1, -2) @ (inverse @ b.astype(f64))
