"""Chooses how the CPU computes each convolution and each of its gradients, and packs the filters for that."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator

import numpy as np

from graphc.ir import Array, Graph, Lazy, Node, TensorType, Value, Weight, ancestors, ceil_div, f32, static
from graphc.ir.lazy import piece_rows, recipe
from graphc.ir.target import Target
from graphc.ir.types import Ints
from graphc.passes.cpu.costs import Problem, direct_cost, winograd_cost
from graphc.passes.lower.bfloat16 import as_stored, holds_bfloat16, speedup_in_bfloat16
from graphc.passes.optimize.fold_constants import key_of, value_of
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite
from graphc.targets.cpu.axes import axes_of
from graphc.targets.cpu.filters import PANEL, PackFilter
from graphc.targets.cpu.template import usual
from graphc.targets.cpu.winograd import tile_sizes
from graphc.targets.fusion.channels_last import ConvLast, WeightGradLast

MOST_STORED_BYTES = 13 << 20  # of a constant filter in Winograd's form, which is several times as large as the filter
PACKED_AND_READ = 3  # passes over a filter that is packed on each run


@register_pass(optional=True)
def select_algorithms(graph: Graph, log: PassLog, target: Target) -> Graph:
    """Give Winograd's form, with its best tile, to each convolution and gradient for which it is estimated cheaper."""

    def rule(r: Rewriter, node: Node) -> Value | None:
        op = node.op
        if not isinstance(op, ConvLast | WeightGradLast) or op.groups > 1 or op.tap_count == 1:
            return None
        problem = _problem(op, node)
        costs: dict[Ints, float] = {(): direct_cost(problem, speedup_in_bfloat16(node, target))}
        for tile in itertools.product(*map(tile_sizes, problem.axes)):
            if isinstance(op, WeightGradLast):
                costs[tile] = winograd_cost(problem, tile)
            else:
                is_stored = _is_stored(_packing(op, node, tile), node.inputs[1].type)
                costs[tile] = winograd_cost(
                    problem if is_stored else problem._replace(filter_passes=PACKED_AND_READ), tile
                )
        tile = min(costs, key=costs.__getitem__)
        if not tile:
            return None
        log.applied[f"{op.name}, Winograd {tile[0]}x{tile[1]}"] += 1
        if isinstance(op, WeightGradLast):
            return dataclasses.replace(op, tile=tile)(*r.values(node))
        return _packed(r, op, node, tile, target)

    return rewrite(graph, rule)


@register_pass()
def pack_filters(graph: Graph, log: PassLog, target: Target) -> Graph:
    """Give the direct form, with a packed filter, to each convolution that `select-algorithms` has left.

    A convolution or a filter's gradient multiplies in bfloat16 if its operands hold such numbers and the CPU is faster
    at that.
    """

    def rule(r: Rewriter, node: Node) -> Value | None:
        if isinstance(node.op, WeightGradLast) and not node.op.tile and speedup_in_bfloat16(node, target) > 1:
            return dataclasses.replace(node.op, in_bfloat16=True)(*r.values(node))
        if not isinstance(node.op, ConvLast):
            return None
        log.applied["filter"] += 1
        return _packed(r, node.op, node, (), target)

    return rewrite(graph, rule)


def _problem(op: ConvLast | WeightGradLast, node: Node) -> Problem:
    """Return the sizes of a convolution or of a filter's gradient, for the cost model."""
    first, second, result = ([usual(dim) for dim in x.type.shape] for x in (*node.inputs, node))
    if isinstance(op, WeightGradLast):
        return Problem(axes_of(op), first[0], tuple(second[1:3]), first[3], second[3], filter_passes=2)
    is_constant = all(x.is_constant for x in ancestors([node.inputs[1]], _widened) if not _widened(x))
    passes = 1 if is_constant else PACKED_AND_READ
    if op.is_transposed:
        positions = tuple(map(ceil_div, result[1:3], op.strides))
        return Problem(axes_of(op), first[0], positions, result[3], first[3], True, passes)
    return Problem(axes_of(op), first[0], tuple(result[1:3]), first[3], result[3], False, passes)


def _widened(node: Node) -> tuple[Node, ...]:
    return node.inputs if holds_bfloat16(node) else ()


def _packing(op: ConvLast, node: Node, tile: Ints) -> PackFilter:
    return PackFilter(**vars(op), filters=int(node.type.shape[3]), tile=tile)


def _is_stored(pack: PackFilter, w: TensorType) -> bool:
    """Say whether a constant filter is small enough to store in this form. If not, each run packs it in the arena."""
    points = math.prod(scheme.points for scheme in pack.schemes()) if pack.tile else 0
    return w.nbytes // pack.tap_count * points <= MOST_STORED_BYTES


def _packed(r: Rewriter, op: ConvLast, node: Node, tile: Ints, target: Target) -> Value:
    """Return the convolution on a packed filter: in Winograd's form with this tile, or direct if the tile is empty.

    A filter of bfloat16 is packed in pairs if the CPU multiplies pairs, or if that halves a stored filter.
    """
    (x, given), in_bfloat16 = r.values(node), speedup_in_bfloat16(node, target) > 1
    w, is_rounded = as_stored(given), holds_bfloat16(given.node)
    is_constant = w.node in r.constants and (is_rounded or isinstance(w.node.op, Weight))
    may_pair = is_rounded and not tile and int(x.shape[3]) // op.groups % 2 == 0
    pack = dataclasses.replace(_packing(op, node, tile), has_pairs=may_pair and (in_bfloat16 or is_constant))
    packed = dataclasses.replace(pack, rounds=is_rounded and w.dtype is f32 and not pack.has_pairs)(w.astype(f32))
    if is_constant and op.groups == 1 and not op.is_transposed and _is_stored(pack, given.type):
        # `fold-constants` would hold all of it in float64, and finds Winograd's form too large to store.
        form = "x".join(map(str, tile + op.strides if tile else ())) or "direct"
        source = w.node if isinstance(w.node.op, Weight) and not (is_rounded and w.dtype is f32) else given.node
        key = source.op.key if isinstance(source.op, Weight) else key_of(source)
        packed = r.weight(f"{key}@{form}", _packed_filter(pack, value_of(source, r.weights), packed.type))
    elif is_constant and is_rounded and not tile:  # `fold-constants` widens no weight
        packed = r.weight(key_of(packed.node), value_of(packed.node, r.weights))
    return dataclasses.replace(pack.convolution, in_bfloat16=in_bfloat16 and pack.has_pairs)(x, packed)


@recipe
def _packed_filter(pack: PackFilter, w: Lazy, type: TensorType) -> Lazy:
    def stream(panels: int) -> Iterator[Array]:
        return map(pack.pack, w.pieces(panels * PANEL))

    def load() -> Array:
        return np.concatenate(list(stream(piece_rows(type)))).reshape(static(type.shape))

    return Lazy(type, load, stream)
