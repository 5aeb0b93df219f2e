"""Turns the gradients that autodiff left as outputs into writes to their parameters."""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from graphc.errors import require
from graphc.ir import Emitter, Graph, Input, Lazy, Node, Origin, Value, f32, f64
from graphc.ir.keys import matches
from graphc.ops.activations import Clip
from graphc.ops.collectives import AllReduce
from graphc.ops.elementwise import Sqrt
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog
from graphc.passes.train.autodiff import GRAD
from graphc.passes.train.optimizers import SGD, Optimizer, Parameters

RATE = "lr"  # an input, so that changing the rate compiles nothing
SMALL = 2048  # elements
FEWEST = 4  # joining fewer would cost more kernels than it saves
SharingRanks = Mapping[str, Sequence[tuple[int, int]]]


@register_pass()
def apply_updates(
    graph: Graph,
    log: PassLog,
    optimizer: Optimizer | None = None,
    keep: Sequence[str] = (),
    split: SharingRanks | None = None,
) -> Graph:
    """Each write follows the model's own writes to that parameter. The gradients that match `keep` stay outputs.

    `split` holds, for each parameter, the groups of ranks that have its other parts.
    """
    optimizer = optimizer or SGD()
    emitter = Emitter.extending(graph)
    keys = [name.removesuffix(GRAD) for name in graph.outputs if name.endswith(GRAD)]
    gradients = {key: Value(emitter, graph.outputs[key + GRAD]) for key in keys if key in graph.variables}
    outputs = {
        name: node
        for name, node in graph.outputs.items()
        if name.removesuffix(GRAD) not in gradients or name in gradients
    }
    outputs |= {key + GRAD: g.node for key, g in gradients.items() if matches(key, keep)}
    require(gradients, "the loss depends on no parameter that can be trained")
    require(
        RATE not in {*graph.inputs, *graph.variables, *outputs},
        f"training needs the name '{RATE}' for the learning rate",
    )
    # Updates and the optimizer's state have one type. In 16 bits, a squared gradient would underflow.
    dtype = f64 if any(g.dtype is f64 for g in gradients.values()) else f32
    gradients = {key: g.astype(dtype) for key, g in gradients.items()}
    emitter.weights[RATE] = Lazy(dtype[()], lambda: np.array(optimizer.rate(0), dtype.numpy))
    lr = emitter.emit(Input(dtype[()], RATE, has_default=True))

    factor = emitter.constant((-1.0 if optimizer.maximize else 1.0) / optimizer.loss_scale, dtype)
    if optimizer.clip_norm is not None:
        norm = Sqrt()(sum_of_squares(gradients, split or {})) / optimizer.loss_scale
        factor = factor * Clip(max=1.0)(optimizer.clip_norm / (norm + 1e-6))
    update = optimizer.begin(lr)
    for group, decay in _groups(gradients, optimizer):
        emitter.origin = graph.variables[group[0]].origin if len(group) == 1 else Origin(scope="small parameters")
        parameters = Parameters({key: Value(emitter, emitter.latest[key]) for key in group}, dtype)
        w, g = parameters.join(parameters.weights.values()), parameters.join(gradients[key] for key in group)
        parameters.write(parameters.weights.values(), update(parameters, w, g * factor, decay))
    log.applied["parameter"] += len(gradients)
    return _as_soon_as_possible(emitter.finish(graph.name, outputs, graph.metadata), len(graph.nodes))


def sum_of_squares(gradients: Mapping[str, Value], split: SharingRanks) -> Value:
    squares: defaultdict[tuple[tuple[int, int], ...], list[Value]] = defaultdict(list)
    for key, g in gradients.items():
        squares[tuple(split.get(key, ()))].append((g * g).sum())
    totals = []
    for groups, (first, *rest) in squares.items():
        totals.append(functools.reduce(lambda x, group: AllReduce(*group)(x), groups, sum(rest, first)))
    return sum(totals[1:], totals[0])


def _groups(gradients: Mapping[str, Value], optimizer: Optimizer) -> list[tuple[list[str], float]]:
    """The keys to update together, with their weight decay. For a small tensor, starting a kernel is the whole cost."""
    small: defaultdict[float, list[str]] = defaultdict(list)
    alone = []
    for key, gradient in gradients.items():
        decay = 0.0 if matches(key, optimizer.no_decay) else optimizer.decay
        if 0 < gradient.type.size <= SMALL:
            small[decay].append(key)
        else:
            alone.append(([key], decay))
    for decay, keys in small.items():
        alone += [(keys, decay)] if len(keys) >= FEWEST else [([key], decay) for key in keys]
    return alone


def _as_soon_as_possible(graph: Graph, old: int) -> Graph:
    """Move each update, of the nodes after the `old` ones, to just behind its gradient, which it then frees."""
    times = {node: step for step, node in enumerate(graph.nodes[:old])}
    new = graph.nodes[old:]
    for node in new:
        times[node] = max((times[x] for x in node.inputs), default=-1)
    # What needs no gradient, such as the decay of a velocity, waits for its first user instead.
    needed: dict[Node, int] = {}
    for node in reversed(new):
        times[node] = max(times[node], needed.get(node, -1))
        for x in node.inputs:
            needed[x] = min(needed.get(x, old), times[node])
    return dataclasses.replace(graph, nodes=tuple(sorted(graph.nodes, key=times.__getitem__)))
