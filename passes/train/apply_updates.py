"""Turns the gradients that autodiff left as outputs into writes to their parameters."""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from graphc.ir import DType, Emitter, Graph, Input, Lazy, Node, Origin, Value, boolean, f32, f64
from graphc.ir.keys import HAS_AVERAGES, matches
from graphc.ops.activations import Clip
from graphc.ops.collectives import AllReduce
from graphc.ops.elementwise import Sqrt, Where
from graphc.ops.shapes import split_flat
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog
from graphc.passes.train.accumulate import UPDATES, UPDATES_OF, Gated, as_soon_as_possible
from graphc.passes.train.autodiff import GRAD
from graphc.passes.train.idle_parameters import idle_keys
from graphc.passes.train.optimizers import RATE, SGD, Optimizer, Optimizers, Parameters, assigned, zero_state
from graphc.passes.train.sharded_state import StateShard
from graphc.support.errors import require

SMALL = 2048  # elements; parameters up to this size are joined for their update
FEWEST = 4  # parameters with one weight decay; joining fewer would cost more kernels than it saves
SharingRanks = Mapping[str, Sequence[tuple[int, int]]]


@register_pass()
def apply_updates(
    graph: Graph,
    log: PassLog,
    optimizer: Optimizers | None = None,
    keep: Sequence[str] = (),
    split: SharingRanks | None = None,
    ema: float | None = None,
    shard: StateShard | None = None,
    clip_norm: float | None = None,
) -> Graph:
    """Replace the parameters' gradient outputs with the optimizer's writes, each right behind its gradient.

    Each write follows the model's own writes to that parameter. Parameters of up to `SMALL` elements are updated as one
    tensor. After `keep-idle-parameters` they are not: each parameter then has the optimizer's counts for itself, and an
    idle parameter is not updated.

    With no `optimizer`, it is plain SGD. Each learning rate becomes an input, and a graph with no parameter's gradient
    is an error. The gradients that match `keep` stay outputs. `split` holds, for each parameter, the groups of ranks
    that have its other parts. With `ema`, each parameter gets a moving average with that decay. With `shard`, the
    optimizer updates only that part of each parameter, and the step ends by gathering the others. `clip_norm` limits
    the norm of all optimizers' gradients together.
    """
    emitter, idle = Gated.extending(graph), idle_keys(graph)
    emitter.gate = graph.outputs.get(UPDATES)
    keys = [name.removesuffix(GRAD) for name in graph.outputs if name.endswith(GRAD)]
    gradients = {key: Value(emitter, graph.outputs[key + GRAD]) for key in keys if key in graph.variables}
    used_up = {UPDATES, *(name for key in gradients for name in (key + GRAD, UPDATES_OF + key))}
    outputs = {name: node for name, node in graph.outputs.items() if name not in used_up}
    outputs |= {key + GRAD: g.node for key, g in gradients.items() if matches(key, keep)}
    require(gradients, "the loss depends on no parameter that can be trained")
    # Updates and the optimizer's state have one type. In 16 bits, a squared gradient would underflow.
    dtype = f64 if any(g.dtype is f64 for g in gradients.values()) else f32
    gradients = {key: g.astype(dtype) for key, g in gradients.items()}
    pace = None if ema is None else _pace_of_averages(emitter, ema, dtype)

    def write(parameters: Parameters, new: Value) -> None:
        new = parameters.write(parameters.weights.values(), new)
        emitter.gate = graph.outputs.get(UPDATES)  # an average moves in every update
        if pace is not None:
            parameters.advance("ema", functools.partial(_moved, new.astype(dtype), pace))

    shards: dict[str, Value] = {}  # of the new weights
    gates: dict[str, Node | None] = {}
    optimizers = assigned(optimizer or SGD(), gradients)
    if clip_norm is not None:
        emitter.origin = Origin()
        unscaled = {key: gradients[key] / each.loss_scale for each, own in optimizers.values() for key in own}
        clipping = _clipping(clip_norm, Sqrt()(sum_of_squares(unscaled, split or {})))
        gradients = {key: g * clipping for key, g in gradients.items()}
    for name, (each, own_keys) in optimizers.items():
        require(
            name not in {*graph.inputs, *graph.variables, *outputs},
            f"training needs the name '{name}' for the learning rate",
        )
        emitter.origin, own = Origin(), {key: gradients[key] for key in own_keys}
        lr = _rate_input(emitter, name, each, dtype)
        factor = _factor(emitter, each, own, split or {}, dtype)
        suffix = name.removeprefix(RATE)
        shared_update = each.begin(lr, suffix) if idle is None else None
        for group, decay in _groups(own, each, may_join=idle is None):
            emitter.origin = graph.variables[group[0]].origin if len(group) == 1 else Origin(scope="small parameters")
            parameters = Parameters({key: Value(emitter, emitter.latest[key]) for key in group}, dtype)
            parts = [own[key] for key in group]
            if own_shard := shard if each.states and parts[0].type.size else None:
                parameters = Parameters({key: own_shard.of(w) for key, w in parameters.weights.items()}, dtype)
                parts = [own_shard.of(g) for g in parts]
            w, g = parameters.join(parameters.weights.values()), parameters.join(parts)
            if idle and group[0] in idle and not emitter.gate:
                emitter.gate = emitter.constant(False, boolean).node
            emitter.gate = graph.outputs.get(UPDATES_OF + group[0], emitter.gate)
            update = shared_update or each.begin(lr, f"{suffix}.{group[0]}")
            new = update(parameters, w, g * factor, decay)
            if own_shard:
                shards |= zip(group, split_flat(new, (x.type for x in parts)), strict=True)
                gates |= dict.fromkeys(group, emitter.gate)
                emitter.gate = graph.outputs.get(UPDATES)
            else:
                write(parameters, new)
    log.applied["parameter"] += len(gradients)
    early = as_soon_as_possible(emitter.finish(graph.name, outputs, graph.metadata), len(graph.nodes)).nodes
    # The gathers go last: in the backward pass, each would make the ranks meet.
    for key, flat in shard.gathered(shards, {key: int(gradients[key].type.size) for key in shards}) if shard else ():
        emitter.origin, emitter.gate = graph.variables[key].origin, gates[key]
        write(Parameters({key: Value(emitter, emitter.latest[key])}, dtype), flat.reshape(gradients[key].shape))
    step = emitter.finish(graph.name, outputs, graph.metadata)
    return dataclasses.replace(step, nodes=(*early, *step.nodes[len(early) :]))


