"""Operands on which mathematical functions go wrong most easily, and a comparison with NumPy in a wider type."""

import numpy as np


def special_values(dtype):
    ends = np.finfo(dtype)
    sizes = [0, ends.smallest_subnormal, ends.tiny, 0.5, 1 - ends.epsneg, 1, 1 + ends.eps, 1.5, 2, 3, 10, 1 / ends.eps]
    sizes = np.array([*sizes, 1 / ends.eps + 1, 1 / ends.eps - 0.5, ends.max, np.inf, np.nan], dtype)
    return np.concatenate([sizes, -sizes])


def any_floats(dtype, count):
    """Floats of every sign and size."""
    x = np.random.default_rng(count).integers(0, 256, count * np.dtype(dtype).itemsize, np.uint8).view(dtype)
    return x[np.isfinite(x)]


def hard_angles(dtype):
    """With those that lie nearest to a multiple of a right angle, among all float32 and among all float64."""
    multiples = np.concatenate([np.arange(-3000, 3000), np.geomspace(1e3, 1e9, 9000).round()]) * (np.pi / 2)
    nearest = np.ldexp(16367173.0, 72) if dtype == np.float32 else np.ldexp(6381956970095103.0, 797)
    usual = np.concatenate([multiples, np.linspace(-40, 40, 9001), np.linspace(-750, 750, 9001), [nearest]])
    return np.concatenate([special_values(dtype), any_floats(dtype, 20_000), usual.astype(dtype)])


def hard_powers(dtype):
    """All pairs of special values, and bases with exponents that take the result through its whole range."""
    rng, ends, special = np.random.default_rng(0), np.finfo(dtype), special_values(dtype)
    bases = np.concatenate([abs(any_floats(dtype, 9000)), rng.uniform(0.6, 1.5, 9000), 1 + rng.normal(0, 1e-4, 900)])
    bases = bases.astype(dtype)[(bases.astype(dtype) != 1) & (bases != 0)]
    exponents = rng.uniform(ends.minexp - 60, ends.maxexp + 9, len(bases)) / np.log2(bases)
    whole = np.arange(-20, 21)
    pairs = [np.meshgrid(special, special), np.meshgrid(whole, whole), (bases, exponents), (-bases, exponents.round())]
    return [np.concatenate([x.ravel() for x in side]).astype(dtype) for side in zip(*pairs, strict=True)]


def assert_within_steps(actual, function, operands, steps):
    """Zeros and infinities must also have the right signs."""
    with np.errstate(all="ignore"):
        exact = function(*(x.astype(np.longdouble) for x in operands))
        rounded = exact.astype(actual.dtype)
        is_near = (actual == rounded) | (abs(actual - exact) <= steps * np.spacing(abs(rounded)).astype(np.longdouble))
    is_right = np.where(np.isnan(exact), np.isnan(actual), is_near & (np.signbit(actual) == np.signbit(exact)))
    assert is_right.all(), (function, *(x[~is_right][:5] for x in (*operands, actual, rounded)))
