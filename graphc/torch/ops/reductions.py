"""Converts reductions, running sums and products, and sorting."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from graphc.frontend.library import functions, norms, selecting
from graphc.frontend.library.functions import Axes
from graphc.ir import Dim, Value, boolean, f64, i32, product
from graphc.ir.types import normalize_axes
from graphc.ops.activations import Clip
from graphc.ops.elementwise import Where
from graphc.ops.gradient_marks import StopGradient
from graphc.torch.table import CallSite, converts


def _axes(x: Value, axes: Axes) -> tuple[int, ...]:
    """Return the axes to reduce, normalized. For PyTorch an empty list means all, and a scalar has an axis 0."""
    return normalize_axes(None if axes == [] or not x.rank else axes, x.rank)


def _reduction(whole: str, along: str, reduce: Callable[[Value, tuple[int, ...]], Value]) -> None:
    """Register the converters of one reduction, such as a sum.

    `whole` names the PyTorch ops that reduce all elements, and `along` those that take axes, with spaces between the
    names. `reduce` may keep the reduced axes or drop them.
    """
    converts(whole)(lambda c, x: reduce(c.cast(x), _axes(x, None)).reshape(c.shape))
    converts(along)(lambda c, x, axes: reduce(c.cast(x), _axes(x, axes)).reshape(c.shape))


def _product(x: Value, axes: tuple[int, ...]) -> Value:
    wide = x.astype(i32 if x.dtype is boolean else x.dtype.accumulator)
    return functools.reduce(functions.product_along, axes, wide) if x.type.size != 0 else wide.sum(axes) + 1


_reduction("sum", "sum.dim_IntList", Value.sum)
_reduction("mean", "mean.dim", Value.mean)
_reduction("max", "amax", functions.reduce_max)
_reduction("min", "amin", functions.reduce_min)
_reduction("any _is_any_true", "any.dim any.dims", lambda x, axes: functions.reduce_max(x.astype(boolean), axes))
_reduction("all _is_all_true", "all.dim all.dims", lambda x, axes: functions.reduce_min(x.astype(boolean), axes))
_reduction("prod", "prod.dim_int", _product)
_reduction("", "logsumexp", norms.log_sum_exp)


@converts("var.correction")
def variance(c: CallSite, x: Value, axes: Axes, correction: float | None) -> Value:
    axes = _axes(x, axes)
    count = c.cast(product(x.shape[axis] for axis in axes), c.dtype.accumulator)
    factor = count / Clip(min=0.0)(count - (1 if correction is None else correction))
    return (functions.variance(x.astype(count.dtype), axes) * factor).reshape(c.shape)


converts("var_mean.correction")(
    lambda c, x, axes, correction: (variance(c, x, axes, correction), x.mean(_axes(x, axes)).reshape(c.shape))
)


@converts("linalg_vector_norm")
def vector_norm(c: CallSite, x: Value, order: float, axes: Axes) -> Value:
    return norm_of(c.cast(x), order, _axes(x, axes)).reshape(c.shape)


def norm_of(x: Value, order: float, axes: Sequence[int]) -> Value:
    """Return the vector norm of any order over these axes. That of order 0 counts the elements that are not zero."""
    if order == 1:  # PyTorch gives a NaN no gradient
        y = abs(Where()(x == x, x, StopGradient()(x))).astype(x.dtype.accumulator).sum(axes)
    elif order == 2:
        y = norms.norm(x, axes, p=2)
    elif math.isinf(order):
        extreme = functions.reduce_max if order > 0 else functions.reduce_min
        whole = StopGradient()(extreme(abs(x), axes))  # where this is NaN, PyTorch gives no element a gradient
        y = Where()(whole == whole, extreme(abs(Where()(x == x, x, 0)), axes), whole)
    elif order:
        sizes = abs(x.astype(x.dtype.accumulator))
        y = (Where()(sizes == 0, StopGradient()(sizes), sizes) ** order).sum(axes) ** (1 / order)
    else:
        y = (x != 0).sum(axes)
    return y


def _place_of_extreme(x: Value, axis: int, largest: bool) -> Value:
    x = x.astype(i32) if x.dtype.numpy.itemsize < 4 and not x.dtype.is_float else x
    return functions.argmax(x if largest else -x if x.dtype.is_float else -1 - x, axis, keepdims=True)


def _enter_extremes(name: str, largest: bool) -> None:
    """Enter the converters of `argmax` and `max.dim`, or of `argmin` and `min.dim`."""

    @converts(f"arg{name}")
    def place(c: CallSite, x: Value, axis: int | None) -> Value:
        return _place_of_extreme(x.reshape(-1) if axis is None or not x.rank else x, axis or 0, largest).reshape(
            c.shape
        )

    @converts(f"{name}.dim")
    def value_and_place(c: CallSite, x: Value, axis: int) -> tuple[Value, Value]:
        """Return the extremes along an axis and their indices. Of equal extremes, the first gets all the gradient."""
        places = _place_of_extreme(x := x.reshape(x.shape or (1,)), axis, largest)
        return functions.gather_elements(x, places, axis).reshape(c.shape), places.reshape(c.shape)


_enter_extremes("max", largest=True)
_enter_extremes("min", largest=False)
converts("cumsum")(lambda c, x, axis: selecting.cumsum(c.cast(x), axis) if x.rank else x)


@converts("cumprod")
def running_product(c: CallSite, x: Value, axis: int) -> Value:
    """Return the cumulative product along an axis. Each round doubles the number of factors.

    Floats are multiplied in float64, as in PyTorch.
    """
    if not x.rank:
        return x
    x, reach = c.cast(x).astype(f64 if c.dtype.is_float else c.dtype).swap_axes(axis, -1), 1
    while reach < x.shape[-1]:
        x, reach = x * functions.pad(x, [reach], [-reach], value=1), 2 * reach
    return x.swap_axes(axis, -1)


@converts("cdist")
def distances(c: CallSite, a: Value, b: Value, order: float) -> Value:
    return vector_norm(c, a[..., None, :] - b[..., None, :, :], order, -1)


converts("dist")(lambda c, a, b, order: vector_norm(c, c.cast(a) - c.cast(b), order, None))


@converts("topk")
def top_k(c: CallSite, x: Value, k: Dim | None, axis: int, largest: bool) -> Sequence[Value]:
    """Return the `k` largest or smallest elements along an axis, and their indices. If `k` is None, sort the axis."""
    rows = x.reshape(x.shape or (1,)).astype(i32 if x.dtype is boolean else x.dtype)
    return [y.reshape(c.shape) for y in selecting.top_k(rows, rows.shape[axis] if k is None else k, axis, largest)]


converts("sort")(lambda c, x, axis, descending: top_k(c, x, None, axis, descending))
converts("sort.stable")(lambda c, x, stable, axis, descending: top_k(c, x, None, axis, descending))
