"""Losses: as library functions, and as the built-ins that `gc.Train` takes."""

from __future__ import annotations

import inspect
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, cast

import numpy as np

from graphc.errors import GraphcError, require, unknown
from graphc.frontend.builder import Builder, builder_of
from graphc.frontend.library.functions import as_indices, squeeze
from graphc.frontend.library.registry import function
from graphc.ir import Shape, TensorType, Value, f16, i64
from graphc.ir.dims import dim_names
from graphc.ir.types import normalize_axis
from graphc.ops.activations import Clip, LogSoftmax
from graphc.ops.collectives import MeanOverRanks
from graphc.ops.elementwise import Log, Where
from graphc.ops.indexing import GatherElements
from graphc.ops.logarithms import stable_log

Reduction = Literal["mean", "sum", "none"]
LABEL = "label"
IGNORE_INDEX = -100  # as in PyTorch
LEAST_SHARE = 1e-30  # stands for no rows at all, so that their mean is 0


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
) -> Value:
    """Classes lie along `axis`. An integer label names one, or is `ignore_index`; float labels weigh them all."""
    axis = normalize_axis(axis, x.rank)
    if x.shape[axis] == 1:
        warnings.warn(
            f"the cross-entropy of {x.type} is over one class, so it tells nothing apart: give two classes two outputs",
            stacklevel=2,
        )
    wide = x.dtype.accumulator
    scores = LogSoftmax(axis)(x.astype(wide)) if from_logits else _log_of_probabilities(x).astype(wide)
    if label.dtype.is_float:
        label = builder_of(x).conformed(label.astype(wide), x.shape)
        require(label.shape == x.shape, f"dense labels {label.type} must have the shape of {x.type}")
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
    if ignore_index is None:
        return _reduced(-squeeze(pick(scores, label), axis), reduction)
    ignored = label == ignore_index
    losses = squeeze(Where()(ignored, 0, -pick(scores, Where()(ignored, 0, label))), axis)
    if reduction != "mean":
        return _reduced(losses, reduction)
    counted = MeanOverRanks()((~ignored).astype(wide).mean())  # the share of the rows that count
    return losses.mean() / Clip(min=LEAST_SHARE)(counted)


def _log_of_probabilities(p: Value) -> Value:
    def clipped_log(x: Value) -> Value:
        return Log()(Clip(min=float(np.finfo(np.float16 if x.dtype is f16 else np.float32).tiny))(x))

    stable = stable_log(p, clipped_log)
    return clipped_log(p) if stable is None else stable


def class_axis_hint(scores: Shape, labels: Shape) -> str:
    """The end of an error's message, if labels of this shape would fit classes on some axis."""
    for axis in range(1, len(scores)):
        if labels in (scores[:axis] + scores[axis + 1 :], (*scores[:axis], 1, *scores[axis + 1 :])):
            return f"; if the classes are on axis {axis}, pass axis={axis} to the loss, or --class-axis {axis}"
    return ""


@function()
def mse(x: Value, label: Value, reduction: Reduction = "mean") -> Value:
    label = builder_of(x).conformed(label, x.shape)
    # Broadcasting [N, 1] against [N] would give a plausible loss over the wrong pairs.
    require(label.shape == x.shape, f"the labels {label.type} must have the shape of {x.type}")
    error = x.astype(x.dtype.accumulator) - label.astype(label.dtype.accumulator)
    return _reduced(error * error, reduction)


@dataclass(frozen=True)
class BuiltInLoss:
    """It adds the input `label`, and scores the output named `output`, by default the first."""

    reduction: Reduction = "mean"
    output: str | None = None
    split: Sequence[Sequence[int]] | None = field(default=None, kw_only=True)

    def scored(self, outputs: Mapping[str, Any]) -> str:
        if self.output is not None and self.output not in outputs:
            raise unknown("output", self.output, outputs)
        return self.output or next(iter(outputs))

    def emit(self, b: Builder, x: Value) -> Value:
        raise NotImplementedError


def _label(b: Builder, type: TensorType) -> Value:
    if LABEL in b.inputs:
        return b.inputs[LABEL]
    # A size that only the run tells gets a name of its own here. The loss then needs the two equal.
    is_found = [not set(b.found_dims).isdisjoint(dim_names([dim])) for dim in type.shape]
    return b.input(LABEL, type.dtype[[f"{LABEL}_{i}" if is_found[i] else dim for i, dim in enumerate(type.shape)]])


@dataclass(frozen=True)
class CrossEntropy(BuiltInLoss):
    dense: bool = False  # labels are float weights for all classes, not one class number
    from_logits: bool = True  # otherwise the output holds probabilities
    axis: int = -1
    ignore_index: int | None = IGNORE_INDEX  # rows with this label add nothing, and a mean leaves them out

    def emit(self, b: Builder, x: Value) -> Value:
        axis = normalize_axis(self.axis, x.rank)
        label = _label(b, x.type if self.dense else i64[x.shape[:axis] + x.shape[axis + 1 :]])
        arguments = (self.reduction, self.from_logits, axis, self.ignore_index)
        return cast(Value, cast(Any, cross_entropy)(x, label, *arguments, split=self.split))


@dataclass(frozen=True)
class MSE(BuiltInLoss):
    def emit(self, b: Builder, x: Value) -> Value:
        return cast(Value, cast(Any, mse)(x, _label(b, x.type), self.reduction, split=self.split))


Loss = BuiltInLoss | str | Callable[..., Any]


def emit_loss(loss: Loss, b: Builder, outputs: Mapping[str, Value]) -> Value:
    if isinstance(loss, BuiltInLoss):
        return loss.emit(b, outputs[loss.scored(outputs)])
    if isinstance(loss, str):
        if loss not in outputs:
            raise unknown("output", loss, outputs)
        return outputs[loss]
    b.from_python = True
    with b.called_by(user_code=True):
        result = loss(**_arguments(loss, b, outputs))
    require(isinstance(result, Value), f"the loss function must return a tensor, not {result!r:.60}")
    return b.lift(result)


def _arguments(loss: Callable[..., Any], b: Builder, outputs: Mapping[str, Value]) -> dict[str, Any]:
    """A loss function names what it wants; one parameter of any other name gets the first output."""
    known: dict[str, Any] = {"b": b, "builder": b, "outputs": dict(outputs), **b.inputs, **outputs}
    parameters = inspect.signature(loss).parameters.values()
    names = [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    others = [name for name in names if name not in known]
    if len(others) > 1 or (others and (others[0] == LABEL or {*outputs, "outputs"}.intersection(names))):
        notes = [
            f"it can take: {', '.join(known)}",
            f"to add an input, take `b` and call b.input('{others[-1]}', <type>)",
        ]
        raise GraphcError(
            f"the loss function's parameter '{others[-1]}' is no input or output of the model", notes=notes
        )
    return {name: known.get(name, next(iter(outputs.values()))) for name in names}