def _rate_input(emitter: Emitter, name: str, optimizer: Optimizer, dtype: DType) -> Value:
    emitter.weights[name] = Lazy(dtype[()], lambda: np.array(optimizer.rate(0), dtype.numpy))
    return emitter.emit(Input(dtype[()], name, has_default=True))


def _factor(
    emitter: Emitter, optimizer: Optimizer, gradients: Mapping[str, Value], split: SharingRanks, dtype: DType
) -> Value:
    """Return the factor for all of an optimizer's gradients, which applies `maximize`, `loss_scale` and `clip_norm`."""
    factor = emitter.constant((-1.0 if optimizer.maximize else 1.0) / optimizer.loss_scale, dtype)
    if optimizer.clip_norm is None or not gradients:
        return factor
    norm = Sqrt()(sum_of_squares(gradients, split)) / optimizer.loss_scale
    return factor * _clipping(optimizer.clip_norm, norm)


def _clipping(limit: float, norm: Value) -> Value:
    """Return the factor that brings gradients of this norm down to the limit, as PyTorch's `clip_grad_norm_` does."""
    return Clip(max=1.0)(limit / (norm + 1e-6))


def _pace_of_averages(emitter: Emitter, decay: float, dtype: DType) -> Value:
    """Return the share of the way to its parameter that a moving average goes in an update, which is `1 - decay`.

    In the first update it is 1, so the parameter is copied, as by PyTorch's `AveragedModel`. The variable
    `HAS_AVERAGES` is declared and written to tell that update from the later ones.
    """
    started = zero_state(emitter, HAS_AVERAGES, dtype)
    pace = Where()(started > 0, emitter.constant(1 - decay, dtype), 1)
    emitter.assign(started, 1.0)
    return pace


def _moved(target: Value, pace: Value, average: Value) -> Value:
    return average + (target - average) * pace


def sum_of_squares(gradients: Mapping[str, Value], split: SharingRanks) -> Value:
    """Emit the sum of the squares of all gradients' elements, with the parts that other ranks hold under `split`.

    `split` gives, by a gradient's key, the stride and the count of each group of ranks that hold its other parts.
    `gradients` must not be empty.
    """
    squares: defaultdict[tuple[tuple[int, int], ...], list[Value]] = defaultdict(list)
    for key, g in gradients.items():
        squares[tuple(split.get(key, ()))].append((g * g).sum())
    totals = []
    for groups, (first, *rest) in squares.items():
        totals.append(functools.reduce(lambda x, group: AllReduce(*group)(x), groups, sum(rest, first)))
    return sum(totals[1:], totals[0])


def _groups(gradients: Mapping[str, Value], optimizer: Optimizer, may_join: bool) -> list[tuple[list[str], float]]:
    """Return each list of keys that are updated as one tensor, with its weight decay.

    With `may_join`, small parameters share a list, since for a small tensor starting a kernel is the whole cost.
    """
    small: defaultdict[float, list[str]] = defaultdict(list)
    alone = []
    for key, gradient in gradients.items():
        decay = 0.0 if matches(key, optimizer.no_decay) else optimizer.decay
        if may_join and 0 < gradient.type.size <= SMALL:
            small[decay].append(key)
        else:
            alone.append(([key], decay))
    for decay, keys in small.items():
        alone += [(keys, decay)] if len(keys) >= FEWEST else [([key], decay) for key in keys]
    return alone
