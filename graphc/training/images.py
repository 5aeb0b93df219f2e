"""Reads training data from a folder of images that holds one folder for each class."""

from __future__ import annotations

import importlib.util
import warnings
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from graphc.driver.step import Step, state_of
from graphc.frontend.library.losses import LABEL
from graphc.ir import Array, Sizes, Sym, TensorType
from graphc.ir.attributes import coerce
from graphc.runtime.host import usable_cores
from graphc.support.errors import GraphcError, listing, require
from graphc.support.files import PathLike, as_path, reading
from graphc.training.batches import Batch, ByRows
from graphc.training.scales import Scales

# Pillow reads more, but some of it by starting other programs.
FORMATS = {
    ".bmp": "BMP", ".gif": "GIF", ".jpeg": "JPEG", ".jpg": "JPEG", ".pgm": "PPM", ".png": "PNG", ".ppm": "PPM",
    ".tif": "TIFF", ".tiff": "TIFF", ".webp": "WEBP",
}  # fmt: skip
BATCHES_AHEAD = 2


def _is_hidden(path: Path) -> bool:
    return any(part.startswith(".") or part == "__MACOSX" for part in path.parts)


def _grey_levels(values: Array) -> Array:
    """Return 16-bit integers, or floats from 0 to 1, as floats from 0 to 255.

    A value outside that range raises `ValueError`.
    """
    white = 1 if values.dtype.kind == "f" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values run from {values.min():g} to {values.max():g}, and not from 0 to {white}")
    return values.astype(np.float32) * np.float32(255 / white)


class ImageFolder:
    """Images for `gc.fit`, from a folder that holds a folder for each class. Their values run from 0 to 1.

    It reads greyscale, palette, RGB, RGBA and 16-bit images, and floats from 0 to 1. EXIF's rotation is applied, and
    alpha is dropped. Hidden files and files of other kinds are passed over, but an unreadable image stops the run.

    Classes that a step or its checkpoint has trained on keep their numbers, and new folders come after them. The
    attribute `classes` shows the order. Shuffling and augmentation follow from the seed of `gc.fit`, also across a
    resume.

    Args:
        folder: The outer folder.
        size: The height and width, by default the input's. The largest part with those proportions is taken.
        crop: The share of each side to take of that: in training at a random place, and else from the middle.
        flip: Mirror half of the images in training.
        mean: What to subtract, from all channels or from each.
        std: What to divide by after that.
        skip_unreadable: Warn of an image that cannot be read, and go on.
        classes: The order of the classes, by default that of their sorted names.
    """

    def __init__(
        self,
        folder: PathLike,
        size: int | tuple[int, int] | None = None,
        *,
        crop: float = 1.0,
        flip: bool = False,
        mean: float | Sequence[float] = 0.0,
        std: float | Sequence[float] = 1.0,
        skip_unreadable: bool = False,
        classes: Sequence[str] | None = None,
    ) -> None:
        require(importlib.util.find_spec("PIL"), "a folder of images needs graphc's `images` extra")
        self.folder, self.crop, self.flip = as_path(folder), coerce(crop, float, "crop"), coerce(flip, bool, "flip")
        self.size = coerce((size, size) if isinstance(size, int) else size, tuple[int, int] | None, "the size")
        self.mean, self.std = (
            np.array(coerce(x, float | tuple[float, ...], "mean and std"), np.float32).reshape(-1, 1, 1)
            for x in (mean, std)
        )
        self.skip_unreadable = skip_unreadable
        require(0 < self.crop <= 1, f"crop is a share of each side, above 0 and at most 1, not {crop}")
        require(min(self.size or [1]) >= 1 and (self.std > 0).all(), "the size and std must be above 0")
        require(self.folder.is_dir(), f"{self.folder} is not a folder")
        with reading(self.folder, "a folder of images"):
            found = {
                inner.name: sorted(
                    x
                    for x in inner.rglob("*")
                    if x.suffix.lower() in FORMATS and not _is_hidden(x.relative_to(self.folder)) and not x.is_dir()
                )
                for inner in sorted(self.folder.iterdir())
                if inner.is_dir() and not _is_hidden(Path(inner.name))
            }
        self.classes = list(found if classes is None else coerce(classes, tuple[str, ...], "the classes"))
        self._has_given_order = classes is not None
        self.samples = [(path, name) for name, paths in found.items() for path in paths]
        require(self.samples, f"{self.folder} has no images in folders by class, as in cat/1.jpg")

    def __len__(self) -> int:
        return len(self.samples)

    def keep_numbers(self, trained: Sequence[str], resumes: bool) -> None:
        """Let the classes keep the numbers under which they were `trained`, and put new classes after them.

        An order that the user gave is never changed. If it differs from the trained order and the run `resumes`, that
        is an error. Nothing changes if the folder has none of the trained classes.
        """
        if set(trained).isdisjoint(self.classes) or self.classes[: len(trained)] == list(trained):
            return
        if self._has_given_order:
            message = (
                f"the run was trained on the classes {listing(trained)}, in that order: begin `classes` with those"
            )
            require(not resumes, message)
        else:
            self.classes = [*trained, *(name for name in self.classes if name not in trained)]

    def input_among(self, inputs: Mapping[str, TensorType], dims: Sizes) -> tuple[str, tuple[int, int, int]]:
        """Return the name of the model's input that takes the images, and the shape of one image there.

        The shape is `(channels, height, width)`. If the folder has no `size`, the sides are the input's, with `dims`
        for named ones. Raise unless the model has just one input beside the label, and it fits.
        """
        fed = [name for name in inputs if name != LABEL]
        fits = len(fed) == 1 and inputs[fed[0]].rank == 4 and inputs[fed[0]].shape[1] in (1, 3)
        require(fits, f"images go to one input of [N, 1 or 3, H, W], but the model takes {dict(inputs)}")
        type = inputs[fed[0]]
        channels, sides = int(type.shape[1]), self.size or type.bind(dims).shape[2:]
        require(not any(isinstance(side, Sym) for side in sides), f"the model takes {type}: give the images a size")
        require({len(self.mean), len(self.std)} <= {1, channels}, f"mean and std do not fit the channels of {type}")
        return fed[0], (channels, int(sides[0]), int(sides[1]))

    def read(self, row: int, shape: tuple[int, int, int], random: np.random.Generator | None = None) -> Array:
        """Return one image as `[channels, height, width]`, cropped, resized and normalized.

        With `random`, it is augmented. `row` is its index in `samples`. An unreadable file raises a `GraphcError`, even
        with `skip_unreadable`.
        """
        from PIL import Image, ImageOps

        (path, _), (channels, height, width) = self.samples[row], shape
        across, down, coin = random.random(3) if random else (0.5, 0.5, 1)
        try:
            with Image.open(path, formats=sorted(set(FORMATS.values()))) as stored:
                image = ImageOps.exif_transpose(stored)
                if image.mode[0] in "IF":  # converting would cut the values to whole numbers up to 255
                    image = Image.fromarray(_grey_levels(np.asarray(image)))
                else:
                    image = image.convert("RGBA" if "transparency" in image.info else image.mode)
                    image = image.convert("RGB" if channels == 3 else "L")
        except Exception as error:  # Pillow's decoders raise many kinds
            note = "pass over such files with --skip-unreadable, or skip_unreadable=True"
            raise GraphcError(f"cannot read the image {path}: {error}", notes=[note]) from None
        scale = min(image.width / width, image.height / height) * self.crop
        left, top = across * max(0, image.width - width * scale), down * max(0, image.height - height * scale)
        box = left, top, min(image.width, left + width * scale), min(image.height, top + height * scale)
        pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR, box), np.float32) / 255
        pixels = np.broadcast_to(pixels.reshape(height, width, -1).transpose(2, 0, 1), shape)
        return np.asarray(((pixels[..., ::-1] if self.flip and coin < 0.5 else pixels) - self.mean) / self.std)


