"""Decides how each op is split among the ranks: by batch, or as the model asks."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from graphc.ir import Assign, Constant, Graph, Input, Leaf, Node, Split, Variable
from graphc.ir.split_request import SplitRequest
from graphc.ops.activations import LogSoftmax, Softmax
from graphc.ops.convolution import Conv
from graphc.ops.indexing import GatherElements
from graphc.ops.matmul import Gemm
from graphc.ops.normalization import BatchNormTraining, ChannelCentre
from graphc.ops.reductions import ReduceMean
from graphc.ops.shapes import Iota
from graphc.passes.parallel.shardings import Cut, Sharding
from graphc.support.errors import GraphcError


class Strategy(NamedTuple):
    """A strategy lists the ways in which one op is split at once, each with the cut that deals out its parts.

    Ranks that no cut tells apart repeat the work.
    """

    loops: tuple[tuple[Split, Cut], ...] = ()

    def operand(self, index: int) -> Sharding:
        """Return the sharding in which the op needs the operand at this index."""
        return Sharding(
            tuple(sorted((axis, cut) for split, cut in self.loops if (axis := split.operands[index]) is not None))
        )

    @property
    def result(self) -> Sharding:
        cuts = tuple(sorted((split.result, cut) for split, cut in self.loops if split.result is not None))
        return Sharding(cuts, tuple(cut for split, cut in self.loops if split.result is None))

    @property
    def parts(self) -> int:
        return math.prod(cut.count for _, cut in self.loops)


Strategies = dict[Node, Strategy]


class Batch(NamedTuple):
    size: int
    inputs: Collection[str]  # those whose first axis it is


def splits_of(node: Node) -> list[Split]:
    """Return the ways to split a node: its op's own, and the splits that `partition` completes with more ops."""
    op, types, rank = node.op, node.input_types, node.type.rank
    if isinstance(op, Input | Variable | Iota | Assign):
        return [Split((axis,) * len(types), axis) for axis in range(rank)]
    splits = list(op.splits(node.type, *types))
    match op:
        case ReduceMean(axes):
            splits += [Split((axis,), None) for axis in axes]
        case BatchNormTraining():  # it is expanded before it is partitioned
            splits += [Split((axis, None, None), axis) for axis in range(rank) if axis != 1]
        case ChannelCentre():
            splits += [Split((axis,), 1 if axis == 1 else None) for axis in range(rank)]
        case Softmax(axis) | LogSoftmax(axis):
            splits.append(Split((axis,), axis))
        case GatherElements(axis):
            splits.append(Split((axis, None), None))
        case Gemm() | Conv() if len(types) == 3:  # the bias goes into one of the partial sums
            splits += [
                Split((*split.operands, None), None)
                for split in op.splits(node.type, *types[:2])
                if split.result is None
            ]
    return splits


def divides(node: Node, split: Split, units: int) -> bool:
    """Say whether every axis that the split cuts is a multiple of `units`, and not empty."""
    ports = zip((*node.inputs, node), (*split.operands, split.result), strict=True)
    return all(axis is None or (x.type.shape[axis] and int(x.type.shape[axis]) % units == 0) for x, axis in ports)


def batch_splits(graph: Graph, batch: Batch) -> dict[Node, Split | None]:
    """Return, for each node that depends on the batch, the split along the batch's axis, or None if it runs whole."""
    found: dict[Node, Split | None] = {}
    axes: dict[Node, int] = {}
    for node in graph.nodes:
        if isinstance(node.op, Input) and node.op.key in batch.inputs:
            found[node], axes[node] = Split((), 0), 0
        elif any(x in found for x in node.reads) and not isinstance(node.op, Assign):
            ports = [(index, axes[x]) for index, x in enumerate(node.inputs) if x in axes and x in node.reads]
            fitting = (s for s in splits_of(node) if ports and s.operands[ports[0][0]] == ports[0][1])
            found[node] = split = next((s for s in fitting if divides(node, s, batch.size)), None)
            if split and split.result is not None:
                axes[node] = split.result
            elif (
                ports and not split and node.type.shape[:1] == (batch.size,)
            ):  # it runs whole, and its users go on split
                axes[node] = 0
    return found


