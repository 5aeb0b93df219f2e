"""Puts a module into training or inference mode, inside a trace."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from graphc.support.errors import GraphcError
from graphc.torch.private import state_of
from graphc.torch.watching import Watching, version_of


class Mode(NamedTuple):
    """Says how a module is traced. A step in eval mode has `is_step` without `training`."""

    training: bool  # what `module.train` gets
    is_step: bool  # the trace will be differentiated, and the parameters may change between calls


INFERENCE, TRAINING = Mode(False, False), Mode(True, True)


def set_mode(module: torch.nn.Module, training: bool, watching: Watching) -> None:
    """Put the module into training or inference mode with its own `train`, and refuse one that changes a weight.

    `train` runs inside the trace and under `watching`, so what it computes from the weights follows them. For training,
    a module that is in training mode already keeps each layer's mode. A training batch norm with `momentum=None` gets
    hooks that average its statistics with tensor ops.
    """
    weights = {key: (x, version_of(x)) for key, x in state_of(module).items()}
    if not (training and module.training):  # else its frozen layers stay frozen
        with watching:
            module.train(training)
    now = state_of(module)
    for key, (x, version) in weights.items():
        if now.get(key) is not x or version_of(x) != version:
            note = "a model has the same weights in both modes: make that change once, and take it out of train()"
            raise GraphcError(f"{type(module).__name__}.train({training}) changes the weight '{key}'", notes=[note])
    for each in module.modules():
        if isinstance(each, _BatchNorm) and each.training and each.track_running_stats and each.momentum is None:
            _average_in_the_graph(each)


def _average_in_the_graph(norm: _BatchNorm) -> None:
    """Make a batch norm with `momentum=None` average its statistics over all batches with tensor ops.

    PyTorch's own code takes the count of batches as a Python number, which a trace does not have. So the norm gets a
    momentum of 1, and two hooks that average each batch's statistics with the earlier ones.
    """
    earlier: list[torch.Tensor] = []

    def before(*_: Any) -> None:
        earlier[:] = (norm.running_mean.clone(), norm.running_var.clone()) if norm.training else ()

    def after(*_: Any) -> None:
        for old, batch in zip(earlier, (norm.running_mean, norm.running_var), strict=False):
            batch.copy_(old + (batch - old) / norm.num_batches_tracked)
        earlier.clear()

    norm.register_forward_pre_hook(before)
    norm.register_forward_hook(after, prepend=True)
    norm.momentum = 1.0
