"""Defines the reductions that measure magnitude: the L1 and L2 norms, and log-sum-exp."""

from __future__ import annotations

import math

from graphc.frontend.library.functions import Axes, reduce_max, where
from graphc.frontend.library.registry import function
from graphc.ir import Value
from graphc.ops.elementwise import Exp, Log, Sqrt
from graphc.ops.gradient_marks import StopGradient
from graphc.support.errors import require


def _wide(x: Value, name: str) -> Value:
    require(x.dtype.is_float, f"{name} takes floats, not {x.type}")
    return x.astype(x.dtype.accumulator)


@function()
def norm(x: Value, axes: Axes = None, keepdims: bool = False, p: int = 2) -> Value:
    """Compute the L1 or the L2 norm over these axes."""
    require(p in (1, 2), f"the p of a norm is 1 or 2, not {p}")
    wide = _wide(x, "norm")
    return (abs(wide).sum(axes, keepdims) if p == 1 else Sqrt()((wide * wide).sum(axes, keepdims))).astype(x.dtype)


@function()
def log_sum_exp(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    wide = _wide(x, "log_sum_exp")
    largest = StopGradient()(reduce_max(wide, axes, True))
    shift = where(abs(largest) < math.inf, largest, 0)
    total = Log()(Exp()(wide - shift).sum(axes, keepdims))
    return (total + shift.reshape(total.shape)).astype(x.dtype)
