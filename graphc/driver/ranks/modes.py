"""Defines the modes in which a program can run on several ranks."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Literal

from graphc.ir.attributes import annotations_of, coerce
from graphc.support.errors import require


@dataclass(frozen=True)
class Parallel:
    """Serves as the base of the modes for `parallel`, and checks the types of their fields."""

    def __post_init__(self) -> None:
        for each in dataclasses.fields(self):
            what = f"'{each.name}' of {type(self).__name__}"
            value = coerce(getattr(self, each.name), annotations_of(type(self))[each.name], what)
            object.__setattr__(self, each.name, value)


@dataclass(frozen=True)
class DataParallel(Parallel):
    """A mode for `parallel`, in which each rank holds the whole model and takes its share of the batch.

    The model's batch must be a named dimension, which stands for the rows of all ranks together. The weights and the
    dropout seed start as rank 0's. Prediction and `evaluate` give the results of one process.

    Without `sync_bn`, "mean" averages the ranks' own gradients, weighted by the divisors of a mean loss, and "sum" adds
    them. A loss of your own is then reported as the ranks' sum if it is a sum or `grad_reduce` is, so a penalty on the
    weights counts once for each rank. Other outputs with no batch axis are rank 0's. With `sync_bn`, both give the
    whole batch's gradient, but "sum" multiplies that of a built-in mean loss by the number of ranks.

    One rank alone may call `state_dict` and `model`. It may also call `save_checkpoint`, unless the step accumulates
    gradients or shards the optimizer's state. A step that accumulates sends its gradients once for each update, unless
    `gradients` returns one.

    Sharding leaves the weights, their moving averages and accumulated gradients whole on every rank, so SGD without
    momentum gains nothing from it.

    Args:
        sync_bn: Make every reduction over the batch global. Without it, the model's own reductions stay local, and
            its state follows rank 0.
        grad_reduce: How the gradients of the ranks' own losses are joined.
        shard_optimizer: Each rank keeps only its share of the optimizer's state. The results stay the same.

    Example:
        ```python
        step = gc.compile(model, train=gc.Train(), parallel=gc.DataParallel(sync_bn=True))
        ```
    """

    sync_bn: bool = False
    grad_reduce: Literal["mean", "sum"] = "mean"
    shard_optimizer: bool = False


@dataclass(frozen=True)
class SemiAuto(Parallel):
    """A mode for `parallel` that splits ops as their `split` says, and the others by batch.

    The results are those of one process.

    In a `split`, a scalar operand takes `[]`, and the last operands may be left out. Spare ranks repeat the work.
    `gc.CrossEntropy` and `gc.MSE` take `split` too.
    """


@dataclass(frozen=True)
class Auto(Parallel):
    """A mode for `parallel` that searches for the fastest splits within the memory budget.

    The results are those of one process.

    The search ignores the model's own splits. It minimizes the estimated time of computing and sending, and by that
    estimate is never slower than data parallelism unless a budget forces it. If no plan fits, the error gives the
    smallest budget.

    Args:
        bandwidth: The bytes that one rank can send in a second.
        latency: The seconds that a message takes at least.
    """

    bandwidth: float = 2e9
    latency: float = 2e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        valid = 0 < self.bandwidth < math.inf and 0 <= self.latency < math.inf
        require(valid, f"a network cannot have a bandwidth of {self.bandwidth} and a latency of {self.latency}")
