"""Defines `gc.Train`, and makes the compilers for a training step and for evaluation on its weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

import numpy as np

from graphc.driver.compiling.adapted import AdaptedModel
from graphc.driver.compiling.compiler import Compiler
from graphc.driver.compiling.options import Options
from graphc.driver.compiling.undecided import refuse_undecided
from graphc.driver.feeds import sizes_of
from graphc.frontend.builder import Builder
from graphc.frontend.definition import ModelDefinition, Outputs
from graphc.frontend.library.losses import (
    IGNORE_INDEX,
    LABEL,
    LABELS,
    LOSS,
    BuiltInLoss,
    CrossEntropy,
    Loss,
    class_axis_hint,
    emit_loss,
)
from graphc.frontend.traces import Traces
from graphc.ir import Array, Graph, TensorType, static
from graphc.ir.attributes import coerce
from graphc.ir.keys import check_patterns, matches
from graphc.ops.quantization import quantized_weights
from graphc.passes.pipelines import Pipeline
from graphc.passes.train.accumulate import DIVISOR
from graphc.passes.train.divisors import divisor_like, divisor_of
from graphc.passes.train.lora import LoRA
from graphc.passes.train.optimizers import SGD, Optimizer, Optimizers, by_rate
from graphc.runtime.host import compiling
from graphc.support.errors import GraphcError, listing, require, unknown

DEFAULT_LOSS = CrossEntropy()  # it gives way to a model's own loss


@dataclass(frozen=True)
class Train:
    """Says what a training step learns, and how. A pattern is a key, a scope such as `layer1`, or one like `*.bias`.

    A loss function gets each input or output that one of its parameters names. The parameter `outputs` gets all
    outputs, `b` gets the builder so that the function can add inputs, and one other name gets the first output. A loss
    that is not a scalar is differentiated as its sum.

    A pattern matches a tied weight by any of its names, and the weight's gradient is named after the first. Freezing
    does not stop a model's own writes to a variable. As in PyTorch, a parameter that a step's sizes leave unused keeps
    its value and its optimizer state.

    With several optimizers, a trainable key that no pattern matches is an error. Each optimizer acts as it would alone,
    so its `clip_norm` limits the norm of its own gradients. The `clip_norm` given here limits that of all together.

    With `accumulate`, clipping sees the gradient of the whole group of runs, and an overflow in float16 skips the
    group's update. A checkpoint keeps a group that is still open. The averages of `ema` start as a copy of the
    parameters at the first update.

    Args:
        loss: A built-in loss, the name of an output, or a function. By default it is the model's own loss if that
            has one, and else the cross-entropy of its first output.
        optimizer: An optimizer, or a mapping of patterns to optimizers. With None, no parameter is updated.
        freeze: Patterns of the keys that stay as they are.
        gradients: Patterns of the inputs and parameters whose gradients the step returns, as `<name>.grad`.
        trainable: Patterns of the only keys that are trained.
        lora: Adapters to train. All else is then frozen, but for what `trainable` names.
        outputs: The model's outputs that a step returns beside the loss. By default it returns all.
        accumulate: With k, every k-th run updates, as if those k batches were one.
        ema: The decay of a moving average of the parameters.
        clip_norm: The largest norm of all trained parameters' gradients, whichever optimizers they have.
        eval_mode: Differentiate the model as it runs in inference, as after PyTorch's `eval()`: dropout drops nothing,
            and batch norms use their stored statistics. A saliency map needs this.

    Example:
        ```python
        train = gc.Train(gc.CrossEntropy(), gc.AdamW(1e-3), freeze=["linear_0"])
        loss = gc.compile(model, train=train).run({"image": images, "label": labels})["loss"]
        ```
    """

    loss: Loss = DEFAULT_LOSS
    optimizer: Optimizers | None = field(default_factory=SGD)  # None computes gradients and updates no parameter
    freeze: Sequence[str] = ()
    gradients: Sequence[str] = ()
    _: KW_ONLY
    trainable: Sequence[str] | None = None
    lora: LoRA | None = None
    outputs: Sequence[str] | None = None
    accumulate: int = 1
    ema: float | None = None
    clip_norm: float | None = None
    eval_mode: bool = False

    def __post_init__(self) -> None:
        for name in ("loss", "optimizer"):
            if isinstance(cls := getattr(self, name), type) and issubclass(cls, BuiltInLoss | Optimizer):
                object.__setattr__(self, name, cls())
        valid = isinstance(self.loss, BuiltInLoss | str) or callable(self.loss)
        require(
            valid,
            f"the loss must be gc.CrossEntropy(), gc.MSE(), an output's name or a function, not {self.loss!r:.60}",
        )
        if isinstance(self.optimizer, Mapping):
            require(coerce(list(self.optimizer), tuple[str, ...], "the optimizers' patterns"), "there is no optimizer")
            object.__setattr__(self, "optimizer", dict(self.optimizer))
        for each in (
            []
            if self.optimizer is None
            else self.optimizer.values()
            if isinstance(self.optimizer, dict)
            else [self.optimizer]
        ):
            require(isinstance(each, Optimizer), f"expected gc.SGD, gc.Adam or gc.AdamW, not {each!r:.60}")
        require(1 <= coerce(self.accumulate, int, "accumulate") < 2**24, f"cannot accumulate {self.accumulate} runs")
        require(
            self.ema is None or 0 <= coerce(self.ema, float, "ema") <= 1, f"ema must be from 0 to 1, not {self.ema}"
        )
        require(self.optimizer or (self.accumulate == 1 and self.ema is None), "accumulate and ema need an optimizer")
        if self.clip_norm is not None:
            is_valid = self.optimizer and coerce(self.clip_norm, float, "clip_norm") > 0
            require(is_valid, f"clip_norm needs an optimizer, and must be above 0, not {self.clip_norm}")
        require(isinstance(self.lora, LoRA | None), f"lora must be a gc.LoRA, not {self.lora!r:.60}")
        coerce(self.eval_mode, bool, "eval_mode")
        for name in ("freeze", "gradients", "trainable", "outputs"):
            given = getattr(self, name)
            if given is None and name in ("trainable", "outputs"):
                continue
            object.__setattr__(self, name, coerce([given] if isinstance(given, str) else given, tuple[str, ...], name))


def step_graph(train: Train, pipeline: Pipeline, forward: Graph, loss: str, **on_ranks: Any) -> Graph:
    """Return the graph of a whole step: the forward graph, the gradients of its output `loss`, and the updates.

    `on_ranks` holds the further arguments of `Pipeline.step` that a step on several ranks needs.
    """
    options: dict[str, Any] = {"accumulate": train.accumulate, "ema": train.ema, "clip_norm": train.clip_norm}
    return pipeline.step(forward, loss, train.optimizer, train.gradients, **options, **on_ranks)


def with_loss(train: Train, b: Builder, outputs: Outputs) -> Outputs:
    """Add the loss to a trace, and return the outputs: the loss, and in training only those that
    `train.outputs` wants.
    """
    loss = emit_loss(train.loss, b, outputs)
    require(
        outputs.get(LOSS, loss) is loss,
        f"the model has an output '{LOSS}': train on it with loss='{LOSS}', or rename it",
    )
    if not b.is_step:
        return {LOSS: loss, **outputs}
    for name in set(train.outputs or ()) - {LOSS, *outputs}:
        raise unknown("output", name, outputs)
    return {LOSS: loss} | {name: x for name, x in outputs.items() if train.outputs is None or name in train.outputs}


class _WithDivisor:
    """Finishes each trace of a step that accumulates: it adds the loss, and its divisor unless the loss is a sum."""

    def __init__(self, train: Train) -> None:
        self._train = train
        self._is_sum: bool | None = None  # in the first trace

    def __call__(self, b: Builder, outputs: Outputs) -> Outputs:
        results = with_loss(self._train, b, outputs)
        loss, inputs = results[LOSS].node, [x.node for x in b.inputs.values()]
        if self._is_sum is None:
            self._is_sum = divisor_of(loss, inputs) is None
        divisor = divisor_like(self._is_sum, loss, inputs)
        return results | {DIVISOR: divisor.emit(b)} if divisor else results


def model_for(model: ModelDefinition, train: Train | None) -> ModelDefinition:
    """Return the model to compile, which without `train` is the given one.

    With `train`, its inference keeps any loss of its own, and it gets LoRA's adapters if `train` asks for them.
    """
    require(isinstance(train, Train | None), f"train must be a gc.Train, not {train!r:.60}")
    model = model.taking_labels(True) if train else model
    return AdaptedModel(model, train.lora) if train and train.lora and not isinstance(model, AdaptedModel) else model


@compiling()
def traces_for(model: ModelDefinition, train: Train | None) -> Traces:
    """Return the model's traces for this training, with the loss added, or for inference if `train` is None.

    The patterns in `train` are checked against the model's keys.
    """
    if train is None:
        return model.inference
    trainable = () if train.lora and train.trainable is None else train.trainable
    finish = _WithDivisor(train) if train.accumulate > 1 else partial(with_loss, train)
    traces = model.traces(True, train.freeze, finish, trainable=trainable, eval_mode=train.eval_mode)
    quantized = list(quantized_weights(traces.first))
    keys = list(dict.fromkeys([*traces.first.variables, *quantized]))
    floats = [name for name, node in traces.first.inputs.items() if node.type.dtype.is_float]
    check_patterns("freeze", train.freeze, keys)
    check_patterns("trainable", train.trainable or (), keys)
    if train.optimizer and (trained := [key for key in quantized if not traces.builder.is_frozen(key)]):
        note = "train adapters beside them with lora=gc.LoRA(...), freeze them, or train before quantizing"
        raise GraphcError(f"quantized weights cannot be trained: {listing(trained)}", notes=[note])
    unfrozen = [key for key in keys if key in traces.first.trainable or not traces.builder.is_frozen(key)]
    check_patterns("gradients", train.gradients, [*floats, *unfrozen, *model.watched])
    if train.optimizer and trainable is None:
        refuse_undecided(traces, LOSS)
    for optimizer in by_rate(train.optimizer).values():
        check_patterns("no_decay", optimizer.no_decay, keys)
    if isinstance(train.optimizer, Mapping):
        _check_optimizers(train.optimizer, list(traces.first.trainable))
    return traces


def _check_optimizers(optimizers: Mapping[str, Optimizer], keys: list[str]) -> None:
    """Refuse an optimizer's pattern that matches no key, or whose keys earlier patterns have all taken, since it would
    silently have no effect. Only `*` may be left without keys.
    """
    check_patterns("optimizer", optimizers, keys)
    for pattern in optimizers:
        is_used = pattern == "*" or any(matches(key, [pattern]) for key in keys)
        require(is_used, f"earlier patterns take all keys of the optimizer pattern '{pattern}': the first match counts")
        keys = [key for key in keys if not matches(key, [pattern])]


def training_compiler(model: ModelDefinition, train: Train, options: Options) -> Compiler:
    def optimize(pipeline: Pipeline, graph: Graph) -> Graph:
        return step_graph(train, pipeline, pipeline.before_training(graph), LOSS)

    model = model_for(model, train)
    return Compiler(model, traces_for(model, train), optimize, options)


def evaluation(
    model: ModelDefinition, train: Train | None, live: Mapping[str, TensorType], ema: bool
) -> tuple[Traces, Callable[[Pipeline, Graph], Graph]]:
    """Return the traces and the `optimize` function of an inference that reads the `live` variables and writes none.

    With `train` the inference also gives the loss, and with `ema` it reads the parameters' moving averages. `live` has
    the type of each of the step's variables, by key.
    """

    def optimize(pipeline: Pipeline, graph: Graph) -> Graph:
        graph = pipeline.apply(pipeline.apply(graph, "drop-writes"), "draw-anew")
        return pipeline.optimize(pipeline.apply(graph, "read-averages", live=live) if ema else graph, live)

    return model.traces(False, (), partial(with_loss, train)) if train else model.taking_labels(
        False
    ).inference, optimize


def loss_exists_in_inference(train: Train, compiler: Compiler) -> bool:
    """Say whether evaluation can compute the loss. A user's own loss may need outputs that exist only in training."""
    outputs = compiler.model.outputs
    if isinstance(train.loss, str):
        return train.loss in outputs
    return isinstance(train.loss, BuiltInLoss) or compiler.traces.first.outputs.keys() <= {LOSS, DIVISOR, *outputs}


