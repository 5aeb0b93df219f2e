"""Keeps a GPU busy: the next batch is read and copied to it while this one runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from graphc.driver.step import Step, run_beside, state_of
from graphc.ir import Array, TensorType, f16, f32, f64
from graphc.runtime.cuda.arrays import DeviceArray
from graphc.runtime.device import Block, Device
from graphc.training.batches import Batch, Batches, Positioned


def runs_of(
    step: Step, data: Batches, batches: Iterator[Positioned]
) -> Iterator[tuple[Batch, int, Callable[[], Batch]]]:
    """Yield each batch, the position after it, and a function that runs the step on it.

    `batches` is what is left of an epoch of `data`. Call each function once before taking the next item, since on a GPU
    it is that call which fetches the next batch.
    """
    gpu = state_of(step).executor.feeding_gpu
    if not gpu or data.size is None:  # a generator has no length, and may make each batch from the latest weights
        yield from ((batch, offset, partial(step.run, batch)) for batch, offset in batches)
        return
    ahead = _Ahead(step, gpu, batches, may_be_refilled=not data.repeats)
    ahead.fetch()
    while taken := ahead.take():
        (batch, offset), feeds = taken
        yield batch, offset, partial(run_beside, step, feeds, ahead.fetch)


class _Ahead:
    """Holds the next batch, with its float arrays already on the GPU.

    A step copies its feeds into the arena before its kernels start, so one block for each input is enough.
    """

    def __init__(self, step: Step, gpu: Device, batches: Iterator[Positioned], may_be_refilled: bool) -> None:
        self._inputs, self._gpu, self._batches, self._may_be_refilled = step.inputs, gpu, batches, may_be_refilled
        self._blocks: dict[str, Block] = {}
        self._next: tuple[Positioned, dict[str, Any]] | Exception | None = None

    def fetch(self) -> None:
        """Read the next batch, and copy it to the GPU.

        An error is kept for `take` to raise, so that the step under way is finished and can be saved.
        """
        try:
            item = next(self._batches, None)
            self._next = item and self._ready(*item)
        except Exception as error:
            self._next = error

    def _ready(self, batch: Batch, offset: int) -> tuple[Positioned, dict[str, Any]]:
        """Return the batch with its position, and its feeds for the step.

        A loader's arrays are copied first, since it may fill them again before the run has looked at this batch.
        """
        batch = {name: x.copy() if self._may_be_refilled else x for name, x in batch.items()}
        return (batch, offset), {name: self._copied(name, x) for name, x in batch.items()}

    def take(self) -> tuple[Positioned, dict[str, Any]] | None:
        """Return the fetched batch with its position, and its feeds, or None at the end of the epoch.

        It raises the error that `fetch` met, if any, and gives the same batch until `fetch` is called again.
        """
        if isinstance(self._next, Exception):
            raise self._next
        return self._next

    def _copied(self, name: str, array: Array) -> Any:
        """Copy a float array of its input's type to the GPU, and return the copy.

        Any other array is returned as it is: labels are small and checked on the host, and an array of another type is
        converted there.
        """
        wanted = self._inputs.get(name)
        if not wanted or wanted.dtype not in (f16, f32, f64) or array.dtype != wanted.dtype.numpy or not array.size:
            return array
        if name not in self._blocks or self._blocks[name].size < array.nbytes:
            self._blocks[name] = self._gpu.allocate(array.nbytes)
        slot = self._blocks[name].slot(0, TensorType.of(array))
        slot.write(array)
        return DeviceArray(slot.view, self._gpu, slot)
