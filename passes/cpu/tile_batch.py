"""Works through the batch in tiles that fit the cache, so that a chain of kernels reads memory once."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from typing import NamedTuple

from graphc.ir import Graph, Node, Op, Split, ceil_div
from graphc.ir.graph import make_node
from graphc.ops.elementwise import Add
from graphc.ops.shapes import Concat, Slice
from graphc.passes.cpu.disjoint_sets import DisjointSets
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog
from graphc.targets.cpu.blocked import Activated, BlockedPool
from graphc.targets.cpu.unfolding import Tiled

TILE_BYTES = 4 << 20  # the most that one tile of an image takes; a few of them and their transforms fit a level 3 cache
MOST_TILES = 32  # more would cost compile time, and memory for each kernel
MANY_PARTS = 4000  # for the same reason, a graph that would have more gets tiles of twice the size


class BatchSplit(NamedTuple):
    split: Split
    batch: int


@register_pass(optional=True)
def tile_batch(graph: Graph, log: PassLog, tile_bytes: int = TILE_BYTES) -> Graph:
    """Any choice of cuts is correct, since a value is joined or sliced wherever its user wants other parts."""
    graph = graph.pruned()
    if graph.dim_names:
        return graph
    cuts = _choose_cuts(graph, tile_bytes)
    sizes = _tile_sizes(cuts, tile_bytes)
    if sum(cuts[node].batch // size for node, size in sizes.items()) > MANY_PARTS:
        sizes = _tile_sizes(cuts, 2 * tile_bytes)
    sizes = {node: size for node, size in sizes.items() if size < cuts[node].batch}
    if not sizes:
        return graph
    tiler = _Tiler()
    for node in graph.nodes:
        if node in sizes:
            log.applied[f"tiles of {sizes[node]}"] += 1
            tiler.add_tiles(node, cuts[node], sizes[node])
        else:
            tiler.add_whole(node)
    roots = {node: tiler.whole(node) for node in graph.roots}
    return dataclasses.replace(graph.mapped(sorted(tiler.times, key=tiler.times.__getitem__), roots), arranged=True)


def _is_image(node: Node) -> bool:
    return node.type.layout == "blocked"


def _choose_cuts(graph: Graph, tile_bytes: int) -> dict[Node, BatchSplit]:
    """Spread the batch axis from the kernels that work on images, to their users and their operands."""
    users = graph.users()
    cuts: dict[Node, BatchSplit] = {}
    work: list[Node] = []

    def offer(node: Node, batch: int, port: int, axis: int) -> None:
        """BatchSplit the node, if it can be, with this axis of an operand, or of the result for port -1."""
        ports = (*node.inputs, node)
        if (
            node in cuts
            or not node.inputs
            or node.op.has_effects
            or max(x.type.nbytes for x in ports) * 8 <= tile_bytes
        ):
            return
        for split in node.op.splits(node.type, *node.input_types):
            axes = (*split.operands, split.result)
            if axes[port] == axis and all(
                a is None or x.type.shape[a] % batch == 0 for x, a in zip(ports, axes, strict=True)
            ):
                cuts[node] = BatchSplit(split, batch)
                work.append(node)
                return

    for node in graph.nodes:
        if isinstance(node.op, Activated | BlockedPool | Tiled):
            offer(node, int(node.inputs[0].type.shape[0]), 0, 0)
    for node in work:
        split, batch = cuts[node]
        for x, axis in zip(node.inputs, split.operands, strict=True):
            if axis is not None:
                offer(x, batch, -1, axis)
        for user in users[node] if split.result is not None else ():
            offer(user, batch, user.inputs.index(node), split.result or 0)
    return {node: cuts[node] for node in graph.nodes if node in cuts}


def _tile_sizes(cuts: dict[Node, BatchSplit], tile_bytes: int) -> dict[Node, int]:
    """Images of one resolution get one tile size, a power of two, since changing it takes a copy."""
    groups: DisjointSets[Node] = DisjointSets()  # nodes that pass anything but images must agree
    images: dict[Node, list[Node]] = {}
    widest: defaultdict[object, int] = defaultdict(int)  # the most bytes of one sample, by resolution
    least: dict[Node, int] = {}
    for node, (split, batch) in cuts.items():
        ports = list(zip((*node.inputs, node), (*split.operands, split.result), strict=True))
        images[node] = [x for x, axis in ports if axis == 0 and _is_image(x)]
        for x in images[node]:
            widest[x.type.shape[2:4]] = max(widest[x.type.shape[2:4]], x.type.nbytes // batch)
        for x, axis in ports[:-1]:
            if axis is not None and x in cuts and not _is_image(x):
                groups.join(x, node)
        # Each tile reads the whole filter, or adds to the whole gradient: it should bring enough work for that.
        shared = max((x.type.nbytes for x, axis in ports if axis is None), default=0)
        sample = max(x.type.nbytes for x, axis in ports if axis is not None) // batch
        least[node] = shared // max(2 * sample, 1)
    most: dict[Node, int] = {}
    floors: defaultdict[Node, int] = defaultdict(lambda: 1)
    for node, cut in cuts.items():
        group = groups.find(node)
        fitting = [tile_bytes // max(widest[x.type.shape[2:4]], 1) for x in images[node]]
        most[group] = min([most.get(group, 2 * cut.batch), *fitting])
        floors[group] = max(floors[group], least[node], 2 * ceil_div(cut.batch, MOST_TILES) - 1)
    return {node: _floor_power_of_two(max(most[groups.find(node)], floors[groups.find(node)])) for node in cuts}


def _floor_power_of_two(count: int) -> int:
    return 1 << (count.bit_length() - 1)


class _Tiles(NamedTuple):
    axis: int
    batch: int
    size: int
    nodes: list[Node]


class _Tiler:
    """Emits the new nodes, each with a time: a phase, and the sample up to which that phase has come.

    Sorted by time, one tile goes through a whole phase before the next starts. A phase ends where a tile needs
    something made from later ones, such as the batch's statistics.
    """

    def __init__(self) -> None:
        self.wholes: dict[Node, Node] = {}
        self.tiles: dict[Node, _Tiles] = {}
        self.parts: dict[tuple[Node, int, int, int, int], Node] = {}
        self.times: dict[Node, tuple[int, int]] = {}
        self.phase = 0

    def emit(self, op: Op, inputs: list[Node], old: Node, start: int = -1) -> Node:
        node = make_node(op, inputs, old.origin)
        self.times[node] = max([(self.phase, start), *(self.times[x] for x in inputs)])
        return node

    def _joined(self, nodes: list[Node], axis: int, old: Node) -> Node:
        return nodes[0] if len(nodes) == 1 else self.emit(Concat(axis), nodes, old)

    def whole(self, old: Node) -> Node:
        if old not in self.wholes:
            self.wholes[old] = self._joined(self.tiles[old].nodes, self.tiles[old].axis, old)
        return self.wholes[old]

    def part(self, old: Node, axis: int, batch: int, start: int, stop: int) -> Node:
        """The samples from `start` to `stop` of a value."""
        key = (old, axis, batch, start, stop)
        if key not in self.parts:
            tiles, first = self.tiles.get(old), 0
            if tiles and (tiles.axis, tiles.batch) == (axis, batch):
                source = self._joined(tiles.nodes[start // tiles.size : ceil_div(stop, tiles.size)], axis, old)
                first = start - start % tiles.size
            else:
                source = self.whole(old)
            rows = int(old.type.shape[axis]) // batch
            if source.type.shape[axis] != (stop - start) * rows:
                source = self.emit(Slice(axis, (start - first) * rows, (stop - start) * rows), [source], old, start)
            self.parts[key] = source
        return self.parts[key]

    def _waits_for_later_tiles(self, old: Node, axis: int | None, batch: int) -> bool:
        tiles = self.tiles.get(old)
        first = tiles.nodes[0] if tiles and (tiles.axis, tiles.batch) == (axis, batch) else self.whole(old)
        return self.times[first] >= (self.phase, batch // 2)

    def add_whole(self, old: Node) -> None:
        match old:
            case Node(Slice(0, int(start), int(count), 1), (x,)) if (
                count and x in self.tiles and self.tiles[x][:2] == (0, x.type.shape[0])
            ):
                self.wholes[old] = self.part(x, 0, self.tiles[x].batch, start, start + count)
            case _:
                self.wholes[old] = self.emit(old.op, [self.whole(x) for x in old.inputs], old)

    def add_tiles(self, old: Node, cut: BatchSplit, size: int) -> None:
        split, batch = cut
        operands = list(zip(old.inputs, split.operands, strict=True))
        if any(self._waits_for_later_tiles(x, axis, batch) for x, axis in operands):
            self.phase += 1
        nodes: list[Node] = []
        for start in range(0, batch, size):
            stop = min(start + size, batch)
            inputs = [self.whole(x) if axis is None else self.part(x, axis, batch, start, stop) for x, axis in operands]
            if split.result is None:
                part = self.emit(old.op, inputs, old, start)
                nodes = [self.emit(Add(), [part, *nodes], old) if nodes else part]
            else:
                rows = int(old.type.shape[split.result]) // batch * (stop - start)
                nodes.append(self.emit(old.op.part(old.type.with_dim(split.result, rows)), inputs, old, start))
        if split.result is None:
            self.wholes[old] = nodes[0]
        else:
            self.tiles[old] = _Tiles(split.result, batch, size, nodes)
