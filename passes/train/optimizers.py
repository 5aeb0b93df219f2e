"""Defines the optimizers, which emit their updates as graph code. Their arguments and formulas are PyTorch's."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from graphc.ir import DType, Emitter, Lazy, Shape, Value, static
from graphc.ir.attributes import annotations_of, coerce
from graphc.ir.keys import RESERVED, matches
from graphc.ops.elementwise import Maximum, Sqrt
from graphc.ops.shapes import join_flat, split_flat
from graphc.support.errors import GraphcError, listing, require

Rate = float | Iterable[float] | Callable[[int], float]
RATE = "lr"  # an input, so that changing the rate compiles nothing
LARGEST = float(np.finfo(np.float32).max)


def checked_rate(value: Any) -> float:
    """Return a learning rate as a float, and raise an error unless it is a finite number from 0."""
    try:
        if not isinstance(value, str) and 0 <= (rate := float(value)) <= LARGEST:
            return rate
    except (TypeError, ValueError):
        pass
    raise GraphcError(f"the learning rate must be a finite number from 0, not {value!r:.60}")


def zero_state(emitter: Emitter, key: str, dtype: DType, shape: Shape = (), owner: str = "") -> Value:
    """Declare a variable that starts as zeros, and return its value. `owner` is the key of the parameter it is for."""
    return emitter.variable(key, Lazy(dtype[shape], lambda: np.zeros(static(shape), dtype.numpy)), owner=owner)


def _advance(old: Value, new: Value) -> Value:
    return old.emitter.assign(old, new.astype(old.dtype))


@dataclass(frozen=True)
class Parameters:
    """These parameters are updated as one tensor: end to end, if they are several. Each keeps variables of its own."""

    weights: Mapping[str, Value]
    dtype: DType  # in which they are updated

    def join(self, parts: Iterable[Value]) -> Value:
        """Join `parts`, one for each parameter, into one tensor in `dtype`. It is flat if there are several."""
        first, *rest = (part.astype(self.dtype) for part in parts)
        return join_flat([first, *rest]) if rest else first

    def write(self, variables: Iterable[Value], new: Value) -> Value:
        """Write each part of the joined tensor `new` to its variable, and return the joined new value."""
        olds = list(variables)
        if len(olds) == 1:
            return _advance(olds[0], new)
        for old, part in zip(olds, split_flat(new, (old.type for old in olds)), strict=True):
            _advance(old, part)
        return new

    def advance(self, name: str, step: Callable[[Value], Value]) -> Value:
        """Declare the optimizer's state `name` for each parameter, write `step(state)` to it, and return the new state.

        The state starts as zeros, and `step` gets it joined into one tensor.
        """
        states = [
            zero_state(w.emitter, f"{RESERVED}{name}.{key}", self.dtype, w.shape, key)
            for key, w in self.weights.items()
        ]
        return self.write(states, step(self.join(states)))


# Takes the parameters, their weights, their gradient and their weight decay; returns the new weights.
Update = Callable[[Parameters, Value, Value, float], Value]


@dataclass(frozen=True)
class Optimizer:
    """This is the base class of the optimizers, with the options that all of them take.

    `lr` is a number, one number for each step, or a function of the step, counted from 0.
    """

    lr: Rate = 1e-3
    _: KW_ONLY
    maximize: bool = False
    no_decay: str | Sequence[str] = ()  # patterns of the keys that weight decay leaves alone
    loss_scale: float = 1.0  # gradients are divided by this
    clip_norm: float | None = None  # the largest global L2 norm of the gradients, after that division

    def __post_init__(self) -> None:
        name = type(self).__name__
        for each in dataclasses.fields(self)[1:]:
            what = f"'{each.name}' of {name}"
            value = coerce(getattr(self, each.name), annotations_of(type(self))[each.name], what)
            require(not isinstance(value, float) or 0 <= value < math.inf, f"{what} must be 0 or more, not {value}")
            object.__setattr__(self, each.name, (value,) if isinstance(value, str) else value)
        require(self.loss_scale and self.clip_norm != 0, f"the loss scale and the clip norm of {name} must be above 0")
        if not self.has_schedule:
            self.rate(0)

    @property
    def decay(self) -> float:
        return float(getattr(self, "weight_decay", 0.0))

    @property
    def has_schedule(self) -> bool:
        """Say whether the rate may differ from step to step."""
        return callable(self.lr) or self._listed

    @cached_property
    def _listed(self) -> bool:
        return (
            isinstance(self.lr, Iterable)
            and not isinstance(self.lr, str | Mapping | Set)
            and getattr(self.lr, "ndim", 1) > 0
        )

    @cached_property
    def _drawn(self) -> tuple[list[float], Iterator[float]]:
        """Return the rates taken from an iterable `lr` so far, and an iterator over the rest.

        The rates are kept so that a generator can serve a resumed run or a second program.
        """
        assert isinstance(self.lr, Iterable)
        return [], iter(self.lr)

    def rate(self, step: int) -> float:
        """Return the learning rate of this step, counted from 0.

        It is an error if an iterable `lr` has run out by then, or if the rate is not a finite number from 0.
        """
        value: Any = self.lr(step) if callable(self.lr) else self.lr
        if self._listed and not callable(self.lr):
            drawn, rest = self._drawn
            drawn += itertools.islice(rest, max(0, step + 1 - len(drawn)))
            require(
                step < len(drawn),
                f"the list of learning rates ran out: it has {len(drawn)}, and this is step {step + 1}",
            )
            value = drawn[step]
        return checked_rate(value)

    @property
    def states(self) -> int:
        """Return how many tensors of state the optimizer keeps for each parameter."""
        raise NotImplementedError

    def begin(self, lr: Value, suffix: str = "") -> Update:
        """Emit the part of a step that all parameters share, and return the function that emits a parameter's update.

        `suffix` ends the keys of the shared variables, which keeps several optimizers apart.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class SGD(Optimizer):
    """Stochastic gradient descent, with the arguments and the formulas of `torch.optim.SGD`.

    A change of the learning rate compiles nothing. With `clip_norm`, all gradients stay in memory until the backward
    pass ends.

    Args:
        lr: The learning rate: a number, one number for each step, or a function of the step, counted from 0.
        no_decay: Patterns of the keys that weight decay leaves alone.
        loss_scale: What the gradients are divided by. The loss is not multiplied by it.
        clip_norm: The largest global norm that the gradients may have after that.

    Example:
        ```python
        optimizer = gc.SGD(lambda step: 0.1 * 0.99**step, momentum=0.9, clip_norm=1)
        ```
    """

    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require(not self.nesterov or (self.momentum and not self.dampening), "nesterov needs momentum and no dampening")

    @property
    def states(self) -> int:
        return int(bool(self.momentum))

    def begin(self, lr: Value, suffix: str = "") -> Update:
        share: Value | float = 1.0
        if self.momentum and self.dampening:  # the first step is not dampened
            started = zero_state(lr.emitter, f"{RESERVED}started{suffix}", lr.dtype)
            share = 1 - started * self.dampening
            lr.emitter.assign(started, 1.0)

        def update(parameters: Parameters, w: Value, g: Value, decay: float) -> Value:
            g = g + w * decay if decay else g
            if self.momentum:
                velocity = parameters.advance("momentum", lambda v: v * self.momentum + g * share)
                g = g + velocity * self.momentum if self.nesterov else velocity
            return w - g * lr

        return update


