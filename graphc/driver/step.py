"""Defines `Step`, a program with a `TrainingState`, whose runs train the model."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from graphc.driver.compiling.adapted import AdaptedModel
from graphc.driver.compiling.compiler import Compiler
from graphc.driver.compiling.train import Train, loss_exists_in_inference, shape_labels, with_label
from graphc.driver.feeds import as_arrays
from graphc.driver.peft_folders import write_adapters
from graphc.driver.program import Program, group_of
from graphc.driver.running.communicator import Communicator
from graphc.driver.state.training_state import TrainingState
from graphc.driver.stored.checkpoints import notes_of
from graphc.frontend.model import Model, model_with
from graphc.frontend.weight_files import Weights
from graphc.frontend.weights import Skipped
from graphc.ir import Array, Lazy
from graphc.ir.keys import LOSS_SCALE, PENDING, SKIPPED_STEPS
from graphc.passes.train.accumulate import ENDS_GROUP
from graphc.passes.train.evaluation import EVALUATIONS
from graphc.passes.train.optimizers import by_rate, checked_rate
from graphc.runtime.device import Slot
from graphc.runtime.machine import Meanwhile
from graphc.runtime.settings import Settings
from graphc.support.errors import require
from graphc.support.files import PathLike
from graphc.support.signals import held


class Step(Program):
    """A program whose every run is one update, or with `accumulate` a part of one. `steps` counts the runs."""

    _HALF_UPDATED = "the weights may be half updated: restore them with load_checkpoint, or compile again"

    def __init__(
        self,
        compiler: Compiler,
        train: Train,
        settings: Settings,
        communicator: Communicator | None = None,
        variables: Mapping[str, Slot] | None = None,
    ) -> None:
        super().__init__(compiler, settings, communicator, variables)
        self.train = train
        self._state = TrainingState(self._executor)
        self._shape_labels = functools.partial(shape_labels, train)
        self._optimizers = by_rate(train.optimizer)
        self._rates: dict[str, Array] = {}  # of the last update

    @property
    def steps(self) -> int:
        """How often the step has run, with the runs before a checkpoint that it loaded."""
        return self._state.steps

    @steps.setter
    def steps(self, steps: int) -> None:
        self._state.steps = steps

    @property
    def skipped_steps(self) -> int:
        """How many of the `steps` overflowed in float16, and so changed nothing."""
        return int(self._state.scalar(SKIPPED_STEPS, 0))

    @property
    def loss_scale(self) -> float:
        """The factor by which the next step multiplies its gradients, on their way through float16.

        It is 1 for a step that does not scale its loss.
        """
        return self._state.scalar(LOSS_SCALE, 1)

    def run(self, feeds: Mapping[str, Any], sharded: bool = False) -> dict[str, Array]:
        """Update the weights once, and return `loss` and the model's outputs, both from before the update.

        A feed `lr`, or with several optimizers `lr.0`, `lr.1` and so on, replaces the optimizer's rate for this run.
        With `sharded`, each rank passes only its own rows.
        """
        return self._update(feeds, sharded)

    def _update(self, feeds: Mapping[str, Any], sharded: bool, meanwhile: Meanwhile | None = None) -> dict[str, Array]:
        """Do the work of `run`, with the scheduled learning rates unless the feeds give them.

        `meanwhile` is called while the kernels run.
        """
        executor, state = self._executor, self._state
        with executor.lock, held():
            arrays, rates = with_label(as_arrays(feeds, self.inputs, executor.feeding_gpu), self.inputs), {}
            for name, optimizer in self._optimizers.items():
                rate = (
                    checked_rate(arrays[name])
                    if name in arrays
                    else optimizer.rate(state.updates(self.train.accumulate))
                )
                if name in executor.graph.inputs:
                    rates[name] = arrays[name] = np.array(rate, executor.graph.inputs[name].type.dtype.numpy)
            checked = executor.prepare(state.compiler, arrays, sharded, self._shape_labels)
            if not state.fits(checked.selection.plan.graph):
                state.count_per_parameter()
                checked = executor.prepare(state.compiler, arrays, sharded, self._shape_labels)
            if executor.communicator.defers_exchange:
                is_last = state.scalar(PENDING, 0) >= self.train.accumulate - 1 or checked.feeds[ENDS_GROUP]
                executor.machine.skips_buckets = not is_last
            results = executor.run(checked, meanwhile)
            self.steps, self._rates = self.steps + 1, rates
            return executor.printing(results)

    def evaluate(self, feeds: Mapping[str, Any], sharded: bool = False, *, ema: bool = False) -> dict[str, Array]:
        """Run inference on the live weights, and return the model's outputs. No variable changes.

        If the feeds hold all that a step takes, labels included, it returns `loss` too. With `ema`, it reads the
        parameters' moving averages. With `sharded`, each rank passes only its own rows.

        A model that draws random numbers in inference gets new ones in each call, and those of training stay the same.
        """
        executor, state = self._executor, self._state
        with executor.lock, held():
            arrays = with_label(as_arrays(feeds, self.inputs, executor.feeding_gpu), self.inputs)
            compiler = state.compiler
            complete = arrays.keys() >= self.inputs.keys() - compiler.traces.first.weights.keys()
            scored = complete and loss_exists_in_inference(self.train, compiler)
            if complete and not scored:
                only_for_the_loss = self.inputs.keys() - compiler.model.inputs.keys()
                arrays = {name: x for name, x in arrays.items() if name not in only_for_the_loss}
            arrays[EVALUATIONS] = np.array(state.evaluations, np.int64)
            evaluator = state.evaluator(self.train if scored else None, ema)
            results = executor.run(executor.prepare(evaluator, arrays, sharded, self._shape_labels))
            state.evaluations += 1
            return executor.printing(results)

    def state_dict(self, *, ema: bool = False) -> dict[str, Array]:
        """Return today's value of each of the model's variables. With `ema`, parameters are their moving averages.

        `ema` is an error unless `gc.Train` was given one.
        """
        return self._state.source.as_state_dict(self._weights_or_averages(ema))

    def _weights_or_averages(self, ema: bool) -> dict[str, Array]:
        with self._executor.lock, held():
            return self._weights(self._state.averages() if ema else {})

    def load_state_dict(self, mapping: Weights, strict: bool = True) -> Skipped:
        """Set the model's variables, all or none. From a checkpoint, the step also learns its scales and classes.

        The optimizer's state and the moving averages stay as they are. Without `strict`, keys that are missing,
        unexpected or of another shape are skipped, and returned.
        """
        skipped = super().load_state_dict(mapping, strict)
        if not isinstance(mapping, Mapping) and not any(skipped):
            self._state.take_notes(notes_of(mapping))
        return skipped

    def _saved_state(self) -> dict[str, Lazy]:
        """Return the variables and the last step's learning rates, which become the defaults of a file with no
        schedule.
        """
        return super()._saved_state() | {name: Lazy.of(rate) for name, rate in self._rates.items()}

    def model(self, *, ema: bool = False) -> Model:
        """Return the model with the present weights, or with `ema` their moving averages. Later steps do not change it.

        LoRA's adapters are merged into it. A model that computes its own loss from `labels` comes without that loss,
        and without that input unless its other outputs need it.
        """
        weights = self._weights_or_averages(ema)
        model = self._state.compiler.model.with_weights({key: Lazy.of(array) for key, array in weights.items()})
        return model_with((model.merged() if isinstance(model, AdaptedModel) else model).taking_labels(False))

    def save_adapters(self, folder: PathLike, *, ema: bool = False) -> None:
        """Write LoRA's adapters, and any layers that train beside them, as a folder that the PEFT library loads.

        `peft.PeftModel.from_pretrained(base, folder)` then gives the tuned model.

        What PEFT would read differently, such as an adapter of a tied weight, is refused.
        """
        compiler = self._state.compiler
        require(self.train.lora and isinstance(compiler.model, AdaptedModel), "this step has no LoRA adapters")
        assert self.train.lora and isinstance(compiler.model, AdaptedModel)
        changed = compiler.graph.updates.keys() & compiler.model.weights.keys()
        write_adapters(folder, compiler.model, changed, self._weights_or_averages(ema))

    def save_checkpoint(self, path: PathLike, position: Mapping[str, Any] | None = None) -> None:
        """Write all that a later process needs to go on, with a loop's `position` as any JSON object.

        A state that is half updated or not finite is refused.
        """
        self._state.save(path, position)

    def load_checkpoint(self, path: PathLike) -> dict[str, Any] | None:
        """Go back to a checkpoint's state, and return its position. If it does not fit, nothing changes.

        The position is None if it was saved without one. A checkpoint that does not fit is an error.
        """
        with self._executor.lock:
            checkpoint = self._state.read(path)
            self._state.restore(checkpoint)
        return checkpoint.position


def state_of(step: Step) -> TrainingState:
    """Return the step's training state, which is what the training loop may use beyond the public methods."""
    return step._state


def rates_of(step: Step) -> dict[str, Array]:
    """Return the learning rates of the last run, by the name of their input."""
    return step._rates


def updates_of_group(step: Step) -> int:
    """Count how often the step, and the programs that share its variables, have written variables."""
    return sum(member.updates for member in group_of(step).members)


def run_beside(step: Step, feeds: Mapping[str, Any], meanwhile: Meanwhile) -> dict[str, Array]:
    """Run the step once, and call `meanwhile` while its kernels run. `meanwhile` must not raise."""
    return step._update(feeds, False, meanwhile)
