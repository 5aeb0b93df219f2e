"""Turns the gradients that autodiff left as outputs into writes to their parameters."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphc.ir import Emitter, Graph, Input, Lazy, Value, f32, require
from graphc.ir.keys import matches
from graphc.ops.activations import Clip
from graphc.ops.elementwise import Sqrt
from graphc.passes.autodiff import GRAD
from graphc.passes.optimizers import SGD, Optimizer
from graphc.passes.rewrite import Log

RATE = "lr"  # an input, so that changing the rate compiles nothing


def apply_updates(graph: Graph, log: Log, optimizer: Optimizer | None = None, keep: Sequence[str] = ()) -> Graph:
    """Each write follows the model's own writes to that parameter. The gradients that match `keep` stay outputs."""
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
    emitter.weights[RATE] = Lazy(f32[()], lambda: np.array(optimizer.rate(0), np.float32))
    lr = emitter.emit(Input(f32[()], RATE, has_default=True))

    factor = emitter.constant((-1.0 if optimizer.maximize else 1.0) / optimizer.loss_scale)
    if optimizer.clip_norm is not None:
        first, *rest = ((g * g).sum() for g in gradients.values())
        norm = Sqrt()(sum(rest, first)) / optimizer.loss_scale
        factor = factor * Clip(max=1.0)(optimizer.clip_norm / (norm + 1e-6))
    update = optimizer.begin(lr)
    for key, gradient in gradients.items():
        emitter.origin = graph.variables[key].origin
        w = Value(emitter, emitter.latest[key])
        emitter.assign(
            w, update(key, w, gradient * factor, 0.0 if matches(key, optimizer.no_decay) else optimizer.decay)
        )
    log.applied["parameter"] += len(gradients)
    return emitter.finish(graph.name, outputs, graph.metadata)
