"""A compiled training step."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from graphc.driver import checkpoints
from graphc.driver.compiler import Compiler
from graphc.driver.feeds import as_arrays, sizes_of
from graphc.driver.program import Plans, Program
from graphc.driver.train import LOSS, Train, evaluation
from graphc.errors import require
from graphc.files import PathLike, check_output, claiming
from graphc.frontend.library.losses import LABEL, BuiltInLoss, CrossEntropy, class_axis_hint
from graphc.frontend.model import Model
from graphc.ir import Array, Lazy, static
from graphc.passes.train.apply_updates import RATE
from graphc.passes.train.optimizers import checked_rate
from graphc.runtime.sessions import Settings


class Step(Program):
    """A program whose every run is one update. `steps` counts them."""

    _HALF_UPDATED = "the weights may be half updated: restore them with load_checkpoint, or compile again"

    def __init__(self, compiler: Compiler, train: Train, settings: Settings) -> None:
        self.train = train
        self.steps = 0
        self._rate: Array | None = None
        self._position: Mapping[str, Any] | None = None  # from the last `fit`, or the last checkpoint loaded
        self._claimed: set[str] = set()  # the files that a `fit` of this step is keeping other runs from
        self._last_saved: os.stat_result | None = None  # the checkpoint that `fit` wrote last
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
            plan, own = self._checked(self._compiler, arrays, sharded)
            with self._updating() if plan.graph.updates else nullcontext():
                results = self._machine.run(plan, own)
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
            return self._machine.run(*self._checked(compiler, arrays, sharded))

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
        sizes = plans.first_sizes | sizes_of(feeds, others)
        shape, label = static(plans.inputs[LABEL].bind(sizes).shape), feeds[LABEL]
        flat = [(math.prod(shape),), (math.prod(shape), 1)]
        if label.shape in [shape, (*shape, 1), *flat]:
            return feeds | {LABEL: label.reshape(shape)}
        if isinstance(loss := self.train.loss, CrossEntropy) and not loss.dense:
            outputs = {name: x for name, x in plans.source_graph(sizes).bind(sizes).outputs.items() if name != LOSS}
            scores = outputs[loss.scored(outputs)].type
            hint = class_axis_hint(scores.shape, label.shape)
            require(not hint, f"the input '{LABEL}' has shape {list(label.shape)}, and the scores are {scores}{hint}")
        return feeds

    def model(self) -> Model:
        """The model with today's weights. Later steps do not change it."""
        return self._compiler.model._with({key: Lazy.of(array) for key, array in self.state_dict().items()})

    def _tensors(self) -> dict[str, Lazy]:
        """What a checkpoint holds."""
        return {**self._compiler.weights(), **{key: self._variable(key) for key in sorted(self._machine.variables)}}

    def save_checkpoint(self, path: PathLike, position: Mapping[str, Any] | None = None) -> None:
        """Write all that a later process needs to go on, with a loop's `position` as any JSON object."""
        with self._lock:
            self._require_whole()
            with self._together() if self._has_split_variables() else nullcontext():
                self._require_finite(f", so {path} was not written")
            self._write_checkpoint(path, self._tensors(), position)

    def _has_split_variables(self) -> bool:
        return False

    def _require_finite(self, consequence: str) -> None:
        """Of this rank's variables. One that starts with infinities, as a mask does, may keep them."""
        for key, slot in sorted(self._machine.variables.items()):
            if not all(np.isfinite(piece).all() for piece in slot.contents().pieces()):
                now, first = slot.read(), self._first.graph.weights[key].load()
                is_new = [kind(now).any() and not kind(first).any() for kind in (np.isnan, np.isinf)]
                require(not any(is_new), f"'{key}' is not finite after step {self.steps}{consequence}")

    def _write_checkpoint(
        self, path: PathLike, tensors: Mapping[str, Lazy], position: Mapping[str, Any] | None
    ) -> None:
        check_output(path, self._compiler.model._source.path)
        with nullcontext() if os.path.realpath(path) in self._claimed else claiming(path):
            checkpoints.write(path, tensors, self._compiler.model.name, self.steps, position)

    @contextmanager
    def _claiming(self, path: PathLike) -> Iterator[None]:
        """Meanwhile, only this step may write the checkpoint."""
        with claiming(path):
            self._claimed.add(real := os.path.realpath(path))
            try:
                yield
            finally:
                self._claimed.remove(real)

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
                    self._is_whole = False  # the new program has the model's first values
                    self._start(self._compiler.with_weights(changed), self._machine.settings)
                except BaseException:
                    vars(self).update(before)
                    raise
            with self._updating():
                for key in sorted(self._machine.variables):
                    self._write(key, checkpoint.tensors[key])
                self.steps, self._position = checkpoint.steps, copy.deepcopy(checkpoint.position)
        return checkpoint.position

    def _write(self, key: str, whole: Lazy) -> None:
        self._machine.variables[key].fill(whole)