def arrange(counts: Mapping[Split, int], by_batch: Split | None, batch: int, ranks: int) -> Strategy:
    """Return the strategy that cuts each split into its count of parts.

    `by_batch` is the split along the batch, or None if there is none, and `batch` is the batch's size. The batch is the
    outermost axis of the mesh of ranks, so that neighbouring ops mostly agree.
    """
    loops, stride = [], 1
    for split, count in counts.items():
        if count > 1 and split == by_batch:
            loops.append((split, Cut(ranks // count, count, batch if batch % count else count)))
        elif count > 1:
            loops.append((split, Cut(stride, count, count)))
            stride *= count
    return Strategy(tuple(loops))


def producing(node: Node, sharding: Sharding) -> Strategy | None:
    """Return the node's strategy whose result has this sharding, or None if the op cannot be split so."""
    loops = []
    for axis, cut in sharding.cuts:
        split = next((s for s in splits_of(node) if s.result == axis and divides(node, s, cut.units)), None)
        if split is None:
            return None
        loops.append((split, cut))
    return Strategy(tuple(loops))


def _requested_counts(
    node: Node, request: SplitRequest, chosen: Strategies
) -> Iterable[tuple[int, tuple[int, ...], bool]]:
    """Yield each operand's index, its number of parts on each axis, and whether the request names that operand.

    An operand that is made inside the requesting call has the counts of its chosen strategy. An operand with no counts
    is left out.
    """
    for index, x in enumerate(node.inputs):
        if x not in node.reads or isinstance(x.op, Constant):
            continue
        if x.request is request and x.inputs and not isinstance(x.op, Assign):
            if x in chosen:
                yield index, chosen[x].result.counts(x.type.rank), False
        elif counts := request.counts_for(index, x.type):
            yield index, counts, True


def _as_requested(
    node: Node, chosen: Strategies, by_batch: Split | None, batch: int, ranks: int, strict: bool
) -> Strategy | None:
    """Return the strategy that follows the node's split request, or None if no operand has counts.

    `chosen` holds the strategies of earlier nodes, `by_batch` is the node's split along the batch, if any, and `batch`
    is the batch's size. A layer is several ops: each follows the named operands that it reads, and then the ops before
    it. A count that cannot be followed is passed over, or with `strict` is an error if the request names its operand.
    """
    assert node.request
    known = sorted(_requested_counts(node, node.request, chosen), key=lambda each: not each[2])
    counts: dict[Split, int] = {}
    for index, wanted, named in known:
        x = node.inputs[index]
        for axis, count in enumerate(wanted):
            split = next((s for s in splits_of(node) if s.operands[index] == axis), None)
            if split is None:
                problem = f"{node.op.name} cannot be split on axis {axis} of {x.type}" if count > 1 else ""
            elif not divides(node, split, count) and (strict or split != by_batch or count > batch):
                problem = f"{count} parts do not divide axis {axis} of {x.type}"
            elif counts.get(split, count) != count:
                problem = f"axis {axis} of {x.type} has {count} parts, and the axis that it meets has {counts[split]}"
            elif split not in counts and ranks % (parts := math.prod(counts.values()) * count):
                problem = f"the strategy makes {parts} parts, which do not divide {ranks} ranks"
            else:
                problem, counts[split] = "", count
            if problem and named and strict:
                raise GraphcError(problem, node.origin.location)
    order = splits_of(node)
    return (
        arrange(dict(sorted(counts.items(), key=lambda item: order.index(item[0]))), by_batch, batch, ranks)
        if known
        else None
    )


def propagate(
    graph: Graph, batch: Batch, ranks: int, requests: bool, fixed: Mapping[str, Sharding], strict: bool = False
) -> Strategies:
    """Return a strategy for each node: a split by batch, or with `requests` the split that the model asks for.

    `fixed` holds by key the shardings that existing variables must keep. With `strict`, a request that cannot be
    followed is an error.
    """
    by_batch, chosen = batch_splits(graph, batch), Strategies()
    count = max(n for n in range(1, ranks + 1) if ranks % n == 0 and n <= max(batch.size, 1))
    for node in graph.nodes:
        if isinstance(node.op, Leaf | Assign):
            continue
        split = by_batch.get(node)
        if requests and node.request and (given := _as_requested(node, chosen, split, batch.size, ranks, strict)):
            chosen[node] = given
        elif node in by_batch:
            chosen[node] = arrange({split: count} if split else {}, split, batch.size, ranks)
    _, shardings = _completed(graph, chosen, fixed)
    return _completed(graph, chosen, shardings)[0]


def _completed(
    graph: Graph, given: Strategies, fixed: Mapping[str, Sharding]
) -> tuple[Strategies, dict[str, Sharding]]:
    """Return the strategies of all nodes, filling in what `given` lacks, and the shardings of the variables by key.

    A node without a strategy, such as a mask, is made in the sharding that its first user wants. A variable that is not
    `fixed` takes the sharding of its first user that splits it.
    """
    chosen, wanted, shardings = dict(given), dict[Node, Sharding](), dict[str, Sharding]()
    for node in reversed(graph.nodes):
        want = fixed.get(graph.versions[node], Sharding()) if node in graph.versions else wanted.get(node, Sharding())
        chosen.setdefault(node, producing(node, want) or Strategy())
        for index, x in read_operands(node):
            wanted[x] = chosen[node].operand(index)
            if x in graph.versions and wanted[x].cuts:
                shardings[graph.versions[x]] = wanted[x]
    return chosen, shardings | dict(fixed)


def read_operands(node: Node) -> list[tuple[int, Node]]:
    """Return the index and the node of each operand whose data the node reads."""
    return list(enumerate(node.reads, 1 if isinstance(node.op, Assign) else 0))
