"""The modes of running on several ranks."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Literal

from graphc.ir.attributes import annotations_of, coerce
from graphc.support.errors import require


@dataclass(frozen=True)
class Parallel:
    def __post_init__(self) -> None:
        for each in dataclasses.fields(self):
            what = f"'{each.name}' of {type(self).__name__}"
            value = coerce(getattr(self, each.name), annotations_of(type(self))[each.name], what)
            object.__setattr__(self, each.name, value)


@dataclass(frozen=True)
class DataParallel(Parallel):
    """Each rank holds the whole model and takes its share of the batch.

    With `sync_bn`, every reduction over the batch is global. Without it, the model's own stay local and its state
    follows rank 0. `grad_reduce` joins the gradients of the ranks' own losses. With `shard_optimizer`, each rank
    keeps only its share of the optimizer's state, and the results stay the same.
    """

    sync_bn: bool = False
    grad_reduce: Literal["mean", "sum"] = "mean"
    shard_optimizer: bool = False


@dataclass(frozen=True)
class SemiAuto(Parallel):
    """Ops with a `split` are split so, and the rest by batch. The results are those of one process."""


@dataclass(frozen=True)
class Auto(Parallel):
    """Searches for the splits that take the least time within the memory budget. The results are those of one process.

    `bandwidth` is what one rank can send, in bytes a second, and `latency` is in seconds.
    """

    bandwidth: float = 2e9
    latency: float = 2e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        valid = 0 < self.bandwidth < math.inf and 0 <= self.latency < math.inf
        require(valid, f"a network cannot have a bandwidth of {self.bandwidth} and a latency of {self.latency}")
