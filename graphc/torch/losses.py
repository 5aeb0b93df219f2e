"""Turns a PyTorch function or module of an output and a target into the loss of a step."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from graphc.frontend.builder import Builder
from graphc.frontend.library.losses import LABEL, LABELS, ForeignLoss, label_input
from graphc.frontend.snapshot import Snapshot
from graphc.ir import Dim, Shape, TensorType, Value, i64
from graphc.support.errors import GraphcError, require
from graphc.torch.module import model_of

EXAMPLE_SIZES = (5, 7, 11, 13, 17, 19, 23, 29)  # of open axes. They differ, so that no two fit together by chance
# These take probabilities as well as the numbers of classes, which are what a step feeds them.
TAKING_CLASSES = ("cross_entropy", "nll_loss", "multi_margin_loss", "one_hot")


class _Scoring(torch.nn.Module):  # type: ignore[misc]
    """Wraps the loss in a module. The loss is no submodule, so its tensors, such as class weights, become constants."""

    def __init__(self, loss: Callable[..., Any], name: str) -> None:
        super().__init__()
        self.loss, self.name = [loss], name

    def _get_name(self) -> str:
        return self.name

    def forward(self, prediction: torch.Tensor, target: torch.Tensor) -> Any:
        return self.loss[0](prediction, target)


class _Calls(TorchFunctionMode):  # type: ignore[misc]
    """Records the names of the PyTorch functions that are called while it is active."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(function.__name__)
        return function(*args, **(kwargs or {}))


def traced_loss(loss: Callable[..., Any]) -> ForeignLoss:
    """Return a graphc loss that traces a private copy of this PyTorch loss, with the input `label` as its target.

    A module with parameters that require a gradient is refused.
    """
    name = getattr(loss, "__name__", type(loss).__name__)
    learns = isinstance(loss, torch.nn.Module) and any(x.requires_grad for x in loss.parameters())
    require(not learns, f"the loss {name} has parameters of its own: make it a part of the module, and return the loss")
    scoring, axes = _Scoring(_copied(loss), name), list[int | None]()

    def emit(b: Builder, output: Value) -> Value:
        sizes: dict[Dim, int] = {}
        if (given := b.inputs.get(LABEL, b.inputs.get(LABELS))) is None:
            type, axis = _target_type(scoring, output.type, sizes)
            given, axes[:] = label_input(b, type), [axis]
        tensors = {"prediction": output, "target": given}
        example = {key: _example(x.type, sizes) for key, x in tensors.items()}
        names = {dim: f"loss_{index}" for index, dim in enumerate(sizes)}
        dynamic = {key: {i: names[dim] for i, dim in enumerate(x.shape) if dim in names} for key, x in tensors.items()}
        results = model_of(scoring, example, dynamic, 0, ()).apply(tensors)
        require(len(results) == 1, f"the loss {name} must return one tensor")
        return next(iter(results.values()))

    return ForeignLoss(name, emit, lambda: next(iter(axes), None))


def _copied(loss: Callable[..., Any]) -> Any:
    """Return a private copy of the loss, with clones of its tensors that require no gradient."""
    return Snapshot(
        loss, lambda x: x.detach().clone() if isinstance(x, torch.Tensor) and not x.requires_grad else None
    ).value


def _example(type: TensorType, sizes: dict[Dim, int]) -> torch.Tensor:
    """Return zeros of this type. `sizes` holds the example's size of each open dimension, and gets any new ones."""
    unused = (n for n in itertools.chain(EXAMPLE_SIZES, itertools.count(31)) if n not in (*sizes.values(), *type.shape))
    shape = [
        dim if isinstance(dim, int) else sizes.get(dim) or sizes.setdefault(dim, next(unused)) for dim in type.shape
    ]
    return torch.zeros(shape, dtype=getattr(torch, type.dtype.value))


def _target_type(scoring: _Scoring, output: TensorType, sizes: dict[Dim, int]) -> tuple[TensorType, int | None]:
    """Return the type of the target that the loss takes, and the output's axis of classes.

    The axis is None unless the target holds class numbers. This calls the loss with each usual kind of target, takes
    the first that works, and raises an error if none does. `sizes` holds the example's size of each open dimension, and
    gets any new ones.
    """
    errors = []
    for type, axis in _usual_targets(output):
        try:
            with torch.random.fork_rng([]), _Calls() as calls:
                _copied(scoring.loss[0])(_example(output, sizes), _example(type, sizes))
        except Exception as error:  # it may come from the user's code
            errors.append(f"with {type}: {str(error).strip().partition(chr(10))[0]}")
        else:
            if axis is not None or calls.names.isdisjoint(TAKING_CLASSES):
                return type, axis
    errors.append("for any other target, give the module a `labels` argument and let it return its `loss`")
    note = "a loss on graphc's tensors adds an input by itself: take `b` and call b.input('label', <type>)"
    raise GraphcError(f"the loss {scoring.name} takes no usual target for the output {output}", notes=[*errors, note])


def _usual_targets(output: TensorType) -> Iterator[tuple[TensorType, int | None]]:
    """Yield the types that a target may have, each with the output's axis of classes or None.

    The output's own type comes first, and then class numbers for axis 1 and for the last axis.
    """
    yield output, None
    for axis in dict.fromkeys([1, output.rank - 1] if output.rank > 1 else []):
        without: Shape = output.shape[:axis] + output.shape[axis + 1 :]
        yield i64[without], axis
