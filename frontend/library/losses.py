"""Defines the losses, both as library functions and as the built-in objects that `gc.Train` takes."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from graphc.backend.array_files import as_array
from graphc.frontend.builder import Builder, builder_of
from graphc.frontend.library.functions import as_indices, squeeze
from graphc.frontend.library.registry import function
from graphc.frontend.repeatable import Repeatable
from graphc.ir import Shape, TensorType, Value, f16, i64
from graphc.ir.dims import dim_names
from graphc.ir.types import normalize_axis
from graphc.ops.activations import Clip, LogSoftmax, Softmax, Softplus
from graphc.ops.collectives import MeanOverRanks
from graphc.ops.convolution import Conv, ConvTranspose
from graphc.ops.elementwise import Log, Where
from graphc.ops.gradient_marks import StopGradient
from graphc.ops.indexing import Gather, GatherElements
from graphc.ops.logarithms import stable_log
from graphc.ops.matmul import Gemm, MatMul
from graphc.ops.shapes import Reshape, Transpose
from graphc.support.errors import GraphcError, require, unknown
from graphc.support.files import reading

Reduction = Literal["mean", "sum", "none"]
LABEL = "label"
LABELS = "labels"  # what the collators and models of `transformers` call them
LOSS = "loss"
IGNORE_INDEX = -100  # as in PyTorch
LEAST_SHARE = 1e-30  # the least divisor of a mean, so that the mean is 0 when no row counts


def _reduced(losses: Value, reduction: Reduction) -> Value:
    return losses if reduction == "none" else losses.mean() if reduction == "mean" else losses.sum()


@function()
def cross_entropy(
    x: Value,
    label: Value,
    reduction: Reduction = "mean",
    from_logits: bool = True,
    axis: int = -1,
    ignore_index: int | None = IGNORE_INDEX,
    label_smoothing: float = 0.0,
    weight: Any = None,
) -> Value:
    """Compute the cross-entropy of scores whose classes lie along `axis`. An integer label names a class or is
    `ignore_index`; float labels weigh all classes.
    """
    if axis == -1:
        _require_classes_last(x, label)
    axis = normalize_axis(axis, x.rank)
    if x.shape[axis] == 1 and 1 not in builder_of(x).sizes.values():  # a batch of 1 excuses a contrastive loss
        note = "give two classes two outputs, or take the binary cross-entropy"
        raise GraphcError(f"the cross-entropy of {x.type} is over one class, so it tells nothing apart", notes=[note])
    wide = x.dtype.accumulator
    scores = LogSoftmax(axis)(x.astype(wide)) if from_logits else _log_of_probabilities(x).astype(wide)
    require(0 <= label_smoothing <= 1, f"label_smoothing must be from 0 to 1, not {label_smoothing}")
    weights = None if weight is None else x.emitter.lift(weight, wide).astype(wide)
    if weights is not None:
        require(weights.shape == (x.shape[axis],), f"{x.type} needs {x.shape[axis]} class weights, not {weights.type}")
        weights = weights.along(axis, x.rank)
        scores = scores * weights
    if label.dtype.is_float:
        label = builder_of(x).conformed(label.astype(wide), x.shape)
        require(label.shape == x.shape, f"dense labels {label.type} must have the shape of {x.type}")
        if label_smoothing:
            label = label * (1 - label_smoothing) + label_smoothing / x.emitter.lift(x.shape[axis], wide)
        ruled_out = (label == 0) & (scores == -math.inf)  # their product counts as 0
        return _reduced(-(label * Where()(ruled_out, 0, scores)).sum(axis), reduction)
    kept = x.type.with_dim(axis, 1).shape
    rows = kept[:axis] + kept[axis + 1 :]
    if label.shape not in (rows, kept, (*rows, 1)):
        label = builder_of(x).conformed(label, rows if label.rank < x.rank else kept)
    if label.shape not in (rows, kept, (*rows, 1)):
        hint = class_axis_hint(x.shape, label.shape)
        raise GraphcError(f"the labels for {x.type} must be {i64[rows]}, not {label.type}{hint}")
    pick, label = GatherElements(axis, wraps=False), as_indices(label.reshape(kept))
    ignored = None if ignore_index is None else label == ignore_index
    classes = label if ignored is None else Where()(ignored, 0, label)
    picked = pick(scores, classes)
    if label_smoothing:
        picked = picked * (1 - label_smoothing) + scores.mean(axis, keepdims=True) * label_smoothing
    losses = squeeze(-picked if ignored is None else Where()(ignored, 0, -picked), axis)
    counts = None if ignored is None else (~ignored).astype(wide)  # what each row weighs in a mean
    if weights is not None:
        own = Gather(0, wraps=False)(weights.reshape(-1), classes)
        counts = own if counts is None else own * counts
    if reduction != "mean" or counts is None:
        return _reduced(losses, reduction)
    return losses.mean() / Clip(min=LEAST_SHARE)(MeanOverRanks()(counts.mean()))


def _require_classes_last(x: Value, label: Value) -> None:
    """Refuse the default axis for scores whose classes may well be on axis 1, since dense labels fit either."""
    if x.rank < 3 or not label.dtype.is_float:
        return
    maker = x.node
    while maker.op.elementwise and maker.inputs:
        maker = max(maker.inputs, key=lambda operand: operand.type == maker.type)
    is_last = isinstance(maker.op, Gemm | MatMul | Reshape | Transpose | Softmax | LogSoftmax)
    is_last &= getattr(maker.op, "axis", x.rank - 1) == x.rank - 1
    if isinstance(maker.op, Conv | ConvTranspose) or (x.rank > 3 and not is_last):
        raise GraphcError(
            f"the labels do not tell on which axis of {x.type} the classes are",
            notes=[f"pass axis=1 for channels or axis={x.rank - 1} for the last axis, to the loss or as --class-axis"],
        )


def _log_of_probabilities(p: Value) -> Value:
    """Return `log(p)`, in a numerically stable form if `stable_log` finds one, and otherwise with `p` clipped
    above 0.
    """

    def clipped_log(x: Value) -> Value:
        return Log()(Clip(min=float(np.finfo(np.float16 if x.dtype is f16 else np.float32).tiny))(x))

    stable = stable_log(p, clipped_log)
    return clipped_log(p) if stable is None else stable


def class_axis_hint(scores: Shape, labels: Shape) -> str:
    """Return a hint to end an error's message with, if these labels would fit classes on some axis, and
    otherwise "".
    """
    for axis in range(1, len(scores)):
        if labels in (scores[:axis] + scores[axis + 1 :], (*scores[:axis], 1, *scores[axis + 1 :])):
            return f"; if the classes are on axis {axis}, pass axis={axis} to the loss, or --class-axis {axis}"
    return ""


def _beside(x: Value, label: Value) -> tuple[Value, Value]:
    """Check that the labels have the shape of `x`, and return both in the type of `x`, widened to 32 bits at least."""
    label = builder_of(x).conformed(label, x.shape)
    # Broadcasting [N, 1] against [N] would give a plausible loss over the wrong pairs.
    require(label.shape == x.shape, f"the labels {label.type} must have the shape of {x.type}")
    return x.astype(x.dtype.accumulator), label.astype(x.dtype.accumulator)


@function()
def mse(x: Value, label: Value, reduction: Reduction = "mean") -> Value:
    x, label = _beside(x, label)
    error = x - label
    return _reduced(error * error, reduction)


@function()
def l1(x: Value, label: Value, reduction: Reduction = "mean") -> Value:
    x, label = _beside(x, label)
    return _reduced(abs(x - label), reduction)


@function()
def huber(x: Value, label: Value, reduction: Reduction = "mean", delta: float = 1.0) -> Value:
    """Compute the Huber loss, which is half the squared error up to `delta`, and linear from there."""
    require(0 < delta < math.inf, f"the delta of huber must be above 0, not {delta}")
    x, label = _beside(x, label)
    error = x - label
    near = StopGradient()(Clip(-delta, delta)(error))  # the clipped error is the loss's slope
    return _reduced(near * (error - near * 0.5), reduction)


@function()
def binary_cross_entropy(x: Value, label: Value, reduction: Reduction = "mean", pos_weight: Any = None) -> Value:
    """Compute the binary cross-entropy of logits, with labels from 0 to 1. `pos_weight` weighs the positive labels."""
    x, label = _beside(x, label)
    positive = label if pos_weight is None else label * x.emitter.lift(pos_weight, x.dtype).astype(x.dtype)
    require(positive.shape == x.shape, f"pos_weight does not fit {x.type}")
    return _reduced(positive * Softplus()(-x) + (1 - label) * Softplus()(x), reduction)


def _numbers(given: Any, what: str) -> Any:
    """Convert an array or a tensor of weights to nested tuples, so that a loss can be compared and printed.

    None stays None, and a scalar becomes a float. A weight that is negative or not finite is an error, in which `what`
    names the weights.
    """
    if given is None:
        return None
    with reading(what, "an array of numbers"):
        array = np.asarray(as_array(given), float)
    require(np.isfinite(array).all() and (array >= 0).all(), f"{what} must be finite and not negative")
    return tuple(_numbers(row, what) for row in array) if array.ndim else float(array)


@dataclass(frozen=True)
class BuiltInLoss:
    """A built-in loss adds the input `label` to a model, and scores the output named `output`, by default the first."""

    reduction: Reduction = "mean"
    output: str | None = None
    split: Sequence[Sequence[int]] | None = field(default=None, kw_only=True)

    def scored(self, outputs: Mapping[str, Any]) -> str:
        """Return the name of the output that the loss scores.

        It is `output`, or the first of `outputs` if that is None. A name that `outputs` lacks is an error.
        """
        if self.output is not None and self.output not in outputs:
            raise unknown("output", self.output, outputs)
        return self.output or next(iter(outputs))

    def emit(self, b: Builder, x: Value) -> Value:
        """Declare the input `label`, and return the loss of the model's output `x`."""
        raise NotImplementedError

    def _call(self, loss: Callable[..., Value], *arguments: Any) -> Value:
        return loss(*arguments, split=self.split)


