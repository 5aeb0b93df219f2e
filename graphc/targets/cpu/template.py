"""Fills in the C templates, and holds the helpers with which their blocks are sized."""

from __future__ import annotations

from typing import NamedTuple

from graphc.ir import Dim, Shape, Sym, ceil_div, product
from graphc.ir.dims import bind_dim, dim_names, round_up
from graphc.targets.cpu.expressions import Arguments
from graphc.targets.cpu.filters import PANEL
from graphc.targets.fusion.rendering import read_template

STRIP = 64  # columns of a product at a time
CACHED_FLOATS = 1 << 20  # what the level 2 caches and the nearest part of level 3 hold
USUAL_SIZE = 32  # what an open size is taken to be, where blocks and algorithms are chosen


class Filled(NamedTuple):
    """Holds the source of a template that is filled in, and the scratch that it needs, in floats."""

    source: str
    own_floats: Dim = 0  # for each thread
    shared_floats: Dim = 0


def template_text(name: str) -> str:
    return read_template(__package__, name)


def fill_in(name: str, arguments: Arguments, **values: Dim | str) -> str:
    """Return the named template with these values filled in, and record it as the kernel's template."""
    arguments.template = name.removesuffix(".c")
    return arguments.fill_in(template_text(name), **values)


def usual(dim: Dim) -> int:
    """Return the dimension as a number of at least 1, with `USUAL_SIZE` for each open size."""
    return max(1, int(bind_dim(dim, dict.fromkeys(dim_names([dim]), USUAL_SIZE))))


def is_beyond_the_cache(*shapes: Shape) -> bool:
    """Say whether tensors of these shapes together outgrow the cache. Only then does prefetching them pay."""
    return sum(usual(product(shape)) for shape in shapes) > CACHED_FLOATS


def block_of(size: Dim, longest: int, unit: int = 1) -> int:
    """Return the block length that cuts `size` into the fewest nearly equal blocks of at most `longest`.

    The length is then rounded up to a multiple of `unit`. An open size gets `longest`, rounded likewise.
    """
    if isinstance(size, Sym):
        return round_up(longest, unit)
    return round_up(ceil_div(size, ceil_div(size, longest)), unit)


def padded_step(floats: int) -> int:
    """Round a row's floats up to an odd number of cache lines, so that rows this far apart use all sets of a cache."""
    return (ceil_div(floats, PANEL) | 1) * PANEL