class ImageBatches(ByRows):
    """Makes batches from an `ImageFolder`.

    Threads decode the next batches while a step runs, and augmentation follows from the seed, the epoch and the row.
    """

    def __init__(
        self,
        step: Step,
        images: ImageFolder,
        batch_size: int | None,
        scales: Scales,
        classes: Sequence[str],
    ) -> None:
        compiler = state_of(step).compiler
        fed = {name: x for name, x in step.inputs.items() if name not in compiler.traces.first.weights}
        self.images, (self.name, self.shape) = images, images.input_among(fed, compiler.model.dims)
        super().__init__(step, scales, len(images), fed[self.name].shape[0], batch_size)
        others = sorted({name for _, name in images.samples} - set(classes))
        require(not others, f"{images.folder} has classes that the training data lacks: {listing(others)}")
        numbers = {name: number for number, name in enumerate(classes)}
        self.labels = np.array([numbers[name] for _, name in images.samples])
        bounds = compiler.bounded_inputs({}).get(LABEL)
        if bounds and bounds.bounds:
            count = bounds.bounds[1]
            if self.labels.max() >= count:
                earlier = [name for name in classes if not (images.folder / name).exists()]
                note = f"the weights were also trained on {listing(earlier)}: pass `classes` to number them anew"
                message = f"{images.folder} has {len(classes)} classes, but the model scores {count}"
                raise GraphcError(message, notes=[note] if earlier else [])
        self._skipped: set[int] = set()

    def epoch(self, start: int, order: np.random.Generator | None) -> Iterator[tuple[Batch, int]]:
        waiting: deque[tuple[dict[int, Future[Array]], int]] = deque()
        pool = ThreadPoolExecutor(usable_cores())
        try:
            for rows, position in self._rows_by_batch(start, order):
                waiting.append(
                    ({row: pool.submit(self._read, row, self.augmentation) for row in rows.tolist()}, position)
                )
                if len(waiting) > BATCHES_AHEAD:
                    yield from self._finished(*waiting.popleft())
            for each in waiting:
                yield from self._finished(*each)
        finally:
            pool.shutdown(cancel_futures=True)

    def _read(self, row: int, seed: Sequence[int] | None) -> Array:
        # NumPy ignores a trailing 0 in a seed, so row 0 would repeat the numbers of the shuffle.
        return self.images.read(row, self.shape, np.random.default_rng([*seed, row + 1]) if seed else None)

    def _finished(self, futures: Mapping[int, Future[Array]], position: int) -> Iterator[tuple[Batch, int]]:
        """Wait for a batch's images, and yield the batch with its position, unless every image was unreadable and
        skipped.
        """
        pixels: dict[int, Any] = {}
        for row, future in futures.items():
            try:
                pixels[row] = future.result()
            except GraphcError as error:
                if not self.images.skip_unreadable:
                    raise
                if row not in self._skipped and self.step.rank == 0:
                    warnings.warn(f"{error.message}; it is skipped", stacklevel=2)
                self._skipped.add(row)
        if pixels:
            labels = {LABEL: self.labels[list(pixels)]} if LABEL in self.step.inputs else {}
            yield self._adapted({self.name: np.stack(list(pixels.values())), **labels}), position