@dataclass(frozen=True)
class Adam(Optimizer):
    """Adam, with the arguments and the formulas of `torch.optim.Adam`, and the further arguments of `gc.SGD`.

    Example:
        ```python
        optimizer = gc.Adam(1e-3, betas=(0.9, 0.99))
        ```
    """

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    amsgrad: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require(all(0 <= beta < 1 for beta in self.betas), f"betas must be from 0 and below 1, not {self.betas}")

    @property
    def states(self) -> int:
        return 2 + self.amsgrad

    def _decayed(self, w: Value, g: Value, lr: Value, decay: float) -> tuple[Value, Value]:
        """Return the weights and the gradient after weight decay."""
        return w, g + w * decay

    def begin(self, lr: Value, suffix: str = "") -> Update:
        # 1 - beta^t by its recurrence: in float32 the power would lose most digits at small t.
        corrections = [zero_state(lr.emitter, f"{RESERVED}correction{index}{suffix}", lr.dtype) for index in (1, 2)]
        first, second = (_advance(c, c * beta + (1 - beta)) for c, beta in zip(corrections, self.betas, strict=True))
        root = Sqrt()(second)
        size, floor = lr * root / first, root * self.eps
        beta1, beta2 = self.betas

        def update(parameters: Parameters, w: Value, g: Value, decay: float) -> Value:
            w, g = self._decayed(w, g, lr, decay) if decay else (w, g)
            mean = parameters.advance("exp_avg", lambda m: m * beta1 + g * (1 - beta1))
            square = parameters.advance("exp_avg_sq", lambda v: v * beta2 + g * g * (1 - beta2))
            if self.amsgrad:
                square = parameters.advance("max_exp_avg_sq", lambda largest: Maximum()(largest, square))
            return w - mean / (Sqrt()(square) + floor) * size

        return update


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam with decoupled weight decay, as `torch.optim.AdamW`, and with the further arguments of `gc.SGD`.

    Example:
        ```python
        optimizer = gc.AdamW(1e-3, weight_decay=0.1, no_decay="*.bias")
        ```
    """

    weight_decay: float = 1e-2

    def _decayed(self, w: Value, g: Value, lr: Value, decay: float) -> tuple[Value, Value]:
        return w * (1 - lr * decay), g


Optimizers = Optimizer | Mapping[str, Optimizer]  # one optimizer, or several by the pattern of their keys


def by_rate(optimizers: Optimizers | None) -> dict[str, Optimizer]:
    """Return the optimizers by the names of their learning rates' inputs: `lr`, or for several `lr.0`, `lr.1`, ...

    A mapping gets numbered names even if it holds one optimizer, and None gives an empty dict.
    """
    if isinstance(optimizers, Mapping):
        return {f"{RATE}.{index}": each for index, each in enumerate(optimizers.values())}
    return {RATE: optimizers} if optimizers else {}


def assigned(optimizers: Optimizers, keys: Iterable[str]) -> dict[str, tuple[Optimizer, list[str]]]:
    """Return each optimizer with the keys that it updates, by the name of its learning rate's input.

    A key goes to the first pattern that matches it, and a key that none matches is an error.
    """
    patterns, left, found = list(optimizers) if isinstance(optimizers, Mapping) else ["*"], list(keys), {}
    for pattern, (name, each) in zip(patterns, by_rate(optimizers).items(), strict=True):
        found[name] = each, [key for key in left if matches(key, [pattern])]
        left = [key for key in left if not matches(key, [pattern])]
    if left:
        raise GraphcError(f"no optimizer's pattern matches {listing(left)}", notes=['freeze them, or add one for "*"'])
    return found
