"""Scales the loss dynamically for training in float16, with PyTorch's constants.

Small gradients would vanish in 16 bits, so the backward pass works on a multiple of them. When that overflows, the step
skips its update and the scale is halved.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection

import numpy as np

from graphc.ir import Assign, Emitter, Graph, Lazy, Node, Origin, Value, f32
from graphc.ir.keys import ACCUMULATED, CLEAN_STEPS, LOSS_SCALE, PENDING, RANDOM, RESERVED, SCALING, SKIPPED_STEPS
from graphc.ops.activations import Clip
from graphc.ops.elementwise import Where
from graphc.ops.gradient_marks import ScaleGradient
from graphc.passes.registry import register_pass
from graphc.passes.rewrite import PassLog, Rewriter, rewrite
from graphc.passes.train.accumulate import DIVISORS, LACKING_RUNS, TRAINING_RUNS, UPDATES, Gated
from graphc.passes.train.apply_updates import SharingRanks, sum_of_squares
from graphc.passes.train.autodiff import GRAD, loss_output

FIRST_SCALE = 2.0**16
LEAST_SCALE, LARGEST_SCALE = 2.0**-24, 2.0**40  # neither bad data nor a loss of 0 may push it to 0 or infinity
STEPS_TO_DOUBLE = 2000
FINITE = RESERVED + "finite"  # the output by which `unscale-gradients` tells `skip-overflows`
SCOPE = Origin(scope="loss scale")


def _is_never_skipped(key: str) -> bool:
    """Say whether the variable with this key is written even in a step that overflows.

    The loss scale must move, the next step needs other dropout masks, and the next group of runs starts from zeros.
    """
    return key in (*SCALING, RANDOM, PENDING, DIVISORS, LACKING_RUNS) or key.startswith((ACCUMULATED, TRAINING_RUNS))


def _if_it_updates(graph: Graph, gradient: Value) -> Value:
    """Return the gradient in a run that updates, and zeros in the other runs of a group.

    An overflow in an accumulated gradient so counts only at the end of its group.
    """
    return (
        Where()(Value(gradient.emitter, graph.outputs[UPDATES]), gradient, 0) if UPDATES in graph.outputs else gradient
    )


def _scalar(emitter: Emitter, key: str, first: float) -> Value:
    return emitter.variable(key, Lazy.of(np.array(first, np.float32)))


@register_pass()
def scale_loss(graph: Graph, log: PassLog, loss: str = "loss") -> Graph:
    """Multiply the loss's gradient by the loss scale, which is a new variable. The loss keeps its value."""
    emitter = Emitter.extending(graph)
    emitter.origin, result = SCOPE, Value(emitter, loss_output(graph, loss))
    scale = _scalar(emitter, LOSS_SCALE, FIRST_SCALE).astype(result.dtype)
    return emitter.finish(graph.name, {**graph.outputs, loss: ScaleGradient()(result, scale).node}, graph.metadata)


@register_pass()
def unscale_gradients(
    graph: Graph, log: PassLog, split: SharingRanks | None = None, forward_outputs: Collection[str] = ()
) -> Graph:
    """Divide the gradients by the loss scale, add the output `FINITE`, and adjust the scale.

    `FINITE` says whether the parameters' gradients and the model's own writes are finite. The scale halves if they are
    not, and doubles after `STEPS_TO_DOUBLE` finite steps in a row. `forward_outputs` names the model's own outputs,
    which are no gradients whatever they are called. `split` gives by key the groups of ranks that hold a parameter's
    other parts. A graph with no loss scale, or with no parameter's gradient, is returned as it is.
    """
    if LOSS_SCALE not in graph.variables:
        return graph
    emitter = Gated.extending(graph)
    emitter.origin, scale = SCOPE, Value(emitter, graph.variables[LOSS_SCALE])
    inverse, outputs, checked = 1 / scale, dict(graph.outputs), {}
    for name, node in graph.outputs.items():
        if name.endswith(GRAD) and name not in forward_outputs:
            emitter.origin, wide = node.origin, node.type.dtype.accumulator
            gradient = Value(emitter, node).astype(wide) * inverse.astype(wide)
            outputs[name] = gradient.astype(node.type.dtype).node
            if name.removesuffix(GRAD) in graph.variables:
                checked[name.removesuffix(GRAD)] = _if_it_updates(graph, gradient.astype(f32))
    if not checked:
        return graph
    emitter.origin = SCOPE
    # The model's own writes may overflow where the loss does not look. What was infinite before may stay so.
    for key, write in graph.updates.items():
        old, new = Value(emitter, graph.variables[key]), Value(emitter, write.inputs[1])
        if new.dtype.is_float and not _is_never_skipped(key):
            nan_if_broken = Where()(old - old == 0, new - new, 0).astype(f32)
            checked[key] = checked[key] + nan_if_broken if key in checked else nan_if_broken
    is_finite = sum_of_squares(checked, split or {}) < math.inf
    clean, skipped = _scalar(emitter, CLEAN_STEPS, 0), _scalar(emitter, SKIPPED_STEPS, 0)
    emitter.gate = graph.outputs.get(UPDATES)  # gradients that are added up must have one scale
    run = Where()(is_finite, clean + 1, 0)
    doubles = run >= STEPS_TO_DOUBLE
    moved = Where()(is_finite, Where()(doubles, scale * 2, scale), scale * 0.5)
    emitter.assign(scale, Clip(LEAST_SCALE, LARGEST_SCALE)(moved))
    emitter.assign(clean, Where()(doubles, 0, run))
    emitter.assign(skipped, Where()(is_finite, skipped, skipped + 1))
    return emitter.finish(graph.name, outputs | {FINITE: is_finite.node}, graph.metadata)


@register_pass()
def skip_overflows(graph: Graph, log: PassLog) -> Graph:
    """Write each variable once, at the end of the step, and with its old value if the step overflowed.

    That covers the model's statistics too. It leaves alone the writes of the loss scale and its counts, of the counter
    of random draws, and of what accumulation keeps. The pass uses up the output `FINITE`, and returns a graph that
    lacks it as it is.
    """
    if FINITE not in graph.outputs:
        return graph
    gated = [key for key in graph.updates if not _is_never_skipped(key)]

    def without_writes(r: Rewriter, node: Node) -> Value | None:
        is_gated = isinstance(node.op, Assign) and not _is_never_skipped(graph.versions[r.original])
        return r.value(node.inputs[1]) if is_gated else None

    # Meanwhile they are outputs, so that the rewrite keeps and follows them.
    firsts = {f"{RESERVED}first.{key}": graph.variables[key] for key in gated}
    lasts = {f"{RESERVED}last.{key}": graph.updates[key] for key in gated}
    others = {key: node for key, node in graph.updates.items() if _is_never_skipped(key)}
    held = dataclasses.replace(graph, outputs={**graph.outputs, **firsts, **lasts}, updates=others)
    held = rewrite(held, without_writes)
    emitter, outputs = Emitter.extending(held), dict(held.outputs)
    is_finite = Value(emitter, outputs.pop(FINITE))
    for first, last in zip(firsts, lasts, strict=True):
        old, new = Value(emitter, outputs.pop(first)), Value(emitter, outputs.pop(last))
        emitter.origin = new.node.origin
        emitter.assign(old, Where()(is_finite, new, old))
    log.applied["variable"] += len(gated)
    return emitter.finish(graph.name, outputs, graph.metadata)
