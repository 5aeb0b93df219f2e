"""Turns the weights and the checkpoints that an earlier release wrote into today's."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping

import numpy as np

from graphc.frontend.weights import ZERO
from graphc.ir import Array, Lazy, TensorType, static
from graphc.ir.keys import ACCUMULATED, PENDING, RESERVED
from graphc.passes.train.accumulate import DIVISORS, LACKING_RUNS


def migrated_weights(given: Mapping[str, Lazy], needed: Mapping[str, TensorType]) -> dict[str, Lazy]:
    """Return the weights with first values for the variables that earlier releases did not have.

    Those releases kept some equal parameters as one, so each copy, `key#2` and so on, starts as `key`. They also went
    without a bias of zeros that an exporter had removed. `needed` has the type of each key that the model wants. Any
    other key that `given` lacks stays missing.
    """
    originals = {key: key.partition("#")[0] for key in needed if key not in given}
    lacking = {key: needed[key] for key in originals if key.endswith(ZERO)}
    zeros = {key: Lazy.of(np.zeros(static(type.shape), type.dtype.numpy)) for key, type in lacking.items()}
    return {**given, **{key: given[original] for key, original in originals.items() if original in given}, **zeros}


def migrated_state(
    stored: Mapping[str, Lazy], types: Mapping[str, TensorType], tables: Collection[str]
) -> dict[str, Lazy]:
    """Return an earlier release's checkpoint tensors as a step with variables of these `types` needs them.

    An optimizer's state for an exporter's constant `tables` is dropped, since they are not trained. A checkpoint
    without `LACKING_RUNS` has no short groups and holds the plain sum of a group's gradients, which becomes their mean
    if the step keeps divisors.
    """
    kept = {k: x for k, x in stored.items() if not k.startswith(RESERVED) or k.split(".", 2)[-1] not in tables}
    tensors = migrated_weights(kept, types)
    if PENDING in tensors and LACKING_RUNS not in tensors:
        tensors[LACKING_RUNS] = Lazy.of(np.zeros((), np.float32))
        if DIVISORS in types:
            runs = tensors[PENDING].load()
            tensors[DIVISORS] = Lazy.of(np.array(-runs))
            sums = {key: total for key, total in tensors.items() if key.startswith(ACCUMULATED)}
            tensors |= {key: Lazy(x.type, functools.partial(_mean, x, float(runs))) for key, x in sums.items()}
    return tensors


def _mean(total: Lazy, runs: float) -> Array:
    return np.asarray(total.load() / max(runs, 1), total.type.dtype.numpy)