def with_label(feeds: Mapping[str, Array], inputs: Collection[str]) -> dict[str, Array]:
    """Return the feeds with a collator's `labels` under the name `label`, if that is what the step takes.

    Such `labels` are an error if they repeat the input's own tokens, since the loss would not shift them.
    """
    if LABELS not in feeds or LABELS in inputs or LABEL not in inputs or LABEL in feeds:
        return dict(feeds)
    if repeats_the_tokens(feeds):
        note = "for the model's own loss, put `labels` in the example of gc.from_torch; or shift them, as `label`"
        raise GraphcError(
            "these `labels` are the input's own tokens, so the loss would teach the model to copy", notes=[note]
        )
    return {LABEL if name == LABELS else name: x for name, x in feeds.items()}


def repeats_the_tokens(feeds: Mapping[str, Array]) -> bool:
    """Say whether `labels` are those of a causal language model: the input itself, which the model's loss shifts."""
    labels = np.asarray(feeds[LABELS])
    if labels.ndim != 2 or labels.dtype.kind != "i" or len(np.unique(labels[counts := labels != IGNORE_INDEX])) < 2:
        return False
    others = (np.asarray(x) for name, x in feeds.items() if name != LABELS and x.shape == labels.shape)
    return any(np.array_equal(x[counts], labels[counts]) for x in others)


