"""What all sources of batches have in common."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from graphc.arrays import adapt
from graphc.driver.step import Step, state_of
from graphc.errors import require, unknown
from graphc.frontend.library.losses import LABEL
from graphc.ir import Array, Dim, Sym
from graphc.ir.attributes import coerce
from graphc.training import DEFAULT_BATCH

Batch = dict[str, Array]
PIXEL_SCALE = 1 / 255


class Batches:
    """A position in an epoch counts rows for arrays, and batches for an iterable."""

    size: int | None  # where an epoch ends, if that is known
    repeats = True  # whether `epoch` gives the same batches when it is called again
    augmentation: Sequence[int] | None = None  # the seed of random changes to the samples; None in evaluation

    def __init__(self, step: Step, scale: Mapping[str, float]) -> None:
        require(
            isinstance(scale, Mapping), f"scale maps input names to factors, as in {{'image': 1 / 255}}, not {scale!r}"
        )
        for name in scale.keys() - step.inputs.keys():
            raise unknown("input", name, step.inputs)
        self.step = step
        self.scale = {name: coerce(factor, float, f"the scale of '{name}'") for name, factor in scale.items()}
        self.scaled_as_pixels: set[str] = set()

    def epoch(self, start: int, order: np.random.Generator | None) -> Iterator[tuple[Batch, int]]:
        """Each batch from `start` on, with the position after it."""
        raise NotImplementedError

    def _adapted(self, batch: Mapping[str, Array]) -> Batch:
        return {name: adapt(name, x, self.step.inputs.get(name), self._factor(name, x)) for name, x in batch.items()}

    def _factor(self, name: str, array: Array) -> float | None:
        type = self.step.inputs.get(name)
        if name in self.scale or not type or not type.dtype.is_float or array.dtype.kind not in "iub":
            return self.scale.get(name)
        if name == LABEL:
            return 1
        if array.dtype != np.uint8:
            return None
        self.scaled_as_pixels.add(name)
        return PIXEL_SCALE


class ByRows(Batches):
    """Samples that can be read in any order."""

    def __init__(self, step: Step, scale: Mapping[str, float], rows: int, leading: Dim, batch_size: int | None) -> None:
        """`leading` is the model's batch dimension."""
        super().__init__(step, scale)
        dims = state_of(step).compiler.model.dims
        self.rows = self.size = rows
        self.batch_size = batch_size or (
            dims.get(leading.names[0], DEFAULT_BATCH) if isinstance(leading, Sym) else leading
        )
        fits = isinstance(leading, Sym) or (leading == self.batch_size and rows % leading == 0)
        require(fits, f"the model's batch is fixed at {leading}, and cannot take {rows} rows by {self.batch_size}")

    def _rows_by_batch(self, start: int, order: np.random.Generator | None) -> Iterator[tuple[Array, int]]:
        rows = order.permutation(self.rows) if order else np.arange(self.rows)
        for first in range(start, self.rows, self.batch_size):
            chosen = rows[first : first + self.batch_size]
            yield chosen, first + len(chosen)
