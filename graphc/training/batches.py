"""Defines what all sources of batches have in common."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from graphc.backend.array_files import adapt, with_declared_rows
from graphc.driver.feeds import sizes_of
from graphc.driver.step import Step, state_of
from graphc.ir import Array, Dim, Sym
from graphc.ir.keys import PENDING
from graphc.passes.train.accumulate import ENDS_GROUP
from graphc.support.errors import GraphcError, require
from graphc.training import DEFAULT_BATCH
from graphc.training.scales import Scales

Batch = dict[str, Array]
Positioned = tuple[Batch, int]  # with the position after it


class Rest(NamedTuple):
    """Holds the batches of an epoch from the position `start` on."""

    start: int
    batches: Iterator[Positioned]


class Batches:
    """Gives a step its batches, epoch by epoch.

    A position in an epoch counts rows for arrays and images, and batches for an iterable.
    """

    size: int | None  # where an epoch ends, if that is known
    repeats = True  # whether `epoch` gives the same batches when it is called again
    augmentation: Sequence[int] | None = None  # the seed of random changes to the samples; None in evaluation

    def __init__(self, step: Step, scales: Scales) -> None:
        self.step, self.scales = step, scales

    def epoch(self, start: int, order: np.random.Generator | None) -> Iterator[Positioned]:
        """Yield each batch from `start` on, with the position after it.

        `order` shuffles the rows, unless it is None.
        """
        raise NotImplementedError

    def rest_of_epoch(self, start: int, order: np.random.Generator | None, fingerprint: list[int]) -> Rest:
        """Return the batches from `start` on if the earlier batches had this fingerprint, and else the whole epoch.

        Where the seed fixes the order, as in this base class, the fingerprint is not looked at.
        """
        return Rest(start, self.epoch(start, order))

    def fingerprint(self, earlier: list[int], batch: Batch) -> list[int]:
        """Return the fingerprint `earlier` of an epoch's batches, extended by this batch.

        It stays empty where the seed fixes their order.
        """
        return earlier

    def ending_the_last_group(self, batches: Iterator[Positioned]) -> Iterator[Positioned]:
        """Yield the batches, and mark the epoch's last so that it ends a group of accumulated runs that would stay
        open.

        Only an attempt to read the next batch shows which is the last. That batch is read early only where no update
        comes before it. The mark is a feed `ENDS_GROUP` that is true.
        """
        count, state = self.step.train.accumulate, state_of(self.step)
        pending = int(state.scalar(PENDING, 0))
        item = next(batches, None)
        while item:
            batch, offset = item
            pending = (pending + 1) % count if pending < count else 0
            if not pending:
                yield item
                item = next(batches, None)
                continue
            batch = batch if self.repeats else copy.deepcopy(batch)  # a loader may fill the same arrays again
            ending = batch | {ENDS_GROUP: np.array(True)}
            try:
                item = next(batches, None)
            except Exception:  # the fault waits for its turn
                yield (ending if offset == self.size else batch), offset
                raise
            yield (batch if item else ending), offset

    def _adapted(self, batch: Mapping[str, Array]) -> Batch:
        """Return the batch scaled, and with its rows in the shapes that the step's inputs declare."""
        types = self.step.inputs
        try:
            return {name: adapt(name, x, types.get(name), self.scales.factor(name, x)) for name, x in batch.items()}
        except GraphcError:  # a wrong layout is named before a missing scale
            sizes_of({name: with_declared_rows(x, types[name]) for name, x in batch.items() if name in types}, types)
            raise


class ByRows(Batches):
    """Makes batches from samples that can be read in any order."""

    def __init__(self, step: Step, scales: Scales, rows: int, leading: Dim, batch_size: int | None) -> None:
        """`leading` is the model's batch dimension. If it is a number, every batch must have just that many rows.

        With no `batch_size`, a batch has that number, or the size in the model's `dims`, or else `DEFAULT_BATCH`.
        """
        super().__init__(step, scales)
        dims = state_of(step).compiler.model.dims
        self.rows = self.size = rows
        self.batch_size = batch_size or (
            dims.get(leading.names[0], DEFAULT_BATCH) if isinstance(leading, Sym) else leading
        )
        fits = isinstance(leading, Sym) or (leading == self.batch_size and rows % leading == 0)
        require(fits, f"the model's batch is fixed at {leading}, and cannot take {rows} rows by {self.batch_size}")

    def _rows_by_batch(self, start: int, order: np.random.Generator | None) -> Iterator[tuple[Array, int]]:
        """Yield the row numbers of each batch from `start` on, with the position after it."""
        rows = order.permutation(self.rows) if order else np.arange(self.rows)
        for first in range(start, self.rows, self.batch_size):
            chosen = rows[first : first + self.batch_size]
            yield chosen, first + len(chosen)
