"""Makes batches from whole arrays, from images, or from whatever a program can iterate over."""

from __future__ import annotations

import itertools
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np

from graphc.backend.array_files import read_array
from graphc.driver.compiling.train import shape_labels, with_label
from graphc.driver.feeds import as_arrays, check_values, sizes_of
from graphc.driver.step import Step, state_of
from graphc.ir import Array, ForeignType, Input
from graphc.ir.dims import named
from graphc.passes.train.accumulate import ENDS_GROUP
from graphc.support.errors import GraphcError, require, unknown
from graphc.training.batches import Batch, Batches, ByRows, Positioned, Rest
from graphc.training.images import ImageBatches, ImageFolder
from graphc.training.rows import Rows
from graphc.training.scales import Scales

Data = Mapping[str, Any] | ImageFolder | Iterable[Any]
CHECKED_BYTES = 16 << 20  # of labels at a time, since there may be more than memory holds
SAMPLED_ELEMENTS = 1 << 16  # of each array, evenly spread, for a batch's fingerprint


class Arrays(ByRows):
    """Makes batches from arrays, or files of them, with one row for each sample.

    All lengths and labels are checked before the first step.
    """

    def __init__(self, step: Step, data: Mapping[str, Any], batch_size: int | None, scales: Scales) -> None:
        files = {name: str(x) for name, x in data.items() if isinstance(x, str | os.PathLike)}
        self.arrays = as_arrays(
            {name: read_array(files[name], name) if name in files else x for name, x in data.items()}
        )
        self.arrays = with_label(self.arrays, step.inputs)
        for name in self.arrays.keys() - step.inputs.keys():
            raise unknown("input", name, step.inputs)
        lengths = {name: len(x) if x.ndim else 0 for name, x in self.arrays.items()}
        described = ", ".join(
            f"'{name}'{f' ({files[name]})' if name in files else ''} has {n}" for name, n in lengths.items()
        )
        require(len(set(lengths.values())) <= 1, f"the inputs differ in their number of rows: {described}")
        rows = max(lengths.values(), default=0)
        require(rows, "the data has no rows")
        typed = [name for name in self.arrays if not isinstance(step.inputs[name], ForeignType)]
        leading = step.inputs[typed[0]].shape[0] if typed else named("N")
        compiler = state_of(step).compiler
        super().__init__(step, scales, rows, leading, batch_size)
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
        """Check every value of one input against its type and bounds, `count` rows at a time."""
        for first in range(0, self.rows, count):
            try:
                check_values(name, self.sources[name].take(np.arange(first, min(first + count, self.rows))), op)
            except GraphcError as error:
                error.message += f", counting from row {first}" if first else ""
                raise

    def _batch(self, rows: Array) -> Batch:
        return self._adapted({name: source.take(rows) for name, source in self.sources.items()})

    def epoch(self, start: int, order: np.random.Generator | None) -> Iterator[Positioned]:
        return ((self._batch(rows), position) for rows, position in self._rows_by_batch(start, order))


class Iterated(Batches):
    """Takes batches from an iterable, in its own order.

    Each is a mapping, or a tuple in the order of the step's inputs.
    """

    def __init__(self, step: Step, batches: Iterable[Any], epochs: int, scales: Scales) -> None:
        super().__init__(step, scales)
        valid = isinstance(batches, Iterable) and not isinstance(batches, str | np.ndarray)
        require(valid, f"data is a mapping of input names to arrays, or an iterable of batches, not {batches!r:.60}")
        require(
            epochs <= 1 or not isinstance(batches, Iterator), "an iterator gives one epoch: pass a list or a loader"
        )
        self.batches, self.repeats = batches, type(batches) in (list, tuple)
        try:
            self.size = len(batches) if isinstance(batches, Sized) else None
        except TypeError:  # a loader over a stream
            self.size = None

    def epoch(self, start: int, order: np.random.Generator | None) -> Iterator[Positioned]:
        return self._numbered(itertools.islice(self.batches, start, None), start)

    def rest_of_epoch(self, start: int, order: np.random.Generator | None, fingerprint: list[int]) -> Rest:
        """Read the batches before `start`, and go on from there if they have this fingerprint.

        Otherwise begin the epoch again, as for a loader that shuffles, which differs at the first batch.
        """
        batches = self._numbered(self.batches, 0)
        if not start:
            return Rest(0, batches)
        if not fingerprint and self.repeats:  # an older checkpoint has none, and a list has no order of its own making
            return Rest(start, self.epoch(start, order))
        found: list[int] = []
        for item in itertools.islice(batches, start):
            found = self.fingerprint(found, item[0])
            if item[1] == 1 and found[:1] != fingerprint[:1]:
                return Rest(0, itertools.chain([item], batches))
        if found == fingerprint:
            return Rest(start, batches)
        require(
            not isinstance(self.batches, Iterator),
            f"the first {start} batches are not those that the checkpoint was trained on, and an iterator cannot begin "
            "its epoch again: pass a list or a loader",
        )
        return Rest(0, self.epoch(0, order))

    def fingerprint(self, earlier: list[int], batch: Batch) -> list[int]:
        """Return a checksum of the epoch's first batch, and a checksum of all its batches up to this one."""
        total = earlier[-1] if earlier else 0
        for name in sorted(batch.keys() - {ENDS_GROUP}):
            flat = batch[name].reshape(-1)
            sample = flat[:: flat.size // SAMPLED_ELEMENTS + 1]
            total = zlib.crc32(repr(sample.tolist()).encode() if sample.dtype == object else sample.tobytes(), total)
        return [*(earlier[:1] or [total]), total]

    def _numbered(self, batches: Iterable[Any], start: int) -> Iterator[Positioned]:
        """Yield each batch as feeds for the step, with its number counted from `start + 1`."""
        names = list(self.step.inputs)
        for position, batch in enumerate(batches, start + 1):
            if not isinstance(batch, Mapping):
                valid = isinstance(batch, tuple | list) and len(batch) == len(names)
                require(valid, f"a batch is a mapping, or a tuple of ({', '.join(names)}), not {type(batch).__name__}")
                batch = dict(zip(names, batch, strict=True))
            yield self._adapted(with_label(as_arrays(batch), names)), position


def batches_of(
    step: Step, data: Data, batch_size: int | None, epochs: int, scales: Scales, like: Data | None = None
) -> Batches:
    """Return the source of batches for any kind of data.

    Held-out images take the class numbers of the training data `like`, since they may lack some classes. An iterable
    makes its own batches, and ignores `batch_size`. `epochs` only serves to refuse an iterator for more than one.
    """
    if isinstance(data, ImageFolder):
        return ImageBatches(step, data, batch_size, scales, (like if isinstance(like, ImageFolder) else data).classes)
    return Arrays(step, data, batch_size, scales) if isinstance(data, Mapping) else Iterated(step, data, epochs, scales)
