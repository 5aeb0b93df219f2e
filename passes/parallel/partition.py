"""Gives one rank its own graph: its part of each op, and the communication where shardings disagree."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np

from graphc.ir import Assign, Depend, Emitter, Graph, Input, Lazy, Node, Value, Variable
from graphc.ops.activations import LogSoftmax, Softmax
from graphc.ops.collectives import AllGather, AllReduce, Shared
from graphc.ops.convolution import Conv
from graphc.ops.elementwise import Exp, Log, Maximum, Minimum, Where
from graphc.ops.gradient_marks import StopGradient
from graphc.ops.indexing import GatherElements
from graphc.ops.matmul import Gemm
from graphc.ops.normalization import ChannelCentre
from graphc.ops.reductions import ReduceMax, ReduceMean
from graphc.ops.shapes import Iota
from graphc.passes.lower.expand import expand_batch_norms
from graphc.passes.parallel.shardings import Box, Cut, Sharding, emit_move, moves
from graphc.passes.parallel.strategies import Batch, Strategies, Strategy, propagate
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog
from graphc.support.errors import require


@register_pass()
def partition(graph: Graph, log: PassLog, rank: int = 0, ranks: int = 2, strategies: Strategies | None = None) -> Graph:
    """Return the graph of one rank: its part of each op, with collectives where shardings disagree.

    Every rank gets the whole outputs. Without `strategies`, the first axis of the inputs is split, except where the
    model asks for another split. It is then an error if no input has an axis.
    """
    if strategies is None:
        graph = expand_batch_norms(graph, PassLog())
        firsts = [node.type.shape[0] for node in graph.inputs.values() if node.type.rank]
        require(firsts, "the graph has no input with a batch axis to split")
        size = int(firsts[0])
        batch = Batch(size, [name for name, node in graph.inputs.items() if node.type.shape[:1] == (size,)])
        strategies = propagate(graph, batch, ranks, True, {})
    p = _Partitioner(graph, log, rank, ranks, strategies)
    for node in graph.nodes:
        p.origin = node.origin
        p.add(node)
    outputs = {}
    for name, node in graph.outputs.items():
        p.origin = node.origin
        outputs[name] = p.get(node, Sharding()).node
    return p.finish(graph.name, outputs, graph.metadata).pruned()


def part_of(data: Lazy, box: Box) -> Lazy:
    """Return the part of a tensor that lies in the box, which is loaded only when it is wanted."""
    shape = tuple(span.stop - span.start for span in box)
    return data if shape == data.type.shape else Lazy(data.type.with_shape(shape), lambda: np.array(data.load()[box]))


class _Partitioner(Emitter):
    """This emitter builds one rank's graph node by node, and keeps each value in every sharding that was asked for."""

    def __init__(self, graph: Graph, log: PassLog, rank: int, ranks: int, strategies: Mapping[Node, Strategy]) -> None:
        super().__init__()
        self.graph, self.log, self.rank, self.ranks, self.strategies = graph, log, rank, ranks, strategies
        self.weights = dict(graph.weights)
        self.made: dict[Node, Value] = {}
        self.forms: dict[tuple[Node, Sharding], Value] = {}

    def get(self, node: Node, want: Sharding) -> Value:
        """Return this rank's part of the node in the sharding `want`, after emitting any collectives that it takes."""
        have = self.strategies[node].result
        for move in moves(have, want):
            if (node, move.result) not in self.forms:
                self.log.applied[move.kind] += 1
                self.forms[node, move.result] = emit_move(self.forms[node, have], node.type, have, move, self.rank)
            have = move.result
        return self.forms[node, want]

    def add(self, node: Node) -> None:
        """Emit this rank's part of the node.

        A float variable or input of which several ranks hold copies passes through a `Shared` node, whose gradient is
        the sum over those ranks.
        """
        strategy = self.strategies[node]
        y = self.made[node] = self._compute(node, strategy)
        assert y.shape == strategy.result.local(node.type, self.rank).shape, (
            f"{node.describe()} was split into {y.type}"
        )
        if (node in self.graph.versions or isinstance(node.op, Input)) and node.type.dtype.is_float:
            for group in strategy.result.copies(self.ranks):
                y = Shared(*group)(y)
        self.forms[node, strategy.result] = y

    def _compute(self, node: Node, strategy: Strategy) -> Value:
        """Emit this rank's part of the node under its strategy, which may be a partial sum."""
        op, box = node.op, strategy.result.box(node.type, self.rank)
        local = strategy.result.local(node.type, self.rank)
        match op:
            case Variable():
                return self.variable(op.key, part_of(self.graph.weights[op.key], box), op.trainable)
            case Input():
                if op.has_default:
                    self.weights[op.key] = part_of(self.graph.weights[op.key], box)
                return self.emit(dataclasses.replace(op, type=local))
            case Assign():
                return self.assign(self.made[node.inputs[0]], self.get(node.inputs[1], strategy.result))
            case Depend():
                return op(self.get(node.inputs[0], strategy.operand(0)), *(self.made[x] for x in node.inputs[1:]))
            case Iota() if strategy.loops:
                return self.emit(Iota(local.size)) + int(box[0].start)
        operands = [self.get(x, strategy.operand(index)) for index, x in enumerate(node.inputs)]
        summed = strategy.result.partial
        match op:
            case Softmax(axis) | LogSoftmax(axis) if cut := dict(strategy.result.cuts).get(axis):
                scores = self._log_softmax(operands[0], axis, cut)
                return Exp()(scores) if isinstance(op, Softmax) else scores
            case GatherElements(axis) if summed:
                whole = int(node.inputs[0].type.shape[axis])
                return _pick_from_part(op, operands[0], operands[1] % whole - summed[0].span(whole, self.rank).start)
            case ReduceMean() | ChannelCentre() if summed:
                share = (
                    int(operands[0].type.size) * int(node.type.size) / int(node.inputs[0].type.size) / int(local.size)
                )
                return op(*operands) * share
            case Gemm() | Conv() if summed and len(operands) == 3:
                is_first = not any(cut.index(self.rank) for cut in summed)
                operands[2] = operands[2] * (1.0 if is_first else 0.0)
        return self.emit(op.part(local), *operands)

    def _log_softmax(self, x: Value, axis: int, cut: Cut) -> Value:
        """Emit a log-softmax over an axis that is cut among ranks, which exchange their maxima and their sums."""
        own = ReduceMax((axis,), keepdims=True)(StopGradient()(x))
        everyones = AllGather(cut.stride, cut.count, (1,) * cut.count, cut.index(self.rank))(own[None])
        shifted = x - ReduceMax((0,))(everyones)
        return shifted - Log()(AllReduce(cut.stride, cut.count)(Exp()(shifted).sum(axis, keepdims=True)))


def _pick_from_part(op: GatherElements, x: Value, indices: Value) -> Value:
    """Gather elements from this rank's part `x`, with zero where another rank holds the element.

    `indices` count from the start of this rank's part, so those of other ranks' elements are out of its range.
    """
    inside = Maximum()(Minimum()(indices, int(x.shape[op.axis]) - 1), 0)
    picked = op(x, inside)
    return Where()(inside == indices, picked, x.emitter.full(x.dtype[()], 0))
