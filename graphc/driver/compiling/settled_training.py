"""Settles what a `Train` means for one model, when that is compiled."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from graphc.driver.compiling.train import Train
from graphc.frontend.definition import ModelDefinition
from graphc.frontend.library.losses import repeatable_loss
from graphc.ir.keys import with_ties
from graphc.passes.train.optimizers import Optimizer, Optimizers


def settled(train: Train | None, model: ModelDefinition) -> Train | None:
    """Return a `Train` whose loss function no longer changes, and whose patterns match tied weights by each name."""
    if not isinstance(train, Train):
        return train
    if (loss := repeatable_loss(train.loss)) is not train.loss:
        train = dataclasses.replace(train, loss=loss)
    ties = model.inference.builder.ties
    return _for_tied_weights(train, ties) if ties else train


def _for_tied_weights(train: Train, ties: Mapping[str, str]) -> Train:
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