def label_input(b: Builder, type: TensorType) -> Value:
    """Return the input `label`, and declare it with this type if the model does not have it yet.

    An axis whose size depends on the data is declared with a new named dimension, `label_<axis>`.
    """
    if LABEL in b.inputs:
        return b.inputs[LABEL]
    # A size that only the run tells gets a name of its own here. The loss then needs the two equal.
    is_found = [not set(b.found_dims).isdisjoint(dim_names([dim])) for dim in type.shape]
    return b.input(LABEL, type.dtype[[f"{LABEL}_{i}" if is_found[i] else dim for i, dim in enumerate(type.shape)]])


@dataclass(frozen=True)
class CrossEntropy(BuiltInLoss):
    """The loss of a classifier. It adds the input `label`, with a class's number for each row.

    The labels may also be a column. A mean is over the rows that count, and if there are none, the loss and its
    gradient are 0. Dense labels fit either axis of an image, so scores that may be channels need an explicit `axis=1`
    or `axis=3`. Scores of only one class are an error.

    A batch's `labels` serve as `label`, except for a causal language model, whose labels only its own loss shifts.

    Args:
        reduction: How the rows' losses are joined: "mean", "sum" or "none".
        output: The name of the output that holds the scores, by default the first.
        dense: The label holds a float for each class.
        from_logits: If false, the scores are probabilities.
        axis: The scores' axis of classes. For `[N, C, H, W]` it is 1.
        ignore_index: The label of rows that do not count.
        label_smoothing: The share of each label that goes to all classes.
        weight: A weight for each class.

    Example:
        ```python
        train = gc.Train(gc.CrossEntropy(label_smoothing=0.1))
        ```
    """

    dense: bool = False  # labels are float weights for all classes, not one class number
    from_logits: bool = True  # otherwise the output holds probabilities
    axis: int = -1
    ignore_index: int | None = IGNORE_INDEX  # rows with this label add nothing, and a mean leaves them out
    label_smoothing: float = 0.0
    weight: Any = None  # of each class

    def __post_init__(self) -> None:
        object.__setattr__(self, "weight", _numbers(self.weight, "the class weights"))

    def emit(self, b: Builder, x: Value) -> Value:
        axis = normalize_axis(self.axis, x.rank)
        label = label_input(b, x.type if self.dense else i64[x.shape[:axis] + x.shape[axis + 1 :]])
        arguments = (self.reduction, self.from_logits, self.axis, self.ignore_index, self.label_smoothing, self.weight)
        return self._call(cross_entropy, x, label, *arguments)


