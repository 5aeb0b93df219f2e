"""Runs the layers with the largest images on a piece of the batch at a time, for a budget that nothing else meets."""

from __future__ import annotations

import itertools
from functools import lru_cache
from typing import NamedTuple

from graphc.ir import Emitter, Graph, Node, Value, ceil_div
from graphc.ir.body import Body
from graphc.ir.graph import maker_of
from graphc.ops.fused import Fused
from graphc.ops.shapes import Concat, Slice
from graphc.passes.memory.pieces import KernelInPieces, Pieces, cut_operands, kernel_in_pieces
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog
from graphc.targets.cpu.stacked_products import StackedProduct
from graphc.targets.fusion.channels_last import Anchor, WeightGradLast
from graphc.targets.fusion.roles import anchor_of

SMALLEST_PIECE = 3 << 19  # bytes, of the largest image


class Fineness(NamedTuple):
    """These limits say into how many pieces a batch may be cut, and which layers are cut."""

    most_pieces: int
    smallest_share: float  # of the largest image; layers with smaller ones stay whole


# Each piece of a sum over the batch needs a kernel that adds it to the others.
WITH_SUMS, WITHOUT_SUMS = Fineness(8, 1 / 4), Fineness(32, 1 / 16)


@register_pass(optional=True)
def split_batch(graph: Graph, log: PassLog) -> Graph:
    """Run the layers with the largest images on one piece of the batch at a time, which lowers the peak memory.

    The pieces run in phases, which end where a piece needs all others, as at a batch norm's statistics. The result has
    its nodes in the order in which they should run. If nothing is cut, as when sizes are open, the result is `graph`
    itself.
    """
    pieces, chosen = _choose(graph, WITH_SUMS)
    if not any(_sums_over_the_batch(node, pieces) for node in chosen):
        pieces, chosen = _choose(graph, WITHOUT_SUMS)
        chosen = {node: cut for node, cut in chosen.items() if not _sums_over_the_batch(node, pieces)}
    if not chosen:
        return graph
    log.applied[f"{pieces.count} pieces"] += len(chosen)
    splitter = _Splitter(graph, pieces)
    for node in graph.nodes:
        if node in chosen:
            splitter.add_in_pieces(node, chosen[node])
        elif maker_of(node)[0] not in chosen:
            splitter.add_whole(node)
    return splitter.finish()


def _sums_over_the_batch(node: Node, pieces: Pieces) -> bool:
    kernel = kernel_in_pieces(node.op.body, pieces) if isinstance(node.op, Fused) else None
    return bool(kernel and kernel.sums)


def _images(node: Node) -> list[Node]:
    """Return the images that a convolution, a pooling or a resizing inside this `fused` node reads and writes."""
    return _images_in(node.op.body) if isinstance(node.op, Fused) else []


@lru_cache(4096)  # equal layers share a body
def _images_in(body: Body) -> list[Node]:
    anchor = anchor_of(body.graph)
    if (
        not anchor
        or not isinstance(anchor.op, Anchor)
        or not anchor.op.computed
        or isinstance(anchor.op, StackedProduct)
    ):
        return []
    operands = [anchor.inputs[index] for index in anchor.op.computed]
    return operands if isinstance(anchor.op, WeightGradLast) else [*operands, anchor]


def _choose(graph: Graph, fineness: Fineness) -> tuple[Pieces, dict[Node, list[bool]]]:
    """Return the pieces, and the nodes to run in pieces, each with a flag for each operand that says if it is cut.

    The nodes are the kernels on large images, and the large nodes around them. There are none if sizes are open, if the
    graph has no such kernel, or if the batch makes only one piece.
    """
    waiting = [] if graph.dim_names else [node for node in graph.nodes if _images(node)]
    if not waiting:
        return Pieces(1, 1), {}
    largest = max((x.type for node in waiting for x in _images(node)), key=lambda type: type.nbytes)
    batch = int(largest.shape[0])
    # A smaller batch never gets longer pieces, or the last batch of an epoch could exceed the budget.
    fewest = ceil_div(SMALLEST_PIECE * batch, largest.nbytes)
    pieces = Pieces(batch, max(fewest, ceil_div(batch, fineness.most_pieces)))
    if pieces.count < 2:
        return pieces, {}
    users, chosen, seen = graph.users(), {}, set(waiting)
    for node in waiting:
        cut = cut_operands(node, pieces) or []
        operands = list(itertools.compress(node.inputs, cut))
        results = [x for x in graph.results_of(node).values() if pieces.divide(x.type)]
        size = max((x.type.nbytes for x in (*operands, *results)), default=0)
        if any(cut) and size >= fineness.smallest_share * largest.nbytes:
            chosen[node] = cut
            around = [*(maker_of(x)[0] for x in operands), *(user for x in results for user in users[x])]
            waiting += [x for x in dict.fromkeys(around) if x not in seen]
            seen.update(around)
    return pieces, chosen