def shape_labels(train: Train, compiler: Compiler, feeds: dict[str, Array]) -> dict[str, Array]:
    """Return the feeds with the labels in their declared shape: a built-in loss also takes them as a column, or flat.

    Labels of any other shape are left as they are, unless they show that a cross-entropy has the wrong class axis,
    which is an error.
    """
    loss = train.loss
    if not isinstance(loss, BuiltInLoss) or LABEL not in feeds or LABEL not in compiler.inputs:
        return feeds
    others = {name: type for name, type in compiler.inputs.items() if name != LABEL}
    sizes = compiler.first_sizes | sizes_of(feeds, others)
    shape, label = static(compiler.inputs[LABEL].bind(sizes).shape), feeds[LABEL]
    flat = [(math.prod(shape),), (math.prod(shape), 1)]
    if label.shape in [shape, (*shape, 1), *flat]:
        return feeds | {LABEL: label.reshape(shape)}
    if isinstance(loss, CrossEntropy) and not loss.dense and train.outputs is None:
        outputs = {name: x for name, x in compiler.source_graph(sizes).bind(sizes).outputs.items() if name != LOSS}
        scores = outputs[loss.scored(outputs)].type
        hint = class_axis_hint(scores.shape, label.shape)
        require(not hint, f"the input '{LABEL}' has shape {list(label.shape)}, and the scores are {scores}{hint}")
    return feeds