@dataclass(frozen=True)
class MSE(BuiltInLoss):
    """The loss of squared errors. It adds the input `label`, in the shape of the `output`, by default the first.

    Example:
        ```python
        train = gc.Train(gc.MSE(reduction="sum"))
        ```
    """

    def emit(self, b: Builder, x: Value) -> Value:
        return self._call(mse, x, label_input(b, x.type), self.reduction)


@dataclass(frozen=True)
class L1(BuiltInLoss):
    """The loss of absolute errors. It adds the input `label`, in the shape of the `output`, by default the first.

    Example:
        ```python
        train = gc.Train(gc.L1())
        ```
    """

    def emit(self, b: Builder, x: Value) -> Value:
        return self._call(l1, x, label_input(b, x.type), self.reduction)


@dataclass(frozen=True)
class Huber(BuiltInLoss):
    """A loss that squares the errors up to `delta`, and grows linearly beyond. It adds `label` as `gc.MSE` does.

    Example:
        ```python
        train = gc.Train(gc.Huber(delta=0.5))
        ```
    """

    delta: float = 1.0

    def emit(self, b: Builder, x: Value) -> Value:
        return self._call(huber, x, label_input(b, x.type), self.reduction, self.delta)


@dataclass(frozen=True)
class BinaryCrossEntropy(BuiltInLoss):
    """The loss of independent yes-or-no outputs, which are logits. It adds the input `label`, in their shape.

    `pos_weight` weighs the terms whose label is 1.

    Example:
        ```python
        train = gc.Train(gc.BinaryCrossEntropy(pos_weight=3))
        ```
    """

    pos_weight: Any = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "pos_weight", _numbers(self.pos_weight, "pos_weight"))

    def emit(self, b: Builder, x: Value) -> Value:
        arguments = (label_input(b, x.type), self.reduction, self.pos_weight)
        return self._call(binary_cross_entropy, x, *arguments)


