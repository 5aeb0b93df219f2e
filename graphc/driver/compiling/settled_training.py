"""Settles what a `Train` means for one model, when that is compiled."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
import sys
from collections.abc import Mapping

from graphc.backend.array_files import is_torch_module
from graphc.driver.compiling.train import DEFAULT_LOSS, Train
from graphc.frontend.definition import ModelDefinition
from graphc.frontend.library.losses import (
    LABEL,
    LABELS,
    LOSS,
    BuiltInLoss,
    ForeignLoss,
    Loss,
    repeatable_loss,
    required_names,
)
from graphc.frontend.repeatable import Repeatable
from graphc.ir.keys import with_ties
from graphc.passes.train.optimizers import Optimizer, Optimizers


def settled(train: Train | None, model: ModelDefinition) -> Train | None:
    """Return a `Train` whose loss function no longer changes, and whose patterns match tied weights by each name."""
    if not isinstance(train, Train):
        return train
    if (loss := _settled_loss(train.loss, model)) is not train.loss:
        train = dataclasses.replace(train, loss=loss)
    ties = model.inference.builder.ties
    return _for_tied_weights(train, ties) if ties else train


def _settled_loss(loss: Loss, model: ModelDefinition) -> Loss:
    """Return the loss to compile: the model's own in place of the default, a trace of a PyTorch loss, or else the given
    loss in a form that stays the same from trace to trace.
    """
    if loss is DEFAULT_LOSS and model.has_own_loss:
        return LOSS
    if _is_written_for_pytorch(loss, model):
        # The bridge lies above the driver, and imports PyTorch, which only a program with such a loss has.
        traced: Loss = importlib.import_module("graphc.torch.losses").traced_loss(loss)
        return traced
    return repeatable_loss(loss)


def _is_written_for_pytorch(loss: Loss, model: ModelDefinition) -> bool:
    """Say whether a loss is PyTorch's own, or a function of an output and of a target that the model does not have."""
    if isinstance(loss, BuiltInLoss | str | Repeatable | ForeignLoss) or "torch" not in sys.modules:
        return False
    if _is_pytorchs(loss.func if isinstance(loss, functools.partial) else loss):
        return True
    names = required_names(loss)
    is_pair = len(names) == 2 and {"b", "builder", "outputs"}.isdisjoint(names)
    if not is_pair or names[1] in model.outputs:
        return False
    if names[1] in model.inputs:
        return names[1] in (LABEL, LABELS) and _calls_pytorch(loss)
    # A loss on graphc's tensors may name an input, and take the first output by any other name.
    fits_graphc = names[0] in model.inputs and names[1] != LABEL
    return _calls_pytorch(loss) or (model.source.is_pytorchs and not fits_graphc)


def _calls_pytorch(loss: Loss) -> bool:
    """Say whether a function's globals or closure refer to a module or a callable of PyTorch."""
    if not inspect.isfunction(loss):
        return False
    used = inspect.getclosurevars(loss)
    found = [*used.globals.values(), *used.nonlocals.values()]
    return any(_is_pytorchs(x) for x in found if callable(x) or inspect.ismodule(x))


def _is_pytorchs(x: object) -> bool:
    home = x.__name__ if inspect.ismodule(x) else str(getattr(x, "__module__", ""))
    return is_torch_module(x) or home.partition(".")[0] == "torch"


def _for_tied_weights(train: Train, ties: Mapping[str, str]) -> Train:
    """Return the `Train` with each of its patterns also matching a tied weight by the weight's other names.

    `ties` maps each of those other names to the weight's key.
    """

    def tied(optimizer: Optimizer) -> Optimizer:
        return dataclasses.replace(optimizer, no_decay=with_ties(optimizer.no_decay, ties))

    optimizers: Optimizers | None = None
    if isinstance(train.optimizer, Mapping):
        optimizers = dict(zip(with_ties(train.optimizer, ties), map(tied, train.optimizer.values()), strict=True))
    elif train.optimizer:
        optimizers = tied(train.optimizer)
    return dataclasses.replace(
        train,
        optimizer=optimizers,
        freeze=with_ties(train.freeze, ties),
        gradients=with_ties(train.gradients, ties),
        trainable=None if train.trainable is None else with_ties(train.trainable, ties),
        lora=train.lora and dataclasses.replace(train.lora, patterns=with_ties(train.lora.patterns, ties)),
    )
