"""Computes a variable's first value from an initializer, a number or an array."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphc.ir import Array, Lazy, TensorType, static
from graphc.ir.lazy import row_spans
from graphc.ir.types import Ints, convert
from graphc.support.errors import GraphcError, require

Draw = Callable[[np.random.Generator, Ints, Ints], Array]  # given the tensor's shape, and that of the piece to draw


@dataclass(frozen=True, repr=False)
class Initializer:
    """An initializer draws a variable's first value at random, for a shape of at least `min_rank` axes."""

    sample: Callable[[np.random.Generator, Ints], Array]
    min_rank: int = 0

    def __repr__(self) -> str:
        return "an initializer"


@dataclass(frozen=True, repr=False)
class _Independent(Initializer):
    """This initializer draws each element on its own, so a tensor drawn a few rows at a time equals one drawn whole."""

    draw: Draw = field(kw_only=True)


def independent(draw: Draw, min_rank: int = 0) -> Initializer:
    """Return an initializer that draws each element on its own.

    `draw` takes a generator, the whole tensor's shape and the shape of the rows to draw, and returns those rows. A
    variable of fewer than `min_rank` axes is an error.
    """
    return _Independent(lambda rng, shape: draw(rng, shape, shape), min_rank, draw=draw)


Init = Initializer | bool | int | float | np.ndarray[Any, Any] | Sequence[Any]


def first_value(init: Init, key: str, type: TensorType, seed: int) -> Lazy:
    """Return a variable's first value. A random one depends on the seed and the key alone, not on other layers.

    A number fills the whole tensor, and an array must have the shape of `type`.
    """
    shape = static(type.shape, f"the shape of '{key}'")
    if isinstance(init, Initializer):
        require(type.dtype.is_float, f"a random initializer needs floats, but '{key}' is {type}")
        require(type.rank >= init.min_rank, f"this initializer needs a matrix or a filter, but '{key}' is {type}")
        entropy = [seed, int.from_bytes(hashlib.sha256(key.encode()).digest()[:16], "little")]
        return _drawn(init, type, entropy)
    try:
        array = np.array(init)
        whole = array.dtype.kind == "f" and not array.ndim and float(array).is_integer() and not type.dtype.is_float
        array = convert(np.array(int(array)) if whole else array, type.dtype)
    except (ValueError, GraphcError) as error:
        raise GraphcError(f"cannot initialize '{key}': {error}") from None
    require(array.shape in ((), shape), f"cannot initialize '{key}', which is {type}, from shape {list(array.shape)}")
    if array.shape == shape:
        return Lazy(type, lambda: array)
    return Lazy.by_rows(type, lambda start, stop: np.full((stop - start, *shape[1:]), array))


def _drawn(init: Initializer, type: TensorType, entropy: list[int]) -> Lazy:
    """Return the tensor that an initializer draws from a generator seeded with `entropy`."""
    shape = static(type.shape)

    def load() -> Array:
        return np.asarray(init.sample(np.random.default_rng(entropy), shape), type.dtype.numpy)

    def stream(rows: int) -> Iterator[Array]:
        assert isinstance(init, _Independent)
        rng = np.random.default_rng(entropy)
        for start, stop in row_spans(type, rows):
            yield np.asarray(init.draw(rng, shape, (stop - start, *shape[1:])), type.dtype.numpy)

    # A user's own function may give other numbers in each call, so it is called once.
    return Lazy(type, load, stream) if isinstance(init, _Independent) else Lazy.of(load().copy())