@dataclass(frozen=True)
class ForeignLoss:
    """This wraps a loss that was written for another library. `emit` gets the builder and the model's first output.

    `class_axis` returns the output's axis of classes, or None unless the labels name classes.
    """

    name: str
    emit: Callable[[Builder, Value], Value] = field(repr=False, compare=False)
    class_axis: Callable[[], int | None] = field(repr=False, compare=False)  # None unless labels name classes

    def __call__(self, b: Builder, outputs: Mapping[str, Value]) -> Value:
        return self.emit(b, next(iter(outputs.values())))


Loss = BuiltInLoss | str | Callable[..., Any]


def emit_loss(loss: Loss, b: Builder, outputs: Mapping[str, Value]) -> Value:
    """Add a loss to a trace, and return its value. The loss is a built-in, the name of an output, or a function."""
    if isinstance(loss, BuiltInLoss):
        return loss.emit(b, outputs[loss.scored(outputs)])
    if isinstance(loss, str):
        if loss not in outputs:
            raise unknown("output", loss, outputs)
        return outputs[loss]
    if isinstance(loss, ForeignLoss):
        return loss(b, outputs)
    b.from_python = True
    if isinstance(loss, Repeatable):
        return loss(b, outputs)["loss"]
    with b.called_by(user_code=True):
        result = loss(**_arguments(loss, b, outputs))
    require(isinstance(result, Value), f"the loss function must return a tensor, not {result!r:.60}")
    return b.lift(result)


def repeatable_loss(loss: Loss) -> Loss:
    """Wrap a user's loss function so that later traces, for evaluation or another size, see it as the first trace did.

    Any other kind of loss, and a function that is wrapped already, is returned as it is.
    """
    if isinstance(loss, BuiltInLoss | str | Repeatable | ForeignLoss):
        return loss
    return Repeatable("the loss function", loss, lambda function, b, outputs: {"loss": emit_loss(function, b, outputs)})


def required_names(function: Callable[..., Any]) -> list[str]:
    """Return the names of the parameters that have no default."""
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def _arguments(loss: Callable[..., Any], b: Builder, outputs: Mapping[str, Value]) -> dict[str, Any]:
    """Return the keyword arguments for a user's loss function, chosen by the names of its required parameters.

    A parameter may name an input, an output, `outputs`, or the builder as `b` or `builder`. One parameter of any other
    name gets the first output. It is an error if there are two such parameters, if that one is `label`, or if the
    function also takes an output by name or `outputs`.
    """
    known: dict[str, Any] = {"b": b, "builder": b, "outputs": dict(outputs), **b.inputs, **outputs}
    names = required_names(loss)
    others = [name for name in names if name not in known]
    if len(others) > 1 or (others and (others[0] == LABEL or {*outputs, "outputs"}.intersection(names))):
        notes = [
            f"it can take: {', '.join(known)}",
            f"to add an input, take `b` and call b.input('{others[-1]}', <type>)",
            "such a function computes with gc.nn; to use PyTorch's functions, let the module return its loss",
        ]
        raise GraphcError(
            f"the loss function's parameter '{others[-1]}' is no input or output of the model", notes=notes
        )
    return {name: known.get(name, next(iter(outputs.values()))) for name in names}
