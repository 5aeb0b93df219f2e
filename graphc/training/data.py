"""Sources of batches: whole arrays, or whatever a program can iterate over."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np

from graphc.arrays import adapt, read_array
from graphc.driver.feeds import as_arrays, check_values, sizes_of
from graphc.driver.step import Step, state_of
from graphc.driver.train import shape_labels
from graphc.errors import GraphcError, require, unknown
from graphc.frontend.library.losses import LABEL
from graphc.ir import Array, ForeignType, Input, Sym
from graphc.ir.attributes import coerce
from graphc.ir.dims import named
from graphc.training import DEFAULT_BATCH
from graphc.training.rows import Rows

Batch = dict[str, Array]
Data = Mapping[str, Any] | Iterable[Any]
PIXEL_SCALE = 1 / 255
CHECKED_BYTES = 16 << 20  # of labels at a time, since there may be more than memory holds


class Batches:
    """A position in an epoch counts rows for arrays, and batches for an iterable."""

    size: int | None  # where an epoch ends, if that is known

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


class Arrays(Batches):
    """Arrays, or files of them, with one row for each sample. Lengths and labels are checked at once."""

    def __init__(self, step: Step, data: Mapping[str, Any], batch_size: int | None, scale: Mapping[str, float]) -> None:
        super().__init__(step, scale)
        files = {name: str(x) for name, x in data.items() if isinstance(x, str | os.PathLike)}
        self.arrays = as_arrays(
            {name: read_array(files[name], name) if name in files else x for name, x in data.items()}
        )
        for name in self.arrays.keys() - step.inputs.keys():
            raise unknown("input", name, step.inputs)
        lengths = {name: len(x) if x.ndim else 0 for name, x in self.arrays.items()}
        described = ", ".join(
            f"'{name}'{f' ({files[name]})' if name in files else ''} has {n}" for name, n in lengths.items()
        )
        require(len(set(lengths.values())) <= 1, f"the inputs differ in their number of rows: {described}")
        self.rows = self.size = max(lengths.values(), default=0)
        require(self.rows, "the data has no rows")
        typed = [name for name in self.arrays if not isinstance(step.inputs[name], ForeignType)]
        leading = step.inputs[typed[0]].shape[0] if typed else named("N")
        compiler = state_of(step).compiler
        usual = compiler.model.dims.get(leading.names[0], DEFAULT_BATCH) if isinstance(leading, Sym) else leading
        self.batch_size = batch_size or usual
        fits = isinstance(leading, Sym) or (leading == self.batch_size and self.rows % leading == 0)
        require(
            fits,
            f"the model's batch is fixed at {leading}, and cannot take {self.rows} rows by {self.batch_size}",
        )
        self.sources = {name: Rows(x, just_mapped=name in files) for name, x in self.arrays.items()}
        # A wrong class axis shows in the labels' shape, and must not be blamed on their values.
        batch = shape_labels(step.train, compiler, self._batch(np.arange(min(self.batch_size, self.rows))))
        inputs = compiler.bounded_inputs(sizes_of(batch, step.inputs))
        for name in typed:
            op, array = inputs[name], self.arrays[name]
            try:
                if not op.type.dtype.is_float:
                    self._check_all(name, op, max(1, CHECKED_BYTES // max(1, array[:1].nbytes)))
            except GraphcError as error:
                error.notes += [f"in {files[name]}"] if name in files else []
                raise

    def _check_all(self, name: str, op: Input, count: int) -> None:
        for first in range(0, self.rows, count):
            try:
                check_values(name, self.sources[name].take(np.arange(first, min(first + count, self.rows))), op)
            except GraphcError as error:
                error.message += f", counting from row {first}" if first else ""
                raise

    def _batch(self, rows: Array) -> Batch:
        return self._adapted({name: source.take(rows) for name, source in self.sources.items()})

    def epoch(self, start: int, order: np.random.Generator | None) -> Iterator[tuple[Batch, int]]:
        rows = order.permutation(self.rows) if order else np.arange(self.rows)
        for first in range(start, self.rows, self.batch_size):
            chosen = rows[first : first + self.batch_size]
            yield self._batch(chosen), first + len(chosen)


class Iterated(Batches):
    """Batches as mappings, or as tuples in the order of the step's inputs. Their order is the iterable's own."""

    def __init__(self, step: Step, batches: Iterable[Any], epochs: int, scale: Mapping[str, float]) -> None:
        super().__init__(step, scale)
        valid = isinstance(batches, Iterable) and not isinstance(batches, str | np.ndarray)
        require(valid, f"data is a mapping of input names to arrays, or an iterable of batches, not {batches!r:.60}")
        require(
            epochs <= 1 or not isinstance(batches, Iterator), "an iterator gives one epoch: pass a list or a loader"
        )
        self.batches = batches
        try:
            self.size = len(batches) if isinstance(batches, Sized) else None
        except TypeError:  # a loader over a stream
            self.size = None

    def epoch(self, start: int, order: np.random.Generator | None) -> Iterator[tuple[Batch, int]]:
        names = list(self.step.inputs)
        for position, batch in enumerate(itertools.islice(self.batches, start, None), start + 1):
            if not isinstance(batch, Mapping):
                valid = isinstance(batch, tuple | list) and len(batch) == len(names)
                require(valid, f"a batch is a mapping, or a tuple of ({', '.join(names)}), not {type(batch).__name__}")
                batch = dict(zip(names, batch, strict=True))
            yield self._adapted(as_arrays(batch)), position


def batches_of(step: Step, data: Data, batch_size: int | None, epochs: int, scale: Mapping[str, float]) -> Batches:
    return Arrays(step, data, batch_size, scale) if isinstance(data, Mapping) else Iterated(step, data, epochs, scale)
