"""A compiled training step."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from graphc.driver import checkpoints
from graphc.driver.compiler import Compiler
from graphc.driver.feeds import as_arrays, sizes_of
from graphc.driver.program import Plans, Program
from graphc.driver.train import LOSS, Train, evaluation
from graphc.errors import require
from graphc.files import PathLike, check_output
from graphc.frontend.library.losses import LABEL, BuiltInLoss
from graphc.frontend.model import Model
from graphc.ir import Array, Lazy, static
from graphc.passes.train.apply_updates import RATE
from graphc.passes.train.optimizers import checked_rate
from graphc.runtime.sessions import Settings


class Step(Program):
    """A program whose every run is one update. `steps` counts them."""

    def __init__(self, compiler: Compiler, train: Train, settings: Settings) -> None:
        self.train = train
        self.steps = 0
        self._rate: Array | None = None
        super().__init__(compiler, settings)

    def _start(self, plans: Plans, settings: Settings) -> None:
        assert isinstance(plans, Compiler)
        super()._start(plans, settings)
        self._compiler = plans
        self._evaluators: dict[bool, Compiler] = {}

    def run(self, feeds: Mapping[str, Any], sharded: bool = False) -> dict[str, Array]:
        """Update once. The result holds `loss` and the model's outputs, both from before the update."""
        with self._lock:
            arrays = as_arrays(feeds)
            if optimizer := self.train.optimizer:
                rate = checked_rate(arrays[RATE]) if RATE in arrays else optimizer.rate(self.steps)
                arrays[RATE] = np.array(rate, np.float32)
            results = self._machine.run(*self._prepare(self._compiler, arrays, sharded))
            self.steps, self._rate = self.steps + 1, arrays.get(RATE) if optimizer else None
            return results

    def evaluate(self, feeds: Mapping[str, Any], sharded: bool = False) -> dict[str, Array]:
        """Inference on the live weights, which changes nothing. Given all a step takes, it returns `loss` too."""
        with self._lock:
            arrays, model = as_arrays(feeds), self._compiler.model
            complete = arrays.keys() >= self.inputs.keys() - self._compiler.traces.first.weights.keys()
            scored = complete and self._loss_exists_in_inference()
            if complete and not scored:
                arrays = {name: x for name, x in arrays.items() if name in model.inputs or name not in self.inputs}
            compiler = self._evaluator(scored)
            return self._machine.run(*self._prepare(compiler, arrays, sharded))

    def _loss_exists_in_inference(self) -> bool:
        """A loss of the user's own may rest on outputs that the model has only in training."""
        loss, outputs = self.train.loss, self._compiler.model.outputs
        if isinstance(loss, str):
            return loss in outputs
        return isinstance(loss, BuiltInLoss) or self._compiler.traces.first.outputs.keys() <= {LOSS, *outputs}

    def _evaluator(self, scored: bool) -> Compiler:
        if scored not in self._evaluators:
            model, train, live = self._compiler.model, self.train if scored else None, list(self._machine.variables)
            self._evaluators[scored] = self._compiler.beside(*evaluation(model, train, live))
        return self._evaluators[scored]

    def _saved_state(self) -> dict[str, Lazy]:
        """A file has no schedule, so its default rate is the one that the last step used."""
        rate = {RATE: Lazy.of(self._rate)} if self._rate is not None else {}
        return super()._saved_state() | rate

    def _adapted(self, plans: Plans, feeds: dict[str, Array]) -> dict[str, Array]:
        """A built-in loss also takes its labels as a column, or flat."""
        if not isinstance(self.train.loss, BuiltInLoss) or LABEL not in feeds or LABEL not in plans.inputs:
            return feeds
        assert isinstance(plans, Compiler)
        others = {name: type for name, type in plans.inputs.items() if name != LABEL}
        wanted = plans.inputs[LABEL].bind(plans.first_sizes | sizes_of(feeds, others))
        shape, label = static(wanted.shape), feeds[LABEL]
        flat = [(math.prod(shape),), (math.prod(shape), 1)]
        return feeds | {LABEL: label.reshape(shape)} if label.shape in [(*shape, 1), *flat] else feeds

    def model(self) -> Model:
        """The model with today's weights. Later steps do not change it."""
        return self._compiler.model._with({key: Lazy.of(array) for key, array in self.state_dict().items()})

    def _tensors(self) -> dict[str, Lazy]:
        """What a checkpoint holds."""
        return {**self._compiler.weights(), **{key: self._variable(key) for key in sorted(self._machine.variables)}}

    def save_checkpoint(self, path: PathLike, position: Mapping[str, Any] | None = None) -> None:
        """Write all that a later process needs to go on, with a loop's `position` as any JSON object."""

        def checked(key: str, data: Lazy) -> Array:
            """A model may start with infinities, as in a mask. New ones must not replace a good checkpoint."""
            array = data.load()
            if key in self._machine.variables and not np.isfinite(array).all():
                first = {**self._first.graph.weights, **self._compiler.weights()}[key]
                meant = not np.isnan(array).any() and np.isinf(first.load()).any()
                require(meant, f"'{key}' is not finite after step {self.steps}, so {path} was not written")
            return array

        with self._lock:
            tensors = {key: Lazy(data.type, partial(checked, key, data)) for key, data in self._tensors().items()}
            self._write_checkpoint(path, tensors, position)

    def _write_checkpoint(
        self, path: PathLike, tensors: Mapping[str, Lazy], position: Mapping[str, Any] | None
    ) -> None:
        check_output(path, self._compiler.model._source.path)
        checkpoints.write(path, tensors, self._compiler.model.name, self.steps, position)

    def load_checkpoint(self, path: PathLike) -> dict[str, Any] | None:
        """Go back to a checkpoint's state, and return its position. If it does not fit, nothing changes."""
        with self._lock:
            return self._restore(self._read_checkpoint(path))

    def _read_checkpoint(self, path: PathLike) -> checkpoints.Checkpoint:
        return checkpoints.read(path, {key: data.type for key, data in self._tensors().items()})

    def _restore(self, checkpoint: checkpoints.Checkpoint) -> dict[str, Any] | None:
        with self._lock:
            # Frozen weights are compiled in, so other values for them need a new program.
            frozen = {key: data for key, data in self._compiler.weights().items() if key not in self._machine.variables}
            stored = ((key, checkpoint.tensors[key].load()) for key in frozen)
            changed = {key: Lazy.of(x) for key, x in stored if not np.array_equal(frozen[key].load(), x)}
            if changed:
                before = dict(vars(self))
                try:
                    self._start(self._compiler.with_weights(changed), self._machine.settings)
                except BaseException:
                    vars(self).update(before)
                    raise
            for key in sorted(self._machine.variables):
                self._write(key, checkpoint.tensors[key].load())
            self.steps = checkpoint.steps
        return checkpoint.position

    def _write(self, key: str, whole: Array) -> None:
        self._machine.variables[key].write(whole)
