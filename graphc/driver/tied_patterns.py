"""Makes the patterns of a training match a tied weight under each of its names."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from graphc.driver.train import Train
from graphc.frontend.model import Model
from graphc.ir.keys import with_ties
from graphc.passes.train.optimizers import Optimizer, Optimizers


def for_tied_weights(train: Train | None, model: Model) -> Train | None:
    """Return an equal `Train`, whose patterns also match the weights that the model knows by a second name."""
    ties = model._inference.builder.ties
    if not ties or not isinstance(train, Train):
        return train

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
