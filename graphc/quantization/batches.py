"""Reads calibration data as batches, and checks each."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from graphc.backend.array_files import adapt, read_array
from graphc.driver.feeds import as_arrays
from graphc.frontend.definition import ModelDefinition
from graphc.frontend.library.losses import LABEL
from graphc.ir import DType
from graphc.quantization.calibration import Batch, blaming
from graphc.support.errors import GraphcError, require
from graphc.training.data import Data
from graphc.training.images import ImageFolder
from graphc.training.scales import Scales

BATCH_ROWS = 8  # a run returns the inputs of all layers, so a batch is small


def calibration_batches(model: ModelDefinition, data: Data, factors: Mapping[str, float]) -> Iterator[Batch]:
    """Yield the model's inputs for each batch of the data. Labels are dropped, so that training data serves as it is.

    `factors` has, by input name, the number that the input's data is multiplied by. A batch that is empty or not finite
    is an error that gives the batch's number.
    """
    is_valid = isinstance(data, Iterable | ImageFolder) and not isinstance(data, str | np.ndarray)
    require(
        is_valid, f"calibration data is a mapping of input names to arrays, or an iterable of batches, not {data!r:.60}"
    )
    leading, scales = model.batch_dim(), Scales(model.inputs, factors, model.source.notes)
    rows = leading if isinstance(leading, int) else BATCH_ROWS
    given: Iterable[Any]
    if isinstance(data, ImageFolder):
        given = _images(model, data, rows, isinstance(leading, int))
    else:
        given = _cut(data, rows, isinstance(leading, int)) if isinstance(data, Mapping) else data
    for number, batch in enumerate(given, 1):
        with blaming(number):
            arrays = as_arrays(
                {
                    k: x
                    for k, x in _by_name(batch, list(model.inputs)).items()
                    if k in model.inputs or k not in (LABEL, "labels")
                }
            )
            require(any(x.size for x in arrays.values()), "it is empty")
            arrays = {
                name: adapt(name, x, model.inputs.get(name), scales.factor(name, x)) for name, x in arrays.items()
            }
            for name, x in arrays.items():
                is_finite = x.dtype.kind in "OSU" or not DType.of(x).is_float or np.isfinite(x).all()
                require(is_finite, f"the input '{name}' holds a NaN or an infinity")
        yield arrays


def _images(model: ModelDefinition, images: ImageFolder, rows: int, is_fixed: bool) -> Iterator[Batch]:
    """Yield a folder's images in batches of `rows`, shuffled with a fixed seed so that the first mix the classes.

    With `is_fixed`, the images after the last full batch are dropped. A folder with fewer than `rows` is one batch.
    """
    fed = {name: type for name, type in model.inputs.items() if name not in model.inference.first.weights}
    (name, shape), pixels = images.input_among(fed, model.dims), []
    for row in np.random.default_rng(0).permutation(len(images)):
        try:
            pixels.append(images.read(row, shape))
        except GraphcError:
            if not images.skip_unreadable:
                raise
        if len(pixels) == min(rows, len(images)):
            yield {name: np.stack(pixels)}
            pixels.clear()
    if pixels and not is_fixed:
        yield {name: np.stack(pixels)}


def _by_name(batch: Any, names: list[str]) -> Mapping[str, Any]:
    """Return a batch as a mapping from input names. A tuple may end in one more item, a label, which is dropped.

    A tuple or a list is in the order of `names`, and anything else but a mapping is the only input.
    """
    if isinstance(batch, Mapping):
        return batch
    items = batch if isinstance(batch, tuple | list) else [batch]
    fits = len(items) in (len(names), len(names) + 1)
    require(fits, f"a batch is a mapping, or a tuple of ({', '.join(names)}) that may end in a label")
    return dict(zip(names, items, strict=False))


def _cut(data: Mapping[str, Any], rows: int, is_fixed: bool) -> Iterator[Batch]:
    """Cut whole arrays, or the files that hold them, into batches of `rows`. A scalar goes into every batch.

    With `is_fixed`, the rows after the last full batch are dropped, unless there is no full batch.
    """
    arrays = as_arrays({k: read_array(str(x), k) if isinstance(x, str | os.PathLike) else x for k, x in data.items()})
    lengths = {name: len(x) for name, x in arrays.items() if x.ndim}
    described = ", ".join(f"'{name}' has {length}" for name, length in lengths.items())
    require(len(set(lengths.values())) <= 1, f"the calibration data's inputs differ in their rows: {described}")
    count = max(lengths.values(), default=0)
    for first in range(0, count - count % rows if is_fixed and count >= rows else count, rows):
        yield {name: x[first : first + rows] if x.ndim else x for name, x in arrays.items()}
