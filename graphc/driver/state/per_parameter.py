"""Moves a step from counts that all parameters share to counts for each, once its sizes train different ones.

PyTorch's optimizers count each parameter's updates apart. One count for all is faster, and gives the same while every
update trains every parameter.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import cast

import numpy as np

from graphc.ir import Array, Graph, Lazy, TensorType, Variable, static
from graphc.ir.keys import AVERAGE, PENDING, RESERVED
from graphc.passes.train.accumulate import TRAINING_RUNS


def owners(graph: Graph) -> frozenset[str]:
    """Return the keys of the parameters for which this step keeps a state, such as a velocity or an average."""
    return frozenset(cast(Variable, node.op).owner for node in graph.variables.values()) - {""}


def owner_in(key: str, graph: Graph) -> str | None:
    """Return the parameter of this graph that one of graphc's own keys is named after, if there is one."""
    parts = key.split(".")
    endings = (".".join(parts[first:]) for first in range(2, len(parts)))
    return next((each for each in endings if each in graph.trainable), None) if key.startswith(RESERVED) else None


def with_own_counts(
    tensors: Mapping[str, Lazy], graph: Graph, types: Mapping[str, TensorType] | None = None
) -> dict[str, Lazy]:
    """Complete the state of a step with shared counts, so that it fits `graph`, which has counts for each parameter.

    `types` has the types that the variables are to get. By default they are the graph's, which on a rank may be parts.
    A parameter that has a state in `tensors` takes the shared counts. Any other starts at zeros, with the parameter
    itself as its average. graphc's own keys that the graph lacks are dropped.
    """
    types = types or {key: node.type for key, node in graph.variables.items()}
    trained = {owner_in(key, graph) for key in tensors}
    found = dict(tensors)
    for key in graph.variables.keys() - tensors.keys():
        owner = owner_in(key, graph)
        if owner is None:
            continue
        shared = PENDING if key.startswith(TRAINING_RUNS) else key.removesuffix(f".{owner}")
        if key == AVERAGE + owner and owner in tensors:  # the average of a weight that has never moved
            found[key] = Lazy(types[key], functools.partial(_as, tensors[owner], types[key]))
        elif owner not in trained:
            found[key] = Lazy(types[key], functools.partial(np.zeros, static(types[key].shape), types[key].dtype.numpy))
        elif shared in tensors:
            found[key] = tensors[shared]
    return {key: data for key, data in found.items() if key in graph.variables or not key.startswith(RESERVED)}


def _as(data: Lazy, type: TensorType) -> Array:
    return np.asarray(data.load(), type.dtype.numpy)
