"""Defines the initializers, which give a variable its first value. A number or an array can serve as one too."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from graphc.frontend.first_values import Init, Initializer, independent
from graphc.frontend.library.registry import function
from graphc.ir.types import Ints
from graphc.support.errors import require

__all__ = [
    "Initializer", "constant", "kaiming_normal", "kaiming_uniform", "normal", "ones", "uniform", "xavier_normal",
    "xavier_uniform", "zeros",
]  # fmt: skip


def _fans(shape: Ints) -> tuple[int, int]:
    """Return the fan-in and the fan-out of a weight of shape `[outputs, inputs, *kernel]`."""
    taps = math.prod(shape[2:])
    return max(1, shape[1] * taps), max(1, shape[0] * taps)


def _uniform(deviation: Callable[[Ints], float]) -> Initializer:
    """Return an initializer that draws uniformly around 0, with the standard deviation `deviation(shape)`."""
    return independent(
        lambda rng, shape, piece: (2 * rng.random(piece, np.float32) - 1) * (math.sqrt(3) * deviation(shape)), 2
    )


def _normal(deviation: Callable[[Ints], float]) -> Initializer:
    """Return an initializer that draws normally around 0, with the standard deviation `deviation(shape)`."""
    return independent(lambda rng, shape, piece: rng.standard_normal(piece, np.float32) * deviation(shape), 2)


@function()
def zeros() -> Init:
    return 0


@function()
def ones() -> Init:
    return 1


@function()
def constant(value: Init) -> Init:
    return value


@function()
def uniform(low: float = 0.0, high: float = 1.0) -> Initializer:
    require(low <= high and math.isfinite(high - low), f"uniform needs finite bounds in order, not {low} and {high}")
    return independent(lambda rng, shape, piece: low + (high - low) * rng.random(piece, np.float32))


@function()
def normal(mean: float = 0.0, std: float = 1.0) -> Initializer:
    return independent(lambda rng, shape, piece: mean + std * rng.standard_normal(piece, np.float32))


@function()
def xavier_uniform(gain: float = 1.0) -> Initializer:
    return _uniform(lambda shape: gain * math.sqrt(2 / sum(_fans(shape))))


@function()
def xavier_normal(gain: float = 1.0) -> Initializer:
    return _normal(lambda shape: gain * math.sqrt(2 / sum(_fans(shape))))


@function()
def kaiming_uniform(a: float = 0.0, mode: Literal["fan_in", "fan_out"] = "fan_in") -> Initializer:
    return _uniform(lambda shape: math.sqrt(2 / (1 + a * a) / _fans(shape)[0 if mode == "fan_in" else 1]))


@function()
def kaiming_normal(a: float = 0.0, mode: Literal["fan_in", "fan_out"] = "fan_in") -> Initializer:
    return _normal(lambda shape: math.sqrt(2 / (1 + a * a) / _fans(shape)[0 if mode == "fan_in" else 1]))