class _Splitter:
    """The splitter emits the nodes in phases. In each, one piece goes through all layers before the next starts.

    A phase ends where a piece needs something that was made from all pieces, such as the batch's statistics.
    """

    def __init__(self, graph: Graph, pieces: Pieces) -> None:
        self.graph, self.pieces, self.emitter = graph, pieces, Emitter()
        self.wholes: dict[Node, Value] = {}
        self.parts: dict[Node, list[Value]] = {}
        self.before: list[Node] = []  # all that runs ahead of this phase's pieces
        self.during: list[list[Node]] = [[] for _ in pieces.ranges]
        self.after: list[Node] = []
        self.made_during: set[Node] = set()  # of the old nodes
        self.made_after: set[Node] = set()

    def _end_phase(self) -> None:
        for nodes in (*self.during, self.after):
            self.before += nodes
            nodes.clear()
        self.made_during.clear()
        self.made_after.clear()

    def _emit_into(self, nodes: list[Node], old: Node) -> None:
        self.emitter.nodes, self.emitter.origin = nodes, old.origin

    def _whole(self, old: Node) -> Value:
        """Return an old node's value for the whole batch, joining its pieces if need be."""
        if old not in self.wholes:
            self._emit_into(self.after if old in self.made_during else self.before, old)
            self.wholes[old] = Concat(0)(*self.parts[old])
        return self.wholes[old]

    def _parts(self, old: Node) -> list[Value]:
        """Return an old node's value for each piece, slicing the whole if need be."""
        if old not in self.parts:
            rows, self.parts[old] = int(old.type.shape[0]) // self.pieces.batch, []
            for nodes, samples in zip(self.during, self.pieces.ranges, strict=True):
                self._emit_into(nodes, old)
                self.parts[old].append(Slice(0, samples.start * rows, len(samples) * rows)(self.wholes[old]))
        return self.parts[old]

    def add_whole(self, old: Node) -> None:
        """Emit a node for the whole batch: before this phase's pieces, or after them if it depends on them."""
        new = old.with_inputs([self._whole(x).node for x in old.inputs])
        self.wholes[old] = Value(self.emitter, new)
        if any(x in self.made_during or x in self.made_after for x in old.inputs):
            self.made_after.add(old)
        (self.after if old in self.made_after else self.before).append(new)

    def add_in_pieces(self, old: Node, cut: list[bool]) -> None:
        """Emit a node once for each piece. `cut` says of which operands a piece takes only its own samples."""
        operands = list(zip(old.inputs, cut, strict=True))
        if any(x in self.made_after or (x in self.made_during and not is_cut) for x, is_cut in operands):
            self._end_phase()
        columns = [self._parts(x) if is_cut else [self._whole(x)] * self.pieces.count for x, is_cut in operands]
        if isinstance(old.op, Fused) and (kernel := kernel_in_pieces(old.op.body, self.pieces)):
            self._add_kernel(old, kernel, list(zip(*columns, strict=True)))
            return
        self.made_during.add(old)
        self.parts[old] = []
        for nodes, samples, values in zip(self.during, self.pieces.ranges, zip(*columns, strict=True), strict=True):
            self._emit_into(nodes, old)
            self.parts[old].append(old.op.part(self.pieces.type_for(old.type, len(samples)))(*values))

    def _add_kernel(self, old: Node, kernel: KernelInPieces, operands: list[tuple[Value, ...]]) -> None:
        """Emit a generated kernel for each piece's operands, and after the pieces what follows from its sums."""
        made: list[dict[Node, Value]] = []
        totals: dict[Node, Value] = {}  # of all pieces but the last
        for nodes, samples, values in zip(self.during, self.pieces.ranges, operands, strict=True):
            self._emit_into(nodes, old)
            made.append(kernel.piece(len(samples), values))
            if len(made) < self.pieces.count:
                totals = {x: totals[x] + made[-1][x] if totals else made[-1][x] for x in kernel.sums}
        self._emit_into(self.after, old)
        finished = kernel.finish(totals, made[-1], dict(zip(kernel.graph.inputs, operands[-1], strict=True)))
        for index, result in self.graph.results_of(old).items():
            inner = kernel.graph.roots[index]
            if inner in finished:
                self.wholes[result] = finished[inner]
                self.made_after.add(result)
            else:
                self.parts[result] = [each[inner] for each in made]
                self.made_during.add(result)

    def finish(self) -> Graph:
        roots = {node: self._whole(node).node for node in self.graph.roots}
        self._end_phase()
        return self.graph.mapped(self.before, roots).pruned()
